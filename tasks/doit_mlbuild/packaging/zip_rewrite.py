"""Rewrite a zip archive with some members replaced, without decompressing the others."""

import mmap
import struct
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

from zlib_ng import zlib_ng

from doit_mlbuild.support import cgroups

_CHUNK_BYTES, _WINDOW_BYTES = 1 << 20, 1 << 15
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field


def rewrite_archive(path: Path, replacements: Mapping[str, Path], output: BinaryIO) -> None:
    """The result does not depend on what the replaced members held, or on the thread count."""
    with (
        path.open("rb") as source,
        zipfile.ZipFile(source) as old_archive,
        zipfile.ZipFile(output, "w") as new_archive,
    ):
        for old in old_archive.infolist():
            member = zipfile.ZipInfo(old.filename, old.date_time)
            member.external_attr, member.create_system = old.external_attr, old.create_system
            member.header_offset = output.tell()
            if old.filename in replacements:
                _write_compressed(member, replacements[old.filename], output)
            else:
                _copy_compressed(member, old, source, output)
            # zipfile has no method for content that is already compressed.
            new_archive.filelist.append(member)
            new_archive.start_dir = output.tell()


def _copy_compressed(
    member: zipfile.ZipInfo, old: zipfile.ZipInfo, source: BinaryIO, output: BinaryIO
) -> None:
    member.compress_type, member.CRC = old.compress_type, old.CRC
    member.file_size, member.compress_size = old.file_size, old.compress_size
    output.write(member.FileHeader(_needs_zip64(member)))
    source.seek(old.header_offset)
    source.seek(sum(_LOCAL_HEADER.unpack(source.read(_LOCAL_HEADER.size))), 1)
    for offset in range(0, old.compress_size, _CHUNK_BYTES):
        output.write(source.read(min(_CHUNK_BYTES, old.compress_size - offset)))


def _write_compressed(member: zipfile.ZipInfo, path: Path, output: BinaryIO) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        member.compress_type, member.CRC = zipfile.ZIP_DEFLATED, zlib_ng.crc32(content)
        member.file_size = len(content)
        output.write(member.FileHeader(_needs_zip64(member)))
        member.compress_size = sum(map(output.write, _deflate_in_parallel(content)))
    end = output.tell()
    output.seek(member.header_offset)
    output.write(member.FileHeader(_needs_zip64(member)))
    output.seek(end)


def _needs_zip64(member: zipfile.ZipInfo) -> bool:
    return member.file_size * 1.05 > zipfile.ZIP64_LIMIT  # compression can add to the size


def _deflate_in_parallel(content: mmap.mmap) -> Iterator[bytes]:
    with ThreadPoolExecutor(cgroups.count_usable_cores()) as pool:
        yield from pool.map(partial(_deflate_chunk, content), range(0, len(content), _CHUNK_BYTES))


def _deflate_chunk(content: mmap.mmap, start: int) -> bytes:
    """Return deflate blocks that end at a byte boundary, so that chunks can be concatenated."""
    window, end = content[max(start - _WINDOW_BYTES, 0) : start], start + _CHUNK_BYTES
    compressor = zlib_ng.compressobj(wbits=-zlib_ng.MAX_WBITS, zdict=window)
    mode = zlib_ng.Z_SYNC_FLUSH if end < len(content) else zlib_ng.Z_FINISH
    return compressor.compress(content[start:end]) + compressor.flush(mode)
