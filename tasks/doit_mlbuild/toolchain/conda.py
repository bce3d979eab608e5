"""Solve conda-forge packages with py-rattler, and install them in a prefix that projects share."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from doit_mlbuild.execution import process
from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.source.downloads import DownloadCache
from doit_mlbuild.source.remotes import Remote
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.locks import acquire_lock
from doit_mlbuild.support.network import is_local_url

if TYPE_CHECKING:
    from rattler import RepoDataRecord

PLATFORM = f"linux-{os.uname().machine.replace('x86_64', '64')}"
_ACTIVATION_SCRIPT = (
    'for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$script" >&2; done; env -0'
)
COMPLETION_MARKER = ".complete"
_RUN_PATH_LENGTH = 200
_PARALLEL_DOWNLOAD_COUNT = 8
_IGNORED_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL", "MLBUILD_RUN")


class Solution(NamedTuple):
    packages: tuple[str, ...]  # sorted, each as name=version=build
    checksums: dict[str, str]  # the SHA-256 of their files, by path in the channel


def solve_packages(
    specs: tuple[str, ...], cache_dir: Path, settings: Settings, platform: str = PLATFORM
) -> Solution:
    import rattler

    from doit_mlbuild.toolchain.event_loop import run_coroutine

    channel = settings.network.rewrite_url(_get_channel_url(settings))
    if not is_local_url(channel):
        settings.network.require_network("the conda toolchain")
    if channel.startswith("https:"):
        from doit_mlbuild.source import pip_settings

        pip_settings.export_authorities()
    # A build needs no GPU driver, and the lockfile must not depend on the host's CPU model.
    virtual_packages = [
        package
        for package in rattler.VirtualPackage.detect()
        if package.into_generic().name.normalized in ("__glibc", "__linux", "__unix")
    ]
    gateway = rattler.Gateway(cache_dir=cache_dir / "conda" / "repodata")
    platforms = [rattler.Platform(name) for name in (platform, "noarch")]
    try:
        records = run_coroutine(
            rattler.solve([channel], specs, gateway, platforms, virtual_packages=virtual_packages)
        )
    except Exception as error:  # rattler's exceptions have no common base class
        raise BuildError("cannot solve the toolchain's conda packages", hint=str(error)) from error
    return Solution(
        tuple(sorted(f"{r.name.normalized}={r.version}={r.build}" for r in records)),
        {f"{r.subdir}/{r.file_name}": r.sha256.hex() for r in records if r.sha256},
    )


def get_prefix(packages: tuple[str, ...], cache_dir: Path) -> Path:
    return cache_dir / "toolchains" / files.digest_value(sorted(packages))[:16]


def is_installed(prefix: Path) -> bool:
    return (prefix / COMPLETION_MARKER).exists()


def install_packages(solution: Solution, cache_dir: Path, settings: Settings) -> None:
    """The channel's index is not used, since it drops a broken build but keeps its file."""
    prefix = get_prefix(solution.packages, cache_dir)
    with acquire_lock(prefix.with_suffix(".lock"), "the toolchain"):
        if not is_installed(prefix):
            from concurrent.futures import ThreadPoolExecutor

            import rattler

            from doit_mlbuild.toolchain.event_loop import run_coroutine

            fetch = partial(_fetch_package, solution.checksums, cache_dir, settings)
            with ThreadPoolExecutor(_PARALLEL_DOWNLOAD_COUNT) as executor:
                records = list(executor.map(fetch, solution.packages))
            files.remove_path(prefix)
            try:
                run_coroutine(
                    rattler.install(
                        records,
                        prefix,
                        cache_dir=cache_dir / "conda" / "packages",
                        show_progress=False,
                    )
                )
            except Exception as error:  # rattler's exceptions have no common base class
                raise BuildError(f"cannot install the toolchain in {prefix}: {error}") from error
            for specs_path in prefix.glob("lib/gcc/*/*/specs"):
                padded_specs = _pad_run_paths(os.fsdecode(specs_path.read_bytes()), prefix)
                files.write_bytes(specs_path, os.fsencode(padded_specs))
            (prefix / COMPLETION_MARKER).touch()


def get_activation_variables(prefix: Path) -> dict[str, str]:
    """Return the variables that activation sets. The compilers need them to search `prefix`."""
    env = {"CONDA_PREFIX": str(prefix), "PATH": f"{prefix}/bin:/usr/local/bin:/usr/bin:/bin"}
    result = process.run_command(["bash", "-O", "nullglob", "-c", _ACTIVATION_SCRIPT], env=env)
    assignments = (item.partition("=") for item in os.fsdecode(result.stdout).split("\0") if item)
    return {
        name: _pad_run_paths(value, prefix)
        for name, _, value in assignments
        if name not in _IGNORED_VARIABLES
    }


def _pad_run_paths(options: str, prefix: Path) -> str:
    """Return `options` with each -rpath of `prefix`/lib padded with slashes to a fixed length.

    The audit erases this run path. A fixed length keeps a binary's layout independent of `prefix`.
    """
    pattern = rf"(?<=-rpath[ ,]){re.escape(str(prefix))}/lib\b(?!/)"
    return re.sub(pattern, lambda match: match[0].ljust(_RUN_PATH_LENGTH, "/"), options)


def _get_channel_url(settings: Settings) -> str:
    import rattler

    return rattler.Channel(settings.conda_channel).base_url


def _fetch_package(
    checksums: Mapping[str, str], cache_dir: Path, settings: Settings, package: str
) -> "RepoDataRecord":
    """Download `package`. If `checksums` does not name its file, try each possible name."""
    import rattler

    from doit_mlbuild.toolchain.event_loop import run_coroutine

    stem = package.replace("=", "-")
    paths = [
        f"{d}/{stem}{suffix}" for suffix in (".conda", ".tar.bz2") for d in (PLATFORM, "noarch")
    ]
    pinned = [path for path in paths if path in checksums][:1]
    urls = [_get_channel_url(settings) + quote(path, safe="/!+") for path in pinned or paths]
    path, _ = DownloadCache(cache_dir, settings.network).fetch_file(
        Remote(stem, stem, f"conda {stem}", lambda: urls),
        {"sha256": checksums[pinned[0]]} if pinned else {},
    )
    try:
        return run_coroutine(rattler.RepoDataRecord.from_package_archive(path))
    except Exception as error:
        raise BuildError(f"{path.name} is not a readable conda package: {error}") from error
