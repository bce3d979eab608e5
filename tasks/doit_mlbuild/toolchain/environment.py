"""The environment of build commands. It is declared, and inherits only the variables listed."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from doit_mlbuild.engine.action import Environment
from doit_mlbuild.engine.step import VariantScope
from doit_mlbuild.execution.process import INHERITED_VARIABLE_PATTERN, get_caller_path
from doit_mlbuild.recipe import model, placeholders
from doit_mlbuild.recipe.model import Cross
from doit_mlbuild.support.secrets import register_secrets

# 1980-01-01, the earliest timestamp in a zip file. Python's zip tools reject older files.
EPOCH = 315532800
SRC_DIR, BUILD_DIR, WORK_DIR, PROJECT_DIR = map(
    placeholders.make_placeholder, ("src_dir", "build_dir", "work_dir", "project_dir")
)
_RELEASE_FLAG_PATTERN = r"(?<!\S)(-O\w*|-DNDEBUG|-D_FORTIFY_SOURCE=\d)(?!\S) *"
_PROGRAMS_BY_VARIABLE = {
    "CC": "gcc",
    "CXX": "g++",
    "AR": "ar",
    "RANLIB": "ranlib",
    "STRIP": "strip",
    "OBJCOPY": "objcopy",
}


class Tools(Struct, frozen=True):
    """The value of the toolchain step."""

    prefix: str
    python: str
    variables: dict[str, str] = {}
    programs: dict[str, str] = {}  # paths by program name, or for a compiler by its variable
    compiler_digest: str = ""  # when it changes, every object must be recompiled
    architectures: dict[str, list[str]] = {}  # by accelerator
    include_directories: list[str] = []  # the compilers' built-in search path
    conda_packages: tuple[str, ...] = ()  # as name=version=build


def create_environment(
    scope: VariantScope, tools: Tools, declared: Mapping[str, str]
) -> Environment:
    """Return the environment of `tools`, extended by the recipe's `declared` variables."""
    config, workspace = scope.config, scope.workspace
    paths = {
        "src_dir": str(workspace.src_dir),
        "build_dir": str(workspace.build_dir),
        "toolchain_dir": tools.prefix,
        "python": tools.python,
        "work_dir": str(workspace.work_dir),
        "project_dir": str(workspace.root),
        "caller_path": get_caller_path(),
    }
    inherited = {k: v for k, v in os.environ.items() if INHERITED_VARIABLE_PATTERN.fullmatch(k)}
    register_secrets(inherited)
    defaults = {
        "PATH": placeholders.make_placeholder("caller_path"),
        "LANG": "C.UTF-8",
        "TZ": "UTC",
        "SOURCE_DATE_EPOCH": str(EPOCH),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONNOUSERSITE": "1",
    }
    variables = defaults | tools.variables | get_cross_variables(config.recipe.build.cross)
    if _is_debug_build(config.recipe.build):
        # conda-forge's compilers put these in CFLAGS, and in CPPFLAGS, which Make passes last.
        for name in variables.keys() & {"CFLAGS", "CXXFLAGS", "CPPFLAGS", "FFLAGS"}:
            variables[name] = re.sub(_RELEASE_FLAG_PATTERN, "", variables[name])
    if config.tool_downloads:
        directories = [f"{WORK_DIR}/tools{inner}" for inner in ("/bin", "/usr/bin", "")]
        variables["PATH"] = ":".join([*directories, variables["PATH"]])
    reserved = {name.upper(): placeholders.make_placeholder(name) for name in placeholders.NAMES}
    # Otherwise `git describe` in a build would find the project's own repository.
    reserved["GIT_CEILING_DIRECTORIES"] = WORK_DIR
    for name in model.list_build_keys(model.Accelerator):
        reserved[f"{name.upper()}_ARCHITECTURES"] = " ".join(tools.architectures.get(name, ()))
    inherited |= {"PIP_NO_INDEX": "1"} if config.settings.network.offline else {}
    return Environment(variables, paths, inherited).extend_variables({**declared, **reserved})


def _is_debug_build(build: model.Build) -> bool:
    """Return True if the last build type or optimization level in `build` is a debug one."""
    (section,) = build.get_sections(model.BuildSystem).values()
    settings = [f"{name}={value}" for name, value in build.env.items()]
    for value in section.get_explicit_fields().values():
        if isinstance(value, dict):
            settings += [f"{name}={each}" for name, each in value.items()]
        elif isinstance(value, tuple):
            settings += value
    text = "\n".join(settings)
    types = re.findall(r"""CMAKE_BUILD_TYPE(?::\w+)?=["']?(\w*)""", text)
    levels = re.findall(r"""\b(?:C|CXX)FLAGS\+?=(?:.*\s|["']|)-O(\w*)""", text)
    return "".join(types[-1:]).lower() == "debug" or "".join(levels[-1:]) in ("0", "g")


def get_cross_variables(spec: Cross | None) -> dict[str, str]:
    if not spec:
        return {}
    return {
        variable: f"{spec.triplet}-{program}"
        for variable, program in _PROGRAMS_BY_VARIABLE.items()
        if spec.triplet
    } | {"EMULATOR": spec.emulator}
