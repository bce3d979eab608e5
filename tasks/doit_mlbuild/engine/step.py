"""A build step, its stored result, and its stamp file.

A step's stamp file holds only its output digest. Dependents list that file in `file_dep`, so doit
reruns them when it changes, and stops there when a rerun reproduces the digest. A step's own
inputs and outputs are checked by `get_rebuild_reasons`, which is its task's `uptodate`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct, structs

from doit_mlbuild.engine.action import ActionSpec, Key
from doit_mlbuild.engine.config import VariantConfig
from doit_mlbuild.engine.content_store import MissingContentError
from doit_mlbuild.engine.inputs import MODIFIED_DURING_BUILD, UNTRACED
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.execution import progress
from doit_mlbuild.recipe import placeholders
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, format_truncated_list
from doit_mlbuild.support.secrets import redact_secrets

T = TypeVar("T")
_FORGOTTEN = b"'doit forget' was run on it"
_MAX_DISPLAYED_LENGTH = 60


class VariantScope(Protocol):
    """Any object that belongs to one variant, such as a step, a backend or a plan."""

    config: VariantConfig
    workspace: Workspace


class StepResult(Struct, Generic[T]):
    output_digest: str
    value: T  # what dependent steps read
    discovered_inputs: dict[str, str] = {}  # file states by path
    outputs: dict[str, str] = {}  # file states by path
    key: Key = {}  # set by `execute_action` only if running it changed its own description
    dependency_digests: dict[str, str] = {}  # by stamp path: doit's `file_dep` state


class Step(ABC, Generic[T]):
    kind: str  # prefix of the task name; a leading underscore hides the step
    value_type: Any = None
    version = 1  # raise it when the same description is to produce different outputs
    required_programs: tuple[str, ...] = ()  # on the caller's PATH
    has_dynamic_steps = False

    def __init__(
        self, scope: VariantScope, subject: str, doc: str, dependencies: Iterable["AnyStep"] = ()
    ) -> None:
        self.config, self.workspace = scope.config, scope.workspace
        self.name = self.title = f"{self.kind}:{subject}"
        self.short_name = subject.removeprefix(f"{self.config.name}:")
        self.doc = doc
        self.dependencies = list(dependencies)  # a change of their outputs reruns this step
        self.order_only_dependencies: list[AnyStep] = []
        self.parent: AnyStep | None = None  # of a dynamic step: the one whose result lists it
        self.input_paths: list[Path] = []  # project files, which a user's task may generate

    @abstractmethod
    def describe_action(self) -> ActionSpec: ...

    @abstractmethod
    def execute_action(self, action: ActionSpec) -> StepResult[T]: ...

    def verify_outputs(self) -> Iterable[str]:
        """Yield a reason for each modified or missing output that `StepResult.outputs` omits."""
        return ()

    def check_preconditions(self) -> Iterable[BuildError]:
        """Yield the errors that can be detected before any step starts."""
        return ()

    def check_before_compile(self) -> None:
        """Raise the errors that can be detected once the source tree and the toolchain exist."""
        return

    def simulate_action(self) -> StepResult[T] | None:
        """Return the result that a run would give, if that is cheap and has no side effects."""
        return None

    def get_target_paths(self) -> list[Path]:
        return []

    def is_excluded(self, path: str) -> bool:
        """Return True if the step ignores `path`, which is under one of its `input_paths`."""
        return False

    def is_output_current(self) -> bool:
        """Return False if the user has modified the output since the stamp file was written."""
        return True

    def create_dynamic_steps(self) -> Iterable["AnyStep"]:
        """Yield a step for each submodule or source that the stored result lists."""
        return ()

    def describe_output_change(self) -> str:
        return f"the output of {self.title} changed"

    @property
    def is_hidden(self) -> bool:
        return self.kind.startswith("_")

    @property
    def file_stem(self) -> str:
        return self.name.replace(f":{self.config.name}:", ":").replace(":", "-").replace("/", ",")

    @property
    def log_path(self) -> Path:
        return self.workspace.work_dir / "logs" / f"{self.file_stem}.log"

    @cached_property
    def stamp_path(self) -> str:
        """Relative to the project root, as doit receives it."""
        return f"work/{self.config.name}/.state/steps/{self.file_stem}.stamp"

    def get_state_path(self, suffix: str) -> Path:
        return self.workspace.root / f"{self.stamp_path.removesuffix('.stamp')}{suffix}"

    @cached_property
    def stamp_digest(self) -> str:
        return files.read_tail(self.get_state_path(".stamp")).decode(errors="replace")

    @cached_property
    def stored_result(self) -> StepResult[T] | None:
        result_type = StepResult[self.value_type]  # type: ignore[name-defined]
        return files.load_record(self.get_state_path(".json"), result_type)

    @property
    def result(self) -> StepResult[T]:
        if self.stored_result is None:
            raise BuildError(f"{self.title} has not run yet")
        return self.stored_result

    @cached_property
    def action(self) -> ActionSpec:
        """Described once per run, so that the recorded key is that of the action executed."""
        return structs.replace(self.describe_action(), version=self.version)

    @cached_property
    def runner(self) -> CommandRunner:
        """Whatever its commands read becomes a discovered input of the step."""
        return CommandRunner(self.config, self.workspace, self.file_stem, self.log_path)

    @cached_property
    def dynamic_steps(self) -> list["AnyStep"]:
        return list(self.create_dynamic_steps()) if self.stored_result else []

    def get_dependencies(self) -> list["AnyStep"]:
        """Return the steps whose stamp files are this step's `file_dep`, dynamic ones included."""
        return expand_dynamic_steps(self.dependencies)

    def get_prerequisites(self) -> list["AnyStep"]:
        """Return every step that must finish before this one starts."""
        order_only = expand_dynamic_steps(self.order_only_dependencies)
        return [self.parent] if self.parent else [*self.get_dependencies(), *order_only]

    def reload_state(self) -> None:
        """Drop what was read from disk or derived from it, so that it is read again."""
        for name in (
            "stamp_digest",
            "stored_result",
            "action",
            "dynamic_steps",
            "own_input_changes",
        ):
            vars(self).pop(name, None)

    def set_result(self, result: StepResult[T]) -> None:
        self.reload_state()
        self.stored_result, self.stamp_digest = result, result.output_digest

    def get_rebuild_reasons(self) -> list[str]:
        """Return why the step must run although its dependencies' outputs are unchanged."""
        if self.stored_result is None:
            return ["it has not run yet"]
        marker = self.get_state_path(".unfinished")
        reasons = [marker.read_text() or "it did not finish"] if marker.exists() else []
        reasons += self.own_input_changes
        modified = self.workspace.find_modified_inputs(self.result.outputs)
        modified += [self.stamp_path] * (self.stamp_digest != self.result.output_digest)
        if modified:
            reasons.append(f"{format_truncated_list(modified)} is missing or was modified")
        return [*reasons, *self.verify_outputs()]

    def describe_changed_dependencies(self) -> list[str]:
        """Return what doit finds, or will find, when it compares the step's `file_dep`."""
        if self.stored_result is None:
            return []
        recorded = dict(self.result.dependency_digests)
        reasons = [
            step.describe_output_change()
            for step in self.get_dependencies()
            if recorded.pop(step.stamp_path, None) != step.stamp_digest
        ]
        return reasons + [f"it no longer depends on {Path(path).stem}" for path in recorded]

    def has_changed_inputs(self) -> bool:
        """Return True if the step has no stored result, or that result is from other inputs."""
        return bool(
            not self.stored_result or self.describe_changed_dependencies() or self.own_input_changes
        )

    def get_file_states(self, paths: Iterable[str | Path]) -> dict[str, str]:
        names = map(self.workspace.get_relative_path, paths)
        return {name: self.workspace.get_file_state(name) for name in names}

    def create_file_result(self, path: Path, value: T) -> StepResult[T]:
        """Return the result of a step whose only output is the file at `path`."""
        outputs = self.get_file_states([path])
        return StepResult(files.digest_value(list(outputs.values())), value, outputs=outputs)

    def compute_current_key(self) -> Key:
        """Describe the action again, for a step whose execution changes its own inputs."""
        vars(self).pop("action", None)
        return self.action.compute_local_key()

    def run_step(self) -> None:
        """Execute the step. If the content store has lost a file, rerun its producers first."""
        missing_digests = set()
        while True:
            try:
                return self._execute_and_record()
            except MissingContentError as error:
                if error.digest in missing_digests:
                    raise
                missing_digests.add(error.digest)
                for step in sort_topologically(self.get_prerequisites()):
                    step.run_step()

    def remove_outputs(self) -> None:
        self.workspace.remove_artifacts([self.name])
        files.remove_path(self.get_state_path(".json"))

    def mark_forgotten(self) -> None:
        if self.workspace.state_dir.exists():
            files.write_bytes(self.get_state_path(".unfinished"), _FORGOTTEN)

    @property
    def is_forgotten(self) -> bool:
        return files.read_tail(self.get_state_path(".unfinished")) == _FORGOTTEN

    def _execute_with_runner(self, action: ActionSpec) -> StepResult[T]:
        vars(self).pop("runner", None)
        self.runner.remove_unusable_debug_shell()  # the previous run's
        try:
            with progress.show_progress(self.name, self.log_path):
                result = self.execute_action(action)
            traced = self.runner.collect_inputs()
        finally:
            self.runner.remove_private_directory()
        result.discovered_inputs = traced | result.discovered_inputs
        self.runner.remove_trace()
        self.runner.remove_unusable_debug_shell()
        return result

    def _execute_and_record(self) -> None:
        # Inputs are read before the action, so that a change during it is detected on the next run.
        action, dependencies = self.action, self.get_dependencies()
        digests = _read_stamps(dependencies)
        marker = self.get_state_path(".unfinished")
        files.write_bytes(marker, b"")
        if self.is_hidden:
            result = self.execute_action(action)
        else:
            files.write_bytes(self.log_path, f"# {self.name}\n".encode())
            result = self._execute_with_runner(action)
        result.key = result.key or action.compute_local_key()
        result.dependency_digests = {
            path: digest if digest == digests[path] else MODIFIED_DURING_BUILD
            for path, digest in _read_stamps(dependencies).items()
        }
        files.save_record(self.get_state_path(".json"), result)
        if result.output_digest != self.stamp_digest:
            files.write_bytes(self.get_state_path(".stamp"), result.output_digest.encode())
        self.set_result(result)
        marker.unlink()

    @cached_property
    def own_input_changes(self) -> list[str]:
        """How the action and the discovered inputs differ from those of the stored result."""
        reasons = list(_diff_keys(self.result.key, self.action.compute_local_key()))
        modified = self.workspace.find_modified_inputs(self.result.discovered_inputs)
        if UNTRACED in modified:
            reasons.append("its inputs are unknown, since it was not traced")
        elif modified:
            reasons.append(
                f"{format_truncated_list(name.lstrip('?') for name in modified)} changed"
            )
        return reasons


AnyStep = Step[Any]


def expand_dynamic_steps(steps: Iterable[AnyStep]) -> list[AnyStep]:
    """Return `steps`, each followed by its dynamic steps at any depth."""
    return [each for step in steps for each in (step, *expand_dynamic_steps(step.dynamic_steps))]


def sort_topologically(
    roots: Iterable[T], get_edges: Callable[[Any], Sequence[Any]] = Step.get_prerequisites
) -> list[T]:
    """Return `roots` and all nodes reachable from them, dependencies first. Cycles are allowed."""
    ordered, visited = [], set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            ordered.append(node)
        elif node not in visited:
            visited.add(node)
            pending += [(node, True), *((edge, False) for edge in reversed(get_edges(node)))]
    return ordered


def _read_stamps(steps: Iterable[AnyStep]) -> dict[str, str]:
    return {
        step.stamp_path: step.stamp_digest if step.is_output_current() else MODIFIED_DURING_BUILD
        for step in steps
    }


def _diff_keys(old: Key, new: Key) -> Iterator[str]:
    for name in {**new, **old} if old != new else ():
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if before is None or after is None:
            value = before or after or ""
            detail = f" ({_format_value(value)})" if value and _is_short(value) else ""
            yield f"{_format_value(name)} {'added' if before is None else 'removed'}{detail}"
        elif _is_short(before) and _is_short(after):
            yield f"{_format_value(name)}: {_format_value(before)} to {_format_value(after)}"
        else:
            yield f"{_format_value(name)} changed"


def _is_short(value: str) -> bool:
    return len(value) <= _MAX_DISPLAYED_LENGTH and "\n" not in value


def _format_value(value: str) -> str:
    return redact_secrets(placeholders.format_placeholders(value)) or "''"
