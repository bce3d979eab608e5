"""The audit of a package's files and links for references that break on another machine."""

import mmap
import os
import posixpath
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from doit_mlbuild.engine.runner import PRIVATE_DIRECTORY_PREFIX
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.packaging import elf, static_library
from doit_mlbuild.source import lfs
from doit_mlbuild.support import console, manifest
from doit_mlbuild.support.errors import BuildError, Location, format_truncated_list

_MAX_DECOMPRESSED_BYTES = 16 << 20
_MARKER = os.fsencode(f"/{PRIVATE_DIRECTORY_PREFIX}")
_PRIVATE_PATTERN = re.compile(_MARKER + rb"\w{8}/(destdir|home|tmp)\b")


def is_build_path(workspace: Workspace, path: str) -> bool:
    """Return True if the absolute `path` is in the work directories or the cache."""
    roots = [workspace.root / "work", workspace.cache_dir]
    return bool(_PRIVATE_PATTERN.search(os.fsencode(path))) or any(
        Path(candidate).is_relative_to(root)
        for candidate in (os.path.normpath(path), os.path.realpath(path))
        for root in (*roots, *(each.resolve() for each in roots))
    )


def check_links(workspace: Workspace, tree: manifest.Manifest) -> None:
    for path, target in (
        (p, manifest.get_value(s)) for p, s in tree.items() if manifest.is_link(s)
    ):
        # One level above the prefix is the root directory.
        is_outside = manifest.join_path(posixpath.dirname(path), target).startswith("../../")
        if is_build_path(workspace, target) if target.startswith("/") else is_outside:
            raise BuildError(
                f"{path} links to {target}, which is not there once the package is installed",
                hint="Package the file itself, or replace the link under 'links'.",
            )


def check_contents(
    workspace: Workspace, name: str, origins: Mapping[str, Path], location: Location
) -> None:
    """Report each file that names a build directory. `origins` has the files of package `name`."""
    work_paths = {os.fsencode(each) for each in (workspace.work_dir, workspace.work_dir.resolve())}
    toolchains = os.fsencode(workspace.cache_dir / "toolchains")
    pointers, paths = [], []
    for path, origin in origins.items():
        if not (size := origin.stat().st_size):
            continue
        with origin.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            pointers += [path] * bool(
                size <= lfs.MAX_POINTER_BYTES and lfs.parse_pointer(mapped[:])
            )
            content: mmap.mmap | bytes = mapped
            if path.endswith(".gz"):  # such as a manual page
                import gzip

                with suppress(OSError, EOFError, zlib.error):
                    content = gzip.GzipFile(fileobj=file).read(_MAX_DECOMPRESSED_BYTES)
            # A binary's only mention of its toolchain is usually a record of its compiler flags.
            is_binary = content[:8].startswith((elf.MAGIC, static_library.MAGIC))
            needles = work_paths if is_binary else {*work_paths, toolchains}
            if any(content.find(each, 0) >= 0 for each in needles) or (
                (offset := content.find(_MARKER, 0)) >= 0
                and _PRIVATE_PATTERN.search(content, offset)
            ):
                paths.append(path)
    if pointers:
        raise BuildError(
            f"{format_truncated_list(pointers)} in {name} is only a Git LFS pointer",
            location,
            "Use a git source, which fetches LFS files, or run 'git lfs pull' in your checkout. "
            "If it is not needed, list it under 'drop'.",
        )
    if paths:
        console.log_notice(
            f"{location}: {format_truncated_list(paths, 20)} in {name} contains the path of a "
            "build directory or the toolchain, which other machines do not have"
        )
