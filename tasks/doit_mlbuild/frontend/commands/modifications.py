"""The diff, save, fold, discard and keep commands, which operate on local modifications.

Each applies to the modifications that match the `files` argument, or to all if it is absent.
"""

import os
import re
import sys
import time
from collections.abc import Mapping

from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.recipe import model, scalars, writer
from doit_mlbuild.source import diffs
from doit_mlbuild.source.patch import PatchFile, select_inputs
from doit_mlbuild.source.steps.transform import PatchStep
from doit_mlbuild.support import files, globs, manifest
from doit_mlbuild.support.errors import BuildError, Location, format_truncated_list, suggest_name

_MAX_PRINTED_BINARY_BYTES = 1 << 20
_BINARY_PROBE_BYTES = 8000  # git takes a file for binary if these contain a NUL


def print_diff(plan: Plan, arguments: Mapping[str, str]) -> None:
    if modifications := _select_modifications(plan, arguments, required=False):
        omitted = _find_large_files(plan, modifications, _MAX_PRINTED_BINARY_BYTES)
        printed = {path: state for path, state in modifications.items() if path not in omitted}
        summary = "".join(f"Binary files a/{path} and b/{path} differ\n" for path in omitted)
        sys.stdout.flush()
        sys.stdout.buffer.write(
            _create_patch(plan, _store_files(plan, printed)) + os.fsencode(summary)
        )
    else:
        print(
            f"work/{plan.config.name}/src has no local modifications",
            file=sys.stderr,
        )


def save_patch(plan: Plan, arguments: Mapping[str, str]) -> None:
    """Save the local modifications as the new patch `arguments["name"]`, listed in the recipe."""
    name = _parse_patch_name(arguments)
    modifications = _select_for_patch(plan, arguments)
    content = _create_patch(plan, modifications)
    path = plan.config.patches_dir / f"{name}.patch"
    # An interrupted save leaves an identical file that the recipe does not list, so allow that.
    if name in _get_local_patches(plan) or (path.exists() and path.read_bytes() != content):
        raise BuildError(
            f"a patch named '{name}' already exists",
            hint=f"Choose another name, or add to it: doit fold:{plan.config.name} name={name}",
        )
    spec = model.Patch(location=Location(plan.workspace.get_relative_path(path)), patch=path.name)
    _verify_patch(plan, PatchFile(content, spec), plan.source.tree.base_manifest, modifications)
    recipe_path = plan.config.recipe_path.resolve()
    recipe_content = writer.add_patch(
        recipe_path.read_bytes(),
        plan.workspace.get_relative_path(plan.config.recipe_path),
        path.name,
    )
    files.write_durably(path, content)
    files.write_durably(recipe_path, recipe_content)
    plan.source.tree.adopt_modifications(modifications)
    print(
        f"saved {format_truncated_list(modifications)} as {plan.workspace.get_relative_path(path)}"
    )


def fold_into_patch(plan: Plan, arguments: Mapping[str, str]) -> None:
    """Merge the local modifications into the recipe's existing patch `arguments["name"]`."""
    store, base = plan.workspace.store, plan.source.tree.base_manifest
    name, patches = _parse_patch_name(arguments), _get_local_patches(plan)
    if name not in patches:
        raise BuildError(
            f"the recipe has no local patch named '{name}'", hint=suggest_name(name, patches)
        )
    target, modifications = patches[name], _select_for_patch(plan, arguments)
    directory = target.spec.directory
    hint = f"Save the modifications as a new patch: doit save:{plan.config.name} name=NAME"
    patchable_files = manifest.add_prefix(manifest.get_subtree(modifications, directory), directory)
    if outside_paths := modifications.keys() - patchable_files.keys():
        raise BuildError(
            f"patch '{name}' applies in {directory}, which does not contain "
            f"{format_truncated_list(outside_paths)}",
            hint=hint,
        )

    input_tree = dict(plan.source.stack.get_tree_before(target))
    output_tree = manifest.apply_changes(dict(input_tree), target.result.value.files)
    for path, file_state in modifications.items():
        merged_state = diffs.merge_file(
            store,
            base.get(path, manifest.ABSENT),
            file_state,
            output_tree.get(path, manifest.ABSENT),
        )
        if merged_state is None:
            raise BuildError(f"a later patch or fixup changes the same part of {path}", hint=hint)
        manifest.apply_changes(output_tree, {path: merged_state})
    expected_tree = manifest.apply_changes(dict(base), modifications)
    if differences := manifest.diff_manifests(
        expected_tree, plan.source.stack.replay_after(target, output_tree)
    ):
        raise BuildError(
            f"later patches or fixups would then change {format_truncated_list(differences)}",
            hint=hint,
        )

    old_files, new_files = (
        manifest.exclude_directories(manifest.get_subtree(tree, directory))
        for tree in (input_tree, output_tree)
    )
    if old_files == new_files:
        raise BuildError(
            f"the local modifications revert all of patch '{name}'",
            hint="Remove the patch from the recipe.",
        )
    # In a series, the modifications join the last commit.
    earlier, description = target.parse_patch(input_tree).split_last_diff()
    parent = dict(old_files)
    if earlier:
        manifest.apply_changes(
            parent, _compute_changes(plan, PatchFile(earlier, target.spec), parent)
        )
    content = (
        earlier + description + diffs.create_patch(store, parent, new_files, target.spec.strip)
    )
    _verify_patch(
        plan,
        PatchFile(content, target.spec),
        old_files,
        manifest.diff_manifests(old_files, new_files),
    )
    patch_path = plan.config.patches_dir / target.spec.patch
    files.write_durably(patch_path.resolve(), content)
    plan.source.tree.adopt_modifications(modifications)
    print(
        f"folded {format_truncated_list(modifications)} "
        f"into {plan.workspace.get_relative_path(patch_path)}"
    )


def discard_modifications(plan: Plan, arguments: Mapping[str, str]) -> None:
    """Revert the local modifications, after saving them as a patch in discarded/."""
    modifications = _store_files(plan, _select_modifications(plan, arguments))
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{files.digest_value(modifications)[:8]}"
    backup_path = plan.workspace.work_dir / "discarded" / f"{name}.patch"
    large = {path: modifications[path] for path in _find_large_files(plan, modifications)}
    small = {path: state for path, state in modifications.items() if path not in large}
    files.write_durably(backup_path, _create_patch(plan, small, allow_missing_blobs=True))
    if copies := {path: state for path, state in large.items() if state}:
        directory = files.create_empty_directory(backup_path.with_name(name))
        plan.workspace.store.check_out_tree(copies, directory)
        print(
            f"{format_truncated_list(copies)} is too large for a patch, and was copied to "
            f"{plan.workspace.get_relative_path(directory)}"
        )
    plan.source.tree.discard_modifications(modifications)
    print(
        f"discarded local modifications to {format_truncated_list(modifications)}; "
        f"a copy is in {plan.workspace.get_relative_path(backup_path)}"
    )


def keep_modifications(plan: Plan, arguments: Mapping[str, str]) -> None:
    """Make the next build resolve conflicts with the recipe in favor of the local modifications."""
    modifications = _select_modifications(plan, arguments)
    plan.source.tree.keep_modifications(modifications)
    print(
        f"the next build keeps local modifications to {format_truncated_list(modifications)} "
        "where the recipe's changes conflict"
    )


def _parse_patch_name(arguments: Mapping[str, str]) -> str:
    try:
        return scalars.validate_name(_remove_patch_suffix(arguments.get("name", "")))
    except ValueError as error:
        raise BuildError(f"name=NAME must be a valid patch name: {error}") from error


def _remove_patch_suffix(file_name: str) -> str:
    return re.sub(r"\.(patch|diff)$", "", file_name)


def _get_local_patches(plan: Plan) -> dict[str, PatchStep]:
    return {
        _remove_patch_suffix(step.path.name): step
        for step in plan.source.stack.transforms
        if isinstance(step, PatchStep) and step.path
    }


def _select_modifications(
    plan: Plan, arguments: Mapping[str, str], *, required: bool = True
) -> manifest.Manifest:
    modifications = plan.source.tree.get_local_modifications()
    source_directory = plan.workspace.get_relative_path(plan.workspace.src_dir)
    if "files" not in arguments:
        if required and not modifications:
            raise BuildError(f"{source_directory} has no local modifications")
        return modifications
    selected_paths = []
    for pattern in arguments["files"].split(","):
        path = pattern.removeprefix(f"{source_directory}/").rstrip("/")
        matches = [path] if path in modifications else globs.select_paths(modifications, [path])
        if not matches:
            raise BuildError(
                f"no local modification matches '{pattern}' in files=",
                hint=f"Modified files: {format_truncated_list(modifications) or 'none'}",
            )
        selected_paths += matches
    return {path: modifications[path] for path in selected_paths}


def _select_for_patch(plan: Plan, arguments: Mapping[str, str]) -> manifest.Manifest:
    modifications = _select_modifications(plan, arguments)
    if paths := _find_large_files(plan, modifications):
        raise BuildError(
            f"{format_truncated_list(paths)} exceeds {diffs.MAX_FILE_BYTES >> 20} MiB, "
            "the limit for a file in a patch",
            hint="Add it to the recipe as a source, or remove it with a fixup. "
            "Select the other files with files=.",
        )
    return _store_files(plan, modifications)


def _store_files(plan: Plan, modifications: manifest.Manifest) -> manifest.Manifest:
    store, root = plan.workspace.store, plan.source.tree.root
    return {path: store.add_file(root / path, state) for path, state in modifications.items()}


def _find_large_files(
    plan: Plan, modifications: manifest.Manifest, max_binary_bytes: int = diffs.MAX_FILE_BYTES
) -> list[str]:
    """Return the paths whose original or modified content is too large to compare."""
    store, tree, paths = plan.workspace.store, plan.source.tree, []
    for path, state in modifications.items():
        original = tree.base_manifest.get(path, manifest.ABSENT)
        size, head = store.get_size(original), store.read_head(original, _BINARY_PROBE_BYTES)
        if manifest.is_file(state):
            with (tree.root / path).open("rb") as stream:
                head += stream.read(_BINARY_PROBE_BYTES)
                size = max(size, os.fstat(stream.fileno()).st_size)
        paths += [path] * (size > (max_binary_bytes if b"\0" in head else diffs.MAX_FILE_BYTES))
    return paths


def _create_patch(
    plan: Plan, modifications: manifest.Manifest, *, allow_missing_blobs: bool = False
) -> bytes:
    store, base = plan.workspace.store, plan.source.tree.base_manifest
    originals = manifest.exclude_directories(
        {path: base[path] for path in modifications.keys() & base.keys()}
    )
    if allow_missing_blobs:  # discard must work even if the content store was deleted
        originals = {path: state for path, state in originals.items() if store.has_blob(state)}
    return diffs.create_patch(store, originals, modifications)


def _compute_changes(plan: Plan, patch: PatchFile, tree: manifest.Manifest) -> manifest.Manifest:
    inputs = manifest.exclude_directories(select_inputs(patch.paths, tree))
    outputs = patch.apply_to(inputs, plan.workspace.store, "the new patch")
    return manifest.diff_manifests(inputs, outputs)


def _verify_patch(
    plan: Plan, patch: PatchFile, tree: manifest.Manifest, expected_changes: manifest.Manifest
) -> None:
    """Raise BuildError unless applying `patch` to `tree` produces exactly `expected_changes`."""
    actual_changes = _compute_changes(plan, patch, tree)
    result = manifest.exclude_directories(manifest.apply_changes(dict(tree), expected_changes))
    for path in manifest.collect_directories(result) & result.keys():
        raise BuildError(
            f"{path} would be both a file and a directory",
            hint=f"Select all modifications to {path} together.",
        )
    if differences := manifest.diff_manifests(expected_changes, actual_changes):
        raise BuildError(
            f"a patch cannot represent the modifications to {format_truncated_list(differences)}",
            hint="Select the other files with files=.",
        )
