"""Decide whether a file is unpacked. Its name says whether, and its content says how.

Content alone cannot decide: jar files and many model formats are zip or tar archives.
"""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import zstandard

from doit_mlbuild.source import lfs
from doit_mlbuild.support.errors import BuildError

TAR, ZIP = "a tar archive", "a zip archive"
ARCHIVE_SUFFIX_PATTERN = (
    r"(?i:\.(tar(\.(gz|bz2|xz|zstd?|lz|lzma|lz4|z|br))?|t(gz|bz2?|xz|lz|zst)"
    r"|crate|zip|whl|7z|rar))$"
)
CORRUPTION_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, zstandard.ZstdError, lzma.LZMAError, zlib.error),
    *(EOFError, RuntimeError),  # zipfile raises the last for encryption and unknown compression
)
_UNSUPPORTED, _OTHER = "in the unsupported format", "neither a tar nor a zip archive"
_WEB_PAGE = "an HTML page, such as a login or error page"
_ZSTD_PATTERN = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # a frame, or a skippable frame
_COMPRESSION_PATTERN = rb"\x1f\x8b|BZh|\xfd7zXZ|" + _ZSTD_PATTERN
_FORMATS_BY_MAGIC = {
    rb"PK(\x03\x04|\x05\x06)": ZIP,
    rb"(?is)(\xef\xbb\xbf)?\s*(<[!?].*)?<(!doctype html|html|head)": _WEB_PAGE,
    re.escape(lfs.POINTER_PREFIX): "a Git LFS pointer",
    rb"7z\xbc\xaf": f"{_UNSUPPORTED} 7z",
    rb"Rar!": f"{_UNSUPPORTED} RAR",
    rb"LZIP": f"{_UNSUPPORTED} lzip",
    rb"\x04\x22\x4d\x18": f"{_UNSUPPORTED} LZ4",
    rb"\x1f\x9d": f"{_UNSUPPORTED} of compress",
    _COMPRESSION_PATTERN: "compressed, but is corrupt or holds no tar archive",
    rb"\Z": "empty",
}
# An extension that names a type of file, unlike a version's last part or a server's script.
_TYPE_SUFFIX_PATTERN = r"(?i)\.(?!(php|cgi|aspx?|jsp|gz|bz2|xz|zst|x)$)[a-z][a-z0-9_]*$"


class _StrictMember(tarfile.TarInfo):
    """tarfile takes a corrupt header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset}") from error


@contextmanager
def open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    """Open the tar at `path`, compressed or not, for one sequential read."""
    with path.open("rb") as file:
        if not re.match(_ZSTD_PATTERN, file.peek(4)):
            with tarfile.open(fileobj=file, tarinfo=_StrictMember) as archive:
                yield archive
            return
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # for zstd --long
        with (
            decompressor.stream_reader(file, read_across_frames=True) as stream,
            tarfile.open(
                fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=_StrictMember
            ) as archive,
        ):
            yield archive


def identify_content(path: Path) -> str:
    """Return TAR, ZIP, or a phrase that describes what else the file at `path` is."""
    with suppress(*CORRUPTION_ERRORS, OSError), open_tar(path) as archive:
        if archive.next():
            return TAR
    with path.open("rb") as stream:
        head = stream.read(512)
    matches = (name for pattern, name in _FORMATS_BY_MAGIC.items() if re.match(pattern, head))
    return next(matches, _OTHER)


def select_format(path: Path, file_name: str, unpack: bool | None) -> str | None:
    """Return TAR or ZIP if the file is to be unpacked, else None. `unpack` is the recipe's key."""
    has_archive_name = bool(re.search(ARCHIVE_SUFFIX_PATTERN, file_name))
    has_other_type = not has_archive_name and re.search(_TYPE_SUFFIX_PATTERN, file_name)
    if unpack is False or (has_other_type and not unpack):
        return None
    content = identify_content(path)
    if not unpack and content not in (TAR, _WEB_PAGE) and re.search(r"\.[a-z]+\.tar$", file_name):
        return None  # as in weights.pth.tar, a customary name for a file of another format
    if content == TAR or (content == ZIP and (has_archive_name or unpack)):
        return content
    if content == ZIP:
        raise BuildError(
            f"{file_name} is a zip archive, and its name does not say whether to unpack it",
            hint="Set 'unpack: true' to extract it, or 'unpack: false' to keep it as a file.",
        )
    is_unusable = content == _WEB_PAGE or content.startswith(_UNSUPPORTED)
    if has_archive_name or is_unusable or (unpack and content != _OTHER):
        raise BuildError(
            f"{file_name} is not a readable archive: it is {content}",
            hint="Check its URL. To add it as a plain file, set 'unpack: false'.",
        )
    return None
