"""Resolve `url:`, `debian:` and `pypi:` sources to a `Remote`."""

import re
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from doit_mlbuild.execution import process
from doit_mlbuild.recipe.model import DebianSource, PypiSource, UrlSource
from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.support.files import digest_value
from doit_mlbuild.support.network import NetworkPolicy
from doit_mlbuild.support.secrets import redact_secrets

_DEFAULT_MIRROR_URL = "https://mirrors.kernel.org/debian"
_DEBIAN_ADVICE = (
    "Debian removes superseded files from its pool. Name its archive or snapshot service in the "
    "setting debian_extra_mirrors."
)


class Remote(NamedTuple):
    name: str  # the default name of the fetch step
    display_name: str  # the file name or release, without a host; also part of cache keys
    lockfile_key: str
    get_urls: Callable[[], Sequence[str]]  # returns mirror URLs; called only before a download
    is_index_file: bool = False  # pip's settings apply to it
    advice: str = ""  # for when no mirror has it


def locate_remote(source: UrlSource | DebianSource | PypiSource, settings: Settings) -> Remote:
    match source:
        case UrlSource():
            file_name = source.file or get_file_name(source.url[0])
            unversioned_name = re.split(r"[-_]v?\d|\.", file_name)[0]
            # The query may identify the file but may also contain a secret, so the key has only
            # its digest.
            query = urlsplit(source.url[0]).query
            key = redact_secrets(source.url[0]) + (
                f" query {digest_value(query)[:8]}" if query else ""
            )
            return Remote(unversioned_name, file_name, key, lambda: source.url)
        case DebianSource():
            package_name = source.debian.partition("_")[0]
            pool_prefix = package_name[:4] if package_name.startswith("lib") else package_name[0]
            path = f"pool/{source.component}/{pool_prefix}/{package_name}/{source.debian}"
            return Remote(
                package_name,
                source.debian,
                f"debian {source.debian}",
                lambda: list_debian_urls(path, settings),
                advice=_DEBIAN_ADVICE,
            )
        case PypiSource():
            project, _, version = source.pypi.partition("==")
            project = re.sub(r"[-_.]+", "-", project).lower()
            display_name = source.file or f"{project}=={version}"
            return Remote(
                project,
                display_name,
                f"pypi {display_name}",
                lambda: _find_release_url(source, project, settings.network),
                is_index_file=True,
            )


def get_file_name(url: str) -> str:
    return unquote(urlsplit(url).path).rpartition("/")[2].lstrip(".") or "download"


def list_debian_urls(path: str, settings: Settings) -> list[str]:
    """Return the URL of `path` on each Debian mirror, in order of preference."""
    mirror = settings.debian_mirror
    base_urls = [mirror] if mirror else [*_list_apt_mirrors(), _DEFAULT_MIRROR_URL]
    return [f"{url.rstrip('/')}/{path}" for url in (*base_urls, *settings.debian_extra_mirrors)]


def _list_apt_mirrors() -> list[str]:
    if not shutil.which("apt-get"):
        return []
    result = process.run_command(
        ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"], check=False
    )
    return [
        uri
        for uri in result.stdout.decode().split()
        if uri.startswith("http") and uri.rstrip("/").endswith("/debian")
    ]


def _find_release_url(source: PypiSource, project: str, network: NetworkPolicy) -> list[str]:
    from doit_mlbuild.source.package_index import find_release_url

    return [find_release_url(project, source.pypi.partition("==")[2], source.file, network)]
