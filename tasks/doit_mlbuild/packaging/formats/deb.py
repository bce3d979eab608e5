"""Write Debian packages with dpkg-deb."""

import os
from pathlib import Path

from doit_mlbuild.backends.staging import SITE_PACKAGES_PATTERN
from doit_mlbuild.execution import process
from doit_mlbuild.packaging.formats.base import PackageFormat, Payload
from doit_mlbuild.packaging.metadata import Metadata, Relation
from doit_mlbuild.support import files, manifest

_RELATION_FIELDS = {
    "depends": "Depends",
    "optional_depends": "Suggests",
    "provides": "Provides",
    "conflicts": "Conflicts",
    "replaces": "Replaces",
}
_ARCHITECTURES = {
    "x86_64": "amd64",
    "aarch64": "arm64",
    "ppc64le": "ppc64el",
    "i686": "i386",
    "armv7l": "armhf",
    "armv7": "armhf",
    "arm": "armhf",
}
_VERSION_OPERATORS = {"<": "<<", ">": ">>"}
_LAST_RELEASE = "z"  # sorts after every release that starts with a digit


class Deb(PackageFormat):
    programs = ("dpkg-deb",)
    constraints = (
        ("name", r"[a-z0-9][a-z0-9+.-]+", "may have only lowercase letters, digits and + - ."),
        ("version", r"\d[^_]*", "must start with a digit and have no _"),
        ("release", r"[^_-]+", "may have neither _ nor -"),
        ("provided name", r"[^<>]+", "may have only an exact version"),
        (
            "conflict",
            r"[^=]*|.*[<>]=.*|.*=.*-.*",
            "needs a release, as in 1.0-1, or a bound with < or >",
        ),
    )

    def get_file_name(self, package: Metadata) -> str:
        return (
            f"{package.name}_{package.version}-{package.release}_{_get_architecture(package)}.deb"
        )

    def write_package(self, package: Metadata, payload: Payload, log_path: Path) -> Path:
        root, control_directory = payload.root, payload.root / "DEBIAN"
        file_paths = [
            path for path, file_state in payload.file_states.items() if manifest.is_file(file_state)
        ]
        file_paths += _write_pth_file(package, payload)
        md5sums = "".join(
            f"{files.digest_file(root / path, 'md5')}  {path}\n" for path in sorted(file_paths)
        )
        control_files = {"control": _format_control(package, payload), "md5sums": md5sums}
        if paths := payload.configuration_files:
            control_files["conffiles"] = "".join(f"/{path}\n" for path in paths)
        for name, text in control_files.items():
            files.write_bytes(control_directory / name, os.fsencode(text))
            (control_directory / name).chmod(0o644)
        control_directory.chmod(0o755)
        output_path = root.with_name("package.deb")
        # Use gzip, because xz takes minutes on a GPU library and Debian 11 cannot read zstd.
        command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "-z3", "--build"]
        env = process.get_minimal_environment() | {"SOURCE_DATE_EPOCH": str(payload.timestamp)}
        process.run_command([*command, root, output_path], env=env, log=log_path)
        return output_path


def _write_pth_file(package: Metadata, payload: Payload) -> list[str]:
    """Add a .pth file for the site-packages directories of `payload`, which Debian's Python omits.

    Return a list with the file's path, or an empty list if there are no such directories.
    """
    matches = (
        SITE_PACKAGES_PATTERN.match(path.removeprefix("usr/")) for path in payload.file_states
    )
    if not (lines := sorted({f"/usr/{match[0]}\n" for match in matches if match})):
        return []
    pth_path = f"usr/lib/python3/dist-packages/{package.name}.pth"
    files.write_bytes(payload.root / pth_path, "".join(lines).encode())
    for path in (pth_path, *manifest.iterate_parents(pth_path)):
        (payload.root / path).chmod(0o644 if path == pth_path else 0o755)
    return [pth_path]


def _get_architecture(package: Metadata) -> str:
    return _ARCHITECTURES.get(package.arch, package.arch)


def _format_control(package: Metadata, payload: Payload) -> str:
    fields = {
        "Package": package.name,
        "Version": package.full_version,
        "Architecture": _get_architecture(package),
        "Maintainer": package.packager,
        "Installed-Size": str((payload.size_bytes + 1023) // 1024),
        **{
            name: ", ".join(_format_relation(kind, each) for each in package.relations[kind])
            for kind, name in _RELATION_FIELDS.items()
        },
        "Homepage": package.homepage,
        "License": package.license,
        "Description": package.summary,
    }
    return "".join(f"{name}: {value}\n" for name, value in fields.items() if value)


def _format_relation(kind: str, relation: Relation) -> str:
    """RPM and pacman compare a release only if the relation has one. dpkg always does."""
    name, operator, version, _ = relation
    if not operator:
        return name
    if "-" not in version and kind != "provides":
        if operator == "=":
            return f"{name} (>= {version}), {name} (<= {version}-{_LAST_RELEASE})"
        version += f"-{_LAST_RELEASE}" if operator in ("<=", ">") else ""
    return f"{name} ({_VERSION_OPERATORS.get(operator, operator)} {version})"
