"""Connect a backend's compiler and linker commands to the job scheduler."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from doit_mlbuild import execution
from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.compilers import ccache
from doit_mlbuild.execution import process
from doit_mlbuild.recipe import placeholders
from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, format_truncated_list
from doit_mlbuild.toolchain import programs

if TYPE_CHECKING:
    from doit_mlbuild.execution.scheduler import JobGroup

JOBS = placeholders.make_placeholder("jobs")
_DEFAULT_DISTCC_SLOTS = 4


def get_launchers(backend: Backend) -> tuple[Path, Path]:
    """Return the paths of the compiler launcher and the linker launcher."""
    launcher = backend.workspace.state_dir / "launch"
    has_ccache = "ccache" in backend.toolchain.tools.programs
    return launcher.with_name("launch-ccache") if has_ccache else launcher, launcher


def install_launchers(backend: Backend) -> None:
    script = Path(execution.__file__).with_name("launch.bash").read_bytes()
    for path in set(get_launchers(backend)):
        files.write_bytes(path, script, executable=True)


def get_max_parallel_jobs(settings: Settings) -> int:
    """Return the number of local jobs plus the slots of all distcc hosts."""
    limits = (re.search(r"/(\d+)", host) for host in settings.distcc)
    return settings.jobs + sum(int(each[1]) if each else _DEFAULT_DISTCC_SLOTS for each in limits)


@contextmanager
def schedule_jobs(
    backend: Backend, get_wrapper: Callable[[list[str], str, str, str], str] = lambda *_: ""
) -> Iterator[dict[str, str]]:
    """Serve the launchers during the block, and yield the variables that they need.

    `get_wrapper(arguments, cwd, output, include_digest)` returns a prefix for a command, or "". A
    wrapped command bypasses ccache.
    """
    from doit_mlbuild.execution.scheduler import SCHEDULER

    def prepare_job(arguments: list[str], cwd: str, output: str) -> str:
        digest = backend.include_directories.digest_search_path(arguments, cwd)
        return f"{digest} {get_wrapper(arguments, cwd, output, digest)}"

    install_launchers(backend)
    peaks_path = backend.workspace.cache_dir / "memory" / f"{backend.config.name}.json"
    group = _create_job_group(
        backend, files.load_record(peaks_path, dict[str, int]) or {}, prepare_job
    )
    try:
        with (
            SCHEDULER.serve_jobs(group) as variables,
            ccache.collect_statistics(backend) as logging,
        ):
            yield variables | logging | _get_distcc_variables(backend)
    except BuildError as error:
        if group.oom_failed_outputs:
            outputs = format_truncated_list(group.oom_failed_outputs)
            error.message = f"{outputs} ran out of memory, even with no other job"
            error.hint += "\nIt needs a machine or a container with more memory."
        raise
    finally:
        with suppress(OSError):  # the cache may be read-only
            files.save_record(peaks_path, group.peak_bytes, shared=True)
        files.remove_path(group.stderr_directory)
        backend.statistics.jobs |= {o: (s, group.peak_bytes[o]) for o, s in group.durations.items()}


def acquire_exclusive(backend: Backend) -> AbstractContextManager[int]:
    """Block all other jobs, for a build with its own scheduler. Yield the bytes that it may use."""
    from doit_mlbuild.execution.scheduler import SCHEDULER

    return SCHEDULER.acquire_exclusive(_create_job_group(backend, {}, lambda *_: ""))


def _create_job_group(
    backend: Backend, peak_bytes: dict[str, int], prepare_job: Callable[[list[str], str, str], str]
) -> "JobGroup":
    from doit_mlbuild.execution.scheduler import JobGroup

    settings = backend.config.settings
    directory = backend.workspace.create_scratch_directory("errors")
    remote_slots = get_max_parallel_jobs(settings) - settings.jobs
    return JobGroup(
        settings.jobs, settings.memory or math.inf, directory, peak_bytes, remote_slots, prepare_job
    )


def _get_distcc_variables(backend: Backend) -> dict[str, str]:
    hosts, job_count = backend.config.settings.distcc, backend.config.settings.jobs
    if not hosts:
        return {}
    directory = backend.workspace.cache_dir / "distcc"
    directory.mkdir(parents=True, exist_ok=True)
    return {
        "MLBUILD_DISTCC": programs.find_program("distcc", process.get_caller_path()) or "distcc",
        # This machine comes last, so that it is free to preprocess and link.
        "DISTCC_HOSTS": " ".join([f"--localslots={job_count}", *hosts, f"localhost/{job_count}"]),
        "DISTCC_DIR": str(directory),
    }
