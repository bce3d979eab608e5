"""The fetch and submodule steps for git: one commit, and the commits that it pins."""

import os
import shutil
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct

from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.step import StepResult, VariantScope
from doit_mlbuild.recipe.model import GitSource, PathSource
from doit_mlbuild.source import git, lfs, limits
from doit_mlbuild.source.steps.fetch import FetchedSource, FetchStep, get_override
from doit_mlbuild.source.steps.local_path import PathStep
from doit_mlbuild.support import console, files, globs, manifest
from doit_mlbuild.support.errors import BuildError, attach_location, format_truncated_list
from doit_mlbuild.support.locks import acquire_lock
from doit_mlbuild.support.network import is_local_url


class CachedCommit(Struct):
    tree: manifest.Manifest
    submodules: list[git.SubmoduleLink]
    lfs_pointers: dict[str, lfs.Pointer]  # by path


class CommitStep(FetchStep):
    required_programs = ("git",)
    source: GitSource
    submodule_prefix = ""  # of its submodules' task names

    def __init__(
        self, scope: VariantScope, name: str, source: GitSource, urls: Sequence[str], path: str
    ) -> None:
        """`path` is the commit's directory, relative to the top-level repository."""
        origin = scope.workspace.get_relative_path(git.canonicalize_url(urls[0]))
        super().__init__(scope, name, source, origin)
        self.has_dynamic_steps = self.may_be_empty = source.submodules
        self._path = path
        self._urls = [
            os.path.normpath(self.workspace.root / os.path.expanduser(url))
            if is_local_url(url) and "://" not in url
            else url
            for url in urls
        ]

    @property
    @abstractmethod
    def commit(self) -> str | None:
        """The full commit ID, or None until it has been pinned."""

    @property
    def repository(self) -> git.Repository:
        return git.Repository(self._urls, self.workspace.cache_dir, self.config.settings.network)

    def describe_action(self) -> ActionSpec:
        return self._describe_fetch({"commit": self.commit or "not pinned"})

    def verify_outputs(self) -> Iterable[str]:
        if self.commit == self.result.value.commit and not self._get_cache_path().exists():
            yield f"commit {self.commit} is not in the cache"

    def list_pins(self) -> Iterable[str]:
        return [self.commit or ""]

    def _get_cache_path(self) -> Path:
        return self.workspace.cache_dir / "unpacked" / f"{self.commit}.json"

    def _import_commit(self) -> StepResult[FetchedSource]:
        from doit_mlbuild.source import archive, archive_format

        commit, record_path = str(self.commit), self._get_cache_path()
        store = self.workspace.shared_store
        with acquire_lock(record_path.with_suffix(".lock"), self.repository.display_url):
            cached = files.load_record(record_path, CachedCommit)
            if cached is None or not all(map(store.has_blob, cached.tree.values())):
                path = record_path.with_suffix(".tar")  # a retry overwrites what a kill leaves
                submodules = self.repository.export_commit(commit, path)
                tree = archive.unpack_archive(
                    path, self.origin, archive_format.TAR, store, keep_metadata=True
                )
                cached = CachedCommit(tree, submodules, self._find_lfs_pointers(tree))
                path.unlink()
                files.save_record(record_path, cached)
        tree = self._filter_untrusted_files(manifest.add_prefix(cached.tree, self._path))
        if self.source.lfs:
            tree |= self._fetch_lfs_files(tree, cached.lfs_pointers)
        return self._create_result(tree, commit=commit, submodules=cached.submodules)

    def _find_lfs_pointers(self, tree: manifest.Manifest) -> dict[str, lfs.Pointer]:
        store = self.workspace.shared_store
        attributes = (state for path, state in tree.items() if path.endswith(".gitattributes"))
        if not any(
            b"lfs" in store.read_blob(each) for each in filter(manifest.is_file, attributes)
        ):
            return {}
        return {
            path: pointer
            for path in self.repository.list_lfs_paths(str(self.commit), tree)
            if (pointer := lfs.parse_pointer(store.read_head(tree[path], lfs.MAX_POINTER_BYTES)))
        }

    def _fetch_lfs_files(
        self, tree: manifest.Manifest, pointers: dict[str, lfs.Pointer]
    ) -> manifest.Manifest:
        """Return the real states of the LFS files that the filters have left in `tree`."""
        store, states = self.workspace.shared_store, {}
        missing: dict[str, lfs.Pointer] = {}
        for origin, pointer in pointers.items():
            path = os.path.relpath(manifest.join_path(self._path, origin), self.source.directory)
            if path in tree:
                is_executable = manifest.is_executable(tree[path])
                states[path] = manifest.make_file_state(pointer.sha256, executable=is_executable)
                missing |= {} if store.has_blob(states[path]) else {origin: pointer}
        if not missing:
            return states
        limits.check_source_size(
            self.origin, len(tree), sum(p.size_bytes for p in missing.values())
        )
        try:
            if not shutil.which("git-lfs"):
                raise BuildError("git-lfs is not installed")
            self.repository.import_lfs_files(str(self.commit), missing, store)
        except BuildError as error:
            advice = (
                "If the build does not need them, list them under 'exclude', or set 'lfs: false' "
                "to keep their pointers."
            )
            raise BuildError(
                f"cannot fetch the Git LFS files {format_truncated_list(missing)}: {error.message}",
                hint=f"{error.hint}\n{advice}".lstrip("\n"),
            ) from error
        return states

    def create_dynamic_steps(self) -> Iterable[FetchStep]:
        source = self.source
        for link in self.result.value.submodules if self.has_dynamic_steps else ():
            path = manifest.join_path(self._path, link.path)
            # Its path relative to `from`, if it is below that directory.
            relative = manifest.get_subtree({path: ""}, source.directory)
            contains_from = f"{source.directory}/".startswith(f"{path}/")
            is_included = relative and (
                not source.only
                or any(globs.can_match_under(each, *relative) for each in source.only)
            )
            if (
                not (is_included or contains_from)
                or globs.select_paths(relative, source.exclude)
                or globs.select_paths([path], source.skip)
            ):
                continue
            name, override = quote(self.submodule_prefix + path), get_override(self, source, path)
            if override.path:
                local_source = PathSource(
                    location=override.location,
                    path=override.path,
                    into=manifest.join_path(source.into, next(iter(relative), ".")),
                    directory=os.path.relpath(source.directory, path) if contains_from else ".",
                )
                yield LocalSubmoduleStep(self, name, local_source).attach_to(self, path)
            else:
                urls = override.url or self._resolve_submodule_url(link.url, path)
                yield SubmoduleStep(
                    self, name, urls, path, override.commit or link.commit
                ).attach_to(self, path)

    def _resolve_submodule_url(self, url: str, path: str) -> list[str]:
        if is_local_url(url) and not url.startswith(("./", "../")):
            parent_urls = map(self.config.settings.network.rewrite_url, self._urls)
            if not any(map(is_local_url, parent_urls)):
                raise BuildError(
                    f"refusing submodule {path}: a remote repository names local path {url}",
                    self.source.location,
                    hint="If that is intended, give the URL under 'override'.",
                )
        return list(dict.fromkeys(git.resolve_relative_url(each, url) for each in self._urls))


class GitStep(CommitStep):
    def __init__(self, scope: VariantScope, name: str, source: GitSource) -> None:
        super().__init__(scope, name, source, source.git, ".")
        self.submodule_prefix = "" if source is self.config.recipe.sources[0] else f"{name}/"
        revisions = {"tag": source.tag, "branch": source.branch, "commit": source.commit}
        self.revision = next((f"{kind} {ref}" for kind, ref in revisions.items() if ref), "HEAD")
        self.lockfile_key = f"{git.canonicalize_url(source.git[0])} {self.revision}"

    @property
    def commit(self) -> str | None:
        commit, lockfile = self.source.commit, self.workspace.lockfile
        return commit if commit and len(commit) == 40 else lockfile.get_commit(self.lockfile_key)

    def resolve_remote_commit(self) -> str:
        """Return the commit that the recipe's tag, branch or abbreviated ID names at the origin."""
        source, repository = self.source, self.repository
        if source.commit and not source.tag:
            commit = repository.resolve_abbreviated_commit(source.commit)
        else:
            branch = f"refs/heads/{source.branch}" if source.branch else "HEAD"
            commit = repository.resolve_ref(f"refs/tags/{source.tag}" if source.tag else branch)
        if not commit:
            raise BuildError(f"{repository.display_url} has no {self.revision}", source.location)
        return commit

    def describe_moved_tag(self, new_commit: str) -> str:
        advice = (
            "change 'commit' in the recipe"
            if self.source.commit
            else f"doit update:{self.config.name} name={self.short_name}"
        )
        return (
            f"{self.revision} of {self.repository.display_url} has moved from "
            f"{str(self.commit)[:12]} to {new_commit[:12]}. "
            f"The pin stays; to follow the tag: {advice}"
        )

    def execute_action(self, action: ActionSpec) -> StepResult[FetchedSource]:
        with attach_location(self.source.location):
            if not self.commit:
                self.workspace.lockfile.pin_commit(self.lockfile_key, self.resolve_remote_commit())
            elif self.source.tag and not self._get_cache_path().exists():
                with suppress(BuildError):  # the mirror may have the commit; else the fetch fails
                    if (commit := self.resolve_remote_commit()) != self.commit:
                        console.log_notice(
                            f"{self.source.location}: {self.describe_moved_tag(commit)}"
                        )
            return self._import_commit()


class SubmoduleStep(CommitStep):
    kind = "submodule"

    def __init__(
        self, parent: CommitStep, name: str, urls: Sequence[str], path: str, commit: str
    ) -> None:
        super().__init__(parent, name, parent.source, urls, path)
        self.submodule_prefix, self._commit = parent.submodule_prefix, commit

    @property
    def commit(self) -> str:
        return self._commit

    def execute_action(self, action: ActionSpec) -> StepResult[FetchedSource]:
        try:
            with attach_location(self.source.location):
                return self._import_commit()
        except BuildError as error:
            advice = f"List {self._path} under 'skip', or give it a URL under 'override'."
            error.hint = f"{error.hint}\n{advice}".lstrip("\n")
            raise


class LocalSubmoduleStep(PathStep):
    kind = "submodule"
