"""What else is in an install prefix: symlinked directories, and other installers' files."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.packaging import wheel_record
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError

_MAX_LINK_HOPS = 40


class PathResolver:
    """Gives each installed file one name, relative to the prefix if a path under it reaches it."""

    def __init__(self, prefix: Path, links: Mapping[str, str | None]) -> None:
        """`links` overrides the disk, by path: with a link's target, or None to follow no link."""
        self._root = os.path.realpath(prefix)
        self._links = {os.path.join(self._root, path): target for path, target in links.items()}
        self._directories = {"/": ("/", "/")}

    def resolve_file(self, path: str) -> str:
        directory, name = os.path.split(path)
        return os.path.normpath(os.path.join(self.resolve_directory(directory), name))

    def resolve_directory(self, path: str) -> str:
        name = self._resolve(os.path.join(self._root, path))[0]
        return os.path.relpath(name, self._root) if self._is_inside(name) else name

    def get_real_path(self, path: str) -> str:
        return self._resolve(os.path.join(self._root, path))[1]

    def _is_inside(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._root.rstrip('/')}/")

    def _resolve(self, directory: str, hop_count: int = 0) -> tuple[str, str]:
        """Return the name and the real path of the absolute `directory`.

        The name keeps a link that leads out of the prefix, so that its target can move.
        """
        if hop_count > _MAX_LINK_HOPS:
            raise BuildError(f"{directory} is in a loop of symlinks")
        if directory not in self._directories:
            parent, base = os.path.split(directory)
            parents = self._resolve(parent if parent != directory else "/", hop_count)
            name, real = (os.path.normpath(os.path.join(each, base)) for each in parents)
            is_link = os.path.islink(real) and os.path.isdir(real)
            if target := self._links.get(name, os.readlink(real) if is_link else None):
                real = self._resolve(os.path.join(parents[1], target), hop_count + 1)[1]
                alias = os.path.normpath(os.path.join(parents[0], target))
                # Such as lib64, a link to lib, which is a link to another disk.
                if self._is_inside(alias) and os.path.realpath(alias) == real:
                    name = self._resolve(alias, hop_count + 1)[0]
            self._directories[directory] = (real if self._is_inside(real) else name, real)
        return self._directories[directory]


class _CondaRecord(Struct):
    files: list[str] = []


def find_foreign_owners(
    prefix: Path, paths: Collection[str], is_ours: Callable[[str], bool]
) -> dict[str, str]:
    """Return the package, of conda or a Python installer, that claims each of `paths`, if any.

    `is_ours(path)` tells whether that file is as doit-mlbuild installed it.
    """
    resolver = PathResolver(prefix, {})

    def iterate_claims() -> Iterator[tuple[str, str]]:
        for path in prefix.glob("conda-meta/*.json"):
            record = files.load_record(path, _CondaRecord) or _CondaRecord()
            yield from ((each, f"conda's {path.stem}") for each in record.files)
        matches = (re.match(r".*/(site|dist)-packages(?=/)", path) for path in paths)
        for site in {match[0] for match in matches if match}:
            for marker in (prefix / site).glob("*.dist-info/INSTALLER"):
                directory = f"{site}/{marker.parent.name}"
                if is_ours(f"{directory}/INSTALLER") and is_ours(f"{directory}/RECORD"):
                    continue
                with suppress(OSError, ValueError):
                    owner = f"{marker.read_text().strip()}'s {marker.parent.stem}"
                    rows = wheel_record.parse_rows(marker.with_name("RECORD").read_bytes())
                    yield from ((f"{site}/{name}", owner) for name in rows)

    claims = ((resolver.resolve_file(path), owner) for path, owner in iterate_claims())
    return {path: owner for path, owner in claims if path in paths}
