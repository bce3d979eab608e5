"""Glob patterns: `*`, `?` and `[...]` match within a path component, `**` across components.

A pattern that matches a directory also matches every path under it.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache

_TOKEN_PATTERN = re.compile(r"\*\*/|\*\*|\*|\?|\[!?[^\]/]+\]|.", re.DOTALL)
_WILDCARD_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def _translate_token(token: str) -> str:
    if token in _WILDCARD_REGEXES or len(token) == 1:
        return _WILDCARD_REGEXES.get(token) or re.escape(token)
    characters = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{characters}]" if token[1] == "!" else f"[{characters}]"


@cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    regex = "".join(map(_translate_token, _TOKEN_PATTERN.findall(pattern)))
    return re.compile(rf"{regex}(?:/.*)?\Z", re.DOTALL)


def select_paths(paths: Collection[str], patterns: Iterable[str]) -> list[str]:
    regex = "|".join(compile_pattern(pattern).pattern for pattern in patterns)
    return sorted(set(filter(re.compile(regex, re.DOTALL).match, paths))) if regex else []


def can_match_under(pattern: str, directory: str) -> bool:
    for pattern_component, path_component in zip(
        pattern.split("/"), directory.split("/"), strict=False
    ):
        if "**" in pattern_component:
            return bool(
                compile_pattern(pattern_component.partition("**")[0] + "*").match(path_component)
            )
        if not compile_pattern(pattern_component).match(path_component):
            return False
    return True
