"""Evaluate one MiniJinja expression of a recipe, within limits of time and memory."""

import re
import shlex
from typing import Any

import minijinja

from doit_mlbuild.support.errors import BuildError, Location, suggest_name

MAX_EXPRESSION_LENGTH = 2000  # MiniJinja's recursion overflows the stack on a much longer one
# Fuel limits the size of every operation's result, except the padding that these two add.
_LARGE_PADDING_PATTERN = re.compile(r"(?=.*(\.format|tojson)).*(\d{7}|\*)", re.DOTALL)
_ENVIRONMENT = minijinja.Environment(
    undefined_behavior="strict",
    fuel=100_000,
    filters={"quote": lambda text: shlex.quote(str(text))},
)


def evaluate_expression(expression: str, variables: dict[str, Any], location: Location) -> Any:
    expression = expression.strip()
    if expression in variables:
        return variables[expression]
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise BuildError(f"an expression exceeds {MAX_EXPRESSION_LENGTH:,} characters", location)
    if _LARGE_PADDING_PATTERN.match(expression):
        raise BuildError(f"the width in '{expression}' may exceed the size of a recipe", location)
    # minijinja omits a variable from its list of undeclared ones if it is only sliced.
    used = {name: variables[name] for name in variables.keys() & re.findall(r"\w+", expression)}
    try:
        referenced_names = _ENVIRONMENT.undeclared_variables_in_str(f"{{{{ {expression} }}}}")
        if unknown_name := min(referenced_names - variables.keys(), default=None):
            raise BuildError(
                f"unknown name '{unknown_name}'", location, suggest_name(unknown_name, variables)
            )
        return _ENVIRONMENT.eval_expr(expression, **used)
    except minijinja.TemplateError as error:
        cause = str(error.message).partition(" (in <")[0]
        cause = cause.replace("engine ran out of fuel", "it exceeds the limit of time and memory")
        raise BuildError(f"cannot evaluate '{expression}': {cause}", location) from error
