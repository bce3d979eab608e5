"""Locate build programs, and the subprograms that a compiler driver runs."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping

from doit_mlbuild.execution import process
from doit_mlbuild.support.errors import BuildError

_SUBPROGRAMS_BY_VARIABLE = {"CC": ("cc1", "as", "ld"), "CXX": ("cc1plus", "as", "ld")}


class MissingToolsError(BuildError):
    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names)
        super().__init__(
            f"missing tools: {', '.join(self.names)}",
            hint="Install them, or list conda-forge packages under 'toolchain' in the recipe.",
        )


def find_program(command: str, search_path: str) -> str | None:
    """Return the absolute path of the program in `command` (such as `gcc -m32`), or None."""
    path = shutil.which((shlex.split(command) or [""])[0], path=search_path)
    return path and os.path.abspath(path)


def find_subprograms(variable: str, compiler: str, env: Mapping[str, str]) -> list[str]:
    """Return the paths of the programs that `compiler` runs, if `variable` is CC or CXX.

    These can be upgraded while the compiler driver's binary stays the same.
    """
    paths = []
    for name in _SUBPROGRAMS_BY_VARIABLE.get(variable, ()):
        result = process.run_command([compiler, f"-print-prog-name={name}"], env=env, check=False)
        if path := shutil.which(os.fsdecode(result.stdout).strip(), path=env["PATH"]):
            paths.append(os.path.abspath(path))
    return paths


def list_include_directories(command: str, language: str, env: Mapping[str, str]) -> list[str]:
    """Return the directories that the compiler `command` searches, whether or not they exist."""
    query = [*shlex.split(command), "-E", "-v", f"-x{language}", "/dev/null"]
    output = os.fsdecode(process.run_command(query, env=env, check=False).stderr)
    searched = output.partition("search starts here")[2].partition("End of search list")[0]
    paths = re.findall(r'nonexistent directory "(/.*)"', output) + re.findall(
        r"(?m)^ (/.*)", searched
    )
    return list(map(os.path.realpath, paths))
