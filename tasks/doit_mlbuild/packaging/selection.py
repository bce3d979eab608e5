"""Select each package's files: its share of the staged files, plus its copies and links."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from pathlib import Path

from msgspec import Struct, structs

from doit_mlbuild.backends import staging
from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.steps import StageStep
from doit_mlbuild.engine.package_cache.cache import CacheEntry
from doit_mlbuild.engine.step import Step, sort_topologically
from doit_mlbuild.packaging import metadata
from doit_mlbuild.recipe import placeholders
from doit_mlbuild.support import files, globs, manifest
from doit_mlbuild.support.errors import BuildError, Location, format_truncated_list

_LIBRARY_PATTERN = re.compile(r"\.so(\.[^/]*)?$")


class Selection(Struct):
    """The inputs of one package or wheel: either files of the build, or a package cache entry."""

    files: manifest.Manifest = {}  # by path in the package
    origins: dict[str, str] = {}  # the file behind each, relative to the project root
    context: dict[str, str] = {}  # names, without content, of other files that affect the output
    cache_entry: CacheEntry | None = None
    cache_key: str = ""
    hard_links: dict[str, str] = {}  # by path, the first path with the same inode
    layout: staging.SystemLayout = staging.SystemLayout()


class PackageSet:
    """The packages of one variant. What all of them share is computed once."""

    def __init__(self, stage: StageStep, wheel: Step[manifest.Manifest] | None) -> None:
        self.stage, self.wheel, self._recipe = stage, wheel, stage.config.recipe
        self._get_selection = cache(self._compute_selection)
        packages = self._recipe.packages
        self.dependencies = {
            name: [n for d in spec.depends if (n := metadata.parse_relation(d).name) in packages]
            for name, spec in packages.items()
        }
        # The first package whose patterns can match site-packages gets all of the wheel's files.
        owners = (
            name for name, spec in packages.items() if any(map(_matches_site_packages, spec.files))
        )
        self.wheel_owner = next(owners, None) if wheel else None
        dependents: dict[str, list[str]] = {name: [] for name in packages}
        for name, dependency in ((n, d) for n, names in self.dependencies.items() for d in names):
            dependents[dependency].append(name)
        roots = [self.wheel_owner] if self.wheel_owner else []
        self.wheel_users = set(sort_topologically(roots, dependents.__getitem__))

    def list_closure(self, name: str) -> list[str]:
        """Return `name`, then the packages of this variant that it depends on at any depth."""
        return sort_topologically([name], self.dependencies.__getitem__)[::-1]

    @cached_property
    def rules_digest(self) -> str:
        """A digest of every recipe key that `select_files` reads."""
        rules = [
            [
                name,
                spec.files,
                [*spec.copy.items()],
                spec.links,
                spec.licenses,
                self.dependencies[name],
            ]
            for name, spec in self._recipe.packages.items()
        ]
        return files.digest_value([self._recipe.drop, rules, bool(self.wheel)])

    def select_files(self, name: str) -> Selection:
        """Return the files of package `name`, with its dependencies' libraries as the context."""
        own, *dependencies = (self._get_selection(each) for each in self.list_closure(name))
        libraries = {path: state for _, each in dependencies for path, state in each.items()}
        tree, origins, root = own[0].files, own[0].origins, self.stage.workspace.root
        hard_links = staging.find_hard_links(tree, {p: root / each for p, each in origins.items()})
        layout = structs.replace(self.stage.result.value.layout, has_wheel=bool(self.wheel))
        return Selection(tree, origins, libraries, hard_links=hard_links, layout=layout)

    def list_copy_rules(self, name: str) -> dict[str, str]:
        """Return the `destination: source` rules of package `name`, with those for its licenses."""
        spec = self._recipe.packages[name]
        licenses = {f"share/licenses/{name}/{Path(path).name}": path for path in spec.licenses}
        if len(licenses) < len(spec.licenses):
            raise BuildError(
                "two licenses have one file name", spec.location, "Use 'copy' for one."
            )
        return licenses | spec.copy

    def _compute_selection(self, name: str) -> tuple[Selection, manifest.Manifest]:
        selection = self._select_own_files(name)
        # Only names and links, so that a change to a library's code repackages no dependent.
        return selection, {
            path: state if manifest.is_link(state) else manifest.make_file_state("")
            for path, state in selection.files.items()
            if _LIBRARY_PATTERN.search(path)
        }

    def _select_own_files(self, name: str) -> Selection:
        spec, stage_dir = self._recipe.packages[name], f"work/{self.stage.config.name}/stage"
        selected = dict(self._staged_by_package[name])
        if unassigned := self._staged_by_package[""]:
            raise BuildError(
                f"no package takes {format_truncated_list(unassigned, 10)}",
                spec.location,
                "Add them to a package's 'files', or to 'drop'.",
            )
        origins = {path: f"{stage_dir}/native/{path}" for path in selected}
        if self.wheel and name == self.wheel_owner:
            wheel_files = self._exclude_dropped(self.wheel.result.value)
            staged = self._exclude_dropped(self.stage.result.value.files)
            if shared := manifest.exclude_directories(wheel_files).keys() & staged.keys():
                raise BuildError(
                    f"both the wheel and the build install {format_truncated_list(shared)}",
                    spec.location,
                )
            selected |= wheel_files
            origins |= {path: f"{stage_dir}/wheel/{path}" for path in wheel_files}
        copies = select_copies(self.stage.backend, self.list_copy_rules(name), spec.location)
        selected |= copies.files
        selected |= (links := self._create_links(name, selected))
        if not selected:
            raise BuildError(
                f"package '{name}' would be empty",
                spec.location,
                f"Staged: {format_truncated_list(self.stage.result.value.files, 10) or 'nothing'}",
            )
        reject_path_conflicts(selected, [*copies.files, *links], spec.location)
        return Selection(selected, origins | copies.origins)

    @cached_property
    def _staged_by_package(self) -> dict[str, manifest.Manifest]:
        """The staged files by the first package that matches them, and under "" the rest."""
        remaining, assigned = self._exclude_dropped(self.stage.result.value.files), {}
        for name, spec in self._recipe.packages.items():
            assigned[name] = {
                p: remaining.pop(p) for p in globs.select_paths(remaining, spec.files)
            }
        return assigned | {"": manifest.exclude_directories(remaining)}

    def _create_links(self, name: str, selected: manifest.Manifest) -> manifest.Manifest:
        """A link's directory may be a pattern, since site-packages contains Python's version."""
        spec, links = self._recipe.packages[name], manifest.Manifest()
        for path, target in spec.links.items():
            pattern, _, file_name = path.rpartition("/")
            paths = [path]
            if "*" in pattern:
                matches = globs.select_paths(manifest.collect_directories(selected), [pattern])
                paths = [f"{d}/{file_name}" for d in matches if d.count("/") == pattern.count("/")]
            if not paths:
                raise BuildError(f"package '{name}' has no directory {pattern}", spec.location)
            links |= dict.fromkeys(paths, manifest.make_link_state(target))
        if any(state.startswith("l/") for state in links.values()):
            locate = self.stage.result.value.layout.get_system_path
            own_paths = {locate(p): p for p in {*selected, *manifest.collect_directories(selected)}}
            for path, state in links.items():
                if own := own_paths.get(posixpath.normpath(manifest.get_value(state))):
                    relative = posixpath.relpath(own, posixpath.dirname(path) or ".")
                    links[path] = manifest.make_link_state(relative)
        return links

    def _exclude_dropped(self, staged: manifest.Manifest) -> manifest.Manifest:
        dropped = set(globs.select_paths(staged, self._recipe.drop))
        return {path: state for path, state in staged.items() if path not in dropped}


def select_copies(backend: Backend, rules: Mapping[str, str], location: Location) -> Selection:
    """Return the files that the `destination: source` rules select from src/ and build/."""
    selection, workspace = Selection(), backend.workspace
    for destination, source in rules.items():
        placeholder, path = placeholders.split_placeholder(source)
        directory = backend.build_directory if placeholder == "build_dir" else backend.tree
        origin = workspace.get_relative_path(directory.root / path)
        if not (copied := manifest.copy_subtree(directory.current_manifest, path, destination)):
            raise BuildError(f"cannot copy {origin}: it does not exist", location)
        for ignored in backend.tree.find_ignored_copies(copied):
            del copied[ignored]
        selection.files |= copied
        selection.origins |= {
            new: manifest.join_path(origin, posixpath.relpath(new, destination)) for new in copied
        }
    return selection


def check_copies(backend: Backend, rules: Mapping[str, str], location: Location) -> None:
    """Raise BuildError for a rule whose source is not in src/, and that no command can create."""
    for placeholder, path in map(placeholders.split_placeholder, rules.values()):
        is_missing = placeholder != "build_dir" and not os.path.lexists(backend.tree.root / path)
        if is_missing and not backend.may_create_source(path):
            select_copies(backend, {path: path}, location)


def reject_path_conflicts(
    tree: manifest.Manifest, paths: Iterable[str], location: Location
) -> None:
    for path in paths:
        if parent := manifest.find_non_directory_parent(tree, path):
            raise BuildError(
                f"'{path}' goes through '{parent}', which is not a directory", location
            )


def _matches_site_packages(pattern: str) -> bool:
    pattern = re.sub(r"python3\.\d+", "python3.x", pattern)
    return globs.can_match_under(pattern, "lib/python3.x/site-packages")
