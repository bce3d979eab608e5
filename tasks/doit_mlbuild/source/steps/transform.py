"""The patch and fixup steps, and the stack of overlays that they form over the fetched sources."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from msgspec import Struct

from doit_mlbuild.engine.action import ActionSpec, prefix_names
from doit_mlbuild.engine.content_store import MissingContentError
from doit_mlbuild.engine.step import AnyStep, Step, StepResult, expand_dynamic_steps
from doit_mlbuild.recipe import placeholders
from doit_mlbuild.recipe.model import Fixup, Patch, Run, Sed, Transformation
from doit_mlbuild.source import fixups, overlay, patch
from doit_mlbuild.source.steps.fetch import FetchStep
from doit_mlbuild.source.steps.local_path import PathStep
from doit_mlbuild.support import console, files, manifest
from doit_mlbuild.support.errors import BuildError, Location, format_truncated_list, suggest_name
from doit_mlbuild.support.manifest import Manifest
from doit_mlbuild.support.secrets import redact_secrets


class PatchStack:
    def __init__(self, fetches: Sequence[FetchStep]) -> None:
        self.fetches = fetches
        self.transforms: list[TransformStep] = []
        # Names of overrides, each of which must match a submodule or a dependency list entry.
        self.override_names: dict[str, Location] = {}
        self._tree: Manifest = {}
        self._applied_results: list[object] = []

    def get_tree_before(self, transform: "TransformStep | None" = None) -> Manifest:
        """Return the input tree of `transform`, or the final tree. Callers must not modify it."""
        earlier = self.transforms[: transform.index if transform else None]
        steps = expand_dynamic_steps([*self.fetches, *earlier])
        if len(self._applied_results) > len(steps) or any(
            old is not step.result for old, step in zip(self._applied_results, steps, strict=False)
        ):
            self._tree, self._applied_results = {}, []
        for step in steps[len(self._applied_results) :]:
            _apply_overlay(self._tree, step, step.result.value.files)
            self._applied_results.append(step.result)
        if transform is None:
            self._validate_final_tree(steps)
        return self._tree

    def replay_after(self, transform: "TransformStep", tree: Manifest) -> Manifest:
        """Return the final tree that would result if `transform` had produced `tree`."""
        tree = dict(tree)
        for later in self.transforms[transform.index + 1 :]:
            _apply_overlay(tree, later, later.compute_overlay(tree))
            for fetch in expand_dynamic_steps(later.dynamic_steps):
                _apply_overlay(tree, fetch, fetch.result.value.files)
        return tree

    def _validate_final_tree(self, steps: Sequence[AnyStep]) -> None:
        fetches = {step.listed_name: step for step in steps if isinstance(step, FetchStep)}
        for name in self.override_names.keys() - fetches.keys():
            # A local directory that replaces a submodule contains its nested submodules.
            if not any(
                isinstance(fetches.get(p), PathStep) for p in manifest.iterate_parents(name)
            ):
                message = f"no source or submodule is named '{name}'"
                hint = suggest_name(name, filter(None, fetches))
                raise BuildError(message, self.override_names[name], hint)
        for transform in self.transforms:
            transform.validate_final_tree(self._tree)


class Overlay(Struct):
    files: Manifest  # the changes to the tree
    text_digest: str = ""  # the SHA-256 of the patch or fixup, for the SBOM
    # The paths that a patch names, by its `strip`. Stored so that a no-op does not run git.
    named_paths: dict[str, list[str]] = {}


class TransformStep(Step[Overlay]):
    """An item of `prepare`.

    Earlier items are order-only dependencies, and the files that it reads are declared inputs, so
    a changed patch reruns only the later items that read the same files.
    """

    value_type: type[Overlay] = Overlay
    has_trusted_links = False  # if the recipe's author wrote them, symlinks may lead anywhere

    def __init__(self, stack: PatchStack, name: str, spec: Transformation, doc: str) -> None:
        scope = stack.fetches[0]
        super().__init__(scope, f"{scope.config.name}:{name}", doc)
        self.order_only_dependencies = [*(stack.transforms[-1:] or stack.fetches)]
        self.spec, self.stack, self.index = spec, stack, len(stack.transforms)
        self.description = f"{self.kind} '{name}'"
        stack.transforms.append(self)

    @abstractmethod
    def digest_text(self, tree: Manifest) -> str:
        """Return the SHA-256 of the patch, fixup or pattern itself."""

    @abstractmethod
    def select_inputs(self, tree: Manifest) -> Manifest:
        """Return the files of `tree` that it reads, relative to its `in` directory."""

    def transform_inputs(self, tree: Manifest, inputs: Manifest) -> Manifest:
        return inputs

    def validate_final_tree(self, tree: Manifest) -> None:
        """Raise BuildError if a later transformation has invalidated this one's result."""

    def describe_action(self) -> ActionSpec:
        tree = self.stack.get_tree_before(self)
        with self._attribute_errors():
            inputs = manifest.add_prefix(self.select_inputs(tree), self.spec.directory)
            return ActionSpec(
                {self.description: self.digest_text(tree)} | prefix_names("file", inputs)
            )

    def execute_action(self, action: ActionSpec) -> StepResult[Overlay]:
        tree = self.stack.get_tree_before(self)
        changes = self.compute_overlay(tree)
        return StepResult(files.digest_value(changes), Overlay(changes, self.digest_text(tree)))

    def simulate_action(self) -> StepResult[Overlay] | None:
        # A script may have side effects.
        return None if isinstance(self.spec, Run) else self.execute_action(self.action)

    def compute_overlay(self, tree: Manifest) -> Manifest:
        with self._attribute_errors():
            inputs = self.select_inputs(tree)
            outputs = self.transform_inputs(tree, inputs)
            changes = overlay.compute_overlay(self.spec, inputs, outputs)
            # A file replaces a directory in which only empty directories are left.
            new_files = tuple(
                f"{path}/" for path, state in changes.items() if state and path not in tree
            )
            for path, state in tree.items() if new_files else ():
                if state == manifest.DIRECTORY and path.startswith(new_files):
                    changes[path] = manifest.ABSENT
            self._reject_escapes(tree, changes)
            return changes

    def _get_working_tree(self, tree: Manifest) -> Manifest:
        directory = self.spec.directory
        return tree if directory == "." else manifest.get_subtree(tree, directory)

    def _reject_escapes(self, tree: Manifest, changes: Manifest) -> None:
        new_paths = [
            path
            for path, state in changes.items()
            if (
                not self.has_trusted_links
                if manifest.is_link(state)
                else state and path not in tree
            )
        ]
        if not new_paths:
            return
        result = manifest.apply_changes(dict(tree), changes)
        if escape := manifest.find_escape(result, new_paths):
            raise BuildError(f"refused: {escape}")
        for path in manifest.collect_directories(result).intersection(new_paths):
            raise BuildError(f"refused: '{path}' would be both a file and a directory")

    @contextmanager
    def _attribute_errors(self) -> Iterator[None]:
        """Give this item's description and source location to errors that have no location."""
        try:
            yield
        except BuildError as error:
            if not (error.location or isinstance(error, MissingContentError)):
                error.message = f"{self.description}: {error.message}"
                error.location = self.spec.location
            raise


def _apply_overlay(tree: Manifest, step: AnyStep, changes: Manifest) -> None:
    if isinstance(step, FetchStep) and tree:
        directories = {path.rpartition("/")[0] + "/." for path in changes if "/" in path}
        if escape := manifest.find_escape(tree, directories):
            raise BuildError(f"the sources overlap: {escape}", step.source.location)
        for directory in manifest.collect_directories(directories):
            if tree.get(directory) == manifest.DIRECTORY:  # no longer empty
                del tree[directory]
    manifest.apply_changes(tree, changes)


class FixupStep(TransformStep):
    kind = "fixup"
    spec: Fixup

    def __init__(self, stack: PatchStack, name: str, spec: Fixup) -> None:
        doc = f"{fixups.get_kind(spec)} {' '.join(fixups.get_path_patterns(spec))}"
        super().__init__(stack, name, spec, doc)
        self.required_programs = ("sed",) if isinstance(spec, Sed) else ()
        self.has_trusted_links = isinstance(spec, Run)

    def digest_text(self, tree: Manifest) -> str:
        return files.digest_value(self.spec.get_explicit_fields("name"))

    def select_inputs(self, tree: Manifest) -> Manifest:
        return fixups.select_inputs(self.spec, self._get_working_tree(tree))

    def transform_inputs(self, tree: Manifest, inputs: Manifest) -> Manifest:
        return fixups.apply_fixup(self.spec, inputs, self.workspace.store, self.runner)


class PatchStep(TransformStep):
    kind = "patch"
    version = 2
    required_programs = ("git", "patch")
    spec: Patch

    def __init__(
        self, stack: PatchStack, name: str, spec: Patch, download: FetchStep | None
    ) -> None:
        super().__init__(stack, name, spec, "")
        placeholder, self._path_in_tree = placeholders.split_placeholder(spec.patch)
        self._download = download
        self.dependencies = [download] if download else []
        # None for a patch from a URL or from the source tree.
        self.path = None if placeholder or download else self.config.patches_dir / spec.patch
        self.input_paths = [self.path] if self.path else []
        self.has_trusted_links = bool(self.path)
        self._parsed: dict[str, patch.PatchFile] = {}  # by the text's digest
        self.description = redact_secrets(
            self.workspace.get_relative_path(self.path or self._path_in_tree)
        )
        self.doc = f"Apply {self.description}"

    def check_preconditions(self) -> Iterable[BuildError]:
        if self.path and not self.path.is_file():
            hint = suggest_name(self.path.name, (each.name for each in self.path.parent.glob("*")))
            yield BuildError(f"{self.description} does not exist", self.spec.location, hint)

    def describe_action(self) -> ActionSpec:
        inputs = dict(super().describe_action().inputs)
        if self._download:  # its stamp covers the content, and another URL must not rerun it
            del inputs[self.description]
        options = self.spec.get_explicit_fields("name", "patch", "optional", "sha256", "sha512")
        return ActionSpec(inputs | {f"'{name}'": str(value) for name, value in options.items()})

    def execute_action(self, action: ActionSpec) -> StepResult[Overlay]:
        result = super().execute_action(action)
        if not self._is_absent(tree := self.stack.get_tree_before(self)):
            if skipped := format_truncated_list(self.parse_patch(tree).skipped_files):
                console.log_notice(
                    f"{self.spec.location}: {self.description} names {skipped} without content, "
                    "so it neither adds nor removes that. To include it, use 'diff -N'"
                )
            result.value.named_paths = {str(self.spec.strip): self._list_named_paths(tree)}
        return result

    def compute_overlay(self, tree: Manifest) -> Manifest:
        return {} if self._is_absent(tree) else super().compute_overlay(tree)

    def digest_text(self, tree: Manifest) -> str:
        return "absent" if self._is_absent(tree) else files.digest_bytes(self._read_content(tree))

    def select_inputs(self, tree: Manifest) -> Manifest:
        if self._is_absent(tree):
            return {}
        return patch.select_inputs(self._list_named_paths(tree), self._get_working_tree(tree))

    def transform_inputs(self, tree: Manifest, inputs: Manifest) -> Manifest:
        return self.parse_patch(tree).apply_to(inputs, self.workspace.store, self.description)

    def parse_patch(self, tree: Manifest) -> patch.PatchFile:
        if (digest := self.digest_text(tree)) not in self._parsed:
            self._parsed[digest] = patch.PatchFile(self._read_content(tree), self.spec)
        return self._parsed[digest]

    def _list_named_paths(self, tree: Manifest) -> list[str]:
        stored = self.stored_result.value if self.stored_result else Overlay({})
        is_same_text = stored.text_digest == self.digest_text(tree)
        paths = stored.named_paths.get(str(self.spec.strip)) if is_same_text else None
        return paths or self.parse_patch(tree).paths

    def _is_absent(self, tree: Manifest) -> bool:
        return self.spec.optional and self._path_in_tree not in tree

    def _read_content(self, tree: Manifest) -> bytes:
        if self.path:
            return self._file_content
        if self._download:
            (state,) = self._download.result.value.files.values()
        elif not manifest.is_file(state := tree.get(self._path_in_tree, manifest.ABSENT)):
            raise BuildError("the source tree has no such file")
        _check_patch_size(self.workspace.store.get_size(state))
        return self.workspace.store.read_blob(state)

    @cached_property
    def _file_content(self) -> bytes:
        """Read once, so that the key and the action see the same patch."""
        for error in self.check_preconditions():
            raise error
        path = self.config.patches_dir / self.spec.patch
        _check_patch_size(path.stat().st_size)
        return path.read_bytes()


def _check_patch_size(size_bytes: int) -> None:
    if size_bytes > patch.MAX_PATCH_BYTES:
        raise BuildError(f"the patch is larger than {patch.MAX_PATCH_BYTES >> 20} MiB")
