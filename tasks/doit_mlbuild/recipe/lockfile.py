"""The lockfile, configs/<recipe>.lock: checksums, commits and toolchains pinned on first use."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from doit_mlbuild.recipe import document
from doit_mlbuild.recipe.decode import decode_node
from doit_mlbuild.recipe.model import Item
from doit_mlbuild.recipe.scalars import Sha1, Sha256
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.locks import acquire_lock

_FORMAT_VERSION = 1
_CONDA_PREFIX = "conda "  # of a key in `sources`
_HEADER = "# Written by doit-mlbuild. Commit it. Delete an entry to have it pinned afresh.\n"


class ToolchainPin(Item, frozen=True, kw_only=True):
    platform: str
    specs: tuple[str, ...]
    packages: tuple[str, ...]


class LockfileContents(Item, frozen=True, kw_only=True):
    format: int
    sources: dict[str, Sha256] = {}  # noqa: RUF012
    commits: dict[str, Sha1] = {}  # noqa: RUF012
    toolchains: tuple[ToolchainPin, ...] = ()


def get_conda_stem(path: str) -> str:
    """Return name-version-build, for the `path` of a package's file in a channel."""
    return path.rpartition("/")[2].removesuffix(".conda").removesuffix(".tar.bz2")


def describe_move(old: str | None, new: str) -> str:
    """Return a predicate for the name of a pin, whose value was `old` and is `new`."""
    if not old:
        return f"is now {new}"
    return f"is still {new}" if old == new else f"moved from {old} to {new}"


class Lockfile:
    def __init__(self, path: Path, relative_path: str, mutex_path: Path) -> None:
        self.relative_path = relative_path
        self._path = path
        self._mutex_path = mutex_path
        self._cached_tables: dict[str, dict[Any, Any]] = {}
        self._thread_lock = threading.RLock()  # parallel steps read and add pins concurrently

    def get_source_checksum(self, identity: str) -> str | None:
        return self._tables["sources"].get(identity)

    def get_commit(self, identity: str) -> str | None:
        return self._tables["commits"].get(identity)

    def get_toolchain_packages(
        self, platform: str, specs: tuple[str, ...]
    ) -> tuple[str, ...] | None:
        return self._tables["toolchains"].get((platform, specs))

    def pin_source(self, identity: str, sha256: str, *, replace: bool = False) -> None:
        self._write_pins({"sources": {identity: sha256}}, replace)

    def pin_commit(self, identity: str, commit: str, *, replace: bool = False) -> None:
        self._write_pins({"commits": {identity: commit}}, replace)

    def pin_toolchain(
        self,
        platform: str,
        specs: tuple[str, ...],
        packages: tuple[str, ...],
        checksums: Mapping[str, str],
        *,
        replace: bool = False,
    ) -> None:
        """`checksums` has the SHA-256 of the packages' files, by their path in the channel."""
        sources = {_CONDA_PREFIX + path: digest for path, digest in checksums.items()}
        self._write_pins({"toolchains": {(platform, specs): packages}, "sources": sources}, replace)

    def get_conda_checksums(self) -> dict[str, str]:
        sources = self._tables["sources"].items()
        return {k.removeprefix(_CONDA_PREFIX): v for k, v in sources if k.startswith(_CONDA_PREFIX)}

    def discard_cached_contents(self) -> None:
        self._cached_tables = {}

    @property
    def _tables(self) -> dict[str, dict[Any, Any]]:
        with self._thread_lock:
            self._cached_tables = self._cached_tables or self._read_tables()
            return self._cached_tables

    def _read_tables(self) -> dict[str, dict[Any, Any]]:
        if not self._path.exists():
            return {"sources": {}, "commits": {}, "toolchains": {}}
        root = document.read_document(self._path, self.relative_path)
        if (version := root.get_value("format")) and decode_node(version, int) > _FORMAT_VERSION:
            raise BuildError("this lockfile requires a newer doit-mlbuild", version.location)
        contents = decode_node(root, LockfileContents)
        return {
            "sources": contents.sources,
            "commits": contents.commits,
            "toolchains": {(pin.platform, pin.specs): pin.packages for pin in contents.toolchains},
        }

    def _write_pins(self, pins: Mapping[str, dict[Any, Any]], replace: bool) -> None:
        """Add `pins`, given by table name. An existing pin is kept unless `replace`.

        Other processes may have written the lockfile, so it is reread while the lock is held.
        """
        with self._thread_lock, acquire_lock(self._mutex_path, self.relative_path):
            tables = self._read_tables()
            for name, new in pins.items():
                tables[name] = tables[name] | new if replace else new | tables[name]
            stems = {p.replace("=", "-") for each in tables["toolchains"].values() for p in each}
            for key in [key for key in tables["sources"] if key.startswith(_CONDA_PREFIX)]:
                if get_conda_stem(key) not in stems:
                    del tables["sources"][key]
            contents = {
                "format": _FORMAT_VERSION,
                "sources": dict(sorted(tables["sources"].items())),
                "commits": dict(sorted(tables["commits"].items())),
                "toolchains": [
                    {"platform": platform, "specs": list(specs), "packages": list(packages)}
                    for (platform, specs), packages in sorted(tables["toolchains"].items())
                ],
            }
            text = yaml.safe_dump(
                {name: value for name, value in contents.items() if value}, sort_keys=False
            )
            files.write_durably(self._path, (_HEADER + text).encode())
            self._cached_tables = tables
