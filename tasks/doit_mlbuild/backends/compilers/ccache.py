"""Configure ccache so that it hits across directories and never returns a stale object."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.engine.inputs import digest_cpu_features
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.support import console, files
from doit_mlbuild.support.network import is_local_url
from doit_mlbuild.support.secrets import redact_secrets

_VERSION = 2  # raise it when stored objects may be wrong
_TRANSACTION_MARKER = "ccache-on-trial"
_ENTRY_NAME_PATTERN = r"\w{30,}"  # excludes its counters and temporary files


def get_variables(backend: Backend, include_search_digest: str) -> dict[str, str]:
    """`include_search_digest` covers what changes an #include's result unnoticed by ccache."""
    workspace, settings = backend.workspace, backend.config.settings
    nvcc_flags = {k: v for k, v in backend.config.recipe.build.env.items() if k.startswith("NVCC_")}
    namespace = files.digest_value([_VERSION, backend.toolchain.tools.compiler_digest, nvcc_flags])
    variables = {
        # ccache expands variables in its settings, but only once, so a $ in a path is safe here.
        "MLBUILD_CCACHE": str(workspace.cache_dir / "ccache"),
        "MLBUILD_WORK": str(workspace.work_dir),
        "CCACHE_DIR": "${MLBUILD_CCACHE}",
        "CCACHE_CONFIGPATH": str(workspace.cache_dir / "ccache/ccache.conf"),
        "CCACHE_BASEDIR": "${MLBUILD_WORK}",
        "CCACHE_TEMPDIR": "${TMPDIR}",
        "CCACHE_COMPILERCHECK": "content",
        # Without these, nothing that uses a precompiled header is cached. Its own bytes are hashed
        # instead of its macros, and SOURCE_DATE_EPOCH fixes the time.
        "CCACHE_SLOPPINESS": "pch_defines,time_macros",
        "CCACHE_NAMESPACE": namespace[:16],
        "MLBUILD_CPU": digest_cpu_features()[:16],
        # Direct mode misses a new header that shadows an old one. ccache hashes this variable only
        # in that mode, so a new value forces preprocessor mode, where it can still hit.
        "OBJCPLUS_INCLUDE_PATH": f"/nonexistent/{include_search_digest[:16]}",
    }
    if not files.try_create_directory(workspace.cache_dir / "ccache"):
        variables |= {"CCACHE_READONLY": "1", "CCACHE_NOSTATS": "1"}
    if (url := settings.ccache_remote) and (is_local_url(url) or not settings.network.offline):
        # ccache only reads from it; launch.bash uploads.
        variables |= {
            "MLBUILD_REMOTE": url,
            "CCACHE_REMOTE_STORAGE": "${MLBUILD_REMOTE}|read-only",
            "MLBUILD_SHARE": "${MLBUILD_REMOTE}" if settings.upload else "",
        }
    return variables


def begin_cache_transaction(workspace: Workspace) -> None:
    """Start a period whose new cache entries `commit_or_roll_back_cache` keeps or deletes."""
    (workspace.state_dir / _TRANSACTION_MARKER).touch()


def commit_or_roll_back_cache(
    workspace: Workspace, are_inputs_unchanged: Callable[[], bool]
) -> None:
    """End the open transaction, if any. Delete its entries unless `are_inputs_unchanged()`.

    If a file is edited between ccache's hashing and its compiling, ccache stores the new object
    under the old hash. Nothing identifies that entry, so all of the transaction's entries go.
    """
    start_time_ns = files.get_ctime_ns(workspace.state_dir / _TRANSACTION_MARKER)
    if start_time_ns and not are_inputs_unchanged():
        for path in workspace.cache_dir.glob("ccache/[0-9a-f]/**/*"):
            if (
                re.fullmatch(_ENTRY_NAME_PATTERN, path.name)
                and files.get_ctime_ns(path) >= start_time_ns
            ):
                files.remove_path(path)
    files.remove_path(workspace.state_dir / _TRANSACTION_MARKER)


@contextmanager
def collect_statistics(backend: Backend) -> Iterator[dict[str, str]]:
    """Yield variables that make ccache log this build's results; then add them to the backend's."""
    log = backend.workspace.state_dir / "ccache-counts"
    log.write_bytes(b"")
    try:
        yield {"CCACHE_STATSLOG": "${MLBUILD_WORK}/.state/ccache-counts"}
    finally:
        counts = Counter(log.read_bytes().splitlines())
        backend.statistics.hits += counts[b"direct_cache_hit"] + counts[b"preprocessed_cache_hit"]
        backend.statistics.misses += counts[b"cache_miss"]
        if counts[b"remote_storage_error"] or counts[b"remote_storage_timeout"]:
            url = redact_secrets(backend.config.settings.ccache_remote)
            console.log_notice(f"ccache_remote: requests to {url} failed; compiled without it")
