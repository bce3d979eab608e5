"""The interface that each Linux distribution's package format implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from doit_mlbuild.packaging.metadata import Metadata
from doit_mlbuild.support import manifest

# A release's number, and the separator before a label such as rc1, beta.2, a1 or dev0. A letter
# after a dot, or with a long number, is more likely a build number or a commit.
_PRE_RELEASE_PATTERN = re.compile(
    r"(?i)^((?:\d+:)?v?\d+(?:\.\d+)*(?:\.post\d+)?)"
    r"(?:[-._]?(?=(?:alpha|beta|rc|pre|preview|dev)(?![a-z]))|-?(?=[abc]\d{1,2}(?![a-z\d])))"
)


class Payload(NamedTuple):
    root: Path  # stands for /; both it and its parent are temporary directories
    file_states: manifest.Manifest  # relative to `root`; non-empty directories are omitted
    hard_links: dict[str, str]  # by path, the first path with the same inode
    timestamp: int

    @property
    def configuration_files(self) -> list[str]:
        """The files whose local changes a package manager must keep on an upgrade."""
        states = sorted(self.file_states.items())
        return [
            path for path, state in states if path.startswith("etc/") and manifest.is_file(state)
        ]

    @property
    def size_bytes(self) -> int:
        return sum(
            (self.root / path).stat().st_size
            for path, file_state in self.file_states.items()
            if manifest.is_file(file_state) and path not in self.hard_links
        )


class PackageFormat(ABC):
    programs: tuple[str, ...] = ()
    # Each is a field name, the pattern that its values must match, and the requirement in words.
    constraints: Sequence[tuple[str, str, str]]
    supports_tilde = True  # which makes a version sort before the same one without its suffix

    def translate_versions(self, package: Metadata) -> Metadata:
        """Return `package` with each pre-release version spelled so that it sorts first."""

        def translate_version(version: str) -> str:
            # Two tildes, since a development release also precedes the alpha release.
            version = _PRE_RELEASE_PATTERN.sub(
                lambda m: m[1] + ("~~" if m.string[m.end() :].startswith("dev") else "~"), version
            )
            if self.supports_tilde:
                return version
            return re.sub(r"~+", "pre", re.sub(r"~+(?=[A-Za-z])", "", version))

        relations = {
            kind: [each._replace(version=translate_version(each.version)) for each in items]
            for kind, items in package.relations.items()
        }
        return structs.replace(
            package, version=translate_version(package.version), relations=relations
        )

    @abstractmethod
    def get_file_name(self, package: Metadata) -> str: ...

    @abstractmethod
    def write_package(self, package: Metadata, payload: Payload, log_path: Path) -> Path:
        """Write the package file under the parent of `payload.root`, and return its path."""

    def validate_metadata(self, package: Metadata) -> list[str]:
        """Return an error message for each value in `package` that violates `constraints`."""
        values = {
            "name": [package.name, *(r.name for each in package.relations.values() for r in each)],
            "version": [package.version],
            "release": [package.release],
            "conflict": [
                r.format_constraint()
                for k in ("conflicts", "replaces")
                for r in package.relations[k]
            ],
            "provided name": [r.format_constraint() for r in package.relations["provides"]],
        }
        return [
            f"the {field_name} '{value}' {requirement}"
            for field_name, pattern, requirement in self.constraints
            for value in values[field_name]
            if not re.fullmatch(pattern, value)
        ]
