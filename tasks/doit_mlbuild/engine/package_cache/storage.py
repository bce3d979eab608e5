"""Storage backends of the package cache: a directory, or an HTTP server with GET and PUT."""

import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from doit_mlbuild.support import console, files

_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = (3, 20)  # connect timeout, read timeout
_CACHE_FILE_PATTERN = re.compile(r"[0-9a-f]{64}\.(index|file)|\.[0-9a-f]{64}\.\w+\.part")
_TEMPORARY_FILE_MAX_AGE_SECONDS = 86400


class StorageBackend(ABC):
    """A flat collection of named files at `address`. Methods raise OSError on failure."""

    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def read_chunks(self, name: str) -> Iterator[bytes]:
        """Yield the content of the file `name` in chunks, or nothing if it does not exist."""

    @abstractmethod
    def has_file(self, name: str) -> bool: ...

    @abstractmethod
    def write_file(self, name: str, content: BinaryIO) -> None: ...

    def touch_entry(self, name: str) -> None:  # noqa: B027
        """Mark the file `name` as recently used, for LRU eviction."""

    def evict_entries(self, max_bytes: int) -> int:
        """Evict least recently used files until `max_bytes` remain. Return the bytes freed."""
        return 0


class FileStorage(StorageBackend):
    def read_chunks(self, name: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError), open(f"{self.address}/{name}", "rb") as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")

    def has_file(self, name: str) -> bool:
        return os.path.exists(f"{self.address}/{name}")

    def write_file(self, name: str, content: BinaryIO) -> None:
        with files.open_atomic(Path(self.address, name), shared=True) as output:
            shutil.copyfileobj(content, output, _CHUNK_BYTES)

    def touch_entry(self, name: str) -> None:
        with suppress(OSError):  # another user may own the file
            os.utime(f"{self.address}/{name}")

    def evict_entries(self, max_bytes: int) -> int:
        cache_files = []
        with suppress(FileNotFoundError):
            for entry in filter(
                lambda child: _CACHE_FILE_PATTERN.fullmatch(child.name), os.scandir(self.address)
            ):
                with suppress(FileNotFoundError):
                    cache_files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total_bytes = freed_bytes = 0
        for mtime, file_size, path in sorted(cache_files, reverse=True):
            is_temporary = path.endswith(".part")
            total_bytes += 0 if is_temporary else file_size
            is_expired = time.time() - mtime > _TEMPORARY_FILE_MAX_AGE_SECONDS
            if is_expired if is_temporary else total_bytes > max_bytes:
                files.remove_path(path)
                freed_bytes += file_size
        return freed_bytes


class HttpStorage(StorageBackend):
    """An HTTP server. It must evict files itself, because HTTP has no listing operation."""

    def read_chunks(self, name: str) -> Iterator[bytes]:
        with self._send_request("GET", name, stream=True) as response:
            if response.status_code == 404:
                return
            response.raise_for_status()
            total_bytes = int(response.headers.get("Content-Length", 0))
            with console.open_progress_bar(
                "cache", total=total_bytes, unit="B", unit_scale=True, delay=1
            ) as progress_bar:
                for chunk in response.iter_content(_CHUNK_BYTES):
                    progress_bar.update(len(chunk))
                    yield chunk

    def has_file(self, name: str) -> bool:
        return bool(self._send_request("HEAD", name).ok)

    def write_file(self, name: str, content: BinaryIO) -> None:
        self._send_request("PUT", name, data=content).raise_for_status()

    @cached_property
    def _session(self) -> Any:
        from doit_mlbuild.engine import http

        return http.create_session()

    def _send_request(self, method: str, name: str, **options: Any) -> Any:
        base_url, separator, query = self.address.partition("?")
        return self._session.request(
            method,
            f"{base_url.rstrip('/')}/{name}{separator}{query}",
            timeout=_TIMEOUT_SECONDS,
            **options,
        )
