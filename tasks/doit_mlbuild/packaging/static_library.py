"""Make a static library reproducible, as `ar D` would. conda-forge's ar does not by default."""

import os
from pathlib import Path

from doit_mlbuild.packaging import elf

MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60
_OWNERSHIP_FIELDS = slice(16, 40)  # the mtime, user and group
_SIZE_FIELD = slice(48, 58)
_ZEROS = b"0".ljust(12) + b"0".ljust(6) + b"0".ljust(6)


def is_archive(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def normalize_headers(path: Path) -> bool:
    """If the ar archive `path` holds objects, zero their times and owners, and return True."""
    with path.open("r+b") as stream:
        offsets, offset, has_objects = [], len(MAGIC), False
        while header := os.pread(stream.fileno(), _HEADER_BYTES + len(elf.MAGIC), offset):
            if not header[_SIZE_FIELD].strip().isdigit():
                return False
            # The table of long names has blank fields.
            offsets += [offset] * bool(header[_OWNERSHIP_FIELDS].strip())
            has_objects |= header[_HEADER_BYTES:] == elf.MAGIC
            offset += _HEADER_BYTES + (size := int(header[_SIZE_FIELD])) + size % 2
        for offset in offsets if has_objects else ():
            stream.seek(offset + _OWNERSHIP_FIELDS.start)
            stream.write(_ZEROS)
    return has_objects
