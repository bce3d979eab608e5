"""Unpack tar and zip archives into the content store.

Member names become manifest keys only. They are never used as file system paths.
"""

import gzip
import os
import posixpath
import stat
import zipfile
from pathlib import Path
from typing import NoReturn

from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.source import archive_format, limits
from doit_mlbuild.support import manifest
from doit_mlbuild.support.errors import BuildError

_APPLE_DOUBLE_MAGIC = b"\x00\x05\x16\x07"
_ZIP_UTF8_FLAG = 0x800
_ZIP_UNIX_SYSTEM = 3


def unpack_archive(
    path: Path, file_name: str, kind: str, store: ContentStore, *, keep_metadata: bool = False
) -> manifest.Manifest:
    """Add the members of the archive at `path` to `store`, and return their manifest.

    `kind` is TAR or ZIP of `archive_format`. A single top-level directory is stripped. So are the
    files in which macOS stores metadata, unless `keep_metadata`.
    """
    reader = _ArchiveReader(file_name, store)
    try:
        (reader.read_zip if kind == archive_format.ZIP else reader.read_tar)(path)
    except (*archive_format.CORRUPTION_ERRORS, OSError) as error:
        if getattr(error, "errno", None):  # a decompressor's error has none
            raise
        raise BuildError(f"{file_name} is not a readable archive: {error}") from error
    tree = {
        member_path: file_state
        for member_path, file_state in reader.tree.items()
        if member_path != "."
        and ".git" not in member_path.split("/")
        and (keep_metadata or not _is_macos_metadata(member_path, file_state, store))
    }
    for directory in manifest.collect_directories(tree):
        if tree.get(directory) == manifest.DIRECTORY:  # a manifest lists only empty directories
            del tree[directory]
    top_level_names = {member_path.partition("/")[0] for member_path in tree}
    if len(top_level_names) == 1 and not top_level_names & tree.keys():
        return manifest.get_subtree(tree, top_level_names.pop())
    return tree


def _is_macos_metadata(path: str, file_state: str, store: ContentStore) -> bool:
    name = path.rpartition("/")[2]
    return (
        name == ".DS_Store"
        or path.partition("/")[0] == "__MACOSX"
        or (name.startswith("._") and store.read_head(file_state, 4) == _APPLE_DOUBLE_MAGIC)
    )


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Unix tools store a name's own bytes without the UTF-8 flag, and Windows tools backslashes."""
    if member.create_system != _ZIP_UNIX_SYSTEM:
        return member.filename.replace("\\", "/")
    is_decoded = member.flag_bits & _ZIP_UTF8_FLAG or member.filename != member.orig_filename
    return member.filename if is_decoded else os.fsdecode(member.filename.encode("cp437"))


class _ArchiveReader:
    def __init__(self, file_name: str, store: ContentStore) -> None:
        self.tree: manifest.Manifest = {}
        self._file_name = file_name
        self._store = store
        self._member_count = 0
        self._unpacked_bytes = 0

    def read_tar(self, path: Path) -> None:
        with archive_format.open_tar(path) as archive:
            for member in archive:
                name = self._validate_member(member.name, member.size)
                if member.isdir():
                    self.tree.setdefault(name, manifest.DIRECTORY)
                elif member.issym():
                    self.tree[name] = manifest.make_link_state(member.linkname)
                elif member.islnk():
                    target = posixpath.normpath(member.linkname)
                    if target not in self.tree:
                        self._reject_archive(f"'{name}' links to '{target}', outside the archive")
                    self.tree[name] = self.tree[target]
                    self._unpacked_bytes += self._store.get_size(self.tree[name])  # as a copy
                    self._validate_size()
                elif stream := archive.extractfile(member):
                    self.tree[name] = self._store.add_stream(
                        stream, executable=bool(member.mode & stat.S_IXUSR)
                    )
                else:
                    self._reject_archive(f"'{name}' is a device or a pipe")
            try:
                while archive.fileobj.read(1 << 20):  # a compressed stream ends with its checksum
                    pass
            except gzip.BadGzipFile as error:
                if "Not a gzipped file" not in str(error):  # trailing garbage, which tar ignores
                    raise

    def read_zip(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            members = [
                (self._validate_member(_decode_zip_name(member), member.file_size), member)
                for member in archive.infolist()
            ]
            for name, member in members:
                mode = member.external_attr >> 16
                if _decode_zip_name(member).endswith("/"):
                    self.tree.setdefault(name, manifest.DIRECTORY)
                    continue
                with archive.open(member) as stream:
                    if stat.S_ISLNK(mode):
                        self.tree[name] = manifest.make_link_state(os.fsdecode(stream.read(4096)))
                    else:
                        self.tree[name] = self._store.add_stream(
                            stream, executable=bool(mode & stat.S_IXUSR)
                        )

    def _validate_member(self, name: str, size_bytes: int) -> str:
        self._member_count += 1
        self._unpacked_bytes += size_bytes
        self._validate_size()
        if manifest.escapes_root(name):
            self._reject_archive(f"'{name}' is outside its directory")
        return posixpath.normpath(name)

    def _validate_size(self) -> None:
        limits.check_source_size(self._file_name, self._member_count, self._unpacked_bytes)

    def _reject_archive(self, reason: str) -> NoReturn:
        raise BuildError(f"refusing {self._file_name}: {reason}")
