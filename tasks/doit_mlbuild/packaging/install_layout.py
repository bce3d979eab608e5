"""Map a package's files to destinations under a prefix, or in an interpreter's site-packages."""

import os
import posixpath
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from doit_mlbuild.backends.staging import SITE_PACKAGES_PATTERN
from doit_mlbuild.execution import process
from doit_mlbuild.packaging import elf, tar
from doit_mlbuild.packaging.install_paths import PathResolver
from doit_mlbuild.packaging.steps.package import PackageStep
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError

_GENERIC_SHEBANG = b"#!/usr/bin/env python3\n"
_QUERY_SCRIPT = "from sysconfig import *; print(get_python_version(), get_path('platlib'), end='')"


class Interpreter(NamedTuple):
    path: str
    version: str
    site_packages: str


def find_interpreter(prefix: Path, python: str | None) -> Interpreter | None:
    """Return the interpreter that `python` names, by default `prefix`/bin/python3 if it exists."""
    path = os.path.expanduser(python or prefix)
    executable = shutil.which(f"{path}/bin/python3" if os.path.isdir(path) or not python else path)
    if not executable and python:
        raise BuildError(f"python={python} is neither an interpreter nor a venv")
    if not executable:
        return None
    output = os.fsdecode(process.run_command([executable, "-Ic", _QUERY_SCRIPT]).stdout)
    return Interpreter(os.path.abspath(executable), *output.split(" ", 1))


def get_destination(path: str, python: Interpreter | None) -> str:
    """Return where the package's `path` goes: relative to the prefix, or in `python`'s packages."""
    match = SITE_PACKAGES_PATTERN.match(path)
    return python.site_packages + path[match.end() :] if python and match else path


class InstallLayout:
    def __init__(
        self,
        prefix: Path,
        python: Interpreter | None,
        package: PackageStep,
        resolver: PathResolver,
        scratch_directory: Path,
    ) -> None:
        self._prefix, self._python, self._resolver = prefix, python, resolver
        self._file_states = dict(package.result.value.files)
        # Both are keyed by the path in the archive.
        self.destinations = {
            path: (
                resolver.resolve_directory if state == manifest.DIRECTORY else resolver.resolve_file
            )(get_destination(path, python))
            for path, state in self._file_states.items()
        }
        self.rewritten_files: dict[str, Path] = {}
        if python:
            _check_python_version(package, python)
        self._relocate_symlinks()
        self._rewrite_files(package, scratch_directory)
        self.installed_manifest: manifest.Manifest = {}
        for path, state in self._file_states.items():
            destination = self.destinations[path]
            if self.installed_manifest.setdefault(destination, state) != state:
                raise BuildError(
                    f"{path} and another file of {package.package_name} would both be "
                    f"{prefix / destination}, since a directory in the prefix is a symlink"
                )

    def _relocate_reference(self, path: str, target: str) -> str | None:
        """Return the absolute destination of `target`, if its relative path from `path` changes."""
        if manifest.escapes_root(target):
            return None
        relative = posixpath.relpath(target, posixpath.dirname(path) or ".")
        reached = os.path.join(posixpath.dirname(self.destinations[path]), relative)
        destination, resolve = get_destination(target, self._python), self._resolver.get_real_path
        return None if resolve(reached) == resolve(destination) else str(self._prefix / destination)

    def _relocate_symlinks(self) -> None:
        for path, state in self._file_states.items():
            target = manifest.join_path(posixpath.dirname(path), manifest.get_value(state))
            if manifest.is_link(state) and (new_target := self._relocate_reference(path, target)):
                self._file_states[path] = manifest.make_link_state(new_target)

    def _rewrite_files(self, package: PackageStep, scratch_directory: Path) -> None:
        """Set scripts' shebangs to the interpreter, and run paths to relocated libraries."""
        python, old_run_paths = self._python, package.result.value.run_paths
        new_run_paths = {
            path: [
                self._relocate_reference(path, elf.resolve_origin(run_path, path)) or run_path
                for run_path in old_run_paths[path]
            ]
            for path in old_run_paths
        }
        paths = {path for path in old_run_paths if new_run_paths[path] != old_run_paths[path]}
        if python and any(map(SITE_PACKAGES_PATTERN.match, self._file_states)):
            paths.update(
                path
                for path in self._file_states.keys() - old_run_paths.keys()
                if path.startswith("bin/") and manifest.is_file(self._file_states[path])
            )
        members = {path: package.result.value.hard_links.get(path, path) for path in paths}
        if paths:
            tar.extract_archive(package.archive, scratch_directory / "old", set(members.values()))
        for path in paths:
            file = self.rewritten_files[path] = scratch_directory / "new" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(scratch_directory / "old" / members[path], file)
            if binary := elf.read_elf(file):
                elf.set_run_paths(file, binary, new_run_paths[path])
            elif python and (script := file.read_bytes()).startswith(_GENERIC_SHEBANG):
                file.write_bytes(_format_shebang(python.path) + script[len(_GENERIC_SHEBANG) :])
            self._file_states[path] = manifest.make_file_state(
                files.digest_file(file), executable=manifest.is_executable(self._file_states[path])
            )


def _check_python_version(package: PackageStep, python: Interpreter) -> None:
    abi_tag = package.wheel and re.search(
        r"-cp3(\d+)-cp3\1", next(iter(package.wheel.result.outputs))
    )
    if abi_tag and f"3.{abi_tag[1]}" != python.version:
        raise BuildError(
            f"{package.package_name} is built for Python 3.{abi_tag[1]}, not {python.version}",
            hint=f"Select an interpreter other than {python.path} with python=PATH.",
        )


def _format_shebang(python_path: str) -> bytes:
    if not re.search(r"\s", python_path):
        return os.fsencode(f"#!{python_path}\n")
    # The kernel splits a shebang at whitespace. sh runs the second line; Python parses a string.
    return os.fsencode(f"#!/bin/sh\n'''exec' {shlex.quote(python_path)} \"$0\" \"$@\"\n' '''\n")
