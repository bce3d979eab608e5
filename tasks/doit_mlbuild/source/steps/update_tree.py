"""The source step: update work/<variant>/src to match the recipe, writing only what differs."""

import shlex
from collections.abc import Callable, Iterable

from doit_mlbuild.engine.action import ActionSpec, prefix_names
from doit_mlbuild.engine.content_store import MissingContentError
from doit_mlbuild.engine.step import Step, StepResult
from doit_mlbuild.source.steps.transform import PatchStack
from doit_mlbuild.source.work_tree import ConflictError, WorkTree
from doit_mlbuild.support import manifest
from doit_mlbuild.support.manifest import Manifest


class SourceStep(Step[Manifest]):
    """Its output digest covers the whole tree, and its value is the local modifications."""

    kind = "source"
    value_type = Manifest
    required_programs = ("git",)

    def __init__(self, stack: PatchStack) -> None:
        scope = stack.fetches[0]
        doc = f"Update work/{scope.config.name}/src"
        super().__init__(scope, scope.config.name, doc, [*stack.fetches, *stack.transforms])
        self.stack, workspace = stack, self.workspace
        self.tree = WorkTree(workspace.src_dir, workspace.state_dir / "tree", workspace.store)
        workspace.indexes.append(self.tree.index)
        workspace.get_source_scan = lambda: self.tree.current_manifest
        workspace.is_ignored_source = self.tree.is_ignored
        self.tree.is_traced = lambda: workspace.obtain_tracer()

    def describe_action(self) -> ActionSpec:
        states = {p: state or "deleted" for p, state in self.tree.get_local_modifications().items()}
        return ActionSpec(prefix_names("local modification of", states))

    def describe_output_change(self) -> str:
        return "the source tree changed"

    def is_output_current(self) -> bool:
        return self.tree.get_local_modifications() == self.result.value

    def list_changed_paths(self) -> set[str]:
        """Return the paths that a patch, a fixup or the user has changed."""
        return set(self.result.value).union(*(t.result.value.files for t in self.stack.transforms))

    def verify_outputs(self) -> Iterable[str]:
        if self.tree.is_deleted:
            yield f"{self.workspace.get_relative_path(self.tree.root)} is missing"
        elif (
            not self.has_changed_inputs()
            and self.tree.base_manifest != self.stack.get_tree_before()
        ):
            yield "the tree's base differs from the recipe's output"
        elif self._find_lost_originals():
            yield "the original of a modified file is missing from the content store"

    def _find_lost_originals(self) -> list[str]:
        """Return the base states that `diff` and `save` need, but the content store lacks."""
        states = map(self.tree.base_manifest.get, self.tree.get_local_modifications())
        return [state for state in states if state and not self.workspace.store.has_blob(state)]

    def execute_action(self, action: ActionSpec) -> StepResult[Manifest]:
        result = self._update_tree(self.tree.update_to)
        for state in self._find_lost_originals():
            raise MissingContentError(manifest.get_value(state))  # which reruns its producers
        return result

    def simulate_action(self) -> StepResult[Manifest]:
        return self._update_tree(self.tree.simulate_update)

    def remove_outputs(self) -> None:
        """Keep the tree, since it may contain local modifications."""
        self.tree.revert_in_source_outputs(lambda _path, _phase: True)
        super().remove_outputs()

    def _update_tree(self, update: Callable[[Manifest], None]) -> StepResult[Manifest]:
        try:
            update(self.stack.get_tree_before())
        except ConflictError as error:
            name, files = self.config.name, shlex.quote(f"files={','.join(error.paths[:20])}")
            error.hint = (
                f"Nothing in work/{name}/src was written. You can:\n"
                f"  see your modifications:  doit diff:{name}\n"
                f"  keep your version:       doit keep:{name} {files}\n"
                f"  take the recipe's:       doit discard:{name} {files}\n"
                f"  or undo the recipe change, then: doit save:{name} name=NAME"
            )
            raise
        # Merging may have changed the local modifications, which are the key.
        modifications, key = self.tree.get_local_modifications(), self.compute_current_key()
        return StepResult(self.tree.compute_digest(), modifications, key=key)


class FileListStep(Step[None]):
    """Digests only the tree's file names and links, so that configure ignores other edits."""

    kind = "_file-list"

    def __init__(self, source: SourceStep) -> None:
        super().__init__(source, source.config.name, "Digest the list of source files", [source])
        self._source = source

    def describe_action(self) -> ActionSpec:
        return ActionSpec()

    def describe_output_change(self) -> str:
        return "the set of source files changed"

    def is_output_current(self) -> bool:
        return (
            self._source.is_output_current()
            or self._source.tree.compute_file_list_digest() == self.stamp_digest
        )

    def execute_action(self, action: ActionSpec) -> StepResult[None]:
        return self.simulate_action()

    def simulate_action(self) -> StepResult[None]:
        return StepResult(self._source.tree.compute_file_list_digest(), None)
