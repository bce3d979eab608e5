"""Run child processes with a controlled environment, logging and error reporting."""

import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from doit_mlbuild.execution import diagnosis, reaper
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.support.secrets import REDACTED, known_secrets, redact_secrets

RUN_TOKEN = os.urandom(12).hex()
# These configure network access or select GPUs, and do not affect build outputs.
INHERITED_VARIABLE_PATTERN = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|PIP_\w+"
    r"|[A-Z]+_VISIBLE_DEVICES"
)
_ERROR_TRAP = """trap 'echo "status $? at line $LINENO: $BASH_COMMAND" >&2' ERR"""


def get_caller_path() -> str:
    """Return $PATH followed by the interpreter's directory, where pip installs cmake and ninja."""
    return f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(sys.executable)}"


def get_minimal_environment() -> dict[str, str]:
    """Return an environment for tools such as sed, whose output must not depend on the user's."""
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "LANG": "C.UTF-8",
        "GIT_CONFIG_NOSYSTEM": "1",
    }


def run_command(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    log: Path | None = None,
    check: bool = True,
    launcher: Sequence[str] = (),
) -> subprocess.CompletedProcess[bytes]:
    """Run `command`, and return the completed process. With `check`, raise BuildError on failure.

    The child appends its output to `log`. If `log` is None, the output is captured.
    `launcher` is a prefix of the command that messages omit.
    """
    arguments = [os.fspath(argument) for argument in command]
    child_env = {
        **(get_minimal_environment() if env is None else env),
        reaper.RUN_TOKEN_VARIABLE: RUN_TOKEN,
    }

    def run_subprocess(stdout: int, stderr: int) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            [*launcher, *arguments],
            cwd=cwd,
            env=child_env,
            input=stdin,
            stdout=stdout,
            stderr=stderr,
            umask=0o022,
        )

    log_offset = 0
    if log is None:
        result = run_subprocess(subprocess.PIPE, subprocess.PIPE)
    else:
        with log.open("ab", buffering=0) as stream:
            stream.write(os.fsencode(f"$ {redact_secrets(shlex.join(arguments))}\n"))
            log_offset = stream.tell()
            output = _open_redacting_pipe(stream) if known_secrets else nullcontext(stream.fileno())
            with output as descriptor:
                result = run_subprocess(descriptor, subprocess.STDOUT)
    if check and result.returncode:
        hint = _summarize_failure(log, log_offset) if log else decode_output(result)
        program = os.path.basename(arguments[0])
        raise BuildError(f"{program} failed with status {result.returncode}", hint=hint)
    return result


def create_script_command(script: str) -> list[str]:
    return ["bash", "-euo", "pipefail", "-c", f"{_ERROR_TRAP}; {script}"]


def check_script_syntax(script: str) -> None:
    # A script may turn extglob on before it uses such a pattern.
    result = run_command(["bash", "-O", "extglob", "-nc", script], check=False)
    if result.returncode:
        raise BuildError("the script has a syntax error", hint=decode_output(result))


@contextmanager
def _open_redacting_pipe(log: BinaryIO) -> Iterator[int]:
    """Yield a descriptor whose lines reach `log` without secrets, so that a kill leaves none."""
    secrets = map(re.escape, map(os.fsencode, sorted(known_secrets, key=len, reverse=True)))
    pattern, (read_fd, write_fd) = re.compile(b"|".join(secrets)), os.pipe()
    terminator = f"{os.urandom(12).hex()}\n".encode()  # a daemon may keep the pipe open

    def copy_lines() -> None:
        with open(read_fd, "rb") as lines, suppress(OSError):
            for line in lines:
                log.write(pattern.sub(REDACTED.encode(), line.removesuffix(terminator)))
                if line.endswith(terminator):
                    return

    (thread := threading.Thread(target=copy_lines, daemon=True)).start()
    try:
        yield write_fd
    finally:
        with suppress(BrokenPipeError):
            os.write(write_fd, terminator)
        os.close(write_fd)
        thread.join()


def decode_output(result: subprocess.CompletedProcess[bytes]) -> str:
    return (result.stdout + result.stderr).decode(errors="replace").strip()


def _summarize_failure(log: Path, log_offset: int) -> str:
    lines = [
        diagnosis.diagnose_output(diagnosis.read_log_lines(log, log_offset)),
        f"Full log: {os.path.relpath(log)}",
    ]
    if (shell_path := log.with_suffix(".sh")).exists():
        lines.append(
            f"A shell in the step's environment: {shlex.quote(os.path.relpath(shell_path))}"
        )
    return "\n".join(filter(None, lines))
