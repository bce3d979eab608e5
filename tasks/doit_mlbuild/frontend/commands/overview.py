"""The help that `doit` prints without arguments, and the options command."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.recipe.model import format_value

_COMMAND_DESCRIPTIONS = {
    "doit options": "list each recipe's options and variants; set an option with name=value",
    "doit doctor": "check the tools, disk and memory",
    "doit why:<package>": "explain which steps a build would run",
    "doit report": "write an HTML report of the last build",
    "doit list": "list every command; with --all, every step",
}


def print_help(builds: Mapping[str, str]) -> None:
    if not builds:
        print("There is no recipe in configs/. 'doit-mlbuild init' creates one.")
        return
    print("Build a package:")
    _print_columns({f"doit {name}": description for name, description in builds.items()})
    print("Other commands:")
    _print_columns(_COMMAND_DESCRIPTIONS)


def print_options(plans: Iterable[Plan]) -> None:
    for recipe_name, group in groupby(plans, lambda plan: plan.config.recipe.name):
        recipe_plans = list(group)
        print(f"{recipe_name} (configs/{recipe_plans[0].config.recipe_path.name})")
        rows = {}
        for name, option in recipe_plans[0].config.recipe.options.items():
            details = (
                option.help,
                "|".join(option.choices),
                option.requires and f"requires {option.requires}",
            )
            rows[f"{name}={format_value(option.default)}"] = "; ".join(filter(None, details))
        _print_columns(rows or {"no options": ""})
        for plan in recipe_plans:
            overrides = [
                f"{name}={format_value(value)}"
                for name, value in plan.config.options.items()
                if value != plan.config.recipe.options[name].default
            ]
            print(" ".join(["  variant", plan.config.name, *overrides, "builds", *plan.packages]))


def _print_columns(rows: Mapping[str, str]) -> None:
    width = max(map(len, rows))
    for left, right in rows.items():
        print(f"  {left:{width}}  {right}".rstrip())
