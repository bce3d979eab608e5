"""Split a patch file into its diffs, and find what they name and what they cannot carry."""

import codecs
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from doit_mlbuild.execution import process
from doit_mlbuild.support import manifest
from doit_mlbuild.support.errors import BuildError

_HUNK_LINE = b"\n"  # stands for any line of a hunk, and equals no real line
_MAIL_START_PATTERN = re.compile(rb"(?m)^(?=From \S+ .*\d\d:\d\d:\d\d.* \d{4}\r?$)")
_MAIL_ENCODING_PATTERN = re.compile(
    rb"(?im)^Content-(Transfer-Encoding: *(base64|quoted-printable)|Type:.*(multipart/|=flowed))"
)
_DIFF_START_PATTERN = re.compile(
    rb"(?m)^(?:diff |Index: |--- .*\n\+\+\+ |\*\*\* .*\n--- |Binary files .* differ\r?$)"
)
_HUNK_HEADER_PATTERN = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_FILE_HEADER_PATTERN = re.compile(
    rb'(?:---|\+\+\+|\*\*\*|Index:) (?![\d,]+ [*-]{4})("(?:[^"\\]|\\.)*"|[^\t]+)'
)
# What git, diff, Subversion and Mercurial print in place of a change that they do not record.
_OMISSION_PATTERN = re.compile(
    rb"(Binary files|Files|Symbolic links) .* and (?!/dev/null ).* differ"
    rb"|Submodule .* \w+\.{2,3}\w+.*|diff --(cc|combined) .*"
    rb"|File .* is a .* while file .*|Cannot display: .*|Binary file .* has changed"
)
_OTHER_HUNK_PATTERN = re.compile(rb"\*{15}|\d+(,\d+)?[acd]\d+(,\d+)?$")
_SEPARATOR_PATTERN = re.compile(rb"(?m)^(?:(---\r?$)|diff --git |--- |@@ )")
_HINTS_BY_PATTERN = {
    rb"\A(\x1f\x8b|BZh|\xfd7zXZ)": "It is compressed. Decompress it into patches/.",
    rb"\x1b\[": "It has color codes. Create it with --no-color.",
    rb"(?i)<html": "It is an HTML page. Use the URL of the raw patch.",
}
_SUBMODULE_PATTERN = re.compile(rb"(index \S+|(new|deleted) file mode) 160000")


class Diff:
    """The changes of one mail, or of a whole patch file that is not a mailbox."""

    def __init__(self, description: bytes, text: bytes) -> None:
        self.description = description  # all that precedes it, back to the previous diff
        # Some editors strip the final newline, and GNU patch ignores an unterminated line.
        self.text = text.removesuffix(b"\n") + b"\n"
        self.has_context_free_hunk = False
        self._stray_lines: list[bytes] = []  # of hunks, where the tools would skip them
        self._header_lines = list(self._iterate_header_lines())

    @cached_property
    def line_ending_variants(self) -> list[bytes]:
        """The text with and without CRs, most likely first."""
        variants = list(dict.fromkeys([self.text, self.text.replace(b"\r\n", b"\n")]))
        return variants[::-1] if _has_crlf_header(self.text) else variants

    @property
    def has_non_unified_hunk(self) -> bool:
        """True if it has a hunk in diff's context or normal format."""
        return any(map(_OTHER_HUNK_PATTERN.match, self._header_lines))

    @property
    def skipped_files(self) -> list[str]:
        """What `diff -r` names without content. Most such files are leftovers of a build."""
        lines = map(os.fsdecode, self._header_lines)
        return [
            m[1] + "/" + m[2] for line in lines if (m := re.fullmatch("Only in (.*): (.*)", line))
        ]

    @property
    def is_binary(self) -> bool:
        return any(
            x.startswith((b"GIT binary patch", b"Binary files ")) for x in self._header_lines
        )

    def reject_omissions(self) -> None:
        """Raise BuildError for a change that git and GNU patch would skip, and report success."""
        for line in self._stray_lines:
            raise BuildError(
                f"the patch has a line outside its hunks: {os.fsdecode(line[:200])}",
                hint="Nothing was applied. The line counts in the previous @@ header do not match "
                "its hunk, or text separates two hunks.",
            )
        section = ""
        for line in self._header_lines:
            if line.startswith((b"diff ", b"Index: ")):
                section = os.fsdecode(line)
            elif _OMISSION_PATTERN.fullmatch(line):
                name = f" ({section})" if line.startswith(b"Cannot") else ""  # which names no file
                raise BuildError(
                    f"the patch omits the content of a change: {os.fsdecode(line)}{name}",
                    hint="Nothing was applied. Create the patch with 'git diff --binary', or "
                    "delete that file's lines from it.",
                )
            elif _SUBMODULE_PATTERN.fullmatch(line):
                raise BuildError(
                    f"the patch changes a submodule's commit: {section}",
                    hint="Nothing was applied. Delete those lines from the patch, and give the "
                    "commit under the source's 'override'.",
                )

    def iterate_paths(self, strip_count: int) -> Iterator[str]:
        """Yield each path that git or GNU patch may read or write."""
        command = ["git", "--git-dir=/nonexistent", "apply", f"-p{strip_count}", "--numstat", "-z"]
        for direction in ([], ["--reverse"]):  # a rename is listed only by its new name
            result = process.run_command(
                [*command, *direction], stdin=self.line_ending_variants[0], check=False
            )
            for row in os.fsdecode(result.stdout).split("\0")[:-1]:
                yield _normalize_path(row.split("\t", 2)[2])
        for match in filter(None, map(_FILE_HEADER_PATTERN.match, self._header_lines)):
            # Without a tab, a space may be part of the path or may precede a timestamp.
            names = [match[1]] if b'"' in match[1] else [match[1].rstrip(), match[1].split(b" ")[0]]
            for path in (_unquote_path(name) for name in names if name != b"/dev/null"):
                parts = re.split("/+", path, maxsplit=strip_count) if strip_count else [path]
                if len(parts) > strip_count and not (
                    match[0].startswith(b"Index") and manifest.escapes_root(parts[-1])
                ):
                    yield _normalize_path(parts[-1])

    def _iterate_header_lines(self) -> Iterator[bytes]:
        """Yield the lines outside unified hunks, and record the hunks' properties."""
        old_remaining = new_remaining = 0
        lacks_context, previous_line = False, b""
        for line in self.text.split(b"\n"):
            if old_remaining > 0 or new_remaining > 0:
                old_remaining -= not line.startswith((b"+", b"\\"))
                new_remaining -= not line.startswith((b"-", b"\\"))
                lacks_context &= line.startswith((b"+", b"-", b"\\"))
                previous_line = _HUNK_LINE
                continue
            self.has_context_free_hunk |= lacks_context
            if header := _HUNK_HEADER_PATTERN.match(line):
                if not previous_line.startswith((_HUNK_LINE, b"+++ ", b"\\")):
                    self._stray_lines.append(line)
                old_remaining, new_remaining = int(header[2] or 1), int(header[3] or 1)
                lacks_context = header[1] != b"0"
            else:
                if previous_line == _HUNK_LINE and re.match(rb"\+(?!\+\+ )|-[^-]", line):
                    self._stray_lines.append(line)
                yield line.removesuffix(b"\r")
            previous_line = line


def split_patch(content: bytes) -> list[Diff]:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    description, diffs = b"", []
    for message in map(
        _decode_mail, _MAIL_START_PATTERN.split(content.removeprefix(codecs.BOM_UTF8))
    ):
        # A commit message, which ends with ---, may quote anything.
        separator = _SEPARATOR_PATTERN.search(message) if message.startswith(b"From") else None
        start = _DIFF_START_PATTERN.search(
            message, separator.start() if separator and separator[1] else 0
        )
        description += message[: start.start()] if start else message
        if start:
            diffs.append(Diff(description, message[start.start() :]))
            description = b""
    if not diffs:
        hints = (hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.search(pattern, content))
        raise BuildError("the patch file contains no diff", hint=next(hints, ""))
    return diffs


def _decode_mail(message: bytes) -> bytes:
    """Return `message` as plain text, if its headers declare a MIME encoding."""
    if not _MAIL_ENCODING_PATTERN.search(re.split(rb"\n\r?\n", message, maxsplit=1)[0]):
        return message
    with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
        command = ["git", "--git-dir=/nonexistent", "mailinfo", "body", "diff"]
        stdin = message.replace(b"\r\n", b"\n") if _has_crlf_header(message) else message
        headers = process.run_command(command, cwd=Path(directory), stdin=stdin).stdout
        # The first line keeps it a message of a mailbox.
        headers = b"".join(re.findall(rb"\AFrom .*\n", stdin)) + headers
        return headers + b"".join(Path(directory, name).read_bytes() for name in ("body", "diff"))


def _has_crlf_header(text: bytes) -> bool:
    """A header has no CR of its own, so one shows that the whole text was converted."""
    return text.partition(b"\n")[0].endswith(b"\r")


def _normalize_path(path: str) -> str:
    return path if manifest.escapes_root(path) else manifest.join_path(".", path)


def _unquote_path(raw_path: bytes) -> str:
    return os.fsdecode(
        codecs.escape_decode(raw_path[1:-1])[0] if raw_path[:1] == b'"' else raw_path
    )
