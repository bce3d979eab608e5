"""Create patches and three-way merges of files in the content store, using git."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from doit_mlbuild.engine.content_store import ContentStore, MissingContentError
from doit_mlbuild.execution import process
from doit_mlbuild.source import git
from doit_mlbuild.support.manifest import (
    diff_manifests,
    get_mode,
    get_value,
    is_executable,
    is_file,
    is_link,
)

MAX_FILE_BYTES = 256 << 20  # git compares files in memory


def create_patch(
    store: ContentStore, old: Mapping[str, str], new: Mapping[str, str], strip: int = 1
) -> bytes:
    """Return a patch from manifest `old` to `new`, for `git apply` or GNU `patch -p<strip>`."""
    paths = diff_manifests(old, new)
    # Unlike `git add`, fast-import applies no .gitattributes conversions.
    import_stream = b"".join(
        f"commit refs/heads/{branch}\ncommitter - <-> 0 +0000\ndata 0\n".encode()
        + b"".join(_format_file_import(store, path, tree[path]) for path in paths if tree.get(path))
        for branch, tree in (("old", old), ("new", new))
    )
    prefix_options = [f"--src-prefix={'a/' * strip}", f"--dst-prefix={'b/' * strip}"]
    with git.open_temporary_repository() as (command, _):
        process.run_command([*command, "fast-import", "--quiet"], stdin=import_stream)
        return process.run_command(
            [*command, "diff-tree", "-p", "--text", *prefix_options, "old", "new"]
        ).stdout


def _format_file_import(store: ContentStore, path: str, file_state: str) -> bytes:
    if is_link(file_state):
        mode, content = 0o120000, os.fsencode(get_value(file_state))
    else:
        mode, content = 0o100000 | get_mode(file_state), store.read_blob(file_state)
    escaped_path = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
    return f'M {mode:o} inline "{escaped_path}"\ndata {len(content)}\n'.encode() + content + b"\n"


def merge_file(store: ContentStore, base: str, ours: str, theirs: str) -> str | None:
    """Merge the file states `ours` and `theirs`, whose common ancestor is `base`.

    Return the merged file state, or None if there is a conflict.
    """
    if base in (ours, theirs) or ours == theirs:
        return theirs if base == ours else ours
    versions = {"ours": ours, "base": base, "theirs": theirs}
    if not all(
        is_file(each) and store.get_size(each) <= MAX_FILE_BYTES for each in versions.values()
    ):
        return None
    with tempfile.TemporaryDirectory() as directory:
        try:
            store.check_out_tree({"base": base}, Path(directory))
        except MissingContentError:  # no step recreates the blob of an obsolete version
            return None
        store.check_out_tree({"ours": ours, "theirs": theirs}, Path(directory))
        result = process.run_command(
            ["git", "merge-file", "-p", *versions], cwd=Path(directory), check=False
        )
    if result.returncode:
        return None
    return store.add_bytes(
        result.stdout,
        executable=is_executable(theirs if get_mode(ours) == get_mode(base) else ours),
    )
