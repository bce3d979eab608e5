"""The work tree, work/<variant>/src: the base, plus local modifications and in-source outputs.

The base is the manifest that the recipe produced at the last update.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.source import diffs
from doit_mlbuild.source.work_tree_records import (
    FORMAT_VERSION,
    AbsorbedEdit,
    JournalEntry,
    WorkTreeState,
)
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, Location, format_truncated_list
from doit_mlbuild.support.manifest import ABSENT, DIRECTORY, Manifest
from doit_mlbuild.support.stat_index import StatIndex

# Backup, swap, reject and cache files from editors, patch and Python.
_IGNORE_PATTERN = re.compile(
    r"(~|\.sw[a-p]|\.orig|\.rej|\.pyc)$|(^|/)(\.#[^/]*|#[^/]*#|\.DS_Store)$"
    r"|(^|/)(\.idea|\.vscode|\.cache)/"
)

T = TypeVar("T")


def is_editor_file(path: str) -> bool:
    """Return True if the relative `path` is in .git, or has the name of a backup or cache file."""
    return ".git" in path.split("/") or bool(_IGNORE_PATTERN.search(path))


class ConflictError(BuildError):
    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = sorted(paths)
        super().__init__(
            "the recipe's changes conflict with local modifications to "
            + format_truncated_list(self.paths, 20)
        )


class WorkTree:
    def __init__(self, root: Path, state_directory: Path, store: ContentStore) -> None:
        self.root = root
        self.index = StatIndex(root, state_directory / "stat.index")
        self._state_directory = state_directory
        self.store = store
        self._staging_directory = state_directory / "staging"
        self.is_traced: Callable[[], object] = bool  # set by the source step
        self._digest_cache: tuple[Manifest, str] | None = None

    @cached_property
    def current_manifest(self) -> Manifest:
        return self.index.scan_tree()

    @cached_property
    def base_manifest(self) -> Manifest:
        """The stored base, plus the journal entries that an interrupted update completed."""
        if self.is_deleted:
            return {}
        base = self._load_record("base.json", Manifest, required=True) or {}
        journal = self._load_record("journal.json", list[JournalEntry])
        for index, entry in enumerate(journal or ()):
            # A write moves its file out of the staging directory, and a removal moves it in.
            is_staged = os.path.lexists(f"{self._staging_directory}/{index}")
            if entry.file_state is None or is_staged == (entry.file_state == ABSENT):
                manifest.apply_changes(base, {entry.path: entry.base_state})
        return base

    @cached_property
    def state(self) -> WorkTreeState:
        return (not self.is_deleted and self.load_state()) or WorkTreeState()

    @property
    def is_deleted(self) -> bool:
        """True if the tree is missing or empty. It is then recreated, not treated as modified."""
        return not self.current_manifest

    @cached_property
    def base_differences(self) -> Manifest:
        """The state of each file that differs from the base, whether by the user or the build."""
        differences = manifest.diff_manifests(self.base_manifest, self.current_manifest)
        return {
            path: ABSENT if file_state == DIRECTORY else file_state
            for path, file_state in differences.items()
            if self._get_base_file_state(path)
            != (ABSENT if file_state == DIRECTORY else file_state)
        }

    def get_local_modifications(self) -> Manifest:
        return {
            path: file_state
            for path, file_state in self.base_differences.items()
            if not self.is_in_source_output(path)
            and (path in self.base_manifest or not _IGNORE_PATTERN.search(path))
        }

    def store_local_modifications(self) -> Manifest:
        """Add the locally modified files to the content store, and return their manifest."""
        return {
            path: self.store.add_file(self.root / path, file_state)
            for path, file_state in self.get_local_modifications().items()
        }

    def is_in_source_output(self, path: str) -> bool:
        record = self.state.in_source_outputs.get(path)
        return record is not None and record[1] == self.current_manifest.get(path, ABSENT)

    def is_ignored(self, path: str) -> bool:
        """Return True if `path` is in .git, or is a file from an editor or a tool."""
        is_backup = _IGNORE_PATTERN.search(path) and not self.is_in_source_output(path)
        return ".git" in path.split("/") or bool(is_backup and path not in self.base_manifest)

    def find_ignored_copies(self, tree: Manifest) -> list[str]:
        """Return the paths of `tree` with the name and content of an ignored file."""
        ignored = {
            (os.path.basename(path), state[1:])
            for path, state in self.base_differences.items()
            if self.is_ignored(path)
        }
        candidates = tree.items() if ignored else ()
        return [
            path
            for path, state in candidates
            if (os.path.basename(path), state[1:]) in ignored and _IGNORE_PATTERN.search(path)
        ]

    def get_source_manifest(self) -> Manifest:
        """Return the base plus the local modifications, which is the input of a clean build."""
        return manifest.apply_changes(dict(self.base_manifest), self.get_local_modifications())

    def compute_digest(self) -> str:
        source_manifest = self.get_source_manifest()
        if self._digest_cache is None or self._digest_cache[0] != source_manifest:
            self._digest_cache = (source_manifest, manifest.digest_manifest(source_manifest))
        return self._digest_cache[1]

    def compute_file_list_digest(self, directory: str = ".") -> str:
        return manifest.digest_file_list(
            manifest.get_subtree(self.get_source_manifest(), directory)
        )

    def update_to(self, new_base: Manifest) -> None:
        """Merge `new_base` into the tree. On a conflict, raise ConflictError and write nothing."""
        absorbed = dict(self.state.absorbed_edits)
        journal = self._plan_update(new_base, absorbed)
        # A record is added before its file is rewritten, and removed only afterwards.
        self.state.absorbed_edits |= absorbed
        self.save_state()
        self._apply_journal(journal)
        self.state.absorbed_edits = absorbed
        for path in (path for path, file_state in new_base.items() if file_state == DIRECTORY):
            with suppress(FileExistsError, NotADirectoryError):
                (self.root / path).mkdir(parents=True, exist_ok=True)
        self.keep_modifications(())

    def simulate_update(self, new_base: Manifest) -> None:
        """Merge `new_base` into the in-memory manifests, without writing to the tree."""
        self._update_manifests(self._plan_update(new_base, dict(self.state.absorbed_edits)))

    def _plan_update(
        self, new_base: Manifest, absorbed: dict[str, AbsorbedEdit]
    ) -> list[JournalEntry]:
        modifications = self.store_local_modifications()
        journal = []
        conflicts = set()
        for path, base_state in manifest.diff_manifests(self.base_manifest, new_base).items():
            file_state: str | None = ABSENT if base_state == DIRECTORY else base_state
            if path in modifications or path in absorbed:
                current = modifications.get(path, self._get_base_file_state(path))
                file_state = self._merge_modification(path, current, file_state or ABSENT, absorbed)
                if file_state is None:
                    conflicts.add(path)
            journal.append(JournalEntry(path, file_state, base_state))
        conflicts |= self._find_path_conflicts(journal)
        if unresolved_paths := conflicts - set(self.state.kept_paths):
            raise ConflictError(unresolved_paths)
        for entry in journal:
            if conflicts.intersection([entry.path, *manifest.iterate_parents(entry.path)]):
                entry.file_state = None
        return journal

    def _merge_modification(
        self, path: str, current: str, new_base: str, records: dict[str, AbsorbedEdit]
    ) -> str | None:
        """Return the merge of the file's `current` state with `new_base`, or None on a conflict.

        An edit that the recipe also makes is put in `records`, and returns if the recipe stops.
        """
        store, base = self.store, self._get_base_file_state(path)
        candidates = [(base, current)]
        if absorbed := records.get(path):
            # Apply any later edits to the user's original version.
            rebased = diffs.merge_file(store, absorbed.merged, current, absorbed.modified)
            candidates = (
                [(absorbed.base, rebased), *candidates] if rebased is not None else candidates
            )
        for ancestor, modified in candidates:
            if (merged := diffs.merge_file(store, ancestor, modified, new_base)) is None:
                continue
            if diffs.merge_file(store, new_base, merged, ancestor) != modified:
                records[path] = AbsorbedEdit(ancestor, modified, merged)
            elif absorbed and ancestor == absorbed.base:
                del records[path]
            return merged
        return None

    def discard_modifications(self, paths: Collection[str]) -> None:
        for path in paths:
            self.state.absorbed_edits.pop(path, None)
        self.save_state()
        self.revert_paths(paths)

    def keep_modifications(self, paths: Iterable[str]) -> None:
        """Make the next update resolve conflicts on `paths` in favor of the local modifications."""
        self.state.kept_paths = sorted(paths)
        self.save_state()

    def adopt_modifications(self, modifications: Mapping[str, str]) -> None:
        """Record `modifications` in the base, after the recipe was changed to produce them."""
        self._apply_journal(
            [JournalEntry(path, None, file_state) for path, file_state in modifications.items()]
        )

    def revert_paths(self, paths: Iterable[str]) -> None:
        """Restore `paths` to their base state.

        A file whose blob is missing from the content store is removed from the tree and the base,
        so that the next update writes it.
        """
        base_states = {path: self.base_manifest.get(path, ABSENT) for path in paths}
        journal = [
            JournalEntry(path, self._get_base_file_state(path), base_state)
            if self.store.has_blob(base_state)
            else JournalEntry(path, ABSENT, ABSENT)
            for path, base_state in base_states.items()
        ]
        if conflicts := self._find_path_conflicts(journal):
            raise BuildError(
                f"cannot restore the files: {format_truncated_list(conflicts)} "
                "would be both a file and a directory"
            )
        self._apply_journal(journal)

    def revert_in_source_outputs(self, should_revert: Callable[[str, str], bool]) -> None:
        """Revert each in-source output for which `should_revert(path, phase)` is true."""
        paths = [
            path
            for path, (phase, _) in self.state.in_source_outputs.items()
            if self.is_in_source_output(path) and should_revert(path, phase)
        ]
        for path in paths:
            # The user may have edited it after the build wrote it, during the same phase.
            backup = self._state_directory / "withdrawn" / path
            if manifest.is_file(self.current_manifest.get(path, ABSENT)) and not backup.is_dir():
                with suppress(FileExistsError, NotADirectoryError):
                    files.write_bytes(backup, (self.root / path).read_bytes())
        self.revert_paths(paths)

    def recover_journal(self) -> None:
        if (self._state_directory / "journal.json").exists():
            self._checkpoint_journal()

    def invalidate_manifest(self) -> None:
        vars(self).pop("current_manifest", None)
        vars(self).pop("base_differences", None)

    def refresh_manifest(self, accessed_paths: Iterable[str]) -> None:
        """Scan again if a phase's absolute `accessed_paths`, or any directory, has changed.

        The next run finds an edit to another file, which cannot have affected that phase.
        """
        prefix, scanned = f"{self.root}/", self.current_manifest
        names = (path[len(prefix) :] for path in accessed_paths if path.startswith(prefix))
        if (
            not self.is_traced()
            or self.index.has_changed_directories()
            or any(
                state != scanned.get(name, ABSENT) and not state.startswith(DIRECTORY)
                for name in names
                for state in [self.index.get_file_state(name)]
            )
        ):
            self.invalidate_manifest()

    def _checkpoint_journal(self) -> None:
        """Save the base, which includes the journal's completed entries, and delete the journal."""
        if self.is_deleted or (self._state_directory / "journal.json").exists():
            self.save_state()
            self._save_record("base.json", self.base_manifest)
            files.remove_path(self._state_directory / "journal.json")

    def _get_base_file_state(self, path: str) -> str:
        file_state = self.base_manifest.get(path, ABSENT)
        return ABSENT if file_state == DIRECTORY else file_state

    def _find_path_conflicts(self, journal: list[JournalEntry]) -> set[str]:
        """Return the paths that applying `journal` would make both a file and a directory."""
        changes = _collect_file_changes(journal)
        if not any(
            file_state and self.current_manifest.get(path, DIRECTORY) == DIRECTORY
            for path, file_state in changes.items()
        ):
            return set()  # only a new file can cause a conflict
        tree = manifest.apply_changes(manifest.exclude_directories(self.current_manifest), changes)
        return manifest.collect_directories(tree) & tree.keys()

    def _apply_journal(self, journal: list[JournalEntry]) -> None:
        if not journal:
            return
        self._checkpoint_journal()
        staging_directory = files.create_empty_directory(self._staging_directory)
        for index, entry in enumerate(journal):
            current_state = self.current_manifest.get(entry.path, DIRECTORY)
            if entry.file_state == (ABSENT if current_state == DIRECTORY else current_state):
                entry.file_state = None
            elif entry.file_state:
                self.store.write_path(entry.file_state, f"{staging_directory}/{index}")
        self._save_record("journal.json", journal)
        try:
            # Apply removals first, because a directory may replace a removed file.
            for index, entry in sorted(
                enumerate(journal), key=lambda item: bool(item[1].file_state)
            ):
                if entry.file_state is not None:
                    self._apply_entry(entry, f"{staging_directory}/{index}")
        except BaseException:
            vars(self).pop("base_manifest", None)
            self.invalidate_manifest()
            raise
        self._update_manifests(journal)
        self._checkpoint_journal()
        files.remove_path(staging_directory)

    def _update_manifests(self, journal: list[JournalEntry]) -> None:
        manifest.apply_changes(
            self.base_manifest, {entry.path: entry.base_state for entry in journal}
        )
        manifest.apply_changes(self.current_manifest, _collect_file_changes(journal))
        vars(self).pop("base_differences", None)

    def _apply_entry(self, entry: JournalEntry, staging_path: str) -> None:
        target = f"{self.root}/{entry.path}"
        scanned_state = self.current_manifest.get(entry.path, ABSENT)
        if (
            manifest.is_file(scanned_state)
            and self.index.get_file_state(entry.path) != scanned_state
        ):
            raise BuildError(f"{target} changed while it was being updated", hint="Run again.")
        if entry.file_state == ABSENT:
            os.rename(target, staging_path)
            files.remove_empty_parents(self.root, entry.path)
            return
        try:
            os.rename(staging_path, target)
        except OSError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.isdir(target) and not os.path.islink(target):
                files.remove_path(target)  # it can contain only empty directories by now
            os.rename(staging_path, target)

    def load_state(self) -> WorkTreeState | None:
        required = not (self._state_directory / "journal.json").exists()
        state = self._load_record("notes.json", WorkTreeState, required=required)
        if state and state.format_version > FORMAT_VERSION:
            message = f"format {state.format_version} needs a newer doit-mlbuild"
            raise BuildError(
                message, Location(os.path.relpath(self._state_directory / "notes.json"))
            )
        return state

    def _load_record(self, name: str, record_type: type[T], *, required: bool = False) -> T | None:
        """This state cannot be derived again, so corruption is an error unless the tree is gone."""
        path = self._state_directory / name
        record = files.load_record(path, record_type)
        if record is None and (required or path.exists()) and not self.is_deleted:
            tree = os.path.relpath(self.root)
            raise BuildError(
                "this file is missing or corrupt, so local modifications cannot be identified",
                Location(os.path.relpath(path)),
                f"Rename {tree} to {tree}.old and build again. Then compare the two with "
                "'diff -r', and copy back any changes of yours.",
            )
        return record

    def _save_record(self, name: str, record: object) -> None:
        path, content = self._state_directory / name, files.encode_json(record)
        if len(content) > 1 << 14 or files.read_tail(path) != content:
            files.write_durably(path, content)

    def save_state(self) -> None:
        outputs = self.state.in_source_outputs
        for path in [path for path in outputs if not self.is_in_source_output(path)]:
            del outputs[path]
        record = msgspec.to_builtins(self.state)
        if not self.state.absorbed_edits:
            del record["absorbed"]  # an optional key of format 1
        self._save_record("notes.json", record)


def _collect_file_changes(journal: list[JournalEntry]) -> Manifest:
    return {entry.path: entry.file_state for entry in journal if entry.file_state is not None}
