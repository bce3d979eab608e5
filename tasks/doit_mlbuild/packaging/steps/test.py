"""The test step: run the recipe's script against the archives, extracted into an empty prefix."""

import posixpath
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import structs

from doit_mlbuild.backends.steps import BackendStep
from doit_mlbuild.engine.action import ActionSpec
from doit_mlbuild.engine.runner import OutsideWriteError
from doit_mlbuild.engine.step import AnyStep, Step, StepResult
from doit_mlbuild.execution import process
from doit_mlbuild.packaging import tar
from doit_mlbuild.packaging.steps.package import PackageStep
from doit_mlbuild.recipe import model
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, attach_location
from doit_mlbuild.toolchain.environment import PROJECT_DIR, WORK_DIR


class ClosureStep(Step[None]):
    """One stamp file for a package and all that it depends on, so that the graph stays linear."""

    kind = "_closure"

    def describe_action(self) -> ActionSpec:
        return ActionSpec({})

    def execute_action(self, action: ActionSpec) -> StepResult[None]:
        return StepResult(files.digest_value([s.stamp_digest for s in self.dependencies]), None)

    def describe_output_change(self) -> str:
        return f"the package {self.short_name}, or one that it depends on, changed"


class TestStep(BackendStep[None]):
    kind = "test"

    def __init__(
        self, spec: model.Test, packages: Sequence[PackageStep], dependencies: Sequence[AnyStep]
    ) -> None:
        """`packages` starts with the one under test. The stamps of `dependencies` cover all."""
        self._spec, self._packages = spec, packages
        self._wheels = [package.wheel for package in packages if package.wheel]
        backend, name = packages[0].backend, packages[0].package_name
        super().__init__(
            backend, "Test the installed package", [*dependencies, *self._wheels], name
        )
        self.input_paths = [self.config.recipe_path.with_suffix("") / each for each in spec.files]

    def check_preconditions(self) -> Iterable[BuildError]:
        if self._spec.venv and not self._wheels:
            yield BuildError("'venv' needs a package that takes the wheel", self._spec.location)
        for path in self.input_paths:
            if not path.is_file():
                message = f"{self.workspace.get_relative_path(path)} does not exist"
                yield BuildError(message, self._spec.location)

    def check_before_compile(self) -> None:
        with attach_location(self._spec.location):
            process.check_script_syntax("\n".join(self._spec.run))

    def describe_action(self) -> ActionSpec:
        toolchain, prefix = (
            self.backend.toolchain,
            f"{WORK_DIR}/.state/scratch/{self.file_stem}/prefix",
        )
        variables = {
            "PATH": f"{prefix}/bin",
            "LD_LIBRARY_PATH": f"{prefix}/lib",
            "CMAKE_PREFIX_PATH": prefix,
            "PREFIX": prefix,
        }
        if toolchain.conda_specs:  # it substitutes for the runtime libraries that users provide
            variables["LD_LIBRARY_PATH"] += f":{toolchain.tools.prefix}/lib"
        if sites := {
            site for each in self._packages for site in each.result.value.site_directories
        }:
            variables["PYTHONPATH"] = ":".join(f"{prefix}/{site}" for site in sorted(sites))
        for path in (path for wheel in self._wheels for path in wheel.result.outputs):
            variables["WHEEL"] = f"{PROJECT_DIR}/{path}"
        if self._spec.venv:
            venv = f"{posixpath.dirname(prefix)}/venv"
            variables = {
                "PATH": f"{venv}/bin",
                "VIRTUAL_ENV": venv,
                "PYTHON": f"{venv}/bin/python",
            } | {name: variables[name] for name in ("PREFIX", "WHEEL")}
        environment = toolchain.environment.extend_variables(variables)
        # A test that read these directories could become stale undetected.
        allowed = {
            k: v for k, v in environment.variables.items() if k not in ("SRC_DIR", "BUILD_DIR")
        }
        return ActionSpec(
            self.get_file_states(self.input_paths) | {"'trace'": str(self._spec.trace)},
            {"test": "\n".join(self._spec.run)},
            structs.replace(environment, variables=allowed),
        )

    def execute_action(self, action: ActionSpec) -> StepResult[None]:
        scratch = self.workspace.create_scratch_directory(self.file_stem)
        prefix, initial = (files.create_empty_directory(scratch / n) for n in ("prefix", "files"))
        for package in self._packages:
            tar.extract_archive(package.archive, prefix)
        for path in self.input_paths:
            shutil.copy(path, initial)
        cwd = shutil.copytree(initial, scratch / "run")
        if self._spec.venv:
            from doit_mlbuild.packaging import test_environment

            env = action.environment.resolve_variables()
            with attach_location(self._spec.location):
                test_environment.create_environment(self, Path(env["WHEEL"]), scratch / "venv", env)
        try:
            action.run_command("test", cwd, self.runner, trace=self._spec.trace)
        except OutsideWriteError:
            raise
        except BuildError as error:
            self.runner.write_debug_shell(cwd, initial)
            raise BuildError("the test failed", self._spec.location, error.hint) from error
        files.remove_path(scratch)
        self.runner.is_tracked = lambda path: not path.startswith(f"{self.workspace.state_dir}/")
        self.runner.accesses.is_complete &= self._spec.trace
        return StepResult("passed", None)
