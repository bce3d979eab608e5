"""Configure from scratch, but preserve object files and the mtimes of unchanged generated files.

CMake retains cache entries and generated files that the project no longer defines. The previous
configure's outputs are therefore deleted first, and each file that is regenerated with identical
content has its mtime restored.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from doit_mlbuild.backends.build_directory import BuildDirectory
from doit_mlbuild.support import files
from doit_mlbuild.support.manifest import exclude_directories, is_file

_STATE_FILE = "configured.json"


class ConfigureState(Struct):
    generated_files: dict[str, tuple[str, int]] = {}  # path: (file state, mtime)
    # Set while CMake runs, so that after an interruption every other file counts as generated.
    preexisting_files: list[str] | None = None


def load_state(build_directory: BuildDirectory) -> ConfigureState:
    state_path = build_directory.state_directory / _STATE_FILE
    return files.load_record(state_path, ConfigureState) or ConfigureState(preexisting_files=[])


@contextmanager
def configure_from_scratch(build_directory: BuildDirectory) -> Iterator[None]:
    root, state = build_directory.root, load_state(build_directory)
    old_manifest = dict(build_directory.current_manifest)
    existing_files = exclude_directories(old_manifest).keys()
    preserved_files = (
        existing_files - state.generated_files.keys()
        if state.preexisting_files is None
        else existing_files & set(state.preexisting_files)
    )
    state.preexisting_files = sorted(preserved_files)
    files.save_record(build_directory.state_directory / _STATE_FILE, state)
    for path in existing_files - preserved_files:
        files.remove_path(root / path)
        files.remove_empty_parents(root, path)
    # CMake runs `ninja -t restat`, after which the log would show edges as rebuilt.
    log_path = root / ".ninja_log"
    build_log = log_path.read_bytes() if log_path.exists() else None
    try:
        yield
    finally:
        if build_log:
            files.write_bytes(log_path, build_log)
        build_directory.invalidate_manifest()

    new_state = ConfigureState()
    for path in exclude_directories(build_directory.current_manifest).keys() - preserved_files:
        file_state = build_directory.current_manifest[path]
        old_file_state, old_mtime = state.generated_files.get(path, ("", 0))
        if file_state == old_file_state and is_file(file_state):
            os.utime(root / path, ns=(old_mtime, old_mtime))
        new_state.generated_files[path] = (file_state, os.lstat(root / path).st_mtime_ns)
    build_directory.record_changes(old_manifest)
    files.save_record(build_directory.state_directory / _STATE_FILE, new_state)
