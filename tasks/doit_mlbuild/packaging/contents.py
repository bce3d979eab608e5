"""A package's files while its fixups and the audit rewrite them."""

import posixpath
from collections.abc import Iterable
from pathlib import Path

from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.packaging import wheel_record
from doit_mlbuild.packaging.selection import Selection, reject_path_conflicts
from doit_mlbuild.recipe.model import Fixup, Remove
from doit_mlbuild.source import fixups, overlay
from doit_mlbuild.support import files, globs, manifest
from doit_mlbuild.support.errors import BuildError


class PackageContents:
    def __init__(self, workspace: Workspace, name: str, selection: Selection) -> None:
        self._store, self._name = workspace.store, name
        self.files = dict(selection.files)
        self.origins = {path: workspace.root / each for path, each in selection.origins.items()}

    def apply_fixups(
        self, items: Iterable[Fixup], output_directory: Path, runner: CommandRunner
    ) -> None:
        store, before = self._store, dict(self.files)
        for fixup in items:
            try:
                inputs = fixups.select_inputs(
                    fixup, manifest.get_subtree(self.files, fixup.directory)
                )
                for name, state in () if isinstance(fixup, Remove) else inputs.items():
                    if (path := manifest.join_path(fixup.directory, name)) in self.origins:
                        inputs[name] = store.add_file(self.origins[path], state)
                outputs = fixups.apply_fixup(fixup, inputs, store, runner)
                changes = overlay.compute_overlay(fixup, inputs, outputs)
                manifest.apply_changes(self.files, changes)
                reject_path_conflicts(self.files, changes, fixup.location)
            except BuildError as error:
                raise BuildError(
                    f"{fixups.get_kind(fixup)} in package '{self._name}': {error.message}",
                    fixup.location,
                    error.hint,
                ) from error
        rewritten = {path: state for path, state in self.files.items() if before.get(path) != state}
        store.check_out_tree(rewritten, output_directory)
        self.origins |= {path: output_directory / path for path in rewritten}

    def replace_file(self, path: str, origin: Path) -> None:
        self.files[path] = manifest.make_file_state(
            files.digest_file(origin),
            executable=manifest.is_executable(self.files.get(path, manifest.ABSENT)),
        )
        self.origins[path] = origin

    def update_wheel_records(self, output_directory: Path) -> None:
        """Make each RECORD match the files after drops, links, fixups and the audit."""
        for path in globs.select_paths(
            self.files, ["lib/python*/site-packages/*.dist-info/RECORD"]
        ):
            site, rows = posixpath.dirname(posixpath.dirname(path)), []
            for name in wheel_record.parse_rows(self.origins[path].read_bytes()):
                member = manifest.join_path(site, name)
                state = self.files.get(member, manifest.ABSENT)
                if manifest.is_file(state) and member != path:
                    size = str(self.origins[member].stat().st_size)
                    rows.append([name, wheel_record.encode_hash(manifest.get_value(state)), size])
                elif state:
                    rows.append([name, "", ""])
            files.write_bytes(output_directory / path, wheel_record.format_rows(rows))
            self.replace_file(path, output_directory / path)
