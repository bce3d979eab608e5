"""Terminate every process that a run started.

Ninja puts each compiler in its own process group, and servers start new sessions, so a run's
processes are identified by a token in their environment. The watchdog also executes this file as a
script after the run is killed, so it imports nothing from the package.
"""

import os
import signal
import sys
import time
from contextlib import suppress

RUN_TOKEN_VARIABLE = "MLBUILD_RUN"
_GRACE_SECONDS = 2.0


def _find_run_pids(run_token: str, known_pids: set[int]) -> set[int]:
    """Return the live processes that have `run_token` or are in `known_pids`, with descendants."""
    import psutil

    run_pids: set[int] = set()
    parent_pids: dict[int, int] = {}
    for process in psutil.process_iter(["environ", "ppid", "status"]):
        environment = process.info["environ"]  # None if access is denied
        if environment is not None and process.info["status"] != psutil.STATUS_ZOMBIE:
            parent_pids[process.pid] = process.info["ppid"]
            if process.pid in known_pids or environment.get(RUN_TOKEN_VARIABLE) == run_token:
                run_pids.add(process.pid)
    # A child that cleared its environment is identified by its parent. Process.children would
    # rescan every process for each parent.
    while children := {pid for pid, parent in parent_pids.items() if parent in run_pids} - run_pids:
        run_pids |= children
    return run_pids


def terminate_processes(run_token: str) -> None:
    """Terminate the processes of the run `run_token`, and wait until they have exited.

    SIGTERM lets Ninja remove partially written outputs. SIGKILL follows after the grace period.
    """
    deadline = time.monotonic() + _GRACE_SECONDS
    signaled_pids: set[int] = set()
    live_pids: set[int] = set()
    while live_pids := _find_run_pids(run_token, live_pids):
        is_overdue = time.monotonic() > deadline
        for pid in live_pids if is_overdue else live_pids - signaled_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if is_overdue else signal.SIGTERM)
        signaled_pids |= live_pids
        time.sleep(0.01)


if __name__ == "__main__":
    terminate_processes(sys.argv[1])
    for lock_path in sys.argv[2:]:
        os.truncate(lock_path, 0)  # the new mtime records when the run ended
