"""Decode YAML nodes by the model's type annotations, reporting errors with source locations."""

import types
from functools import cache
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

from msgspec import Struct, structs

from doit_mlbuild.recipe import placeholders, scalars
from doit_mlbuild.recipe.document import Mapping, Node, Scalar, Sequence
from doit_mlbuild.support.errors import BuildError, suggest_name

T = TypeVar("T")
_PARSERS: dict[type, tuple[Any, ...]] = {
    bool: (scalars.parse_boolean,),
    int: (scalars.parse_count,),
}


def decode_node(node: Node, annotation: type[T]) -> T:
    return cast(T, _decode_value(node, annotation, "the file"))


def _decode_value(node: Node, annotation: Any, description: str) -> Any:
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    is_empty = isinstance(node, Scalar) and node.is_empty
    if origin in (types.UnionType, Union):
        return _decode_value(
            node,
            _select_union_member(node, get_union_members(annotation), description),
            description,
        )
    if origin is tuple:  # a single value decodes as a one-item list
        items = node.items if isinstance(node, Sequence) else [] if is_empty else [node]
        return tuple(_decode_value(item, type_arguments[0], description) for item in items)
    if origin is dict:
        return {
            _decode_value(key, type_arguments[0], f"a key of {description}"): _decode_value(
                value, type_arguments[1], f"'{name}'"
            )
            for name, (key, value) in _require_mapping(node, description).pairs.items()
        }
    if is_struct(annotation):
        return _decode_struct(node, annotation, description)
    if not isinstance(node, Scalar):
        raise BuildError(
            f"{description} must be a scalar value",
            node.location,
            hint="Quote a string that contains ': ' or starts with [ or {.",
        )
    value: Any = node.text
    try:
        if "\0" in value:
            raise ValueError("it contains a NUL character")
        for parser in type_arguments[1:] if origin is Annotated else _PARSERS.get(annotation, ()):
            value = parser(value)
    except ValueError as error:
        raise BuildError(
            f"{description} cannot be '{placeholders.format_placeholders(node.text)}': {error}",
            node.location,
        ) from error
    return value


def is_struct(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Struct)


def get_union_members(annotation: Any) -> list[Any]:
    """Return the members of the union `annotation` except None; for any other type, itself."""
    is_union = get_origin(annotation) in (types.UnionType, Union)
    return (
        [member for member in get_args(annotation) if member is not types.NoneType]
        if is_union
        else [annotation]
    )


def _require_mapping(node: Node, description: str) -> Mapping:
    if isinstance(node, Scalar) and node.is_empty:
        return Mapping(node.location, {})
    if not isinstance(node, Mapping):
        raise BuildError(f"{description} must be a mapping of 'key: value' lines", node.location)
    return node


def _select_union_member(node: Node, members: list[Any], description: str) -> Any:
    """Return the type in `members` for `node`: a struct by its first key, else by node type."""
    if len(members) == 1:
        return members[0]
    if not is_struct(members[0]):
        list_types = [member for member in members if get_origin(member) is tuple]
        if isinstance(node, Sequence) and list_types:
            return list_types[0]
        is_boolean = (
            isinstance(node, Scalar) and node.is_plain and node.text.lower() in ("true", "false")
        )
        return bool if is_boolean and bool in members else str
    mapping = _require_mapping(node, f"each item of {description}")
    types_by_first_key = {next(iter(get_fields(member))): member for member in members}
    present_keys = [key for key in types_by_first_key if key in mapping.pairs]
    if len(present_keys) == 1:
        return types_by_first_key[present_keys[0]]
    _reject_unknown_keys(
        mapping, {key for member in members for key in get_fields(member)}, description
    )
    raise BuildError(
        f"each item of {description} requires exactly one of: {', '.join(types_by_first_key)}",
        node.location,
    )


@cache
def get_fields(struct_type: Any) -> dict[str, structs.FieldInfo]:
    """Return the fields of `struct_type` by recipe key, required fields first."""
    return {
        field.encode_name: field
        for field in sorted(structs.fields(struct_type), key=lambda field: not field.required)
        if field.name != "location"
    }


def _reject_unknown_keys(mapping: Mapping, valid_keys: set[str], description: str) -> None:
    for name, (key, _) in mapping.pairs.items():
        if name not in valid_keys:
            raise BuildError(
                f"unknown key '{name}' in {description}",
                key.location,
                suggest_name(name, valid_keys),
            )


def _decode_struct(node: Node, struct_type: Any, description: str) -> Any:
    fields = get_fields(struct_type)
    shorthand = getattr(struct_type, "shorthand", None)
    if shorthand and not isinstance(node, Mapping):
        node = Mapping(node.location, {shorthand: (Scalar(node.location, shorthand), node)})
    mapping = _require_mapping(node, description)
    _reject_unknown_keys(mapping, set(fields), description)
    for key, field in fields.items():
        if field.required and key not in mapping.pairs:
            raise BuildError(f"{description} requires the key '{key}'", node.location)
    values = {
        fields[key].name: _decode_value(value, fields[key].type, f"'{key}'")
        for key, (_, value) in mapping.pairs.items()
    }
    try:
        return struct_type(location=node.location, **values)
    except ValueError as error:
        raise BuildError(str(error), node.location) from error
