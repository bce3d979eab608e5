"""Compile each unity group both ways without optimization, and compare the results."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from doit_mlbuild.backends.ninja.graph import EDGE_PATTERN, PATH_PATTERN, resolve_path
from doit_mlbuild.backends.unity import device_code
from doit_mlbuild.backends.unity.groups import CompileEdge, UnityBuild
from doit_mlbuild.backends.unity.object_code import ObjectFile
from doit_mlbuild.support import files

DIRECTORY = "../.state/check-unity"  # relative to the build directory
_PER_FILE, _UNITY = "per-file", "unity"
# With these, a function's code does not depend on what else its translation unit defines.
_COMPILER_OPTIONS = (
    "-w -fPIC -fvisibility=default -ffunction-sections -fdata-sections -fmerge-constants "
    "-fnon-call-exceptions -fno-lto -fplt -U_FORTIFY_SOURCE"
)
_REPLACED_OPTION_PATTERN = re.compile(r"(?<= )(-O\w*|-g\w*|-lineinfo|-G|-fPIE|-fpie)(?= |$)")
_LINKER_OPTIONS = "-Wl,--gc-sections -Wl,--unresolved-symbols=ignore-all"
_REMOVED_LINKER_OPTION_PATTERN = re.compile(
    r"(?<= )(-Wl,|-Xlinker )?(-s|--strip-all|--dependency-file=\S+|--no-undefined|-z,defs)(?=\s)"
)
_LINK_SCRIPT_PATTERN = re.compile(r"(?m)^  (TRACER|PRE_LINK|POST_BUILD|DEP_FILE|RSP_FILE) = .*\n")
_TOKEN_PATTERN = re.compile(r"(?:\$.|[^\s$,=])+")


class Difference(NamedTuple):
    source: str  # relative to the source tree
    description: str  # has {} for the symbols
    symbols: list[str]


class UnityCheck:
    def __init__(self, unity: UnityBuild) -> None:
        self._unity = unity
        self._text = unity.read_original()
        self.groups = unity.list_groups(self._text)
        self.directory = Path(resolve_path(unity.workspace.build_dir, DIRECTORY))
        self._linked_files: list[str] = []  # the outputs that link a group from a static library
        self._sources_by_symbol: dict[str, set[str]] = defaultdict(set)

    def write_build_file(self) -> Path:
        """Write a Ninja file that reads the real build's outputs, and writes to `directory`."""
        header = self._text[: self._text.index("\nbuild ")]
        edges = [*self._render_precompiled_headers()] + [
            edge
            for side in (_UNITY, _PER_FILE)
            for edge in (*self._render_compiles(side), *self._render_links(side))
        ]
        path = self.directory / "build.ninja"
        files.write_bytes(path, os.fsencode("\n".join([header, f"builddir = {DIRECTORY}", *edges])))
        return path

    def find_differences(self) -> Iterator[Difference]:
        for group in self.groups:
            yield from self._compare_group(group)
        for output in self._linked_files:
            yield from self._compare_link(output)

    def _render_precompiled_headers(self) -> Iterator[str]:
        """Yield an edge for each one that a group uses. It is valid for one set of options."""
        used = {path for group in self.groups for path in _list_precompiled_headers(group[0])}
        build_dir = self._unity.workspace.build_dir
        for match in EDGE_PATTERN.finditer(self._text):
            if match[1] in used:
                header, output = os.path.splitext(match[1])[0], f"{DIRECTORY}/{match[1]}"
                content = Path(resolve_path(build_dir, header)).read_bytes()
                files.write_bytes(Path(resolve_path(build_dir, f"{DIRECTORY}/{header}")), content)
                variables = self._adapt_variables(match[2], match[4], output)
                yield f"build {output}: {match[2]} {PATH_PATTERN.findall(match[3])[0]}\n{variables}"

    def _render_compiles(self, side: str) -> Iterator[str]:
        for group in self.groups:
            inputs = "".join(f" | {DIRECTORY}/{p}" for p in _list_precompiled_headers(group[0]))
            for members in [group] if side == _UNITY else [[edge] for edge in group]:
                edge, output = members[0], _get_object_path(side, members[0])
                variables = self._adapt_variables(edge.rule, edge.variables, output)
                edge = structs.replace(
                    edge, output=output, other_inputs=inputs, variables=variables
                )
                yield edge.render_group(members, self._unity.linker)

    def _adapt_variables(self, rule: str, variables: str, output: str) -> str:
        flags = "".join(re.findall(r"(?m)^  FLAGS =(.*)", variables))
        flags = f"{_REPLACED_OPTION_PATTERN.sub('', flags)} {_COMPILER_OPTIONS}"
        header_pattern = rf"{re.escape(str(self._unity.workspace.build_dir))}(?=/\S*/cmake_pch\.)"
        flags = re.sub(header_pattern, DIRECTORY, flags)
        if rule.startswith("CUDA"):
            flags = f"{device_code.replace_code_options(flags)} {device_code.COMPILER_OPTIONS}"
        return f"{variables}  FLAGS ={flags}\n  DEP_FILE = {output}.d\n"

    def _render_links(self, side: str) -> Iterator[str]:
        """Yield an edge for each static library with a group, and for each link that uses one."""
        objects = {
            edge.output: _get_object_path(side, edge) if side == _PER_FILE or not index else ""
            for group in self.groups
            for index, edge in enumerate(group)
        }
        links = [match for match in EDGE_PATTERN.finditer(self._text) if "_LINKER_" in match[2]]
        inputs = {match: PATH_PATTERN.findall(match[3].partition(" || ")[0]) for match in links}
        outputs = {match: PATH_PATTERN.findall(match[1])[0] for match in links}
        archives = {
            outputs[match]: _get_linked_path(side, outputs[match])
            for match in links
            if "_STATIC_LIBRARY_" in match[2] and not objects.keys().isdisjoint(inputs[match])
        }
        consumers = [match for match in links if not archives.keys().isdisjoint(inputs[match])]
        self._linked_files = [outputs[match] for match in consumers]
        for match in [*(each for each in links if outputs[each] in archives), *consumers]:
            output, renamed = _get_linked_path(side, outputs[match]), objects | archives
            text = f"{' '.join(inputs[match])}\n{_LINK_SCRIPT_PATTERN.sub('', match[4])}"
            text = _TOKEN_PATTERN.sub(lambda m, new=renamed: new.get(m[0], m[0]), text)  # type: ignore[misc]
            text = _REMOVED_LINKER_OPTION_PATTERN.sub("", text)
            if match in consumers:
                libraries = "".join(re.findall(r"(?m)^  LINK_LIBRARIES = (.*)", text))
                text += f"  LINK_LIBRARIES = {libraries} {_LINKER_OPTIONS}\n"
            yield (
                f"build {output}: {match[2]} {text}  PRE_LINK = :\n  POST_BUILD = :\n"
                f"  TARGET_FILE = {output}\n  RSP_FILE = {output}.rsp\n  DEP_FILE = {output}.d\n"
            )

    def _compare_group(self, group: Sequence[CompileEdge]) -> Iterator[Difference]:
        merged = self._open_object(_get_object_path(_UNITY, group[0]))
        definitions, targets = merged.get_definitions(), merged.get_initializer_targets()
        merged_device = device_code.DeviceCode(merged)
        counts: Counter[str] = Counter()
        users = defaultdict(list)
        for edge in group:
            single = self._open_object(_get_object_path(_PER_FILE, edge))
            device = device_code.DeviceCode(single)
            changed = [
                name
                for name, definition in single.get_definitions().items()
                # An inline function may be left to another object.
                if (name in definitions or definition[1])
                and definitions.get(name, (None,))[0] != definition[0]
            ]
            changed += [
                name
                for name, hashes in device.definitions.items()
                if not hashes <= merged_device.definitions[name]
            ]
            if changed:
                yield Difference(edge.source_path, "the code of {} differs", changed)
            if lost := [n for t, n in single.get_initializer_targets().items() if t not in targets]:
                yield Difference(edge.source_path, "its static initializer differs at {}", lost)
            counts += single.count_internal_variables() + device.variable_counts
            for name in single.list_used_variables() | device.used_variables:
                users[name].append(edge.source_path)
            for name in single.list_defined_names():
                self._sources_by_symbol[name].add(edge.source_path)
        for name in merged.list_defined_names():
            self._sources_by_symbol.setdefault(name, set())
        shared = counts - merged.count_internal_variables() - merged_device.variable_counts
        for name in shared:
            if len(users[name]) > 1 and not self._is_constant(name):
                for source in users[name]:
                    yield Difference(source, "it shares the variable {} with its group", [name])

    def _compare_link(self, output: str) -> Iterator[Difference]:
        """Find the sources that only the unity build links, with the rest of their group."""
        old, new = (
            self._open_object(_get_linked_path(side, output)).list_defined_names()
            for side in (_PER_FILE, _UNITY)
        )
        linked, added = self._attribute_symbols(old), self._attribute_symbols(new - old)
        for source in added.keys() - linked.keys():
            yield Difference(
                source, f"only the unity build links {{}} into {output}", added[source]
            )
        if indirect := sorted(new - old - self._sources_by_symbol.keys()):
            yield Difference("", f"only the unity build links {{}} into {output}", indirect)

    def _attribute_symbols(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return by source those of `names` that it alone defines."""
        symbols = defaultdict(list)
        for name in sorted(names):
            if len(sources := self._sources_by_symbol.get(name, ())) == 1:
                symbols[min(sources)].append(name)
        return symbols

    def _is_constant(self, mangled_name: str) -> bool:
        # The standard library's own variables have reserved names, and allow any number of copies.
        patterns = ["[0-9]__[a-z]", *self._unity.settings.constants]
        return any(fnmatchcase(mangled_name, f"*{each}*") for each in patterns)

    def _open_object(self, path: str) -> ObjectFile:
        return ObjectFile(Path(resolve_path(self._unity.workspace.build_dir, path)))


def _list_precompiled_headers(edge: CompileEdge) -> list[str]:
    return [p for p in PATH_PATTERN.findall(edge.other_inputs) if p.endswith((".gch", ".pch"))]


def _get_object_path(side: str, edge: CompileEdge) -> str:
    name = files.digest_value([edge.target, edge.source_path])[:16]
    return f"{DIRECTORY}/{side}/{name}.o"


def _get_linked_path(side: str, output: str) -> str:
    return f"{DIRECTORY}/{side}/{files.digest_value(output)[:16]}{Path(output).suffix}"
