"""One doit run: lock the workspaces, recover from an interrupted run, and save state at the end."""

from collections.abc import Iterable
from contextlib import suppress

from doit_mlbuild.engine import cache_users
from doit_mlbuild.engine.build_log import BuildLog
from doit_mlbuild.engine.step import AnyStep
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.execution import watchdog
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.packaging.steps.artifact import ArtifactStep
from doit_mlbuild.source.work_tree import WorkTree
from doit_mlbuild.source.write_tracking import recover_interrupted_run
from doit_mlbuild.support import console, files
from doit_mlbuild.support.errors import BuildError, format_truncated_list


class Session:
    def __init__(self, command: Iterable[str]) -> None:
        self.log = BuildLog(command)
        self._locked_plans: list[Plan] = []

    def lock_workspaces(self, plans: Iterable[Plan]) -> None:
        """Hold the workspaces of `plans` until the process exits."""
        new = {f"work/{plan.config.name}": plan for plan in plans if plan not in self._locked_plans}
        if not new:
            return
        for plan in new.values():
            cache_users.register_project(plan.workspace.cache_dir, plan.workspace.root)
        lock_paths = {name: plan.workspace.lock_path for name, plan in new.items()}
        last_use_times = watchdog.acquire_workspace_locks(lock_paths)
        for name, plan in new.items():
            self._locked_plans.append(plan)
            if files.get_ctime_ns(plan.config.recipe_path) != plan.config.recipe_ctime_ns:
                path = plan.workspace.get_relative_path(plan.config.recipe_path)
                raise BuildError(
                    f"{path} changed after it was loaded", hint="Run the command again."
                )
            plan.workspace.lockfile.discard_cached_contents()
            for step in plan.steps:
                step.reload_state()
            plan.workspace.state_dir.mkdir(parents=True, exist_ok=True)
            list_written_paths = plan.backend.list_written_paths
            recover_interrupted_run(plan.source.tree, list_written_paths, last_use_times[name])

    def check_step(self, plan: Plan, step: AnyStep) -> list[str]:
        """Return and log the reasons to run `step`, apart from its `file_dep`."""
        try:
            self.lock_workspaces([plan])  # for a dependency of a task that doit created late
            if step is plan.configure:  # doit evaluates it only after a package cache miss
                plan.workspace.set_outputs_current(True)
            reasons = step.get_rebuild_reasons()
            self.log.record_status(step, reasons)
        except (BuildError, OSError) as error:  # running the step raises it again, and reports it
            return [str(error)]
        return reasons

    def run_step(self, plan: Plan, step: AnyStep) -> None:
        is_cached = isinstance(step, ArtifactStep) and step.is_cache_hit
        with self.log.record_execution(step, "cached" if is_cached else "ran"):
            if step is plan.compile:
                for later_step in plan.cache_resolver.requested_steps:
                    later_step.check_before_compile()
            step.run_step()
            if isinstance(step, ArtifactStep):
                plan.cache_resolver.publish_artifact(step, is_rebuilt=True)

    def close_session(self) -> None:
        with suppress(BuildError, OSError):  # all of this only saves time, and the disk may be full
            for plan in self._locked_plans:
                # An artifact that did not need rebuilding may be valid under a new key.
                for step in plan.cache_resolver.artifacts:
                    if (event := self.log.summary.steps.get(step.name)) and not event.seconds:
                        plan.cache_resolver.publish_artifact(step, is_rebuilt=False)
        with suppress(OSError):
            statistics = {plan.config.name: plan.backend.statistics for plan in self._locked_plans}
            for plan in self._locked_plans[:1]:
                self.log.save_summary(plan.workspace.root, statistics)
            for index in (index for plan in self._locked_plans for index in plan.workspace.indexes):
                index.save_index()


def remove_outdated_artifacts(plan: Plan) -> None:
    """Delete from dist/ what the recipe no longer produces, as a clean build would not have it."""
    workspace = plan.workspace
    targets = {
        s.name: set(map(workspace.get_relative_path, s.get_target_paths())) for s in plan.steps
    }
    # A wheel's name is known only after it is built, so its step has no target paths.
    workspace.remove_artifacts(
        name
        for path, name in workspace.list_artifacts().items()
        if name not in targets or (targets[name] and path not in targets[name])
    )


def clean_up_removed_variants(project: Project) -> None:
    """Delete the artifacts of variants that no recipe defines, and report their unsaved edits."""
    names = {plan.config.name for plan in project.plans}
    # An invalid recipe may still define the variant.
    for state_dir in () if project.errors else project.root.glob("work/*/.state"):
        if (name := state_dir.parent.name) in names:
            continue
        workspace = Workspace(project.root, name, state_dir)
        current = {path for plan in project.plans for path in plan.workspace.list_artifacts()}
        for path in workspace.list_artifacts().keys() - current:
            files.remove_path(project.root / path)
            files.remove_empty_parents(project.root / "dist", path.removeprefix("dist/"))
        files.remove_path(state_dir / "dist.json")
        tree = WorkTree(workspace.src_dir, state_dir / "tree", workspace.store)
        with suppress(BuildError):
            if paths := format_truncated_list(tree.get_local_modifications()):
                console.log_notice(
                    f"no recipe defines the variant '{name}', but work/{name}/src has unsaved "
                    f"modifications to {paths}. Restore the variant to save them, or delete "
                    f"work/{name}"
                )
