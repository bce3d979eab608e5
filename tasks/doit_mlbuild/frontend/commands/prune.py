"""The prune command: evict old packages, and delete the sources and toolchains that nothing uses.

Like a conservative garbage collector, it keeps whatever a project's state mentions by digest.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from doit_mlbuild.engine import cache_users
from doit_mlbuild.engine.package_cache.cache import PackageCache
from doit_mlbuild.engine.package_cache.storage import FileStorage
from doit_mlbuild.engine.workspace import get_cache_directory
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.source.steps.fetch import FetchStep
from doit_mlbuild.support import files, units
from doit_mlbuild.toolchain import conda

# A file state has its type letter, which may be an f, before its 64 digits.
_DIGEST_PATTERN = re.compile(r"\b(?:[fx](?=[0-9a-f]{64}\b))?([0-9a-f]{16,128})\b")


def prune_caches(project: Project) -> None:
    settings, cache_dir = project.parse_shared_settings(), get_cache_directory()
    for storage in PackageCache(settings, cache_dir, project.root).writable_backends:
        if isinstance(storage, FileStorage):
            freed_bytes = storage.evict_entries(settings.package_cache_size)
            print(f"{storage.address}: freed {units.format_size(freed_bytes)}")
    cache_users.wait_for_other_runs(cache_dir)
    local = _collect_digests(_list_state_files(project.root))
    used = local.union(*map(_list_pins, project.plans))
    for root in cache_users.list_projects(cache_dir):
        # Another project's recipes are not loaded, so all of their pins count.
        is_loaded = root == project.root and not project.errors
        used |= _collect_digests(
            [*_list_state_files(root), *([] if is_loaded else root.glob("configs/*.*"))]
        )
    # A commit's record names its files and its submodules' commits.
    pending = set(used)
    while pending:
        records = (path for path in cache_dir.glob("unpacked/*.json") if path.stem in pending)
        pending = _collect_digests(records) - used
        used |= pending
    for title, paths in (
        ("toolchains", _find_unused_toolchains(cache_dir, used)),
        ("downloads", _find_unused_downloads(cache_dir, used)),
        ("source store", _find_unused_sources(cache_dir, used)),
        ("work/.objects", _find_unused_blobs(project.root / "work/.objects", local)),
    ):
        print(f"{title}: freed {units.format_size(sum(map(_remove_and_measure, paths)))}")


def _list_state_files(root: Path) -> list[Path]:
    """Return the files that name what each variant's source tree and toolchain are made from."""
    paths = []
    for directory in root.glob("work/*/.state"):
        variant = directory.parent.name
        consumers = [directory / f"steps/{kind}-{variant}.json" for kind in ("source", "toolchain")]
        text = b"".join(path.read_bytes() for path in consumers if path.exists())
        # The result of a step that has left the recipe stays on disk, but is no longer consumed.
        paths += [
            path
            for path in directory.glob("steps/*.json")
            if os.fsencode(f"/{path.stem}.stamp") in text
            or files.get_ctime_ns(path) >= files.get_ctime_ns(consumers[0])
        ]
        paths += [
            *consumers,
            *directory.glob("tree/*.json"),
            directory / "build/configuration.json",
        ]
    return paths


def _collect_digests(paths: Iterable[Path]) -> set[str]:
    digests = set()
    for path in paths:
        with suppress(FileNotFoundError, IsADirectoryError):
            digests.update(_DIGEST_PATTERN.findall(os.fsdecode(path.read_bytes())))
    return digests


def _list_pins(plan: Plan) -> Iterator[str]:
    """Yield the digests of what `plan` would fetch, since its work directory may be deleted."""
    yield os.path.basename(plan.toolchain.get_conda_prefix())
    yield from (
        pin for step in plan.steps if isinstance(step, FetchStep) for pin in step.list_pins()
    )


def _find_unused_toolchains(cache_dir: Path, used: set[str]) -> Iterator[Path]:
    tracer = conda.get_prefix(
        files.load_record(cache_dir / "tracer.json", tuple[str, ...]) or (), cache_dir
    )
    for prefix in [each for each in cache_dir.glob("toolchains/*") if each.is_dir()]:
        if prefix.name not in used and prefix != tracer:
            yield from (prefix / conda.COMPLETION_MARKER, prefix)  # in this order, for a kill
    installed = {path.stem for path in cache_dir.glob("toolchains/*/conda-meta/*.json")}
    packages = cache_dir.glob("conda/packages/*")
    yield from [each for each in packages if each.is_dir() and each.name not in installed]


def _find_unused_downloads(cache_dir: Path, used: set[str]) -> Iterator[Path]:
    yield from [each for each in cache_dir.glob("downloads/*") if each.name not in used]
    for mirror in list(cache_dir.glob("git/*.git")):
        pinned = {path.name for path in mirror.glob("refs/pinned/*")}
        if used.isdisjoint(pinned | _collect_digests([mirror / "packed-refs"])):
            yield mirror


def _find_unused_sources(cache_dir: Path, used: set[str]) -> Iterator[Path]:
    # An archive is unpacked again if its record or one of its files is missing.
    for record in list(cache_dir.glob("unpacked/*")):
        if record.stem not in used and not used.issuperset(_collect_digests([record]) or {""}):
            yield record
    yield from _find_unused_blobs(cache_dir / "objects", used)


def _find_unused_blobs(store: Path, used: set[str]) -> list[Path]:
    paths = (*store.glob("*.part"), *store.glob("??/*"))
    return [path for path in paths if path.parent.name + path.name not in used]


def _remove_and_measure(path: Path) -> int:
    """Remove `path`, and return the bytes freed. A file with another hard link frees none."""
    paths = [str(path), *(f"{d}/{name}" for d, _, names in os.walk(path) for name in names)]
    statuses = [os.lstat(each) for each in paths if os.path.lexists(each)]
    files.remove_path(path)
    return sum(each.st_size for each in statuses if each.st_nlink == 1)
