"""Compute the states of files on disk, hashing only files whose stat signature has changed."""

import marshal
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from doit_mlbuild.support.files import digest_file, digest_value, get_ctime_ns, write_bytes
from doit_mlbuild.support.manifest import (
    ABSENT,
    DIRECTORY,
    Manifest,
    make_file_state,
    make_link_state,
)

_SECOND_NS = 10**9
_CLOCK_TICK_NS = 20 * 10**6
# The ctime and inode number detect modifications that preserve the size and mtime.
_get_signature_fields = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")


class StatIndex:
    """A cache of the file states under `root`, persisted in `index_path` if that is given."""

    def __init__(self, root: Path, index_path: Path | None = None) -> None:
        self.root = root
        self._index_path = index_path
        self._is_dirty = False
        # Each directory's ctime and names at the last scan. -1 is a ctime too recent to trust.
        self._listings: dict[str, tuple[int, list[str]]] = {}
        self._save_lock = threading.Lock()

    @cached_property
    def _cached_states(self) -> dict[str, tuple[int, str]]:
        """(stat signature, file state) by path. marshal loads it four times as fast as JSON."""
        with suppress(FileNotFoundError, EOFError, ValueError, TypeError):
            return dict(marshal.loads(self._index_path.read_bytes())) if self._index_path else {}
        return {}

    def get_file_state(self, path: str) -> str:
        """Return the state of `path`, following symlinks. For a directory, digest its listing."""
        full_path = os.path.join(self.root, path)
        try:
            stat_result = os.stat(full_path)
            if stat.S_ISDIR(stat_result.st_mode):
                path += "/"  # so that `scan_tree` does not take it for a file
            return self._compute_file_state(path, full_path, stat_result)
        except OSError:
            return ABSENT

    def scan_tree(
        self,
        should_skip: Callable[[str], bool] | None = None,
        *,
        with_git: bool = False,
        check_size: Callable[[int, int], None] | None = None,
    ) -> Manifest:
        """`check_size(file_count, size_bytes)` receives running totals before any file is read."""
        manifest: Manifest = {}
        changed_files, total_bytes, self._listings = [], 0, {}
        pending_directories, cached_states = [""], self._cached_states
        while pending_directories:
            directory = pending_directories.pop()
            children = self._stat_children(directory)
            if directory and children == []:
                manifest[directory[:-1]] = DIRECTORY
            for name, stat_result in children or ():
                path = directory + name
                if (name == ".git" and not with_git) or (should_skip and should_skip(path)):
                    continue
                # This lookup dominates a no-op build, so it is inlined from _compute_file_state.
                if (cached := cached_states.get(path)) and cached[0] == hash(
                    _get_signature_fields(stat_result)
                ):
                    manifest[path] = cached[1]
                elif stat.S_ISDIR(stat_result.st_mode):
                    pending_directories.append(path + "/")
                    continue
                else:
                    changed_files.append((path, stat_result))
                if check_size:
                    total_bytes += stat_result.st_size
            if check_size:
                check_size(len(manifest) + len(changed_files), total_bytes)
        for path, stat_result in changed_files:
            with suppress(FileNotFoundError):
                if state := self._compute_file_state(path, f"{self.root}/{path}", stat_result):
                    manifest[path] = state
        for removed_path in (
            cached_states.keys() - manifest.keys() if len(cached_states) > len(manifest) else ()
        ):
            cached_states.pop(removed_path, None)
        return manifest

    def has_changed_directories(self) -> bool:
        """Return True if a file has been added, removed or renamed since the last scan."""
        return not self._listings or any(
            get_ctime_ns(f"{self.root}/{path}") != ctime_ns and not self._has_children(path, names)
            for path, (ctime_ns, names) in self._listings.items()
        )

    def _has_children(self, directory: str, names: list[str]) -> bool:
        """Return True if `directory` has exactly `names`, and the same of them are directories."""
        expected = {name: f"{directory}{name}/" in self._listings for name in names}
        with suppress(OSError), os.scandir(f"{self.root}/{directory}") as entries:
            return expected == {each.name: each.is_dir(follow_symlinks=False) for each in entries}
        return False

    def save_index(self) -> None:
        with self._save_lock:
            if self._is_dirty and self._index_path:
                self._is_dirty = False
                write_bytes(self._index_path, marshal.dumps(dict(self._cached_states), 2))

    def _stat_children(self, directory: str) -> list[tuple[str, os.stat_result]] | None:
        """Return the name and lstat result of each child, or None if `directory` was removed."""
        try:
            descriptor = os.open(f"{self.root}/{directory}", os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return None
        try:
            ctime_ns, children = os.fstat(descriptor).st_ctime_ns, []
            ctime_ns, names = ctime_ns if _is_settled(ctime_ns) else -1, os.listdir(descriptor)
            self._listings[directory] = (ctime_ns, names)
            for name in names:
                try:
                    children.append((name, os.lstat(name, dir_fd=descriptor)))
                except FileNotFoundError:  # removed since listdir, such as an editor's temp file
                    continue
            return children
        finally:
            os.close(descriptor)

    def _compute_file_state(self, path: str, full_path: str, stat_result: os.stat_result) -> str:
        signature = hash(_get_signature_fields(stat_result))
        cached = self._cached_states.get(path)
        if cached and cached[0] == signature:
            return cached[1]
        if stat.S_ISLNK(stat_result.st_mode):
            return make_link_state(os.readlink(full_path))
        if not (stat.S_ISREG(stat_result.st_mode) or path.endswith("/")):
            return ABSENT
        is_cacheable = _is_settled(stat_result.st_ctime_ns)
        if path.endswith("/"):
            state = DIRECTORY + digest_value(sorted({*os.listdir(full_path)} - {"__pycache__"}))
        else:
            state = make_file_state(
                digest_file(full_path), executable=bool(stat_result.st_mode & stat.S_IXUSR)
            )
        if is_cacheable:
            self._cached_states[path] = (signature, state)
            self._is_dirty = True
        return state


def _is_settled(ctime_ns: int) -> bool:
    """Return False if another write could still leave the ctime unchanged."""
    resolution_ns = _CLOCK_TICK_NS if ctime_ns % _SECOND_NS else 2 * _SECOND_NS
    return time.time_ns() - ctime_ns > resolution_ns
