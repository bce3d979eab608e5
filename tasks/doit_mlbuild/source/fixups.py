"""Select the input files of each kind of fixup, and compute its output files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution import process
from doit_mlbuild.recipe import placeholders
from doit_mlbuild.recipe.model import Append, Copy, Fixup, Remove, Replace, Run, Sed, Write
from doit_mlbuild.source.overlay import transform_files
from doit_mlbuild.support import console, files, globs, manifest
from doit_mlbuild.support.errors import BuildError, attach_location
from doit_mlbuild.support.manifest import Manifest

_MAX_FILES_PER_COMMAND = 1000


def get_kind(fixup: Fixup) -> str:
    return type(fixup).__name__.lower()


def get_path_patterns(fixup: Fixup) -> tuple[str, ...]:
    """Return the paths or glob patterns of the files that `fixup` modifies."""
    match fixup:
        case Write():
            return (fixup.write,)
        case Copy():
            return (fixup.to,)
        case Remove():
            return fixup.remove
        case _:
            return fixup.files


def select_inputs(fixup: Fixup, tree: Manifest) -> Manifest:
    match fixup:
        case Write():
            return manifest.copy_subtree(tree, fixup.write, fixup.write)
        case Copy():
            source_files = manifest.copy_subtree(tree, fixup.copy, fixup.copy)
            return source_files | manifest.copy_subtree(tree, fixup.to, fixup.to)
        case Remove() | Run():
            return {path: tree[path] for path in globs.select_paths(tree, get_path_patterns(fixup))}
        case _:
            matches = globs.select_paths(tree, fixup.files)
            return {path: tree[path] for path in matches if manifest.is_file(tree[path])}


def apply_fixup(
    fixup: Fixup, inputs: Manifest, store: ContentStore, runner: CommandRunner
) -> Manifest:
    match fixup:
        case Sed():
            return transform_files(inputs, store, lambda cwd: _run_sed(fixup, list(inputs), cwd))
        case Replace():
            old, new = _encode_text(fixup.replace), _encode_text(fixup.replacement)
            return _rewrite_contents(inputs, store, lambda content: content.replace(old, new))
        case Append():
            return _rewrite_contents(
                inputs,
                store,
                lambda content: (
                    _terminate_line(content) + _terminate_line(_encode_text(fixup.append))
                ),
            )
        case Write():
            return {
                fixup.write: store.add_bytes(_encode_text(fixup.text), executable=fixup.executable)
            }
        case Copy():
            if fixup.copy in inputs and manifest.get_subtree(inputs, fixup.to):
                raise BuildError(
                    f"the destination '{fixup.to}' is a directory",
                    hint="Set 'to' to the copy's full path, including its file name.",
                )
            return inputs | manifest.copy_subtree(inputs, fixup.copy, fixup.to)
        case Remove():
            return {}
        case Run():
            return _run_script(fixup, inputs, store, runner)


def _run_script(
    fixup: Run, inputs: Manifest, store: ContentStore, runner: CommandRunner
) -> Manifest:
    script = _encode_text(fixup.run).decode()
    env = process.get_minimal_environment() | {"PATH": process.get_caller_path()}
    try:
        return transform_files(inputs, store, lambda cwd: runner.run_script(script, cwd, env))
    except BuildError:
        # The script's own directory is temporary, and it may have changed the files there.
        store.check_out_tree(inputs, directory := runner.create_scratch_directory("files"))
        runner.write_debug_shell(directory, directory)
        raise


def check_syntax(fixup: Fixup) -> None:
    with attach_location(fixup.location):
        if isinstance(fixup, Sed):
            process.run_command([*_create_sed_command(fixup.sed), "--quiet"])
        elif isinstance(fixup, Run):
            process.check_script_syntax(fixup.run)


def _encode_text(text: str) -> bytes:
    for line in text.split("\n"):
        if (display_line := placeholders.format_placeholders(line)) != line:
            raise BuildError(
                f"fixup text contains a path placeholder in '{display_line.strip()}'; "
                "file contents must not depend on absolute paths",
                hint="Pass the directory through build.cmake.defines or build.env.",
            )
    return text.encode()


def _terminate_line(content: bytes) -> bytes:
    return content if not content or content.endswith(b"\n") else content + b"\n"


def _rewrite_contents(
    inputs: Manifest, store: ContentStore, transform_content: Callable[[bytes], bytes]
) -> Manifest:
    return {
        path: store.add_bytes(
            transform_content(store.read_blob(file_state)),
            executable=manifest.is_executable(file_state),
        )
        for path, file_state in inputs.items()
    }


def _create_sed_command(expressions: Sequence[str]) -> list[str]:
    # --sandbox rejects sed's r, w and e commands, whose inputs and outputs would be untracked.
    options = (f"--expression={os.fsdecode(_encode_text(each))}" for each in expressions)
    return ["sed", "--sandbox", *options]


def _run_sed(fixup: Sed, paths: list[str], directory: Path) -> None:
    starts = range(0, len(paths), _MAX_FILES_PER_COMMAND)
    batches = [paths[start : start + _MAX_FILES_PER_COMMAND] for start in starts]

    def digest_output(expressions: Sequence[str]) -> list[object]:
        command = [*_create_sed_command(expressions), "--separate", "--"]
        results = (process.run_command([*command, *b], cwd=directory, check=False) for b in batches)
        return [(each.returncode, files.digest_bytes(each.stdout)) for each in results]

    # The expressions form one script, so one has no effect if the script gives the same without it.
    if len(fixup.sed) > 1 and not fixup.optional and (output := digest_output(fixup.sed)):
        expressions = list(fixup.sed)
        for index, expression in reversed(list(enumerate(fixup.sed))):
            is_command = expression.strip()[:1] not in ("", "#")
            if (
                is_command
                and digest_output(expressions[:index] + expressions[index + 1 :]) == output
            ):
                del expressions[index]  # so that one of two equal expressions stays
                notice = f"the sed expression '{expression}' changes nothing"
                console.log_notice(f"{fixup.location}: {notice}")
    for batch in batches:
        process.run_command(
            [*_create_sed_command(fixup.sed), "--in-place", "--", *batch], cwd=directory
        )
