"""The build directory, work/<variant>/build, and detection of changes to it between build steps."""

import os
from functools import cached_property
from pathlib import Path

from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.manifest import DIRECTORY, Manifest
from doit_mlbuild.support.stat_index import StatIndex


class BuildDirectory:
    def __init__(self, root: Path, state_directory: Path, *, with_git: bool) -> None:
        self._with_git = with_git
        self.root = root
        self.state_directory = state_directory
        self.index = StatIndex(root, state_directory / "stat.index")
        self._origin_path = state_directory / "origin.json"

    @cached_property
    def current_manifest(self) -> Manifest:
        # Ninja's logs and CMake's install manifest change even if no build output does.
        return self.index.scan_tree(
            lambda path: path.startswith((".ninja_", "install_manifest")), with_git=self._with_git
        )

    @cached_property
    def _recorded_manifest(self) -> Manifest:
        return files.load_record(self.state_directory / "left.json", Manifest) or {}

    @property
    def generation(self) -> str:
        """A random ID that changes whenever the directory is reinitialized, or "" before that."""
        return self._load_origin()[1]

    @property
    def is_moved(self) -> bool:
        return self._load_origin()[0] not in ("", str(self.root))

    def ensure_initialized(self) -> None:
        """Reinitialize the directory if it is empty or was moved: it contains absolute paths."""
        if self._load_origin()[0] != str(self.root) or not self.current_manifest:
            self.remove_all()
            files.save_record(self._origin_path, [str(self.root), os.urandom(8).hex()])

    def _load_origin(self) -> tuple[str, str]:
        return files.load_record(self._origin_path, tuple[str, str]) or ("", "")

    def find_modified_outputs(self) -> list[str]:
        """Return the files that were modified or deleted since the last build step ended."""
        current_manifest = self.current_manifest
        return [
            path
            for path, file_state in self._recorded_manifest.items()
            if file_state != DIRECTORY and current_manifest.get(path) != file_state
        ]

    def invalidate_manifest(self) -> None:
        vars(self).pop("current_manifest", None)

    def record_manifest(self, new_manifest: Manifest) -> None:
        self._recorded_manifest = new_manifest
        files.save_record(self.state_directory / "left.json", new_manifest)

    def record_changes(self, old_manifest: Manifest) -> None:
        """Record only the changes since `old_manifest`, so earlier ones remain detectable."""
        changes = manifest.diff_manifests(old_manifest, self.current_manifest)
        self.record_manifest(manifest.apply_changes(dict(self._recorded_manifest), changes))

    def remove_all(self) -> None:
        # The origin is removed first, so that a partly removed directory counts as uninitialized.
        for path in (self._origin_path, self.root, self.state_directory):
            files.remove_path(path)
        self.invalidate_manifest()
        self._recorded_manifest = {}
