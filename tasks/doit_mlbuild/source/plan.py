"""Create a variant's fetch, patch and fixup steps, each with a unique task name."""

import os
import re
from collections import Counter

from doit_mlbuild.engine.step import VariantScope
from doit_mlbuild.recipe import model, placeholders
from doit_mlbuild.source import fixups, git, remotes
from doit_mlbuild.source.steps.dependency_list import DependencyListStep
from doit_mlbuild.source.steps.fetch import DownloadStep, FetchStep
from doit_mlbuild.source.steps.git import GitStep
from doit_mlbuild.source.steps.local_path import PathStep
from doit_mlbuild.source.steps.transform import FixupStep, PatchStack, PatchStep
from doit_mlbuild.support.errors import BuildError, Location, suggest_name


class SourcePlan:
    def __init__(self, scope: VariantScope) -> None:
        self.config, self.workspace = scope.config, scope.workspace
        recipe, settings = self.config.recipe, self.config.settings
        self._name_counts: Counter[tuple[str, str]] = Counter()
        self._unused_overrides = dict(settings.source_overrides)
        self.stack = PatchStack(list(map(self._create_fetch_step, recipe.sources)))
        for item in recipe.prepare:
            self._add_transform_step(item)
        self.tool_downloads = list(map(self._create_fetch_step, self.config.tool_downloads))
        self._register_overrides()

    def _create_fetch_step(self, source: model.Source) -> FetchStep:
        is_first = source is self.config.recipe.sources[0]
        default = self.config.recipe.name if is_first else self._derive_source_name(source)
        name = self._allocate_name("fetch", source.name, default, source.location)
        if override := self._unused_overrides.pop(name, None) or (
            is_first and self._unused_overrides.pop("", None)
        ):
            source = model.PathSource(
                location=override.location,
                path=override.text,
                into=source.into,
                only=source.only,
                exclude=source.exclude,
            )
        if isinstance(source, model.PathSource):
            return PathStep(self, name, source)
        if isinstance(source, model.GitSource):
            return GitStep(self, name, source)
        return DownloadStep(self, name, source)

    def _derive_source_name(self, source: model.Source) -> str:
        if source.into != ".":
            return os.path.basename(source.into)
        if isinstance(source, model.PathSource):
            return os.path.basename(os.path.abspath(source.path))
        if isinstance(source, model.GitSource):
            return re.split("[/:]", git.canonicalize_url(source.git[0]))[-1]
        return remotes.locate_remote(source, self.config.settings).name

    def _register_overrides(self) -> None:
        """An override that matches no source may match a dynamic step, which is checked later."""
        for step in self.stack.fetches:
            if isinstance(step.source, model.GitSource):
                self.stack.override_names |= {
                    path: origin.location for path, origin in step.source.override.items()
                }
        for name, override in self._unused_overrides.items():
            if not any(
                step.has_dynamic_steps
                for steps in (self.stack.fetches, self.stack.transforms)
                for step in steps
            ):
                raise BuildError(
                    f"{self.config.recipe.name} has no source '{name}'",
                    override.location,
                    suggest_name(name, (step.short_name for step in self.stack.fetches)),
                )
            self.stack.override_names[name] = override.location

    def _add_transform_step(self, item: model.Patch | model.DependencyList | model.Fixup) -> None:
        if isinstance(item, model.Patch):
            self._add_patch_step(item)
        elif isinstance(item, model.DependencyList):
            name = self._allocate_name("fetch", item.name, item.into, item.location)
            DependencyListStep(self.stack, name, item)
        else:
            subject = os.path.basename(next(iter(fixups.get_path_patterns(item)), ""))
            default = f"{fixups.get_kind(item)}-{subject.lstrip('*.')}"
            name = self._allocate_name("fixup", item.name, default, item.location)
            FixupStep(self.stack, name, item)

    def _add_patch_step(self, item: model.Patch) -> None:
        location, placeholder = item.location, placeholders.split_placeholder(item.patch)[0]
        is_url = re.match(r"(https?|file)://", item.patch)
        file_name = remotes.get_file_name(item.patch) if is_url else os.path.basename(item.patch)
        stem = re.sub(r"\.(patch|diff)$", "", file_name)
        name, download = self._allocate_name("patch", item.name, stem, location), None
        if is_url:
            source = model.UrlSource(
                location=location,
                url=(item.patch,),
                sha256=item.sha256,
                sha512=item.sha512,
                unpack=False,
            )
            fetch_name = self._allocate_name("fetch", None, f"{name}.patch", location)
            download = DownloadStep(self, fetch_name, source)
        elif item.sha256 or item.sha512:
            raise BuildError("only a patch from a URL takes a checksum", location)
        elif placeholder not in (None, "src_dir"):
            raise BuildError("a patch can come from patches/, a URL or ${{ src_dir }}", location)
        if item.optional and not placeholder:
            raise BuildError("only a patch from ${{ src_dir }} can be optional", location)
        PatchStep(self.stack, name, item, download)

    def _allocate_name(
        self, kind: str, explicit: str | None, default: str, location: Location
    ) -> str:
        """Return `explicit`, or else `default` made valid and unique among the steps of `kind`."""
        if explicit and self._name_counts[kind, explicit]:
            raise BuildError(f"another {kind} is already named '{explicit}'", location)
        name = base = explicit or re.sub(r"[^A-Za-z0-9._+]+", "-", default).strip("-.")[:80] or kind
        while self._name_counts[kind, name]:
            self._name_counts[kind, base] += 1
            name = f"{base}-{self._name_counts[kind, base]}"
        self._name_counts[kind, name] += 1
        return name
