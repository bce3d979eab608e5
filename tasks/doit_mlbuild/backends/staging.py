"""Turn what an install command wrote under DESTDIR into one tree, relative to the prefix.

A system directory such as /etc becomes the prefix's `etc`, as in any relocatable installation.
`SystemLayout` has what a distribution package needs to put it back.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, format_truncated_list
from doit_mlbuild.support.stat_index import StatIndex

SITE_PACKAGES_PATTERN = re.compile(r"lib/python3[^/]*/site-packages(?=/|$)")
_SYSTEM_DIRECTORIES = ("etc", "opt", "srv", "var")
_USR_ALIASES = ("bin", "sbin", "lib", "lib64")  # symlinks into /usr on current distributions


class SystemLayout(Struct, frozen=True):
    prefix: str = "/usr"
    root_paths: tuple[str, ...] = _SYSTEM_DIRECTORIES  # these are in /, not in `prefix`
    has_wheel: bool = False  # whose modules must be where the system's Python looks

    def get_system_path(self, path: str) -> str:
        """Return the absolute path, in a distribution package, of the package's `path`."""
        if self.has_wheel and SITE_PACKAGES_PATTERN.match(path):
            return f"/usr/{path}"
        is_in_root = any(f"{path}/".startswith(f"{each}/") for each in self.root_paths)
        return manifest.join_path("/" if is_in_root else self.prefix, path)


class StagedTree(Struct):
    files: manifest.Manifest
    layout: SystemLayout


def move_staged_files(
    destination: Path, prefix: str, target: Path, alias_pattern: str
) -> SystemLayout:
    """Move the files under the DESTDIR `destination`, with the install `prefix`, to `target`.

    `alias_pattern` matches each absolute path by which the install command knew DESTDIR.
    """
    prefix = posixpath.normpath(f"/{prefix.lstrip('/')}")
    installed = destination / prefix.lstrip("/")
    installed.mkdir(parents=True, exist_ok=True)
    files.remove_path(files.create_empty_directory(target))
    installed.chmod(0o755)
    installed.rename(target)
    is_optional_software = prefix.startswith("/opt/")
    system_names = (*_SYSTEM_DIRECTORIES, *["usr"] * is_optional_software)
    root_paths = [name for name in system_names if not os.path.lexists(target / name)]
    if destination.exists():
        files.remove_empty_parents(destination, prefix.lstrip("/"))
    for name in system_names:
        root_paths += _merge_path(destination, target, name)
    for name in _USR_ALIASES if prefix == "/usr" else ():
        _merge_path(destination, target, name)
    if outside := manifest.exclude_directories(StatIndex(destination).scan_tree()):
        paths = format_truncated_list(f"/{path}" for path in outside)
        raise BuildError(
            f"the build installs outside its prefix {prefix}: {paths}",
            hint="Set a define that installs them under the prefix. A package can also hold "
            f"files in /{', /'.join(system_names)}, unless the prefix has the same paths.",
        )
    layout = SystemLayout(prefix, tuple(sorted(set(root_paths))))
    _make_links_relative(target, layout, alias_pattern)
    return layout if is_optional_software else SystemLayout(root_paths=layout.root_paths)


def _merge_path(source: Path, target: Path, path: str) -> list[str]:
    """Move what `target` lacks of `path` there from `source`. Return the paths that were moved."""
    if not os.path.lexists(source / path):
        return []
    if not os.path.lexists(target / path):
        (source / path).rename(target / path)
        return [path]
    if not all(
        (each / path).is_dir() and not (each / path).is_symlink() for each in (source, target)
    ):
        return []
    names = os.listdir(source / path)
    return [moved for name in names for moved in _merge_path(source, target, f"{path}/{name}")]


def _make_links_relative(root: Path, layout: SystemLayout, alias_pattern: str) -> None:
    """Make each symlink to a staged path relative, so that it works under any prefix."""
    links, paths = [], {layout.prefix: "."}
    for directory, *children in os.walk(root):
        for child in (f"{directory}/{name}" for names in children for name in names):
            path = child.removeprefix(f"{root}/")
            paths[layout.get_system_path(path)] = path
            links += [path] * os.path.islink(child)
    for path in links:
        directory, old = posixpath.dirname(path) or ".", os.readlink(root / path)
        new = re.sub(rf"^(?:{alias_pattern})/+", "/", old)
        system_target = manifest.join_path(posixpath.dirname(layout.get_system_path(path)), new)
        if (
            new[0] == "/"
            or layout.get_system_path(manifest.join_path(directory, new)) != system_target
        ):
            staged = paths.get(system_target)
            new = posixpath.relpath(staged, directory) if staged else system_target
        if new != old:
            (root / path).unlink()
            (root / path).symlink_to(new)


def find_hard_links(tree: manifest.Manifest, origins: Mapping[str, Path]) -> dict[str, str]:
    """Map each path of `tree` whose origin is a hard link to the first path that shares it."""
    counts, links = Counter(tree.values()), {}
    first_paths: dict[tuple[int, int], str] = {}
    for path in sorted(
        p for p, state in tree.items() if counts[state] > 1 and manifest.is_file(state)
    ):
        stat_result = origins[path].stat()
        first = first_paths.setdefault((stat_result.st_dev, stat_result.st_ino), path)
        if origins[first] != origins[path]:
            links[path] = first
    return links
