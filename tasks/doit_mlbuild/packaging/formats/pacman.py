"""Write Arch Linux packages: a tar with .PKGINFO, and with .MTREE for `pacman -Qkk`."""

import gzip
import os
import re
from pathlib import Path

from doit_mlbuild.packaging import tar
from doit_mlbuild.packaging.formats.base import PackageFormat, Payload
from doit_mlbuild.packaging.metadata import Metadata
from doit_mlbuild.support import files, manifest

_RELATION_KEYS = {
    "replaces": "replaces",
    "conflicts": "conflict",
    "provides": "provides",
    "depends": "depend",
    "optional_depends": "optdepend",
}


class Pacman(PackageFormat):
    supports_tilde = False  # it sorts 1.0rc1 before 1.0, but 1.0~rc1 after
    constraints = (
        ("version", r"[^-]+", "may not have a hyphen"),
        ("release", r"[^-]+", "may not have a hyphen"),
    )

    def get_file_name(self, package: Metadata) -> str:
        return f"{package.name}-{package.version}-{package.release}-{package.arch}.pkg.tar.zst"

    def write_package(self, package: Metadata, payload: Payload, log_path: Path) -> Path:
        root, contents = payload.root, dict(payload.file_states)
        (root / ".PKGINFO").write_bytes(_format_pkginfo(package, payload).encode())
        contents[".PKGINFO"] = manifest.make_file_state(files.digest_file(root / ".PKGINFO"))
        directories = dict.fromkeys(manifest.collect_directories(contents), manifest.DIRECTORY)
        mtree_lines = (
            _format_mtree_line(payload, path, file_state)
            for path, file_state in sorted((directories | contents).items())
        )
        (root / ".MTREE").write_bytes(
            gzip.compress("".join(["#mtree\n", *mtree_lines]).encode(), mtime=0)
        )
        contents[".MTREE"] = manifest.make_file_state("")
        output_path = root.with_name("package")
        with output_path.open("wb") as output:
            tar.write_archive(
                output,
                contents,
                {path: root / path for path in contents},
                payload.hard_links,
                payload.timestamp,
            )
        return output_path


def _format_pkginfo(package: Metadata, payload: Payload) -> str:
    fields = [
        ("pkgname", package.name),
        ("pkgbase", package.name),
        ("xdata", "pkgtype=pkg"),
        ("pkgver", package.full_version),
        ("pkgdesc", package.summary),
        ("url", package.homepage),
        ("builddate", str(payload.timestamp)),
        ("packager", package.packager),
        ("size", str(payload.size_bytes)),
        ("arch", package.arch),
        ("license", package.license),
        *(("backup", path) for path in payload.configuration_files),
    ]
    fields += [
        (key, relation.format_constraint() + (f": {relation.purpose}" if relation.purpose else ""))
        for kind, key in _RELATION_KEYS.items()
        for relation in package.relations[kind]
    ]
    return "".join(f"{key} = {value}\n" for key, value in fields if value)


def _format_mtree_line(payload: Payload, path: str, file_state: str) -> str:
    prefix = f"./{_escape_path(path)} time={payload.timestamp}.0 uid=0 gid=0"
    if manifest.is_link(file_state):
        return f"{prefix} mode=777 type=link link={_escape_path(manifest.get_value(file_state))}\n"
    if file_state == manifest.DIRECTORY:
        return f"{prefix} mode=755 type=dir\n"
    full_path = payload.root / path
    # pacman 6.0 verifies both digests.
    return (
        f"{prefix} mode={manifest.get_mode(file_state):o} type=file size={full_path.stat().st_size}"
        f" sha256digest={manifest.get_value(file_state)}"
        f" md5digest={files.digest_file(full_path, 'md5')}\n"
    )


def _escape_path(path: str) -> str:
    return re.sub(rb"[^\w./+-]", lambda match: b"\\%03o" % match[0][0], os.fsencode(path)).decode()
