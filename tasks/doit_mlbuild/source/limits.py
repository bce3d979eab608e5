"""The size limits that apply to every kind of source."""

from doit_mlbuild.support.errors import BuildError

MAX_FILE_COUNT = 1_000_000
MAX_BYTES = 100 * 2**30


def check_source_size(name: str, file_count: int, size_bytes: int) -> None:
    if file_count > MAX_FILE_COUNT or size_bytes > MAX_BYTES:
        raise BuildError(
            f"refusing {name}: it contains over {MAX_FILE_COUNT:,} files or {MAX_BYTES >> 30} GiB"
        )
