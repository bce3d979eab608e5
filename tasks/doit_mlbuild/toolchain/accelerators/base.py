"""The interface of a GPU toolkit."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from doit_mlbuild.support.errors import BuildError


class Toolkit(ABC):
    """Its key in `build`, in upper case, is its CMake language and names `<KEY>_ARCHITECTURES`."""

    compiler_variable: str  # the environment variable that selects its compiler
    default_compiler: str
    selector_variables: tuple[str, ...] = ()  # other variables that change how the compiler works

    def __init__(self, section: Any) -> None:
        self.section = section

    @abstractmethod
    def resolve_architectures(self) -> list[str]:
        """Return the architectures that the recipe requests, in CMake's notation."""

    @abstractmethod
    def get_variables(self, programs: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
        """Return variables to add to `env`, given the paths of the toolchain's `programs`."""

    @abstractmethod
    def check_compiler(
        self, compiler: str, architectures: Sequence[str], env: Mapping[str, str]
    ) -> Iterable[BuildError]:
        """Yield an error if `compiler` cannot compile a test file for `architectures`."""

    @abstractmethod
    def find_missing_architectures(
        self, binary: Path, sections: Mapping[str, tuple[int, int]], architectures: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Return those of `architectures` that `binary` has no code for, and the ones that it has.

        `sections` gives the offset and size of each ELF section.
        """
