"""The console reporter: one line for each step that runs, each failure once, and a summary."""

from typing import Any

from doit.exceptions import TaskFailed, UnmetDependency
from doit.reporter import ConsoleReporter

from doit_mlbuild.engine.build_log import BuildLog
from doit_mlbuild.frontend.plugin.task import BuildTask
from doit_mlbuild.packaging.steps.artifact import ArtifactStep
from doit_mlbuild.support import console


class StepReporter(ConsoleReporter):  # type: ignore[misc]
    """Overrides the methods of doit's reporter interface."""

    _log: BuildLog | None = None  # set once a step is evaluated
    _has_errors = False
    _has_run_command = False

    def write(self, text: str) -> None:
        console.write_text(self.outstream, text)

    def get_status(self, task: Any) -> None:
        if isinstance(task, BuildTask) and task.step:
            self._log = task.log

    def execute_task(self, task: Any) -> None:
        self._has_run_command |= bool(task.actions) and not task.name.startswith("_")
        if not isinstance(task, BuildTask):
            super().execute_task(task)
        elif task.step and not task.step.is_hidden:
            is_cached = isinstance(task.step, ArtifactStep) and task.step.is_cache_hit
            note = self._colorize("faint", " (from the package cache)") if is_cached else ""
            self.write(f".  {task.name}{note}\n")

    def skip_uptodate(self, task: Any) -> None:
        if not isinstance(task, BuildTask):
            super().skip_uptodate(task)

    def skip_ignore(self, task: Any) -> None:
        if not (isinstance(task, BuildTask) and task.name.startswith("_")):
            super().skip_ignore(task)

    def add_failure(self, task: Any, fail: Any) -> None:
        self._has_errors = True
        if not isinstance(task, BuildTask):
            super().add_failure(task, fail)
        elif not isinstance(fail, UnmetDependency):
            title = task.step.title if task.step else task.name.removeprefix("_expand:")
            message = fail.message if isinstance(fail, TaskFailed) else fail.get_msg()
            self.write(f"{self._colorize('red', f'{title} failed')}\n{message}\n")

    def runtime_error(self, msg: str) -> None:
        self._has_errors = True
        self.write(f"{self._colorize('red', 'ERROR:')} {msg}\n")

    def complete_run(self) -> None:
        super().complete_run()
        if not (self._log and console.verbosity):
            return
        if self._log.summary.has_executed_steps:
            *artifacts, status = self._log.summary.format_lines(has_errors=self._has_errors)
            status = self._colorize("red" if self._has_errors else "green", status)
            self.write("".join(f"{line}\n" for line in (*artifacts, status)))
        elif not (self._has_errors or self._has_run_command):
            self.write("Up to date\n")

    def _colorize(self, color: str, text: str) -> str:
        return console.colorize(self.outstream, color, text)
