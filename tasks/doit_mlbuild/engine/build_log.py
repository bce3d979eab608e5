"""Which steps ran in one doit run, why, and for how long. The summary and the report read it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.engine.step import AnyStep
from doit_mlbuild.support import files, units
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.secrets import redact_secrets

SUMMARY_PATH = "work/.last-build.json"  # relative to the project root


class CompileStatistics(Struct):
    hits: int = 0  # of ccache
    misses: int = 0
    jobs: dict[str, tuple[float, int]] = {}  # by output: duration in seconds, and peak bytes


class StepEvent(Struct):
    dependencies: list[str]
    reasons: list[str]
    outcome: str  # up-to-date, skipped, ran, cached or failed
    started: float = 0  # seconds since the start of the run
    seconds: float = 0
    error: str = ""


class BuildSummary(Struct):
    command: list[str]
    start_time: float
    seconds: float = 0
    steps: dict[str, StepEvent] = {}
    statistics: dict[str, CompileStatistics] = {}  # by variant
    artifacts: dict[str, int] = {}  # files written to dist/, with their sizes

    @property
    def has_executed_steps(self) -> bool:
        return any(event.seconds for event in self.steps.values())

    def format_lines(self, *, has_errors: bool = False) -> Iterator[str]:
        """Yield a line for each artifact, then one with the duration and the cache hit rates."""
        for path, size in sorted(self.artifacts.items()):
            yield f"Made {path} ({units.format_size(size)})"
        outcomes = [event.outcome for event in self.steps.values()]
        status = "Failed after" if has_errors or "failed" in outcomes else "Done in"
        parts = [f"{status} {units.format_duration(self.seconds)}"]
        hits = sum(each.hits for each in self.statistics.values())
        if total := hits + sum(each.misses for each in self.statistics.values()):
            parts.append(f"ccache hit {hits} of {total} ({hits / total:.0%})")
        if cached_count := outcomes.count("cached"):
            parts.append(f"{cached_count} from the package cache")
        yield "; ".join(parts)


class BuildLog:
    def __init__(self, command: Iterable[str]) -> None:
        self.summary = BuildSummary(list(map(redact_secrets, command)), time.time())
        self._start_time = time.monotonic()

    def record_status(self, step: AnyStep, reasons: list[str], outcome: str = "up-to-date") -> None:
        if not step.is_hidden:
            names = [
                visible.name
                for each in step.get_prerequisites()
                for visible in (each.dependencies if each.is_hidden else [each])
            ]
            self.summary.steps[step.name] = StepEvent(names, reasons, outcome)

    @contextmanager
    def record_execution(self, step: AnyStep, outcome: str) -> Iterator[None]:
        """Time the enclosed execution of `step`, and record `outcome` unless it raises."""
        event = self.summary.steps.get(step.name) or StepEvent([], [], "")
        event.reasons += step.describe_changed_dependencies()
        event.started, event.outcome = self._get_elapsed_seconds(), "failed"
        try:
            yield
            event.outcome = outcome
        except (BuildError, OSError) as error:
            event.error = str(error)
            self.summary.steps.setdefault(step.name, event)  # a hidden step appears if it fails
            raise
        finally:
            event.seconds = self._get_elapsed_seconds() - event.started
        for path, state in step.result.outputs.items():
            if state and path.startswith("dist/") and step.kind != "sbom":
                self.summary.artifacts[path] = (step.workspace.root / path).stat().st_size

    def save_summary(self, project_root: Path, statistics: dict[str, CompileStatistics]) -> None:
        """Write the summary for `doit report`. A run that executed no step keeps the last one."""
        self.summary.seconds, self.summary.statistics = self._get_elapsed_seconds(), statistics
        if self.summary.has_executed_steps:
            files.save_record(project_root / SUMMARY_PATH, self.summary, shared=True)

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time
