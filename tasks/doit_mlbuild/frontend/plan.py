"""Create all steps of one variant. Planning reads no file and runs no command."""

import pkgutil

from doit_mlbuild.backends.base import Backend
from doit_mlbuild.backends.steps import CompileStep, ConfigureStep, StageStep
from doit_mlbuild.engine.config import VariantConfig
from doit_mlbuild.engine.step import AnyStep, sort_topologically
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.packaging.cache_resolver import PackageCacheResolver
from doit_mlbuild.packaging.selection import PackageSet
from doit_mlbuild.packaging.steps.convert import ConvertStep
from doit_mlbuild.packaging.steps.package import DebugPackageStep, PackageStep
from doit_mlbuild.packaging.steps.sbom import Provenance, SbomStep
from doit_mlbuild.packaging.steps.test import ClosureStep, TestStep
from doit_mlbuild.packaging.steps.wheel import WheelStep
from doit_mlbuild.recipe import model
from doit_mlbuild.source.plan import SourcePlan
from doit_mlbuild.source.steps.update_tree import SourceStep
from doit_mlbuild.support.errors import BuildError
from doit_mlbuild.toolchain.step import ToolchainStep
from doit_mlbuild.toolchain.tracer import obtain_tracer


class Plan:
    def __init__(self, config: VariantConfig, workspace: Workspace) -> None:
        self.config, self.workspace, recipe = config, workspace, config.recipe
        if not recipe.sources or not recipe.packages:
            raise BuildError("a recipe needs a source and a package", recipe.location)

        workspace.obtain_tracer = lambda: obtain_tracer(config.settings, workspace.cache_dir)
        sources = SourcePlan(self)
        self.source = SourceStep(sources.stack)
        (section,) = recipe.build.get_sections(model.BuildSystem).values()
        backend_type: type[Backend] = pkgutil.resolve_name(section.implementation)
        self.toolchain = ToolchainStep(
            self, sources.tool_downloads, backend_type.programs, backend_type.conda_packages
        )
        self.backend = backend_type(self.source, self.toolchain, section)
        self.configure = ConfigureStep(self.backend)
        self.compile = CompileStep(self.configure)
        stage = StageStep(self.compile)
        self.cache_resolver = PackageCacheResolver(self.compile, stage)
        wheel = WheelStep(self.compile, recipe.wheel) if recipe.wheel else None

        self.package_set = packages = PackageSet(stage, wheel)
        self.packages = {name: PackageStep(packages, name) for name in recipe.packages}
        self._archives = {
            name: [step, DebugPackageStep(packages, name)]
            if config.settings.symbols == "package"
            else [step]
            for name, step in self.packages.items()
        }
        provenance = Provenance(self.backend)
        self._closures: dict[str, AnyStep] = {}
        self._skipped_tests: list[AnyStep] = []  # which still run when named
        # By package: the steps that write its files to dist/, and its test.
        self.package_steps = {
            name: self._create_steps(name, provenance)
            for name in sort_topologically(recipe.packages, packages.dependencies.__getitem__)
        }
        # A wheel that no package takes is built with every package.
        self.standalone_steps = [wheel] if wheel and not packages.wheel_owner else []
        last_steps = [step for steps in self.package_steps.values() for step in steps]
        self.steps = sort_topologically(
            [stage, *last_steps, *self._skipped_tests, *self.standalone_steps],
            lambda step: [*step.dependencies, *step.order_only_dependencies],
        )

    def list_top_level_steps(self, package: str) -> list[AnyStep]:
        """Return the last steps of `build:<package>`."""
        names = self.package_set.list_closure(package)[::-1]
        return [*(s for name in names for s in self.package_steps[name]), *self.standalone_steps]

    def list_installed_archives(self, package: str) -> list[PackageStep]:
        return [s for name in self.package_set.list_closure(package) for s in self._archives[name]]

    def _create_steps(self, name: str, provenance: Provenance) -> list[AnyStep]:
        archives, test = self._archives[name], self.config.recipe.packages[name].test
        formats = [each for each in self.config.settings.formats if each != "tar"]
        steps: list[AnyStep] = [
            *archives,
            *(ConvertStep(archive, each) for archive in archives for each in formats),
            SbomStep(archives[0], provenance),
        ]
        # In a dependency cycle, some of the direct dependencies have no closure step yet.
        direct = self.package_set.dependencies[name]
        dependencies = (
            [archives[0], *map(self._closures.__getitem__, direct)]
            if self._closures.keys() >= set(direct)
            else [self.packages[each] for each in self.package_set.list_closure(name)]
        )
        self._closures[name] = ClosureStep(self, name, "", dependencies) if direct else archives[0]
        if test:
            packages = [self.packages[each] for each in self.package_set.list_closure(name)]
            step = TestStep(test, packages, dependencies)
            (steps if self.config.settings.test else self._skipped_tests).append(step)
        return steps
