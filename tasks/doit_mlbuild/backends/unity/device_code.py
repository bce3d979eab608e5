"""Describe a CUDA object's PTX by content, so that it compares equal across translation units."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from doit_mlbuild.backends.unity.object_code import ObjectFile, remove_file_namespaces

# Embed uncompressed and unoptimized PTX.
COMPILER_OPTIONS = "--no-compress -Xcicc=-O0 -Xptxas=-O0"
_MODULE_PATTERN = re.compile(rb"\.version \d[^\0]*")
_FUNCTION_PATTERN = re.compile(
    r"(?m)^(?:\.visible |\.weak )?\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{"
)
_VARIABLE_PATTERN = re.compile(
    r"(?m)^(?:\.visible |\.weak )?\.(?:global|const)(?: \.\S+| \d+)+ ([\w$]+)(.*);"
)
# The compiler numbers strings, and a function's constant temporaries.
_LITERAL_PATTERN = re.compile(r"\$str(\$\d+)?|__unnamed_\d+|\b_\w++\$\d+")
_SEQUENCE_NUMBER_PATTERN = re.compile(
    r"(\$L__BB|__local_depot|callseq |prototype_|__cuda_local_var_)\d+"
)


def replace_code_options(flags: str) -> str:
    """Return nvcc's `flags`, changed to generate only PTX and to leave it uncompressed."""
    flags = re.sub(r"arch=(compute_\w+),code=(\[[^]]*\]|\w+)", r"arch=\1,code=\1", flags)
    return re.sub(r"-Xfatbin[= ]-+compress\S*|--compress-mode[= ]\w+", "", flags)


class DeviceCode:
    def __init__(self, object_file: ObjectFile) -> None:
        self.definitions: dict[str, set[int]] = defaultdict(set)  # one hash for each architecture
        self.variable_counts: Counter[str] = Counter()  # each module has its own copy
        self.used_variables: set[str] = set()
        for module in _MODULE_PATTERN.findall(object_file.read_section(".nv_fatbin")):
            self._add_module(remove_file_namespaces(module.decode(errors="replace")))

    def _add_module(self, text: str) -> None:
        variables = list(_VARIABLE_PATTERN.finditer(text))
        values = {match[1]: match[2] for match in variables}
        text = _LITERAL_PATTERN.sub(lambda match: values.get(match[0], ""), text)
        text = _SEQUENCE_NUMBER_PATTERN.sub(r"\1", text)
        for match in _FUNCTION_PATTERN.finditer(text):
            end = match.end()
            for depth, brace in _iterate_depths(text, end):
                if not depth:
                    end = brace
                    break
            self.definitions[match[1]].add(hash(text[match.start() : end]))
        for match in variables:
            if _LITERAL_PATTERN.fullmatch(name := match[1]) or text.count(name) < 2:
                continue
            self.definitions[name].add(hash(values[name]))
            if not name.startswith("__"):  # the CUDA runtime's constant tables
                self.variable_counts[name] += 1
                self.used_variables.add(name)


def _iterate_depths(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Yield the nesting depth after each brace of a body that begins at `start`, and its index."""
    depth = 1
    for match in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if match[0] == "{" else -1
        yield depth, match.end()
