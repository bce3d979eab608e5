"""The package:<package>:<format> step: convert the .tar.zst to a distribution's format."""

import os
import pkgutil
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from doit_mlbuild.backends.staging import find_hard_links
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.step import Step, StepResult
from doit_mlbuild.packaging import elf, metadata, tar
from doit_mlbuild.packaging.formats.base import PackageFormat, Payload
from doit_mlbuild.packaging.steps.package import PackageStep
from doit_mlbuild.recipe.model import PACKAGE_FORMATS
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError

_YEAR_2000, _TWENTY_YEARS = 946684800, 631152000


class ConvertStep(Step[None]):
    kind = "package"
    version = 2

    def __init__(self, package: PackageStep, format_name: str) -> None:
        self._package, self._format_name, name = package, format_name, package.package_name
        self._format: PackageFormat = pkgutil.resolve_name(PACKAGE_FORMATS[format_name])()
        self._metadata = self._format.translate_versions(
            metadata.create_metadata(package.config, name, package.spec, format_name)
        )
        self._relative_path = f"dist/{self._format.get_file_name(self._metadata)}"
        super().__init__(
            package, f"{name}:{format_name}", f"Write {self._relative_path}", [package]
        )
        self.required_programs = self._format.programs

    def get_target_paths(self) -> list[Path]:
        return [self.workspace.root / self._relative_path]

    def check_preconditions(self) -> Iterable[BuildError]:
        return [
            BuildError(f"in {self._format_name}, {message}", self._package.spec.location)
            for message in self._format.validate_metadata(self._metadata)
        ]

    def describe_action(self) -> ActionSpec:
        return ActionSpec(
            {
                "the package's metadata": files.digest_value(self._metadata),
                "the prefix": str(self._package.result.value.layout),
            },
            output_paths=[self._relative_path],
        )

    def execute_action(self, action: ActionSpec) -> StepResult[None]:
        if not self._package.result.value.files:
            self.workspace.remove_artifacts([self.name])
            return StepResult("empty", None)
        (path,) = self.get_target_paths()
        # Not in the project, whose path may contain characters that rpmbuild would interpret.
        with tempfile.TemporaryDirectory(prefix="mlbuild-") as scratch:
            payload = self._extract_payload(Path(scratch, "root"))
            written = self._format.write_package(self._metadata, payload, self.log_path)
            with (
                self.workspace.write_artifact(self.name, path) as output,
                written.open("rb") as source,
            ):
                shutil.copyfileobj(source, output)
        return self.create_file_result(path, None)

    def _extract_payload(self, root: Path) -> Payload:
        package, extracted = self._package, root.with_name("extracted")
        contents = package.result.value
        locate = contents.layout.get_system_path
        tar.extract_archive(package.archive, extracted)
        states = {}
        for path, state in contents.files.items():
            (target := root / locate(path)[1:]).parent.mkdir(parents=True, exist_ok=True)
            (extracted / path).rename(target)
            states[locate(path)[1:]] = self._relocate_file(path, state, target)
        for path, first in ((locate(p)[1:], locate(f)[1:]) for p, f in contents.hard_links.items()):
            if states[path] == states[first]:  # a new run path has made each a copy
                (root / path).unlink()
                os.link(root / first, root / path)
        # The first path of a group is no longer the first once a part of the group is in /etc.
        hard_links = find_hard_links(states, {path: root / path for path in states})
        # A constant timestamp would let Python keep its cached bytecode across an upgrade.
        timestamp = _YEAR_2000 + int(package.result.output_digest, 16) % _TWENTY_YEARS
        for path in (*states, *manifest.collect_directories(states), "."):
            if not manifest.is_link(state := states.get(path, manifest.DIRECTORY)):
                (root / path).chmod(manifest.get_mode(state))
            os.utime(root / path, (timestamp, timestamp), follow_symlinks=False)
        return Payload(root, states, hard_links, timestamp)

    def _relocate_file(self, path: str, state: str, file: Path) -> str:
        """Correct a link or run path between the prefix and /etc or /opt. Return the new state."""
        contents, directory = self._package.result.value, posixpath.dirname(path)
        locate = contents.layout.get_system_path

        def relocate_reference(relative: str) -> str:
            target, base = manifest.join_path(directory, relative), posixpath.dirname(locate(path))
            if manifest.escapes_root(target) or manifest.join_path(base, relative) == locate(
                target
            ):
                return relative
            return posixpath.relpath(locate(target), base)

        if manifest.is_link(state):
            file.unlink()
            file.symlink_to(target := relocate_reference(manifest.get_value(state)))
            return manifest.make_link_state(target)
        old = contents.run_paths.get(path, [])
        new = [
            re.sub(r"(?<=^\$ORIGIN/).+", lambda m: relocate_reference(m[0]), each) for each in old
        ]
        if new == old or not (binary := elf.read_elf(file)):
            return state
        shutil.copyfile(file, copy := file.with_name(f"{file.name}.mlbuild-new"))  # if hard-linked
        elf.set_run_paths(copy.replace(file), binary, new)
        return manifest.make_file_state(
            files.digest_file(file), executable=manifest.is_executable(state)
        )
