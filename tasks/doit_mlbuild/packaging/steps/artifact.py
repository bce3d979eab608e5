"""The base of steps whose output, a package archive or a wheel, can come from the package cache."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.steps import BackendStep
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.step import AnyStep, Step, StepResult, T
from doit_mlbuild.packaging.selection import Selection
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, format_truncated_list


class ArtifactStep(BackendStep[T]):
    """It depends on the build only through `select`, so it reruns only if its own files change."""

    def __init__(
        self, backend: Backend, subject: str, doc: str, build_steps: list[AnyStep]
    ) -> None:
        super().__init__(backend, doc, [], subject)
        self.select = SelectStep(self, build_steps)
        self.dependencies = [self.select]

    @abstractmethod
    def describe_selection(self) -> ActionSpec: ...

    @abstractmethod
    def select_inputs(self) -> Selection: ...

    @abstractmethod
    def build_artifact(self, action: ActionSpec, selection: Selection) -> StepResult[T]: ...

    @abstractmethod
    def get_artifact_path(self, file_name: str) -> Path: ...

    @property
    def is_cache_hit(self) -> bool:
        return bool(self.select.stored_result and self.select.result.value.cache_entry)

    def get_cached_value(self) -> Any:
        """Return the value that a result restored from the package cache has."""
        return self.result.value

    def execute_action(self, action: ActionSpec) -> StepResult[T]:
        selection = self.select.result.value
        if not (entry := selection.cache_entry):
            return self.build_artifact(action, selection)
        path = self.get_artifact_path(entry.name)
        with self.workspace.write_artifact(self.name, path) as output:
            if not self.backend.package_cache.copy_artifact(entry, output):
                raise BuildError(
                    f"{entry.name} was evicted from the package cache", hint="Run again."
                )
        return self.create_file_result(path, msgspec.convert(entry.value, self.value_type))


class SelectStep(Step[Selection]):
    """Selects an artifact's inputs from the outputs of `build_steps`, or names a cache entry."""

    kind = "_select"
    value_type = Selection

    def __init__(self, artifact: ArtifactStep[Any], build_steps: list[AnyStep]) -> None:
        doc = f"Select the inputs of {artifact.name}"
        super().__init__(
            artifact, artifact.name, doc, [artifact.backend.source, artifact.backend.toolchain]
        )
        self.title, self._artifact, self.build_steps = artifact.name, artifact, build_steps
        self.cached_selection: Selection | None = None  # set on a package cache hit
        self._changed_paths: Iterable[str] = ()

    def get_dependencies(self) -> list[AnyStep]:
        return self.dependencies + ([] if self.cached_selection else self.build_steps)

    def describe_action(self) -> ActionSpec:
        return self._artifact.describe_selection()

    def describe_output_change(self) -> str:
        if self.cached_selection:
            return "the package cache has it"
        return f"{format_truncated_list(self._changed_paths) or 'its input files'} changed"

    def verify_outputs(self) -> Iterable[str]:
        if self.cached_selection not in (None, self.result.value):
            yield "the package cache has another entry"

    def execute_action(self, action: ActionSpec) -> StepResult[Selection]:
        return self.simulate_action()

    def simulate_action(self) -> StepResult[Selection]:
        selection = self.cached_selection or self._artifact.select_inputs()
        previous = self.stored_result.value.files if self.stored_result else {}
        self._changed_paths = manifest.diff_manifests(previous, selection.files) if previous else ()
        digest = files.digest_value(structs.replace(selection, origins={}, cache_key=""))
        return StepResult(digest, selection)


AnyArtifactStep = ArtifactStep[Any]
