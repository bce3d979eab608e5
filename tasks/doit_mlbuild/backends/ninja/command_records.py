"""What each traced command of a Ninja build read and wrote, and which of them must run again.

Links, custom commands and external projects are traced, since Ninja knows only the inputs that they
declare. Rerunning one starts by deleting all that it wrote, so nested builds cannot reuse stamps.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.ninja.graph import (
    LINK_SUFFIX,
    TRACE_DIRECTORY,
    NinjaGraph,
    TracedCommand,
    get_trace_name,
)
from doit_mlbuild.engine.inputs import MODIFIED_DURING_BUILD, UNTRACED
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution.tracer import FileAccesses
from doit_mlbuild.support import files, manifest

JOB_SUFFIX = "-job"  # a compile that the job scheduler has traced, and build.ninja does not


class CommandRecord(Struct):
    """Paths are absolute. It accumulates over reruns, since a nested build skips finished work."""

    command: TracedCommand
    inputs: dict[str, str] = {}  # by input name, except generated files
    generated_inputs: dict[str, str] = {}  # by path
    source_lookups: list[str] = []  # paths tested for existence; with a final slash, listed
    outputs: list[str] = []


class CommandRecords:
    def __init__(self, backend: Backend, graph: NinjaGraph) -> None:
        self._backend, self._workspace, self._graph = backend, backend.workspace, graph
        self._build_prefix = f"{self._workspace.build_dir}/"
        self._source_prefix = f"{self._workspace.src_dir}/"
        self._outputs = set(graph.outputs)
        self._state_path = backend.state_dir / "commands.json"
        self.directory = Path(os.path.normpath(self._build_prefix + TRACE_DIRECTORY))
        stored = files.load_record(self._state_path, dict[str, CommandRecord])
        self.records, self._is_lost = stored or {}, stored is None
        self.written_paths: set[str] = set()  # by the commands whose traces were loaded

    def read_pending_traces(self) -> dict[str, FileAccesses]:
        """Return the traces that are not yet part of a record, by name."""
        starts = self.directory.glob("*.start")
        return {path.stem: self._workspace.read_trace(path.with_suffix("")) for path in starts}

    def load_traces(self, runner: CommandRunner) -> None:
        """Add the pending traces to the records, and delete them."""
        traces = self.read_pending_traces()
        commands = dict(self._graph.traced_commands)
        for path in self._outputs if any(name.endswith(JOB_SUFFIX) for name in traces) else ():
            name = get_trace_name(path.removeprefix(self._build_prefix), JOB_SUFFIX)
            commands[name] = TracedCommand(path, "")
        for name, accesses in traces.items():
            # A killed run's command may have left the graph since.
            command = commands.get(name, TracedCommand("", ""))
            self._add_accesses(
                self.records.setdefault(name, CommandRecord(command)), accesses, runner
            )
            self.written_paths |= accesses.written
        if traces:
            self.save_records()
        for name in traces:
            files.remove_path(self.directory / name)
            files.remove_path(self.directory / f"{name}.start")

    def find_stale_commands(self, changed_sources: Collection[str], lost: set[str]) -> set[str]:
        """Return the names of the commands that must rerun, or that have left the graph.

        `changed_sources` has the source paths that were added or removed, and `lost` the outputs
        that were modified or deleted.
        """
        changed = {*changed_sources, *(f"{os.path.dirname(path)}/" for path in changed_sources)}
        modified = set(self._workspace.find_modified_inputs(self.get_inputs()))
        current = {name: self._workspace.get_file_state(name) for name in modified}
        return self.find_outdated_readers() | {
            name
            for name, record in self.records.items()
            if record.command.edge not in self._outputs
            or not (
                name.endswith(JOB_SUFFIX) or record.command == self._graph.traced_commands.get(name)
            )
            or any(record.inputs[each] != current[each] for each in modified & record.inputs.keys())
            or not (changed.isdisjoint(record.source_lookups) and lost.isdisjoint(record.outputs))
        }

    def find_outdated_readers(self) -> set[str]:
        """Return the commands that read a generated file which has changed since."""
        return {
            name
            for name, record in self.records.items()
            if any(self._get_generated_state(p) != s for p, s in record.generated_inputs.items())
        }

    def remove_outputs(self, names: Iterable[str]) -> set[str]:
        """Delete what the commands `names` wrote, and their records. Return their edges."""
        edges, removed, pending = set(), set(), list(names)
        while pending:
            for record in (self.records.pop(name) for name in pending):
                edges.add(record.command.edge)
                removed.update(record.outputs)
            # Another writer of a deleted file must write its part again.
            pending = [
                n for n, other in self.records.items() if not removed.isdisjoint(other.outputs)
            ]
        if not edges:
            return edges
        self._backend.tree.revert_in_source_outputs(lambda p, _: self._source_prefix + p in removed)
        removed -= {self._build_prefix + path for path in self._backend.list_configured_files()}
        for path in sorted(removed, reverse=True):
            if path.startswith(self._build_prefix):
                with suppress(OSError):  # a directory stays if another command has files in it
                    is_directory = os.path.isdir(path) and not os.path.islink(path)
                    (os.rmdir if is_directory else os.unlink)(path)
        return edges

    def get_inputs(self) -> dict[str, str]:
        """Return all commands' inputs. One that they saw in different states counts as modified."""
        inputs: dict[str, str] = {}
        for record in self.records.values():
            for name, state in record.inputs.items():
                if inputs.setdefault(name, state) != state:
                    inputs[name] = MODIFIED_DURING_BUILD
        return inputs

    def save_records(self) -> None:
        files.save_record(self._state_path, self.records)
        # An edit to an object does not change which files its link opens, and tracing is slow.
        expected = {f"{name}.recorded" for name in self.records if name.endswith(LINK_SUFFIX)}
        self.directory.mkdir(parents=True, exist_ok=True)
        existing = {path.name for path in self.directory.glob("*.recorded")}
        for name in expected - existing:
            (self.directory / name).touch()
        for name in existing - expected:
            (self.directory / name).unlink()

    def _add_accesses(
        self, record: CommandRecord, accesses: FileAccesses, runner: CommandRunner
    ) -> None:
        own_prefixes, written = (self._build_prefix, self._source_prefix), accesses.written
        outputs = {path for path in (*record.outputs, *written) if path.startswith(own_prefixes)}
        record.outputs = sorted(
            p for p in outputs if os.path.lexists(p) or self._is_generated(p, source=True)
        )
        runner.is_tracked = lambda path: (
            path.startswith(self._source_prefix)
            and os.path.isfile(path)
            and not self._is_generated(path, source=True)
        )
        record.inputs |= runner.collect_inputs(accesses)
        if accesses.is_complete and not accesses.has_succeeded:  # its outputs may be truncated
            record.inputs["$unfinished"] = MODIFIED_DURING_BUILD
        lookups = {*accesses.probed, *accesses.missing, *(f"{path}/" for path in accesses.listed)}
        lookups = {path for path in lookups if path.startswith(self._source_prefix)}
        record.source_lookups = sorted(lookups.union(record.source_lookups))
        for path in (
            (accesses.read | accesses.probed)
            - outputs
            - {record.command.edge, *record.command.declared_inputs}
        ):
            is_declared = path in self._outputs
            if (
                self._is_generated(path)
                and os.path.isfile(path)
                and not (is_declared and path.endswith(".o"))
            ):
                # If it is an undeclared dependency, Ninja may have rebuilt it after this command.
                is_late = (
                    is_declared
                    and path in accesses.read
                    and files.get_ctime_ns(path) > accesses.start_time_ns
                )
                record.generated_inputs[path] = (
                    MODIFIED_DURING_BUILD if is_late else self._get_generated_state(path)
                )

    def _is_generated(self, path: str, *, source: bool = False) -> bool:
        """Return True for an in-source output or, unless `source`, a build directory file."""
        if path.startswith(self._source_prefix):
            return self._backend.tree.is_in_source_output(path.removeprefix(self._source_prefix))
        return not source and path.startswith(self._build_prefix)

    def _get_generated_state(self, path: str) -> str:
        state = self._backend.build_directory.current_manifest.get(
            path.removeprefix(self._build_prefix), ""
        )
        return state if manifest.is_file(state) else self._workspace.get_file_state(path)

    @property
    def has_unknown_outputs(self) -> bool:
        """True if a command ran without a tracer, or the records are lost."""
        return self._is_lost or any(UNTRACED in record.inputs for record in self.records.values())
