"""A source or a tool, as listed in a software bill of materials."""

from typing import NamedTuple


class Component(NamedTuple):
    name: str
    version: str = ""
    origin: str = ""  # a URL, path or package specification
    hashes: dict[str, str] = {}  # hex digests by algorithm name  # noqa: RUF012
