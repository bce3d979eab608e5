"""HTTP sessions that trust the same certificate authorities as the system and Python."""

import os
import ssl
from collections.abc import Sequence
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from doit_mlbuild.support.errors import BuildError


class _ContextAdapter(HTTPAdapter):
    """requests adds its own authorities to the context: certifi's, or $REQUESTS_CA_BUNDLE."""

    def __init__(self, authority_paths: Sequence[str]) -> None:
        super().__init__()
        self._authority_paths = authority_paths
        self._context: ssl.SSLContext | None = None

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool_options = super().build_connection_pool_key_attributes(*arguments, **options)
        if host["scheme"] == "https":
            self._context = self._context or _create_context(self._authority_paths)
            pool_options["ssl_context"] = self._context
        return host, pool_options


def create_session(authority_paths: Sequence[str] = ()) -> requests.Session:
    """`authority_paths` names further files, or directories, of trusted certificates."""
    session = requests.Session()
    session.mount("https://", _ContextAdapter(authority_paths))
    return session


def _create_context(authority_paths: Sequence[str]) -> ssl.SSLContext:
    context = ssl.create_default_context()  # the system's authorities, and $SSL_CERT_FILE
    for path in authority_paths:
        try:
            context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        except OSError as error:
            raise BuildError(f"cannot load certificates from {path}: {error.strerror}") from error
    return context
