"""Make Ninja, which compares mtimes, rebuild according to file content.

`NinjaState` stores the digests of the inputs that the outputs were built from. Before Ninja runs,
the outputs of changed inputs are deleted, and an input whose mtime alone changed has it restored.
The state is saved before Ninja starts, so it remains valid if the build is killed.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.ninja.command_records import JOB_SUFFIX, CommandRecords
from doit_mlbuild.backends.ninja.graph import (
    TRACE_DIRECTORY,
    TRACE_SCRIPT,
    NinjaGraph,
    get_trace_name,
)
from doit_mlbuild.backends.ninja.logs import DependencyLog, read_build_log
from doit_mlbuild.engine.inputs import MODIFIED_DURING_BUILD
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.support import files, manifest

_UNKNOWN_DIGEST = "?"
# What makes a compiler read files that its depfile omits: assembler directives, and options.
_HIDDEN_INPUT_DIRECTIVE_PATTERN = rb"\.incbin\b|\.include\s+\\\""
_HIDDEN_INPUT_OPTION_PATTERN = re.compile(
    r"-(f(profile|auto-profile|plugin|module-file|module-map|sanitize[\w-]*list|xray)|-?specs|-config|Wa,-I)|@"
)
_HEADER_NAME_PATTERN = rb'[<"/]([\w.+-]+)[>"]'


class NinjaState(Struct):
    environment_digest: str = ""
    targets: list[str] = []
    start_time_ns: int = 0
    inputs: dict[str, tuple[str, int]] = {}  # path: (digest, mtime)
    build_log: dict[str, str] = {}  # output: its line in .ninja_log
    file_list: list[str] = []
    in_source_outputs: list[str] = []
    searched_files: list[str] = []  # for `_HIDDEN_INPUT_DIRECTIVE_PATTERN`, as of `search_time_ns`
    search_time_ns: int = 0
    files_with_hidden_inputs: list[str] = []
    traced_objects: list[str] = []  # those that include such a file


class NinjaInputTracker:
    """Tracks Ninja's inputs by digest. Paths are absolute."""

    def __init__(self, backend: Backend, graph: NinjaGraph, runner: CommandRunner) -> None:
        self._backend, self._workspace = backend, backend.workspace
        self._graph = graph
        self._build_prefix = f"{backend.workspace.build_dir}/"
        self._source_prefix = f"{backend.workspace.src_dir}/"
        self._outputs = set(graph.outputs)
        self._configured_files = {
            self._build_prefix + path for path in backend.list_configured_files()
        }
        self._state_path = backend.state_dir / "ninja-inputs.json"
        self._state = files.load_record(self._state_path, NinjaState) or NinjaState()
        self._runner, self._commands = runner, CommandRecords(backend, graph)
        self.dependency_log = DependencyLog(self._workspace.build_dir)
        self._rewritten_paths: set[str] = set()
        self._is_loaded = False
        self.has_modified_inputs = False  # set by `record_inputs`

    def prepare_incremental_build(
        self, environment_digest: str, file_list: list[str], targets: list[str]
    ) -> set[str]:
        """Delete stale outputs, restore the mtimes of unchanged inputs, and save the state.

        `environment_digest` covers what affects every object but is not on a command line, such as
        the compiler binaries. `file_list` has the relative path of each source and configured file.
        Return the changed inputs if nothing else has changed, and all are declared, so not headers.
        """
        state, graph = self._state, self._graph
        build_log = self._read_build_log()
        self._commands.load_traces(self._runner)  # of a run that was killed
        inputs, changed_paths = self._scan_inputs(), self._diff_file_lists(file_list)
        changed_names = {
            *map(os.path.basename, changed_paths),
            *self._backend.include_directories.changed_names,
        }
        changed_inputs = self._find_inputs_affected_by_names(changed_names)
        for path, (digest, mtime, ctime) in inputs.items():
            if path not in state.inputs:  # first read by a run that was killed
                changed_inputs.update([path] if ctime > state.start_time_ns else [])
            elif digest != state.inputs[path][0]:
                changed_inputs.add(path)
            elif mtime != state.inputs[path][1] and build_log == state.build_log:
                inputs[path] = (digest, self._restore_mtime(path, mtime), ctime)

        is_reconfigured = (
            files.get_ctime_ns(f"{self._build_prefix}build.ninja") > state.start_time_ns
        )
        only_sources_changed = (
            environment_digest == state.environment_digest
            and file_list == state.file_list
            and not is_reconfigured
            and changed_inputs <= graph.edges_by_input.keys()
        )
        stale_outputs = self.dependency_log.find_dependent_outputs(changed_inputs)
        for path in changed_inputs:
            stale_outputs.update(graph.edges_by_input.get(path, ()))
        is_new_environment = (
            environment_digest != state.environment_digest
            or self._backend.include_directories.is_lost
        )
        stale_outputs |= self._remove_dead_outputs(build_log, changed_paths, is_new_environment)
        if is_new_environment:
            stale_outputs |= build_log.keys()
        if set(state.targets or ["all"]) - set(targets or ["all"]):
            # A removed target's binaries must not be installed. Object files never are.
            stale_outputs |= {path for path in build_log if not path.endswith(".o")}
        stale_outputs |= {f"{path}.ddi" for path in stale_outputs}  # its scan for module imports
        self._remove_files(stale_outputs & self._outputs)

        state.environment_digest, state.file_list = environment_digest, file_list
        state.targets = targets
        state.inputs = {path: (digest, mtime) for path, (digest, mtime, _) in inputs.items()}
        state.start_time_ns = files.read_filesystem_clock(self._workspace.state_dir)
        self._save_state(build_log)
        self._backend.include_directories.save_scans()
        return changed_inputs if only_sources_changed else set()

    @property
    def start_time_ns(self) -> int:
        return self._state.start_time_ns

    def get_trace_command(self, arguments: list[str], output: str) -> str:
        """Return the prefix that traces a compile whose depfile would be incomplete, or ""."""
        has_hidden_inputs = os.path.join(
            self._build_prefix, output
        ) in self._state.traced_objects or any(map(_HIDDEN_INPUT_OPTION_PATTERN.match, arguments))
        if "-c" not in arguments or not has_hidden_inputs:
            return ""
        return f"{TRACE_SCRIPT} {TRACE_DIRECTORY}/{get_trace_name(output, JOB_SUFFIX)}"

    def invalidate_stale_edges(self) -> bool:
        """Delete the outputs that Ninja left stale, since they have inputs that it does not know.

        Call this after Ninja exits. Return True if it must run again.
        """
        self._load_run_results()
        stale_edges = self._commands.remove_outputs(self._commands.find_outdated_readers())
        state = self._state
        for path in self._list_sources_to_search():
            with suppress(OSError), open(path, "rb") as stream:
                if re.search(_HIDDEN_INPUT_DIRECTIVE_PATTERN, stream.read()):
                    state.files_with_hidden_inputs = sorted({*state.files_with_hidden_inputs, path})
        objects = self.dependency_log.find_dependent_outputs(state.files_with_hidden_inputs)
        stale_edges |= objects.difference(state.traced_objects) & self._outputs
        state.traced_objects = sorted(objects)
        self._remove_files(stale_edges)
        # Ninja does not notice that a command has rewritten an undeclared in-source output.
        undeclared = self._list_in_source_outputs() - self._outputs
        rewritten = undeclared & self._commands.written_paths & set(self.dependency_log.paths)
        must_rerun = bool(stale_edges or rewritten - self._rewritten_paths)
        self._rewritten_paths |= rewritten
        if must_rerun:
            self._save_state(self._read_build_log())
        self._is_loaded = not must_rerun
        return must_rerun

    def record_inputs(self) -> dict[str, str]:
        """Save the inputs' digests. Call this after Ninja exits, whether or not it succeeded.

        Return the state of each input, except unchanged ones that the source step covers.
        """
        state, workspace = self._state, self._workspace
        if not self._is_loaded:
            self._load_run_results()
        discovered = {
            name: file_state
            for name, file_state in self._commands.get_inputs().items()
            if file_state == MODIFIED_DURING_BUILD
            or not name.startswith(workspace.get_relative_path(self._source_prefix))
            or workspace.is_private_source(name)
        }
        for path, (digest, mtime, ctime) in self._scan_inputs().items():
            # A command may rewrite a source file with identical content.
            is_unchanged = ctime <= state.start_time_ns or (
                path in self._commands.written_paths
                and digest == state.inputs.get(path, (digest,))[0]
            )
            state.inputs[path] = (digest if is_unchanged else _UNKNOWN_DIGEST, mtime)
            self.has_modified_inputs |= not is_unchanged
            target = self._resolve_links(path)
            if not (is_unchanged and target.startswith(self._source_prefix)):
                file_state = (
                    workspace.get_file_state(path) if is_unchanged else MODIFIED_DURING_BUILD
                )
                discovered[workspace.get_relative_path(target)] = file_state
        self._save_state(self._read_build_log())
        return discovered

    def list_denied_writes(self) -> set[str]:
        """Return the refused writes of the commands that failed in Ninja's last run."""
        traces = self._commands.read_pending_traces().values()
        return set().union(*(each.denied for each in traces if not each.has_succeeded))

    def are_inputs_unchanged(self) -> bool:
        """Return True if no input was modified or deleted since Ninja last started."""
        return all(
            ctime <= self._state.start_time_ns
            and (digest or not self._state.inputs.get(path, ("",))[0])
            for path, (digest, _, ctime) in self._scan_inputs().items()
        )

    def _load_run_results(self) -> None:
        self._backend.build_directory.invalidate_manifest()
        self.dependency_log = DependencyLog(self._workspace.build_dir)
        inputs = {*self.dependency_log.paths, *self._graph.edges_by_input}
        self._backend.tree.refresh_manifest(map(self._resolve_links, inputs))
        self._commands.load_traces(self._runner)

    def _list_sources_to_search(self) -> list[str]:
        """Return the compilers' inputs that may have changed since Ninja last succeeded."""
        searched, previous_time_ns = set(self._state.searched_files), self._state.search_time_ns
        self._state.search_time_ns = self._state.start_time_ns
        self._state.searched_files = [
            path
            for path in self.dependency_log.paths
            if not (
                path.endswith((".o", ".gch", ".pch")) or self._workspace.is_toolchain_path(path)
            )
        ]
        return [
            path
            for path in self._state.searched_files
            if path not in searched or files.get_ctime_ns(path) >= previous_time_ns
        ]

    def _scan_inputs(self) -> dict[str, tuple[str, int, int]]:
        """Return the digest, mtime and ctime of each input that the build does not generate."""
        paths = {*self.dependency_log.paths, *self._graph.edges_by_input}
        inputs, generated = {}, self._outputs | self._list_in_source_outputs()
        for path in paths - generated:
            target = self._resolve_links(path)
            if (
                target.startswith(self._build_prefix)
                or target in generated
                or self._workspace.is_toolchain_path(target)
            ):
                continue
            try:
                stat_result = os.stat(path)
            except OSError:
                inputs[path] = ("", 0, 0)
                continue
            digest = manifest.get_value(self._workspace.get_file_state(path))
            inputs[path] = (digest, stat_result.st_mtime_ns, stat_result.st_ctime_ns)
        return inputs

    def _resolve_links(self, path: str) -> str:
        """Return the file that `path` names, if it goes through a symlink of src/ or build/."""
        if path.startswith(self._source_prefix):
            state = self._backend.tree.current_manifest.get(path[len(self._source_prefix) :], "")
        elif path.startswith(self._build_prefix):
            directory = self._backend.build_directory
            state = directory.current_manifest.get(path[len(self._build_prefix) :], "")
        else:
            return path
        if manifest.is_file(state):
            return path
        target, work_dir = os.path.realpath(path), self._workspace.work_dir
        relative = target.removeprefix(f"{os.path.realpath(work_dir)}/")
        return os.path.join(work_dir, relative)

    def _restore_mtime(self, path: str, current_mtime: int) -> int:
        """Restore the recorded mtime if `path` is in the source tree. Return the one to record."""
        if not (
            path.startswith(self._source_prefix)
            and os.path.realpath(path).startswith(os.path.realpath(self._source_prefix))
        ):
            return current_mtime
        recorded_mtime = self._state.inputs[path][1]
        with suppress(OSError):
            os.utime(path, ns=(recorded_mtime, recorded_mtime))
        return recorded_mtime

    def _diff_file_lists(self, file_list: list[str]) -> set[str]:
        """Return the source files and directories that were added or removed, as absolute paths."""
        if not self._state.file_list or file_list == self._state.file_list:
            return set()
        old, new = (
            {*each, *manifest.collect_directories(each)}
            for each in (self._state.file_list, file_list)
        )
        return {self._source_prefix + path for path in old ^ new}

    def _find_inputs_affected_by_names(self, names: set[str]) -> set[str]:
        """Return the inputs that may compile differently now that files of `names` came or went.

        Such a file may hide a header of the same name, or change the result of `__has_include`.
        """
        affected, encoded_names = set(), set(map(os.fsencode, names))
        for path in self.dependency_log.paths if names else ():
            if os.path.basename(path) in names and path not in self._graph.edges_by_input:
                affected.add(path)
            elif not path.endswith((".o", ".gch", ".pch")):
                with suppress(OSError), open(path, "rb") as stream:
                    if not encoded_names.isdisjoint(
                        re.findall(_HEADER_NAME_PATTERN, stream.read())
                    ):
                        affected.add(path)
        return affected

    def _remove_dead_outputs(
        self, build_log: dict[str, str], changed_paths: set[str], is_new_environment: bool
    ) -> set[str]:
        """Delete the files that a clean build would not create. Return the edges to run again."""
        commands, directory = self._commands, self._backend.build_directory
        modified = {self._build_prefix + path for path in directory.find_modified_outputs()}
        # An edge that a killed run has rebuilt, with a new start and end time, is not modified.
        lost = {
            path
            for path in modified
            if build_log.get(path, "").split()[:2]
            == self._state.build_log.get(path, "").split()[:2]
        }
        in_source_outputs = self._list_in_source_outputs()
        lost |= set(self._state.in_source_outputs) - in_source_outputs
        undeclared = {
            self._build_prefix + path for path in directory.current_manifest
        } | in_source_outputs
        undeclared -= self._outputs | self._configured_files
        edges_by_output = self._find_dynamic_outputs(build_log)
        dead = (undeclared & build_log.keys()) - edges_by_output.keys()
        stale_edges = {edges_by_output.get(path, path) for path in lost} & self._outputs
        if commands.has_unknown_outputs:
            # Compilers write their secondary outputs beside the objects.
            dead |= {path for path in undeclared if ".dir/" not in path}
            stale_edges |= {command.edge for command in self._graph.traced_commands.values()}
            stale_edges.update(self._state.traced_objects)
        is_all_stale = is_new_environment or commands.has_unknown_outputs
        stale_commands = (
            commands.records.keys()
            if is_all_stale
            else commands.find_stale_commands(changed_paths, lost)
        )
        stale_edges |= commands.remove_outputs(stale_commands)
        self._backend.tree.revert_in_source_outputs(
            lambda path, _: self._source_prefix + path in dead
        )
        self._remove_files(dead - in_source_outputs)
        return stale_edges

    def _find_dynamic_outputs(self, build_log: dict[str, str]) -> dict[str, str]:
        """Return the edge of each output that only a dyndep file declares, such as a module.

        Ninja logs all outputs of an edge with the same start time, end time and command hash.
        """

        def identify_run(path: str) -> tuple[str, ...]:
            start, end, _, _, command_hash = build_log[path].split("\t")
            return start, end, command_hash

        undeclared = build_log.keys() - self._outputs
        edges = {
            identify_run(p): p for p in (build_log.keys() & self._outputs if undeclared else ())
        }
        return {path: edge for path in undeclared if (edge := edges.get(identify_run(path)))}

    def _list_in_source_outputs(self) -> set[str]:
        """Return the compile phase's in-source outputs. Those of configure are ordinary inputs."""
        tree = self._backend.tree
        return {
            self._source_prefix + path
            for path, (phase, _) in tree.state.in_source_outputs.items()
            if phase == "compile" and tree.is_in_source_output(path)
        }

    def _read_build_log(self) -> dict[str, str]:
        return {
            os.path.join(self._build_prefix, path): line
            for path, line in read_build_log(self._workspace.build_dir).items()
        }

    def _remove_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path.startswith((self._build_prefix, self._source_prefix)):
                with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                    os.unlink(path)
                if path.startswith(self._build_prefix) and path not in self._outputs:
                    files.remove_empty_parents(
                        self._workspace.build_dir, path.removeprefix(self._build_prefix)
                    )

    def _save_state(self, build_log: dict[str, str]) -> None:
        build_directory = self._backend.build_directory
        if not self._is_loaded:
            build_directory.invalidate_manifest()
        build_directory.record_manifest(dict(build_directory.current_manifest))
        self._state.build_log = build_log
        self._state.in_source_outputs = sorted(self._list_in_source_outputs())
        self._commands.save_records()
        files.save_record(self._state_path, self._state)
