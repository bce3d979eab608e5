"""Precompile the leading #include lines of the sources that the user is editing.

After a build that only recompiled such sources, an idle-priority process outlives doit to prepare
their headers. Later compiles use a header only if it gave the same bytes as that build.
"""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.execution import precompiler
from doit_mlbuild.support import files

MIN_HEADER_COUNT = 200  # with fewer, a compile is too short to gain
_MAX_SOURCE_COUNT = 4  # a precompiled header takes up to 300 MB
_DIRECTORY = "precompiled"
_COMMAND = [sys.executable, "-IS", precompiler.__file__]


class EditedSources:
    def __init__(self, backend: Backend, sources: Collection[str], environment_digest: str) -> None:
        """`sources` are absolute paths. `environment_digest` covers what no command line shows."""
        self._backend, self._digest = backend, environment_digest
        self._sources = sources if len(sources) <= _MAX_SOURCE_COUNT else ()
        self._root = backend.state_dir / _DIRECTORY
        self.pending_jobs: dict[str, dict[str, object]] = {}  # that lack a verdict, by object path

    def get_wrapper(self, arguments: list[str], cwd: str, output: str, search_digest: str) -> str:
        """Return the prefix that runs a compiler command with its precompiled header, or ""."""
        if not {"-c", "-MF"} <= {*arguments[:-1]} or "-x" in arguments:  # nvcc has -x cu
            return ""
        if os.path.join(cwd, arguments[arguments.index("-c") + 1]) not in self._sources:
            return ""
        directory = self._get_directory(path := os.path.join(cwd, output))
        key = files.digest_value([arguments, search_digest, self._digest])
        verdict = precompiler.Precompiler(str(directory)).get_verdict(key)
        if verdict is None:
            self.pending_jobs[path] = {"key": key, "arguments": arguments, "cwd": cwd}
        if not verdict:
            return ""
        script = f'#!/bin/sh\nexec {shlex.join([*_COMMAND, "compile", str(directory)])} "$@"\n'
        files.write_bytes(directory / "compile", os.fsencode(script), executable=True)
        return os.path.relpath(directory / "compile", cwd)

    def start_preparation(
        self, path: str, inputs: Collection[str], start_time_ns: int, env: Mapping[str, str]
    ) -> None:
        """`path` is a pending job's object, which was compiled from `inputs` after that time."""
        directory = self._get_directory(path)
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "lock").open("w") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # an earlier one may still run
            files.remove_path(directory / "verdict.json")
            files.save_record(directory / "job.json", self.pending_jobs[path])
            expected = {"inputs": list(inputs), "start_time_ns": start_time_ns}
            files.save_record(directory / "expected.json", expected)
            shutil.copyfile(path, directory / "expected.o")
            _start_process("prepare", directory, env)
        for oldest in sorted(self._root.iterdir(), key=files.get_ctime_ns)[:-_MAX_SOURCE_COUNT]:
            shutil.rmtree(oldest, ignore_errors=True)

    def _get_directory(self, object_path: str) -> Path:
        return self._root / files.digest_value(object_path)[:16]


def start_compiles(backend: Backend, paths: Collection[str]) -> None:
    """Start compiling those of the saved `paths` that have a header, before the build begins."""
    for path in backend.state_dir.glob(f"{_DIRECTORY}/*/job.json"):
        job = files.load_record(path, dict[str, str | list[str]]) or {}
        if not set(paths).isdisjoint(job.get("arguments", ())):
            _start_process("start", path.parent, backend.toolchain.environment.resolve_variables())


def _start_process(mode: str, directory: Path, env: Mapping[str, str]) -> None:
    subprocess.Popen(
        [*_COMMAND, mode, directory],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        umask=0o022,
    )
