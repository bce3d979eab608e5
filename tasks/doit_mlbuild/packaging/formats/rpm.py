"""Write RPM packages with rpmbuild, from a spec file that only packages prebuilt files."""

import re
from pathlib import Path

from doit_mlbuild.execution import process
from doit_mlbuild.packaging.formats.base import PackageFormat, Payload
from doit_mlbuild.packaging.metadata import Metadata
from doit_mlbuild.support.manifest import Manifest

_RELATION_TAGS = {
    "depends": "Requires",
    "optional_depends": "Suggests",
    "provides": "Provides",
    "conflicts": "Conflicts",
    "replaces": "Obsoletes",
}
_MACROS = {
    # Disable post-processing: stripping, byte compilation, shebang rewriting and build ID links.
    "__spec_install_post": "%{nil}",
    "debug_package": "%{nil}",
    "_build_id_links": "none",
    "_binary_payload": "w3.zstdio",
    "_buildhost": "reproducible",
    "use_source_date_epoch_as_buildtime": "1",
    "clamp_mtime_to_source_date_epoch": "1",
    "build_mtime_policy": "clamp_to_source_date_epoch",
    "_rpmfilename": "package",
}


class Rpm(PackageFormat):
    programs = ("rpmbuild",)
    constraints = tuple(
        (field_name, r"(?!.*\.\.)[^-]+", "may have neither a hyphen nor consecutive dots")
        for field_name in ("version", "release")
    )

    def get_file_name(self, package: Metadata) -> str:
        return f"{package.name}-{package.version}-{package.release}.{package.arch}.rpm"

    def write_package(self, package: Metadata, payload: Payload, log_path: Path) -> Path:
        top_directory = payload.root.parent
        (top_directory / "package.spec").write_bytes(
            _format_spec(package, payload.file_states).encode()
        )
        macros = _MACROS | dict.fromkeys(("_topdir", "_rpmdir", "_tmppath"), str(top_directory))
        command = ["rpmbuild", "-bb", "--nodeps", f"--target={package.arch}-linux", "package.spec"]
        command += [f"--define={name} {value}" for name, value in macros.items()]
        env = process.get_minimal_environment() | {
            "HOME": str(top_directory),
            "PAYLOAD": str(payload.root),
            "SOURCE_DATE_EPOCH": str(payload.timestamp),
        }
        process.run_command(command, cwd=top_directory, env=env, log=log_path)
        return top_directory / "package"


def _format_spec(package: Metadata, contents: Manifest) -> str:
    fields = [
        ("Name", package.name),
        ("Epoch", str(package.epoch or "")),
        ("Version", package.version),
        ("Release", package.release),
        ("Summary", package.summary),
        ("License", package.license or "Unspecified"),
        ("URL", package.homepage.replace(" ", "%20")),
        ("Packager", package.packager),
        ("AutoReqProv", "no"),
        *(
            (tag, relation.format_constraint(" "))
            for kind, tag in _RELATION_TAGS.items()
            for relation in package.relations[kind]
        ),
    ]
    preamble = "".join(f"{tag}: {_escape_value(value)}\n" for tag, value in fields if value)
    file_patterns = "\n".join(_list_file_patterns(contents))
    # At the start of a line, the summary could be parsed as a comment or a section header.
    description = f"{package.name}: {_escape_value(package.summary)}"
    return (
        f"{preamble}\n%description\n{description}\n\n"
        '%install\nmkdir -p "$RPM_BUILD_ROOT" && mv "$PAYLOAD"/* "$RPM_BUILD_ROOT"\n\n'
        f"%files\n{file_patterns}\n"
    )


def _escape_value(value: str) -> str:
    """Escape the macros in `value`, and pad a trailing backslash, which would continue the line."""
    return value.replace("%", "%%") + (" " if value.endswith("\\") else "")


def _list_file_patterns(contents: Manifest) -> list[str]:
    """Return %files globs for `contents`, except the system's own directories, such as /usr/lib.

    Globs are used because no quoting of special characters works in every version of RPM.
    """
    patterns = set()
    for path in contents:
        names = path.split("/")
        depth = 2 if names[0] in ("usr", "var") else 1
        pattern = "".join("/" + re.sub(r"[^A-Za-z0-9._+-]", "*", name) for name in names[:depth])
        pattern += "".join(
            f"/{'.[!.]' * name.startswith('.')}*" for name in names[depth : depth + 1]
        )
        patterns.add("%config(noreplace) " * (names[0] == "etc") + pattern)
    return sorted(patterns)
