"""Memory statistics of the host, its cgroups and individual processes.

Importing psutil takes about 8 ms, so each function imports it on first use.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from doit_mlbuild.support import cgroups
from doit_mlbuild.support.cgroups import read_kernel_file

# The limit file, the usage file, and a pattern for the reclaimable page cache in memory.stat.
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", "(?:in)?active_file"),
    ("memory.high", "memory.current", "(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def get_available_memory() -> int:
    """Return the bytes that can still be allocated, under the tightest host or cgroup limit."""
    import psutil

    host_memory = psutil.virtual_memory()  # psutil does not read cgroup limits
    available_bytes = host_memory.available
    for limit_bytes, usage_path, reclaimable_pattern in _find_cgroup_limits(host_memory.total):
        statistics = read_kernel_file(usage_path.with_name("memory.stat"))
        reclaimable = re.findall(rf"(?m)^{reclaimable_pattern} +(\d+)", statistics)
        used_bytes = int(usage_path.read_bytes()) - sum(map(int, reclaimable))
        available_bytes = min(available_bytes, limit_bytes - used_bytes)
    return available_bytes


def iterate_descendants(pid: int) -> Iterator[int]:
    """Yield the descendants of `pid`, each parent before its children."""
    # The job scheduler calls this up to 20 times a second per job. psutil's Process.children scans
    # every process on the host: with 100 processes it takes 2.5 ms, against 0.1 ms here.
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in map(int, read_kernel_file(f"/proc/{pid}/task/{thread}/children").split()):
                yield child
                yield from iterate_descendants(child)


def get_process_memory(pid: int) -> int:
    """Return the resident bytes of `pid` without reclaimable file mappings, or 0 if it exited."""
    import psutil

    with suppress(psutil.Error, OSError):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared
    return 0


def get_command_line(pid: int) -> list[str]:
    import psutil

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).cmdline()
    return []


@cache
def _find_cgroup_limits(physical_bytes: int) -> list[tuple[int, Path, str]]:
    return [
        (int(limit), directory / usage_file, reclaimable_pattern)
        for directory in cgroups.list_directories("memory")
        for limit_file, usage_file, reclaimable_pattern in _CGROUP_MEMORY_FILES
        # An unlimited cgroup has "max" in v2, and a number near 2**63 in v1.
        if (limit := read_kernel_file(directory / limit_file).strip()).isdecimal()
        and int(limit) < physical_bytes
    ]
