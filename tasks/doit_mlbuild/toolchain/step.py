"""The toolchain step: install or locate the tools, and check that they work."""

import os
import pkgutil
import re
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import structs

from doit_mlbuild.engine.action import ActionSpec, Environment, prefix_names
from doit_mlbuild.engine.package_cache import keys
from doit_mlbuild.engine.step import Step, StepResult, VariantScope
from doit_mlbuild.execution import process
from doit_mlbuild.recipe import model, placeholders
from doit_mlbuild.recipe.lockfile import describe_move
from doit_mlbuild.source.component import Component
from doit_mlbuild.source.steps.fetch import FetchStep
from doit_mlbuild.support import files, manifest
from doit_mlbuild.support.errors import BuildError, attach_location
from doit_mlbuild.support.stat_index import StatIndex
from doit_mlbuild.toolchain import conda, programs
from doit_mlbuild.toolchain.accelerators.base import Toolkit
from doit_mlbuild.toolchain.environment import Tools, create_environment, get_cross_variables


class ToolchainStep(Step[Tools]):
    kind = "toolchain"
    value_type = Tools
    required_programs = ("bash",)

    def __init__(
        self,
        scope: VariantScope,
        downloads: Sequence[FetchStep],
        backend_programs: Sequence[str],
        backend_packages: Sequence[str],
    ) -> None:
        """`backend_programs` and `backend_packages` are what the build backend needs."""
        super().__init__(
            scope, scope.config.name, "Install or find the compilers and tools", downloads
        )
        recipe, self._downloads = self.config.recipe, downloads
        self._spec = recipe.toolchain or model.Toolchain(location=recipe.location)
        self._program_names = [*backend_programs, *self._spec.tools]
        listed = {re.split(r"[^\w.-]", spec)[0] for spec in self._spec.conda}
        specs = tuple(sorted({*self._spec.conda, *set(backend_packages) - listed}))
        self.conda_specs = specs if listed and self.config.settings.toolchain != "system" else ()

    @property
    def tools(self) -> Tools:
        return self.result.value

    @property
    def environment(self) -> Environment:
        return create_environment(self, self.tools, self.config.recipe.build.env)

    @property
    def uses_network(self) -> bool:
        return bool(self.conda_specs or self._downloads)

    @property
    def is_installed(self) -> bool:
        """True if the tools can be checked without a download."""
        return (not self._downloads or self._download_index.root.exists()) and (
            not self.conda_specs or conda.is_installed(Path(self.get_conda_prefix()))
        )

    @cached_property
    def toolkits(self) -> dict[str, Toolkit]:
        sections = self.config.recipe.build.get_sections(model.Accelerator).items()
        return {name: pkgutil.resolve_name(each.implementation)(each) for name, each in sections}

    @property
    def compiler_variables(self) -> dict[str, str]:
        """The variable that selects each compiler, by its language as CMake names it."""
        toolkits = {name.upper(): each.compiler_variable for name, each in self.toolkits.items()}
        return {"C": "CC", "CXX": "CXX", **toolkits}

    def check_preconditions(self) -> Iterable[BuildError]:
        if not self.uses_network:
            yield from self._report_missing_programs(Tools("/usr", _find_python("")))
        if self.config.settings.distcc and not programs.find_program(
            "distcc", process.get_caller_path()
        ):
            yield programs.MissingToolsError(["distcc"])

    def check_installed_tools(self) -> list[BuildError]:
        """Return every error of the tools, if they are installed. This needs no workspace lock."""
        try:
            return self._check_tools(self._locate_tools(), None) if self.is_installed else []
        except BuildError as error:
            return [error]

    def describe_action(self) -> ActionSpec:
        build = self.config.recipe.build
        inputs = {f"{k} architectures": " ".join(v) for k, v in self._architectures.items()}
        if self._spec.checks:
            inputs["the checks"] = files.digest_value(self._spec.checks)
        if self.conda_specs:
            pins = dict(package.partition("=")[::2] for package in self._get_conda_packages())
            inputs |= {
                "ccache": str(self.config.settings.ccache is not False),
                "tools": " ".join(self._program_names),
                "conda specs": " ".join(self.conda_specs),
                **prefix_names("package", pins),
            }
        else:
            paths = self._find_programs(Tools("/usr", _find_python(""))) | {
                "python": _find_python("")
            }
            inputs |= {f"tool {n}": self.workspace.get_relative_path(p) for n, p in paths.items()}
        # The recipe's checks see every declared variable.
        declared = build.env if self._spec.checks else self._selector_variables
        return ActionSpec(
            inputs, environment=Environment(get_cross_variables(build.cross) | declared)
        )

    def verify_outputs(self) -> Iterable[str]:
        prefix = self.get_conda_prefix()
        if prefix and not (prefix == self.tools.prefix and conda.is_installed(Path(prefix))):
            yield "the conda toolchain is not in the cache"
        if self._downloads and self._download_index.scan_tree() != self._merge_downloads():
            yield "a downloaded tool is missing or was modified"
        if not all(map(os.path.exists, (self.tools.python, *self.tools.programs.values()))):
            yield "a tool has moved"

    def execute_action(self, action: ActionSpec) -> StepResult[Tools]:
        if self.conda_specs:
            with attach_location(self._spec.location):
                while not (packages := self._get_conda_packages()):
                    self._solve_conda_packages(replace=False)
                solution = conda.Solution(packages, self.workspace.lockfile.get_conda_checksums())
                conda.install_packages(solution, self.workspace.cache_dir, self.config.settings)
        index, downloaded = self._download_index, self._merge_downloads()
        if self._downloads and index.scan_tree() != downloaded:
            self.workspace.store.check_out_tree(
                downloaded, files.create_empty_directory(index.root)
            )
        tools = self._locate_tools()
        if errors := self._check_tools(tools, self.log_path):
            raise BuildError("\n".join(map(str, errors)))
        env = self._resolve_selector_environment(tools)
        compiler_files = self._get_unpinned_states(
            path
            for name in self.compiler_variables.values()
            for path in (
                tools.programs[name],
                *programs.find_subprograms(name, tools.programs[name], env),
            )
        )
        states = sorted({*compiler_files.values(), *downloaded.values()})
        states += self._probe_compiler_scripts(tools, env)
        tools = structs.replace(
            tools,
            compiler_digest=files.digest_value([tools.conda_packages, states]),
            include_directories=[
                *programs.list_include_directories(env["CC"], "c", env),
                *programs.list_include_directories(env["CXX"], "c++", env),
            ],
        )
        inputs = compiler_files | self._get_unpinned_states(
            [*tools.programs.values(), tools.python]
        )
        # The architectures reach dependents as variables of their own actions.
        output = [structs.replace(tools, architectures={}), inputs]
        output_digest = keys.compute_relocatable_digest(self.workspace, output)
        return StepResult(output_digest, tools, inputs, key=self.compute_current_key())

    def list_components(self) -> list[Component]:
        """Return the SBOM's tools: conda packages by version, and other programs by digest."""
        pins = (package.partition("=") for package in self.tools.conda_packages)
        components = [Component(name, pin, "conda-forge") for name, _, pin in pins]
        titles = {"CC": "C compiler", "CXX": "C++ compiler"}
        for name, path in self.tools.programs.items():
            state = self.result.discovered_inputs.get(self.workspace.get_relative_path(path))
            if state and name != "ccache":  # which changes no output
                origin = os.path.basename(os.path.realpath(path))
                hashes = {"sha256": manifest.get_value(state)}
                components.append(Component(titles.get(name, name), "", origin, hashes))
        return components + [step.create_component() for step in self._downloads]

    def update_pin(self) -> str:
        """Solve the conda specs again and pin the result. Return a description of the change."""
        if not self.conda_specs:
            raise BuildError("this toolchain has no conda packages", self._spec.location)
        previous = self._get_conda_packages()
        self._solve_conda_packages(replace=True)
        old, new = (
            dict(package.partition("=")[::2] for package in each)
            for each in (previous, self._get_conda_packages())
        )
        changes = [
            f"\n  {name} {describe_move(old.get(name), new[name]) if name in new else 'is removed'}"
            for name in sorted({name for name, _ in old.items() ^ new.items()})
        ]
        return f"{len(changes)} of its packages changed{''.join(changes)}"

    @cached_property
    def _architectures(self) -> dict[str, list[str]]:
        return {name: toolkit.resolve_architectures() for name, toolkit in self.toolkits.items()}

    @cached_property
    def _download_index(self) -> StatIndex:
        return self.workspace.open_index(self.workspace.work_dir / "tools", "tools")

    @property
    def _selector_variables(self) -> dict[str, str]:
        """The recipe's variables that affect which programs are used."""
        names = {"PATH", *self.compiler_variables.values()}.union(
            *(toolkit.selector_variables for toolkit in self.toolkits.values())
        )
        return {k: v for k, v in self.config.recipe.build.env.items() if k in names}

    def _merge_downloads(self) -> manifest.Manifest:
        """Return the downloaded tools' files. A single file is a program, so it is executable."""
        return {
            path: manifest.make_file_state(manifest.get_value(state), executable=True)
            if len(tree) == 1 and manifest.is_file(state)
            else state
            for tree in (step.result.value.files for step in self._downloads)
            for path, state in manifest.exclude_directories(tree).items()
        }

    def _get_conda_packages(self) -> tuple[str, ...]:
        lockfile, specs = self.workspace.lockfile, self.conda_specs
        return (specs and lockfile.get_toolchain_packages(conda.PLATFORM, specs)) or ()

    def get_conda_prefix(self) -> str:
        packages, cache_dir = self._get_conda_packages(), self.workspace.cache_dir
        return str(conda.get_prefix(packages, cache_dir)) if self.conda_specs else ""

    def _solve_conda_packages(self, *, replace: bool) -> None:
        solution = conda.solve_packages(
            self.conda_specs, self.workspace.cache_dir, self.config.settings
        )
        self.workspace.lockfile.pin_toolchain(
            conda.PLATFORM, self.conda_specs, *solution, replace=replace
        )

    def _locate_tools(self) -> Tools:
        prefix = self.get_conda_prefix()
        variables = conda.get_activation_variables(Path(prefix)) if prefix else {}
        tools = Tools(prefix or "/usr", _find_python(prefix), variables)
        env, paths = self._resolve_selector_environment(tools), self._find_programs(tools)
        variables |= {
            name: paths[name]
            for name in self.compiler_variables.values()
            if name in paths and name not in env
        }
        for toolkit in self.toolkits.values():
            variables |= toolkit.get_variables(paths, env)
        return Tools(
            tools.prefix,
            tools.python,
            variables,
            paths,
            architectures=self._architectures,
            conda_packages=self._get_conda_packages(),
        )

    def _check_tools(self, tools: Tools, log: Path | None) -> list[BuildError]:
        env = create_environment(self, tools, self.config.recipe.build.env).resolve_variables()
        errors = list(self._report_missing_programs(tools))
        for name, toolkit in self.toolkits.items():
            if compiler := tools.programs.get(toolkit.compiler_variable):
                errors += toolkit.check_compiler(compiler, tools.architectures[name], env)
        for advice, text in self._spec.checks.items():
            try:
                with tempfile.TemporaryDirectory(prefix="mlbuild-") as directory:
                    script = placeholders.convert_to_shell_variables(text)
                    process.run_command(
                        process.create_script_command(script), cwd=Path(directory), env=env, log=log
                    )
            except BuildError:
                errors.append(BuildError(advice, self._spec.location))
        return errors

    def _resolve_selector_environment(self, tools: Tools) -> dict[str, str]:
        return create_environment(self, tools, self._selector_variables).resolve_variables()

    def _list_commands(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the command line of each required program, by its key in `Tools.programs`."""
        defaults = {
            "CC": "cc",
            "CXX": "c++",
            **{t.compiler_variable: t.default_compiler for t in self.toolkits.values()},
        }
        commands = {name: env.get(name, default) for name, default in defaults.items()}
        emulator = shlex.split(env.get("EMULATOR", ""))[:1]
        commands |= {name: shlex.quote(name) for name in (*self._program_names, *emulator)}
        ccache = self.config.settings.ccache
        if ccache or (ccache is None and programs.find_program("ccache", env["PATH"])):
            commands["ccache"] = "ccache"
        return commands

    def _find_programs(self, tools: Tools) -> dict[str, str]:
        env = self._resolve_selector_environment(tools)
        return {
            name: path
            for name, command in self._list_commands(env).items()
            if (path := programs.find_program(command, env["PATH"]))
        }

    def _report_missing_programs(self, tools: Tools) -> Iterator[BuildError]:
        env = self._resolve_selector_environment(tools)
        commands = self._list_commands(env).values()
        if missing := [each for each in commands if not programs.find_program(each, env["PATH"])]:
            yield programs.MissingToolsError(missing)

    def _probe_compiler_scripts(self, tools: Tools, env: Mapping[str, str]) -> Iterator[str]:
        """Yield a digest of the options that each wrapper script adds, which any file may hold."""
        for name, language in (("CC", "c"), ("CXX", "c++")):
            with open(tools.programs[name], "rb") as stream:
                if stream.read(2) != b"#!":
                    continue
            directory = self.workspace.create_scratch_directory(self.kind)
            script = f"{env[name]} -E -v -x{language} /dev/null &>output || true"
            self.runner.run_script(script, directory, env)
            output = os.fsdecode((directory / "output").read_bytes())
            yield keys.compute_relocatable_digest(self.workspace, output)

    def _get_unpinned_states(self, paths: Iterable[str]) -> dict[str, str]:
        return self.get_file_states(p for p in paths if not self.workspace.is_toolchain_path(p))


def _find_python(prefix: str) -> str:
    if prefix and os.path.exists(f"{prefix}/bin/python"):
        return f"{prefix}/bin/python"
    # One path, since `doit` and `python -m doit` name the same interpreter differently.
    canonical = os.path.join(os.path.dirname(sys.executable), "python3")
    is_same = os.path.realpath(canonical) == os.path.realpath(sys.executable)
    return canonical if is_same else sys.executable
