"""Add a patch to a recipe by text insertion, which preserves comments and formatting."""

import json
import re
from typing import Any

import yaml

from doit_mlbuild.recipe import document
from doit_mlbuild.support.errors import BuildError, Location


def add_patch(content: bytes, file_name: str, patch: str) -> bytes:
    """Return the recipe `content` with `patch` appended to its `prepare` list."""
    try:
        updated_content = _insert_patch_item(content.decode(), patch).encode()
        prepare = document.parse_document(updated_content, file_name).get_value("prepare")
    except (UnicodeError, BuildError):
        prepare = None
    last_item = prepare.items[-1] if isinstance(prepare, document.Sequence) else None
    value = last_item.get_value("patch") if isinstance(last_item, document.Mapping) else None
    if not (isinstance(value, document.Scalar) and value.text == patch):
        raise BuildError(
            f"cannot add the patch '{patch}' to this recipe",
            Location(file_name),
            hint="Save the recipe as UTF-8, with 'prepare' as a plain list.",
        )
    return updated_content


def _insert_patch_item(text: str, patch: str) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    root: Any = yaml.compose(text, yaml.SafeLoader)
    pairs = {key.value: (key, value) for key, value in root.value}
    root_indent = " " * root.value[0][0].start_mark.column
    flow_item = f'{{"patch": {json.dumps(patch)}}}'
    block_item = f"- patch: {patch}{newline}"

    if "prepare" not in pairs:
        if root.flow_style:
            return _insert_text(text, root.start_mark.index + 1, f'"prepare": [{flow_item}], ')
        _, anchor = pairs.get("sources", root.value[-1])  # `sources` may be under an `if`
        block = f"{newline}{root_indent}prepare:{newline}{root_indent}  {block_item}"
        return _insert_lines(text, _find_end_offset(anchor), block, newline)

    key, prepare = pairs["prepare"]
    if isinstance(prepare, yaml.ScalarNode):
        return _insert_lines(text, key.end_mark.index, f"{root_indent}  {block_item}", newline)
    if isinstance(prepare, yaml.SequenceNode) and prepare.flow_style:
        if prepare.value:
            return _insert_text(text, prepare.value[-1].end_mark.index, f", {flow_item}")
        return _insert_text(text, prepare.end_mark.index - 1, flow_item)
    item_match = re.compile(r"^( *)- *", re.MULTILINE).search(text, key.end_mark.index)
    indent = item_match[1] if item_match else root_indent
    return _insert_lines(text, _find_end_offset(prepare), indent + block_item, newline)


def _find_end_offset(node: Any) -> int:
    """Return the end offset of `node`, without the trailing comments in a block's `end_mark`."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return int(node.end_mark.index)
    last_item = node.value[-1]
    return (
        max(map(_find_end_offset, last_item))
        if isinstance(node, yaml.MappingNode)
        else _find_end_offset(last_item)
    )


def _insert_text(text: str, offset: int, new_text: str) -> str:
    return text[:offset] + new_text + text[offset:]


def _insert_lines(text: str, end_offset: int, lines: str, newline: str) -> str:
    """Insert `lines` after the last non-blank line that starts before `end_offset`."""
    offset = text.find("\n", len(text[:end_offset].rstrip())) + 1 or len(text)
    return _insert_text(text, offset, lines if text[offset - 1] == "\n" else newline + lines)
