"""The watch command: build a package again whenever one of its project's files is saved.

Each build is an ordinary doit run in a new process, so no lock or state outlasts it.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import watchfiles

from doit_mlbuild.backends.compilers import edited_sources
from doit_mlbuild.engine.inputs import MODIFIED_DURING_BUILD, UNTRACED
from doit_mlbuild.engine.step import expand_dynamic_steps
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.source.work_tree import is_editor_file
from doit_mlbuild.support import console
from doit_mlbuild.support.errors import BuildError

_QUIET_PERIOD_MS = 10  # an editor's save is several events
_POLL_TIMEOUT_MS = 200
# It starts before the save, so that the interpreter's startup is not on the critical path.
_STANDBY_SCRIPT = """
import signal
if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C must not print a traceback
import sys, doit.__main__, psutil, sqlite3
import doit_mlbuild.backends.ninja.input_tracker, doit_mlbuild.execution.scheduler
import doit_mlbuild.backends.compilers.edited_sources, doit_mlbuild.backends.unity.groups
for name in list(sys.modules):  # these must be imported after doit has parsed its arguments
    if name in ("doit_mlbuild", "doit_mlbuild.frontend") or ".frontend.plugin" in name:
        del sys.modules[name]
if sys.stdin.readline():
    doit.__main__.main()
"""


class _Inputs:
    """The files of the project that one variant is built from."""

    def __init__(self, plan: Plan) -> None:
        self.plan, root = plan, plan.workspace.root
        self._steps = [step for step in expand_dynamic_steps(plan.steps) if step.input_paths]
        self._own_paths = [
            root / name for name in ("configs", "patches", "pyproject.toml", "dodo.py")
        ]
        paths = {*self._own_paths, plan.workspace.src_dir}
        paths |= {Path(os.path.abspath(path)) for step in self._steps for path in step.input_paths}
        # With the inode, since replacing a path ends its watch.
        self.inodes = {
            path: path.stat().st_ino
            for path in paths
            if path.exists() and paths.isdisjoint(path.parents)
        }

    def is_in_work_tree(self, path: str) -> bool:
        return Path(path).is_relative_to(self.plan.workspace.src_dir)

    def is_input(self, path: str) -> bool:
        if any(is_editor_file(os.path.relpath(path, each)) for each in self._list_roots(path)):
            return False
        if self.is_in_work_tree(path) or any(map(Path(path).is_relative_to, self._own_paths)):
            return True
        return not Path(path).is_relative_to(self.plan.workspace.root / "work") and any(
            not step.is_excluded(path)
            for step in self._steps
            if any(Path(path).is_relative_to(os.path.abspath(each)) for each in step.input_paths)
        )

    def _list_roots(self, path: str) -> list[Path]:
        return [each for each in self.inodes if Path(path).is_relative_to(each)]

    def has_unbuilt_edits(self) -> bool:
        """Return False if the build itself made the latest changes to the work tree."""
        source, result = self.plan.source, self.plan.compile.stored_result
        inputs = result.discovered_inputs if result else {}
        # An edit may have been undone after the compiler read it.
        was_edited = any(s == MODIFIED_DURING_BUILD and n != UNTRACED for n, s in inputs.items())
        if was_edited and not self.plan.compile.get_state_path(".unfinished").exists():
            return True
        with suppress(BuildError):
            return bool(source.stored_result) and not source.is_output_current()
        return False


def watch_package(
    plan: Plan, load_project: Callable[[], Project], arguments: Sequence[str], directory: str
) -> None:
    """Run `doit *arguments` in `directory` now and after each change, until a signal ends it."""

    def reload_inputs() -> _Inputs:
        with suppress(BuildError, OSError):
            for each in load_project().plans:
                if each.config.name == plan.config.name:
                    return _Inputs(each)
        return _Inputs(plan)  # the recipe is invalid, as the build has reported

    def start_standby() -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-Pc", _STANDBY_SCRIPT, *arguments]
        return subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE)

    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    process = start_standby()
    try:
        for _ in _iterate_changes(reload_inputs):
            process.communicate(b"\n")
            process = start_standby()
    except KeyboardInterrupt:
        process.terminate()
        process.communicate()


def _iterate_changes(reload_inputs: Callable[[], _Inputs]) -> Iterator[None]:
    """Yield whenever a build is due. The watches exist before each yield, so no save is missed."""
    inputs = reload_inputs()
    while True:
        watched = inputs.inodes
        batches = watchfiles.watch(
            *watched,
            watch_filter=None,
            step=_QUIET_PERIOD_MS,
            rust_timeout=_POLL_TIMEOUT_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        with closing(batches):
            next(batches)  # which adds the watches
            while True:
                yield
                paths = {path for _, path in next(batches)}
                if (inputs := reload_inputs()).inodes != watched:
                    break
                changed = list(filter(inputs.is_input, paths))
                if changed and (
                    not all(map(inputs.is_in_work_tree, changed)) or inputs.has_unbuilt_edits()
                ):
                    continue
                console.log_notice("Watching for changes. Ctrl-C stops.")
                while not (changed := [p for _, p in next(batches) if inputs.is_input(p)]):
                    if _Inputs(inputs.plan).inodes != watched:  # such as a new patches/
                        break
                with suppress(BuildError, OSError):  # the build reports it
                    edited_sources.start_compiles(inputs.plan.backend, changed)
