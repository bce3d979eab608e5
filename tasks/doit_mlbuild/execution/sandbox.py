"""Confine the writes of child processes with Landlock, which needs no privilege."""

import ctypes
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 8, 1 << 14
_CHANGE_DIRECTORY = (1 << 14) - (1 << 4)  # remove, create, link or rename any kind of file
_libc = ctypes.CDLL(None, use_errno=True)


class _PathRule(ctypes.Structure):
    _layout_, _pack_ = "ms", 1
    _fields_ = (("allowed_access", ctypes.c_uint64), ("parent_fd", ctypes.c_int32))


@cache
def get_restricted_access() -> int:
    """Return the access rights that this kernel can restrict, or 0 if Landlock is unusable."""
    version = _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    # Version 1 forbids every rename between directories.
    return 0 if version < 2 else _WRITE_FILE | _CHANGE_DIRECTORY | _TRUNCATE * (version > 2)


def call_confined(
    function: Callable[[], T], writable_paths: Iterable[str | Path], marker_directory: Path
) -> T:
    """Call `function` in a thread whose children can write only under `writable_paths`.

    They can also create files under `marker_directory`, but write nothing into them.
    """
    if not (access := get_restricted_access()):
        return function()

    def restrict_and_call() -> T:
        ruleset = _call_kernel(_CREATE_RULESET, ctypes.byref(ctypes.c_uint64(access)), 8, 0)
        for path, allowed in [
            *((p, access) for p in writable_paths),
            (marker_directory, _MAKE_FILE),
        ]:
            with suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_PATH)
                allowed &= access if os.path.isdir(path) else _WRITE_FILE | _TRUNCATE
                _call_kernel(_ADD_RULE, ruleset, 1, ctypes.byref(_PathRule(allowed, descriptor)), 0)
                os.close(descriptor)
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call_kernel(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
        return function()

    # The restriction is permanent, and applies only to the calling thread and its children.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(restrict_and_call).result()


def _call_kernel(number: int, *arguments: object) -> int:
    values = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := _libc.syscall(number, *values)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return int(result)
