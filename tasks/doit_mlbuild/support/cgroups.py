"""The control groups of this process, in versions 1 and 2, and their CPU quota."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


def read_kernel_file(path: str | Path) -> str:
    """Return the text of `path`, or "" if its process or cgroup controller does not exist."""
    with suppress(OSError), open(path, "rb", buffering=0) as stream:
        return os.fsdecode(stream.read())
    return ""


def list_directories(controller: str) -> list[Path]:
    """Return the cgroup for `controller` and its ancestors. A container's is at the root."""
    return [
        ROOT / (controller if names else "") / cgroup
        for names, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)", read_kernel_file(MEMBERSHIP_FILE))
        if not names or controller in names.split(",")
        for cgroup in (Path(path), *Path(path).parents)
    ]


def count_usable_cores() -> int:
    """Return the cores in the affinity mask, or the tightest CPU quota rounded up, if less."""
    counts = [len(os.sched_getaffinity(0))]
    for directory in list_directories("cpu"):
        text = read_kernel_file(f"{directory}/cpu.max") or "".join(
            read_kernel_file(f"{directory}/cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        if match := re.fullmatch(r"(\d+)\s(\d+)\s*", text):  # unlimited is "max" or -1
            counts.append(math.ceil(int(match[1]) / int(match[2])))
    return min(counts)
