"""The plugin's entry points: names for a dodo.py to import, and a loader that needs no dodo.py."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from doit.cmd_base import ModuleTaskLoader
from doit.exceptions import InvalidDodoFile

from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.frontend.plugin import commands, startup
from doit_mlbuild.frontend.plugin.database import StampChecker, WriteThroughBackend
from doit_mlbuild.frontend.plugin.doit_internals import DoitCommand
from doit_mlbuild.frontend.plugin.registry import TaskRegistry
from doit_mlbuild.frontend.plugin.reporter import StepReporter
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.support import console
from doit_mlbuild.support.errors import BuildError

# Unlike the default backend, sqlite lets two runs have the database open.
DOIT_CONFIG: dict[str, Any] = {"backend": "sqlite3", "reporter": StepReporter}


def task_mlbuild() -> Iterator[Any]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # summaries and file names may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    command = DoitCommand()
    arguments, verbosity = command.arguments, command.options.get("verbosity")
    console.verbosity = 1 if verbosity is None else int(verbosity)
    is_short_listing = command.name in ("list", "tabcompletion") and not command.options.get(
        "subtasks"
    )
    # Reading stored results takes time, and a run adds dynamic steps as it reaches them.
    with_dynamic_steps = command.name != "run" or any(
        argument.startswith(("fetch:", "submodule:")) and argument.count(":") > 1
        for argument in arguments
    )
    with _translate_errors():
        requested_packages = {argument.partition(":")[2] for argument in arguments}
        registry = TaskRegistry(Project(Path.cwd(), command.variables, requested_packages), command)
        for plan in () if is_short_listing and not arguments else registry.project.plans:
            registry.add_step_tasks(plan, with_dynamic_steps=with_dynamic_steps)
        commands.add_command_tasks(registry, is_short_listing=is_short_listing)

    def create_backend(configured: Any) -> WriteThroughBackend:
        backend = WriteThroughBackend(registry, configured)
        Workspace.database_path = backend.name
        if not os.path.exists(f"{backend.name}.dir"):
            backend.export_records()
        return backend

    @_translate_errors()
    def prepare_command(task_list: list[Any], options: dict[str, Any]) -> None:
        command.wrap_database(create_backend, StampChecker)
        startup.prepare_command(registry, task_list, options)

    command.call_after_loading(prepare_command)
    yield from list(registry.tasks.values())


@contextmanager
def _translate_errors() -> Iterator[None]:
    """doit prints InvalidDodoFile without a traceback."""
    try:
        yield
    except (BuildError, OSError) as error:
        raise InvalidDodoFile(str(error)) from error


class RecipeLoader(ModuleTaskLoader):  # type: ignore[misc]
    """The loader that `[tool.doit] loader = "mlbuild"` selects."""

    def __init__(self) -> None:
        super().__init__({"DOIT_CONFIG": DOIT_CONFIG, "task_mlbuild": task_mlbuild})
