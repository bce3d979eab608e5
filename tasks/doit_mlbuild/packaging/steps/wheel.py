"""The wheel step: build or update the wheel, audit it, and install it for the packages."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from doit_mlbuild.backends.steps import CompileStep
from doit_mlbuild.engine.action import ActionSpec, prefix_names
from doit_mlbuild.engine.step import StepResult
from doit_mlbuild.execution import process
from doit_mlbuild.packaging import elf, references, static_library, wheel_tags
from doit_mlbuild.packaging.audit import describe_audit
from doit_mlbuild.packaging.selection import Selection, check_copies, select_copies
from doit_mlbuild.packaging.steps.wheel_backend import WheelBackendStep
from doit_mlbuild.recipe import model, placeholders
from doit_mlbuild.support import console, files, manifest
from doit_mlbuild.support.errors import attach_location, format_truncated_list
from doit_mlbuild.support.manifest import Manifest
from doit_mlbuild.toolchain.environment import WORK_DIR

if TYPE_CHECKING:
    from doit_mlbuild.packaging.wheel import WheelArchive


class WheelStep(WheelBackendStep):
    """Its value is the manifest of the wheel as installed under `prefix`."""

    kind = "wheel"
    value_type = Manifest
    version = 3

    def __init__(self, compile_step: CompileStep, spec: model.Wheel) -> None:
        super().__init__(
            compile_step.backend,
            compile_step.config.name,
            "Build the wheel",
            [compile_step.configure, compile_step],
        )
        self.spec = spec
        compile_step.preloaded_modules.add("doit_mlbuild.packaging.steps.wheel_update")
        self.dependencies.append(self.backend.toolchain)
        self.index = self.workspace.open_index(self.workspace.work_dir / "stage/wheel", self.kind)

    def get_artifact_path(self, file_name: str) -> Path:
        """A variant's wheel has its own directory: its name is usually the same in all variants."""
        name = "" if self.config.name == self.config.recipe.name else self.config.name
        return self.workspace.root / "dist" / name / file_name

    def get_cached_value(self) -> Manifest:
        return {}  # a restored wheel is not installed under `prefix`

    def verify_outputs(self) -> Iterable[str]:
        return self.verify_directory(self.index, self.result.value) if self.result.value else ()

    def remove_outputs(self) -> None:
        super().remove_outputs()
        self.workspace.set_outputs_current(True)
        files.remove_path(self.index.root)

    def check_before_compile(self) -> None:
        spec, backend = self.spec, self.backend
        check_copies(backend, spec.copy, spec.location)
        if spec.run:
            with attach_location(spec.location):
                process.check_script_syntax("\n".join(spec.run))
            return
        directory, environment = backend.tree.root / spec.directory, backend.toolchain.environment
        is_generated = {".", "pyproject.toml", "setup.py"} & spec.copy.keys() or (
            not directory.exists() and backend.may_create_source(spec.directory)
        )
        if is_generated or "PYTHONPATH" in {**environment.variables, **spec.env}:
            return
        if not self._was_built_with(directory / "pyproject.toml"):
            from doit_mlbuild.packaging import wheel

            with attach_location(spec.location):
                python = backend.toolchain.tools.python
                missing = wheel.check_backend(directory, python, environment.resolve_variables())
            if missing:
                console.log_notice(
                    f"{spec.location}: the wheel's build requirement {', '.join(missing)} is not "
                    f"installed for {python}. If the wheel needs it, list it under 'toolchain'"
                )

    def _was_built_with(self, project_file: Path) -> bool:
        """Return True if the last wheel had the current toolchain and `project_file`, if any."""
        result, toolchain = self.stored_result, self.backend.toolchain
        ((name, state),) = self.get_file_states([project_file]).items()
        return bool(
            result
            and result.dependency_digests.get(toolchain.stamp_path) == toolchain.stamp_digest
            and result.discovered_inputs.get(name, manifest.ABSENT) == state
        )

    def describe_selection(self) -> ActionSpec:
        copies = prefix_names("wheel copy", self.spec.copy)
        return ActionSpec({"the wheel's directory": self.spec.directory, **copies})

    def select_inputs(self) -> Selection:
        selection = select_copies(self.backend, self.spec.copy, self.spec.location)
        tree, workspace = self.backend.tree, self.workspace
        targets = {
            os.path.realpath(workspace.root / o)
            for p, o in selection.origins.items()
            if not manifest.is_link(selection.files[p])
        }
        for path in [path for path, state in selection.files.items() if manifest.is_link(state)]:
            # A backend silently omits a link whose target was not copied with it.
            target = os.path.realpath(workspace.root / selection.origins[path])
            if os.path.isfile(target) and target not in targets:
                selection.origins[path] = workspace.get_relative_path(target)
                selection.files[path] = workspace.get_file_state(target)
        selection.context = dict.fromkeys(tree.state.in_source_outputs, "")
        selection.context["."] = tree.compute_file_list_digest(self.spec.directory)
        return selection

    def describe_action(self) -> ActionSpec:
        spec, toolchain = self.spec, self.backend.toolchain
        inputs = {"the wheel's directory": spec.directory, **describe_audit(toolchain)}
        inputs |= prefix_names("wheel setting", spec.settings)
        environment = toolchain.environment.extend_variables(
            # Not CFLAGS, which would replace the options that setuptools takes from Python.
            {"CPPFLAGS": placeholders.make_placeholder("compile_options")}
        ).extend_variables(spec.env)
        if not spec.run:
            return ActionSpec(inputs, {}, environment)
        scratch = f"{WORK_DIR}/.state/scratch/{self.kind}"
        variables = {"WHEEL_DIR": f"{scratch}/out", "SRC_DIR": f"{scratch}/src"}
        return ActionSpec(
            inputs, {"wheel": "\n".join(spec.run)}, environment.extend_variables(variables)
        )

    def build_artifact(self, action: ActionSpec, selection: Selection) -> StepResult[Manifest]:
        from doit_mlbuild.packaging import wheel
        from doit_mlbuild.packaging.steps.wheel_update import UpdateRecord, WheelUpdater

        workspace, toolchain = self.workspace, self.backend.toolchain
        if result := (updater := WheelUpdater(self, selection)).update_wheel():
            return result
        start_time_ns = files.read_filesystem_clock(workspace.state_dir)
        archive, run = self.run_backend(selection, self.runner)
        scratch = archive.path.parents[1]
        self._report_copied_links(archive, selection.files)
        python_name = wheel.get_python_name(toolchain.tools.python)
        name = self._finalize_wheel(archive, set(run.binary_hashes.values()), python_name)
        with (finished := scratch / name).open("wb") as output:
            archive.write_archive(output)
        wheel.install_wheel(finished, files.create_empty_directory(self.index.root), python_name)
        installed = self.index.scan_tree()
        if self.config.settings.audit:
            members = {p: self.index.root / p for p in installed if manifest.is_file(installed[p])}
            references.check_contents(workspace, name, members, self.spec.location)
        path = self.get_artifact_path(name)
        with workspace.write_artifact(self.name, path) as output, finished.open("rb") as source:
            shutil.copyfileobj(source, output)
        files.remove_path(scratch)

        copy, origins = scratch / "src", self.get_origins(selection)
        accesses, sources = self.runner.accesses, self.backend.tree.current_manifest
        copied = {path.removeprefix(f"{copy}/") for path in accesses.read}.difference(origins)
        accesses.read |= {f"{workspace.src_dir}/{path}" for path in copied & sources.keys()}
        accesses.start_time_ns = start_time_ns  # when the tree was copied
        self.runner.is_tracked = lambda path: (
            path.startswith(f"{workspace.build_dir}/")
            or (path.removeprefix(f"{workspace.src_dir}/") in sources)
        )
        updater.save_record(UpdateRecord(run), result := self.create_file_result(path, installed))
        return result

    def _finalize_wheel(
        self, archive: "WheelArchive", audited: Collection[str], python_name: str
    ) -> str:
        """Audit the binaries whose hashes `audited` lacks, correct the tag, and return the name."""
        auditor = self._create_auditor(archive.names)
        output_directory = archive.path.parent.with_name("binaries")
        binaries: dict[str, elf.Elf | None] = {}
        for name in archive.list_members(static_library.MAGIC):
            if static_library.normalize_headers(origin := archive.extract_member(name)):
                archive.replace_member(name, origin)
                binaries[name] = None
        for name in archive.list_members(elf.MAGIC):
            origin, target = archive.extract_member(name), output_directory / name
            if archive.get_hash(name) in audited:  # compressed again, as an update would do it
                binary, target = elf.read_elf(origin), origin
            else:
                binary = self.finalize_binary(auditor, name, origin, target)
            if binary:
                archive.replace_member(name, target)
            if binary and auditor.is_for_target(binary):
                binaries[name] = binary
        old_name = new_name = archive.path.name
        if self.config.settings.audit:
            new_name = wheel_tags.correct_file_name(
                old_name, binaries, self.config.arch, python_name
            )
        if new_name != old_name:
            path = archive.extract_member(name := f"{archive.metadata_directory}/WHEEL")
            path.write_bytes(wheel_tags.update_metadata(path.read_bytes(), new_name))
            archive.replace_member(name, path)
            console.log_notice(
                f"{self.spec.location}: the tag of {old_name} is not true of "
                f"{format_truncated_list(binaries)}, so the wheel is {new_name}"
            )
        return new_name

    def _report_copied_links(self, archive: "WheelArchive", copied: Manifest) -> None:
        """A wheel cannot hold a symlink, so backends store its target's content again."""
        states = [*copied.items(), *self.backend.tree.current_manifest.items()]
        # A backend may move a package's directory, so only the end of a path identifies a file.
        links = {tuple(path.split("/")[-2:]) for path, state in states if manifest.is_link(state)}
        counts = Counter(map(archive.get_hash, archive.names))
        if copies := [
            name
            for name in archive.names
            if tuple(name.split("/")[-2:]) in links and counts[archive.get_hash(name)] > 1
        ]:
            console.log_notice(
                f"{self.spec.location}: a wheel cannot hold symlinks, so "
                f"{format_truncated_list(copies)} is a full copy of its target. "
                "Under 'copy', list only the name that is loaded"
            )
