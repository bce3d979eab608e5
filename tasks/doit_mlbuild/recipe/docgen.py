"""Generate docs/reference.md and the JSON Schema from the recipe model and its docstrings."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, get_args, get_origin

from msgspec.structs import FieldInfo

from doit_mlbuild.recipe import model, scalars
from doit_mlbuild.recipe.decode import get_fields, get_union_members, is_struct
from doit_mlbuild.support import files

_PAGE_HEADER = """\
# Recipe reference

`doit-mlbuild reference` prints this page from the recipe model. [Recipes](recipes.md) has the rules
for values, patterns and templating.
"""
_TYPE_NAMES = {
    scalars.Pattern: "pattern",
    scalars.RelativePath: "path",
    scalars.BuiltPath: "path",
    scalars.Size: "size, such as `6G`",
    bool: "boolean",
    int: "integer",
}
_BASE_CLASS_TITLES: dict[type, str] = {
    model.SourceBase: "any source",
    model.Download: "any download",
    model.Transformation: "any transformation",
    model.FixupBase: "any fixup",
}
Schema = dict[str, Any]
_CONDITION_KEY_PATTERN = "^if "


def _get_field_docstring(struct_type: type, field: FieldInfo) -> str:
    docstrings = _parse_field_docstrings()
    return next(
        docstrings[base.__name__, field.name]
        for base in struct_type.__mro__
        if (base.__name__, field.name) in docstrings
    )


def _get_docstring(struct_type: type) -> str:
    return " ".join((struct_type.__doc__ or "").split())


@cache
def _parse_field_docstrings() -> dict[tuple[str, str], str]:
    return {
        (node.name, ast.unparse(field.target)): " ".join(
            ast.literal_eval(next_statement.value).split()
        )
        for node in ast.parse(inspect.getsource(model)).body
        if isinstance(node, ast.ClassDef)
        for field, next_statement in pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }


def render_reference() -> str:
    struct_types: list[Any] = [model.Recipe]
    sections = [_PAGE_HEADER]
    for struct_type in struct_types:
        base_classes = [base for base in struct_type.__mro__[1:] if base in _BASE_CLASS_TITLES]
        own_fields = [
            field
            for key, field in get_fields(struct_type).items()
            if not any(key in get_fields(base) for base in base_classes)
        ]
        nested_types = [
            nested_type for field in own_fields for nested_type in _iterate_struct_types(field.type)
        ]
        next_index = struct_types.index(struct_type) + 1
        struct_types[next_index:next_index] = dict.fromkeys(
            related for related in (*base_classes, *nested_types) if related not in struct_types
        )
        inheritance_note = (
            f" It also accepts the keys of {' and '.join(map(_format_link, base_classes))}."
            if base_classes
            else ""
        )
        rows = "".join(
            f"| `{field.encode_name}` | {_format_type(field.type)} | {_format_default(field)} "
            f"| {_get_field_docstring(struct_type, field)} |\n"
            for field in own_fields
        )
        sections.append(
            f"## {_format_title(struct_type)}\n\n"
            f"{_get_docstring(struct_type)}{inheritance_note}\n\n"
            f"| Key | Type | Default | Description |\n|---|---|---|---|\n{rows}"
        )
    return "\n".join(sections)


def _iterate_struct_types(annotation: Any) -> Iterator[Any]:
    if is_struct(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_struct_types(argument)


def _format_title(struct_type: type) -> str:
    return (
        _BASE_CLASS_TITLES.get(struct_type)
        or re.sub("(Source|List)$", r" \1", struct_type.__name__).lower()
    )


def _format_link(struct_type: type) -> str:
    return f"[{_format_title(struct_type)}](#{_format_title(struct_type).replace(' ', '-')})"


def _format_type(annotation: Any) -> str:
    if len(members := get_union_members(annotation)) > 1:
        *first_names, last_name = map(_format_type, members)
        return f"{', '.join(first_names)} or {last_name}"
    (annotation,) = members
    if get_origin(annotation) is tuple:
        return f"list of {_format_type(get_args(annotation)[0])}"
    if get_origin(annotation) is dict:
        return f"map to {_format_type(get_args(annotation)[1])}"
    return (
        _format_link(annotation) if is_struct(annotation) else _TYPE_NAMES.get(annotation, "string")
    )


def _format_default(field: FieldInfo) -> str:
    if field.required:
        return "required"
    value = ", ".join(field.default) if isinstance(field.default, tuple) else field.default
    return f"`{str(value).lower()}`" if isinstance(value, str | int) and value != "" else ""


def render_schema() -> str:
    definitions: dict[str, Schema] = {}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "doit-mlbuild recipe",
        "allOf": [_build_type_schema(model.Recipe, definitions)],
        "definitions": definitions,
    }
    return json.dumps(schema, indent=1) + "\n"


def _build_type_schema(annotation: Any, definitions: dict[str, Schema]) -> Schema:
    """Return the schema of `annotation`, and add the schemas that it references to `definitions`.

    No key is marked as required, because any key may be nested under an `if` key.
    """
    if len(members := get_union_members(annotation)) > 1:
        return {"anyOf": [_build_type_schema(member, definitions) for member in members]}
    (annotation,) = members
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple or origin is dict:
        element_schema = _build_type_schema(arguments[0 if origin is tuple else 1], definitions)
        name = f"{origin.__name__}-{files.digest_value(element_schema)[:6]}"
        build_schema = _build_list_schema if origin is tuple else _build_mapping_schema
        definitions[name] = build_schema(element_schema, _make_reference(name))
        return _make_reference(name)
    if is_struct(annotation):
        definitions[annotation.__name__] = _build_struct_schema(annotation, definitions)
        return _make_reference(annotation.__name__)
    if annotation is bool:
        return {"anyOf": [{"type": "boolean"}, {"type": ["string", "integer"]}]}
    return {"type": ["string", "number", "boolean", "null"]}


def _make_reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _build_list_schema(item_schema: Schema, self_reference: Schema) -> Schema:
    conditional = _build_mapping_schema(False, self_reference) | {"type": "object"}
    return {
        "anyOf": [
            {"type": "array", "items": {"anyOf": [item_schema, conditional]}},
            item_schema,
            conditional,
            {"type": "null"},
        ]
    }


def _build_mapping_schema(value_schema: Schema | bool, self_reference: Schema) -> Schema:
    return {
        "type": ["object", "null"],
        "patternProperties": {_CONDITION_KEY_PATTERN: self_reference},
        "additionalProperties": value_schema,
    }


def _build_struct_schema(annotation: Any, definitions: dict[str, Schema]) -> Schema:
    properties = {
        key: {
            "description": _get_field_docstring(annotation, field),
            "allOf": [_build_type_schema(field.type, definitions)],
        }
        for key, field in get_fields(annotation).items()
    }
    object_schema = {
        "description": _get_docstring(annotation),
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": {_CONDITION_KEY_PATTERN: _make_reference(annotation.__name__)},
        "additionalProperties": False,
    }
    if shorthand := getattr(annotation, "shorthand", None):
        return {"anyOf": [object_schema, {"not": {"type": "object"}, **properties[shorthand]}]}
    return object_schema
