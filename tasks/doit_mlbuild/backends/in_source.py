"""The base of backends that write into their source directory, and so build in a copy of it.

The copy is the build directory. It is restored to the source tree plus the files that configure
generated, by writing only what differs. The work tree is never written.
"""

import os
from abc import abstractmethod
from collections.abc import Mapping

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.engine.action import ActionSpec, Environment
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, format_truncated_list
from doit_mlbuild.support.manifest import Manifest
from doit_mlbuild.toolchain.environment import BUILD_DIR


class InSourceBackend(Backend):
    builds_in_source = True
    configure_records: tuple[str, ...] = ("configuration.json",)

    @abstractmethod
    def install_wrappers(self, action: ActionSpec) -> dict[str, str]:
        """Write the wrapper scripts, and return the variables that put them on the PATH."""

    @property
    def environment(self) -> Environment:
        return self.toolchain.environment.extend_variables({"SRC_DIR": BUILD_DIR})

    def describe_configure(self) -> ActionSpec:
        script = "\n".join(self.section.configure)
        commands = {"configure": script} if script else {}
        return ActionSpec({"the backend": type(self).__name__}, commands, self.environment)

    def run_configure(self, action: ActionSpec, runner: CommandRunner) -> None:
        directory, sources = self.build_directory, self._store_sources()
        self._restore_copy(sources, {})
        if action.commands:
            action.run_command("configure", directory.root, runner, self.install_wrappers(action))
            # It read the copies of these files.
            paths = {path.removeprefix(f"{directory.root}/") for path in runner.accesses.read}
            runner.accesses.read |= {f"{self.tree.root}/{path}" for path in paths & sources.keys()}
        directory.invalidate_manifest()
        generated = {
            path: self.workspace.store.add_file(directory.root / path, state)
            for path, state in manifest.diff_manifests(sources, directory.current_manifest).items()
        }
        files.save_record(self.state_dir / "configuration.json", generated)

    def get_configuration(self) -> Mapping[str, str]:
        return files.load_record(self.state_dir / "configuration.json", Manifest) or {}

    def _store_sources(self) -> Manifest:
        """Return the source manifest, with the local modifications added to the content store."""
        stored = self.tree.store_local_modifications()
        if changed := manifest.diff_manifests(self.tree.get_local_modifications(), stored):
            message = f"{format_truncated_list(changed)} changed while it was being read"
            raise BuildError(message, hint="Run again.")
        return manifest.apply_changes(dict(self.tree.base_manifest), stored)

    def _restore_copy(
        self, sources: Manifest, generated: Mapping[str, str], preserved_directory: str = "/"
    ) -> None:
        """Leave nothing in the copy but `sources`, `generated` and `preserved_directory`."""
        current = self.build_directory.current_manifest
        current = {p: current[p] for p in current if not p.startswith(f"{preserved_directory}/")}
        expected = manifest.apply_changes(dict(sources), generated)
        self._write_changes(manifest.diff_manifests(current, expected))

    def _write_changes(self, changes: Manifest) -> None:
        root = self.workspace.build_dir
        root.mkdir(parents=True, exist_ok=True)
        parents = filter(os.path.isdir, map(root.joinpath, manifest.collect_directories(changes)))
        if not all(os.access(parent, os.W_OK) for parent in parents):
            files.make_directories_writable(root)
        for path, state in changes.items():
            if state != manifest.DIRECTORY or not os.path.isdir(root / path):
                files.remove_path(root / path)
                files.remove_empty_parents(root, path)
        self.workspace.store.check_out_tree({p: s for p, s in changes.items() if s}, root)
        self.build_directory.invalidate_manifest()

    def _record_outputs(self) -> None:
        self.build_directory.invalidate_manifest()
        self.build_directory.record_manifest(dict(self.build_directory.current_manifest))
