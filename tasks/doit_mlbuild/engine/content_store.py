"""Content-addressable storage, keyed by SHA-256, for pristine and transformed source files."""

import hashlib
import io
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.files import digest_bytes, remove_path
from doit_mlbuild.support.manifest import (
    DIRECTORY,
    get_mode,
    get_value,
    is_executable,
    is_file,
    is_link,
    make_file_state,
)

_CHUNK_BYTES = 1 << 20
_READ_BYTES = 1 << 16  # below malloc's mmap threshold


class MissingContentError(BuildError):
    """The blob `digest` is missing or corrupt. Rerunning the steps that added it restores it."""

    def __init__(self, digest: str) -> None:
        super().__init__(
            f"file {digest[:12]} is missing from the content store, or is corrupt",
            hint="Building the package again restores it.",
        )
        self.digest = digest


class ContentStore:
    """Writes blobs to the first of `directories`, and searches all of them in order to read."""

    def __init__(self, *directories: Path) -> None:
        self._directories = [str(directory) for directory in directories]

    def redirect_writes(self, directory: Path) -> None:
        """Send subsequent writes to the temporary `directory`. Existing blobs stay readable."""
        if self._directories[0] != str(directory):
            self._directories.insert(0, str(directory))

    def has_blob(self, state: str) -> bool:
        """Return True if the content of `state` is stored. Symlinks and directories need none."""
        return not is_file(state) or self._find_blob_path(get_value(state)) is not None

    def get_size(self, state: str) -> int:
        """Return the size in bytes of the stored content of `state`, or 0 if there is none."""
        path = self._find_blob_path(get_value(state)) if is_file(state) else None
        return os.path.getsize(path) if path else 0

    def read_head(self, state: str, byte_count: int) -> bytes:
        """Return the start of the stored content of `state`, unverified, or no bytes."""
        path = self._find_blob_path(get_value(state)) if is_file(state) else None
        with open(path or os.devnull, "rb") as stream:
            return stream.read(byte_count)

    def add_stream(self, stream: IO[bytes], *, executable: bool = False) -> str:
        """Store the remaining content of `stream`, and return its file state."""
        chunk = stream.read(_CHUNK_BYTES)
        next_chunk = stream.read(_CHUNK_BYTES)
        if not next_chunk and self._find_blob_path(digest := digest_bytes(chunk)):
            return make_file_state(digest, executable=executable)
        temporary_path = f"{self._directories[0]}/{os.getpid()}-{threading.get_ident()}.part"
        os.makedirs(self._directories[0], exist_ok=True)
        hasher = hashlib.sha256()
        try:
            with open(temporary_path, "wb") as output:
                while chunk:
                    hasher.update(chunk)
                    output.write(chunk)
                    chunk, next_chunk = next_chunk, stream.read(_CHUNK_BYTES)
            digest = hasher.hexdigest()
            os.makedirs(f"{self._directories[0]}/{digest[:2]}", exist_ok=True)
            os.replace(temporary_path, f"{self._directories[0]}/{digest[:2]}/{digest[2:]}")
        except BaseException:
            remove_path(temporary_path)
            raise
        return make_file_state(digest, executable=executable)

    def add_bytes(self, content: bytes, *, executable: bool = False) -> str:
        return self.add_stream(io.BytesIO(content), executable=executable)

    def add_file(self, path: Path, state: str) -> str:
        """Store `path`, which was scanned as `state`, unless that content is already stored.

        Return the stored file state, which differs from `state` if `path` changed after the scan.
        """
        if self.has_blob(state):
            return state
        with path.open("rb") as stream:
            return self.add_stream(stream, executable=is_executable(state))

    def read_blob(self, state: str) -> bytes:
        return b"".join(self._read_verified_chunks(get_value(state)))

    def write_path(self, state: str, path: str) -> None:
        """Create at `path` the file, symlink or directory that `state` describes."""
        if state == DIRECTORY:
            os.makedirs(path, exist_ok=True)
        elif is_link(state):
            os.symlink(get_value(state), path)
        else:
            # File objects would double the system calls, which dominate for a tree of small files.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            try:
                for chunk in self._read_verified_chunks(get_value(state)):
                    while chunk:
                        chunk = chunk[os.write(descriptor, chunk) :]
                os.fchmod(descriptor, get_mode(state))
            finally:
                os.close(descriptor)

    def check_out_tree(self, tree: Mapping[str, str], directory: Path) -> None:
        for path, state in tree.items():
            os.makedirs(os.path.dirname(f"{directory}/{path}"), exist_ok=True)
            self.write_path(state, f"{directory}/{path}")

    def _find_blob_path(self, digest: str) -> str | None:
        for directory in self._directories:
            if os.access(path := f"{directory}/{digest[:2]}/{digest[2:]}", os.F_OK):
                return path
        return None

    def _read_verified_chunks(self, digest: str) -> Iterator[bytes]:
        path = self._find_blob_path(digest)
        if path is None:
            raise MissingContentError(digest)
        hasher, descriptor = hashlib.sha256(), os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(descriptor, _READ_BYTES):
                hasher.update(chunk)
                yield chunk
        finally:
            os.close(descriptor)
        if hasher.hexdigest() != digest:
            remove_path(path)
            raise MissingContentError(digest)
