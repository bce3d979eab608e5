"""Check a binary, and write a copy that does not depend on where it was built."""

import os
import posixpath
import shutil
import stat
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from doit_mlbuild.execution import process
from doit_mlbuild.packaging import elf
from doit_mlbuild.packaging.references import is_build_path
from doit_mlbuild.support import manifest
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.toolchain import programs
from doit_mlbuild.toolchain.step import ToolchainStep


def describe_audit(toolchain: ToolchainStep) -> dict[str, str]:
    """Return the inputs of `Auditor`, for the `ActionSpec` of a step that uses it."""
    return {
        **{
            f"{name} architectures": " ".join(each)
            for name, each in toolchain.tools.architectures.items()
        },
        "symbols": toolchain.config.settings.symbols,
        "audit": str(toolchain.config.settings.audit),
    }


class Auditor:
    def __init__(
        self, toolchain: ToolchainStep, env: Mapping[str, str], installed_files: manifest.Manifest
    ) -> None:
        """`installed_files` is everything that will be installed together with the binaries."""
        self._toolchain, self._config, self._env = toolchain, toolchain.config, env
        self._directories_by_name: dict[str, list[str]] = {}
        for path in sorted(installed_files, key=lambda path: (path.count("/"), path)):
            directory, name = posixpath.split(path)
            if not _is_dangling_link(installed_files, path):
                self._directories_by_name.setdefault(name, []).append(directory or ".")

    def find_missing_libraries(self, binary: elf.Elf) -> list[str]:
        return [name for name in binary.needed if name not in self._directories_by_name]

    def finalize_binary(
        self, path: str, binary: elf.Elf, origin: Path, target: Path, *, strip: bool
    ) -> list[str]:
        """Copy `origin` to `target`, which will be installed as `path`. Return its run paths."""
        run_paths = binary.run_paths
        if self._config.settings.audit:
            self._check_binary(path, binary, origin)
            run_paths = self._compute_run_paths(path, binary)
        target.parent.mkdir(parents=True, exist_ok=True)
        if strip and self.can_strip(binary):
            options = ["--strip-unneeded"]
            if self._config.settings.symbols == "package":
                symbols = target.parent / ".symbols" / f"{target.name}.debug"
                self.save_symbols(origin, symbols)
                options.append(f"--add-gnu-debuglink={symbols}")
            self._run_objcopy(*options, origin, target)
        else:
            shutil.copyfile(origin, target)
        target.chmod(0o755 if origin.stat().st_mode & stat.S_IXUSR else 0o644)
        elf.set_run_paths(target, binary, run_paths)
        return run_paths

    def can_strip(self, binary: elf.Elf) -> bool:
        """objcopy supports one architecture: this machine's, or the cross toolchain's."""
        if binary.has_trailing_data or not binary.has_symbols or not self.is_for_target(binary):
            return False
        return self._config.arch == os.uname().machine or "OBJCOPY" in self._env

    def is_for_target(self, binary: elf.Elf) -> bool:
        return (binary.machine == _get_host_machine()) == (self._config.arch == os.uname().machine)

    def save_symbols(self, origin: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._run_objcopy("--only-keep-debug", origin, target)

    def _run_objcopy(self, *arguments: str | Path) -> None:
        name = self._env.get("OBJCOPY", "objcopy")
        if not (program := programs.find_program(name, self._env["PATH"])):
            raise programs.MissingToolsError([name])
        process.run_command([program, *arguments], env=self._env)

    def _check_binary(self, path: str, binary: elf.Elf, origin: Path) -> None:
        if binary.has_executable_stack:
            raise BuildError(
                f"{path} requests an executable stack",
                hint="glibc 2.41 and later refuse to load such a library. "
                "Link with -Wl,-z,noexecstack.",
            )
        for name, toolkit in self._toolchain.toolkits.items():
            expected = self._toolchain.tools.architectures[name]
            missing, actual = toolkit.find_missing_architectures(origin, binary.sections, expected)
            if missing and actual:
                raise BuildError(
                    f"{path} has no device code for {', '.join(missing)}",
                    hint=f"It contains {', '.join(actual)}. "
                    "The project may set its own architectures.",
                )
        for name in binary.needed:
            if "/" in name and self._is_build_path(name):
                raise BuildError(
                    f"{path} loads {name} from where it was built",
                    hint="Give that library a SONAME, or link it with -l.",
                )

    def _is_build_path(self, path: str) -> bool:
        """Return True if `path` is relative, or is in the work directories or the cache."""
        return not path.startswith(("/", "$")) or is_build_path(self._toolchain.workspace, path)

    def _compute_run_paths(self, path: str, binary: elf.Elf) -> list[str]:
        entries = [
            each for each in dict.fromkeys(binary.run_paths) if not self._is_build_path(each)
        ]
        own_directory = posixpath.dirname(path) or "."
        searched = {elf.resolve_origin(entry, path) for entry in entries}
        for name in binary.needed:
            candidates = self._directories_by_name.get(name)
            if candidates and searched.isdisjoint(candidates):
                directory = own_directory if own_directory in candidates else candidates[0]
                relative = posixpath.relpath(directory, own_directory)
                entries.append(f"$ORIGIN/{relative}".removesuffix("/."))
                searched.add(directory)
        return entries


def _is_dangling_link(tree: manifest.Manifest, path: str) -> bool:
    visited = set()
    while manifest.is_link(tree.get(path, manifest.ABSENT)) and path not in visited:
        visited.add(path)
        path = manifest.join_path(posixpath.dirname(path), manifest.get_value(tree[path]))
    return path not in tree and not path.startswith("/")


@cache
def _get_host_machine() -> str:
    from elftools.elf.elffile import ELFFile

    with open(sys.executable, "rb") as stream:
        return str(ELFFile(stream)["e_machine"])
