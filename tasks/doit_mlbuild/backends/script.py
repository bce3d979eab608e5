"""The script backend.

A script cannot be trusted to know what is stale, so each compile starts from a clean copy of the
tree, and ccache supplies the objects. With `incremental: true` the outputs are kept.
"""

import os
import re
from collections.abc import Iterable, Mapping

from msgspec import Struct, structs

from doit_mlbuild.backends.base import DESTINATION
from doit_mlbuild.backends.compilers import ccache, launchers, wrappers
from doit_mlbuild.backends.in_source import InSourceBackend
from doit_mlbuild.engine.action import ActionSpec, Environment
from doit_mlbuild.engine.inputs import CPU, MODIFIED_DURING_BUILD, UNTRACED, digest_cpu_features
from doit_mlbuild.engine.runner import PRIVATE_DIRECTORY_PREFIX, CommandRunner
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.manifest import Manifest
from doit_mlbuild.toolchain.environment import BUILD_DIR

_PREFIX = "/usr"
_INSTALL_DIRECTORY = ".mlbuild-installed"
_SOURCE_MTIME = 10**9
_CHANGED_SOURCE_MTIME = _SOURCE_MTIME + 1


class BuiltState(Struct):
    """What the outputs in the copy were built from."""

    commands_digest: str
    sources: Manifest
    inputs: dict[str, str]  # of every build since the copy was last clean


class ScriptBackend(InSourceBackend):
    conda_packages: tuple[str, ...] = ("ccache",)
    configure_records = ("configuration.json", "mtimes.json")

    def get_scripts(self) -> dict[str, str]:
        return {"build": "\n".join(self.section.run), "install": "\n".join(self.section.install)}

    @property
    def environment(self) -> Environment:
        jobs = str(launchers.get_max_parallel_jobs(self.config.settings))
        environment = super().environment.bind_placeholders(jobs=jobs)
        return environment.extend_variables({"JOBS": launchers.JOBS, "PREFIX": _PREFIX})

    def describe_configure(self) -> ActionSpec:
        action = super().describe_configure()
        inputs = {**action.inputs, **wrappers.describe_compile_options(self)}
        return structs.replace(action, inputs=inputs)

    def describe_compile(self) -> ActionSpec:
        inputs = {
            "'incremental'": str(self.section.incremental),
            "the set of edited files": files.digest_value(sorted(self.source.list_changed_paths())),
            **wrappers.describe_compile_options(self),
        }
        return ActionSpec(inputs, self.get_scripts(), self.environment)

    def describe_install(self) -> ActionSpec:
        command = ["cp", "-a", "--reflink=auto", f"{BUILD_DIR}/{_INSTALL_DIRECTORY}/.", DESTINATION]
        # The compile step's digest does not show which of the installed files are hard links.
        inputs = {"the installing script": files.digest_value(self.get_scripts()["install"])}
        return ActionSpec(inputs, {"install": command}, self.toolchain.environment)

    def list_destination_patterns(self) -> list[str]:
        directory = self.workspace.build_dir / _INSTALL_DIRECTORY
        paths = (re.escape(str(each)) for each in (directory, directory.resolve()))
        return [*paths, rf"/.*/{PRIVATE_DIRECTORY_PREFIX}\w{{8}}/destdir"]

    def run_configure(self, action: ActionSpec, runner: CommandRunner) -> None:
        files.remove_path(self.state_dir / "built.json")
        files.remove_path(self.state_dir / "mtimes.json")
        super().run_configure(action, runner)
        self._record_write_order()

    def run_compile(self, action: ActionSpec, runner: CommandRunner) -> dict[str, str]:
        workspace, sources = self.workspace, self._store_sources()
        commands_digest = files.digest_value([action.commands, self.section.incremental])
        built = files.load_record(self.state_dir / "built.json", BuiltState)
        files.remove_path(self.state_dir / "built.json")  # a kill or a failure then starts clean
        inputs: dict[str, str] = {}
        if (
            self.section.incremental
            and built
            and not self.include_directories.is_lost
            and built.commands_digest == commands_digest
            and not self.build_directory.find_modified_outputs()
            and not workspace.find_modified_inputs(built.inputs)
        ):
            self._write_changes(manifest.diff_manifests(built.sources, sources))
            inputs = built.inputs
        else:
            self._restore_copy(sources, self.get_configuration())

        ccache.commit_or_roll_back_cache(workspace, lambda: False)  # after a kill
        ccache.begin_cache_transaction(workspace)
        runner.stat_is_read, variables = True, self.install_wrappers(action)
        # A link, since makefiles do not quote DESTDIR and the project's path may have $ or a space.
        destination = runner.private_directory / "destdir"
        try:
            with launchers.schedule_jobs(self) as scheduler_variables:
                variables |= scheduler_variables
                action.run_command("build", workspace.build_dir, runner, variables)
                # Installing may compile, and the build directory must not change after this step.
                destination.symlink_to(
                    files.create_empty_directory(workspace.build_dir / _INSTALL_DIRECTORY)
                )
                variables["DESTDIR"] = str(destination)
                action.run_command("install", workspace.build_dir, runner, variables)
                runner.reject_outside_writes(runner.accesses.denied)  # even if Make ignored it
        finally:
            inputs |= runner.collect_inputs()
            modified = {name for name, state in inputs.items() if state == MODIFIED_DURING_BUILD}
            ccache.commit_or_roll_back_cache(workspace, lambda: modified <= {UNTRACED})
        # Nothing shows whether a script passes a flag such as -march=native.
        inputs |= self.include_directories.get_inputs() | {CPU: digest_cpu_features()}
        self.include_directories.save_scans()
        self._record_outputs()
        files.save_record(
            self.state_dir / "built.json", BuiltState(commands_digest, sources, inputs)
        )
        return inputs

    def run_install(self, action: ActionSpec, runner: CommandRunner) -> str:
        action.run_command("install", self.workspace.root, runner)
        return _PREFIX

    def install_wrappers(self, action: ActionSpec) -> dict[str, str]:
        file_names = [self.tree.compute_file_list_digest(), sorted(self.get_configuration())]
        digest = files.digest_value([*file_names, self.config.recipe.build.env])
        variables = ccache.get_variables(self, digest)
        env = action.environment.resolve_variables() | variables
        return variables | wrappers.install_compiler_wrappers(self, env)

    def _restore_copy(
        self, sources: Manifest, generated: Mapping[str, str], preserved_directory: str = "/"
    ) -> None:
        """Also set mtimes for Make: sources are oldest, then changed files, then generated ones."""
        super()._restore_copy(sources, generated, preserved_directory)
        mtimes = dict.fromkeys(self.source.list_changed_paths(), _CHANGED_SOURCE_MTIME)
        mtimes |= files.load_record(self.state_dir / "mtimes.json", dict[str, int]) or {}
        for path, actual in self._read_mtimes(manifest.apply_changes(dict(sources), generated)):
            if actual != (expected := mtimes.get(path, _SOURCE_MTIME)):
                os.utime(f"{self.workspace.build_dir}/{path}", (expected, expected))

    def _read_mtimes(self, tree: Manifest) -> Iterable[tuple[str, float]]:
        paths = (path for path, state in tree.items() if manifest.is_file(state))
        return ((path, os.stat(f"{self.workspace.build_dir}/{path}").st_mtime) for path in paths)

    def _record_write_order(self) -> None:
        """Store reproducible mtimes that keep the order in which configure wrote its files."""
        mtimes = self._read_mtimes(self.build_directory.current_manifest)
        written = {path: mtime for path, mtime in mtimes if mtime > _CHANGED_SOURCE_MTIME}
        ranks = {mtime: rank for rank, mtime in enumerate(sorted(set(written.values())), 1)}
        ordered = {path: _CHANGED_SOURCE_MTIME + ranks[mtime] for path, mtime in written.items()}
        files.save_record(self.state_dir / "mtimes.json", ordered)
