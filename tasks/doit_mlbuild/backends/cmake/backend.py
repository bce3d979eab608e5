"""The CMake backend: configure with the Ninja generator, and install."""

import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from doit_mlbuild.backends.base import DESTINATION
from doit_mlbuild.backends.cmake import configure_state
from doit_mlbuild.backends.compilers import launchers, wrappers
from doit_mlbuild.backends.ninja.backend import NinjaBackend
from doit_mlbuild.backends.ninja.graph import NinjaGraph, UnitySettings, instrument_build_file
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.runner import CommandRunner
from doit_mlbuild.recipe import model
from doit_mlbuild.support import console, files, manifest
from doit_mlbuild.support.errors import BuildError, format_truncated_list
from doit_mlbuild.toolchain.environment import BUILD_DIR, SRC_DIR, WORK_DIR

_OPTIONS_FILE = ".cmake/options.cmake"
_DISABLE_SCANNING = """\
if(NOT DEFINED CMAKE_CXX_SCAN_FOR_MODULES)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
endif()
"""
_FILE_API = ".cmake/api/v1"
_DEFAULT_DEFINES = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_INSTALL_PREFIX": "/usr",
    "CMAKE_INSTALL_LIBDIR": "lib",
    "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    # Installing blanks the build's run paths, whose length would otherwise depend on its location.
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "CMAKE_PROJECT_INCLUDE_BEFORE": f"{BUILD_DIR}/{_OPTIONS_FILE}",
    # The configure step decides when to configure, from more inputs than CMake's own check has.
    "CMAKE_SUPPRESS_REGENERATION": "ON",
}
# Files that differ on every configure.
_VOLATILE_FILE_PATTERN = re.compile(r"^\.cmake/|^CMakeFiles/(CMake\w+\.(log|yaml)$|\d)")
_SOURCE_PATTERN = re.compile(r"\.(c|cc|cpp|cxx|c\+\+|cu)$", re.IGNORECASE)
_INTERNAL_FILE_PATTERN = re.compile(r"(^|/)(CMakeFiles|\.cmake)/")


class CMakeProject(Struct):
    """What the last configure reported through the File API and build.ninja."""

    graph: NinjaGraph
    compilers: list[str] = []
    install_prefix: str = "/usr"
    linker: str = "ld"


class CMakeBackend(NinjaBackend):
    programs = ("cmake", "ninja")
    conda_packages = ("cmake", "ninja", "ccache")
    configure_records = ("project.json", "configured.json")
    section: model.CMake

    def describe_configure(self) -> ActionSpec:
        section, programs = self.section, self.toolchain.tools.programs
        command = [programs["cmake"], "-GNinja", f"-S{SRC_DIR}/{section.source}", f"-B{BUILD_DIR}"]
        command += [f"-D{name}={value}" for name, value in self._get_defines().items()]
        inputs = {f"headers of {target}": " ".join(h) for target, h in section.precompile.items()}
        inputs |= wrappers.describe_compile_options(self)
        return ActionSpec(
            inputs, {"configure": [*command, *section.args]}, self.toolchain.environment
        )

    def describe_install(self) -> ActionSpec:
        command = [self.toolchain.tools.programs["cmake"], "--install", BUILD_DIR]
        environment = self.toolchain.environment.extend_variables({"DESTDIR": DESTINATION})
        return ActionSpec({}, {"install": command} if self.section.install else {}, environment)

    def run_configure(self, action: ActionSpec, runner: CommandRunner) -> None:
        build_dir, path = self.workspace.build_dir, f"{self.section.source}/CMakeLists.txt"
        if not (self.workspace.src_dir / path).exists():
            message = f"the source tree has no {manifest.join_path('.', path)}"
            raise BuildError(message, self.section.location)
        launchers.install_launchers(self)
        with configure_state.configure_from_scratch(self.build_directory):
            for query in ("toolchains-v1", "cache-v2"):
                files.write_bytes(build_dir / _FILE_API / "query" / query, b"")
            text = self._render_options_file(action.environment.resolve_variables())
            # Scanning C++20 sources for imports preprocesses each once more, and is not cached.
            # CMake always scans a module's own source, which shows that the project has modules.
            for default in (_DISABLE_SCANNING, ""):
                files.write_bytes(build_dir / _OPTIONS_FILE, os.fsencode(text + default))
                action.run_command("configure", build_dir, runner)
                if b": CXX_SCAN__" not in (build_dir / "build.ninja").read_bytes():
                    break
            self._report_unused_defines(runner.log)
            self._read_project()

    def run_install(self, action: ActionSpec, runner: CommandRunner) -> str:
        if action.commands:
            action.run_command("install", self.workspace.root, runner)
        return self._project.install_prefix

    def get_graph(self) -> NinjaGraph:
        return self._project.graph

    def get_targets(self) -> Sequence[str]:
        return self.section.targets

    def get_unity_settings(self) -> UnitySettings | None:
        if not (section := self.section).unity:
            return None
        changed = sorted(filter(_SOURCE_PATTERN.search, self.source.list_changed_paths()))
        return UnitySettings(
            section.unity,
            section.unity_exclude,
            section.unity_size,
            changed,
            section.unity_constants,
        )

    def get_linker(self) -> str:
        return self._project.linker

    def list_compilers(self) -> Iterable[str]:
        return self._project.compilers

    def list_configured_files(self) -> Collection[str]:
        return configure_state.load_state(self.build_directory).generated_files

    def list_generated_sources(self) -> Iterable[str]:
        return (p for p in self.list_configured_files() if not _INTERNAL_FILE_PATTERN.search(p))

    def get_configuration(self) -> Mapping[str, str]:
        generated = configure_state.load_state(self.build_directory).generated_files.items()
        return {p: state for p, (state, _) in generated if not _VOLATILE_FILE_PATTERN.search(p)}

    def list_source_directories(self) -> list[Path]:
        return [self.workspace.src_dir / self.section.source]

    @cached_property
    def _project(self) -> CMakeProject:
        stored = files.load_record(self.state_dir / "project.json", CMakeProject)
        return stored or CMakeProject(NinjaGraph())

    def _get_defines(self) -> dict[str, str]:
        tools, section = self.toolchain.tools, self.section
        defines = {"CMAKE_MAKE_PROGRAM": tools.programs["ninja"], **_DEFAULT_DEFINES}
        # A project may enable a GPU language that its recipe has no section for.
        for language in ("C", "CXX", *map(str.upper, model.list_build_keys(model.Accelerator))):
            for role, launcher in zip(
                ("COMPILER", "LINKER"), launchers.get_launchers(self), strict=True
            ):
                defines[f"CMAKE_{language}_{role}_LAUNCHER"] = f"{WORK_DIR}/.state/{launcher.name}"
        for name, architectures in tools.architectures.items():
            defines[f"CMAKE_{name.upper()}_ARCHITECTURES"] = ";".join(architectures)
        if cross := self.config.recipe.build.cross:
            defines |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": cross.arch}
            defines["CMAKE_CROSSCOMPILING_EMULATOR"] = ";".join(shlex.split(cross.emulator))
        if section.fetch_content:
            defines |= self._get_fetch_content_defines(section.fetch_content)
        for name, value in section.defines.items():
            if isinstance(value, bool):
                defines[name] = "ON" if value else "OFF"
            else:
                defines[name] = value if isinstance(value, str) else ";".join(value)
        return defines

    def _get_fetch_content_defines(self, parent: str) -> dict[str, str]:
        """Give FetchContent each subdirectory of `parent` by its name, and disable downloads."""
        prefix = re.escape("" if parent == "." else f"{parent}/")
        paths = "\0".join(["", *self.tree.get_source_manifest()])
        names = sorted(set(re.findall(f"\0{prefix}([^/\0]+)/", paths)))
        return {
            "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
            "FETCHCONTENT_TRY_FIND_PACKAGE_MODE": "NEVER",
            **{f"FETCHCONTENT_SOURCE_DIR_{n.upper()}": f"{SRC_DIR}/{parent}/{n}" for n in names},
        }

    def _render_options_file(self, env: Mapping[str, str]) -> str:
        """CMAKE_C_FLAGS is unsuitable: projects overwrite it, and some write it into a header."""
        lines = ["include_guard(GLOBAL)"]
        # BUILD_INTERFACE keeps them out of an installed module's exported options.
        for language, variable in self.toolchain.compiler_variables.items():
            compiler = self.toolchain.tools.programs[variable]
            lines += [
                f"add_compile_options([==[$<BUILD_INTERFACE:$<$<COMPILE_LANGUAGE:{language}>:"
                f"{option.replace('>', '$<ANGLE-R>')}>>]==])"
                for option in wrappers.get_compile_options(self, compiler, env)
            ]
        for target, headers in self.section.precompile.items():
            listed = " ".join(f"$<$<COMPILE_LANGUAGE:CXX>:<{name}$<ANGLE-R>>" for name in headers)
            call = f"target_precompile_headers {target} PRIVATE {listed}"
            lines.append(f"cmake_language(DEFER CALL {call})")
        return "\n".join(lines) + "\n"

    def _report_unused_defines(self, log: Path) -> None:
        """Report only the recipe's defines: CMake's own warning also lists the default ones."""
        warning = os.fsdecode(files.read_tail(log)).partition("were not used by the project:")[2]
        if unused := [n for n in self.section.defines if n.partition(":")[0] in warning.split()]:
            notice = f"the project does not use the define {format_truncated_list(unused)}"
            console.log_notice(f"{self.section.location}: {notice}")

    def _read_project(self) -> None:
        compilers = [
            each["compiler"] for each in self._read_file_api_reply("toolchains", "toolchains")
        ]
        cache = self._read_file_api_reply("cache", "entries")
        values = {entry["name"]: entry["value"] for entry in cache}
        flags = self.toolchain.environment.variables.get("CPPFLAGS", "")
        if values.get("CMAKE_BUILD_TYPE", "").lower() == "debug" and "-DNDEBUG" in flags.split():
            console.log_notice(
                f"{self.section.location}: the project selects a Debug build, but the toolchain's "
                "flags optimize it. Define CMAKE_BUILD_TYPE: Debug to remove them"
            )
        self._project = CMakeProject(
            instrument_build_file(self.workspace.build_dir, "CMakeFiles/rules.ninja"),
            [compiler["path"] for compiler in compilers if "path" in compiler],
            values["CMAKE_INSTALL_PREFIX"],
            values.get("CMAKE_LINKER", "ld"),
        )
        files.save_record(self.state_dir / "project.json", self._project)

    def _read_file_api_reply(self, kind: str, member: str) -> Any:
        path = next((self.workspace.build_dir / _FILE_API / "reply").glob(f"{kind}-*.json"), None)
        if path is None:
            raise BuildError("CMake 3.20 or later is required")
        return json.loads(path.read_bytes())[member]
