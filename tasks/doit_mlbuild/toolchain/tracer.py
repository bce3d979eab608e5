"""Find strace on the PATH, or install it into the cache, apart from any recipe's toolchain."""

import threading
from pathlib import Path

from doit_mlbuild.execution import process, tracer
from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.support import console, files
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.toolchain import conda, programs

_lock = threading.Lock()
_tracers: dict[bool, str] = {}  # by the `trace` setting


def obtain_tracer(settings: Settings, cache_dir: Path) -> str:
    """Return the path of a working strace, or "" with one notice if tracing is unavailable."""
    with _lock:
        if settings.trace not in _tracers:
            try:
                _tracers[settings.trace] = (
                    _find_or_install(settings, cache_dir) if settings.trace else ""
                )
            except (BuildError, OSError) as error:
                _tracers[settings.trace] = ""
                console.log_notice(
                    f"cannot trace file accesses: {str(error).splitlines()[0]}. Build commands "
                    "will rerun on every build, and no package will be stored in the cache"
                )
        return _tracers[settings.trace]


def _find_or_install(settings: Settings, cache_dir: Path) -> str:
    path = programs.find_program("strace", process.get_caller_path())
    if path and tracer.is_usable(path):
        return path
    if path and b"--seccomp-bpf" in process.run_command([path, "-h"], check=False).stdout:
        raise BuildError(f"{path} does not work, so ptrace is probably forbidden here")
    record_path = cache_dir / "tracer.json"
    packages = files.load_record(record_path, tuple[str, ...]) or ()
    if not conda.is_installed(prefix := conda.get_prefix(packages, cache_dir)):
        solution = conda.solve_packages(("strace",), cache_dir, settings)
        conda.install_packages(solution, cache_dir, settings)
        files.save_record(record_path, solution.packages, shared=True)
        prefix = conda.get_prefix(solution.packages, cache_dir)
    if not tracer.is_usable(path := f"{prefix}/bin/strace"):
        raise BuildError(f"{path} does not work, so ptrace is probably forbidden here")
    return path
