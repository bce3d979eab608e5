"""Name a Debian source package's upstream archive, for a new recipe."""

import lzma
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.source import remotes
from doit_mlbuild.support.errors import BuildError

_SUITES = ("stable", "stable-backports", "unstable")
_COMPONENTS = ("main", "contrib", "non-free")
_REPACK_PATTERN = r"[+~.](dfsg|ds|repack).*"
_ARCHIVE_PATTERN = re.compile(r"([a-z0-9][a-z0-9.+-]+)_([^_/]+?)\.orig(-[\w-]+)?\.tar\.\w+")


class UpstreamArchive(NamedTuple):
    file_name: str
    package: str
    version: str  # without Debian's mark of a repacked archive
    component: str = "main"


def parse_file_name(file_name: str) -> UpstreamArchive | None:
    if not (match := _ARCHIVE_PATTERN.fullmatch(file_name)):
        return None
    return UpstreamArchive(
        file_name, match[1] + (match[3] or ""), re.sub(_REPACK_PATTERN, "", match[2])
    )


def find_archive(query: str, settings: Settings) -> UpstreamArchive:
    """`query` is an archive's file name, a source package's name, or name=version."""
    if archive := parse_file_name(query):
        return archive
    name, version = [*re.split("=+", query, maxsplit=1), ""][:2]
    version = re.sub(rf"^\d+:|{_REPACK_PATTERN}|-[^-]*$", "", version)  # as apt prints it
    versions = []
    for archive in _iterate_archives(name, settings):
        if version in ("", archive.version):
            return archive
        versions.append(archive.version)
    raise BuildError(
        f"Debian has no source package '{query}' with an upstream archive",
        hint=f"Its versions: {', '.join(dict.fromkeys(versions))}"
        if versions
        else "A source package's name may differ from that of its binary packages.",
    )


def _iterate_archives(name: str, settings: Settings) -> Iterator[UpstreamArchive]:
    """Yield the package's archives, the stable release's first and each suite's newest first."""
    from doit_mlbuild.source import transfer

    pattern = rf"(?m)^ [0-9a-f]{{64}} +\d+ ({re.escape(name)}_\S+\.orig\.tar\.\w+)$".encode()
    failures, has_index = [], False
    for component, suite in ((c, s) for c in _COMPONENTS for s in _SUITES):
        urls = remotes.list_debian_urls(f"dists/{suite}/{component}/source/Sources.xz", settings)
        for url in settings.network.resolve_urls(urls):
            try:
                with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
                    transfer.download_file(url, path := Path(directory, "index"), f"{suite} index")
                    matches = re.findall(pattern, lzma.decompress(path.read_bytes()))
            except (BuildError, lzma.LZMAError) as error:
                failures.append(f"  {error}")
                continue
            has_index = True
            for archive in filter(None, (parse_file_name(each.decode()) for each in matches[::-1])):
                yield archive._replace(component=component)
            break
        if not has_index:
            raise BuildError("cannot fetch Debian's list of sources", hint="\n".join(failures))
