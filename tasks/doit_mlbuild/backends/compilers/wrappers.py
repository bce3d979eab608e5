"""Options added to every compiler command, and the wrapper scripts that add them for Make."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.compilers import launchers
from doit_mlbuild.engine.step import VariantScope
from doit_mlbuild.execution import process
from doit_mlbuild.support import files
from doit_mlbuild.toolchain import programs

_COMMON_COMPILERS = ("cc", "gcc", "clang", "c++", "g++", "clang++", "nvcc")


def describe_compile_options(scope: VariantScope) -> dict[str, str]:
    """Return the inputs of `get_compile_options`, for the `ActionSpec` of a step that calls it."""
    return {"debug information": "on"} if scope.config.settings.symbols == "package" else {}


def get_compile_options(scope: VariantScope, compiler: str, env: Mapping[str, str]) -> list[str]:
    """Return options that make embedded paths relative to the build directory, as ccache does."""
    prefix_map = f"-ffile-prefix-map={scope.workspace.work_dir}=.."
    probe = process.run_command(
        [compiler, prefix_map, "-E", "-xc", "/dev/null"], env=env, check=False
    )
    debug = ["-g"] if describe_compile_options(scope) else []
    return debug if probe.returncode else [*debug, prefix_map]  # GCC 7 and nvcc lack the option


def write_wrapper(path: Path, script: str) -> None:
    files.write_bytes(path, os.fsencode(f"#!/usr/bin/env bash\n{script}"), executable=True)


def install_compiler_wrappers(backend: Backend, env: Mapping[str, str]) -> dict[str, str]:
    """Wrap each compiler to use the launcher. Return the variables to add."""
    directory = files.create_empty_directory(backend.state_dir / "bin")
    compilers = {n: p for n in _COMMON_COMPILERS if (p := programs.find_program(n, env["PATH"]))}
    variables = {"PATH": f"{directory}:{env['PATH']}"}
    for variable in backend.toolchain.compiler_variables.values():
        # Without its directory, since some builds embed the compiler's command in their outputs.
        name = os.path.basename(compiler := backend.toolchain.tools.programs[variable])
        compilers[name] = compiler
        variables[variable] = shlex.join([name, *shlex.split(env[variable])[1:]])
    launchers.install_launchers(backend)
    launcher = str(launchers.get_launchers(backend)[0])
    for name, compiler in compilers.items():
        command = shlex.join([launcher, compiler, *get_compile_options(backend, compiler, env)])
        # With the original PATH, so that a compiler that is itself a script does not find this one.
        write_wrapper(directory / name, f'PATH={shlex.quote(env["PATH"])} exec {command} "$@"\n')
    return variables
