"""Path placeholders: paths that a recipe can reference before their values are known.

`${{ build_dir }}` and the other NAMES expand to placeholders, which are resolved to paths only when
a step runs. Step keys therefore do not depend on the project's absolute path.
"""

import re
import shlex
from collections.abc import Mapping

NAMES = ("src_dir", "build_dir", "toolchain_dir", "python")
_PLACEHOLDER_PATTERN = re.compile("\ue000(\\w+)\ue001")


def make_placeholder(name: str) -> str:
    return f"\ue000{name}\ue001"


def resolve_placeholders(text: str, paths: Mapping[str, str]) -> str:
    return _PLACEHOLDER_PATTERN.sub(lambda match: paths[match[1]], text)


def format_placeholders(text: str) -> str:
    return _PLACEHOLDER_PATTERN.sub(r"${{ \1 }}", text)


def convert_to_shell_variables(script: str) -> str:
    """Return `script` with placeholders as variables, so that the shell never parses a path."""
    return _PLACEHOLDER_PATTERN.sub(lambda match: f"${{{match[1].upper()}}}", script)


def quote_shell_word(text: str) -> str:
    """Return `text` quoted as one shell word, with its placeholders in double quotes."""
    parts = _PLACEHOLDER_PATTERN.split(text)
    return "".join(
        f'"{make_placeholder(part)}"' if index % 2 else shlex.quote(part)
        for index, part in enumerate(parts)
    )


def split_placeholder(path: str) -> tuple[str | None, str]:
    """Return the name of the placeholder that starts `path`, or None, and the remaining path."""
    if match := _PLACEHOLDER_PATTERN.match(path):
        return match[1], path[match.end() :].lstrip("/") or "."
    return None, path
