"""A compiler and CMake with C++ modules. Run this module to install them from conda-forge."""

import sys
from pathlib import Path

from doit_mlbuild.recipe.settings import Settings
from doit_mlbuild.toolchain import conda

CACHE_DIRECTORY = Path(sys.prefix, "compiler")
CONDA_SPECS = (f"gxx_{conda.PLATFORM}=14", "cmake>=3.28", "ninja")


def find_prefix():
    return next((marker.parent for marker in CACHE_DIRECTORY.glob("toolchains/*/.complete")), None)


if __name__ == "__main__" and not find_prefix():
    solution = conda.solve_packages(CONDA_SPECS, CACHE_DIRECTORY, Settings())
    conda.install_packages(solution, CACHE_DIRECTORY, Settings())
