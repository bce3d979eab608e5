"""The package cache: a local storage backend and, optionally, a shared one.

`<key>.index` lists the entries for one key, which differ in discovered inputs or host fingerprint.
`<SHA-256>.file` is an artifact: an archive or a wheel. A checksum mismatch is a cache miss.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct

from doit_mlbuild.engine.package_cache.storage import FileStorage, HttpStorage, StorageBackend
from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.support import console, files
from doit_mlbuild.support.secrets import redact_secrets

_MAX_ENTRIES_PER_KEY = 8
_MAX_INDEX_BYTES = 64 << 20


class CacheEntry(Struct):
    name: Annotated[str, Meta(pattern=r"^\w[^/]*$")]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: int
    value: Any  # step-specific result data
    discovered_inputs: dict[str, str]  # files outside the work directory that the build read
    configure_inputs: dict[str, str]  # if one differs, `configuration_digest` may still match
    configuration_digest: str


class PackageCache:
    def __init__(self, settings: Settings, cache_directory: Path, project_root: Path) -> None:
        self._settings = settings
        self._local_storage = FileStorage(str(cache_directory / "packages"))
        self.backends: list[StorageBackend] = [self._local_storage]
        address = settings.package_cache
        if address.startswith(("http://", "https://")):
            self.backends += [] if settings.network.offline else [HttpStorage(address)]
        elif address not in ("", "local"):
            directory = unquote(address[7:]) if address.startswith("file://") else address
            self.backends.append(FileStorage(str(project_root / os.path.expanduser(directory))))

    @property
    def writable_backends(self) -> list[StorageBackend]:
        return [
            storage
            for storage in self.backends
            if self._settings.upload or storage is self._local_storage
        ]

    def find_entry(
        self, key: str, is_match: Callable[[CacheEntry], bool], *, fetch: bool
    ) -> CacheEntry | None:
        """Return the first entry for `key` that satisfies `is_match`, or None.

        With `fetch`, skip entries whose artifact cannot be verified or downloaded to local storage.
        """
        for storage in list(self.backends):
            with self._disable_on_error(storage):
                for entry in filter(is_match, _read_index(storage, key)):
                    if not fetch or self._fetch_artifact(storage, key, entry):
                        return entry
        return None

    def copy_artifact(self, entry: CacheEntry, output: BinaryIO) -> bool:
        return _verify_artifact(self._local_storage, entry, output)

    def upload_artifact(
        self, key: str, entry: CacheEntry, artifact_path: Path, *, replace: bool
    ) -> None:
        """Store `artifact_path` and index `entry` under `key` in each writable storage backend.

        With `replace`, overwrite an existing copy of the artifact, which may be corrupt.
        """
        name = f"{entry.sha256}.file"
        for storage in self.writable_backends:
            with self._disable_on_error(storage), artifact_path.open("rb") as content:
                if replace or not storage.has_file(name):
                    storage.write_file(name, content)
                storage.touch_entry(name)
                _add_to_index(storage, key, entry)
                storage.evict_entries(self._settings.package_cache_size)

    def _fetch_artifact(self, storage: StorageBackend, key: str, entry: CacheEntry) -> bool:
        name = f"{entry.sha256}.file"
        if not _verify_artifact(self._local_storage, entry):
            if storage is self._local_storage:
                return False
            self._local_storage.evict_entries(max(self._settings.package_cache_size, entry.size))
            with files.open_atomic(Path(self._local_storage.address, name), shared=True) as output:
                is_valid = _verify_artifact(storage, entry, output)
            if not is_valid:
                files.remove_path(Path(self._local_storage.address, name))
                return False
        if storage is not self._local_storage:
            _add_to_index(self._local_storage, key, entry)
        for backend in self.backends:
            backend.touch_entry(name)
            backend.touch_entry(f"{key}.index")
        return True

    @contextmanager
    def _disable_on_error(self, storage: StorageBackend) -> Iterator[None]:
        """If the block raises OSError, log it and disable `storage` for the rest of the run."""
        try:
            yield
        except OSError as error:
            # Avoid str(error): the messages of requests may include credentials from the URL.
            status_code = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP {status_code}" if status_code else error.strerror or type(error).__name__
            console.log_notice(
                f"package_cache: continuing without {redact_secrets(storage.address)}: {cause}"
            )
            with suppress(ValueError):
                self.backends.remove(storage)


def _verify_artifact(
    storage: StorageBackend, entry: CacheEntry, output: BinaryIO | None = None
) -> bool:
    hasher = hashlib.sha256()
    for chunk in _limit_chunks(entry.size, storage.read_chunks(f"{entry.sha256}.file")):
        hasher.update(chunk)
        if output:
            output.write(chunk)
    return hasher.hexdigest() == entry.sha256


def _limit_chunks(max_bytes: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk
        if (max_bytes := max_bytes - len(chunk)) < 0:
            return


def _compute_index_checksum(key: str, body: bytes) -> bytes:
    return files.digest_bytes(key.encode() + body).encode()


def _read_index(storage: StorageBackend, key: str) -> list[CacheEntry]:
    chunks = _limit_chunks(_MAX_INDEX_BYTES, storage.read_chunks(f"{key}.index"))
    checksum, _, body = b"".join(chunks).partition(b"\n")
    with suppress(ValueError, msgspec.ValidationError):
        if checksum == _compute_index_checksum(key, body):
            return msgspec.convert(json.loads(body), list[CacheEntry])
    return []


def _add_to_index(storage: StorageBackend, key: str, entry: CacheEntry) -> None:
    """Prepend `entry` to the index of `key`. A concurrent write may drop it, causing a miss."""
    other_entries = [
        old
        for old in _read_index(storage, key)
        if (old.discovered_inputs, old.configure_inputs)
        != (entry.discovered_inputs, entry.configure_inputs)
    ]
    body = files.encode_json([entry, *other_entries][:_MAX_ENTRIES_PER_KEY])
    storage.write_file(
        f"{key}.index", io.BytesIO(_compute_index_checksum(key, body) + b"\n" + body)
    )
