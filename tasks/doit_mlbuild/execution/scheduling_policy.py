"""Admission and preemption decisions of the job scheduler, as pure functions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

PEAK_GROWTH_FACTOR = 1.25  # a killed job needs more memory than its observed peak


@dataclass(eq=False)
class Job:
    core_count: int
    memory_limit: float  # in bytes, for all running jobs together
    remote_slots: int = 0  # distcc slots in addition to core_count; 0 for a local-only job
    expected_bytes: float = 0  # infinite for a job that must run exclusively
    used_bytes: int = 0
    peak_bytes: int = 0

    @property
    def reserved_bytes(self) -> float:
        return max(self.expected_bytes, self.used_bytes)


JobT = TypeVar("JobT", bound=Job)


def select_startable_jobs(
    waiting: Sequence[JobT], running: Sequence[JobT], memory_budget: float
) -> Iterator[JobT]:
    """Yield, in FIFO order, the `waiting` jobs that fit the core count and `memory_budget`.

    A job may bypass one that is blocked on memory only if both fit once the largest running job
    has exited. This prevents starvation of the blocked job.
    """
    running = list(running)
    blocked_bytes = 0.0
    for job in waiting:
        competing_jobs = [other for other in running if job.remote_slots or not other.remote_slots]
        if len(competing_jobs) >= job.core_count + job.remote_slots:
            continue
        reservations = sorted(other.reserved_bytes for other in running)
        bytes_with_blocked_job = sum(reservations[:-1]) + blocked_bytes if blocked_bytes else 0
        required_bytes = max(sum(reservations), bytes_with_blocked_job) + job.expected_bytes
        if not running or required_bytes <= min(job.memory_limit, memory_budget):
            running.append(job)
            yield job
        else:
            blocked_bytes = blocked_bytes or job.expected_bytes


def select_job_to_preempt(running: Sequence[JobT], memory_budget: float) -> JobT | None:
    """Return the second largest `running` job if memory use exceeds `memory_budget`, else None.

    The largest job is never preempted, because restarting it would waste the most work.
    """
    if len(running) < 2:
        return None
    second_largest = sorted(running, key=lambda job: job.used_bytes)[-2]
    is_over_budget = sum(job.used_bytes for job in running) > min(
        second_largest.memory_limit, memory_budget
    )
    return second_largest if is_over_budget and second_largest.used_bytes else None


def estimate_memory_after_kill(job: Job, other_jobs: Sequence[Job], kill_count: int) -> float:
    """Return the bytes to reserve for a retry of `job`, which was killed `kill_count` times.

    Its own peak was truncated by the kill, so the peaks of the concurrent `other_jobs` count too.
    """
    if kill_count > 1:
        return math.inf
    return PEAK_GROWTH_FACTOR * max(
        job.expected_bytes, job.peak_bytes, *(other.peak_bytes for other in other_jobs)
    )
