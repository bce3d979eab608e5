"""Every use of doit's private API. pyproject.toml pins doit's minor version for this module.

doit does not tell a task creator which command is running, which tasks it selects, or which
`name=value` arguments it has. It also has no hook for the moment when all tasks are loaded.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from doit import Globals, doit_cmd
from doit.cmd_base import DoitCmdBase
from doit.cmd_run import Run
from doit.control import TaskControl
from doit.dependency import Dependency

# Keys of a task's record in doit's database. doit writes FILE_DEPS_KEY last.
FILE_DEPS_KEY, VALUES_KEY, RESULT_KEY, IGNORE_KEY = "deps:", "_values_:", "result:", "ignore:"


class _TrackedVariables(dict[str, str]):
    def get(self, name: str, default: Any = None) -> Any:
        requested_variables.add(name)
        return super().get(name, default)


requested_variables: set[str] = set()  # the names passed to `doit.get_var` since this import
if doit_cmd._CMDLINE_VARS is not None:
    doit_cmd._CMDLINE_VARS = _TrackedVariables(doit_cmd._CMDLINE_VARS)


class DoitCommand:
    """The doit command that is calling the task creator."""

    def __init__(self) -> None:
        frame: Any = sys._getframe()
        while not isinstance(frame.f_locals.get("self"), DoitCmdBase):
            frame = frame.f_back
        self._command = frame.f_locals["self"]
        # `doit strace` is a subclass of `run`.
        self.name: str = "run" if isinstance(self._command, Run) else self._command.get_name()
        self.options: dict[str, Any] = frame.f_locals.get("params", {})
        self.arguments: list[str] = list(self._command.sel_tasks or ())
        self.variables: dict[str, str] = dict(doit_cmd._CMDLINE_VARS or {})

    def call_after_loading(self, callback: Callable[[list[Any], dict[str, Any]], None]) -> None:
        """Call `callback` with all tasks and the command's options, both of which it may modify."""
        execute = self._command._execute

        @functools.wraps(execute)
        def execute_after_callback(**options: Any) -> Any:
            callback(self._command.task_list, options)
            return execute(**options)

        self._command._execute = execute_after_callback

    def select_tasks(self, names: list[str]) -> None:
        self._command.sel_tasks = names

    def resolve_selection(self) -> list[str]:
        """Return the names of the tasks that `run` selects, and add the implicit `task_dep`."""
        # Copies, because doit parses a task's own options only once.
        tasks = list(map(copy.copy, self._command.task_list))
        control = TaskControl(tasks, self.options.get("auto_delayed_regex"))
        control.process(self._command.sel_tasks)
        return list(control.selected_tasks)

    def add_running_task(self, task: Any) -> None:
        self._command.control.tasks[task.name] = task
        self._command.control.targets.update(dict.fromkeys(task.targets, task.name))

    def wrap_database(self, wrap_backend: Callable[[Any], Any], checker_mixin: type) -> None:
        """Replace the database backend with its wrapper, and extend the `file_dep` checker."""
        original = self._command.dep_manager
        backend, checker = wrap_backend(original.backend), type(original.checker)
        # Under the same name, since doit reruns every task when the checker's name changes.
        extended = type(checker.__name__, (checker_mixin, checker), {"backend": backend})
        manager = Dependency(lambda *_args, **_kwargs: backend, original.name, extended)
        self._command.dep_manager = Globals.dep_manager = manager
        if format_reasons := getattr(self._command, "get_reasons", None):  # `doit info`
            noise = " (args=[], kwargs={})"
            self._command.get_reasons = lambda reasons: format_reasons(reasons).replace(noise, "")
