"""Unity builds: derive a Ninja file in which one edge compiles each group of a target's sources.

A group's object replaces that of its first source, the leader, and the other objects leave the link
edges. Groups depend only on the recipe and the source tree.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct, structs

from doit_mlbuild import execution
from doit_mlbuild.backends.ninja.graph import (
    EDGE_PATTERN,
    PATH_PATTERN,
    UNITY_FILE,
    NinjaGraph,
    UnitySettings,
    resolve_path,
)
from doit_mlbuild.engine.workspace import Workspace
from doit_mlbuild.support import console, files, globs
from doit_mlbuild.support.errors import BuildError, Location, suggest_name

_SCRIPT = "../.state/unity"  # relative to the build directory
_RULE_PATTERN = re.compile(r"(C|CXX|CUDA)_COMPILER__")
_TARGET_PATTERN = re.compile(r"(?m)^  OBJECT_DIR = .*?([^/]+)\.dir$")
_PER_OBJECT_VARIABLE_PATTERN = re.compile(r"(?m)^  (DEP_FILE|OBJECT_FILE_DIR) = .*\n")
_OBJECT_PATTERN = re.compile(r"""[^\s;"'=,]+\.o\b""")


class CompileEdge(Struct):
    """Its texts are in Ninja's syntax."""

    target: str
    output: str
    rule: str
    source: str
    other_inputs: str
    variables: str
    source_path: str  # relative to the source tree

    def render_group(self, members: Sequence["CompileEdge"], linker: str) -> str:
        """Return an edge that compiles the sources of `members` into this edge's output."""
        sources = " ".join(member.source for member in members)
        text = f"build {self.output}: {self.rule} {sources}{self.other_inputs}\n{self.variables}"
        # Each rule's command starts with this variable, which is empty for an ordinary compile.
        prefix = f"{_SCRIPT} {shlex.quote(linker)} {len(members)}".replace("$", "$$")
        return text + f"  TRACER = {prefix}\n" * (len(members) > 1)


class UnityRecord(Struct):
    key: str
    file_state: str  # of the Ninja file
    leaders: dict[str, str]  # the object that replaces each removed one; absolute paths


class UnityBuild:
    def __init__(
        self, workspace: Workspace, settings: UnitySettings, linker: str, location: Location
    ) -> None:
        """`linker` merges the objects of a group that is split."""
        self.workspace, self.settings = workspace, settings
        self.linker, self.location = linker, location
        self._path = Path(os.path.normpath(workspace.build_dir / UNITY_FILE))

    def write_build_file(self, graph: NinjaGraph) -> NinjaGraph:
        """Update the Ninja file, and return its graph. `graph` is that of build.ninja."""
        workspace = self.workspace
        script = Path(execution.__file__).with_name("unity.bash").read_bytes()
        files.write_bytes(workspace.build_dir / _SCRIPT, script, executable=True)
        original = workspace.get_file_state(str(workspace.build_dir / "build.ninja"))
        key, record_path = (
            files.digest_value([self.settings, self.linker, original]),
            self._path.with_suffix(".json"),
        )
        record = files.load_record(record_path, UnityRecord)
        if not record or (record.key, record.file_state) != (key, self._get_file_state()):
            text = self.read_original()
            groups = self.list_groups(text)
            files.write_bytes(self._path, os.fsencode(self.merge_edges(text, groups)))
            leaders = {
                self._resolve(member.output): self._resolve(group[0].output)
                for group in groups
                for member in group[1:]
            }
            record = UnityRecord(key, self._get_file_state(), leaders)
            files.save_record(record_path, record)
        leaders = record.leaders
        return structs.replace(
            graph,
            outputs=[path for path in graph.outputs if path not in leaders],
            edges_by_input={
                path: [leaders.get(edge, edge) for edge in edges]
                for path, edges in graph.edges_by_input.items()
            },
        )

    def read_original(self) -> str:
        return os.fsdecode((self.workspace.build_dir / "build.ninja").read_bytes())

    def list_groups(self, text: str) -> list[list[CompileEdge]]:
        """Return the groups of two or more sources in the Ninja file `text`."""
        settings, edges = self.settings, list(self._parse_compile_edges(text))
        targets = {edge.target for edge in edges}
        for pattern in settings.targets:
            if not any(fnmatchcase(target, pattern) for target in targets):
                message = f"unity: no target with C, C++ or CUDA sources matches '{pattern}'"
                raise BuildError(message, self.location, suggest_name(pattern, targets))
        targets = {t for t in targets if any(fnmatchcase(t, each) for each in settings.targets)}
        excluded = set(globs.select_paths([edge.source_path for edge in edges], settings.exclude))
        compatible = defaultdict(list)
        for edge in edges:
            if edge.target in targets:
                variables = _PER_OBJECT_VARIABLE_PATTERN.sub("", edge.variables)
                compatible[edge.rule, edge.other_inputs, variables].append(edge)
        changed = set(settings.changed_sources)
        return [
            part
            for each in compatible.values()
            for group in split_by_hash(each, settings.group_size)
            for part in _split_at_sources(
                [e for e in group if e.source_path not in excluded], changed
            )
            if len(part) > 1
        ]

    def merge_edges(self, text: str, groups: Sequence[Sequence[CompileEdge]]) -> str:
        """Return the Ninja file `text`, with one edge for each of `groups`."""
        removed = {member.output for group in groups for member in group[1:]}
        replacements = dict.fromkeys(removed, "")
        replacements |= {g[0].output: g[0].render_group(g, self.linker) for g in groups}

        def rewrite_edge(match: re.Match[str]) -> str:
            if match[1] in replacements:
                return replacements[match[1]]
            if ".o" not in match[3]:
                return match[0]
            inputs = (path for path in PATH_PATTERN.findall(match[3]) if path not in removed)
            return f"build {match[1]}: {match[2]} {' '.join(inputs)}\n{match[4]}"

        return EDGE_PATTERN.sub(rewrite_edge, text)

    def report_splits(self, log: Path) -> None:
        pattern = rb"(?m)^\[\d+/\d+\] .*\n(?:(?!\[\d+/).*\n)*?unity: splitting"
        if split_count := len(re.findall(pattern, log.read_bytes())):
            console.log_notice(
                f"{self.location}: {split_count} of the unity groups compiled only in parts; see "
                f"{self.workspace.get_relative_path(log)}. 'unity_exclude' saves those attempts"
            )

    def _parse_compile_edges(self, text: str) -> Iterator[CompileEdge]:
        """Yield the edges of the source tree's files whose objects only links use."""
        edges, prefix = list(EDGE_PATTERN.finditer(text)), f"{self.workspace.src_dir}/"
        named_objects = {
            self._resolve(path)
            for match in edges
            if "_COMPILER_" not in match[2]
            for path in _OBJECT_PATTERN.findall(match[4])
        }
        for match in edges:
            target = _RULE_PATTERN.match(match[2]) and _TARGET_PATTERN.search(match[4])
            # A dyndep file belongs to one source, which may define or import a C++ module.
            if not (target and match[1].endswith(".o")) or "  dyndep = " in match[4]:
                continue
            source = PATH_PATTERN.findall(match[3])[0]
            path, other_inputs = self._resolve(source), match[3].partition(source)[2]
            if path.startswith(prefix) and self._resolve(match[1]) not in named_objects:
                yield CompileEdge(
                    *(target[1], match[1], match[2], source, other_inputs, match[4]),
                    path.removeprefix(prefix),
                )

    def _resolve(self, path: str) -> str:
        return resolve_path(self.workspace.build_dir, path)

    def _get_file_state(self) -> str:
        return self.workspace.get_file_state(str(self._path))


def split_by_hash(edges: list[CompileEdge], max_size: int) -> Iterator[list[CompileEdge]]:
    """Split `edges` before the source name with the lowest hash, until each part has `max_size`.

    So a source that is added or removed changes only the groups around it.
    """
    hashes = [files.digest_bytes(os.fsencode(edge.source_path)) for edge in edges]
    pending = [(0, len(edges))]
    while pending:
        start, end = pending.pop()
        if end - start <= max_size:
            yield edges[start:end]
        else:
            index = min(range(start + 1, end), key=hashes.__getitem__)
            pending += [(index, end), (start, index)]


def _split_at_sources(
    group: list[CompileEdge], sources: Collection[str]
) -> Iterator[list[CompileEdge]]:
    """Yield the parts of `group` between `sources`. They compile in parallel with those."""
    cuts = [index for index, edge in enumerate(group) if edge.source_path in sources]
    for start, end in zip([-1, *cuts], [*cuts, len(group)], strict=True):
        yield group[start + 1 : end]
