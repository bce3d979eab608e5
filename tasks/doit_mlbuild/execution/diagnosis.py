"""Extract the first error from a failed command's output, with a hint if the cause is known."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path

# An allocation failure, or a report of SIGKILL (the OOM killer's signal) by a compiler or a shell.
OUT_OF_MEMORY_PATTERN = (
    r"(?m)Killed signal|Killed \(program|failed: Killed|command: Killed|due to signal 9|signal 9 \["
    r"|^Killed$|: out of memory allocating|virtual memory exhausted[:.]|LLVM ERROR: out of memory"
)
_EXCERPT_LINE_COUNT, _CONTEXT_LINE_COUNT = 12, 4
_ERROR_PATTERN = (
    r"^(?!-- |\[\d|.*\bwarning\b[^:]{0,12}:)(.*?[:)] |)(fatal |catastrophic )?error( #?[\w-]+| *):"
    r"|^CMake Error|^ERROR: |: undefined reference|: multiple definition|: cannot find -l"
    r"|relocation truncated|^nvcc fatal|^ptxas .*(error|fatal)|^Traceback|^\S+:\d+: \*\*\* "
)
_ERROR_CONTEXT_PATTERN = (
    r"In file included|^ +from |: [Ii]n (\w+ )*function|instantiation of|required from"
)
_NEXT_COMMAND_PATTERN = r"^\[[\d,]+ ?/|^ninja: |^FAILED: |^-- |^make(\[\d+\])?: "
# Each hint is a format string that receives the matched groups of its pattern.
_HINTS_BY_PATTERN = {
    r"Compatibility with CMake < 3\.5 has been removed": (
        "CMake 4 rejects a cmake_minimum_required below 3.5. Define "
        "CMAKE_POLICY_VERSION_MINIMUM: 3.5, or add cmake=3.31 to 'toolchain'."
    ),
    r"unsupported (GNU|clang) version|mathcalls\.h.*exception specification is incompatible": (
        "The host compiler or glibc is too new for this nvcc. Add an older one to 'toolchain', "
        "such as gxx_linux-64=12, or set CUDAHOSTCXX under 'env'."
    ),
    r"Unsupported gpu architecture '(\w+)'": (
        "This CUDA toolkit does not support {0}. Change 'architectures' or the toolkit version."
    ),
    r"relocation truncated to fit|relocation overflow|relocation R_\w+ out of range": (
        "The binary exceeds 2 GB. Build for fewer CUDA architectures, or add "
        "-Xfatbin=-compress-all to CUDAFLAGS under 'env'."
    ),
    r"[Dd]ownloading '\S+' failed|Each download failed|Failed to clone repository"
    r"|FETCHCONTENT_FULLY_DISCONNECTED is set|HASH mismatch|Hash mismatch": (
        "The build tried to download a dependency. List it under 'sources', in the "
        "'fetch_content' directory."
    ),
    r"Please (?:upgrade|downgrade) your bazel|requires Bazel|Expected at least bazel version": (
        "The project requires a different Bazel version. Pin it under 'toolchain'."
    ),
    r"Could NOT find (\w+)|package configuration file provided by \"([\w-]+)\"": (
        "CMake did not find {0}. Install it, list it under 'toolchain', or disable it "
        "under 'defines'."
    ),
    r"fatal error: '?([\w./+-]+)'?(?:: No such file| file not found)": (
        "If {0} belongs to a library, install its headers or list it under 'toolchain'. "
        "If it belongs to a submodule, set 'submodules: true' on the source."
    ),
    r"\[-Werror[=,]|warnings being treated as errors": (
        "Warnings are treated as errors. Patch the code, or add -Wno-error to the flags "
        "under 'env'."
    ),
    OUT_OF_MEMORY_PATTERN: (
        "A compiler ran out of memory. Free memory, or build for fewer CUDA architectures."
    ),
    r"No space left on device": "The disk is full. 'doit prune' frees space in the cache.",
}


def _find_hint(output: str) -> str:
    for pattern, hint in _HINTS_BY_PATTERN.items():
        if match := re.search(pattern, output):
            return hint.format(*filter(None, match.groups()))
    return ""


def _is_same_command(line: str) -> bool:
    return not re.search(_NEXT_COMMAND_PATTERN, line)


def diagnose_output(output: Iterable[str]) -> str:
    """Return the first error in `output` with its context, or else the last lines, and a hint."""
    lines = iter(output)
    error_pattern = re.compile(_ERROR_PATTERN)
    excerpt: deque[str] = deque(maxlen=_EXCERPT_LINE_COUNT)
    for line in lines:
        excerpt.append(line)
        if error_pattern.search(line):
            context_lines = list(excerpt)[-_CONTEXT_LINE_COUNT - 1 : -1]
            while not all(
                re.search(_ERROR_CONTEXT_PATTERN, context_line) for context_line in context_lines
            ):
                del context_lines[0]
            continuation: Iterable[str]
            if line.startswith("Traceback"):  # whose cause comes last
                continuation = deque(takewhile(_is_same_command, lines), _EXCERPT_LINE_COUNT)
            else:
                continuation = takewhile(_is_same_command, islice(lines, _EXCERPT_LINE_COUNT))
            excerpt = deque([*context_lines, line, *continuation])
            break
    text = "\n".join(f"  {line[:400]}".rstrip() for line in excerpt).rstrip()
    return "\n".join(filter(None, [text, _find_hint(" ".join(text.split()))]))


def read_log_lines(log_path: Path, offset: int) -> Iterator[str]:
    with log_path.open("rb") as stream:
        stream.seek(offset)
        for raw_line in iter(lambda: stream.readline(4096), b""):
            line = raw_line.decode(errors="replace").rstrip()
            yield re.sub(r"\033\[[\d;]*[mK]", "", line) if "\033" in line else line
