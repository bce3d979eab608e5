"""Admission control, by CPU and memory, for the compile jobs of all variants in a run.

launch.bash writes "request PID" and "done PID STATUS" to the scheduler's pipe, and reads the reply
("run", "distribute" or "finish") from its own file descriptor 9. A server thread sends the replies,
samples each job's memory use, and retries jobs that ran out of memory.
"""

import math
import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from doit_mlbuild.execution import diagnosis, machine, scheduling_policy
from doit_mlbuild.support import console, files
from doit_mlbuild.support.units import format_size

_MIN_SAMPLE_INTERVAL_SECONDS, _MAX_SAMPLE_INTERVAL_SECONDS = 0.05, 0.5
_MAX_GROWTH_BYTES_PER_SECOND = 16 << 30  # of all jobs together
_USABLE_MEMORY_FRACTION = 0.95  # leaves a margin for growth between two samples
_EXCLUSIVE_MEMORY_FRACTION = 0.67  # Bazel's default, since it only estimates its jobs' memory


@dataclass(eq=False)
class JobGroup:
    """The resource limits and job statistics of one variant's compile step."""

    core_count: int
    memory_limit: float
    stderr_directory: Path  # has one file per job, named by PID
    peak_bytes: dict[str, int]  # by output path; includes earlier builds
    remote_slots: int
    # From a job's command, directory and output: the rest of the reply that starts it.
    prepare_job: Callable[[list[str], str, str], str]
    durations: dict[str, float] = field(default_factory=dict)
    oom_failed_outputs: list[str] = field(default_factory=list)  # killed with no concurrent job
    _peak_totals: dict[str, tuple[int, int]] = field(default_factory=dict)  # suffix: (sum, count)

    def estimate_peak_bytes(self, output: str) -> float:
        """Return the recorded peak of `output`, or else the mean for outputs with its suffix."""
        total_bytes, job_count = self._peak_totals.get(_get_suffix(output), (0, 1))
        return self.peak_bytes.get(output, total_bytes / job_count)

    def record_peak_bytes(self, output: str, peak_bytes: int) -> None:
        total_bytes, job_count = self._peak_totals.get(_get_suffix(output), (0, 0))
        self._peak_totals[_get_suffix(output)] = (total_bytes + peak_bytes, job_count + 1)
        self.peak_bytes[output] = peak_bytes


@dataclass(eq=False, kw_only=True)
class _Job(scheduling_policy.Job):
    group: JobGroup
    pid: int = 0  # 0 for a backend that schedules its own jobs
    output: str = ""
    parameters: str = ""
    start_time: float = 0
    kill_count: int = 0
    has_run_concurrently: bool = False
    is_preempted: bool = False
    admitted: threading.Event = field(default_factory=threading.Event)


class JobScheduler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Job] = []
        self._running: list[_Job] = []
        self._budget = self._free_bytes = 0.0  # at the last sample

    @contextmanager
    def serve_jobs(self, group: JobGroup) -> Iterator[dict[str, str]]:
        """Schedule the jobs of `group` during the block. Yield the variables for launch.bash."""
        os.mkfifo(pipe_path := group.stderr_directory / "requests")
        read_fd, write_fd = (os.open(pipe_path, os.O_RDWR) for _ in range(2))
        server = threading.Thread(target=self._serve_requests, args=(read_fd, group), daemon=True)
        server.start()
        try:
            yield {
                "MLBUILD_SCHEDULER": str(pipe_path),
                "MLBUILD_STDERR_DIR": str(group.stderr_directory),
            }
        finally:
            os.write(write_fd, b"close\n")
            server.join()
            os.close(read_fd)
            os.close(write_fd)
            self._remove_group(group)

    @contextmanager
    def acquire_exclusive(self, group: JobGroup) -> Iterator[int]:
        """Block all other jobs while `group` runs its own scheduler. Yield its budget in bytes."""
        job = _Job(group.core_count, group.memory_limit, expected_bytes=math.inf, group=group)
        with self._lock:
            self._waiting.append(job)
            self._admit_jobs()
        try:
            job.admitted.wait()
            usable_bytes = _EXCLUSIVE_MEMORY_FRACTION * machine.get_available_memory()
            yield int(min(group.memory_limit, usable_bytes))
        finally:
            self._remove_group(group)

    def _remove_group(self, group: JobGroup) -> None:
        with self._lock:
            self._waiting = [job for job in self._waiting if job.group is not group]
            self._running = [job for job in self._running if job.group is not group]
            self._admit_jobs()

    def _serve_requests(self, read_fd: int, group: JobGroup) -> None:
        last_sample_time, buffer = 0.0, b""
        while True:
            if select.select([read_fd], [], [], self._get_sample_interval())[0]:
                buffer += os.read(read_fd, 1 << 16)
            *lines, buffer = buffer.split(b"\n")
            with self._lock:
                for message_type, *arguments in map(bytes.split, lines):
                    if message_type == b"close":
                        return
                    handler = self._enqueue_job if message_type == b"request" else self._finish_job
                    handler(group, *map(int, arguments))
                if time.monotonic() - last_sample_time >= self._get_sample_interval():
                    last_sample_time = time.monotonic()
                    self._enforce_memory_budget()
                self._admit_jobs()

    def _get_sample_interval(self) -> float:
        """Sampling costs CPU, so it is frequent only for a new job, or if memory is short."""
        ages = [time.monotonic() - job.start_time for job in [*self._running]]
        seconds = min(self._free_bytes / _MAX_GROWTH_BYTES_PER_SECOND, min(ages, default=0) / 4)
        return min(max(seconds, _MIN_SAMPLE_INTERVAL_SECONDS), _MAX_SAMPLE_INTERVAL_SECONDS)

    def _enqueue_job(self, group: JobGroup, pid: int) -> None:
        command = machine.get_command_line(pid)[2:]  # without bash and launch.bash
        output = command[command.index("-o") + 1] if "-o" in command[:-1] else "".join(command[-1:])
        parameters = ""
        with suppress(OSError):  # the launcher may have been killed
            parameters = group.prepare_job(command, os.readlink(f"/proc/{pid}/cwd"), output)
        is_distributable = "-c" in command and not command[0].endswith("nvcc")
        self._waiting.append(
            _Job(
                group.core_count,
                group.memory_limit,
                remote_slots=group.remote_slots if is_distributable else 0,
                group=group,
                pid=pid,
                output=output,
                parameters=parameters,
            )
        )

    def _finish_job(self, group: JobGroup, pid: int, exit_status: int) -> None:
        if not (job := next((job for job in self._running if job.pid == pid), None)):
            return None
        self._running.remove(job)
        if exit_status and (job.is_preempted or _is_out_of_memory(job, exit_status)):
            if job.has_run_concurrently:
                return self._retry_job(job)
            group.oom_failed_outputs.append(job.output)
        seconds = group.durations[job.output] = time.monotonic() - job.start_time
        # A short job may be a ccache hit, whose low peak must not replace that of a real compile.
        if job.peak_bytes > group.peak_bytes.get(job.output, -1) or seconds > 2:
            group.record_peak_bytes(job.output, job.peak_bytes)
        return _send_reply(job, "finish")

    def _retry_job(self, job: _Job) -> None:
        job.kill_count += 1
        job.expected_bytes = scheduling_policy.estimate_memory_after_kill(
            job, self._running, job.kill_count
        )
        job.group.record_peak_bytes(
            job.output, int(job.peak_bytes * scheduling_policy.PEAK_GROWTH_FACTOR)
        )
        console.log_notice(
            f"{os.path.basename(job.output)} ran out of memory at {format_size(job.peak_bytes)}; "
            "retrying with fewer jobs in parallel"
        )
        self._waiting.insert(0, job)

    def _enforce_memory_budget(self) -> None:
        for job in [job for job in self._running if job.pid]:
            if not machine.get_command_line(job.pid):  # killed before it sent "done"
                self._running.remove(job)
            job.used_bytes = sum(
                map(machine.get_process_memory, machine.iterate_descendants(job.pid))
            )
            job.peak_bytes = max(job.peak_bytes, job.used_bytes)
        # The bytes that all jobs together may use, including their current use.
        budget = self._budget = _USABLE_MEMORY_FRACTION * (
            machine.get_available_memory() + sum(job.used_bytes for job in self._running)
        )
        limit = min([budget, *(job.group.memory_limit for job in self._running)])
        self._free_bytes = limit - sum(job.used_bytes for job in self._running)
        if any(job.is_preempted for job in self._running):
            return
        if victim := scheduling_policy.select_job_to_preempt(self._running, budget):
            victim.is_preempted = True
            for pid in list(machine.iterate_descendants(victim.pid)):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _admit_jobs(self) -> None:
        if not self._waiting:
            return
        for job in self._waiting:
            if job.pid and not job.kill_count:
                job.expected_bytes = job.group.estimate_peak_bytes(job.output)
        for job in list(
            scheduling_policy.select_startable_jobs(self._waiting, self._running, self._budget)
        ):
            self._waiting.remove(job)
            self._running.append(job)
            job.start_time, job.used_bytes, job.is_preempted = time.monotonic(), 0, False
            for running_job in self._running:
                running_job.has_run_concurrently = len(self._running) > 1
            job.admitted.set()
            if job.pid:
                mode = "distribute" if job.remote_slots else "run"
                _send_reply(job, f"{mode} {job.parameters}")


def _is_out_of_memory(job: _Job, exit_status: int) -> bool:
    stderr = files.read_tail(job.group.stderr_directory / str(job.pid))
    return (
        exit_status == 128 + signal.SIGKILL
        or (exit_status == 255 and not stderr)  # ccache's exit status after any signal
        or bool(re.search(diagnosis.OUT_OF_MEMORY_PATTERN, os.fsdecode(stderr)))
    )


def _send_reply(job: _Job, reply: str) -> None:
    with (
        suppress(OSError),  # the launcher may have been killed
        open(os.open(f"/proc/{job.pid}/fd/9", os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe,
    ):
        pipe.write(f"{reply}\n".encode())


def _get_suffix(output: str) -> str:
    """Return the last two file name extensions of `output`, such as "cu.o"."""
    return ".".join(os.path.basename(output).split(".")[1:][-2:])


SCHEDULER = JobScheduler()
