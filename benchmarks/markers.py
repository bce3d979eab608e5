"""Random marker strings, which cause cache misses and show that an edit reached the output."""

import difflib
import os
import re
import subprocess
from pathlib import Path

_MARKER_PATTERN = re.compile(r"MARK[0-9a-f]{12}")
_MARKER_CODE = """
__attribute__((constructor)) static void {0}(void) {{
  static const char *volatile marker;
  marker = "{0}";
  (void)marker;
}}
"""


def create_marker() -> str:
    return f"MARK{os.urandom(6).hex()}"


def create_marker_patch(path: str, text: str) -> str:
    patched_text = text + _MARKER_CODE.format(create_marker())
    lines = (version.splitlines(keepends=True) for version in (text, patched_text))
    return "".join(difflib.unified_diff(next(lines), next(lines), f"a/{path}", f"b/{path}"))


def append_marker(file: Path) -> str:
    with file.open("a") as stream:
        stream.write(_MARKER_CODE.format(marker := create_marker()))
    return marker


def replace_marker(file: Path) -> str:
    """Replace the marker in `file` with a new one, and return the new marker."""
    marker = create_marker()
    text, match_count = _MARKER_PATTERN.subn(marker, file.read_text())
    assert match_count, f"{file} has no marker"
    file.write_text(text)
    return marker


def read_marker(file: Path) -> str:
    return str(_MARKER_PATTERN.findall(file.read_text())[0])


def contains_marker(output_path: Path, marker: str) -> bool:
    extract_command = {
        ".so": 'cat "$0"',
        ".conda": """bsdtar -xOf "$0" 'pkg-*' | bsdtar -cf - @-""",
    }.get(output_path.suffix, 'bsdtar -cf - "@$0"')
    result = subprocess.run(
        ["sh", "-c", f'{extract_command} | grep -ac "$1"', output_path, marker], capture_output=True
    )
    return int(result.stdout) > 0
