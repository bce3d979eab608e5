"""The fetch step for the downloads that a file of the tree lists, such as cmake/deps.txt."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple, cast
from urllib.parse import quote

from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.step import StepResult
from doit_mlbuild.recipe import scalars
from doit_mlbuild.recipe.model import DependencyList, PathSource, UrlSource
from doit_mlbuild.source.steps.fetch import DownloadStep, FetchStep, get_override
from doit_mlbuild.source.steps.local_path import PathStep
from doit_mlbuild.source.steps.transform import Overlay, PatchStack, TransformStep
from doit_mlbuild.support import files, globs, manifest
from doit_mlbuild.support.errors import BuildError, Location

_ALGORITHMS_BY_LENGTH = {40: "sha1", 64: "sha256", 128: "sha512"}


class ListEntry(NamedTuple):
    name: str
    url: str
    checksum: str


class ParsedList(Overlay, kw_only=True):
    list_state: str  # the file state of the list when it was parsed
    entries: list[ListEntry]


class DependencyListStep(TransformStep):
    """Parses the list. It changes no file: each entry becomes a dynamic fetch step."""

    kind = "fetch"
    value_type = ParsedList
    has_dynamic_steps = True
    spec: DependencyList

    def __init__(self, stack: PatchStack, name: str, spec: DependencyList) -> None:
        super().__init__(stack, name, spec, f"Fetch the sources that {spec.fetch} lists")
        self._path = manifest.join_path(spec.directory, spec.fetch)
        stack.override_names |= {name: each.location for name, each in spec.override.items()}

    def digest_text(self, tree: manifest.Manifest) -> str:
        return files.digest_value(self.spec.pattern)

    def select_inputs(self, tree: manifest.Manifest) -> manifest.Manifest:
        if not manifest.is_file(tree.get(self._path, manifest.ABSENT)):
            raise BuildError(f"the source tree has no file {self._path}")
        return {self.spec.fetch: tree[self._path]}

    def compute_overlay(self, tree: manifest.Manifest) -> manifest.Manifest:
        return {}

    def execute_action(self, action: ActionSpec) -> StepResult[Overlay]:
        state = self.stack.get_tree_before(self)[self._path]
        entries = self._parse_entries(os.fsdecode(self.workspace.store.read_blob(state)))
        return StepResult(
            files.digest_value(entries), ParsedList({}, list_state=state, entries=entries)
        )

    def validate_final_tree(self, tree: manifest.Manifest) -> None:
        if tree.get(self._path) not in (None, cast(ParsedList, self.result.value).list_state):
            raise BuildError(
                f"{self._path} is changed after its sources are fetched",
                self.spec.location,
                hint="Move that patch or fixup above this item.",
            )

    def _parse_entries(self, text: str) -> list[ListEntry]:
        text = text.replace("\r\n", "\n")
        entries: dict[str, ListEntry] = {}
        for match in re.finditer(self.spec.pattern, text, re.MULTILINE):
            name, url = match["name"] or "", match["url"] or ""
            checksum = (match.groupdict().get("checksum") or "").lower()
            try:
                if name in entries:
                    raise ValueError("it is listed twice")
                if checksum and len(checksum) not in _ALGORITHMS_BY_LENGTH:
                    raise ValueError("its checksum is not a SHA-1, SHA-256 or SHA-512")
                entries[scalars.validate_name(name)] = ListEntry(name, url, checksum)
            except ValueError as error:
                location = Location(self._path, text.count("\n", 0, match.start()) + 1)
                raise BuildError(f"invalid entry '{name}': {error}", location) from error
        if not entries:
            raise BuildError(f"the pattern matches nothing in {self._path}", self.spec.location)
        return list(entries.values())

    def create_dynamic_steps(self) -> Iterable[FetchStep]:
        spec = self.spec
        for name, url, checksum in cast(ParsedList, self.result.value).entries:
            if globs.select_paths([name], spec.skip) or not globs.select_paths([name], spec.take):
                continue
            override, step_name = get_override(self, spec, name), quote(f"{self.short_name}/{name}")
            into = manifest.join_path(spec.directory, f"{spec.into}/{spec.rename.get(name, name)}")
            if override.path:
                local = PathSource(location=override.location, path=override.path, into=into)
                yield PathStep(self, step_name, local).attach_to(self, name)
                continue
            if not override.url and not re.match("https?://", url):
                raise BuildError(
                    f"{self._path} has no HTTP URL for '{name}'",
                    spec.location,
                    hint="List it under 'skip', or give it a URL or a path under 'override'.",
                )
            # Another URL may serve other bytes, which the lockfile then pins.
            checksums = (
                {"sha256": override.sha256}
                if override.url or override.sha256 or not checksum
                else {_ALGORITHMS_BY_LENGTH[len(checksum)]: checksum}
            )
            source = UrlSource(
                location=override.location,
                url=override.url or (url,),
                into=into,
                exclude=spec.exclude,
                **checksums,
            )
            yield DownloadStep(self, step_name, source).attach_to(self, name)
