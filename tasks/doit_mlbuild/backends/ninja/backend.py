"""The compile phase of every backend whose configure phase generates a build.ninja."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.compilers import ccache, launchers
from doit_mlbuild.backends.ninja.graph import LINK_SUFFIX, UNITY_FILE, NinjaGraph, UnitySettings
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.inputs import CPU, digest_cpu_features
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.source.write_tracking import track_writes
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError

if TYPE_CHECKING:
    from doit_mlbuild.backends.unity.groups import UnityBuild

_MAX_PASSES = 10  # each pass follows one more level of undeclared dependencies
# Generators write these into the commands, where Ninja detects their changes.
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "CUDAFLAGS", "ASMFLAGS", "FFLAGS", "LDFLAGS")


class NinjaBackend(Backend):
    @abstractmethod
    def get_graph(self) -> NinjaGraph: ...

    @abstractmethod
    def get_targets(self) -> Sequence[str]: ...

    @abstractmethod
    def list_compilers(self) -> Iterable[str]:
        """Return the paths of the compilers that configure selected."""

    @abstractmethod
    def list_generated_sources(self) -> Iterable[str]:
        """Return the files that configure generated and that a compiler could include."""

    @abstractmethod
    def get_unity_settings(self) -> UnitySettings | None: ...

    @abstractmethod
    def get_linker(self) -> str: ...

    def create_unity_build(self) -> "UnityBuild | None":
        if not (settings := self.get_unity_settings()):
            return None
        from doit_mlbuild.backends.unity.groups import UnityBuild

        return UnityBuild(self.workspace, settings, self.get_linker(), self.section.location)

    def describe_compile(self) -> ActionSpec:
        # The job count is a placeholder: it cannot affect outputs.
        command = [self.toolchain.tools.programs["ninja"], f"-j{launchers.JOBS}"]
        inputs = {}
        if unity := self.get_unity_settings():
            command.append(f"-f{UNITY_FILE}")
            inputs["the unity groups"] = files.digest_value(structs.replace(unity, constants=()))
        job_count = launchers.get_max_parallel_jobs(self.config.settings)
        # Start more than may run, so that a job that waits for memory keeps no core idle.
        jobs = str(3 * job_count if job_count > 1 else 1)
        environment = self.toolchain.environment.bind_placeholders(jobs=jobs)
        return ActionSpec(inputs, {"build": [*command, "--", *self.get_targets()]}, environment)

    def may_create_source(self, path: str) -> bool:
        graph, prefix = self.get_graph(), f"{self.workspace.src_dir}/{path}/"
        has_scripts = any(
            # The .util edges are CMake's own targets, such as install.
            not (name.endswith(LINK_SUFFIX) or command.edge.endswith(".util"))
            for name, command in graph.traced_commands.items()
        )
        return has_scripts or any(f"{output}/".startswith(prefix) for output in graph.outputs)

    def list_written_paths(self, phase: str) -> Collection[str]:
        if phase != "compile":
            return super().list_written_paths(phase)
        from doit_mlbuild.backends.ninja.command_records import CommandRecords

        commands = CommandRecords(self, self.get_graph())
        traced = [accesses.written for accesses in commands.read_pending_traces().values()]
        # A link is traced only the first time.
        traced += [
            {*r.outputs} for name, r in commands.records.items() if name.endswith(LINK_SUFFIX)
        ]
        return set(self.get_graph().outputs).union(*traced)

    def run_side_build(self, action: ActionSpec, runner: CommandRunner, build_file: Path) -> None:
        """Run Ninja on `build_file` as the compile `action` would. It must not write to build/."""
        search_digest = files.digest_value(
            [self._list_file_names(), self._get_declared_variables()]
        )
        variables = ccache.get_variables(self, search_digest)
        command = [*action.commands["build"][:2], f"-f{build_file}"]
        ccache.begin_cache_transaction(self.workspace)
        try:
            with launchers.schedule_jobs(self) as scheduler_variables:
                structs.replace(action, commands={"build": command}).run_command(
                    "build",
                    self.workspace.build_dir,
                    runner,
                    variables | scheduler_variables,
                    trace=False,
                )
        finally:
            self.tree.invalidate_manifest()
            ccache.commit_or_roll_back_cache(self.workspace, self.source.is_output_current)

    def run_compile(self, action: ActionSpec, runner: CommandRunner) -> dict[str, str]:
        # Imported here, since a no-op does not need them.
        from doit_mlbuild.backends.compilers import edited_sources
        from doit_mlbuild.backends.ninja.input_tracker import NinjaInputTracker

        workspace = self.workspace
        file_names, declared = self._list_file_names(), self._get_declared_variables()
        search_digest = files.digest_value([file_names, declared])
        variables = ccache.get_variables(self, search_digest)
        runner.stat_is_read, runner.search_path = (
            True,
            action.environment.resolve_variables()["PATH"],
        )
        unity, graph = self.create_unity_build(), self.get_graph()
        tracker = NinjaInputTracker(self, unity.write_build_file(graph) if unity else graph, runner)
        ccache.commit_or_roll_back_cache(workspace, tracker.are_inputs_unchanged)  # after a kill
        cpu = {CPU: digest_cpu_features()} if graph.uses_native_cpu else {}
        compilers = list(map(workspace.get_file_state, self.list_compilers()))
        identity = files.digest_value(
            [self.toolchain.tools.compiler_digest, compilers, declared, cpu]
        )
        changed_sources = tracker.prepare_incremental_build(
            identity, file_names, [*self.get_targets()]
        )
        if changed_sources and not self.config.settings.distcc:
            # Preprocessing an edited source only to look it up would rarely give a hit.
            variables["CCACHE_DEPEND"] = "1"
        edited = edited_sources.EditedSources(
            self,
            changed_sources if self.config.settings.precompile_edits else (),
            files.digest_value([identity, search_digest]),
        )

        def get_wrapper(arguments: list[str], cwd: str, output: str, include_digest: str) -> str:
            tracer = tracker.get_trace_command(arguments, output)
            return tracer or edited.get_wrapper(arguments, cwd, output, include_digest)

        workspace.install_trace_script()
        ccache.begin_cache_transaction(workspace)
        try:
            for _ in range(_MAX_PASSES):
                with (
                    track_writes(self.tree, "compile", self.list_written_paths),
                    launchers.schedule_jobs(self, get_wrapper) as scheduler_variables,
                ):
                    # Ninja itself is not traced, so that ordinary compiles are not slowed.
                    launcher_variables = variables | scheduler_variables
                    action.run_command(
                        "build", workspace.build_dir, runner, launcher_variables, trace=False
                    )
                if not tracker.invalidate_stale_edges():
                    break
            else:
                raise BuildError(
                    f"the build has not settled after {_MAX_PASSES} runs of Ninja",
                    self.section.location,
                    "Its commands keep regenerating each other's undeclared inputs. Declare them.",
                )
        except BuildError as error:
            runner.reject_outside_writes(tracker.list_denied_writes(), error.hint)
            raise
        finally:
            inputs = tracker.record_inputs()
            ccache.commit_or_roll_back_cache(workspace, lambda: not tracker.has_modified_inputs)
        for path in edited.pending_jobs:
            if (
                len(headers := tracker.dependency_log.list_inputs(path))
                >= edited_sources.MIN_HEADER_COUNT
            ):
                env = action.environment.resolve_variables()
                edited.start_preparation(path, headers, tracker.start_time_ns, env)
        if unity:
            unity.report_splits(runner.log)
        return inputs | cpu | self.include_directories.get_inputs()

    def _list_file_names(self) -> list[str]:
        return sorted([*self.tree.get_source_manifest(), *self.list_generated_sources()])

    def _get_declared_variables(self) -> dict[str, str]:
        return {k: v for k, v in self.config.recipe.build.env.items() if k not in _FLAG_VARIABLES}
