"""Digests that do not depend on the locations of the project, the cache and the venv."""

import os
import re
from typing import Any

from doit_mlbuild.engine.inputs import VENV_PREFIX
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.support import files, manifest


def compute_relocatable_digest(workspace: Workspace, value: Any) -> str:
    return files.digest_bytes(_normalize_paths(workspace, files.encode_json(value, sort_keys=True)))


def compute_configuration_digest(workspace: Workspace, generated_files: manifest.Manifest) -> str:
    """Return a digest of the files that configure generated in the build directory."""
    digests = {
        path: files.digest_bytes(
            _normalize_paths(workspace, (workspace.build_dir / path).read_bytes())
        )
        for path, state in generated_files.items()
        if manifest.is_file(state) and not path.endswith(".log")
    }
    return files.digest_value(digests)


def _normalize_paths(workspace: Workspace, text: bytes) -> bytes:
    venv = VENV_PREFIX.removesuffix("/")
    directories = {b"<cache>": workspace.cache_dir, b"<project>": workspace.root, b"<venv>": venv}
    for name, directory in sorted(directories.items(), key=lambda pair: -len(str(pair[1]))):
        text = text.replace(os.fsencode(f"{directory}/"), name + b"/")
    return re.sub(rb"/lib//+", b"/lib", text)  # a toolchain's run path is padded to a fixed length
