"""A project directory: load its recipes, and plan each variant with the user's settings."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from pathlib import Path

from doit_mlbuild.engine.config import VariantConfig
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.recipe import settings
from doit_mlbuild.recipe.loader import RawSetting, RecipeFile
from doit_mlbuild.recipe.model import Option
from doit_mlbuild.support import files
from doit_mlbuild.support.errors import BuildError, Location, suggest_name
from doit_mlbuild.support.secrets import register_secrets


class Project:
    def __init__(
        self, root: Path, variables: Mapping[str, str], requested_packages: Collection[str]
    ) -> None:
        """`variables` holds the command line's `name=value` arguments."""
        self.root, self._requested_packages = root, requested_packages
        self.plans: list[Plan] = []
        self.errors: list[BuildError] = []  # one invalid recipe must not hide the others
        self.package_options: dict[str, tuple[str, Option]] = {}  # the option that enables each
        self._overrides = {n: RawSetting(v, settings.COMMAND_LINE) for n, v in variables.items()}
        register_secrets(variables)
        self._project_config = settings.load_project_config(root / "pyproject.toml")
        self._option_names: dict[str, Set[str]] = {}  # by recipe
        self._owners: dict[str, str] = {}
        for path in sorted((root / "configs").glob("[!.]*.y*ml")):
            try:
                ctime_ns = files.get_ctime_ns(path)
                self._add_recipe(RecipeFile(path, f"configs/{path.name}"), ctime_ns)
            except BuildError as error:
                self.errors.append(error)
            except OSError as error:
                self.errors.append(
                    BuildError(str(error.strerror), Location(f"configs/{path.name}"))
                )

    def parse_shared_settings(self) -> settings.Settings:
        return settings.parse_settings(self._project_config[""] | self._overrides)

    def reject_unknown_names(
        self, plans: Iterable[Plan], is_user_variable: Callable[[str], bool]
    ) -> None:
        """Raise BuildError for a name that is not a setting, an option or a user's own variable.

        On the command line, only the options of `plans` count.
        """
        known = set(settings.TASK_ARGUMENTS).union(*(plan.config.options for plan in plans))
        known.update(filter(is_user_variable, self._overrides.keys() - known - {*settings.NAMES}))
        settings.reject_unknown_names(self._overrides, known)
        # The options of an invalid recipe are unknown.
        for recipe, values in () if self.errors else self._project_config.items():
            if recipe and recipe not in self._option_names:
                raise BuildError(
                    f"[tool.mlbuild.{recipe}] names no recipe",
                    Location("pyproject.toml"),
                    suggest_name(recipe, self._option_names),
                )
            settings.reject_unknown_names(
                values, self._option_names.get(recipe, set().union(*self._option_names.values()))
            )

    def _add_recipe(self, recipe_file: RecipeFile, ctime_ns: int) -> None:
        header, path = recipe_file.header, recipe_file.path
        self._register_name(f"recipe '{header.name}'", header.location, path.name)
        self._option_names[header.name] = header.options.keys()
        for name in header.options.keys() & settings.RESERVED:
            raise BuildError(
                f"'{name}' is a setting, and cannot be an option's name",
                header.options[name].location,
            )
        defaults = self._project_config[""] | self._project_config.get(header.name, {})
        package_options = {o.builds: (name, o) for name, o in header.options.items() if o.builds}
        for package in package_options.keys() & self._requested_packages:
            name, option = package_options[package]
            defaults[name] = RawSetting("true", option.location)
        raw = defaults | self._overrides
        parsed = settings.parse_settings({name: raw[name] for name in raw.keys() - header.options})
        plans = []
        for name in recipe_file.variant_names:
            recipe, options = recipe_file.resolve_variant(name, defaults, self._overrides)
            self._register_name(f"variant '{name}'", header.location, path.name)
            for package, spec in recipe.packages.items():
                self._register_name(f"package '{package}'", spec.location, f"variant '{name}'")
                if parsed.symbols == "package":
                    self._register_name(
                        f"package '{package}-debug'", spec.location, "symbols=package"
                    )
            defines = recipe.build.cmake.defines if recipe.build.cmake else {}
            for values in (
                options,
                recipe.build.env,
                defines,
                recipe.wheel.env if recipe.wheel else {},
            ):
                register_secrets(values)
            workspace = Workspace(self.root, name, path.with_suffix(".lock"))
            plans.append(
                Plan(VariantConfig(name, recipe, path, options, parsed, ctime_ns), workspace)
            )
        self.plans += plans
        self.package_options |= package_options

    def _register_name(self, name: str, location: Location, owner: str) -> None:
        if self._owners.setdefault(name, owner) != owner:
            hint = "Use ${{ variant }} in package names." if name.startswith("package") else ""
            raise BuildError(f"{name} is already defined by {self._owners[name]}", location, hint)
