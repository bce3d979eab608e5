"""Create the doit tasks for every step of every recipe, as one graph."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from doit_mlbuild.engine.step import AnyStep, expand_dynamic_steps
from doit_mlbuild.frontend.commands.why import RebuildPredictor
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.frontend.plugin.doit_internals import DoitCommand
from doit_mlbuild.frontend.plugin.task import (
    CACHE_MISS,
    BuildAction,
    BuildTask,
    UpToDateCheck,
    wire_dependencies,
)
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.frontend.session import Session
from doit_mlbuild.packaging.steps.artifact import SelectStep


class TaskRegistry:
    def __init__(self, project: Project, command: DoitCommand) -> None:
        self.project, self.command = project, command
        self.session = Session([*command.arguments, *map("=".join, command.variables.items())])
        self.tasks: dict[str, BuildTask] = {}
        self.targets: set[str] = set()
        self.steps_by_stamp: dict[str, AnyStep] = {}

    @cached_property
    def predictor(self) -> RebuildPredictor:
        return RebuildPredictor(self.project.plans)

    def add_task(
        self,
        name: str,
        doc: str,
        action: Callable[[], Any] | None,
        plan: Plan | None = None,
        **attributes: Any,
    ) -> BuildTask:
        group, colon, _ = name.partition(":")
        attributes.setdefault("subtask_of", group if colon else None)
        actions = [BuildAction(action, name)] if action else None
        task = BuildTask(name, actions, doc=doc, io={"capture": False}, **attributes)
        task.plan, task.log, self.tasks[name] = plan, self.session.log, task
        return task

    def add_step_tasks(self, plan: Plan, *, with_dynamic_steps: bool) -> None:
        """`with_dynamic_steps` adds those that stored results list, which a run adds as it goes."""
        for step in expand_dynamic_steps(plan.steps) if with_dynamic_steps else plan.steps:
            self._add_step_task(plan, step)
        for next_step in (plan.configure, plan.compile):
            look_up = partial(self._look_up_artifacts, plan, next_step)
            task_dep = [step.name for step in next_step.dependencies]
            self.add_task(f"_lookup:{next_step.name}", "", look_up, task_dep=task_dep)

    def create_clean_actions(self, plan: Plan, steps: Sequence[AnyStep]) -> list[BuildAction]:
        def remove_outputs() -> None:
            if plan.workspace.work_dir.exists():
                self.session.lock_workspaces([plan])
                for step in steps:
                    step.remove_outputs()

        return [BuildAction(remove_outputs, "remove its outputs")]

    def _add_step_task(self, plan: Plan, step: AnyStep) -> BuildTask:
        # A dynamic step's task may exist already, from a result that has since been replaced.
        if not (task := self.tasks.get(step.name)):
            targets = [
                step.stamp_path,
                *map(plan.workspace.get_relative_path, step.get_target_paths()),
            ]
            self.targets.update(targets)
            task = self.add_task(
                step.name,
                step.doc,
                lambda: self.session.run_step(plan, self.steps_by_stamp[step.stamp_path]),
                plan,
                targets=targets,
                uptodate=[UpToDateCheck(partial(self._get_rebuild_reasons, plan, step.stamp_path))],
                clean=[] if step.is_hidden else self.create_clean_actions(plan, [step]),
                **self._wire_step(plan, step),
            )
        task.step, task.owned_steps, task.locks_workspace = step, [step], True
        self.steps_by_stamp[step.stamp_path] = step
        if step.has_dynamic_steps:
            expand = partial(self._expand_dynamic_steps, plan, step.stamp_path)
            self.tasks.get(name := f"_expand:{step.name}") or self.add_task(
                name, "", expand, task_dep=[step.name]
            )
        return task

    def _wire_step(self, plan: Plan, step: AnyStep) -> dict[str, Any]:
        if self.command.name != "run":  # only `run` evaluates `calc_dep`
            order_only = [step.parent] if step.parent else step.order_only_dependencies
            return wire_dependencies(step.get_dependencies(), order_only) | {"calc_dep": []}
        if step.parent:
            return {"task_dep": [f"_expand:{step.parent.name}"]}
        attributes = wire_dependencies(step.dependencies, step.order_only_dependencies)
        if isinstance(step, SelectStep):
            attributes["calc_dep"].append(f"_lookup:{plan.configure.name}")
        return attributes

    def _get_rebuild_reasons(self, plan: Plan, stamp_path: str) -> list[str]:
        step = self.steps_by_stamp[stamp_path]
        if self.command.name == "run":
            return self.session.check_step(plan, step)
        # Other commands run no dependency first, so its effect must be predicted.
        return self.predictor.predict_step(step).reasons

    def _expand_dynamic_steps(self, plan: Plan, stamp_path: str) -> dict[str, Any]:
        """Add tasks for the steps that a result lists, and return them as `calc_dep` values."""
        known_names, steps = set(self.tasks), self.steps_by_stamp[stamp_path].dynamic_steps
        for step in steps:
            self._add_step_task(plan, step)
        for name in self.tasks.keys() - known_names:
            self.command.add_running_task(self.tasks[name])
        return wire_dependencies(steps)

    def _look_up_artifacts(self, plan: Plan, next_step: AnyStep) -> dict[str, Any]:
        """Return `calc_dep` values: none on a hit, else the next lookup, or finally a miss."""
        resolver = plan.cache_resolver
        if resolver.look_up_artifacts(next_step):
            plan.workspace.set_outputs_current(False)
            for step in resolver.list_build_steps():
                if step.name not in self.session.log.summary.steps:
                    self.session.log.record_status(step, [], "skipped")
            return {}
        if next_step is plan.configure:
            return {"calc_dep": [f"_lookup:{plan.compile.name}"]}
        return {CACHE_MISS: True}
