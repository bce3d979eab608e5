"""An install prefix, and the database of the files that each package installed in it.

The database is saved before any file is written, with both the old and the new state of each
file. After an interruption, installed files can therefore still be told from the user's files.
"""

import fcntl
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from doit_mlbuild.packaging.install_paths import PathResolver, find_foreign_owners
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, Location, format_truncated_list

_FORMAT_VERSION = 1


class InstalledPackage(Struct):
    version: str
    depends: list[str]  # runtime dependencies from the same variant
    conflicts: list[str]
    is_requested: bool = field(name="chosen")  # False if installed only as a dependency
    # Maps each path (absolute if outside the prefix) to the file states that count as unmodified.
    files: dict[str, list[str]] = {}


class InstallManifest(Struct):
    format_version: int = field(default=_FORMAT_VERSION, name="format")
    packages: dict[str, InstalledPackage] = {}
    created_directories: list[str] = field(default_factory=list, name="folders")


# Maps each package name to its record and files, or to None to uninstall the package.
PackageChanges = Mapping[str, tuple[InstalledPackage, manifest.Manifest] | None]


@contextmanager
def open_install_database(root: Path) -> Iterator["InstallDatabase"]:
    root.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield InstallDatabase(root)
    finally:
        os.close(descriptor)


def get_staging_path(path: Path) -> Path:
    return path.with_name(f".{files.digest_bytes(os.fsencode(path.name))[:12]}.mlbuild-new")


class InstallDatabase:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._path = root / ".mlbuild-installed.json"
        record = (
            files.load_record(self._path, InstallManifest)
            if self._path.exists()
            else InstallManifest()
        )
        if record is None or record.format_version > _FORMAT_VERSION:
            raise BuildError(
                "the install database is corrupt, or needs a newer doit-mlbuild",
                Location(str(self._path)),
                "If it is corrupt, restore it from a backup. Or delete it and the packages' files, "
                "then install them again.",
            )
        self._record = record
        self.packages = record.packages
        installed_paths = {path for package in record.packages.values() for path in package.files}
        links = {p for p in record.created_directories if (root / p).is_symlink()} - installed_paths
        # If the user replaced a created directory with a link to elsewhere, its files are theirs.
        self._symlinked_directories = {
            path for path in links if not (root / path).resolve().is_relative_to(root.resolve())
        }
        resolver = self.create_resolver(self.packages, {})
        for package in record.packages.values():
            package.files = {resolver.resolve_file(p): s for p, s in package.files.items()}
        created = set(record.created_directories) - (links - self._symlinked_directories)
        record.created_directories = sorted(map(resolver.resolve_file, created))

    def create_resolver(self, names: Iterable[str], new_links: Mapping[str, str]) -> PathResolver:
        """Return a resolver for when `new_links` replace the links of the packages `names`."""
        owned = (p for name in names if name in self.packages for p in self.packages[name].files)
        unfollowed = dict.fromkeys([*owned, *self._symlinked_directories])
        return PathResolver(self.root, {**unfollowed, **new_links})

    def apply_changes(
        self, changes: PackageChanges, stage_files: Callable[[set[str]], None] = lambda _: None
    ) -> str:
        """Install or uninstall each package in `changes`, and return a summary to print.

        `stage_files` receives the paths to write, and must create each at its `get_staging_path`.
        """
        self._disown_existing_links(changes)
        target_states = self._merge_manifests(changes)
        replaced_directories = self._symlinked_directories.intersection(
            manifest.collect_directories(
                path
                for name in changes.keys() & self.packages.keys()
                for path in self.packages[name].files
            )
        )
        recorded_states = self._collect_recorded_states(changes)
        current_states = {
            path: self._read_file_state(path) for path in (*recorded_states, *target_states)
        }
        modified_paths = {
            path
            for path, file_states in recorded_states.items()
            if current_states[path] not in (manifest.ABSENT, *file_states, target_states.get(path))
        }
        owners = find_foreign_owners(
            self.root,
            {path for path, state in current_states.items() if state},
            lambda path: path in recorded_states and path not in modified_paths,
        )
        if claimed := [p for p in owners if target_states.get(p) not in (None, current_states[p])]:
            raise BuildError(
                f"refusing to overwrite {format_truncated_list(claimed)}, "
                f"which belongs to {owners[min(claimed)]}",
                hint="Nothing was changed. Remove that package with its installer first.",
            )
        obsolete_paths = {
            path
            for path in recorded_states.keys() - target_states.keys() - modified_paths
            if current_states[path] and path not in owners
        }
        for path in target_states:
            if not obsolete_paths.isdisjoint(manifest.iterate_parents(path)):
                # It was read through a symlink that will be removed.
                current_states[path] = manifest.ABSENT
        self._check_path_conflicts(target_states, current_states, recorded_states, obsolete_paths)
        outdated_paths = {
            path
            for path, file_state in target_states.items()
            if file_state not in (manifest.DIRECTORY, current_states[path])
        }

        self._record_pending_changes(changes, target_states, obsolete_paths)
        for path in recorded_states:
            files.remove_path(get_staging_path(self.root / path))
        for path in obsolete_paths:
            (self.root / path).unlink()
            _remove_bytecode(self.root / path)
        self._remove_unused_directories(target_states, changes)
        for directory in _list_directories(target_states):
            if not (self.root / directory).is_dir():
                (self.root / directory).mkdir(0o755)
                (self.root / directory).chmod(0o755)
        stage_files(outdated_paths)
        # Files with local modifications, or their backups.
        preserved_paths = sorted(modified_paths - target_states.keys() - owners.keys())
        for path in outdated_paths:
            target = self.root / path
            if path in modified_paths:
                preserved_paths.append(os.path.relpath(_back_up_file(target), self.root))
            # Rename instead of overwriting, because a running program may have the file mapped.
            get_staging_path(target).replace(target)
            _remove_bytecode(target)

        for name, change in changes.items():
            if change:
                change[0].files = {path: [file_state] for path, file_state in change[1].items()}
            else:
                del self.packages[name]
        self._save_database()
        summary = f"{len(outdated_paths)} files written, {len(obsolete_paths)} removed"
        if preserved_paths:
            summary += f"\nPreserved modified files: {format_truncated_list(preserved_paths, 20)}"
        if replaced_directories:
            summary += (
                f"\nLeft the files under the symlink {format_truncated_list(replaced_directories)}"
            )
        if others := {owners[path] for path in owners.keys() - target_states.keys()}:
            summary += f"\nLeft the files that now belong to {format_truncated_list(others)}"
        return summary

    def _disown_existing_links(self, changes: PackageChanges) -> None:
        """Drop from `changes` each link that the prefix already has, such as a venv's lib64."""
        installed = {path for package in self.packages.values() for path in package.files}
        for _, file_states in filter(None, changes.values()):
            for path, state in list(file_states.items()):
                is_new_link = manifest.is_link(state) and path not in installed
                if is_new_link and self._read_file_state(path) == state:
                    del file_states[path]

    def _merge_manifests(self, changes: PackageChanges) -> manifest.Manifest:
        owners = {
            path: name
            for name, package in self.packages.items()
            if name not in changes
            for path in package.files
        }
        target_states: manifest.Manifest = {}
        for name, change in changes.items():
            for path, file_state in change[1].items() if change else ():
                if file_state != manifest.DIRECTORY and owners.setdefault(path, name) != name:
                    raise BuildError(f"{self.root / path} belongs to {owners[path]}, not {name}")
                target_states[path] = file_state
        return target_states

    def _collect_recorded_states(self, changes: PackageChanges) -> dict[str, set[str]]:
        states_by_path: dict[str, set[str]] = {}
        for name in changes.keys() & self.packages.keys():
            for path, file_states in self.packages[name].files.items():
                if self._symlinked_directories.isdisjoint(manifest.iterate_parents(path)):
                    states_by_path.setdefault(path, set()).update(file_states)
        return {
            path: states
            for path, states in states_by_path.items()
            if states != {manifest.DIRECTORY}
        }

    def _check_path_conflicts(
        self,
        target_states: manifest.Manifest,
        current_states: manifest.Manifest,
        installed_paths: Collection[str],
        obsolete_paths: set[str],
    ) -> None:
        def is_replaceable(path: str) -> bool:
            if current_states[path] != manifest.DIRECTORY:
                return current_states[path] == manifest.ABSENT or path in installed_paths
            contained_files = {
                child
                for child in (self.root / path).rglob("*")
                if child.is_symlink() or child.is_file()
            }
            return path in self._record.created_directories and contained_files <= {
                self.root / obsolete_path for obsolete_path in obsolete_paths
            }

        conflicts = {
            path for path in manifest.exclude_directories(target_states) if not is_replaceable(path)
        }
        conflicts |= {
            directory
            for directory in _list_directories(target_states)
            if os.path.lexists(self.root / directory) and not (self.root / directory).is_dir()
        } - obsolete_paths
        conflicts |= self._symlinked_directories.intersection(_list_directories(target_states))
        if conflicts:
            raise BuildError(
                "refusing to overwrite "
                f"{format_truncated_list(str(self.root / path) for path in conflicts)}, "
                "which doit-mlbuild did not install",
                hint="Nothing was changed. Move the conflicting paths, or choose another prefix.",
            )

    def _record_pending_changes(
        self, changes: PackageChanges, target_states: manifest.Manifest, obsolete_paths: set[str]
    ) -> None:
        installs = {name: change for name, change in changes.items() if change}
        for name, (package, file_states) in installs.items():
            package.files = dict(self.packages[name].files) if name in self.packages else {}
            for path, file_state in manifest.exclude_directories(file_states).items():
                package.files[path] = sorted({file_state, *package.files.get(path, ())})
            self.packages[name] = package
        new_directories = {
            path
            for path in _list_directories(target_states)
            if not (self.root / path).is_dir()
            or not obsolete_paths.isdisjoint([path, *manifest.iterate_parents(path)])
        }
        self._record.created_directories = sorted(
            new_directories.union(self._record.created_directories)
        )
        self._save_database()

    def _remove_unused_directories(
        self, target_states: manifest.Manifest, changes: PackageChanges
    ) -> None:
        used_paths = set(_list_directories(target_states)).union(
            *(package.files for name, package in self.packages.items() if name not in changes)
        )
        for directory in sorted(set(self._record.created_directories) - used_paths, reverse=True):
            with suppress(OSError):
                (self.root / directory).rmdir()
            if self._read_file_state(directory) != manifest.DIRECTORY:
                self._record.created_directories.remove(directory)

    def _read_file_state(self, path: str) -> str:
        full_path = self.root / path
        if full_path.is_symlink():
            return manifest.make_link_state(os.readlink(full_path))
        if full_path.is_file():
            return manifest.make_file_state(
                files.digest_file(full_path), executable=bool(full_path.stat().st_mode & 0o100)
            )
        return manifest.DIRECTORY if full_path.exists() else manifest.ABSENT

    def _save_database(self) -> None:
        if self.packages:
            files.write_durably(self._path, files.encode_json(self._record))
        else:
            files.remove_path(self._path)


def _list_directories(tree: manifest.Manifest) -> list[str]:
    return sorted(
        manifest.collect_directories(tree)
        | {path for path in tree if tree[path] == manifest.DIRECTORY}
    )


def _back_up_file(path: Path) -> Path:
    """Hard-link `path` to an unused name, `<name>.changed[N]`, and return the link's path."""
    candidates = (path.with_name(f"{path.name}.changed{index or ''}") for index in range(1000))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    os.link(path, backup_path, follow_symlinks=False)
    return backup_path


def _remove_bytecode(path: Path) -> None:
    """Delete the .pyc files of the module at `path`, which would keep its directory importable."""
    cache_directory = path.parent / "__pycache__"
    if path.suffix == ".py" and cache_directory.is_dir():
        for cache_file in cache_directory.iterdir():
            if cache_file.suffix == ".pyc" and cache_file.name.partition(".")[0] == path.stem:
                cache_file.unlink()
        with suppress(OSError):
            cache_directory.rmdir()
