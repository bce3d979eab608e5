"""Parse build.ninja, and make the commands whose inputs no depfile lists run under the tracer."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from doit_mlbuild.support import files

# Relative to the build directory.
TRACE_SCRIPT, TRACE_DIRECTORY = "../.state/trace", "../.state/build/traces"
UNITY_FILE = "../.state/build/unity.ninja"
LINK_SUFFIX = "-link"
EDGE_PATTERN = re.compile(r"^build ((?:\$.|[^:$\n])*): (\S+)(.*)\n((?:  .*\n)*)", re.MULTILINE)
PATH_PATTERN = re.compile(r"(?:\$.|[^ $])+")
_ESCAPE_PATTERN = re.compile(r"\$([ :$])")
_SCRIPT_VARIABLE_PATTERN = re.compile(r"(?m)^  (COMMAND|PRE_LINK|POST_BUILD) = (?!:$)(.*)")
LINK_RULE_PATTERN = re.compile(r"_(EXECUTABLE|SHARED_LIBRARY|MODULE_LIBRARY)_LINKER")
# Assemblers and other compilers may write no depfile, or omit included data from it.
_OTHER_COMPILER_RULE_PATTERN = re.compile(r"(?!(C|CXX|CUDA|HIP)_)\w+?_COMPILER_")


class TracedCommand(Struct):
    edge: str
    digest: str  # of its text
    declared_inputs: list[str] = []  # except object files


class NinjaGraph(Struct):
    """An edge's key is its first output; deleting that reruns the edge. Paths are absolute."""

    outputs: list[str] = []
    edges_by_input: dict[str, list[str]] = {}  # by declared input that no edge generates
    traced_commands: dict[str, TracedCommand] = {}  # by the name of the trace
    uses_native_cpu: bool = False  # it has a flag such as -march=native


class UnitySettings(Struct):
    """With build.ninja, these determine the groups of a unity build."""

    targets: Sequence[str]
    exclude: Sequence[str]
    group_size: int
    changed_sources: Sequence[str]  # by a patch, a fixup or the user
    constants: Sequence[str]  # for the check alone


def resolve_path(build_dir: Path, path: str) -> str:
    """Return the absolute path that `path`, in Ninja's syntax, names."""
    return os.path.normpath(os.path.join(build_dir, _ESCAPE_PATTERN.sub(r"\1", path)))


def get_trace_name(output: str, role: str) -> str:
    """`output` is relative to the build directory, so that the name is relocatable."""
    return f"{files.digest_bytes(os.fsencode(output))[:20]}{role}"


def instrument_build_file(build_dir: Path, rules_file: str) -> NinjaGraph:
    """Add the tracer to `build_dir`/build.ninja and its `rules_file`, and return the graph."""
    graph = NinjaGraph([], defaultdict(list))

    def parse_paths(text: str) -> list[str]:
        return [
            resolve_path(build_dir, path)
            for path in PATH_PATTERN.findall(text.replace("${cmake_ninja_workdir}", ""))
            if path != "|"
        ]

    def instrument_edge(match: re.Match[str]) -> str:
        if (rule := match[2]) == "phony":
            return match[0]
        outputs, inputs = parse_paths(match[1]), match[3].partition(" || ")[0]
        graph.outputs += outputs
        for path in (input_paths := parse_paths(inputs)):
            graph.edges_by_input[path].append(outputs[0])

        def create_tracer_prefix(role: str, text: str) -> str:
            name = get_trace_name(os.path.relpath(outputs[0], build_dir), role)
            declared = [path for path in input_paths if not path.endswith(".o")]
            graph.traced_commands[name] = TracedCommand(
                outputs[0], files.digest_value(text), declared
            )
            return f"{TRACE_SCRIPT} {TRACE_DIRECTORY}/{name}"

        def instrument_script(variable: re.Match[str]) -> str:
            prefix = create_tracer_prefix(f"-{variable[1].lower()}", variable[2])
            return f"  {variable[1]} = {prefix} sh -c {shlex.quote(variable[2])}"

        text = _SCRIPT_VARIABLE_PATTERN.sub(instrument_script, match[0])
        if (is_link := LINK_RULE_PATTERN.search(rule)) or _OTHER_COMPILER_RULE_PATTERN.match(rule):
            role = LINK_SUFFIX if is_link else "-compile"
            text += f"  TRACER = {create_tracer_prefix(role, inputs + match[4])}\n"
        return text

    for name, pattern, replacement in (
        ("build.ninja", EDGE_PATTERN, instrument_edge),
        (
            rules_file,
            re.compile(r"(?m)^  command = (\$PRE_LINK && )?"),
            lambda m: f"{m[0]}$TRACER ",
        ),
    ):
        text = pattern.sub(replacement, os.fsdecode((build_dir / name).read_bytes()))
        graph.uses_native_cpu |= "=native" in text
        files.write_bytes(build_dir / name, os.fsencode(text))
    for path in graph.outputs:
        graph.edges_by_input.pop(path, None)
    return graph
