"""Lock a run's work directories until all of its processes have exited, even after SIGKILL."""

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from doit_mlbuild.execution import reaper
from doit_mlbuild.execution.process import RUN_TOKEN
from doit_mlbuild.support.locks import acquire_lock

# A normal exit sends a line. EOF means that the run was killed; only then does Python start.
_WATCHDOG_SCRIPT = 'read -r _ || exec "$@"'


def acquire_workspace_locks(lock_paths: Mapping[str, Path]) -> dict[str, int]:
    """Lock `lock_paths`, keyed by work directory name, until this process exits.

    Return the time in ns at which each work directory was last in use, by name.
    """
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                signal.signal(signal_number, _handle_termination_signal)
    open_lock_files, last_use_times_ns = [], {}
    # A fixed lock order prevents deadlock between concurrent runs.
    for name, path in sorted(lock_paths.items()):
        lock_file = acquire_lock(path, name)
        lock_file.seek(0)
        if stale_run_token := lock_file.read().decode():
            reaper.terminate_processes(stale_run_token)  # that run's watchdog was killed too
            lock_file.truncate(0)
        last_use_times_ns[name] = os.fstat(lock_file.fileno()).st_mtime_ns
        lock_file.write(RUN_TOKEN.encode())
        open_lock_files.append(lock_file)

    # -P keeps the script's directory off sys.path. -I would also hide a psutil that is installed
    # in the user site directory or on PYTHONPATH.
    reaper_command = [sys.executable, "-P", reaper.__file__, RUN_TOKEN, *lock_paths.values()]
    # The watchdog inherits the locks, so the next run blocks until the reaper has finished.
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "mlbuild-watchdog", *map(str, reaper_command)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[lock_file.fileno() for lock_file in open_lock_files],
        start_new_session=True,
    )

    @atexit.register
    def release_locks() -> None:
        watchdog.communicate(b"\n")
        for lock_file in open_lock_files:
            lock_file.truncate(0)
            lock_file.close()

    return last_use_times_ns


def _handle_termination_signal(signal_number: int, _frame: object) -> None:
    """Terminate the children, then re-raise the signal. Steps are crash-safe without cleanup."""
    signal.signal(signal_number, signal.SIG_DFL)
    try:
        reaper.terminate_processes(RUN_TOKEN)
        os.write(2, b"\ninterrupted; run the same command to resume\n")
    finally:
        os.kill(os.getpid(), signal_number)
