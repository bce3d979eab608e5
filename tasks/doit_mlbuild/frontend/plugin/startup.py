"""What happens once all tasks are loaded, the user's included, and before any of them runs."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from doit_mlbuild.engine.step import AnyStep, sort_topologically
from doit_mlbuild.frontend import preflight
from doit_mlbuild.frontend.plugin import commands, doit_internals
from doit_mlbuild.frontend.plugin.registry import TaskRegistry
from doit_mlbuild.frontend.plugin.task import BuildTask
from doit_mlbuild.frontend.session import clean_up_removed_variants, remove_outdated_artifacts
from doit_mlbuild.support import console, manifest
from doit_mlbuild.support.errors import BuildError, suggest_name

_PARALLEL_STEP_COUNT = 6


def prepare_command(registry: TaskRegistry, task_list: list[Any], options: dict[str, Any]) -> None:
    command = registry.command
    user_tasks = {task.name: task for task in task_list if not isinstance(task, BuildTask)}
    # The user's own task replaces a group or a command of the same name, such as `test`.
    for name in user_tasks.keys() & commands.TASK_PREFIXES & registry.tasks.keys():
        del registry.tasks[name]
    task_list[:] = [*registry.tasks.values(), *user_tasks.values()]
    _validate_task_names(registry, user_tasks)
    if command.name == "run":
        command.select_tasks(command.arguments or [commands.HELP_TASK])
        _prepare_run(registry, user_tasks, options)
    elif command.name == "clean" and not options["dryrun"]:
        clean_up_removed_variants(registry.project)
    elif command.name == "forget" and not command.arguments:
        command.select_tasks([task.name for task in task_list])


def _validate_task_names(registry: TaskRegistry, user_tasks: dict[str, Any]) -> None:
    """An invalid recipe stops a command only if the command may refer to that recipe."""
    project, command = registry.project, registry.command
    # A listing may have created no step tasks.
    dependents = () if command.name in ("list", "tabcompletion") else user_tasks.values()
    names = [*command.arguments, *(name for task in dependents for name in task.task_dep)]
    prefixes = set(commands.TASK_PREFIXES) - user_tasks.keys()
    ours = [name for name in names if name.partition(":")[0] in prefixes and name not in user_tasks]
    unresolved = [name for name in ours if name not in registry.tasks or name in commands.GROUPS]
    errors = "" if "doctor" in ours else "\n".join(dict.fromkeys(map(str, project.errors)))
    if errors and (not project.plans or (unresolved and command.name != "list")):
        raise BuildError(errors)
    if errors and command.arguments in ([], ["options"]):
        print(errors, file=sys.stderr)
    if not errors and not project.errors:
        project.reject_unknown_names(project.plans, _is_user_variable)
    if any(name.partition(":")[0] == "build" for name in command.arguments):
        # Conventions of other build tools.
        for argument in command.arguments:
            if argument.startswith(("-j", "--jobs")):
                raise BuildError(f"there is no option {argument}", hint="Give it as jobs=N.")
            if (
                "build" in ours
                and f"build:{argument}" in registry.tasks
                and argument not in user_tasks
            ):
                hint = f"Did you mean 'build:{argument}'?"
                raise BuildError(f"there is no task '{argument}'", hint=hint)
    # `doit info` would end in a traceback for any unknown name.
    for name in command.arguments if command.name == "info" else unresolved:
        if name not in registry.tasks and name not in user_tasks and "*" not in name:
            similar = [
                each for each in registry.tasks if each.startswith(f"{name.partition(':')[0]}:")
            ]
            message = f"there is no task '{name}' with these options"
            raise BuildError(message, hint=suggest_name(name, similar))


def _prepare_run(
    registry: TaskRegistry, user_tasks: dict[str, Any], options: dict[str, Any]
) -> None:
    command, tasks = registry.command, {**registry.tasks, **user_tasks}

    def collect_closure(names: Iterable[str]) -> list[str]:
        def list_edges(name: str) -> list[str]:
            task = tasks.get(name)  # a delayed subtask has none yet
            return [*task.task_dep, *task.calc_dep, *task.setup_tasks] if task else []

        return sort_topologically(names, list_edges)

    def has_dynamic_edges(name: str) -> bool:
        """The dependencies of a delayed task, or from a `calc_dep`, may turn out to be any step."""
        return name not in registry.tasks and (
            name not in tasks or bool(tasks[name].loader or tasks[name].calc_dep)
        )

    selected, generated_steps = command.resolve_selection(), set()
    for step, producer in _find_input_producers(registry, user_tasks):
        # The producer may depend on the build, as a report in a `path: .` source does.
        if not any(n == step.name or has_dynamic_edges(n) for n in collect_closure([producer])):
            tasks[step.name].task_dep.append(producer)
            generated_steps.add(step)
    for task in (registry.tasks[name] for name in selected if name in registry.tasks):
        if task.usage:
            subject = "package" if "<package>" in task.usage else "variant"
            raise BuildError(f"'{task.name}' needs a {subject}", hint=task.usage)
    if "prune" in selected and "prune" in registry.tasks:  # so that it runs last
        tasks["prune"].task_dep += [n for n in selected if n in registry.tasks and n != "prune"]
    names = collect_closure(selected)
    needed = [registry.tasks[name] for name in names if name in registry.tasks]
    groups = {task.name.partition(":")[0] for task in needed}
    if groups & {"install", "uninstall"}:
        from doit_mlbuild.frontend.commands import install

        install.get_prefix(command.variables)  # fail before the build, not after it
    if "why" in groups and any(task.locks_workspace for task in needed):
        raise BuildError("run why: on its own, since it describes the state before a build")
    if plans := list(dict.fromkeys(task.plan for task in needed if task.plan)):
        registry.project.reject_unknown_names(plans, _is_user_variable)
    steps = [task.step for task in needed if task.step]
    if errors := preflight.check_preconditions([s for s in steps if s not in generated_steps]):
        raise BuildError("\n".join(errors))

    registry.session.lock_workspaces(
        task.plan for task in needed if task.plan and task.locks_workspace
    )
    is_dynamic = any(map(has_dynamic_edges, names))
    for plan in registry.project.plans if is_dynamic else plans:
        forced = [plan.compile] if is_dynamic or options.get("always") else []
        requested = (
            plan.steps if is_dynamic else [s for s in steps if s.workspace is plan.workspace]
        )
        plan.cache_resolver.request_artifacts([*requested, *forced], fetch=True)
    for plan in {task.plan for task in needed if task.plan and task.name.startswith("build:")}:
        remove_outdated_artifacts(plan)
        for warning in preflight.check_resources(plan):
            console.log_notice(warning)
    if "build" in groups:
        clean_up_removed_variants(registry.project)
    # Steps share state in memory, so they need threads. The user's tasks may not be thread-safe.
    default_count = _PARALLEL_STEP_COUNT if len(needed) == len(names) else 0
    if "watch" in groups:  # it handles signals, which only the main thread can
        options["num_process"] = default_count = 0
    if "num_process" in options:  # `doit strace` has no such option
        options.update(par_type="thread", num_process=options["num_process"] or default_count)


def _find_input_producers(
    registry: TaskRegistry, user_tasks: dict[str, Any]
) -> Iterable[tuple[AnyStep, str]]:
    """Yield each step with each user's task that has one of the step's input files as a target."""
    producers: dict[str, list[tuple[str, str]]] = {}
    for name, task in user_tasks.items():
        for target in map(os.path.abspath, task.targets):
            for path in (target, *manifest.iterate_parents(target)):
                producers.setdefault(path, []).append((name, target))
    for step in registry.steps_by_stamp.values() if producers else ():
        for input_path in step.input_paths:
            candidates = producers.get(os.path.abspath(input_path), ())
            yield from ((step, name) for name, target in candidates if not step.is_excluded(target))


def _is_user_variable(name: str) -> bool:
    """Return True if `doit.get_var` has been called with `name`, or a project module has that call.

    The source is searched for calls in actions, which run later, and before this plugin's import.
    """
    pattern = re.compile(rf"""get_var\(\s*(?:name\s*=\s*)?["']{re.escape(name)}["']""".encode())
    paths = (getattr(module, "__file__", None) or "" for module in list(sys.modules.values()))
    return name in doit_internals.requested_variables or any(
        pattern.search(Path(path).read_bytes())
        for path in paths
        if path.endswith(".py")
        and not path.startswith((f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"))
    )
