"""Write and read reproducible `.tar.zst` packages, with paths relative to the install prefix."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, BinaryIO

from doit_mlbuild.support import manifest
from doit_mlbuild.toolchain.environment import EPOCH


def write_archive(
    output: BinaryIO,
    contents: manifest.Manifest,
    source_paths: Mapping[str, Path],
    hard_links: Mapping[str, str],
    mtime: int = EPOCH,
) -> None:
    """`hard_links` maps a path to the one, earlier in sorted order, that has its content."""
    import tarfile

    import zstandard

    directories = dict.fromkeys(manifest.collect_directories(contents), manifest.DIRECTORY)
    compressor = zstandard.ZstdCompressor(threads=-1, write_checksum=True)
    with (
        compressor.stream_writer(output, closefd=False) as stream,
        tarfile.TarFile(fileobj=stream, mode="w", copybufsize=1 << 20) as archive,
    ):
        for path, file_state in sorted((directories | contents).items()):
            member = tarfile.TarInfo(path)
            member.mtime, member.mode = mtime, manifest.get_mode(file_state)
            if path in hard_links:
                member.type, member.linkname = tarfile.LNKTYPE, hard_links[path]
                archive.addfile(member)
            elif manifest.is_file(file_state):
                with source_paths[path].open("rb") as source:
                    member.size = os.fstat(source.fileno()).st_size
                    archive.addfile(member, source)
            else:
                member.type = (
                    tarfile.DIRTYPE if file_state == manifest.DIRECTORY else tarfile.SYMTYPE
                )
                member.linkname = manifest.get_value(file_state)
                archive.addfile(member)


def extract_archive(path: Path, prefix: Path, member_names: Collection[str] | None = None) -> None:
    from doit_mlbuild.source.archive_format import open_tar

    with open_tar(path) as archive:
        members = (each for each in archive if member_names is None or each.name in member_names)
        archive.extractall(prefix, members, filter="tar")


def iterate_files(path: Path, member_names: Collection[str]) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and content of each of the regular files `member_names` in the archive.

    Reading stops after the last match.
    """
    from doit_mlbuild.source.archive_format import open_tar

    remaining_names = set(member_names)
    with open_tar(path) as archive:
        while remaining_names and (member := archive.next()):
            if member.name in remaining_names and (stream := archive.extractfile(member)):
                remaining_names.remove(member.name)
                yield member.name, stream
