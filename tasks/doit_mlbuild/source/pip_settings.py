"""pip's settings, from its files and variables, and HTTP sessions that follow them."""

import os
import ssl
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import msgspec
import requests
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth
from urllib3.exceptions import InsecureRequestWarning

from doit_mlbuild.engine import http
from doit_mlbuild.execution import process
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.secrets import register_secrets

# pip does not support being imported by another program, so this runs in a subprocess.
_PRINT_OPTIONS_SCRIPT = """
import json
from pip._internal.commands import create_command
print(json.dumps(vars(create_command("download").parse_args([])[0]), default=str))
"""


class PipSettings(msgspec.Struct):
    index_url: str
    extra_index_urls: list[str]
    no_index: bool
    find_links: list[str]
    trusted_hosts: list[str]
    timeout: float
    proxy: str | None
    cert: str | None
    client_cert: str | None

    @property
    def index_urls(self) -> list[str]:
        return [] if self.no_index else [self.index_url, *self.extra_index_urls]


class _TrustedHostAdapter(HTTPAdapter):
    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        options["verify"] = False
        return super().send(request, *arguments, **options)


class _PipSession(requests.Session):
    def __init__(self, settings: PipSettings) -> None:
        from unearth.auth import MultiDomainBasicAuth

        super().__init__()
        self._settings = settings
        self.adapters = get_download_session(is_secure=True).adapters.copy()  # type: ignore[attr-defined]
        urls = [*settings.index_urls, *settings.find_links]
        self._index_auth, self.auth = MultiDomainBasicAuth(False, urls), self._authenticate
        self._tokens = {
            url.netloc.rpartition("@")[2]: unquote(url.username)
            for url in map(urlsplit, urls)
            if url.username
        }
        self.cert = settings.client_cert
        for host in settings.trusted_hosts:
            warnings.filterwarnings("ignore", category=InsecureRequestWarning)
            for prefix in (f"https://{host}/", f"https://{host}:"):
                self.mount(prefix, _TrustedHostAdapter())

    def _authenticate(self, request: Any) -> Any:
        """Unlike unearth, pip also sends a user name that has no password, as a token."""
        request = self._index_auth(request)
        token = self._tokens.get(urlsplit(request.url).netloc)
        is_anonymous = "Authorization" not in request.headers
        return HTTPBasicAuth(token, "")(request) if token and is_anonymous else request

    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        if proxy := self._settings.proxy:  # as a request's option, it overrides the environment's
            options["proxies"] = {"http": proxy, "https": proxy}
        # pip's timeout can only lengthen ours.
        options["timeout"] = tuple(max(each, self._settings.timeout) for each in options["timeout"])
        return super().request(*arguments, **options)


@cache
def load_pip_settings() -> PipSettings:
    command = [sys.executable, "-Pc", _PRINT_OPTIONS_SCRIPT]
    if (result := process.run_command(command, env=os.environ, check=False)).returncode:
        raise BuildError("cannot read pip's settings", hint=process.decode_output(result))
    settings = msgspec.json.decode(result.stdout.splitlines()[-1], type=PipSettings, strict=False)
    for url in (*settings.index_urls, *settings.find_links, settings.proxy):
        register_secrets({"url": url})
    return settings


@cache
def get_index_session() -> requests.Session:
    """Return the session for a package index and its files, with all of pip's network settings."""
    return _PipSession(load_pip_settings())


@cache
def get_download_session(*, is_secure: bool) -> requests.Session:
    """Return the session for any other URL. Of pip's settings, only the authority applies."""
    return http.create_session(_list_pip_authorities() if is_secure else [])


@cache
def export_authorities() -> IO[bytes]:
    """Make native libraries, which read only $SSL_CERT_FILE, trust what downloads trust.

    The returned file must stay open. Child processes do not inherit the change.
    """
    paths = [ssl.get_default_verify_paths().cafile, requests.certs.where()]  # type: ignore[attr-defined]
    paths += [*map(os.getenv, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")), *_list_pip_authorities()]
    bundle = tempfile.NamedTemporaryFile(prefix="mlbuild-", buffering=0)  # noqa: SIM115
    bundle.write(b"\n".join(Path(p).read_bytes() for p in paths if p and os.path.isfile(p)))
    os.putenv("SSL_CERT_FILE", bundle.name)
    return bundle


def _list_pip_authorities() -> list[str]:
    with suppress(BuildError):  # an error in pip's files matters only to an index
        return list(filter(None, [load_pip_settings().cert]))
    return []
