"""The user-facing exception type, and helpers that format error messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from doit_mlbuild.support.secrets import redact_secrets


class Location(NamedTuple):
    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class BuildError(Exception):
    """A failure that the user can act on. It is printed without a traceback."""

    def __init__(self, message: str, location: Location | None = None, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.hint = hint

    def __str__(self) -> str:
        prefix = f"{self.location}: " if self.location else ""
        return redact_secrets(f"{prefix}{self.message}" + (f"\n{self.hint}" if self.hint else ""))


@contextmanager
def attach_location(location: Location) -> Iterator[None]:
    """Set `location` on a BuildError that the block raises without a source location."""
    try:
        yield
    except BuildError as error:
        error.location = error.location or location
        raise


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    import difflib

    choices = sorted(valid_names)
    if close_matches := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else ""


def format_truncated_list(items: Iterable[str], limit: int = 5) -> str:
    """Return the first `limit` sorted `items`, comma-separated, and a count of the remainder."""
    names = sorted(items)
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
