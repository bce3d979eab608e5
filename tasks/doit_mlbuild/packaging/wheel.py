"""Build a wheel with the project's PEP 517 backend, rewrite its binaries, and install it."""

import io
import os
import re
import shutil
import tomllib
import warnings
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import build
import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.sources import WheelFile
from pyproject_hooks import BuildBackendWarning

from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.execution import process
from doit_mlbuild.packaging import wheel_record, zip_rewrite
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError

_SOURCE_NAME = "the wheel's source directory"
_MISSING_BACKEND_STATUS = 3
_FIND_MISSING_SCRIPT = f"""
import importlib.metadata, importlib.util, sys
print(*(name for name in sys.argv[2:] if not list(importlib.metadata.distributions(name=name))))
sys.exit(0 if importlib.util.find_spec(sys.argv[1]) else {_MISSING_BACKEND_STATUS})
"""
# A free-threaded interpreter's directory is lib/python3.13t.
_PRINT_NAME_SCRIPT = """
import sys
print("python%d.%d" % sys.version_info[:2] + "t" * ("t" in sys.abiflags))
"""
_INTERPRETER_PLACEHOLDER = "/mlbuild-python"
# These warnings address the project's authors, and would be interleaved with the step output.
warnings.filterwarnings("ignore", category=BuildBackendWarning)


def build_wheel(
    source_directory: Path,
    output_directory: Path,
    python: str,
    config_settings: Mapping[str, str],
    env: Mapping[str, str],
    runner: CommandRunner,
) -> None:
    """Build the project in `source_directory` into a wheel in `output_directory`.

    There is no build isolation: `python` must have the backend installed, so nothing is downloaded.
    """

    def run_hook(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        # The hook's own directory for input.json and output.json would not outlast a failure.
        control = shutil.copytree(cmd[-1], output_directory.with_name("hook"), dirs_exist_ok=True)
        command = [*cmd[:-1], str(control)]
        runner.run_command(command, Path(cwd or source_directory), {**env, **(extra_environ or {})})
        shutil.copytree(control, cmd[-1], dirs_exist_ok=True)

    try:
        builder = build.ProjectBuilder(source_directory, python, run_hook)
        builder.build("wheel", output_directory, config_settings)
    except build.BuildBackendException as error:
        if isinstance(error.exception, BuildError):
            raise error.exception from error
        cause = getattr(error.exception, "traceback", "").strip().rpartition("\n")[2]
        raise BuildError(
            f"{error} {cause}".strip(),
            hint=_format_requirements(builder.build_system_requires, python),
        ) from error
    except build.BuildException as error:
        raise BuildError(str(error).replace(str(source_directory), _SOURCE_NAME)) from error


def check_backend(project_directory: Path, python: str, env: Mapping[str, str]) -> list[str]:
    """Raise BuildError if `python` lacks the build backend, without running the project's code.

    Return the other build requirements that are missing, which a project may not need.
    """
    path = project_directory / "pyproject.toml"
    try:
        requirements = build.ProjectBuilder(project_directory, python).build_system_requires
    except build.BuildException as error:
        relative = os.path.relpath(project_directory)
        raise BuildError(str(error).replace(str(project_directory), relative)) from error
    table = (
        tomllib.loads(path.read_bytes().decode()).get("build-system", {}) if path.exists() else {}
    )
    backend = table.get("build-backend", "setuptools.build_meta")
    names = [re.split(r"[^\w.-]", each)[0] for each in table.get("requires", ()) if ";" not in each]
    names = [name for name in names if name != "wheel" and not shutil.which(name, path=env["PATH"])]
    command = [python, "-c", _FIND_MISSING_SCRIPT, re.split("[.:]", backend)[0], *names]
    result = process.run_command(command, env=env, check=False)
    if result.returncode == _MISSING_BACKEND_STATUS and "backend-path" not in table:
        raise BuildError(
            f"the wheel's build backend '{backend}' is not installed",
            hint=_format_requirements(requirements or [backend], python),
        )
    return sorted(result.stdout.decode().split())


def _format_requirements(requirements: Collection[str], python: str) -> str:
    return (
        f"The build backend requires {', '.join(sorted(requirements))}. "
        f"List that under 'toolchain', or install it for {python}."
    )


class WheelArchive:
    """A built wheel, and replacements for its members."""

    def __init__(self, path: Path, temporary_directory: Path) -> None:
        self.path, self._directory = path, temporary_directory
        self._replacements: dict[str, Path] = {}
        try:
            with zipfile.ZipFile(path) as archive:
                # A project may vendor other distributions, with their metadata.
                self.metadata_directory = WheelFile(archive).dist_info_dir
                self.names = [name for name in archive.namelist() if not name.endswith("/")]
                self._rows = wheel_record.parse_rows(
                    archive.read(f"{self.metadata_directory}/RECORD")
                )
        except (zipfile.BadZipFile, KeyError, ValueError, InstallerError) as error:
            raise BuildError(f"{path.name} is not a valid wheel: {error}") from error

    def get_hash(self, name: str) -> str:
        """Return the member's hash as RECORD has it, or ""."""
        return "".join(self._rows.get(name, ())[1:2])

    def list_members(self, magic: bytes) -> list[str]:
        with zipfile.ZipFile(self.path) as archive:
            return [n for n in self.names if archive.open(n).read(len(magic)) == magic]

    def extract_member(self, name: str) -> Path:
        with zipfile.ZipFile(self.path) as archive:
            return Path(archive.extract(name, self._directory))

    def get_hashes(self) -> dict[str, str]:
        return {name: self.get_hash(name) for name in self.names}

    def replace_member(self, name: str, path: Path) -> None:
        new_hash = wheel_record.encode_hash(files.digest_file(path))
        self._replacements[name] = path
        self._rows[name] = [name, new_hash, str(path.stat().st_size)]

    def write_archive(self, output: BinaryIO) -> None:
        """Write the wheel with its replacements, and with RECORD updated."""
        if self._replacements:
            record = self._directory / "RECORD"
            files.write_bytes(record, wheel_record.format_rows(self._rows.values()))
            replacements = {**self._replacements, f"{self.metadata_directory}/RECORD": record}
            zip_rewrite.rewrite_archive(self.path, replacements, output)
        else:
            with self.path.open("rb") as source:
                shutil.copyfileobj(source, output)


class _RelocatableDestination(SchemeDictionaryDestination):
    def write_to_fs(self, scheme: Any, path: str, stream: BinaryIO, is_executable: bool) -> Any:
        if scheme == "scripts":
            # Substituted here, because installer turns a shebang with a space into a shell wrapper.
            stream = io.BytesIO(
                stream.read().replace(_INTERPRETER_PLACEHOLDER.encode(), b"/usr/bin/env python3", 1)
            )
        return super().write_to_fs(scheme, path, stream, is_executable)


def get_python_name(python: str) -> str:
    return process.run_command([python, "-ISc", _PRINT_NAME_SCRIPT]).stdout.decode().strip()


def install_wheel(wheel_path: Path, prefix: Path, python_name: str) -> None:
    site_packages = f"{prefix}/lib/{python_name}/site-packages"
    with WheelFile.open(wheel_path) as source:
        scheme_paths = {
            "purelib": site_packages,
            "platlib": site_packages,
            "scripts": f"{prefix}/bin",
            "data": str(prefix),
            "headers": f"{prefix}/include/{python_name}/{source.distribution}",
        }
        installer.install(
            source, _RelocatableDestination(scheme_paths, _INTERPRETER_PLACEHOLDER, "posix"), {}
        )
