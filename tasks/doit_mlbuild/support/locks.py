"""Advisory file locks, which the kernel releases even if the owning process is killed."""

import fcntl
from pathlib import Path
from typing import BinaryIO

from doit_mlbuild.support import console


def acquire_lock(path: Path, resource_name: str) -> BinaryIO:
    """Block until `path` is locked, and return the open file; closing it releases the lock.

    `resource_name` identifies the locked resource in the notice that is logged while waiting.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.open("a+b", buffering=0)
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        console.log_notice(f"waiting for another run to release the lock on {resource_name}")
        fcntl.flock(lock_file, fcntl.LOCK_EX)
    return lock_file
