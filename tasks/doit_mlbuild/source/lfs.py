"""Git LFS pointers: small text files that stand for content on an LFS server."""

import re
from typing import NamedTuple

POINTER_PREFIX = b"version https://git-lfs.github.com/spec/v1"
MAX_POINTER_BYTES = 1024
_POINTER_PATTERN = re.compile(
    re.escape(POINTER_PREFIX) + rb"\r?\noid sha256:([0-9a-f]{64})\r?\nsize (\d+)\s*"
)


class Pointer(NamedTuple):
    sha256: str
    size_bytes: int


def parse_pointer(content: bytes) -> Pointer | None:
    match = _POINTER_PATTERN.fullmatch(content)
    return Pointer(match[1].decode(), int(match[2])) if match else None
