"""Find a release's file on the package indexes and `find-links` locations that pip uses."""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from unearth import Link, collector

from doit_mlbuild.source import archive_format, pip_settings, transfer
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.network import NetworkPolicy

_JSON_TYPE = "application/vnd.pypi.simple.v1+json"
_ACCEPTED_TYPES = f"{_JSON_TYPE}, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01"


def find_release_url(
    project: str, version: str, file_name: str | None, network: NetworkPolicy
) -> str:
    """Return the URL of `file_name`, or else of the release's source archive or pure wheel.

    Its fragment has the file's SHA-256, if the index states one.
    """
    settings = pip_settings.load_pip_settings()
    locations = [
        url if "://" in url else Path(url).expanduser().absolute().as_uri()
        for url in (
            *settings.find_links,
            *(f"{u.rstrip('/')}/{project}/" for u in settings.index_urls),
        )
    ]
    failures = [] if locations else ["  pip's no-index is set"]
    versions: set[Version] = set()
    for location in network.resolve_urls(locations) if locations else ():
        try:
            releases = [
                (link, _parse_release(link.filename, project)) for link in _list_links(location)
            ]
        except BuildError as error:
            failures.append(f"  {error}")
            continue
        versions.update(filter(None, (release for _, release in releases)))
        matches = [
            link
            for link, release in releases
            if (link.filename == file_name if file_name else _is_version(release, version))
        ]
        if matches:
            link = min(matches, key=lambda each: each.filename.endswith(".whl"))
            digests = (link.hash_option or {}).get("sha256", [])
            return "#sha256=".join([link.url_without_fragment, *digests[:1]])
    if versions:
        failures.append(
            f"Latest versions that have one: {', '.join(map(str, sorted(versions)[-5:]))}"
        )
    requested = file_name or f"source archive or pure wheel of {project} {version}"
    is_unreachable = (
        len(failures) == len(locations) and not versions and "HTTP 404" not in "".join(failures)
    )
    summary = "cannot read pip's index for the" if is_unreachable else "pip's index has no"
    raise BuildError(f"{summary} {requested}", hint="\n".join(failures))


def _list_links(url: str) -> Iterable[Link]:
    if re.search(archive_format.ARCHIVE_SUFFIX_PATTERN, urlsplit(url).path):  # from `find-links`
        return [Link(url)]
    if url.startswith("file:"):
        path = Path(url2pathname(urlsplit(url).path))
        if path.is_dir() and not (path / "index.html").exists():
            return [Link(child.as_uri()) for child in sorted(path.iterdir())]
        if not (page_path := path / "index.html" if path.is_dir() else path).is_file():
            raise BuildError(f"{url} does not exist")
        page = collector.IndexPage(Link(page_path.as_uri()), page_path.read_bytes(), None, "")
    else:
        response = transfer.fetch_page(url, pip_settings.get_index_session(), _ACCEPTED_TYPES)
        content_type = response.headers.get("Content-Type", "")
        page = collector.IndexPage(
            Link(response.url), response.content, response.encoding, content_type
        )
    is_json = page.content_type.startswith(_JSON_TYPE)
    try:
        return list((collector.parse_json_response if is_json else collector.parse_html_page)(page))
    except ValueError as error:
        raise BuildError(f"{url} is not a valid index page: {error}") from error


def _parse_release(file_name: str, project: str) -> Version | None:
    """Return the version of `file_name`, if it is a source archive or pure wheel of `project`."""
    try:
        if file_name.endswith("-none-any.whl"):
            name, version = parse_wheel_filename(file_name)[:2]
        else:  # older releases use other compression formats
            name, version = parse_sdist_filename(
                re.sub(r"\.(tar\.(bz2|xz)|tgz)$", ".zip", file_name)
            )
    except ValueError:
        return None
    return version if name == canonicalize_name(project) else None


def _is_version(release: Version | None, text: str) -> bool:
    try:
        return release == Version(text)
    except InvalidVersion:
        return False
