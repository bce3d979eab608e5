"""Run a patch or fixup on a copy of its input files, and compute the resulting changes."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.recipe.model import FixupBase, Remove, Transformation
from doit_mlbuild.support import manifest
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.manifest import Manifest, exclude_directories
from doit_mlbuild.support.stat_index import StatIndex


def compute_overlay(spec: Transformation, inputs: Manifest, outputs: Manifest) -> Manifest:
    """Return the changes from `inputs` to `outputs`, with paths prefixed by `spec.directory`.

    Raise BuildError if there are none, unless `spec` is an optional fixup.
    """
    changes = manifest.diff_manifests(
        manifest.exclude_directories(inputs), manifest.exclude_directories(outputs)
    )
    if isinstance(spec, Remove):
        changes = dict.fromkeys(inputs, manifest.ABSENT)
    if not changes and not (isinstance(spec, FixupBase) and spec.optional):
        hint = (
            "Correct it, remove it, or set 'optional: true'." if isinstance(spec, FixupBase) else ""
        )
        raise BuildError(f"it {'changes nothing' if inputs else 'matches no file'}", hint=hint)
    return manifest.add_prefix(changes, spec.directory)


def transform_files(
    inputs: Manifest, store: ContentStore, run_tool: Callable[[Path], object]
) -> Manifest:
    """Check out `inputs` into a temporary directory, and call `run_tool` with its path.

    Add the directory's resulting files to `store`, and return their manifest.
    """
    with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory_name:
        directory = Path(directory_name)
        store.check_out_tree(inputs, directory)
        run_tool(directory)
        outputs = exclude_directories(StatIndex(directory).scan_tree())
        return {path: store.add_file(directory / path, outputs[path]) for path in outputs}
