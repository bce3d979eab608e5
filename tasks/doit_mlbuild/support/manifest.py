"""Manifests: directory trees represented as mappings from relative path to file state.

A file state is a type letter followed by a value: `f` or `x` (executable) and a SHA-256, `l` and a
symlink target, or `d` alone for an empty directory. In a diff, ABSENT marks a removed path.
"""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping

from doit_mlbuild.support.files import digest_bytes

Manifest = dict[str, str]
ABSENT = ""
DIRECTORY = "d"
_MAX_LINK_HOPS = 40


def make_file_state(digest: str, *, executable: bool = False) -> str:
    return ("x" if executable else "f") + digest


def make_link_state(target: str) -> str:
    return "l" + target


def is_file(state: str) -> bool:
    return state.startswith(("f", "x"))


def is_link(state: str) -> bool:
    return state.startswith("l")


def is_executable(state: str) -> bool:
    return state.startswith("x")


def get_value(state: str) -> str:
    return state[1:]


def get_mode(state: str) -> int:
    return 0o644 if state.startswith("f") else 0o755


def diff_manifests(old: Mapping[str, str], new: Mapping[str, str]) -> Manifest:
    if old == new:
        return {}
    return {path: new.get(path, ABSENT) for path, _ in sorted(old.items() ^ new.items())}


def digest_manifest(tree: Mapping[str, str]) -> str:
    return _digest_string_lists(paths := sorted(tree), map(tree.__getitem__, paths))


def digest_file_list(tree: Mapping[str, str]) -> str:
    """Return a digest of the paths and symlinks in `tree`: the inputs of globs and file tests."""
    links = sorted(f"{path}\0{state}" for path, state in tree.items() if state[0] == "l")
    return _digest_string_lists(sorted(tree), links)


def _digest_string_lists(*lists: Iterable[str]) -> str:
    return digest_bytes(os.fsencode("\0\0".join(map("\0".join, lists))))


def apply_changes(tree: Manifest, changes: Mapping[str, str]) -> Manifest:
    """Apply the diff `changes` to `tree` in place, and return `tree`."""
    for path, state in changes.items():
        if state:
            tree[path] = state
        else:
            tree.pop(path, None)
    return tree


def exclude_directories(tree: Mapping[str, str]) -> Manifest:
    return {path: state for path, state in tree.items() if state != DIRECTORY}


def iterate_parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def collect_directories(paths: Iterable[str]) -> set[str]:
    return {directory for path in paths for directory in iterate_parents(path)}


def join_path(directory: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(directory, path))


def add_prefix(tree: Mapping[str, str], directory: str) -> Manifest:
    prefix = "" if directory == "." else directory + "/"
    return {prefix + path: state for path, state in tree.items()}


def get_subtree(tree: Mapping[str, str], directory: str) -> Manifest:
    if directory == ".":
        return dict(tree)
    prefix = directory + "/"
    return {path[len(prefix) :]: state for path, state in tree.items() if path.startswith(prefix)}


def copy_subtree(tree: Mapping[str, str], source: str, destination: str) -> Manifest:
    """Return the manifest of a copy at `destination` of the file or directory `source`."""
    if source in tree:
        return {destination: tree[source]}
    return add_prefix(get_subtree(tree, source), destination)


def escapes_root(path: str) -> bool:
    return path.startswith("/") or ".." in path.split("/")


def find_non_directory_parent(tree: Mapping[str, str], path: str) -> str | None:
    return next(
        (parent for parent in iterate_parents(path) if tree.get(parent, DIRECTORY) != DIRECTORY),
        None,
    )


def find_escape(tree: Mapping[str, str], paths: Iterable[str]) -> str | None:
    """Return an error message for the first of `paths` that escapes `tree`, or None."""
    for path in paths:
        if escapes_root(path):
            return f"'{path}' is outside its root directory"
        if parent := find_non_directory_parent(tree, path):
            return f"'{path}' has the parent '{parent}', which is not a directory"
        if is_link(tree.get(path, ABSENT)) and _is_escaping_link(tree, path):
            return f"'{path}' links to '{get_value(tree[path])}', outside its root directory"
    return None


def _is_escaping_link(tree: Mapping[str, str], link_path: str) -> bool:
    resolved_components: list[str] = []
    pending_components = link_path.split("/")[::-1]
    hop_count = 0
    while pending_components and hop_count < _MAX_LINK_HOPS:
        component = pending_components.pop()
        if component == "..":
            if not resolved_components:
                return True
            resolved_components.pop()
        elif component not in ("", "."):
            state = tree.get("/".join([*resolved_components, component]), ABSENT)
            if not is_link(state):
                resolved_components.append(component)
            elif get_value(state).startswith("/"):
                return True
            else:
                hop_count += 1
                pending_components += get_value(state).split("/")[::-1]
    return False
