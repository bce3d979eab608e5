"""Parse YAML into nodes that have source locations. Every scalar stays a string."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from doit_mlbuild.support.errors import BuildError, Location

MAX_BYTES = 2**20
MAX_DEPTH = 50
MAX_NODES = 200_000
_ASTERISK_HINT = "Quote a pattern that starts with *."
_INDENTATION_HINT = (
    "Check the indentation of this line and the previous one, or quote a value with ': '."
)
_SYNTAX_HINTS = (
    (rb"^ *\t", "Indent with spaces: YAML does not allow tabs in indentation."),
    (
        "\u00a0".encode(),
        "Replace the no-break space on this line or the previous one with an ASCII space.",
    ),
    (rb"^```", "Remove the Markdown fence."),
    (rb"[\[{].*\$\{\{", "Inside [...] or {...}, quote a value that contains ${{ }}."),
    (rb"[\s\[,]\*", _ASTERISK_HINT),
)


class Scalar(Struct):
    location: Location
    text: str
    is_plain: bool = True  # unquoted, so `true` may be a boolean

    @property
    def is_empty(self) -> bool:
        return self.is_plain and not self.text


class Sequence(Struct):
    location: Location
    items: list["Node"]


class Mapping(Struct):
    location: Location
    pairs: dict[str, tuple[Scalar, "Node"]]

    def get_value(self, key: str) -> "Node | None":
        return self.pairs[key][1] if key in self.pairs else None

    def add_pair(self, key: Scalar, value: "Node") -> None:
        if key.text in self.pairs:
            first_line = self.pairs[key.text][0].location.line
            raise BuildError(
                f"duplicate key '{key.text}', first defined on line {first_line}", key.location
            )
        self.pairs[key.text] = (key, value)


Node = Scalar | Sequence | Mapping


def read_document(path: Path, file_name: str) -> Mapping:
    with path.open("rb") as stream:
        return parse_document(stream.read(MAX_BYTES + 1), file_name)


def parse_document(content: bytes, file_name: str) -> Mapping:
    if len(content) > MAX_BYTES:
        raise BuildError(f"the file is larger than {MAX_BYTES >> 20} MiB", Location(file_name))
    try:
        documents = _Composer(file_name, yaml.parse(content, yaml.CSafeLoader)).compose_documents()
    except yaml.MarkedYAMLError as error:
        line_numbers = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        context = f" ({error.context} on line {line_numbers[0]})" if error.context_mark else ""
        hint = _find_syntax_hint(
            content.splitlines()[: line_numbers[-1]], line_numbers[0], str(error.problem)
        )
        raise BuildError(
            f"invalid YAML: {error.problem}{context}", Location(file_name, line_numbers[-1]), hint
        ) from error
    except yaml.reader.ReaderError as error:
        raise BuildError(
            f"invalid text: {error.reason}",
            Location(file_name, content.count(b"\n", 0, error.position) + 1),
            hint="Save it as UTF-8.",
        ) from error
    if len(documents) > 1:
        raise BuildError("the file contains more than one YAML document", documents[1].location)
    if not documents or not isinstance(documents[0], Mapping):
        raise BuildError("expected a mapping of 'key: value' lines", Location(file_name, 1))
    return documents[0]


def _find_syntax_hint(lines: list[bytes], first_line: int, problem: str) -> str:
    for line_number, line in enumerate(lines[:-1], 1):
        if re.match(rb"""[ -]*([\w-]+: +)?("[^"]*|'[^']*)$""", line):
            return f"Is the quote on line {line_number} closed?"
    text = b"\n".join(lines[max(first_line - 2, 0) :])
    hints = (hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, text, re.M))
    return next(hints, _INDENTATION_HINT if re.search("not allowed|expected key", problem) else "")


class _Extent(Struct):
    node_count: int
    character_count: int
    depth: int


class _Composer:
    """Builds nodes from parser events. Unlike PyYAML's, it limits depth and alias expansion."""

    def __init__(self, file_name: str, events: Iterator[Any]) -> None:
        self._file_name = file_name
        self._events = events
        self._anchors: dict[str, tuple[Node, _Extent]] = {}
        self._node_count = self._character_count = 0
        self._max_depth = 0  # within the node being composed

    def compose_documents(self) -> list[Node]:
        start_events = (
            event for event in self._events if isinstance(event, yaml.DocumentStartEvent)
        )
        nodes = [self._compose_node(next(self._events), 0) for _ in start_events]
        return [node for node in nodes if not (isinstance(node, Scalar) and node.is_empty)]

    def _compose_node(self, event: Any, depth: int) -> Node:
        location = Location(self._file_name, event.start_mark.line + 1)
        node: Node
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise BuildError(f"unknown alias '*{event.anchor}'", location, _ASTERISK_HINT)
            node, extent = self._anchors[event.anchor]
            self._add_extent(extent, depth, location)
            return node
        before, self._max_depth = (
            _Extent(self._node_count, self._character_count, self._max_depth),
            0,
        )
        self._add_extent(_Extent(1, len(getattr(event, "value", "")), 0), depth, location)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise BuildError(
                f"unknown tag '{event.tag}'", location, "Quote a value that starts with !."
            )
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(location, event.value, is_plain=not event.style and not event.tag)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Sequence(location, list(self._compose_children(depth)))
        else:
            node = Mapping(location, {})
            children = self._compose_children(depth)
            for key in children:
                if not isinstance(key, Scalar):
                    raise BuildError(
                        "a key must be a string", key.location, "Write ${{ }} with its '$'."
                    )
                node.add_pair(key, next(children))
        if event.anchor:
            extent = _Extent(
                self._node_count - before.node_count,
                self._character_count - before.character_count,
                self._max_depth - depth,
            )
            self._anchors[event.anchor] = (node, extent)
        self._max_depth = max(self._max_depth, before.depth)
        return node

    def _add_extent(self, extent: _Extent, depth: int, location: Location) -> None:
        self._node_count += extent.node_count
        self._character_count += extent.character_count
        self._max_depth = max(self._max_depth, depth + extent.depth)
        if (
            self._max_depth > MAX_DEPTH
            or self._node_count > MAX_NODES
            or self._character_count > MAX_BYTES
        ):
            raise BuildError(
                f"with its aliases expanded, the file exceeds {MAX_DEPTH} levels, "
                f"{MAX_NODES:,} values or {MAX_BYTES >> 20} MiB",
                location,
            )

    def _compose_children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._compose_node(event, depth + 1)
