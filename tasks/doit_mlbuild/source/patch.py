"""Apply a patch to a temporary copy of the files that it names.

git defines the result of every diff that it accepts. GNU patch gets the others: context diffs, and
hunks that need fuzz.
"""

import re
import tempfile
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.execution import process
from doit_mlbuild.recipe.model import Patch
from doit_mlbuild.source import git
from doit_mlbuild.source.overlay import transform_files
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError

if TYPE_CHECKING:
    from doit_mlbuild.source.patch_text import Diff

MAX_PATCH_BYTES = 1000 << 20  # git apply refuses more than 1023 MiB
_MAX_DISPLAYED_LINES = 40
_HUNK_PATTERN = re.compile(rb"(?m)^@@ .*\n(?:(?!--- .*\n\+\+\+ )(?:[ +\\-].*|\r?)\n)*")


class _RejectedDiffError(Exception):
    def __init__(self, diff: "Diff", output: str) -> None:
        self.diff, self.output = diff, output


def select_inputs(paths: Collection[str], tree: manifest.Manifest) -> manifest.Manifest:
    """Return the files of `tree` that a patch which names `paths` reads."""
    directories = manifest.collect_directories(paths)
    # A file that the patch itself replaces with a directory is not a path conflict.
    parents = {path: tree[path] for path in directories.difference(paths) if path in tree}
    if escape := manifest.find_escape(parents, paths):
        raise BuildError(f"refused: {escape}")
    for path in (path for path in paths if ".git" in path.split("/")):
        raise BuildError(f"refused: '{path}' is inside a repository's metadata")
    attributes = [".gitattributes", *(f"{each}/.gitattributes" for each in directories)]
    return {path: tree[path] for path in sorted({*paths, *attributes}) if path in tree}


class PatchFile:
    def __init__(self, content: bytes, spec: Patch) -> None:
        from doit_mlbuild.source.patch_text import split_patch  # which a no-op does not need

        self._content, self._spec = content, spec
        self._diffs = split_patch(content)

    @cached_property
    def paths(self) -> list[str]:
        return sorted({p for diff in self._diffs for p in diff.iterate_paths(self._spec.strip)})

    @property
    def skipped_files(self) -> list[str]:
        return [path for diff in self._diffs for path in diff.skipped_files]

    def split_last_diff(self) -> tuple[bytes, bytes]:
        """Return the text of the earlier commits, if any, and the last one's description."""
        *earlier, last = self._diffs
        return b"".join(diff.description + diff.text for diff in earlier), last.description

    def apply_to(
        self, inputs: manifest.Manifest, store: ContentStore, display_name: str
    ) -> manifest.Manifest:
        for diff in self._diffs:
            diff.reject_omissions()
        try:
            return transform_files(inputs, store, self._apply_diffs)
        except _RejectedDiffError as error:
            hint = "The source already contains this change. Remove the patch from the recipe."
            if not self._can_apply_with("--reverse", inputs, store):
                lines = [
                    *_format_excerpt(error.output),
                    *self._format_failed_hunk(error, display_name),
                    self._diagnose_failure(error.output, inputs, store),
                ]
                hint = "\n".join(lines)
            raise BuildError("the patch does not apply", hint=hint) from None

    def _apply_diffs(self, directory: Path, *options: str) -> None:
        options += (
            f"-p{self._spec.strip}",
            *["--ignore-whitespace"] * self._spec.ignore_whitespace,
        )
        git_options = [each for each in options if not each.startswith("--fuzz")]
        command = ["patch", f"--fuzz={self._spec.fuzz}", "--batch", "--forward", "--get=0"]
        command += ["--no-backup-if-mismatch", "--reject-file=-", *options]
        for diff in self._diffs[:: -1 if "--reverse" in options else 1]:
            # git would skip the context format's hunks, and GNU patch the binary ones.
            failure = (
                "" if diff.has_non_unified_hunk else _apply_with_git(diff, directory, git_options)
            )
            if failure is None:
                continue
            if diff.is_binary:
                raise _RejectedDiffError(diff, failure)
            result = process.run_command(command, cwd=directory, stdin=diff.text, check=False)
            if result.returncode:
                raise _RejectedDiffError(diff, process.decode_output(result) or failure)

    def _can_apply_with(self, option: str, inputs: manifest.Manifest, store: ContentStore) -> bool:
        with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
            store.check_out_tree(inputs, Path(directory))
            try:
                self._apply_diffs(Path(directory), option)
            except _RejectedDiffError:
                return False
        return True

    def _diagnose_failure(self, output: str, inputs: manifest.Manifest, store: ContentStore) -> str:
        if re.search("malformed patch|corrupt patch|unexpected end", output):
            return (
                "A hunk's line counts do not match its @@ header. "
                "To change a patch, edit the work tree and run 'doit fold'."
            )
        if "previously applied" in output:
            return "The source may already contain part of this change."
        if "find file to patch" in output:
            return "Check the patch's paths against 'strip' and 'in'."
        if "full index line" in output:
            return "Create the patch with 'git diff --binary'."
        if self._can_apply_with("--ignore-whitespace", inputs, store):
            return (
                "The patch differs from the source only in whitespace, which an editor may have "
                "changed.\nIf the difference is intended, set 'ignore_whitespace: true'."
            )
        if self._can_apply_with("--fuzz=2", inputs, store):
            return (
                "The context lines have changed. The patch applies with 'fuzz: 2'; "
                "check that it then modifies the intended lines."
            )
        return (
            "To recreate the patch, remove it from the recipe, build, edit the work tree "
            "and run 'doit save'."
        )

    def _format_failed_hunk(self, error: _RejectedDiffError, display_name: str) -> list[str]:
        """Return the location and lines of the first hunk that GNU patch reports as failed."""
        output, text = error.output, error.diff.text
        if not (failure := re.search(r"^Hunk #(\d+) FAILED", output, re.MULTILINE)):
            return []
        file_index = len(re.findall(r"(?m)^patching ", output[: failure.start()])) - 1
        offsets = [m.start() for m in re.finditer(rb"(?m)^--- .*\n\+\+\+ .*\n@@ ", text)]
        offset = offsets[file_index] if 0 <= file_index < len(offsets) else len(text)
        # GNU patch numbers each file's hunks from 1.
        if not (hunks := list(_HUNK_PATTERN.finditer(text, offset))[int(failure[1]) - 1 :]):
            return []
        if (start := self._content.find(text[:-1])) >= 0:  # unless the mail is encoded
            line_number = self._content.count(b"\n", 0, start + hunks[0].start()) + 1
            display_name += f":{line_number}"
        return [
            f"{display_name}: this hunk does not match the source:",
            *_format_excerpt(hunks[0][0].decode(errors="replace")),
        ]


def _apply_with_git(diff: "Diff", directory: Path, options: list[str]) -> str | None:
    """Apply `diff` in `directory`, or change nothing and return git's error."""
    # Without this option, git takes a hunk that has no context for the end of the file.
    options = ["--whitespace=nowarn", *options, *["--unidiff-zero"] * diff.has_context_free_hunk]
    failures = []
    with git.open_temporary_repository() as (command, git_directory):
        # The diff may be of the files' bytes, or of their form in git, before .gitattributes.
        for overrides in (b"* -text -eol -ident -working-tree-encoding\n", b""):
            files.write_bytes(git_directory / "info/attributes", overrides)
            for text in diff.line_ending_variants:
                result = process.run_command(
                    [*command, "--work-tree=.", "apply", *options],
                    cwd=directory,
                    stdin=text,
                    check=False,
                )
                if not result.returncode:
                    return None
                failures.append(process.decode_output(result))
    return failures[0]


def _format_excerpt(text: str) -> list[str]:
    return [f"  {line}" for line in text.splitlines()[:_MAX_DISPLAYED_LINES]]
