"""A real Bazel with downloads disabled. Run this module to install it from conda-forge."""

import shlex
import sys
from pathlib import Path

CACHE_DIRECTORY = Path(sys.prefix, "bazel")
CONDA_SPECS = ("bazel=5.4.1", "openjdk=11")
# Bazel would download rules_cc and rules_java. Stubs that forward to native rules replace them.
NATIVE_RULES = {
    "cc": ("cc_library", "cc_binary", "cc_toolchain", "cc_toolchain_suite"),
    "java": ("java_runtime", "java_toolchain", "java_binary", "java_library", "java_import"),
}


def find_prefix():
    """Return the conda prefix that contains Bazel, or None if it is not installed."""
    return next((marker.parent for marker in CACHE_DIRECTORY.glob("toolchains/*/.complete")), None)


def write_launcher(directory, log_path):
    """Write a `bazel` script to `directory`, and return the script's text.

    The script appends each command line to `log_path`.
    """
    options = ["--experimental_repository_disable_download"]
    for language, rules in NATIVE_RULES.items():
        repository = directory / f"rules_{language}"
        (repository / language).mkdir(parents=True)
        for name in ("WORKSPACE", f"{language}/BUILD"):
            (repository / name).touch()
        macros = (f"def {rule}(**keywords):\n    native.{rule}(**keywords)\n" for rule in rules)
        (repository / language / "defs.bzl").write_text("".join(macros))
        options.append(f"--override_repository=rules_{language}={repository}")
    log_path.touch()
    (directory / "rc").write_text(f"build {shlex.join(options)}\n")
    script = (
        f'#!/bin/sh\necho "$*" >>{log_path}\nexport JAVA_HOME={find_prefix()}/lib/jvm\n'
        f"export LD_LIBRARY_PATH={find_prefix()}/lib\n"
        f"exec {find_prefix()}/bin/bazel-real --bazelrc={directory}/rc "
        f"--install_base={CACHE_DIRECTORY}/install "
        '--host_jvm_args=-XX:TieredStopAtLevel=1 --host_jvm_args=-XX:+UseSerialGC "$@"\n'
    )
    (directory / "bazel").write_text(script)
    (directory / "bazel").chmod(0o755)
    return script


if __name__ == "__main__" and not find_prefix():
    from doit_mlbuild.recipe.settings import Settings
    from doit_mlbuild.toolchain import conda

    conda.install_packages(
        conda.solve_packages(CONDA_SPECS, CACHE_DIRECTORY, Settings()), CACHE_DIRECTORY, Settings()
    )
