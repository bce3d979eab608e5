"""Which projects use the cache directory, and whether a run is using it now."""

import fcntl
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from doit_mlbuild.support import console, files


@cache
def _open_directory(cache_dir: Path) -> int:
    """The descriptor, and so its lock, lasts until the process exits."""
    files.try_create_directory(cache_dir)
    return os.open(cache_dir, os.O_RDONLY)


def register_project(cache_dir: Path, project_root: Path) -> None:
    """Make `prune` wait for this process, and keep what the project uses."""
    with suppress(OSError):  # the cache may be read-only, or on a file system without locks
        fcntl.flock(_open_directory(cache_dir), fcntl.LOCK_SH)
        link = cache_dir / "projects" / files.digest_bytes(os.fsencode(project_root))[:16]
        if not os.path.lexists(link):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(project_root)


def wait_for_other_runs(cache_dir: Path) -> None:
    """Block until no other process uses the cache, and keep them out until this one exits."""
    try:
        fcntl.flock(_open_directory(cache_dir), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        console.log_notice("waiting for other runs to finish with the cache")
        fcntl.flock(_open_directory(cache_dir), fcntl.LOCK_EX)


def list_projects(cache_dir: Path) -> list[Path]:
    """Return the registered projects that still exist, and forget the others."""
    for link in cache_dir.glob("projects/*"):
        with suppress(PermissionError):
            if not link.exists():
                link.unlink()
    return [link.readlink() for link in cache_dir.glob("projects/*")]
