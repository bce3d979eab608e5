"""Run a wheel's build backend in a copy of the tree, which holds no earlier build's files."""

import os
import shlex
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from doit_mlbuild.backends.compilers import wrappers
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution import process
from doit_mlbuild.packaging import elf, wheel_record
from doit_mlbuild.packaging.audit import Auditor
from doit_mlbuild.packaging.selection import Selection
from doit_mlbuild.packaging.steps.artifact import ArtifactStep
from doit_mlbuild.recipe import model
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, attach_location
from doit_mlbuild.support.manifest import Manifest
from doit_mlbuild.support.stat_index import StatIndex

if TYPE_CHECKING:
    from doit_mlbuild.packaging.wheel import WheelArchive


class BackendRun(Struct):
    """What the backend was given and what it wrote. Hashes are in RECORD's format."""

    binary_hashes: dict[str, str]  # by path in the selection
    file_name: str
    member_hashes: dict[str, str]


class WheelBackendStep(ArtifactStep[Manifest]):
    """The part of the wheel step that both a full build and an update use."""

    spec: model.Wheel
    index: StatIndex  # of the wheel as installed

    def run_backend(
        self, selection: Selection, runner: CommandRunner, stubs: Collection[str] = ()
    ) -> tuple["WheelArchive", BackendRun]:
        """Build the wheel in a scratch directory. A stub replaces each copied file of `stubs`."""
        from doit_mlbuild.packaging import wheel

        spec, toolchain = self.spec, self.backend.toolchain
        scratch = self.workspace.create_scratch_directory(self.kind)
        copy, output_directory = scratch / "src", files.create_empty_directory(scratch / "out")
        env = toolchain.environment.resolve_variables()
        flags = shlex.join(wrappers.get_compile_options(self, toolchain.tools.programs["CC"], env))
        environment = self.action.environment.bind_placeholders(compile_options=flags)
        self._copy_source_tree(copy)
        binary_hashes = self._copy_selection(copy, selection, stubs)
        if spec.run:
            action = structs.replace(self.action, environment=environment)
            action.run_command("wheel", copy / spec.directory, runner)
        else:
            settings = {name: environment.resolve_text(v) for name, v in spec.settings.items()}
            python, env = toolchain.tools.python, environment.resolve_variables()
            with attach_location(spec.location):
                wheel.build_wheel(
                    copy / spec.directory, output_directory, python, settings, env, runner
                )
        if len(wheels := list(output_directory.glob("*.whl"))) != 1:
            message = f"the script left {len(wheels)} wheels in $WHEEL_DIR, not one"
            raise BuildError(message, spec.location)
        with attach_location(spec.location):
            archive = wheel.WheelArchive(wheels[0], scratch / "members")
        return archive, BackendRun(binary_hashes, archive.path.name, archive.get_hashes())

    def create_auditor(self, selection: Selection) -> Auditor:
        return self._create_auditor(self.get_origins(selection))

    def get_origins(self, selection: Selection) -> dict[str, str]:
        """Return the origin of each copied file, by its path in the source tree."""
        return {manifest.join_path(self.spec.directory, p): o for p, o in selection.origins.items()}

    def _create_auditor(self, paths: Iterable[str]) -> Auditor:
        members = dict.fromkeys(paths, manifest.make_file_state(""))  # a wheel contains no links
        environment = self.action.environment.bind_placeholders(compile_options="")
        return Auditor(self.backend.toolchain, environment.resolve_variables(), members)

    def finalize_binary(
        self, auditor: Auditor, path: str, origin: Path, target: Path
    ) -> elf.Elf | None:
        """If `origin` is a binary, write an audited copy to `target` and return its description."""
        if not (binary := elf.read_elf(origin)):
            return None
        strip = self.config.settings.symbols == "strip"  # a debug package still needs the symbols
        try:
            auditor.finalize_binary(path, binary, origin, target, strip=strip)
        except BuildError as error:
            message = f"in the wheel, {error.message}"
            raise BuildError(message, self.spec.location, error.hint) from error
        return binary

    def _copy_source_tree(self, copy: Path) -> None:
        tree = self.backend.tree
        process.run_command(["cp", "-a", "--reflink=auto", f"{tree.root}/.", copy])
        process.run_command(
            ["find", copy, "-name", ".git", "-prune", "-exec", "rm", "-rf", "{}", "+"]
        )
        sources = tree.get_source_manifest()
        for path in tree.base_differences:
            if path not in sources and not tree.is_in_source_output(path):  # an ignored file
                files.remove_path(copy / path)
                files.remove_empty_parents(copy, path)

    def _copy_selection(
        self, copy: Path, selection: Selection, stubs: Collection[str]
    ) -> dict[str, str]:
        """Add the copied files to the tree `copy`. Audit the binaries, and return their hashes."""
        sources, hashes = self.backend.tree.get_source_manifest(), {}
        if escape := manifest.find_escape(sources, self.get_origins(selection).keys() - sources):
            raise BuildError(
                f"cannot copy into the wheel's directory: {escape}", self.spec.location
            )
        auditor = self.create_auditor(selection)
        for name, each in selection.origins.items():
            path, origin = manifest.join_path(self.spec.directory, name), self.workspace.root / each
            files.remove_path(target := copy / path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in stubs:
                is_executable = os.access(origin, os.X_OK)
                files.write_bytes(target, os.fsencode(f"stub of {name}"), executable=is_executable)
            elif origin.is_dir() and not origin.is_symlink():
                target.mkdir()
                continue
            elif origin.is_symlink() or not self.finalize_binary(auditor, path, origin, target):
                shutil.copy2(origin, target, follow_symlinks=False)
                continue
            hashes[name] = wheel_record.encode_hash(files.digest_file(target))
        return hashes
