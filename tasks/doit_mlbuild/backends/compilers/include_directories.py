"""Track the file names in the include directories outside the work directory.

A depfile lists the headers that a compiler found, but not the paths that it tried first. So a newly
installed header, which hides another or satisfies `__has_include`, is detected from these names.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.support import files

_INCLUDE_OPTION_PATTERN = re.compile(
    r"\0(?:-I|-isystem=?|-iquote|-idirafter|--include-path=?)\0?([^\0]+)"
)
_SYSROOT_OPTION_PATTERN = re.compile(r"\0(?:--sysroot=?|-isysroot)\0?([^\0]+)")
_RESPONSE_FILE_PATTERN = re.compile(r"\0(?:@|--options-file[=\0])([^\0]+)")
_INCLUDE_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")


class DirectoryScan(Struct):
    states: dict[str, str]  # of the directory and each subdirectory, by input name
    digest: str
    paths: str  # every file's relative path, separated by NUL


class IncludeDirectories:
    """Each directory that a compiler has searched since the build directory was created."""

    def __init__(
        self,
        workspace: Workspace,
        state_path: Path,
        defaults: Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        """`defaults` is the compilers' built-in search path."""
        self._workspace, self._state_path = workspace, state_path
        self._defaults = [
            *defaults,
            *(d for n in _INCLUDE_VARIABLES for d in env.get(n, "").split(":")),
        ]
        stored = files.load_record(state_path, dict[str, DirectoryScan])
        self._scans, self.is_lost = stored or {}, stored is None
        self.changed_names: set[str] = set()  # of the files added or removed since the last save
        for root, old in list(self._scans.items()):
            if workspace.find_modified_inputs(old.states):
                new = self._scans[root] = self._scan_directory(root)
                changed = set(old.paths.split("\0")) ^ set(new.paths.split("\0"))
                self.changed_names.update(map(os.path.basename, changed))

    def get_inputs(self) -> dict[str, str]:
        return {name: state for scan in self._scans.values() for name, state in scan.states.items()}

    def save_scans(self) -> None:
        files.save_record(self._state_path, self._scans)

    def digest_search_path(self, arguments: Sequence[str], cwd: str) -> str:
        """Return a digest of the file names in the directories that a compiler command searches."""
        text = "\0".join(["", *arguments])
        for path in _RESPONSE_FILE_PATTERN.findall(text):
            with suppress(OSError, ValueError):
                text += "\0".join(["", *shlex.split(os.fsdecode(Path(cwd, path).read_bytes()))])
        directories = [*_INCLUDE_OPTION_PATTERN.findall(text), *self._defaults]
        directories += [f"{root}/usr/include" for root in _SYSROOT_OPTION_PATTERN.findall(text)]
        digests = []
        for root in (os.path.normpath(os.path.join(cwd, each)) for each in directories if each):
            if not self._is_excluded(root):
                if root not in self._scans:
                    self._scans[root] = self._scan_directory(root)
                    self.save_scans()  # before the compile, so that it is known after a kill
                digests.append(self._scans[root].digest)
        return files.digest_value(digests)[:16]

    def _is_excluded(self, directory: str) -> bool:
        workspace = self._workspace
        own = (f"{workspace.work_dir}/", f"{workspace.root}/dist/", f"{workspace.cache_dir}/")
        return f"{directory}/".startswith(own)

    def _scan_directory(self, root: str) -> DirectoryScan:
        states, paths = {}, []
        for directory in self._walk_directories(root, set()):
            name = self._workspace.get_relative_path(directory)
            # The state is read first, so that a file added during the scan is detected later.
            states[name] = self._workspace.get_file_state(name)
            with suppress(OSError):
                paths += [f"{directory[len(root) :]}/{each}" for each in os.listdir(directory)]
        text = "\0".join(sorted(paths))
        return DirectoryScan(states, files.digest_bytes(os.fsencode(text)), text)

    def _walk_directories(self, directory: str, visited: set[str]) -> Iterator[str]:
        if (real_path := os.path.realpath(directory)) in visited or self._is_excluded(directory):
            return
        visited.add(real_path)
        yield directory
        with suppress(OSError):
            for name in sorted(entry.name for entry in os.scandir(directory) if entry.is_dir()):
                yield from self._walk_directories(f"{directory}/{name}", visited)
