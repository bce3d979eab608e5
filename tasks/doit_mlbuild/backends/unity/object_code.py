"""Describe an object's code by content, so that it compares equal across translation units.

The object has one section for each function and variable. It is parsed with `struct`, since a check
reads millions of relocations and pyelftools takes tens of microseconds for each.
"""

import re
import struct
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from doit_mlbuild.support.errors import BuildError

_ELF64_LITTLE_ENDIAN, _X86_64 = b"\x7fELF\2\1", 62
_SYMTAB, _RELA, _NOBITS, _INIT_ARRAY, _FINI_ARRAY, _SYMTAB_SHNDX = 2, 4, 8, 14, 15, 18
_WRITE, _EXECUTE, _STRINGS = 1, 4, 32
_LOCAL, _GLOBAL, _SECTION_SYMBOL = 0, 1, 3
_FIRST_RESERVED_INDEX, _EXTENDED_INDEX = 0xFF00, 0xFFFF
_X86_PC_RELATIVE_TYPES, _X86_PC_BIAS = (2, 4), 4
# The compiler merges these functions across a translation unit.
_INITIALIZER_PATTERN = re.compile(
    r"_GLOBAL__sub_[ID]|__static_initialization_and_destruction|__cxx_global_var_init|__tls_init"
)
_CUDA_REGISTRATION = "__sti____cudaRegisterAll"
# A string, then only padding and strings that no code refers to.
_STRING_PATTERN = re.compile(rb"([\t\n -~]*+)(?:\0++[\t\n -~]{2,}+)*+\0*+")
# nvcc names an anonymous or internal namespace after the main source file.
_FILE_NAMESPACE_PATTERN = re.compile(r"(\d{2,3})(?=_GLOBAL__N__|_INTERNAL_)")
_SEQUENCE_NUMBER_PATTERN = re.compile(r"\.\d+$")


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


class Symbol(NamedTuple):
    name: str
    binding: int
    type: int
    section: int  # 0 if it has none
    value: int
    size: int


class ObjectFile:
    """An ELF file with a symbol table. A linked one serves `symbols` only."""

    def __init__(self, path: Path) -> None:
        self._content = content = path.read_bytes()
        if not content.startswith(_ELF64_LITTLE_ENDIAN):
            raise BuildError(f"{path} is not a 64-bit little-endian ELF file")
        self._machine, offset, count, names = struct.unpack_from("<18xH20xQ12xHH", content)
        layout = struct.Struct("<IIQQQQII16x")
        first = Section(*layout.unpack_from(content, offset))
        table = content[offset : offset + (count or first.size) * layout.size]
        self._sections = list(map(Section._make, layout.iter_unpack(table)))
        self._names = self._sections[first.link if names == _EXTENDED_INDEX else names]
        self._relocation_sections = {s.info: s for s in self._sections if s.type == _RELA}
        self._fingerprints: dict[tuple[int, int], int] = {}
        self._active: list[tuple[int, int]] = []
        self._cycle_depth = len(self._sections)

    @cached_property
    def symbols(self) -> list[Symbol]:
        tables = {section.type: section for section in self._sections}
        if not (table := tables.get(_SYMTAB)):
            return []
        extended = tables.get(_SYMTAB_SHNDX)
        indexes = memoryview(self._read_bytes(extended) if extended else b"").cast("I")
        symbols = []
        for index, fields in enumerate(struct.iter_unpack("<IBxHQQ", self._read_bytes(table))):
            name, info, section, value, size = fields
            if section >= _FIRST_RESERVED_INDEX:
                section = indexes[index] if section == _EXTENDED_INDEX else 0
            text = remove_file_namespaces(self._read_string(self._sections[table.link], name))
            symbols.append(Symbol(text, info >> 4, info & 15, section, value, size))
        return symbols

    def list_defined_names(self) -> set[str]:
        """Return the names of its functions and variables, except the merged initializers."""
        return {
            _SEQUENCE_NUMBER_PATTERN.sub("", symbol.name)
            for symbol in self.symbols
            if symbol.section and symbol.size and not _INITIALIZER_PATTERN.search(symbol.name)
        }

    def get_definitions(self) -> dict[str, tuple[int, bool]]:
        """Return the fingerprint of each external symbol, and whether it is a strong one."""
        return {
            symbol.name: (self._compute_fingerprint(symbol.section, 0), symbol.binding == _GLOBAL)
            for symbol in self.symbols
            if symbol.section and symbol.binding != _LOCAL
        }

    def get_initializer_targets(self) -> dict[object, str]:
        """Return the name of all that static initialization refers to, by fingerprint."""
        arrays = (_INIT_ARRAY, _FINI_ARRAY)
        pending = [index for index, each in enumerate(self._sections) if each.type in arrays]
        targets, visited = {}, set(pending)
        while pending:
            for _, relocation_type, symbol, addend in self._list_relocations(
                index := pending.pop()
            ):
                name = self._get_name(symbol)
                if _INITIALIZER_PATTERN.search(name):
                    pending += {symbol.section} - visited
                    visited.add(symbol.section)
                elif _CUDA_REGISTRATION not in name:
                    targets[self._identify_target(index, relocation_type, symbol, addend)[0]] = name
        return targets

    def count_internal_variables(self) -> Counter[str]:
        """Count by name the writable internal variables."""
        return Counter(self._internal_variables.values())

    def list_used_variables(self) -> set[str]:
        """Return the writable internal variables that code other than an initializer refers to."""
        variables, used = self._internal_variables, set()
        pending = [s.section for s in self.symbols if s.section and s.binding != _LOCAL]
        visited = set(pending)
        while pending and variables:
            for _, _, symbol, _ in self._list_relocations(pending.pop()):
                if symbol.section and symbol.section not in visited:
                    visited.add(symbol.section)
                    pending.append(symbol.section)
                    used.add(variables.get(symbol.section, ""))
        return used - {""}

    def read_section(self, name: str) -> bytes:
        return b"".join(
            self._read_bytes(section)
            for section in self._sections
            if self._read_string(self._names, section.name) == name
        )

    @cached_property
    def _owners(self) -> dict[int, Symbol]:
        """The symbol that fills each section. Other sections are pools of literals."""
        return {
            symbol.section: symbol
            for symbol in self.symbols
            if symbol.section and symbol.size == self._sections[symbol.section].size > 0
        }

    @cached_property
    def _internal_variables(self) -> dict[int, str]:
        return {
            index: _SEQUENCE_NUMBER_PATTERN.sub("", symbol.name)
            for index, symbol in self._owners.items()
            if symbol.binding == _LOCAL
            and (section := self._sections[index]).flags & _WRITE
            and not self._read_string(self._names, section.name).startswith(".data.rel.ro")
        }

    @cached_property
    def _pool_offsets(self) -> dict[int, list[int]]:
        """The offsets in each pool that a relocation refers to. They delimit its literals."""
        offsets = defaultdict(set)
        for index in self._relocation_sections:
            for _, relocation_type, symbol, addend in self._list_relocations(index):
                if symbol.section and symbol.section not in self._owners:
                    offsets[symbol.section].add(
                        self._locate(index, relocation_type, symbol, addend)
                    )
        return {index: sorted(each) for index, each in offsets.items()}

    def _compute_fingerprint(self, index: int, start: int) -> int:
        """Hash the function, variable or literal at `start` of a section, and what it refers to."""
        key, section = (index, start), self._sections[index]
        if key in self._fingerprints:
            return self._fingerprints[key]
        if key in self._active:  # recursion
            self._cycle_depth = min(self._cycle_depth, depth := self._active.index(key))
            return depth - len(self._active)
        content, end = self._read_bytes(section), section.size
        if index not in self._owners:
            offsets = self._pool_offsets.get(index, [])
            end = [*offsets[(position := bisect_right(offsets, start)) : position + 1], end][0]
            content = _extract_literal(content, start, end)
        self._active.append(key)
        references = [
            (offset - start, self._identify_target(index, kind, symbol, addend))
            for offset, kind, symbol, addend in self._list_relocations(index)
            if start <= offset < end
        ]
        self._active.pop()
        size = section.size if index in self._owners else 0
        fingerprint = hash((content, size, section.flags & _WRITE, *references))
        # Inside a cycle, the value depends on where the cycle was entered.
        if self._cycle_depth > len(self._active):
            self._fingerprints[key] = fingerprint
        elif self._cycle_depth == len(self._active):
            self._cycle_depth = len(self._sections)
        return fingerprint

    def _identify_target(
        self, index: int, relocation_type: int, symbol: Symbol, addend: int
    ) -> tuple[object, int]:
        """Return an external symbol's name or an internal one's fingerprint, and an offset."""
        if symbol.binding != _LOCAL or not symbol.section:
            return symbol.name, addend
        if symbol.section == index:
            return "", symbol.value + addend
        if owner := self._owners.get(symbol.section):
            # The name tells apart variables of equal content. A lambda's has a sequence number.
            is_variable = symbol.section in self._internal_variables
            name = re.sub(r"\d+", "", owner.name) if is_variable else ""
            return (name, self._compute_fingerprint(symbol.section, 0)), symbol.value + addend
        start = self._locate(index, relocation_type, symbol, addend)
        return self._compute_fingerprint(symbol.section, start), symbol.value + addend - start

    def _locate(self, index: int, relocation_type: int, symbol: Symbol, addend: int) -> int:
        """Return the offset of the literal that a relocation in the section `index` refers to."""
        if symbol.type != _SECTION_SYMBOL and not self._sections[symbol.section].flags & _STRINGS:
            return symbol.value
        is_biased = self._machine == _X86_64 and relocation_type in _X86_PC_RELATIVE_TYPES
        bias = _X86_PC_BIAS * bool(is_biased and self._sections[index].flags & _EXECUTE)
        return max(symbol.value + addend + bias, 0)

    def _list_relocations(self, index: int) -> Iterator[tuple[int, int, Symbol, int]]:
        """Yield the offset, type, symbol and addend of each relocation of the section `index`."""
        if section := self._relocation_sections.get(index):
            symbols = self.symbols
            for offset, kind, symbol, addend in struct.iter_unpack(
                "<QIIq", self._read_bytes(section)
            ):
                yield offset, kind, symbols[symbol], addend

    def _get_name(self, symbol: Symbol) -> str:
        if symbol.type != _SECTION_SYMBOL:
            return symbol.name
        if self._read_string(self._names, self._sections[symbol.section].name) == ".text.startup":
            return "__cxx_global_var_init"  # Clang puts all initializers there
        return owner.name if (owner := self._owners.get(symbol.section)) else "a literal"

    def _read_bytes(self, section: Section) -> bytes:
        size = 0 if section.type == _NOBITS else section.size
        return self._content[section.offset : section.offset + size]

    def _read_string(self, table: Section, offset: int) -> str:
        start = table.offset + offset
        return self._content[start : self._content.index(0, start)].decode(errors="replace")


def remove_file_namespaces(text: str) -> str:
    """Shorten each mangled namespace in `text` that names a file, to its constant prefix."""
    if "_GLOBAL__N__" not in text and "_INTERNAL_" not in text:
        return text
    names = set()
    for match in _FILE_NAMESPACE_PATTERN.finditer(text):
        # The preceding name may end in a digit. These namespaces have over 30 characters.
        length = int(match[1][-2:]) if int(match[1][-2:]) > 30 else int(match[1])
        names.add(text[match.end() : match.end() + length])
    for name in names:
        text = text.replace(f"{len(name)}{name}", name[:10])
    return text


def _extract_literal(pool: bytes, start: int, end: int) -> bytes:
    """Return the literal at `start`. `end` is the next offset that code refers to."""
    is_number = end - start in (4, 8) and not start % 4 and all(pool[start:end])
    if is_number or not _STRING_PATTERN.fullmatch(pool, start, end):
        return pool[start:end].rstrip(b"\0")
    return pool[start : pool.find(b"\0", start)]  # `end` may be inside it
