"""The doit task, action and `uptodate` types that steps and commands are wrapped in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from doit.action import PythonAction
from doit.exceptions import TaskFailed
from doit.task import Task

from doit_mlbuild.engine.build_log import BuildLog
from doit_mlbuild.engine.step import AnyStep
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.packaging.steps.artifact import SelectStep
from doit_mlbuild.support.errors import BuildError

CACHE_MISS = "is_cache_miss"  # a value of a lookup task


def wire_dependencies(
    steps: Iterable[AnyStep], order_only: Iterable[AnyStep] = ()
) -> dict[str, Any]:
    """Return the task attributes that make a task depend on `steps` and wait for `order_only`."""
    every_step = [*(steps := list(steps)), *order_only]
    return {
        "file_dep": [step.stamp_path for step in steps],
        # doit derives this from `file_dep` too, but in no fixed order.
        "task_dep": [step.name for step in every_step],
        "calc_dep": [f"_expand:{step.name}" for step in every_step if step.has_dynamic_steps],
    }


class BuildAction(PythonAction):  # type: ignore[misc]
    """Reports BuildError and OSError as task failures, without a traceback."""

    def __init__(self, function: Callable[[], Any], description: str) -> None:
        def call_function() -> Any:
            try:
                return function()
            except (BuildError, OSError) as error:
                return TaskFailed(str(error))

        super().__init__(call_function)
        self._description = description

    def __str__(self) -> str:
        return self._description


class UpToDateCheck:
    """True when `get_reasons` returns nothing. `doit info` prints the reasons through `repr`."""

    def __init__(self, get_reasons: Callable[[], list[str]]) -> None:
        self._get_reasons = get_reasons

    def __call__(self) -> bool:
        self._reasons = self._get_reasons()
        return not self._reasons

    def __repr__(self) -> str:
        return "\n    - ".join(self._reasons)


class BuildTask(Task):  # type: ignore[misc]
    log: BuildLog
    plan: Plan | None = None
    step: AnyStep | None = None
    owned_steps: Sequence[AnyStep] = ()  # what `doit forget` acts on
    locks_workspace = False
    usage = ""  # set on a group that must not run as a whole

    def update_deps(self, deps: dict[str, Any]) -> None:
        """doit passes the values of a `calc_dep` task, which several tasks share.

        Each keeps only its own stamp files, so that a wheel does not wait for the stage step.
        """
        if deps.get(CACHE_MISS) and isinstance(self.step, SelectStep):
            deps = wire_dependencies(self.step.build_steps)
        own = {step.stamp_path for step in self.step.get_dependencies()} if self.step else set()
        super().update_deps(deps | {"file_dep": own.intersection(deps.get("file_dep", ()))})
