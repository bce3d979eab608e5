"""Package metadata, with each dependency translated to its name in a distribution."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from doit_mlbuild.engine.config import VariantConfig
from doit_mlbuild.recipe import model, scalars


class Relation(NamedTuple):
    name: str
    operator: str = ""
    version: str = ""
    purpose: str = ""  # of an optional dependency

    def format_constraint(self, separator: str = "") -> str:
        return separator.join(filter(None, self[:3]))


class Metadata(Struct, frozen=True):
    name: str
    version: str
    release: str
    epoch: int
    arch: str
    summary: str
    license: str
    homepage: str
    packager: str
    relations: dict[str, list[Relation]]  # depends, optional_depends, provides, conflicts, replaces

    @property
    def full_version(self) -> str:
        return format_full_version(self)

    def get_display_fields(self) -> dict[str, str]:
        fields = {"version": self.full_version, "license": self.license, "homepage": self.homepage}
        for kind, relations in self.relations.items():
            fields[kind.replace("_", " ")] = ", ".join(
                r.format_constraint() + (f" ({r.purpose})" if r.purpose else "") for r in relations
            )
        return {name: value for name, value in fields.items() if value}


def parse_relation(text: str) -> Relation:
    return Relation(*re.findall(scalars.RELATION_PATTERN, text)[0])


def create_metadata(
    config: VariantConfig, name: str, spec: model.Package, format_name: str = ""
) -> Metadata:
    recipe = config.recipe
    renames = recipe.distribution_names.get(format_name, {})

    def translate_relations(
        texts: Iterable[str], purpose: str = "", *, pin_siblings: bool = False
    ) -> list[Relation]:
        relations = []
        for original in map(parse_relation, texts):
            if pin_siblings and original.name in recipe.packages:  # built and upgraded together
                relations.append(Relation(original.name, "=", format_full_version(recipe)))
                continue
            for renamed in map(parse_relation, renames.get(original.name, [original.name])):
                bound = renamed if renamed.operator else original
                relations.append(Relation(renamed.name, *bound[1:3], _join_lines(purpose)))
        return list(dict.fromkeys(relations))

    return Metadata(
        name=name,
        version=recipe.version,
        release=recipe.release,
        epoch=recipe.epoch,
        arch=config.arch,
        summary=_join_lines(spec.summary or recipe.summary or name),
        license=_join_lines(recipe.license),
        homepage=_join_lines(recipe.homepage),
        packager=_join_lines(config.settings.packager),
        relations={
            "depends": translate_relations(spec.depends, pin_siblings=True),
            "optional_depends": [
                relation
                for text, purpose in spec.optional_depends.items()
                for relation in translate_relations([text], purpose)
            ],
            "provides": translate_relations(spec.provides),
            "conflicts": translate_relations(spec.conflicts),
            "replaces": translate_relations(spec.replaces),
        },
    )


def format_full_version(package: Metadata | model.Recipe) -> str:
    return f"{f'{package.epoch}:' if package.epoch else ''}{package.version}-{package.release}"


def _join_lines(text: str) -> str:
    """A field ends at the end of its line in every format."""
    return " ".join(text.split())
