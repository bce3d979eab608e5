"""The directories and on-disk state of one variant."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from doit_mlbuild.engine import inputs
from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.execution import tracer
from doit_mlbuild.recipe.lockfile import Lockfile
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.stat_index import StatIndex


def get_cache_directory() -> Path:
    if directory := os.environ.get("MLBUILD_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(directory)))
    import platformdirs

    return platformdirs.user_cache_path("doit-mlbuild")


class Workspace:
    database_path = ".doit.db"  # doit's `dep_file`, which is known only after the tasks are loaded

    def __init__(self, root: Path, variant_name: str, lockfile_path: Path) -> None:
        self.root, self._root_prefix = root, f"{root}/"
        self.work_dir = root / "work" / variant_name
        self.state_dir = self.work_dir / ".state"
        self.src_dir = self.work_dir / "src"
        self.build_dir = self.work_dir / "build"
        self.lock_path = root / "work" / ".locks" / variant_name
        self.lockfile = Lockfile(
            lockfile_path,
            self.get_relative_path(lockfile_path),
            self.lock_path.with_name(f".{lockfile_path.name}"),
        )
        self.file_index = StatIndex(root, self.state_dir / "files.index")
        self.indexes = [self.file_index]  # saved when the run ends
        # Set by the source step, so that files of src/ are looked up in its scan, not read again.
        self.get_source_scan: Callable[[], manifest.Manifest] = dict
        # Set by the source step: True for a path of src/ that a clean tree would not have.
        self.is_ignored_source: Callable[[str], bool] = bool
        self.obtain_tracer: Callable[[], str] = str  # set by the plan
        self._source_prefix = f"work/{variant_name}/src/"
        self._has_trace_script = False
        self._lock = threading.Lock()

    @cached_property
    def cache_dir(self) -> Path:
        return get_cache_directory()

    @cached_property
    def shared_store(self) -> ContentStore:
        return ContentStore(self.cache_dir / "objects")

    @cached_property
    def store(self) -> ContentStore:
        """Writes go to the project, so that patched and private files stay out of the cache."""
        return ContentStore(self.root / "work" / ".objects", self.cache_dir / "objects")

    def is_toolchain_path(self, path: str) -> bool:
        """Return True for a file of a conda toolchain: immutable, although its ctime can change."""
        return path.startswith(f"{self.cache_dir}/toolchains/")

    def get_relative_path(self, path: str | Path) -> str:
        """Return `path` relative to the project root, or unchanged if it is outside the root."""
        return str(path).removeprefix(self._root_prefix)

    def get_input_name(self, path: str) -> str:
        """Return the name of the absolute `path` that is the same in every project and venv."""
        if path.startswith(inputs.VENV_PREFIX):
            return inputs.VENV + path.removeprefix(inputs.VENV_PREFIX)
        return self.get_relative_path(path)

    def get_file_state(self, path: str) -> str:
        """Return the current state of `path`, which is absolute or any name of `engine.inputs`."""
        if path.startswith(inputs.VENV) and path != inputs.VENV_CONFIGURATION:
            path = path.replace(inputs.VENV, inputs.VENV_PREFIX, 1)
        if path[0] in "?$":
            return inputs.get_special_state(path, self.root)
        path = self.get_relative_path(path)
        if path.startswith(self._source_prefix):
            state = self.get_source_scan().get(path[len(self._source_prefix) :], manifest.ABSENT)
            if manifest.is_file(state):
                return state
        return self.file_index.get_file_state(path)

    def record_file_state(self, path: str, start_time_ns: int) -> str:
        """Return the state that the absolute `path` has had since `start_time_ns`, if nonzero."""
        state = self.get_file_state(self.get_input_name(path))
        is_modified = start_time_ns and (
            not 0 < files.get_ctime_ns(path) <= start_time_ns  # 0 if it was deleted
            # The scan of src/ may be older than the start.
            or (
                path.startswith(f"{self.src_dir}/")
                and state != self.file_index.get_file_state(self.get_relative_path(path))
            )
        )
        return inputs.MODIFIED_DURING_BUILD if is_modified else state

    def find_modified_inputs(self, states: Mapping[str, str]) -> list[str]:
        return [name for name, state in states.items() if self.get_file_state(name) != state]

    def is_private_source(self, path: str) -> bool:
        """Return True for a file of src/ that only this user has, such as .git or a backup."""
        path = self.get_relative_path(path)
        is_source = path.startswith(self._source_prefix)
        return is_source and self.is_ignored_source(path.removeprefix(self._source_prefix))

    def install_trace_script(self) -> Path:
        with self._lock:
            if not self._has_trace_script:
                tracer.write_trace_script(self.state_dir / "trace", self.obtain_tracer())
                self._has_trace_script = True
        return self.state_dir / "trace"

    def get_trace_path(self, step_stem: str) -> Path:
        return self.state_dir / "traces" / step_stem

    def read_trace(self, path: Path) -> tracer.FileAccesses:
        """Return the accesses in the trace `path`, undoing symlinks to the work directory."""
        accesses = tracer.read_trace(path, self.cache_dir / "toolchains")
        # The work directory's files are tracked by other means, which do not follow symlinks.
        work_prefixes = (f"{self.work_dir}/", f"{os.path.realpath(self.work_dir)}/")
        accesses.read.update(
            target
            for link, target in accesses.link_targets.items()
            if link.startswith(work_prefixes)
        )
        for directory in (self.work_dir, self.cache_dir):
            if (real_path := os.path.realpath(directory)) != str(directory):
                accesses.replace_prefix(f"{real_path}/", f"{directory}/")
        return accesses

    def set_outputs_current(self, is_current: bool) -> None:
        """Move build/ and stage/ out of sight if they are older than dist/, or move them back."""
        shells = (
            f"logs/{kind}-{self.work_dir.name}.sh" for kind in ("configure", "compile", "stage")
        )
        for name in ("build", "stage", *shells):
            visible = self.work_dir / name
            hidden = self.state_dir / f"outdated-{visible.name}"
            source, target = (hidden, visible) if is_current else (visible, hidden)
            if source.exists() and target.parent.exists():
                files.remove_path(target)
                source.rename(target)

    def redirect_indexes_to_outdated(self) -> None:
        """Scan build/ and stage/ where `set_outputs_current` has put them, without moving them."""
        for index, name in itertools.product(self.indexes, ("build", "stage")):
            visible, hidden = self.work_dir / name, self.state_dir / f"outdated-{name}"
            if index.root.is_relative_to(visible) and hidden.exists():
                index.root = hidden / index.root.relative_to(visible)

    def open_index(self, directory: Path, name: str) -> StatIndex:
        self.indexes.append(index := StatIndex(directory, self.state_dir / f"{name}.index"))
        return index

    def create_scratch_directory(self, name: str) -> Path:
        return files.create_empty_directory(self.state_dir / "scratch" / name)

    def list_artifacts(self) -> dict[str, str]:
        """Return this variant's files in dist/, each with the name of the step that wrote it."""
        return files.load_record(self.state_dir / "dist.json", dict[str, str]) or {}

    def write_artifact(self, step_name: str, path: Path) -> AbstractContextManager[BinaryIO]:
        """Open `path` for an atomic write as the step's only artifact, deleting its older ones."""
        self.remove_artifacts([step_name], {self.get_relative_path(path): step_name})
        return files.open_atomic(path)

    def remove_artifacts(
        self, step_names: Iterable[str], replacements: dict[str, str] | None = None
    ) -> None:
        """Delete the artifacts of `step_names` except `replacements`, which are registered."""
        with self._lock:
            previous, names = self.list_artifacts(), set(step_names)
            current = {path: name for path, name in previous.items() if name not in names}
            current |= replacements or {}
            for path in previous.keys() - current.keys():
                files.remove_path(self.root / path)
            if current != previous:
                files.save_record(self.state_dir / "dist.json", current)
