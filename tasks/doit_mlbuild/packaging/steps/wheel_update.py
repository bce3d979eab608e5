"""Put changed binaries into the last wheel, if the build backend only passes them through.

That is established once, by building the wheel with a stub in place of each copied binary: all its
other members must come out as they did with the real ones.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.engine.step import StepResult
from doit_mlbuild.packaging import elf, references, wheel_record
from doit_mlbuild.packaging.selection import Selection
from doit_mlbuild.packaging.steps.wheel_backend import BackendRun, WheelBackendStep
from doit_mlbuild.packaging.wheel import WheelArchive
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.manifest import Manifest


class UpdateRecord(Struct):
    run: BackendRun
    basis: str = ""  # a digest of the selection's context and of the toolchain
    files: Manifest = {}  # of the selection
    outputs: dict[str, str] = {}  # of the step
    is_probed: bool = False
    binaries_by_member: dict[str, str] | None = None  # set if the backend passes them through


class WheelUpdater:
    def __init__(self, step: WheelBackendStep, selection: Selection) -> None:
        self._step, self._workspace, self._selection = step, step.workspace, selection
        self._record_path = step.get_state_path(".update")
        self._basis = files.digest_value([selection.context, step.backend.toolchain.stamp_digest])

    def save_record(self, record: UpdateRecord, result: StepResult[Manifest]) -> None:
        record.basis, record.files = self._basis, self._selection.files
        record.outputs = result.outputs
        files.save_record(self._record_path, record)

    def update_wheel(self) -> StepResult[Manifest] | None:
        """Return None, with nothing changed, if the backend must run."""
        step, record = self._step, files.load_record(self._record_path, UpdateRecord)
        if not (record and (changed := self._list_changed_binaries(record))):
            return None
        if not record.is_probed:
            record.is_probed, record.binaries_by_member = True, self._probe_backend(record.run)
        if record.binaries_by_member is None:
            return None
        scratch = self._workspace.create_scratch_directory(step.kind)
        path = self._workspace.root / next(iter(record.outputs))
        archive = WheelArchive(path, scratch / "members")
        members = {n: p for n, p in record.binaries_by_member.items() if p in changed}
        installed = self._finalize_binaries(archive, members, scratch / "binaries")
        if installed is None:
            return None
        for name, source in members.items():
            archive.replace_member(name, scratch / "binaries" / source)
        if step.config.settings.audit:
            references.check_contents(self._workspace, path.name, installed, step.spec.location)
        with self._workspace.write_artifact(step.name, path) as output:
            archive.write_archive(output)
        self._install_binaries(installed)
        files.remove_path(scratch)
        result = step.create_file_result(path, step.index.scan_tree())
        result.discovered_inputs = step.result.discovered_inputs
        self.save_record(record, result)
        return result

    def _list_changed_binaries(self, record: UpdateRecord) -> list[str]:
        """Return the copied binaries that have changed, or none if anything else has."""
        step = self._step
        changes = manifest.diff_manifests(record.files, self._selection.files)
        is_comparable = (
            step.stored_result
            and (record.basis, record.outputs) == (self._basis, step.result.outputs)
            and not step.own_input_changes
            # A state's first letter is the file's type and mode.
            and all(
                path in record.run.binary_hashes and state[:1] == record.files[path][:1]
                for path, state in changes.items()
            )
            and not self._workspace.find_modified_inputs(record.outputs)
            and step.index.scan_tree() == step.result.value
        )
        return list(changes) if is_comparable else []

    def _probe_backend(self, run: BackendRun) -> dict[str, str] | None:
        """Return the binary that each member is a copy of, or None if the backend examines them."""
        step, name = self._step, f"{self._step.file_stem}-stubs"
        files.write_bytes(log := step.log_path.with_stem(name), b"")
        runner = CommandRunner(step.config, self._workspace, name, log)
        try:
            with suppress(BuildError):
                stub_run = step.run_backend(self._selection, runner, stubs=run.binary_hashes)[1]
                paths = {each: path for path, each in stub_run.binary_hashes.items()}
                hashes = stub_run.member_hashes.items()
                members = {name: paths[each] for name, each in hashes if each in paths}
                expected = {**dict(hashes), **{n: run.binary_hashes[p] for n, p in members.items()}}
                if (stub_run.file_name, expected) == (run.file_name, run.member_hashes):
                    return members
            return None
        finally:
            runner.remove_trace()
            for path in (log, log.with_suffix(".sh")):
                files.remove_path(path)

    def _finalize_binaries(
        self, archive: WheelArchive, members: Mapping[str, str], directory: Path
    ) -> dict[str, Path] | None:
        """Audit the new binaries into `directory`, and return them by installed path.

        Return None if the wheel's tag may change, or if a member cannot be told from another.
        """
        step = self._step
        installed: dict[str, Path] = {}
        auditor = step.create_auditor(self._selection)
        for source in set(members.values()):
            names = [name for name in members if members[name] == source]
            paths = [
                path
                for path, state in step.result.value.items()
                if wheel_record.encode_hash(manifest.get_value(state)) == archive.get_hash(names[0])
            ]
            origin = self._workspace.root / self._selection.origins[source]
            path = manifest.join_path(step.spec.directory, source)
            new = step.finalize_binary(auditor, path, origin, directory / source)
            old = len(paths) == len(names) and elf.read_elf(step.index.root / paths[0])
            if not (old and new and _get_tag_inputs(old) == _get_tag_inputs(new)):
                return None
            installed |= dict.fromkeys(paths, directory / source)
        return installed

    def _install_binaries(self, installed: Mapping[str, Path]) -> None:
        root, previous = self._step.index.root, self._step.result.value
        rows = {}
        for path, origin in installed.items():
            old_row = _format_row_suffix(root / path, previous[path])
            origin.chmod((root / path).stat().st_mode)
            (root / path).unlink()
            os.link(origin, root / path)
            rows[old_row] = _format_row_suffix(root / path, self._step.index.get_file_state(path))
        for record in root.glob("lib/*/site-packages/*.dist-info/RECORD"):
            lines = (line.rsplit(b",", 2) for line in record.read_bytes().splitlines())
            record.write_bytes(
                b"".join(b",".join([n, *rows.get((*r,), r)]) + b"\n" for n, *r in lines)
            )


def _get_tag_inputs(binary: elf.Elf) -> tuple[object, ...]:
    return binary.machine, binary.glibc_version, binary.is_python_module


def _format_row_suffix(path: Path, state: str) -> tuple[bytes, ...]:
    """Return the hash and size fields of a RECORD row."""
    return wheel_record.encode_hash(manifest.get_value(state)).encode(), b"%d" % path.stat().st_size
