"""Expand a recipe's templates: `${{ expression }}` substitutions and `if expression:` keys."""

import re
from typing import Any

from doit_mlbuild.recipe.document import MAX_BYTES, Mapping, Node, Scalar, Sequence
from doit_mlbuild.recipe.expression import evaluate_expression
from doit_mlbuild.recipe.model import format_value
from doit_mlbuild.support.errors import BuildError, Location

# Quoted strings are skipped, so `${{ '}}' }}` and `${{ '${{' }}` work.
_SUBSTITUTION_PATTERN = re.compile(r"""\$\{\{(?:((?:'[^']*'|"[^"]*"|[^'"])*?)\}\})?""", re.DOTALL)


class Scope:
    """The variables of one expansion, and the amount of text that it has produced."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables, self._character_count = variables, 0

    def count_text(self, text: str, location: Location) -> str:
        self._character_count += len(text)
        if self._character_count > MAX_BYTES:
            message = f"with its expressions expanded, the recipe exceeds {MAX_BYTES >> 20} MiB"
            raise BuildError(message, location)
        return text


def expand_node(node: Node, scope: Scope) -> Node:
    if isinstance(node, Scalar):
        return _expand_scalar(node, scope)
    if isinstance(node, Sequence):
        return Sequence(
            node.location,
            [expanded for item in node.items for expanded in _expand_list_item(item, scope)],
        )
    return expand_mapping(node, scope)


def expand_mapping(node: Mapping, scope: Scope) -> Mapping:
    """Return `node` expanded in `scope`, preserving key order.

    A key nested under a true `if` key overrides the unconditional key of the same name.
    """
    result = Mapping(node.location, {})
    unconditional = Mapping(node.location, {})
    for key, value in node.pairs.values():
        if key.text == "<<":
            raise BuildError(
                "YAML merge keys are not supported", key.location, "Use 'if true: *name'."
            )
        if not _is_condition(key):
            name, expanded = _expand_scalar(key, scope), expand_node(value, scope)
            unconditional.add_pair(name, expanded)
            existing = result.get_value(name.text)
            result.pairs[name.text] = (
                name,
                _merge_nodes(expanded, existing) if existing else expanded,
            )
        elif _evaluate_condition_key(key, scope):
            if not isinstance(value, Mapping):
                raise BuildError(
                    f"'{key.text}' must contain a mapping of 'key: value' lines here", key.location
                )
            result = _merge_mappings(result, expand_mapping(value, scope))
    return result


def _merge_nodes(base: Node | None, override: Node) -> Node:
    if isinstance(base, Mapping) and isinstance(override, Mapping):
        return _merge_mappings(base, override)
    if isinstance(base, Sequence) and isinstance(override, Sequence):
        first, second = sorted([base, override], key=lambda node: node.location.line)
        return Sequence(first.location, first.items + second.items)
    return override


def _merge_mappings(base: Mapping, override: Mapping) -> Mapping:
    merged_pairs = {
        name: (key, _merge_nodes(base.get_value(name), value))
        for name, (key, value) in override.pairs.items()
    }
    return Mapping(base.location, base.pairs | merged_pairs)


def _expand_list_item(item: Node, scope: Scope) -> list[Node]:
    if not (
        isinstance(item, Mapping)
        and item.pairs
        and all(_is_condition(key) for key, _ in item.pairs.values())
    ):
        return [expand_node(item, scope)]
    bodies = [
        expand_node(body, scope)
        for key, body in item.pairs.values()
        if _evaluate_condition_key(key, scope)
    ]
    return [
        expanded
        for body in bodies
        for expanded in (body.items if isinstance(body, Sequence) else [body])
    ]


def _is_condition(key: Scalar) -> bool:
    return key.text.startswith("if ")


def _evaluate_condition_key(key: Scalar, scope: Scope) -> bool:
    return bool(evaluate_expression(key.text.removeprefix("if "), scope.variables, key.location))


def _expand_scalar(scalar: Scalar, scope: Scope) -> Scalar:
    if "${{" not in scope.count_text(scalar.text, scalar.location):
        return scalar
    is_plain = scalar.is_plain

    def render_expression(match: re.Match[str]) -> str:
        nonlocal is_plain
        if match[1] is None:
            raise BuildError("'${{' has no closing '}}'", scalar.location)
        value = evaluate_expression(match[1], scope.variables, scalar.location)
        if not isinstance(value, str | int | float):
            raise BuildError(
                f"'{match[1].strip()}' is not a string, number or boolean", scalar.location
            )
        if match[0] == scalar.text:
            is_plain = isinstance(value, bool)
        return scope.count_text(
            format_value(value if isinstance(value, bool) else str(value)), scalar.location
        )

    text = _SUBSTITUTION_PATTERN.sub(render_expression, scalar.text)
    return Scalar(scalar.location, text, is_plain)
