"""The fetch step: turn a source into a manifest backed by the content store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.engine.step import AnyStep, Step, StepResult, VariantScope
from doit_mlbuild.recipe import model
from doit_mlbuild.recipe.lockfile import describe_move
from doit_mlbuild.source import remotes
from doit_mlbuild.source.component import Component
from doit_mlbuild.source.downloads import ChecksumError, Checksums, DownloadCache
from doit_mlbuild.source.git import SubmoduleLink
from doit_mlbuild.support import console, files, globs, manifest
from doit_mlbuild.support.errors import BuildError, attach_location
from doit_mlbuild.support.locks import acquire_lock

_LAYOUT_FIELDS = {"into", "directory", "only", "exclude", "unpack", "file", "lfs"}


class FetchedSource(Struct):
    files: manifest.Manifest  # by path in the source tree
    checksums: dict[str, str] = {}  # of a download, by algorithm
    commit: str = ""
    submodules: list[SubmoduleLink] = []


def get_override(
    scope: VariantScope, parent: model.GitSource | model.DependencyList, name: str
) -> model.Override:
    """Return the origin that a setting or the recipe gives the submodule or list entry `name`."""
    if setting := scope.config.settings.source_overrides.get(name):
        return model.Override(location=setting.location, path=setting.text)
    return parent.override.get(name) or model.Override(location=parent.location)


def get_recipe_checksums(source: model.Download | model.PathSource) -> Checksums:
    digests = {"sha1": source.sha1, "sha256": source.sha256, "sha512": source.sha512}
    return {algorithm: digest for algorithm, digest in digests.items() if digest}


class FetchStep(Step[FetchedSource]):
    kind = "fetch"
    value_type = FetchedSource
    version = 2
    may_be_empty = False
    listed_name = ""  # of a dynamic step: its name in .gitmodules or the dependency list

    def __init__(
        self, scope: VariantScope, name: str, source: model.SourceBase, origin: str
    ) -> None:
        super().__init__(scope, f"{scope.config.name}:{name}", f"Fetch {origin}")
        self.source, self.origin = source, origin

    def create_component(self) -> Component:
        """Identify the source by its commit or checksums, or else by the digest of its files."""
        fetched = self.result.value
        hashes = fetched.checksums or ({} if fetched.commit else {"sha256": self.stamp_digest})
        return Component(self.short_name, fetched.commit, self.origin, hashes)

    def list_pins(self) -> Iterable[str]:
        """Return the checksums or the commit by which the cache holds this source."""
        return ()

    def attach_to(self, parent: AnyStep, listed_name: str) -> Self:
        self.parent, self.listed_name = parent, listed_name
        return self

    def _describe_fetch(self, identity: dict[str, str]) -> ActionSpec:
        fields = self.source.get_explicit_fields()
        return ActionSpec(
            identity | {f"'{name}'": str(fields[name]) for name in _LAYOUT_FIELDS & {*fields}}
        )

    def _filter_files(self, tree: manifest.Manifest) -> manifest.Manifest:
        source = self.source
        tree = manifest.get_subtree(tree, source.directory)
        for pattern in () if self.may_be_empty else source.only:
            if not globs.select_paths(tree, [pattern]):
                raise BuildError(
                    f"the source has no file that matches '{pattern}'", source.location
                )
        if source.only:
            tree = {path: tree[path] for path in globs.select_paths(tree, source.only)}
        for path in globs.select_paths(tree, source.exclude):
            del tree[path]
        if not tree and not self.may_be_empty:
            scope = "" if source.directory == "." else f" under '{source.directory}'"
            hint = "'from' is relative to an archive's single top-level directory." if scope else ""
            raise BuildError(f"the source has no files{scope}", source.location, hint)
        return tree

    def _filter_untrusted_files(self, tree: manifest.Manifest) -> manifest.Manifest:
        tree = self._filter_files(tree)
        if escape := manifest.find_escape(tree, tree):
            raise BuildError(
                f"refusing the source: {escape}",
                self.source.location,
                hint="If the build does not need it, list it under 'exclude'.",
            )
        return tree

    def _import_file(self, path: Path, name: str, store: ContentStore) -> manifest.Manifest:
        from doit_mlbuild.source import archive, archive_format

        if kind := archive_format.select_format(path, name, self.source.unpack):
            return archive.unpack_archive(path, name, kind, store)
        with path.open("rb") as stream:
            return {name: store.add_stream(stream)}

    def _report_plain_archive(self, path: Path, tree: manifest.Manifest) -> None:
        """A recipe whose only source is an archive, kept as a file, has nothing to build."""
        source = self.source
        if self.config.recipe.sources != (source,) or source.unpack is not None or len(tree) > 1:
            return
        from doit_mlbuild.source import archive_format

        name, kind = source.file or path.name, archive_format.identify_content(path)
        if name in tree and kind in (archive_format.TAR, archive_format.ZIP):
            console.log_notice(
                f"{source.location}: {name} is {kind}, but its name does not say so, and it stays "
                "a file. Set 'unpack: true' to extract it"
            )

    def _create_result(self, tree: manifest.Manifest, **fields: Any) -> StepResult[FetchedSource]:
        fetched = FetchedSource(manifest.add_prefix(tree, self.source.into), **fields)
        # Fetching may have added a pin or stored newer files, and either changes the key.
        key = self.compute_current_key() | fetched.checksums
        return StepResult(files.digest_value(fetched.files), fetched, key=key)


class DownloadStep(FetchStep):
    source: model.Download

    def __init__(
        self,
        scope: VariantScope,
        name: str,
        source: model.UrlSource | model.DebianSource | model.PypiSource,
    ) -> None:
        self._remote = remotes.locate_remote(source, scope.config.settings)
        super().__init__(scope, name, source, self._remote.display_name)
        self.origin = self._remote.lockfile_key
        self._recipe_checksums = get_recipe_checksums(source)

    def describe_action(self) -> ActionSpec:
        return self._describe_fetch({"file": self._remote.display_name, **self._get_checksums()})

    def verify_outputs(self) -> Iterable[str]:
        if not (
            self._downloads.find_file(self._remote, self.result.value.checksums)
            or self.has_changed_inputs()
        ):
            yield f"{self._remote.display_name} is not in the download cache"

    def execute_action(self, action: ActionSpec) -> StepResult[FetchedSource]:
        expected = self._get_checksums()
        try:
            with attach_location(self.source.location):
                path, checksums = self._downloads.fetch_file(self._remote, expected)
                tree = self._filter_untrusted_files(self._unpack_download(path, checksums))
                self._report_plain_archive(path, tree)
        except ChecksumError as error:
            name = self.listed_name or self.short_name
            error.hint += "\nIf you trust the new file, " + (
                "put its checksum in the recipe."
                if self._recipe_checksums
                else f"run 'doit update:{self.config.name} name={name}': the checksum is "
                f"pinned in {self.workspace.lockfile.relative_path}."
            )
            raise
        if not expected:
            self.workspace.lockfile.pin_source(self._remote.lockfile_key, checksums["sha256"])
        return self._create_result(tree, checksums=dict(checksums))

    def list_pins(self) -> Iterable[str]:
        return self._get_checksums().values()

    @property
    def is_locked(self) -> bool:
        """True if the lockfile, not the recipe, has its checksum."""
        return not self._recipe_checksums

    def update_pin(self) -> str:
        """Download the file again and pin its checksum. Return a description of the change."""
        if self._recipe_checksums:
            raise BuildError("the recipe gives this source's checksum", self.source.location)
        previous = self._get_checksums().get("sha256")
        with attach_location(self.source.location):
            path, checksums = self._downloads.fetch_file(self._remote, {})
            self._unpack_download(path, checksums)  # so that a login page is not pinned
        current = checksums["sha256"]
        self.workspace.lockfile.pin_source(self._remote.lockfile_key, current, replace=True)
        return f"its SHA-256 {describe_move(previous, current)}"

    @property
    def _downloads(self) -> DownloadCache:
        return DownloadCache(self.workspace.cache_dir, self.config.settings.network)

    def _get_checksums(self) -> Checksums:
        if self._recipe_checksums:
            return self._recipe_checksums
        pinned = self.workspace.lockfile.get_source_checksum(self._remote.lockfile_key)
        return {"sha256": pinned} if pinned else {}

    def _unpack_download(self, path: Path, checksums: Checksums) -> manifest.Manifest:
        name, store = self.source.file or path.name, self.workspace.shared_store
        key = files.digest_value([dict(checksums), name, self.source.unpack])
        record_path = self.workspace.cache_dir / "unpacked" / f"{key}.json"
        with acquire_lock(record_path.with_suffix(".lock"), name):
            tree = files.load_record(record_path, manifest.Manifest)
            if tree is None or not all(map(store.has_blob, tree.values())):
                tree = self._import_file(path, name, store)
                files.save_record(record_path, tree)
        return tree
