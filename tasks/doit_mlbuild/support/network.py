"""The network policy for downloads: URL rewriting for mirrors, and offline mode."""

import re
from collections.abc import Iterable

from msgspec import Struct

from doit_mlbuild.support.errors import BuildError


class NetworkPolicy(Struct, frozen=True):
    rewrites: dict[str, str] = {}  # URL prefix: replacement prefix
    offline: bool = False

    def resolve_urls(self, urls: Iterable[str]) -> list[str]:
        """Return `urls` rewritten and deduplicated; in offline mode, only the local ones."""
        rewritten_urls = list(dict.fromkeys(map(self.rewrite_url, urls)))
        if self.offline and not any(map(is_local_url, rewritten_urls)):
            self.require_network(rewritten_urls[0])
        return [url for url in rewritten_urls if is_local_url(url) or not self.offline]

    def require_network(self, resource_name: str) -> None:
        if self.offline:
            raise BuildError(
                f"offline=true, and {resource_name} is not in the cache",
                hint="Run 'doit fetch:<variant>' once with network access and the same options.",
            )

    def rewrite_url(self, url: str) -> str:
        prefix = max(
            (prefix for prefix in self.rewrites if url.startswith(prefix)), key=len, default=""
        )
        mirror = self.rewrites.get(prefix, "")
        # A mirror's URL may start with the prefix that it replaces. Do not rewrite its own links.
        if mirror.startswith(prefix) and url.startswith(mirror):
            return url
        return mirror + url.removeprefix(prefix)


def is_local_url(url: str) -> bool:
    """Return True if `url` is a file:// URL or a path, not scheme://host or git's host:path."""
    return url.startswith("file://") or not re.match(r"[^/]*:", url)
