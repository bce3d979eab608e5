"""Record which files a command's whole process tree accesses, with strace."""

import codecs
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.execution import process
from doit_mlbuild.support import files

_OPEN_CALLS = {"open", "openat", "openat2", "creat"}
_EXEC_CALLS = {"execve", "execveat"}
_FORK_CALLS = {"fork", "vfork", "clone", "clone3"}
_LINK_CALLS = {"link", "linkat", "symlink", "symlinkat"}
_RENAME_CALLS = {"rename", "renameat", "renameat2"}
_WRITE_CALLS = {
    *("mkdir", "mkdirat", "mknod", "mknodat", "unlink", "unlinkat", "rmdir"),
    *("chmod", "fchmodat", "truncate", *_LINK_CALLS, *_RENAME_CALLS),
}
_PROBE_CALLS = {
    *("stat", "lstat", "newfstatat", "statx", "access", "faccessat", "faccessat2"),
    *("readlink", "readlinkat", "chdir", "fchdir"),
}
# A call that a kill interrupted has no result.
_CALL_PATTERN = re.compile(r"(\w+)\((.*?)(?:\) += (-?\d+|\?)(?:<(.*)>| (E\w+).*)?)?$")
# A quoted path, after the directory descriptor that it is relative to, if any.
_PATH_PATTERN = re.compile(r'(?:(\w+)<([^>]*)>, )?"([^"\\]*(?:\\.[^"\\]*)*)"')
_REPEATABLE_CALL_PATTERN = re.compile(
    r'((?:l?stat|newfstatat|access|openat)\((?:AT_FDCWD<[^>]*>, )?"/[^"\\]*", '
    r"(?:O_RDONLY[^)]*|(?=0x)))"
)
_WRITE_FLAG_PATTERN = re.compile(r"O_(WRONLY|RDWR|CREAT|TRUNC)")
_UNFINISHED = " <unfinished ...>"


class FileAccesses(Struct):
    """Absolute paths, by kind of access."""

    read: set[str] = set()  # includes executed programs and their interpreters
    probed: set[str] = set()  # found by stat, access or readlink
    missing: set[str] = set()
    listed: set[str] = set()
    written: set[str] = set()  # created, modified, renamed or deleted
    denied: set[str] = set()  # the last command's writes that were refused
    link_targets: dict[str, str] = {}  # the real path of each one that was read through a symlink
    start_time_ns: int = 0
    is_complete: bool = True  # False if a command ran without a tracer
    has_succeeded: bool = True

    def replace_prefix(self, old: str, new: str) -> None:
        for paths in (self.read, self.probed, self.missing, self.listed, self.written, self.denied):
            replaced = {path for path in paths if path.startswith(old)}
            paths -= replaced
            paths.update(new + path.removeprefix(old) for path in replaced)


def is_usable(tracer: str) -> bool:
    """Return False if `tracer` is older than strace 5.3, or ptrace is forbidden here."""
    command = [tracer, "-f", "--seccomp-bpf", "-qq", "-e", "trace=chdir", "sh", "-c", "cd /"]
    result = process.run_command(command, check=False)
    return not result.returncode and b'chdir("/")' in result.stderr


def write_trace_script(path: Path, tracer: str) -> None:
    """Write trace.bash to `path`. If `tracer` is empty, the script only runs its command."""
    # strace stops a new thread at every system call until it makes a traced one. Its first is this.
    names = {"set_robust_list"} | _OPEN_CALLS | _EXEC_CALLS | _FORK_CALLS | _WRITE_CALLS
    calls = ",?".join(sorted(names | _PROBE_CALLS))  # a ? allows architectures to lack the call
    header = f"#!/usr/bin/env bash\ntracer={shlex.quote(tracer)} calls='?{calls}'\n"
    body = Path(__file__).with_name("trace.bash").read_text()
    files.write_bytes(path, os.fsencode(header + body), executable=True)


def read_trace(log: Path, immutable_directory: Path) -> FileAccesses:
    """Return the accesses in `log`, which may be incomplete if the command was killed.

    Reads under `immutable_directory` may be omitted.
    """
    accesses = FileAccesses(start_time_ns=files.get_ctime_ns(f"{log}.start"))
    if not log.exists():
        accesses.is_complete = not accesses.start_time_ns
        return accesses
    with log.open(encoding="ascii", errors="replace") as lines:
        _TraceParser(accesses).parse_calls(_join_calls(lines), f'"{immutable_directory}/')
    return accesses


def _join_calls(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield [pid, text] for each call, joining those that strace split into two lines.

    A fork is yielded before any call of its child, which strace may log before the fork's result.
    """
    unfinished: dict[str, list[str]] = {}
    forking_pids: set[str] = set()
    delayed: list[list[str]] = []
    for line in lines:
        pid, _, text = line.partition(" ")
        text = text.strip()
        if text.endswith(_UNFINISHED):
            unfinished[pid] = [pid, text.removesuffix(_UNFINISHED)]
            if text.partition("(")[0] in _FORK_CALLS:
                forking_pids.add(pid)
                delayed.append(unfinished[pid])
        elif not text.startswith("<... "):
            delayed.append([pid, text])
        elif call := unfinished.pop(pid, None):
            call[1] += text.partition(" resumed>")[2]
            delayed += [] if pid in forking_pids else [call]
            forking_pids.discard(pid)
        if not forking_pids:
            yield from delayed
            delayed = []
    yield from [*delayed, *unfinished.values()]


class _TraceParser:
    def __init__(self, accesses: FileAccesses) -> None:
        self._accesses = accesses
        self._directories: dict[str, list[str]] = {}  # by pid, in a list that threads share
        self._created_directories: set[str] = set()
        self._real_paths: dict[str, str] = {}

    def parse_calls(self, calls: Iterable[list[str]], skipped_text: str) -> None:
        accesses, has_exited = self._accesses, False
        seen_calls = set()
        for pid, text in calls:
            # Most calls repeat a probe or a read of an absolute path.
            if match := _REPEATABLE_CALL_PATTERN.match(text):
                key = (match[1], text[-1])  # the last character shows whether it failed
                if key in seen_calls or (skipped_text in text and "/../" not in text):
                    continue
                seen_calls.add(key)
            if '>, "", ' in text or not (match := _CALL_PATTERN.match(text)):  # fstat, or cut short
                continue
            name, arguments, result, opened_path, error = match.groups("")
            directory = self._directories.setdefault(pid, ["/"])
            if has_exited:
                accesses.denied.clear()
            has_exited = name == "exit"
            if has_exited:
                accesses.has_succeeded &= arguments == "0"
            elif name in _FORK_CALLS:
                self._directories[result] = directory if "CLONE_FS" in arguments else [*directory]
            elif name == "fchdir" and not error:
                directory[0] = _unescape_path(arguments.partition("<")[2].removesuffix(">"))
            elif paths := self._resolve_paths(name, arguments, directory):
                self._record_call(name, arguments, paths, opened_path, error)
                if name == "chdir" and not error:
                    directory[0] = paths[0]
        accesses.has_succeeded &= has_exited

    def _resolve_paths(self, name: str, arguments: str, directory: list[str]) -> list[str]:
        paths = []
        count = 2 if name in _LINK_CALLS or name in _RENAME_CALLS else 1
        for descriptor, base, text in _PATH_PATTERN.findall(arguments)[:count]:
            if descriptor == "AT_FDCWD":
                directory[0] = _unescape_path(base)
            path = _unescape_path(text)
            if not path.startswith("/"):
                path = f"{_unescape_path(base) or directory[0]}/{path}"
            # After a symlink, .. is the parent of its target.
            head, separator, tail = path.rpartition("/../")
            if separator:
                if head not in self._real_paths:
                    self._real_paths[head] = os.path.realpath(f"{head}/..")
                path = f"{self._real_paths[head]}/{tail}"
            paths.append(os.path.normpath(path).replace("//", "/"))
        return paths

    def _record_call(
        self, name: str, arguments: str, paths: list[str], opened_path: str, error: str
    ) -> None:
        accesses, path = self._accesses, paths[-1]
        flags = arguments.rpartition('"')[2] if name in _OPEN_CALLS else ""
        is_write = name in _WRITE_CALLS or name == "creat" or _WRITE_FLAG_PATTERN.search(flags)
        if is_write and error in ("EACCES", "EPERM", "EROFS"):
            accesses.denied.add(path)
        elif error in ("ENOENT", "ENOTDIR") and not is_write:
            accesses.missing.add(path)
        elif error:
            return
        elif is_write:
            accesses.written.update([_unescape_path(opened_path) or path])
            if name.startswith("mkdir"):
                self._created_directories.add(path)
            elif name in _RENAME_CALLS:
                self._record_rename(paths[0], path)
            elif name.startswith("link"):
                accesses.read.add(paths[0])
        elif name in _EXEC_CALLS and path not in accesses.read:
            accesses.read.update([path, *_find_interpreter(path)])
            accesses.link_targets[path] = os.path.realpath(path)
        elif name in _PROBE_CALLS or "O_PATH" in flags:
            accesses.probed.add(path)
        else:
            (accesses.listed if "O_DIRECTORY" in flags else accesses.read).add(path)
            if opened_path.startswith("/") and opened_path != path:
                accesses.link_targets[path] = _unescape_path(opened_path)

    def _record_rename(self, old: str, new: str) -> None:
        written = self._accesses.written
        if old in self._created_directories:
            written |= {
                new + path.removeprefix(old) for path in written if path.startswith(f"{old}/")
            }
        written.add(old)


def _unescape_path(text: str) -> str:
    return os.fsdecode(codecs.escape_decode(text)[0]) if "\\" in text else text


def _find_interpreter(program: str) -> list[str]:
    """The kernel opens a script's interpreter without a system call of its own."""
    with suppress(OSError), open(program, "rb") as stream:
        return list(map(os.fsdecode, re.findall(rb"\A#! *(/\S+)", stream.read(256))))
    return []
