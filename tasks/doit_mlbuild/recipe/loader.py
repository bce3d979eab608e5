"""Read a recipe file, and expand its templates for each variant."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from doit_mlbuild.recipe import document, placeholders, scalars
from doit_mlbuild.recipe.decode import decode_node, get_fields
from doit_mlbuild.recipe.expression import evaluate_expression
from doit_mlbuild.recipe.model import Option, Package, Recipe, RecipeHeader, Value
from doit_mlbuild.recipe.template import Scope, expand_mapping, expand_node
from doit_mlbuild.support.errors import BuildError, Location, suggest_name

BUILT_IN_NAMES = ("name", "version", "variant", "arch", *placeholders.NAMES)


class RawSetting(NamedTuple):
    """The unparsed value of a setting or option, with its source location."""

    text: str
    location: Location

    def parse_value(self, name: str, parser: Callable[[str], Any]) -> Any:
        try:
            return parser(self.text)
        except ValueError as error:
            raise BuildError(f"{name} cannot be '{self.text}': {error}", self.location) from error


class RecipeFile:
    def __init__(self, path: Path, relative_path: str) -> None:
        self.path = path
        self._document = document.read_document(path, relative_path)
        self._built_in_values = {"arch": os.uname().machine} | {
            name: placeholders.make_placeholder(name) for name in placeholders.NAMES
        }
        header = document.Mapping(
            self._document.location,
            {
                key: pair
                for key, pair in self._document.pairs.items()
                if key in get_fields(RecipeHeader)
            },
        )
        if "name" not in header.pairs:
            # Decoding the whole document reports a misspelled 'name' as an unknown key.
            decode_node(self._document, RecipeHeader)
        self.header = decode_node(
            expand_mapping(header, Scope(self._built_in_values)), RecipeHeader
        )
        for name, option in self.header.options.items():
            if name in BUILT_IN_NAMES:
                raise BuildError(
                    f"'{name}' is a built-in name and cannot name an option",
                    option.location,
                    f"Use a name such as '{name}_version'." if name == "python" else "",
                )

    @property
    def variant_names(self) -> list[str]:
        return list(self.header.variants) or [self.header.name]

    def resolve_variant(
        self,
        variant: str,
        project_config: Mapping[str, RawSetting],
        command_line: Mapping[str, RawSetting],
    ) -> tuple[Recipe, dict[str, Value]]:
        """Return the expanded recipe of `variant`, and its option values by name.

        `command_line` overrides the variant's own values, which override `project_config`.
        """
        overrides = {**project_config, **self._get_variant_overrides(variant), **command_line}
        values: dict[str, Any] = {
            "name": self.header.name,
            "variant": variant,
            **self._built_in_values,
        }
        for name, option in self.header.options.items():
            default = RawSetting(str(option.default), option.location)
            values[name] = _parse_option_value(name, option, overrides.get(name, default))
        for name, option in self.header.options.items():
            if (
                option.requires
                and values[name]
                and not evaluate_expression(option.requires, values, option.location)
            ):
                location = overrides[name].location if name in overrides else option.location
                raise BuildError(f"the option '{name}' requires: {option.requires}", location)
        if version := self._document.get_value("version"):
            values["version"] = decode_node(expand_node(version, Scope(values)), str)
        recipe = decode_node(expand_mapping(self._document, Scope(values)), Recipe)
        if not self._document.get_value("packages") and not recipe.packages:
            package = Package(location=recipe.location, files=("**",))
            recipe = structs.replace(recipe, packages={variant: package})
        return recipe, {name: values[name] for name in self.header.options}

    def _get_variant_overrides(self, variant: str) -> dict[str, RawSetting]:
        variants_node = self._document.get_value("variants")
        variant_node = (
            variants_node.get_value(variant)
            if isinstance(variants_node, document.Mapping)
            else None
        )
        location = (variant_node or variants_node or self._document).location
        values = self.header.variants.get(variant, {})
        for name in values.keys() - self.header.options.keys():
            raise BuildError(
                f"unknown option '{name}'", location, suggest_name(name, self.header.options)
            )
        return {name: RawSetting(text, location) for name, text in values.items()}


def _parse_option_value(name: str, option: Option, setting: RawSetting) -> Value:
    if isinstance(option.default, bool):
        return bool(setting.parse_value(name, scalars.parse_boolean))
    if option.choices and setting.text not in option.choices:
        raise BuildError(
            f"{name} cannot be '{setting.text}'",
            setting.location,
            hint=f"Choose from: {', '.join(option.choices)}.",
        )
    return setting.text
