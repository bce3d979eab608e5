"""The scalar types of a recipe, each annotated with functions that validate and normalize it."""

import posixpath
import re
from collections.abc import Callable
from typing import Annotated

from doit_mlbuild.recipe import placeholders
from doit_mlbuild.support import globs, units
from doit_mlbuild.support.manifest import escapes_root

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}"

RELATION_PATTERN = r"([\w@/][\w@.+/()-]*)(?: *(<=|>=|<|>|=) *([\w.:+~-]+))?"


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("expected a non-negative integer")
    return int(text)


def make_pattern_validator(pattern: str, expected: str) -> Callable[[str], str]:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return validate_text


def _parse_relative_path(text: str) -> str:
    if not text or escapes_root(text) or placeholders.split_placeholder(text)[0]:
        raise ValueError("expected a relative path that stays inside its base directory")
    return posixpath.normpath(text)


def _parse_glob_pattern(text: str) -> str:
    pattern = _parse_relative_path(text)
    try:
        if "[" in pattern:  # only a character class can be invalid
            globs.compile_pattern(pattern)
    except re.error as error:
        raise ValueError(f"not a valid pattern: {error.msg}") from error
    return "**" if pattern == "." else pattern


def _parse_built_path(text: str) -> str:
    placeholder, path = placeholders.split_placeholder(text)
    if placeholder not in (None, "src_dir", "build_dir"):
        raise ValueError("expected a path in the source tree or under ${{ build_dir }}")
    return f"{placeholders.make_placeholder(placeholder or 'src_dir')}/{_parse_relative_path(path)}"


def _validate_entry_pattern(text: str) -> str:
    try:
        group_names = re.compile(text).groupindex.keys()
    except re.error as error:
        raise ValueError(f"not a valid regular expression: {error.msg}") from error
    if group_names - {"checksum"} != {"name", "url"}:
        raise ValueError("expected the groups (?P<name>), (?P<url>) and optionally (?P<checksum>)")
    return text


validate_name = make_pattern_validator(NAME_PATTERN, "a name of letters, digits and . _ + -")
validate_url = make_pattern_validator(
    r"(?i)https?://[^\s/]+(/.*)?|file://.+", "an http://, https:// or file:// URL"
)

Name = Annotated[str, validate_name]
Identifier = Annotated[
    str, make_pattern_validator(r"[A-Za-z_][A-Za-z0-9_]*", "letters, digits and _")
]
Version = Annotated[
    str, make_pattern_validator(r"[A-Za-z0-9][A-Za-z0-9._+~-]*", "a version such as 1.10")
]
Sha1 = Annotated[str, str.lower, make_pattern_validator(r"[0-9a-f]{40}", "40 hexadecimal digits")]
Sha256 = Annotated[str, str.lower, make_pattern_validator(r"[0-9a-f]{64}", "64 hexadecimal digits")]
Sha512 = Annotated[
    str, str.lower, make_pattern_validator(r"[0-9a-f]{128}", "128 hexadecimal digits")
]
Url = Annotated[str, validate_url]
GitUrl = Annotated[str, make_pattern_validator(r"[^-\s].*", "a URL or a path")]
GitRef = Annotated[
    str, make_pattern_validator(r"[^-\s:^~*?\[][^\s:^~*?\[]*", "the name of a tag or branch")
]
Commit = Annotated[
    str, str.lower, make_pattern_validator(r"[0-9a-f]{7,40}", "7 to 40 hexadecimal digits")
]
EntryPattern = Annotated[str, _validate_entry_pattern]
Relation = Annotated[
    str, make_pattern_validator(RELATION_PATTERN, "a package name, as in zlib or zlib>=1.2")
]
FileName = Annotated[
    str, make_pattern_validator(r"(?!\.\.?$)[^/]+", "a file name with no directory")
]
Size = Annotated[int, units.parse_size]
RelativePath = Annotated[str, _parse_relative_path]
Pattern = Annotated[str, _parse_glob_pattern]
BuiltPath = Annotated[str, _parse_built_path]
