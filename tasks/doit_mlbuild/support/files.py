"""Atomic file writes, JSON records, digests and file removal."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

T = TypeVar("T")
_TAIL_BYTES = 1 << 14


@contextmanager
def open_atomic(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """Yield a stream whose content atomically replaces `path` when the block exits normally.

    Unless `shared` is true, the caller must hold a lock that excludes other writers of `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without `shared` the name is fixed, so a retry overwrites a killed process's temporary file.
    temporary_path = path.with_name(f".{path.name}{os.urandom(4).hex() if shared else ''}.part")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, executable: bool = False) -> None:
    with open_atomic(path) as stream:
        stream.write(content)
        if executable:
            os.fchmod(stream.fileno(), 0o755)


def read_tail(path: Path) -> bytes:
    """Return the last 16 KiB of `path`, or no bytes if the file does not exist."""
    with suppress(FileNotFoundError), path.open("rb") as stream:
        stream.seek(max(os.fstat(stream.fileno()).st_size - _TAIL_BYTES, 0))
        return stream.read(_TAIL_BYTES)
    return b""


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    # The standard encoder, unlike msgspec's, round-trips file names that are not UTF-8.
    return json.dumps(value, default=_encode_struct, sort_keys=sort_keys).encode()


def _encode_struct(value: msgspec.Struct) -> dict[str, Any]:
    """Use the encoded field names, which `load_record` reads, so that attributes can be renamed."""
    return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))


def save_record(path: Path, value: Any, *, shared: bool = False) -> None:
    with open_atomic(path, shared=shared) as stream:
        stream.write(encode_json(value))


def write_durably(path: Path, content: bytes) -> None:
    """Replace `path` so that it survives a power loss. Use it for state that cannot be derived."""
    with open_atomic(path) as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def load_record(path: Path, record_type: type[T]) -> T | None:
    """Return the JSON file `path` as a `record_type`, or None if it is missing or corrupt."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), record_type)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def digest_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_file(path: str | Path, algorithm: str = "sha256") -> str:
    with open(path, "rb", buffering=0) as stream:
        hasher = hashlib.new(algorithm)
        while chunk := stream.read(1 << 18):
            hasher.update(chunk)
        return hasher.hexdigest()


def digest_value(value: Any) -> str:
    return digest_bytes(encode_json(value, sort_keys=True))


def remove_path(path: str | Path) -> None:
    """Remove the file, symlink or directory tree at `path`, if it exists."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        try:
            shutil.rmtree(path)
        except PermissionError:
            make_directories_writable(path)
            shutil.rmtree(path)
    except (FileNotFoundError, NotADirectoryError):
        pass


def make_directories_writable(root: str | Path) -> None:
    """Give the owner full access to each directory under `root` that a build has made read-only."""
    for directory, children, _ in os.walk(root):
        for path in (directory, *(f"{directory}/{child}" for child in children)):
            if not (os.access(path, os.R_OK | os.W_OK | os.X_OK) or os.path.islink(path)):
                os.chmod(path, 0o755)


def remove_empty_parents(root: Path, removed_path: str) -> None:
    """Remove the empty parent directories of `removed_path`, which is relative to `root`."""
    with suppress(OSError):
        for parent in Path(removed_path).parents[:-1]:
            (root / parent).rmdir()


def try_create_directory(path: Path) -> bool:
    """Create `path` if possible, and return True if it is writable."""
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return os.access(path, os.W_OK)


def create_empty_directory(path: Path) -> Path:
    remove_path(path)
    path.mkdir(parents=True)
    return path


def read_filesystem_clock(directory: Path) -> int:
    """Return the current time in ns by the clock that sets the ctimes in `directory`."""
    stamp_file = directory / "clock"
    stamp_file.touch()
    return stamp_file.stat().st_ctime_ns


def get_ctime_ns(path: str | Path) -> int:
    """Return the ctime of `path`, or 0 if stat fails. Unlike the mtime, tools cannot reset it."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
