"""Decide whether a variant's packages and wheel come from the package cache, and store new ones.

The lookup happens before configure and, after a miss, again before compile, if that step's inputs
have changed. It is all or nothing. On a hit no artifact depends on configure, compile or stage, so
doit does not schedule them.
"""

from collections.abc import Callable, Iterable

import msgspec

from doit_mlbuild.backends.steps import CompileStep, StageStep
from doit_mlbuild.engine.package_cache import keys
from doit_mlbuild.engine.package_cache.cache import CacheEntry
from doit_mlbuild.engine.step import AnyStep
from doit_mlbuild.packaging.selection import Selection
from doit_mlbuild.packaging.steps.artifact import AnyArtifactStep, ArtifactStep, SelectStep
from doit_mlbuild.support import files, manifest


class PackageCacheResolver:
    def __init__(self, compile_step: CompileStep, stage: StageStep) -> None:
        self.configure, self.compile, self._stage = compile_step.configure, compile_step, stage
        self._workspace, self._settings = stage.workspace, stage.config.settings
        self.artifacts: list[AnyArtifactStep] = []  # those that this run needs
        self.requested_steps: list[AnyStep] = []
        self.is_hit = False
        self._is_enabled = self._fetches_files = False
        self._keys: dict[AnyStep, str] = {}

    def request_artifacts(self, steps: Iterable[AnyStep], *, fetch: bool) -> None:
        """`steps` is what the run needs of this variant, apart from what a hit would skip."""
        requested, build_steps = list(steps), [*self._stage.build_steps, self._stage]
        self.artifacts = [step for step in requested if isinstance(step, ArtifactStep)]
        self.requested_steps, self._fetches_files = requested, fetch
        self._is_enabled = bool(self._settings.package_cache and self.artifacts) and not (
            any(step in requested for step in build_steps)
            or any(step.is_forgotten for step in [*build_steps, *self.artifacts])
        )

    def list_build_steps(self) -> list[AnyStep]:
        """Return the steps that the requested artifacts depend on after a miss."""
        return list(dict.fromkeys(s for each in self.artifacts for s in each.select.build_steps))

    def look_up_artifacts(self, next_step: AnyStep) -> bool:
        """Return True if the cache has every requested artifact, so that `next_step` is skipped."""
        # Modified outputs alone are rebuilt, since the user may be working in the build directory.
        if (
            self._is_enabled
            and not self.is_hit
            and next_step in (self.configure, self.compile)
            and next_step.has_changed_inputs()
        ):
            selections = self._find_entries(lambda entry: self._matches_host(entry, next_step))
            self.is_hit = bool(selections)
            for artifact, selection in selections.items():
                artifact.select.cached_selection = selection
        return self.is_hit and next_step in (self.configure, self.compile, self._stage)

    def publish_artifact(self, artifact: AnyArtifactStep, *, is_rebuilt: bool) -> None:
        """Store `artifact` under its current key, unless it is already there or is unshareable."""
        settings, source = self._settings, self.configure.backend.source
        if (
            not settings.package_cache
            or settings.source_overrides
            or source.tree.get_local_modifications()
            or not artifact.stored_result
            or artifact.is_cache_hit
        ):
            return
        producers = [artifact, artifact.select, *artifact.select.get_dependencies()]
        inputs = self._collect_external_inputs(s for s in producers if s is not self.configure)
        configure_inputs = self._collect_external_inputs([self.configure])
        key, configuration = self._compute_key(artifact), self.configure.result.value
        ((path, state),) = artifact.result.outputs.items()
        record = files.digest_value(
            [key, inputs, configure_inputs, settings.package_cache, settings.upload]
        )
        record_path = artifact.get_state_path(".published")
        if not state or (not is_rebuilt and files.load_record(record_path, str) == record):
            return
        # With `--single` the producers may be stale, and an edit may have raced any of them.
        if any(step.has_changed_inputs() for step in producers):
            return
        names = (name.lstrip("?") for step in producers for name in step.result.discovered_inputs)
        if any(map(self._workspace.is_private_source, names)):
            return
        file, value = self._workspace.root / path, msgspec.to_builtins(artifact.get_cached_value())
        entry = CacheEntry(
            *(file.name, manifest.get_value(state), file.stat().st_size, value),
            *(inputs, configure_inputs, configuration),
        )
        artifact.backend.package_cache.upload_artifact(key, entry, file, replace=is_rebuilt)
        files.save_record(record_path, record)

    def _collect_external_inputs(self, steps: Iterable[AnyStep]) -> dict[str, str]:
        prefix = f"work/{self.configure.config.name}/"
        inputs = (pair for step in steps for pair in step.result.discovered_inputs.items())
        return {path: state for path, state in inputs if not path.startswith(prefix)}

    def _compute_key(self, step: AnyStep) -> str:
        """Digest the action of `step` and its dependencies' keys, so that none has to run."""
        backend = self.configure.backend
        if step in (backend.toolchain, backend.source, self.configure.file_list):
            return step.stamp_digest  # these always run before the lookup
        if step not in self._keys:
            dependencies = step.dependencies + (
                step.build_steps if isinstance(step, SelectStep) else []
            )
            parts = [step.name, step.config.name, step.config.arch, step.action.compute_cache_key()]
            parts += map(self._compute_key, dependencies)
            self._keys[step] = keys.compute_relocatable_digest(self._workspace, parts)
        return self._keys[step]

    def _matches_host(self, entry: CacheEntry, next_step: AnyStep) -> bool:
        if next_step is self.configure:
            is_same = not self._workspace.find_modified_inputs(entry.configure_inputs)
        else:
            is_same = entry.configuration_digest == self.configure.result.value
        return is_same and not self._workspace.find_modified_inputs(entry.discovered_inputs)

    def _find_entries(
        self, matches: Callable[[CacheEntry], bool]
    ) -> dict[AnyArtifactStep, Selection]:
        """Return a selection for every requested artifact, or none if any is missing."""
        selections = {}
        for artifact in self.artifacts:
            key, previous = self._compute_key(artifact), artifact.select.stored_result
            if (
                previous
                and previous.value.cache_key == key
                and previous.value.cache_entry
                and matches(previous.value.cache_entry)
                and not (artifact.has_changed_inputs() or artifact.get_rebuild_reasons())
            ):  # restored by an earlier run, and still valid
                selections[artifact] = previous.value
            elif entry := artifact.backend.package_cache.find_entry(
                key, matches, fetch=self._fetches_files
            ):
                selections[artifact] = Selection(cache_entry=entry, cache_key=key)
            else:
                return {}
        return selections
