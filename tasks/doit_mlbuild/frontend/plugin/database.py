"""A write-through backend for doit's database, and the checker for stamp files.

doit saves its records when it exits, so after a kill they would describe outputs that have since
been replaced. A step's record is therefore part of its stored result, which is written atomically
under the workspace lock. The user's tasks use the configured backend, flushed after each task.
"""

from contextlib import suppress
from typing import Any

from doit.dependency import SqliteDB

from doit_mlbuild.frontend.plugin.doit_internals import (
    FILE_DEPS_KEY,
    IGNORE_KEY,
    RESULT_KEY,
    VALUES_KEY,
)
from doit_mlbuild.frontend.plugin.registry import TaskRegistry


class WriteThroughBackend:
    """Implements doit's backend interface, whose method names doit defines."""

    def __init__(self, registry: TaskRegistry, configured: Any) -> None:
        self.registry, self._configured, self.name = registry, configured, configured.name
        self._changed_tasks: dict[str, None] = {}

    def get(self, task_name: str, key: str) -> Any:
        task = self.registry.tasks.get(task_name)
        if task is None or key == IGNORE_KEY:
            return self._configured.get(task_name, key)
        if not (result := task.step and task.step.stored_result):
            return None
        if key == FILE_DEPS_KEY:
            return list(result.dependency_digests)
        return result.output_digest if key == RESULT_KEY else result.dependency_digests.get(key)

    def set(self, task_name: str, key: str, value: Any) -> None:
        task = self.registry.tasks.get(task_name)
        if task is None or key == IGNORE_KEY:
            self._configured.set(task_name, key, value)
        if task is None and key == FILE_DEPS_KEY:
            self._flush_configured()
        if key == FILE_DEPS_KEY and (task is None or task.step):
            self._changed_tasks[task_name] = None

    def in_(self, task_name: str) -> bool:
        return task_name in self.registry.tasks or bool(self._configured.in_(task_name))

    def remove(self, task_name: str) -> None:
        if task := self.registry.tasks.get(task_name):
            if self.registry.command.name == "run":  # a failed step has marked itself unfinished
                return
            for step in task.owned_steps:
                step.mark_forgotten()
        self._configured.remove(task_name)
        if task is None:
            self._flush_configured()  # sqlite would keep its write lock until the run ends

    def remove_all(self) -> None:
        for task_name in self.registry.tasks:
            self.remove(task_name)
        self._configured.remove_all()

    def dump(self) -> None:
        self.registry.session.close_session()
        if self._changed_tasks:
            self.export_records()
        self._configured.dump()

    def export_records(self) -> None:
        """`doit dumpdb` reads only dbm files, so copy this run's records to one."""
        if not isinstance(self._configured, SqliteDB):
            return
        import dbm.dumb

        # Nothing but dumpdb reads it, so a failed write must not fail the run.
        with suppress(OSError, SyntaxError, ValueError), dbm.dumb.open(self.name, "c") as export:
            for name in self._changed_tasks:
                keys = [VALUES_KEY, RESULT_KEY, *(self.get(name, FILE_DEPS_KEY) or ())]
                record = {key: value for key in keys if (value := self.get(name, key))}
                export[name] = self._configured.codec.encode(record)

    def _flush_configured(self) -> None:
        self._configured.dump()
        self._configured = type(self._configured)(self.name, codec=self._configured.codec)


class StampChecker:
    """A mixin for the configured checker. It compares stamp files by content, never by mtime."""

    backend: WriteThroughBackend

    def exists(self, path: str) -> Any:
        # A step verifies its own targets, and an empty debug package has no archive.
        return path in self.backend.registry.targets or super().exists(path)  # type: ignore[misc]

    def info(self, path: str) -> Any:
        step = self.backend.registry.steps_by_stamp.get(path)
        return step.stamp_digest if step else super().info(path)  # type: ignore[misc]

    def check_modified(self, path: str, info: Any, state: Any) -> Any:
        if path in self.backend.registry.steps_by_stamp:
            return info != state
        return super().check_modified(path, info, state)  # type: ignore[misc]

    def get_state(self, path: str, previous_state: Any) -> Any:
        if path in self.backend.registry.steps_by_stamp:
            return self.info(path)
        return super().get_state(path, previous_state)  # type: ignore[misc]
