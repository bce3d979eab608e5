"""Attribute the changes of the work tree during a phase to the build or to the user."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from doit_mlbuild.source.work_tree import WorkTree
from doit_mlbuild.source.work_tree_records import PhaseSnapshot
from doit_mlbuild.support import console, files, manifest

# Takes a phase name, and returns the absolute paths that the phase's processes have written.
WriteLister = Callable[[str], Collection[str]]


@contextmanager
def track_writes(tree: WorkTree, phase: str, list_written_paths: WriteLister) -> Iterator[None]:
    tree.store_local_modifications()  # in case the phase overwrites one
    tree.state.phase_snapshot = PhaseSnapshot(phase, tree.base_differences)
    tree.save_state()
    try:
        yield
    finally:
        tree.refresh_manifest(list_written_paths(phase))
        _record_in_source_outputs(tree, list_written_paths)


def recover_interrupted_run(
    tree: WorkTree, list_written_paths: WriteLister, end_time_ns: int
) -> None:
    """Checkpoint the journal and record the outputs of a run killed at `end_time_ns`."""
    tree.recover_journal()
    # Unlike `tree.state`, this does not scan the tree.
    if (stored_state := tree.load_state()) and stored_state.phase_snapshot:
        _record_in_source_outputs(tree, list_written_paths, end_time_ns)


def _record_in_source_outputs(
    tree: WorkTree, list_written_paths: WriteLister, end_time_ns: int = 0
) -> None:
    """Record the files that the build wrote since the phase snapshot, and clear the snapshot.

    If `end_time_ns` is nonzero, a file that changed after it is a local modification.
    """
    snapshot = tree.state.phase_snapshot
    if snapshot is None:
        return
    before, after, outputs = (
        snapshot.base_differences,
        tree.base_differences,
        tree.state.in_source_outputs,
    )
    changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    # The project may have moved since a killed run wrote its trace.
    marker = "/".join(["", *tree.root.parts[-3:], ""])
    written = {
        path[match.end() :]
        for path in (list_written_paths(snapshot.phase) if changed else ())
        for match in re.finditer(re.escape(marker), path)
    }
    for path in changed:
        is_written = path in written
        was_modified = path in before and outputs.get(path, ("", None))[1] != before[path]
        # Without a trace, any change may be the build's.
        if was_modified and (is_written or not tree.is_traced()):
            _back_up_overwritten(tree, path, before[path])
        is_later_edit = end_time_ns and files.get_ctime_ns(tree.root / path) > end_time_ns
        if is_written and path in after and not is_later_edit:
            outputs[path] = (snapshot.phase, after[path])
    tree.state.phase_snapshot = None
    tree.save_state()


def _back_up_overwritten(tree: WorkTree, path: str, file_state: str) -> None:
    if manifest.is_file(file_state) and tree.store.has_blob(file_state):
        backup = tree.root.with_name("discarded") / manifest.get_value(file_state)[:12] / path
        files.write_durably(backup, tree.store.read_blob(file_state))
        console.log_notice(
            f"{os.path.relpath(tree.root / path)} was overwritten during the build; "
            f"your version is in {os.path.relpath(backup)}"
        )
