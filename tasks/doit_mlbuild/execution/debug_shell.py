"""The script beside a step's log, which repeats its last command or starts a shell in its place."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from doit_mlbuild.execution.process import INHERITED_VARIABLE_PATTERN
from doit_mlbuild.support import files
from doit_mlbuild.support.secrets import has_secret

_PER_RUN_VARIABLE_PATTERN = re.compile(
    r"HOME|TMPDIR|MLBUILD_(SCHEDULER|STDERR_DIR|REMOTE|SHARE)|CCACHE_(REMOTE_STORAGE|STATSLOG)"
)
_SECRET_MESSAGE = (
    "echo 'The command has a secret, so it is not stored. Pass it as arguments.'; exit 2"
)
_TEMPLATE = """\
#!/usr/bin/env bash
# Runs the arguments as a command, or else a shell, in the step's directory and environment.
# With --rerun, it repeats the step's last command.
(($#)) || set -- bash --norc
directory={directory} scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
if [[ $1 == --rerun ]]; then {rerun}; fi
{setup}cd "$directory" && env -i ${{TERM+"TERM=$TERM"}} ${{HOME+"HOME=$HOME"}} TMPDIR="$scratch" \\
    {variables} \\
    "$@"
"""


def write_script(
    path: Path,
    command: Sequence[str],
    cwd: Path,
    env: Mapping[str, str],
    initial_files: Path | None,
) -> None:
    """`initial_files` is what `cwd` held before the command. A rerun gets a copy of that.

    Variables that may contain credentials are not written; the script inherits them.
    """
    assignments = {
        name: f'${{{name}+"{name}=${name}"}}'
        if has_secret(value)
        or (INHERITED_VARIABLE_PATTERN.fullmatch(name) and value == os.getenv(name))
        else shlex.quote(f"{name}={value}")
        for name, value in sorted(env.items())
        if not _PER_RUN_VARIABLE_PATTERN.fullmatch(name)
    }
    setup = ""
    if os.path.islink(destination := env.get("DESTDIR", "")):  # which ends with the step
        setup = f'ln -s {shlex.quote(os.readlink(destination))} "$scratch/destdir"\n'
        assignments["DESTDIR"] = 'DESTDIR="$scratch/destdir"'
    rerun = _SECRET_MESSAGE if any(map(has_secret, command)) else f"set -- {shlex.join(command)}"
    if initial_files:
        rerun += f'; directory=$scratch/run; cp -a {shlex.quote(str(initial_files))} "$directory"'
    script = _TEMPLATE.format(
        rerun=rerun,
        setup=setup,
        directory=shlex.quote(str(cwd)),
        variables=" \\\n    ".join(assignments.values()),
    )
    files.write_bytes(path, os.fsencode(script), executable=True)
