"""Create the doit tasks that are not steps: build:, the other commands, and the groups."""

import pkgutil
import sys
from functools import partial
from typing import Any

from doit import get_initial_workdir

from doit_mlbuild.frontend import preflight
from doit_mlbuild.frontend.commands import overview, why
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.frontend.plugin.registry import TaskRegistry
from doit_mlbuild.frontend.plugin.task import UpToDateCheck, wire_dependencies
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.packaging import metadata
from doit_mlbuild.support.errors import BuildError

HELP_TASK = "_mlbuild_help"
# By task name: the function as module:name, its summary, and its arguments.
_VARIANT_COMMANDS: dict[str, tuple[str, str, str]] = {
    "diff": ("modifications:print_diff", "Print local modifications as a patch", "[files=A,B]"),
    "save": ("modifications:save_patch", "Save them as a new patch", "name=NAME [files=A,B]"),
    "fold": ("modifications:fold_into_patch", "Add them to a patch", "name=NAME [files=A,B]"),
    "discard": ("modifications:discard_modifications", "Revert them, with a backup", "[files=A,B]"),
    "keep": ("modifications:keep_modifications", "Let them win the next conflict", "[files=A,B]"),
    "update": ("update:update_lockfile", "Update git branches' pins, or one pin", "[name=NAME]"),
}
_STEP_KINDS = (
    *("submodule", "patch", "fixup", "source", "toolchain", "configure"),
    *("compile", "wheel", "stage", "package", "sbom", "test"),
)
_GROUP_DOCS = {
    "build": "Build every package",
    "why": "Show what a build would run, and why: why:<package>",
    "fetch": "Download all that a build needs: fetch:<variant>",
    "check-unity": "Compare a unity build with a per-file build: check-unity:<variant>",
    "dry-run": "Have Bazel analyze its targets, compiling nothing: dry-run:<variant>",
}
# Groups that must not run as a whole.
_GROUP_USAGES = {
    "watch": "Build a package again after each save: watch:<package>",
    "install": "Install a package under a prefix: install:<package> prefix=DIR [python=]",
    "uninstall": "Remove an installed package: uninstall:<package> prefix=DIR",
    **{n: f"{doc}: {n}:<variant> {args}" for n, (_, doc, args) in _VARIANT_COMMANDS.items()},
}
GROUPS = (*_GROUP_DOCS, *_GROUP_USAGES, *_STEP_KINDS)  # each covers all recipes
TASK_PREFIXES = (*GROUPS, "doctor", "options", "prune", "report")


def add_command_tasks(registry: TaskRegistry, *, is_short_listing: bool) -> None:
    """`is_short_listing` makes each build: task top-level, since `doit list` hides subtasks.

    Otherwise they are subtasks, because tab completion offers only those.
    """
    project, build_group = registry.project, None if is_short_listing else "build"
    for plan in project.plans:
        _add_package_tasks(registry, plan, build_group)
        _add_variant_tasks(registry, plan)
    # A package may have left the recipe since it was installed.
    names = [f"uninstall:{name}" for plan in project.plans for name in plan.packages]
    names += [a for a in registry.command.arguments if a.startswith("uninstall:") and "*" not in a]
    for name, _, package in (name.partition(":") for name in names):
        action = partial(
            _call_command, "install:uninstall_package", package, registry.command.variables
        )
        registry.add_task(f"{name}:{package}", f"Remove {package} from prefix=DIR", action)
    _add_groups(registry)
    # After the groups, since `build` must not turn every option on.
    for package, (name, option) in project.package_options.items():
        if f"build:{package}" not in registry.tasks:
            error = BuildError(f"{package} is built only with {name}=true", option.location)
            registry.add_task(
                f"build:{package}",
                f"{option.help or package} (turns on {name})",
                partial(_raise_error, error),
                subtask_of=build_group,
            )
    builds = {name: task.doc for name, task in registry.tasks.items() if name.startswith("build:")}
    registry.add_task(HELP_TASK, "", partial(overview.print_help, builds))
    registry.add_task(
        "doctor",
        "Check the tools, disk and memory: doctor[:<variant>]",
        partial(preflight.run_doctor, project.plans, project.errors),
    )
    registry.add_task(
        "options",
        "Show options, their defaults, and variants: options[:<recipe>]",
        partial(overview.print_options, project.plans),
    )
    registry.add_task(
        "prune",
        "Free space in the caches: prune [package_cache_size=10G]",
        partial(_call_command, "prune:prune_caches", project),
    )
    registry.add_task(
        "report",
        "Describe the last build, in work/report.html",
        partial(_write_report, project),
    )


def _add_package_tasks(registry: TaskRegistry, plan: Plan, build_group: str | None) -> None:
    recipe, command, dependencies = (
        plan.config.recipe,
        registry.command,
        plan.package_set.dependencies,
    )
    earlier: set[str] = set()
    for name, steps in plan.package_steps.items():  # dependencies come first
        spec = recipe.packages[name]
        # Direct edges keep the graph linear in size. A dependency cycle lists its steps instead.
        task_dep = [f"build:{each}" for each in dependencies[name] if each in earlier]
        last_steps = (
            [*steps, *plan.standalone_steps]
            if earlier.issuperset(dependencies[name])
            else plan.list_top_level_steps(name)
        )
        earlier.add(name)
        check = UpToDateCheck(partial(_predict_package_reasons, registry, plan, name))
        registry.add_task(
            f"build:{name}",
            spec.summary or recipe.summary or f"Build and test {name}",
            None,
            plan,
            task_dep=[*task_dep, *(step.name for step in last_steps)],
            uptodate=[] if command.name == "run" else [check],
            clean=registry.create_clean_actions(plan, steps),
            subtask_of=build_group,
            meta=metadata.create_metadata(plan.config, name, spec).get_display_fields(),
        ).owned_steps = steps
        explain = partial(lambda name: why.explain_build(plan, name, registry.predictor), name)
        registry.add_task(f"why:{name}", f"Show what build:{name} would run", explain, plan)
        watch = partial(_watch_package, registry, plan, name)
        registry.add_task(f"watch:{name}", f"Run build:{name} after each save", watch, plan)
        names = (
            _call_command("install:list_packages_to_install", plan, name, command.variables)
            if f"install:{name}" in command.arguments
            else [name]
        )
        registry.add_task(
            f"install:{name}",
            f"Build {name}, and install it under prefix=DIR",
            partial(_call_command, "install:install_packages", plan, names, command.variables),
            plan,
            task_dep=[f"build:{each}" for each in names],
        ).locks_workspace = True


def _add_variant_tasks(registry: TaskRegistry, plan: Plan) -> None:
    name, variables = plan.config.name, registry.command.variables
    for verb, (function, doc, _) in _VARIANT_COMMANDS.items():
        registry.add_task(
            f"{verb}:{name}",
            doc,
            partial(_call_command, function, plan, variables),
            plan,
            task_dep=[plan.source.name] if verb == "fold" else [],  # it reads each patch's result
        ).locks_workspace = verb != "diff"
    if getattr(plan.backend.section, "unity", ()):
        registry.add_task(
            f"check-unity:{name}",
            "Compare its unity build with a per-file build",
            partial(_call_command, "check_unity:check_unity_build", plan),
            plan,
            task_dep=[plan.compile.name],
        ).locks_workspace = True
    fetch_tasks = [registry.add_task(f"_tracer:{name}", "", plan.workspace.obtain_tracer).name]
    fetch_tasks += [plan.toolchain.name] if plan.toolchain.uses_network else []
    if plan.backend.supports_dry_run:
        dry_run = registry.add_task(
            f"dry-run:{name}",
            "Have the build system analyze its targets and fetch their dependencies",
            partial(_run_dry_run, plan),
            plan,
            task_dep=[plan.configure.name],
        )
        fetch_tasks.append(dry_run.name)
    for kind in ("fetch", "submodule", "patch", "fixup"):
        steps = [step for step in plan.steps if step.kind == kind]
        if kind == "submodule":
            steps = [step for step in plan.source.stack.fetches if step.has_dynamic_steps]
        doc, attributes = f"Every {kind} of the variant", wire_dependencies([], steps)
        if kind == "fetch":
            doc = "Download all that the variant needs to build with no network"
            attributes["task_dep"] += fetch_tasks
        registry.add_task(f"{kind}:{name}", doc, None, **attributes)
    registry.add_task(
        f"doctor:{name}", "Check this variant", partial(preflight.run_doctor, [plan], [])
    )
    siblings = [
        p for p in registry.project.plans if p.config.recipe_path == plan.config.recipe_path
    ]
    for each in (name, plan.config.recipe.name):
        registry.add_task(
            f"options:{each}", "Show its options", partial(overview.print_options, siblings)
        )


def _add_groups(registry: TaskRegistry) -> None:
    for group in GROUPS:
        members = [name for name in registry.tasks if name.startswith(f"{group}:")]
        if members or group not in ("dry-run", "check-unity"):
            registry.add_task(
                group,
                _GROUP_DOCS.get(group) or _GROUP_USAGES.get(group) or f"Every {group} step",
                None,
                task_dep=members,
                has_subtask=True,
                subtask_of="steps" if group in _STEP_KINDS else None,  # hides it from `doit list`
            ).usage = _GROUP_USAGES.get(group, "")


def _predict_package_reasons(registry: TaskRegistry, plan: Plan, package: str) -> list[str]:
    predictions = registry.predictor.predict_build(plan.list_top_level_steps(package))
    return [
        f"{step.name}: {reason}" for step, each in predictions.items() for reason in each.reasons
    ]


def _watch_package(registry: TaskRegistry, plan: Plan, package: str) -> None:
    task_name, variables = f"watch:{package}", registry.command.variables
    if task_name not in sys.argv or registry.command.arguments != [task_name]:
        raise BuildError(f"{task_name} must be the only task on the command line")
    arguments = [f"build:{package}" if each == task_name else each for each in sys.argv[1:]]
    load_project = partial(Project, registry.project.root, variables, [package])
    _call_command("watch:watch_package", plan, load_project, arguments, get_initial_workdir())


def _run_dry_run(plan: Plan) -> None:
    runner = plan.compile.runner  # the next compile must know what this run reads
    log = runner.log = runner.log.with_name("dry-run.log")
    log.write_text("")
    try:
        plan.backend.run_dry_run(plan.compile.action, runner)
    finally:
        runner.remove_private_directory()
    print(f"{plan.config.name} is ready to compile; see {plan.workspace.get_relative_path(log)}")


def _call_command(function: str, *arguments: object) -> Any:
    """Import the module of `function` only now, since every run loads this one."""
    return pkgutil.resolve_name(f"doit_mlbuild.frontend.commands.{function}")(*arguments)


def _raise_error(error: BuildError) -> None:
    raise error


def _write_report(project: Project) -> None:
    from doit_mlbuild.frontend import report

    report.write_report(project.root)
