"""`git:` sources: fetch single commits into a bare mirror that all projects share."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple

from doit_mlbuild.engine.content_store import ContentStore
from doit_mlbuild.execution import process
from doit_mlbuild.source import lfs, limits
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.locks import acquire_lock
from doit_mlbuild.support.network import NetworkPolicy
from doit_mlbuild.support.secrets import redact_secrets

_MIN_VERSION = (2, 20)  # for --filter=tree:0
_MAX_LFS_PATHS_PER_COMMAND = 200
_ALL_REFSPECS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
_DEFAULT_ENVIRONMENT = {
    "GIT_TERMINAL_PROMPT": "0",  # hosts respond to a misspelled URL by requesting a password
    "GIT_HTTP_LOW_SPEED_LIMIT": "1",
    "GIT_HTTP_LOW_SPEED_TIME": "60",
}
# Git sets these inside a hook, where they would redirect our commands to the user's repository.
_REPOSITORY_VARIABLE_PATTERN = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|\w*OBJECT_DIR\w+)"
)


class SubmoduleLink(NamedTuple):
    path: str  # relative to the superproject's root
    commit: str
    url: str  # as declared in .gitmodules, so possibly relative


def get_user_environment() -> dict[str, str]:
    """Return the environment in which git has the user's credentials, proxies and configuration."""
    names = (name for name in os.environ if not _REPOSITORY_VARIABLE_PATTERN.fullmatch(name))
    return _DEFAULT_ENVIRONMENT | {name: os.environ[name] for name in names}


def check_version() -> Iterator[BuildError]:
    output = process.decode_output(process.run_command(["git", "--version"], check=False))
    if (match := re.search(r"(\d+)\.(\d+)", output)) and tuple(
        map(int, match.groups())
    ) < _MIN_VERSION:
        yield BuildError(
            f"git {'.'.join(map(str, _MIN_VERSION))} or later is required, "
            f"but {shutil.which('git')} is {output}"
        )


def canonicalize_url(url: str) -> str:
    """Return `url` without credentials, query, trailing slash or `.git` suffix."""
    return redact_secrets(url).rstrip("/").removesuffix(".git")


def resolve_relative_url(parent_url: str, url: str) -> str:
    """Resolve a .gitmodules `url` that starts with ./ or ../ against `parent_url`."""
    if not url.startswith(("./", "../")):
        return url
    base_url = parent_url.rstrip("/") + "/"
    while url.startswith(("./", "../")):
        segment, _, url = url.partition("/")
        if segment == "..":
            base_url = re.sub(r"[^/:]+/$", "", base_url)
    return base_url + url


@contextmanager
def open_temporary_repository() -> Iterator[tuple[list[str], Path]]:
    """Yield the start of a git command in a new empty repository, and the repository's path."""
    with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
        process.run_command(["git", "init", "--quiet", "--bare", "--template=", directory])
        # A name such as git~1 is special only on Windows.
        yield ["git", f"--git-dir={directory}", "-c", "core.protectNTFS=false"], Path(directory)


class Repository:
    def __init__(self, urls: Sequence[str], cache_directory: Path, network: NetworkPolicy) -> None:
        self.display_url = canonicalize_url(urls[0])
        self._urls = urls
        self._network = network
        name = re.sub(r"[^\w.-]", "", os.path.basename(self.display_url))[:60]
        self._mirror_directory = (
            cache_directory / "git" / f"{name}-{files.digest_value(self.display_url)[:12]}.git"
        )

    def resolve_ref(self, ref: str) -> str | None:
        """Return the commit that `ref` points to on the remote, or None if it does not exist."""
        peeled_ref = f"{ref}^{{}}"
        output = os.fsdecode(self._run_remote_command(["ls-remote"], [ref, peeled_ref]).stdout)
        commits_by_ref = {name: commit for commit, name in map(str.split, output.splitlines())}
        return commits_by_ref.get(peeled_ref) or commits_by_ref.get(ref)

    def resolve_abbreviated_commit(self, prefix: str) -> str | None:
        """Return the commit hash that starts with `prefix`, or None unless exactly one does."""
        with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
            # Servers do not resolve abbreviations, so clone the history without trees or blobs.
            self._run_remote_command(["clone", "--quiet", "--bare", "--filter=tree:0"], [directory])
            result = process.run_command(["git", f"--git-dir={directory}", "rev-list", "--all"])
        matches = [commit for commit in result.stdout.decode().split() if commit.startswith(prefix)]
        return matches[0] if len(matches) == 1 else None

    def export_commit(self, commit: str, archive_path: Path) -> list[SubmoduleLink]:
        """Write the files of `commit` as a tar to `archive_path`, and return its submodules."""
        with acquire_lock(self._mirror_directory.with_suffix(".lock"), self.display_url):
            self._initialize_mirror()
            if not self._has_commit(f"refs/pinned/{commit}"):
                self._fetch_commit(commit)
            listing = os.fsdecode(self._run_git("ls-tree", "-r", "-l", "-z", commit).stdout)
            sizes = re.findall(r"(?:^|\0)\d+ blob \w+ +(\d+)", listing)
            limits.check_source_size(self.display_url, len(sizes), sum(map(int, sizes)))
            self._run_git(
                "archive", "--format=tar", "--prefix=top/", f"--output={archive_path}", commit
            )
            return self._list_submodules(commit, listing)

    def list_lfs_paths(self, commit: str, paths: Iterable[str]) -> list[str]:
        """Return those of `paths` that the .gitattributes files of `commit` assign to Git LFS."""
        with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
            command = ["git", f"--git-dir={self._mirror_directory}", f"--work-tree={directory}"]
            env = process.get_minimal_environment() | {"GIT_INDEX_FILE": f"{directory}/index"}
            process.run_command([*command, "read-tree", commit], env=env)
            result = process.run_command(
                [*command, "check-attr", "--cached", "--stdin", "-z", "filter"],
                cwd=Path(directory),
                env=env,
                stdin=os.fsencode("".join(f"{path}\0" for path in paths)),
            )
        fields = os.fsdecode(result.stdout).split("\0")
        return [
            path for path, value in zip(fields[::3], fields[2::3], strict=False) if value == "lfs"
        ]

    def import_lfs_files(
        self, commit: str, pointers: Mapping[str, lfs.Pointer], store: ContentStore
    ) -> None:
        """Download the content that `pointers` name, by path in `commit`, into `store`."""
        directory = self._mirror_directory
        with acquire_lock(directory.with_suffix(".lock"), self.display_url):
            self._initialize_mirror()
            if not self._has_commit(f"refs/pinned/{commit}"):
                self._fetch_commit(commit)
            options = [f"--git-dir={directory}", "-c", "lfs.storage=lfs", "-c", "lfs.fetchexclude="]
            server = self._run_git("config", f"--blob={commit}:.lfsconfig", "lfs.url", check=False)
            for url in (
                self._network.resolve_urls([os.fsdecode(server.stdout).strip()])
                if server.stdout
                else ()
            ):
                options += ["-c", f"lfs.url={url}"]
            # The option takes comma-separated patterns, and has no quoting.
            patterns = [re.sub(r"[^\w./-]+", "*", path, flags=re.ASCII) for path in pointers]
            for start in range(0, len(patterns), _MAX_LFS_PATHS_PER_COMMAND):
                include = ",".join(patterns[start : start + _MAX_LFS_PATHS_PER_COMMAND])
                self._run_remote_command(
                    [*options, "lfs", "fetch", f"--include={include}"], [commit]
                )
            for path, (digest, _) in pointers.items():
                content = directory / "lfs/objects" / digest[:2] / digest[2:4] / digest
                with open(content if content.exists() else os.devnull, "rb") as stream:
                    if store.add_stream(stream) != manifest.make_file_state(digest):
                        raise BuildError(f"{self.display_url} did not supply the content of {path}")
            files.remove_path(directory / "lfs")

    def _initialize_mirror(self) -> None:
        directory = self._mirror_directory
        # The caller holds the mirror's lock, so any git lock file belongs to a killed process.
        for stale_lock in directory.glob("**/*.lock"):
            stale_lock.unlink()
        process.run_command(["git", "init", "--quiet", "--bare", "--template=", directory])
        # Disable the export attributes, so that `git archive` has the contents of a checkout.
        files.write_bytes(directory / "info/attributes", b"* -export-ignore -export-subst\n")

    def _fetch_commit(self, commit: str) -> None:
        arguments = [
            f"--git-dir={self._mirror_directory}",
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-auto-gc",
            "--no-recurse-submodules",
        ]
        try:
            self._run_remote_command([*arguments, "--depth=1"], [f"+{commit}:refs/pinned/{commit}"])
        except BuildError:
            # Some servers reject a fetch by commit hash, and serve only branches and tags.
            arguments += ["--unshallow"] if (self._mirror_directory / "shallow").exists() else []
            self._run_remote_command(arguments, _ALL_REFSPECS)
            if not self._has_commit(commit):
                raise BuildError(f"{self.display_url} has no commit {commit}") from None
            self._run_git("update-ref", f"refs/pinned/{commit}", commit)

    def _has_commit(self, revision: str) -> bool:
        return not self._run_git("cat-file", "-e", f"{revision}^{{commit}}", check=False).returncode

    def _list_submodules(self, commit: str, tree_listing: str) -> list[SubmoduleLink]:
        result = self._run_git(
            "config", "--null", "--list", f"--blob={commit}:.gitmodules", check=False
        )
        config_items = (item.partition("\n") for item in os.fsdecode(result.stdout).split("\0"))
        config = {key: value for key, _, value in config_items}
        urls_by_path = {
            os.path.normpath(path): config.get(f"{section}.url", "")
            for key, path in config.items()
            if (section := key.removesuffix(".path")) != key
            and config.get(f"{section}.update") != "none"
        }
        return [
            SubmoduleLink(path, submodule_commit, url)
            for submodule_commit, path in re.findall(
                r"(?:^|\0)160000 commit (\w+) +-\t([^\0]+)", tree_listing
            )
            if (url := urls_by_path.get(path))
        ]

    def _run_git(self, *arguments: str, check: bool = True) -> CompletedProcess[bytes]:
        return process.run_command(
            ["git", f"--git-dir={self._mirror_directory}", *arguments], check=check
        )

    def _run_remote_command(
        self, options: Sequence[str], operands: Sequence[str]
    ) -> CompletedProcess[bytes]:
        """Run `git <options> -- <url> <operands>` for each URL, and return the first success."""
        failures = []
        for url in self._network.resolve_urls(self._urls):
            command = ["git", "-c", "protocol.ext.allow=never", *options, "--", url, *operands]
            result = process.run_command(command, env=get_user_environment(), check=False)
            if not result.returncode:
                return result
            failures.append(
                f"  {url}: " + (result.stderr.decode(errors="replace").strip().partition("\n")[0])
            )
        raise BuildError(f"cannot fetch {self.display_url}", hint="\n".join(failures))
