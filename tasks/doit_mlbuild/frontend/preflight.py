"""Quick checks that run before a long build starts, and the doctor command that prints them."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from doit_mlbuild.engine.step import AnyStep
from doit_mlbuild.execution import machine
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.source import git
from doit_mlbuild.support import units
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.toolchain.programs import MissingToolsError
from doit_mlbuild.toolchain.step import ToolchainStep


def check_preconditions(steps: Collection[AnyStep], *, run_tools: bool = False) -> list[str]:
    """Return a message for each certain failure of `steps`.

    Test compiles are slow and a build does them anyway, so they run only if `run_tools` is set or
    another check has failed.
    """
    errors = [error for step in steps for error in step.check_preconditions()]
    required = {name for step in steps for name in step.required_programs}
    missing = {name for name in required if not shutil.which(name)}
    # Only before a step's first run, so that a no-op starts no process for it.
    if "git" not in missing and any(
        "git" in step.required_programs and (run_tools or not step.get_state_path(".json").exists())
        for step in steps
    ):
        errors += git.check_version()
    for step in steps if run_tools or errors or missing else ():
        errors += step.check_installed_tools() if isinstance(step, ToolchainStep) else []
    missing.update(*(error.names for error in errors if isinstance(error, MissingToolsError)))
    errors = [error for error in errors if not isinstance(error, MissingToolsError)]
    errors += [MissingToolsError(missing)] if missing else []
    return list(dict.fromkeys(map(str, errors)))


def check_resources(plan: Plan) -> Iterator[str]:
    """Compare the recipe's `resources` with what is free, unless the variant is configured."""
    workspace, required = plan.workspace, plan.config.recipe.resources
    if not required or plan.configure.stored_result:
        return
    free_disk = min(get_free_disk(workspace.work_dir), get_free_disk(workspace.cache_dir))
    for resource, needed, free in (
        ("disk", required.disk, free_disk),
        ("memory for its largest job", required.memory, machine.get_available_memory()),
    ):
        if free < needed:
            yield (
                f"{required.location}: {plan.config.name} needs about {units.format_size(needed)} "
                f"of {resource}, and {units.format_size(free)} is free"
            )


def get_free_disk(directory: Path) -> int:
    return shutil.disk_usage(next(filter(Path.exists, (directory, *directory.parents)))).free


def run_doctor(plans: Sequence[Plan], recipe_errors: Sequence[BuildError]) -> None:
    for plan in plans[:1]:
        print(
            f"Free: {units.format_size(machine.get_available_memory())} of memory and "
            f"{units.format_size(get_free_disk(plan.workspace.root))} of disk. "
            f"Parallel jobs: {plan.config.settings.jobs}"
        )
    for error in recipe_errors:
        print(error)
    error_count = len(recipe_errors)
    for plan in plans:
        errors = [
            *check_preconditions(plan.steps, run_tools=True),
            *check_resources(plan),
        ]
        error_count += len(errors)
        status = "cannot be built yet" if errors else "is ready"
        if not plan.toolchain.is_installed:
            status += f"; 'doit {plan.toolchain.name}' downloads and tests its toolchain"
        print(f"{plan.config.name} {status}", *"\n".join(errors).splitlines(), sep="\n    ")
    if error_count:
        raise BuildError(f"{error_count} error{'s' * (error_count > 1)} found")
