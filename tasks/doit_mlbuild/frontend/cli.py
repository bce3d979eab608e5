"""The `doit-mlbuild` program: initialize a project, or print the recipe schema or reference."""

import argparse
import sys
from pathlib import Path

from doit_mlbuild.frontend.init import new_recipe, shipped
from doit_mlbuild.recipe import docgen
from doit_mlbuild.support.errors import BuildError, format_truncated_list

_DOCUMENT_COMMANDS = {
    "schema": (docgen.render_schema, "print the recipes' JSON Schema, for an editor"),
    "reference": (docgen.render_reference, "print every key of a recipe, as Markdown"),
}


def initialize_project(recipes: list[str], name: str | None, project_root: Path) -> None:
    source_specs = list(filter(new_recipe.is_source_spec, recipes))
    if (source_specs or name) and not len(source_specs) == len(recipes) == 1:
        raise BuildError(
            "a new recipe requires exactly one URL, directory or name==version; "
            f"got {len(source_specs)} in {len(recipes)} RECIPE arguments"
        )
    if source_specs:
        name = new_recipe.create_recipe(source_specs[0], project_root, name)
        print(f"Wrote configs/{name}.yaml. Review it, then run: doit build:{name}")
    else:
        preserved_paths = shipped.copy_recipes(recipes, project_root)
        print(
            f"Added recipes: {', '.join(recipes or shipped.list_recipes())}. "
            "'doit list' shows their packages."
        )
        if preserved_paths:
            print(f"Did not overwrite {format_truncated_list(preserved_paths)}.")
    if b"task_mlbuild" not in (project_root / "dodo.py").read_bytes():
        print(f"Add this to your dodo.py: {shipped.DODO_IMPORT}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="doit-mlbuild")
    subparsers = parser.add_subparsers(dest="command", required=True)
    summary = "write recipes and a dodo.py to the current directory, overwriting nothing"
    init_parser = subparsers.add_parser("init", help=summary, description=summary)
    init_parser.add_argument(
        "recipes",
        nargs="*",
        metavar="RECIPE",
        help="the name of a shipped recipe (default: all); or the source of a new recipe: a URL, "
        "a directory, an archive, a PyPI release as name==version, or debian:PACKAGE",
    )
    init_parser.add_argument("--name", help="the name of the new recipe")
    for name, (_, summary) in _DOCUMENT_COMMANDS.items():
        subparsers.add_parser(name, help=summary, description=summary)
    arguments = parser.parse_args()
    try:
        if arguments.command == "init":
            initialize_project(arguments.recipes, arguments.name, Path.cwd())
        else:
            sys.stdout.write(_DOCUMENT_COMMANDS[arguments.command][0]())
    except (BuildError, OSError) as error:
        sys.exit(f"ERROR: {error}")
