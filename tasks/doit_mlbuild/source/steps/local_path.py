"""The fetch step for a `path:` source: a local directory, archive or file."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.step import StepResult, VariantScope
from doit_mlbuild.execution import process
from doit_mlbuild.recipe import model
from doit_mlbuild.source import downloads, git, limits
from doit_mlbuild.source.steps.fetch import FetchedSource, FetchStep, get_recipe_checksums
from doit_mlbuild.support import files, globs, manifest
from doit_mlbuild.support.errors import BuildError, attach_location, format_truncated_list

_DATABASE_SUFFIXES = ("", ".dat", ".dir", ".bak", ".db", "-journal")


class PathStep(FetchStep):
    source: model.PathSource

    def __init__(self, scope: VariantScope, name: str, source: model.PathSource) -> None:
        super().__init__(scope, name, source, source.path)
        self._path = self.workspace.root / os.path.expanduser(source.path)
        self._checksums = get_recipe_checksums(source)
        self.input_paths = [self._path]

    def check_preconditions(self) -> Iterable[BuildError]:
        if not self._path.exists():
            yield BuildError(f"{self.origin} does not exist", self.source.location)
        elif self._checksums and self._path.is_dir():
            message = (
                f"{self.origin} is a directory, and only an archive or a file takes a checksum"
            )
            yield BuildError(message, self.source.location)
        elif self._path.resolve().is_relative_to(self.workspace.work_dir.resolve()):
            yield BuildError(f"{self.origin} is inside the work directory", self.source.location)

    def describe_action(self) -> ActionSpec:
        return self._describe_fetch(
            {"its files": files.digest_value(self._scanned_files), **self._checksums}
        )

    def execute_action(self, action: ActionSpec) -> StepResult[FetchedSource]:
        store = self.workspace.store
        if not self._path.is_dir():
            if mismatch := downloads.find_checksum_mismatch(self._path, self._checksums):
                raise BuildError(
                    f"{self.origin} has the wrong checksum: {mismatch}",
                    self.source.location,
                    "If you trust the file, put its checksum in the recipe.",
                )
            with attach_location(self.source.location):
                tree = self._import_file(self._path, self.source.file or self._path.name, store)
            self._report_plain_archive(self._path, tree)
            return self._create_result(
                self._filter_untrusted_files(tree), checksums=dict(self._checksums)
            )
        directory = self._path / self.source.directory
        # The key must describe the stored content, which differs if a file changed since the scan.
        self._scanned_files = {
            path: store.add_file(directory / path, state)
            for path, state in self._scanned_files.items()
        }
        return self._create_result(self._scanned_files)

    def get_rebuild_reasons(self) -> list[str]:
        reasons = super().get_rebuild_reasons()
        if reasons and self.stored_result and self._path.is_dir():
            stored = manifest.get_subtree(self.result.value.files, self.source.into)
            if changed := manifest.diff_manifests(stored, self._scanned_files):
                paths = format_truncated_list(f"{self.origin}/{path}" for path in changed)
                reasons = [reason.replace("its files", paths) for reason in reasons]
        return reasons

    def simulate_action(self) -> StepResult[FetchedSource]:
        return self.execute_action(self.action)

    def is_excluded(self, path: str) -> bool:
        relative = os.path.relpath(path, self._path)
        return not self._list_excluded_paths().isdisjoint(
            [relative, *manifest.iterate_parents(relative)]
        ) or bool(
            globs.select_paths(
                [os.path.relpath(relative, self.source.directory)], self.source.exclude
            )
        )

    @cached_property
    def _scanned_files(self) -> manifest.Manifest:
        for error in self.check_preconditions():
            raise error
        check_size = partial(limits.check_source_size, self.origin)
        with attach_location(self.source.location):
            if not self._path.is_dir():
                check_size(1, self._path.stat().st_size)
                return {self._path.name: self.workspace.get_file_state(str(self._path))}
            index = self.workspace.open_index(self._path, f"paths/{self.file_stem}")
            tree = index.scan_tree(self._create_skip_test(), check_size=check_size)
        return self._filter_files(tree)

    def _create_skip_test(self) -> Callable[[str], bool]:
        """Return the test for paths that are no part of the source, and so are never read."""
        excluded, source = self._list_excluded_paths(), self.source
        prefix = "" if source.directory == "." else f"{source.directory}/"
        patterns = [globs.compile_pattern(each) for each in source.exclude]

        def should_skip(path: str) -> bool:
            if path in excluded or path.endswith("__pycache__"):
                return True
            if not path.startswith(prefix):
                return not prefix.startswith(f"{path}/")
            path = path[len(prefix) :]
            return any(each.match(path) for each in patterns) or bool(
                source.only and not any(globs.can_match_under(each, path) for each in source.only)
            )

        return should_skip

    def _list_excluded_paths(self) -> set[str]:
        """Return the build outputs and git-ignored paths, relative to the source directory."""
        root = self._path.resolve()
        outputs = [
            self.workspace.cache_dir,
            *(self.workspace.root / name for name in ("work", "dist")),
            *(Path(self.workspace.database_path + suffix) for suffix in _DATABASE_SUFFIXES),
        ]
        return {os.path.relpath(path.resolve(), root) for path in outputs} | {*_list_ignored(root)}


def _list_ignored(checkout: Path) -> Iterator[str]:
    """Yield the paths that git ignores in `checkout`, by its own rules and its submodules'."""
    if not (checkout / ".git").exists():
        return
    command = [
        "git",
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    ]
    result = process.run_command(command, cwd=checkout, env=git.get_user_environment())
    yield from (path.rstrip("/") for path in os.fsdecode(result.stdout).split("\0")[:-1])
    if (checkout / ".gitmodules").exists():
        command = ["git", "config", "--null", "--file=.gitmodules", "--get-regexp", r"\.path$"]
        result = process.run_command(command, cwd=checkout, check=False)
        for item in os.fsdecode(result.stdout).split("\0")[:-1]:
            path = os.path.normpath(item.partition("\n")[2])
            if path != "." and not (manifest.escapes_root(path) or (checkout / path).is_symlink()):
                with suppress(BuildError):  # a copied submodule's .git file may lead nowhere
                    yield from (f"{path}/{each}" for each in _list_ignored(checkout / path))
