"""The shared download cache. A file is added only after its checksums have been verified."""

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from doit_mlbuild.source import limits
from doit_mlbuild.source.remotes import Remote, get_file_name
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.locks import acquire_lock
from doit_mlbuild.support.network import NetworkPolicy

Checksums = Mapping[str, str]  # hex digests by algorithm name


class ChecksumError(BuildError):
    """A download failed, and at least one URL returned a file with the wrong checksum."""


class DownloadCache:
    def __init__(self, cache_directory: Path, network: NetworkPolicy) -> None:
        self._network = network
        self._root = cache_directory / "downloads"

    def find_file(self, remote: Remote, checksums: Checksums) -> Path | None:
        return next(self._get_directory(remote, checksums).glob("*"), None) if checksums else None

    def fetch_file(self, remote: Remote, checksums: Checksums) -> tuple[Path, Checksums]:
        """Return the cached path and the checksums of `remote`, downloading it on a cache miss.

        If `checksums` is empty, the download is trusted and its SHA-256 is returned.
        """
        key = files.digest_value([remote.display_name, dict(checksums) or remote.lockfile_key])
        with acquire_lock(self._root / "partial" / f"{key}.lock", remote.display_name):
            if cached_path := self.find_file(remote, checksums):
                if not find_checksum_mismatch(cached_path, checksums):
                    return cached_path, checksums
                cached_path.unlink()
            partial_path = self._root / "partial" / key
            url = _download_from_mirrors(
                remote, self._network.resolve_urls(remote.get_urls()), checksums, partial_path
            )
            checksums = checksums or {"sha256": files.digest_file(partial_path)}
            path = self._get_directory(remote, checksums) / get_file_name(url)
            path.parent.mkdir(parents=True, exist_ok=True)
            return partial_path.replace(path), checksums

    def _get_directory(self, remote: Remote, checksums: Checksums) -> Path:
        # The path includes the display name, so that a new version declared with the previous
        # version's checksum misses the cache and fails verification.
        return self._root / checksums[min(checksums)] / quote(remote.display_name, safe="+=")


def _download_from_mirrors(
    remote: Remote, urls: list[str], checksums: Checksums, partial_path: Path
) -> str:
    from doit_mlbuild.source import transfer

    def download_file(url: str, expected: Checksums) -> None:
        name, is_index_file = remote.display_name, remote.is_index_file
        if transfer.download_file(url, partial_path, name, is_index_file=is_index_file):
            _decode_content(partial_path, get_file_name(url), expected)

    failures = []
    error_type = BuildError
    for url in urls:
        if not checksums:  # resuming could concatenate two different files undetected
            partial_path.unlink(missing_ok=True)
        stated = re.search(r"#sha256=([0-9a-f]{64})$", url) if remote.is_index_file else None
        expected = checksums or ({"sha256": stated[1]} if stated else {})
        try:
            is_resumed = partial_path.exists()
            download_file(url, expected)
            if is_resumed and find_checksum_mismatch(partial_path, expected):
                partial_path.unlink()
                download_file(url, expected)
        except BuildError as error:
            failures.append(f"  {error}")
            continue
        if not (mismatch := find_checksum_mismatch(partial_path, expected)):
            return url
        partial_path.unlink()
        failures.append(f"  {url} has the wrong checksum: {mismatch}")
        error_type = ChecksumError if checksums else error_type
    failures += [remote.advice] if remote.advice and error_type is BuildError else []
    raise error_type(f"cannot fetch {remote.display_name}", hint="\n".join(failures))


def _decode_content(path: Path, file_name: str, checksums: Checksums) -> None:
    """Undo a gzip Content-Encoding, unless the server meant the file's own compression."""
    import gzip

    with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(path) as stream:
        is_own = file_name.endswith("gz") and not stream.peek(2).startswith(b"\x1f\x8b")
        if find_checksum_mismatch(path, checksums) if checksums else not is_own:
            with files.open_atomic(path) as output:
                while output.write(stream.read(1 << 20)):
                    limits.check_source_size(file_name, 1, output.tell())


def find_checksum_mismatch(path: Path, checksums: Checksums) -> str | None:
    for algorithm, expected in checksums.items():
        if (actual := files.digest_file(path, algorithm)) != expected:
            return f"expected {algorithm} {expected}, got {actual}"
    return None
