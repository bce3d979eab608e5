"""The configure, compile and stage steps, which call a `Backend`."""

import importlib
import os
import re
import threading
from collections.abc import Iterable

from doit_mlbuild.backends import staging
from doit_mlbuild.backends.base import Backend
from doit_mlbuild.engine import inputs
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.package_cache import keys
from doit_mlbuild.engine.step import AnyStep, Step, StepResult, T
from doit_mlbuild.source.steps.update_tree import FileListStep
from doit_mlbuild.source.write_tracking import track_writes
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, attach_location, format_truncated_list
from doit_mlbuild.support.stat_index import StatIndex

_DIAGNOSTIC_PATH_PATTERN = r"[^\s:\"'()]+(?=[:(]\d+\b|: In )"
_PRELOAD_DELAY_SECONDS = 0.25  # so that the compilers have started


class BackendStep(Step[T]):
    def __init__(
        self, backend: Backend, doc: str, dependencies: Iterable[AnyStep], subject: str = ""
    ) -> None:
        subject = subject or backend.config.name
        super().__init__(backend, subject, doc, [backend.toolchain, *dependencies])
        self.backend = backend

    def run_step(self) -> None:
        try:
            super().run_step()
        except BuildError as error:
            error.hint = re.sub(_DIAGNOSTIC_PATH_PATTERN, self._map_to_source_tree, error.hint)
            raise

    def verify_directory(self, index: StatIndex, expected: manifest.Manifest) -> Iterable[str]:
        if modified := manifest.diff_manifests(expected, index.scan_tree()):
            directory = self.workspace.get_relative_path(index.root)
            yield f"{format_truncated_list(modified)} in {directory} is missing or was modified"

    def _map_to_source_tree(self, match: re.Match[str]) -> str:
        """Return the project-relative path of the file, or copy, that a diagnostic names."""
        workspace = self.workspace
        for directory in (workspace.build_dir, *self.backend.list_source_directories()):
            path = os.path.normpath(directory / match[0])
            original = path.replace(f"{workspace.build_dir}/", f"{workspace.src_dir}/", 1)
            if existing := next(filter(os.path.isfile, (original, path)), None):
                return workspace.get_relative_path(existing)
        return match[0]

    def _get_in_source_outputs(self) -> dict[str, str]:
        """Return the states of the files that this step wrote into the source tree."""
        tree = self.backend.tree
        outputs = tree.state.in_source_outputs.items()
        return self.get_file_states(tree.root / p for p, (kind, _) in outputs if kind == self.kind)


class ConfigureStep(BackendStep[str]):
    """Its value is a relocatable digest of the files that it generated, for the package cache."""

    kind = "configure"
    version = 2
    value_type = str

    def __init__(self, backend: Backend) -> None:
        self.file_list = FileListStep(backend.source)
        super().__init__(backend, "Configure the build", [self.file_list])

    def describe_action(self) -> ActionSpec:
        return self.backend.describe_configure()

    def verify_outputs(self) -> Iterable[str]:
        directory = self.backend.build_directory
        if directory.is_moved:
            yield "the project directory moved"
        elif not (directory.current_manifest and directory.generation):
            yield f"{self.workspace.get_relative_path(directory.root)} is missing"
        elif (modified := set(directory.find_modified_outputs())) and (
            modified := modified.intersection(self.backend.list_configured_files())
        ):
            yield f"{format_truncated_list(modified)} in build/ is missing or was modified"

    def remove_outputs(self) -> None:
        super().remove_outputs()
        self.backend.remove_outputs()

    def execute_action(self, action: ActionSpec) -> StepResult[str]:
        backend, tree = self.backend, self.backend.tree
        backend.build_directory.ensure_initialized()
        tree.revert_in_source_outputs(lambda _, phase: phase == self.kind)
        self.runner.remove_trace()
        with track_writes(tree, self.kind, backend.list_written_paths):
            backend.run_configure(action, self.runner)
            tree.invalidate_manifest()
        # The file list's stamp covers the source files that it only listed or tested for.
        sources = tree.get_source_manifest()
        self.runner.is_tracked = lambda path: (
            (name := path.removeprefix(f"{tree.root}/")) in sources
            and not tree.is_in_source_output(name)
        )
        # It may run programs to detect CPU features, and derives search prefixes from the PATH.
        names = [inputs.CPU] + [inputs.SEARCH_PREFIXES] * (not backend.toolchain.conda_specs)
        outputs, configuration = self._get_in_source_outputs(), dict(backend.get_configuration())
        digest = keys.compute_configuration_digest(self.workspace, configuration)
        output_digest = files.digest_value([configuration, outputs])
        outputs |= self.get_file_states(map(backend.state_dir.joinpath, backend.configure_records))
        return StepResult(
            output_digest, digest, self.get_file_states(names if action.commands else ()), outputs
        )


class CompileStep(BackendStep[str]):
    """Its value is the generation of the build directory that it compiled in."""

    kind = "compile"
    version = 2
    value_type = str

    def __init__(self, configure: ConfigureStep) -> None:
        super().__init__(
            configure.backend, "Compile and link", [configure.backend.source, configure]
        )
        self.configure = configure
        # Later steps import these on first use.
        self.preloaded_modules = {"elftools.elf.elffile", "tarfile", "zstandard"}

    def describe_action(self) -> ActionSpec:
        return self.backend.describe_compile()

    def verify_outputs(self) -> Iterable[str]:
        directory = self.backend.build_directory
        if modified := directory.find_modified_outputs():
            yield f"{format_truncated_list(modified)} in build/ is missing or was modified"
        elif self.result.value != directory.generation:
            yield "the build directory is new"

    def remove_outputs(self) -> None:
        super().remove_outputs()
        self.backend.remove_outputs()

    def execute_action(self, action: ActionSpec) -> StepResult[str]:
        # Packaging is on the critical path of a rebuild, and this process idles until then.
        preloader = threading.Timer(
            _PRELOAD_DELAY_SECONDS, _import_modules, [self.preloaded_modules]
        )
        preloader.start()
        try:
            discovered = self.backend.run_compile(action, self.runner)
        finally:
            preloader.cancel()
        directory, outputs = self.backend.build_directory, self._get_in_source_outputs()
        digest = files.digest_value([directory.current_manifest, outputs])
        return StepResult(digest, directory.generation, discovered, outputs)


class StageStep(BackendStep[staging.StagedTree]):
    """Its value describes the files under `prefix`."""

    kind = "stage"
    value_type = staging.StagedTree
    version = 2

    def __init__(self, compile_step: CompileStep) -> None:
        backend = compile_step.backend
        self.build_steps: list[AnyStep] = [compile_step.configure, compile_step]
        doc = "Install into the staging directory"
        super().__init__(backend, doc, [backend.source, *self.build_steps])
        self.prefix = self.workspace.work_dir / "stage" / "native"
        self._index = self.workspace.open_index(self.prefix, self.kind)

    def describe_action(self) -> ActionSpec:
        return self.backend.describe_install()

    def verify_outputs(self) -> Iterable[str]:
        return self.verify_directory(self._index, self.result.value.files)

    def remove_outputs(self) -> None:
        super().remove_outputs()
        self.workspace.set_outputs_current(True)
        files.remove_path(self.prefix)

    def execute_action(self, action: ActionSpec) -> StepResult[staging.StagedTree]:
        # Start empty: an install skips files by their mtimes, and never removes one.
        destination = self.workspace.create_scratch_directory(self.kind)
        prefix = self.backend.run_install(action, self.runner)
        accesses = self.runner.accesses
        self.backend.tree.refresh_manifest(accesses.read | accesses.probed | accesses.written)
        aliases = [re.escape(str(each)) for each in (destination, destination.resolve())]
        pattern = "|".join([*aliases, *self.backend.list_destination_patterns()])
        with attach_location(self.config.recipe.build.location):
            layout = staging.move_staged_files(destination, prefix, self.prefix, pattern)
        staged = self._index.scan_tree()
        if ignored := self.backend.tree.find_ignored_copies(staged):
            for path in ignored:
                files.remove_path(self.prefix / path)
                files.remove_empty_parents(self.prefix, path)
            staged = self._index.scan_tree()
        hard_links = staging.find_hard_links(staged, {path: self.prefix / path for path in staged})
        value = staging.StagedTree(staged, layout)
        return StepResult(files.digest_value([value, hard_links]), value)


def _import_modules(names: Iterable[str]) -> None:
    for name in sorted(names):
        importlib.import_module(name)
