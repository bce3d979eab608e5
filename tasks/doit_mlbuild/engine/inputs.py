"""The names of a step's discovered inputs, and the states of those that are not file contents.

| Name           | State                                                               |
| `PATH`         | the file's content, or the directory's list of names                |
| `?PATH`        | whether it exists, its type, and a symlink's target                 |
| `$PATH/NAME`   | the program that NAME resolves to on the caller's PATH              |
| `$PATH`        | the caller's PATH entries that build systems also search as prefixes |
| `$CPU`         | the processor's model and features                                  |

A path starts with `$VENV/` if it is in the virtual environment that runs doit. Otherwise it is
relative to the project root if it is inside it.
"""

import os
import re
import shutil
import stat
import sys
from functools import cache
from pathlib import Path

from doit_mlbuild.execution import process
from doit_mlbuild.support import files, manifest

CPU, SEARCH_PREFIXES, UNTRACED = "$CPU", "$PATH", "$untraced"
VENV, VENV_PREFIX = "$VENV/", f"{sys.prefix}/" if sys.prefix != sys.base_prefix else "$VENV/"
VENV_CONFIGURATION = f"{VENV}pyvenv.cfg"
# Recorded in place of a state. It equals no real state, so the step runs again.
MODIFIED_DURING_BUILD = "was modified while the step ran"


def get_special_state(name: str, root: Path) -> str:
    """Return the current state of an input whose `name` starts with ? or $."""
    if name.startswith("?"):
        name = name.replace(VENV, VENV_PREFIX, 1)
        path = name[1:] if name[1] == "/" else f"{root}/{name[1:]}"
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            return manifest.ABSENT
        if stat.S_ISLNK(mode):
            return f"link to {os.readlink(path)}: {os.path.exists(path)}"
        return "directory" if stat.S_ISDIR(mode) else f"file {mode & stat.S_IXUSR:o}"
    if name == VENV_CONFIGURATION:  # its `command` has the environment's own path
        lines = files.read_tail(Path(sys.prefix, "pyvenv.cfg")).splitlines()
        return files.digest_bytes(b"\n".join(each for each in lines if each[:7] != b"command"))
    if name == SEARCH_PREFIXES:
        prefixes = dict.fromkeys(map(os.path.dirname, process.get_caller_path().split(":")))
        names = ("lib", "lib64", "include", "share")
        return ":".join(p for p in prefixes if any(os.path.isdir(f"{p}/{n}") for n in names))
    if name.startswith(f"{SEARCH_PREFIXES}/"):
        return shutil.which(name.partition("/")[2], path=process.get_caller_path()) or ""
    return digest_cpu_features() if name == CPU else manifest.ABSENT


@cache
def digest_cpu_features() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    return files.digest_value(
        sorted(set(re.findall(r"(?m)^(?:flags|Features|model name).*", cpuinfo)))
    )
