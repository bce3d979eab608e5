"""Download from one URL, with timeouts, retries and resumption."""

import math
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests
import urllib3

from doit_mlbuild.source import limits, pip_settings
from doit_mlbuild.support import console, units
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.secrets import redact_secrets

T = TypeVar("T")
_TIMEOUTS_SECONDS = (15, 60)  # connect timeout, read timeout
_RETRY_DELAYS_SECONDS = (0.25, 1.0, 3.0)
_RETRY_AFTER_NOTICE_SECONDS = 5
_MAX_WAIT_SECONDS = 600  # in total, for Retry-After headers
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def fetch_page(url: str, session: requests.Session, accepted_types: str) -> requests.Response:
    def send_request() -> requests.Response:
        response = session.get(url, timeout=_TIMEOUTS_SECONDS, headers={"Accept": accepted_types})
        response.raise_for_status()
        return response

    return _retry_request(url, send_request, lambda: 0)


def download_file(
    url: str, partial_path: Path, display_name: str, *, is_index_file: bool = False
) -> bool:
    """Download `url` to `partial_path`, resuming after any bytes that the file already has.

    Return True if the server declared them gzip-encoded.
    """
    if path := _resolve_file_url(url):
        limits.check_source_size(display_name, 1, path.stat().st_size)
        shutil.copyfile(path, partial_path)
        return False
    partial_path.touch()
    session = (
        pip_settings.get_index_session()
        if is_index_file
        else pip_settings.get_download_session(is_secure=url.lower().startswith("https:"))
    )
    headers = {"Accept-Encoding": "identity"}

    def send_request() -> bool:
        offset = partial_path.stat().st_size
        range_header = {"Range": f"bytes={offset}-"} if offset else {}
        with session.get(
            url, headers=headers | range_header, stream=True, timeout=_TIMEOUTS_SECONDS
        ) as response:
            if response.status_code == requests.codes.range_not_satisfiable and offset:
                partial_path.write_bytes(b"")
                return send_request()
            response.raise_for_status()
            if response.status_code != requests.codes.partial_content:
                offset = 0
            if (etag := response.headers.get("ETag", "")).startswith('"'):
                headers["If-Range"] = etag
            total_bytes = offset + (response.raw.length_remaining or 0)
            limits.check_source_size(display_name, 1, total_bytes)
            with (
                partial_path.open("ab" if offset else "wb") as output,
                console.open_progress_bar(
                    display_name, initial=offset, total=total_bytes, unit="B", unit_scale=True
                ) as progress_bar,
            ):
                for chunk in response.raw.stream(1 << 16, decode_content=False):
                    progress_bar.update(output.write(chunk))
                    limits.check_source_size(display_name, 1, output.tell())
        return response.headers.get("Content-Encoding") == "gzip"

    return _retry_request(url, send_request, lambda: partial_path.stat().st_size)


def _resolve_file_url(url: str) -> Path | None:
    url_parts = urlsplit(url)
    if url_parts.scheme != "file":
        return None
    path = Path(url2pathname(url_parts.path))
    if url_parts.netloc not in ("", "localhost") or not path.is_file():
        raise BuildError(f"{url} is not a file on this machine")
    return path


def _retry_request(
    url: str, send_request: Callable[[], T], get_received_bytes: Callable[[], int]
) -> T:
    delays, max_received_bytes = iter(_RETRY_DELAYS_SECONDS), get_received_bytes()
    waited_seconds = 0.0
    while True:
        try:
            return send_request()
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            if get_received_bytes() > max_received_bytes:
                max_received_bytes, delays = get_received_bytes(), iter(_RETRY_DELAYS_SECONDS)
            cause, is_transient = _describe_failure(error)
            delay = _get_retry_after(error) or next(delays, None)
            if delay is None or not is_transient:
                raise BuildError(f"{url} failed with {cause}") from None
            if delay >= _RETRY_AFTER_NOTICE_SECONDS:
                cause += f", and asks for a retry after {units.format_duration(delay)}"
            if (
                _get_retry_after(error)
                and (waited_seconds := waited_seconds + delay) > _MAX_WAIT_SECONDS
            ):
                limit = f"the limit for waiting is {_MAX_WAIT_SECONDS // 60} min"
                raise BuildError(f"{url} failed with {cause}; {limit}") from None
            if delay >= _RETRY_AFTER_NOTICE_SECONDS:
                console.log_notice(redact_secrets(f"{url} answered {cause}"))
            time.sleep(delay)


def _describe_failure(error: Exception) -> tuple[str, bool]:
    """Return the cause of `error`, and whether a retry may succeed.

    The library's own message is omitted, since it may contain an access token from the URL.
    """
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        advice = "; put its credentials in the URL or in ~/.netrc" if status == 401 else ""
        return f"HTTP {status}{advice}", status in _TRANSIENT_STATUS_CODES
    if match := re.search(r"certificate verify failed: (.*?) \(_ssl", str(error)):
        advice = "to trust an authority, set SSL_CERT_FILE or pip's 'cert'"
        return f"an invalid certificate ({match[1]}); {advice}", False
    if isinstance(error, requests.exceptions.InvalidURL):
        return "an invalid URL; percent-encode any / or @ in its password", False
    if isinstance(error, requests.exceptions.InvalidSchema):
        return "an unsupported scheme; a SOCKS proxy needs the PySocks package", False
    return type(error).__name__, True


def _get_retry_after(error: Exception) -> float:
    """Return the seconds that the response's Retry-After header asks for, or 0."""
    if not isinstance(error, requests.HTTPError) or error.response is None:
        return 0
    try:
        seconds = urllib3.Retry().parse_retry_after(error.response.headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0
    return math.ceil(seconds)
