"""Select a command's inputs from its file accesses."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache

from doit_mlbuild.engine.inputs import (
    CPU,
    MODIFIED_DURING_BUILD,
    UNTRACED,
    VENV_PREFIX,
    digest_cpu_features,
)
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.execution import process
from doit_mlbuild.execution.tracer import FileAccesses
from doit_mlbuild.support import manifest

# Kernel interfaces, and host configuration that any command reads but no output should depend on.
_IGNORED_PATTERN = re.compile(
    r"/(proc|sys|dev(?!/shm/)|(var/)?run/(nscd|systemd)|usr/(lib|share)/locale|usr/lib/ssl"
    r"|etc/(ld\.so\.(cache|preload)|passwd|group|nsswitch\.conf|localtime|hosts|host\.conf"
    r"|resolv\.conf|gai\.conf|ssl|pki))(/|$)"
)
_BYTECODE_PATTERN = re.compile(r"/__pycache__/([^/.]+)\.[^/]+\.pyc$")


def collect_inputs(
    workspace: Workspace,
    accesses: FileAccesses,
    *,
    is_tracked: Callable[[str], bool],
    stat_is_read: bool,
    search_path: str,
    temporary_directories: Iterable[str] = (),
) -> dict[str, str]:
    """Return the state of each input that `accesses` shows, by name.

    A file of the work directory is an input only if `is_tracked(path)`. Set `stat_is_read` if the
    command may skip work by comparing mtimes. `search_path` is the command's PATH.
    """
    if not accesses.is_complete:
        return {UNTRACED: MODIFIED_DURING_BUILD}
    work_prefix, written = f"{workspace.work_dir}/", accesses.written
    excluded = tuple(f"{each}/" for each in (workspace.cache_dir, *temporary_directories))
    roots = (work_prefix, VENV_PREFIX, *excluded)
    ancestors = {each for root in roots for each in ("/", *manifest.iterate_parents(root))}

    def is_external(path: str) -> bool:
        return not (
            path in written
            or path in ancestors
            or path.startswith((work_prefix, *excluded))
            or _IGNORED_PATTERN.match(path)
            or "/__pycache__" in path
        )

    # Python validates cached bytecode against its source, which it then does not read.
    read = {_BYTECODE_PATTERN.sub(r"/\1.py", path) for path in accesses.read}
    if stat_is_read:
        read.update(filter(os.path.isfile, accesses.probed - read))
    inputs = {CPU: digest_cpu_features()} if "/proc/cpuinfo" in read else {}
    for path in read | accesses.listed:
        is_internal = path.startswith(work_prefix)
        if is_external(path) or (
            is_internal and (is_tracked(path) or workspace.is_private_source(path))
        ):
            start_time_ns = 0 if path in written else accesses.start_time_ns
            inputs[workspace.get_input_name(path)] = workspace.record_file_state(
                path, start_time_ns
            )
    for path in accesses.probed - read - accesses.listed:
        if is_external(path) or workspace.is_private_source(path):
            name = f"?{workspace.get_input_name(path)}"
            inputs[name] = workspace.get_file_state(name) or MODIFIED_DURING_BUILD

    missing = set(filter(is_external, accesses.missing))
    if (caller_path := process.get_caller_path()) in search_path:
        # A search starts in the first directory. Its result counts, not the directories it skips.
        directories = list(map(os.path.normpath, caller_path.split(":")))
        for directory, _, name in (p.rpartition("/") for p in (*missing, *read, *accesses.probed)):
            if directory == directories[0]:
                inputs[f"$PATH/{name}"] = workspace.get_file_state(f"$PATH/{name}")
                missing -= {f"{each}/{name}" for each in directories}
    exists = cache(os.path.lexists)
    for path in missing:
        # One missing directory stands for every path below it.
        while not exists(parent := os.path.dirname(path)):
            path = parent
        name = f"?{workspace.get_input_name(path)}"
        state = workspace.get_file_state(name)
        is_dangling = state.endswith(": False")
        inputs[name] = state if is_dangling else manifest.ABSENT
    return inputs
