"""Compile one edited source faster, with its leading #include lines precompiled.

Usage: precompiler.py MODE DIRECTORY [COMMAND...]. DIRECTORY/job.json describes the compile.

prepare   precompiles the lines, and records whether they give the object that the build made
start     compiles the source ahead of the build, which takes the result if no input has changed
compile   replaces COMMAND in the build

It runs as a script on the critical path, so it imports only a few standard modules.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Any

Signatures = dict[str, list[int]]
_PREAMBLE_PATTERN = re.compile(
    rb'(?:\xef\xbb\xbf)?(?:\s+|//.*|/\*(?s:.*?)\*/|#[ \t]*include[ \t]*(?:<.+?>|".+?"))*'
)
_INCLUDE_PATTERN = re.compile(rb'//.*|/\*(?s:.*?)\*/|#[ \t]*include[ \t]*(<.+?>|".+?")')
_DEPENDENCY_PATTERN = re.compile(r"(?:\\[ #]|[^\s\\]|\\(?!\n))+")


def render_header(source: str) -> bytes:
    """Return a header that includes what `source` does before any other directive or code."""
    with open(source, "rb") as stream:
        preamble = _PREAMBLE_PATTERN.match(stream.read())
    lines = []
    for name in filter(None, _INCLUDE_PATTERN.findall(preamble[0] if preamble else b"")):
        sibling = os.path.join(os.path.dirname(os.fsencode(source)), name[1:-1])
        is_sibling = name.startswith(b'"') and os.path.isfile(sibling)
        lines.append(b"#include %s\n" % (b'"%s"' % sibling if is_sibling else name))
    return b"".join(lines)


class Precompiler:
    def __init__(self, directory: str) -> None:
        self.directory, self._header = directory, f"{directory}/leading.h"
        job = self._load_record("job")
        self._key: str = job.get("key", "")
        self._arguments: list[str] = job.get("arguments", [])
        self._cwd: str = job.get("cwd", "")

    def get_verdict(self, key: str | None = None) -> bool | None:
        """Return whether the header gives the same object, or None if that is not known."""
        record = self._load_record("verdict")
        with suppress(OSError, ValueError), open(self._header, "rb") as stream:
            if self._is_current(record, key) and stream.read() == render_header(self._source):
                return bool(record["is_identical"])
        return None

    def prepare_header(self) -> None:
        header = render_header(self._source)
        with open(self._header, "wb") as stream:
            stream.write(header)
        command = self._replace_outputs(f"{self._header}.gch", f"{self._header}.d")
        command[command.index("-c") + 1] = self._header
        # A forced include may itself be precompiled.
        command[1:1] = [
            "-fpch-deps",
            "-xc-header" if self._source.endswith(".c") else "-xc++-header",
        ]
        if not header or subprocess.run(command, cwd=self._cwd).returncode:
            return self._save_record("verdict", {}, is_identical=False)
        output, dependencies = f"{self.directory}/trial.o", f"{self.directory}/trial.d"
        is_identical = self._compile_with_header(output, dependencies) is not None
        with open(f"{self.directory}/expected.json") as stream:
            expected = json.load(stream)
        if is_identical:
            with open(output, "rb") as new, open(f"{self.directory}/expected.o", "rb") as old:
                is_identical = new.read() == old.read()
            actual = self._read_dependencies(dependencies)
            is_identical &= {*map(os.path.normpath, expected["inputs"])} <= actual
        inputs = _read_signatures([*self._read_dependencies(f"{self._header}.d"), command[0]])
        inputs.pop(self._header, None)
        # The comparison shows nothing if an input has changed since the build read it.
        if _is_older(_read_signatures([*expected["inputs"], *inputs]), expected["start_time_ns"]):
            inputs |= _read_signatures([f"{self._header}.gch"] * is_identical)
            self._save_record("verdict", inputs, is_identical=is_identical)
        for name in ("trial.o", "expected.o", *["leading.h.gch"] * (not is_identical)):
            with suppress(FileNotFoundError):
                os.unlink(f"{self.directory}/{name}")
        return None

    def compile_early(self) -> None:
        start_time_ns = self._read_clock()
        output, dependencies = f"{self.directory}/early.o", f"{self.directory}/early.d"
        with suppress(FileNotFoundError):
            os.unlink(f"{self.directory}/early.json")
        if (
            self.get_verdict()
            and (text := self._compile_with_header(output, dependencies)) is not None
        ):
            inputs = _read_signatures(list(self._read_dependencies(dependencies)))
            if _is_older(inputs, start_time_ns):
                self._save_record("early", inputs | _read_signatures([output]), diagnostics=text)

    def compile_object(self) -> bool:
        """Write the job's object and depfile. Return False if the plain command must do it."""
        output, dependencies = (
            os.path.join(self._cwd, self._get_option(name)) for name in ("-o", "-MF")
        )
        if self._is_current(record := self._load_record("early")):
            os.replace(f"{self.directory}/early.o", output)
            os.replace(f"{self.directory}/early.d", dependencies)
            os.utime(output)
            text = record["diagnostics"]
        else:
            text = self._compile_with_header(output, dependencies)
        sys.stderr.write(text or "")
        return text is not None

    @property
    def _source(self) -> str:
        return os.path.join(self._cwd, self._get_option("-c"))

    def _compile_with_header(self, output: str, dependencies: str) -> str | None:
        """Return the compiler's warnings, or None if it fails."""
        command = self._replace_outputs(output, dependencies)
        while "-include" in command:  # the header was precompiled with these
            index = command.index("-include")
            del command[index : index + 2]
        command[1:1] = ["-include", self._header, "-fpch-deps", "-Werror=invalid-pch"]
        result = subprocess.run(command, cwd=self._cwd, capture_output=True)
        if result.returncode:
            return None
        with open(dependencies, "r+", errors="surrogateescape") as stream:
            text = _DEPENDENCY_PATTERN.sub(
                lambda match: "" if _unescape_path(match[0]).startswith(self._header) else match[0],
                stream.read(),
            )
            stream.seek(0)
            stream.write(text)
            stream.truncate()
        return result.stderr.decode(errors="replace")

    def _replace_outputs(self, output: str, dependencies: str) -> list[str]:
        command = list(self._arguments)
        command[command.index("-o") + 1], command[command.index("-MF") + 1] = output, dependencies
        return command

    def _get_option(self, name: str) -> str:
        return self._arguments[self._arguments.index(name) + 1]

    def _read_dependencies(self, path: str) -> set[str]:
        with open(path, errors="surrogateescape") as stream:
            names = _DEPENDENCY_PATTERN.findall(stream.read().partition(": ")[2])
        return {os.path.normpath(os.path.join(self._cwd, _unescape_path(name))) for name in names}

    def _read_clock(self) -> int:
        with open(f"{self.directory}/clock", "w") as stream:
            return os.fstat(stream.fileno()).st_ctime_ns

    def _is_current(self, record: dict[str, Any], key: str | None = None) -> bool:
        inputs = record.get("inputs", {})
        return record.get("key") == (key or self._key) and inputs == _read_signatures(list(inputs))

    def _load_record(self, name: str) -> dict[str, Any]:
        with suppress(OSError, ValueError), open(f"{self.directory}/{name}.json") as stream:
            return dict(json.load(stream))
        return {}

    def _save_record(self, name: str, inputs: Signatures, **values: object) -> None:
        with open(f"{self.directory}/{name}.json", "w") as stream:
            json.dump({"key": self._key, "inputs": inputs, **values}, stream)


def _unescape_path(name: str) -> str:
    return re.sub(r"\\([ #])", r"\1", name).replace("$$", "$")


def _read_signatures(paths: list[str]) -> Signatures:
    signatures = {}
    for path in paths:
        try:
            stat_result = os.stat(path)
            signatures[path] = [stat_result.st_ctime_ns, stat_result.st_ino]
        except OSError:
            signatures[path] = [sys.maxsize, 0]
    return signatures


def _is_older(signatures: Signatures, time_ns: int) -> bool:
    return all(ctime_ns < time_ns for ctime_ns, _ in signatures.values())


def main(mode: str, directory: str, *command: str) -> None:
    with open(f"{directory}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        precompiler = Precompiler(directory)
        if mode == "prepare":
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            with open("/proc/self/oom_score_adj", "w") as stream:
                stream.write("1000")
            precompiler.prepare_header()
        elif mode == "start":
            precompiler.compile_early()
        elif not precompiler.compile_object():
            os.execvp(command[0], command)  # which reports errors exactly as a clean build does


if __name__ == "__main__":
    main(*sys.argv[1:])
