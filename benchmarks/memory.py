"""Build under a memory limit that plain Ninja exceeds, and measure doit's peak memory.

docs/benchmarks.md describes the method.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from build_tools import DOIT, Command
from doit_mlbuild.frontend.init import shipped
from run import RESULTS_DIRECTORY

_MEMORY_LIMIT_BYTES = 900 << 20
_RECIPE = """\
name: demo
version: 1
sources: [path: upstream]
build: {cmake: {}}
packages: {demo: {files: "**", test: "true"}}
"""
_CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.20)
project(demo C CXX)
file(GLOB sources *.c *.cc)
add_library(demo SHARED ${sources})
install(TARGETS demo)
"""
# GCC stores each of these four million elements as a tree node.
_HIGH_MEMORY_SOURCE = "#define TEN(...) " + "__VA_ARGS__ " * 10
_HIGH_MEMORY_SOURCE += "\nchar table{index}[] = {{ TEN(TEN(TEN(TEN(TEN(TEN(1, 2, 3, 4,)))))) }};\n"
_LOW_MEMORY_SOURCE = (
    "#include <iostream>\n#include <map>\nvoid f{index}() {{ std::cout << {index}; }}\n"
)
_LARGE_OUTPUT_PROJECTS = {
    "a 2 GB library": {
        "blob.c": '__asm__(".section .rodata\\n.incbin \\"../../../blob\\"\\n.text");\n'
    },
    "1 GB of compiler output": {
        "a.c": "int a;\n",
        "CMakeLists.txt": _CMAKE_LISTS
        + 'add_custom_target(noise ALL sh -c "yes warning: noise | head -c 1G" VERBATIM)\n',
    },
}


def create_project(project_root: Path, source_files: Mapping[str, str]) -> None:
    shutil.rmtree(project_root, ignore_errors=True)
    sources = {
        f"upstream/{name}": text
        for name, text in {"CMakeLists.txt": _CMAKE_LISTS, **source_files}.items()
    }
    contents = {"configs/demo.yaml": _RECIPE, **sources}
    shipped.write_missing_files(
        {name: text.encode() for name, text in contents.items()}, project_root
    )
    os.environ["MLBUILD_CACHE"] = str(project_root / "cache")


@contextmanager
def limit_memory(parent_cgroup: Path) -> Iterator[list[str]]:
    """Create a memory-limited cgroup in `parent_cgroup`. Yield a command prefix that enters it."""
    cgroup = parent_cgroup / f"mlbuild-benchmark-{os.getpid()}"
    cgroup.mkdir()
    try:
        limit_path = next(
            filter(Path.exists, (cgroup / "memory.max", cgroup / "memory.limit_in_bytes"))
        )
        limit_path.write_text(str(_MEMORY_LIMIT_BYTES))
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(cgroup / "cgroup.procs")]
    finally:
        cgroup.rmdir()


def measure_build(command: Command, directory: Path) -> str:
    start_time = time.perf_counter()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    seconds, output = time.perf_counter() - start_time, result.stdout + result.stderr
    if result.returncode:
        return "killed" if "Killed" in output else f"failed: {output[-400:]}"
    return f"{seconds:.1f} s, {output.count('fewer jobs')} jobs restarted"


def measure_limited_builds(project_root: Path, parent_cgroup: Path) -> dict[str, str]:
    source_files = {f"a{index}.c": _HIGH_MEMORY_SOURCE.format(index=index) for index in range(4)}
    create_project(
        project_root,
        source_files
        | {f"b{index}.cc": _LOW_MEMORY_SOURCE.format(index=index) for index in range(60)},
    )
    results = {}
    with limit_memory(parent_cgroup) as command_prefix:
        for job_count in (len(os.sched_getaffinity(0)), 1):
            shutil.rmtree(project_root / "bare", ignore_errors=True)
            script = "cmake -GNinja -DCMAKE_BUILD_TYPE=Release -B bare upstream"
            script += f" && ninja -C bare -j{job_count}"
            results[f"ninja -j{job_count}"] = measure_build(
                [*command_prefix, "sh", "-c", script], project_root
            )
        for name in ("doit", "doit again"):
            shutil.rmtree(project_root / "work", ignore_errors=True)
            command = [*command_prefix, DOIT, "build:demo", "ccache=false", "package_cache=false"]
            results[name] = measure_build(command, project_root)
    return results


def measure_peak_memory(project_root: Path, source_files: Mapping[str, str]) -> str:
    create_project(project_root, source_files)
    with (project_root / "blob").open("wb") as blob:
        blob.writelines(os.urandom(1 << 20) for _ in range(2000 * ("blob.c" in source_files)))
    process, peak_kib = subprocess.Popen([DOIT, "build:demo", "ccache=false"], cwd=project_root), 0
    while process.poll() is None:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
        time.sleep(0.02)
    shutil.rmtree(project_root)
    return "failed" if process.returncode else f"{peak_kib >> 10} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where to build; requires 16 GB")
    parser.add_argument("cgroup", type=Path, help="a writable memory cgroup")
    arguments = parser.parse_args()
    project_root = arguments.directory.resolve() / "memory"
    results = measure_limited_builds(project_root, arguments.cgroup)
    print(results, flush=True)
    results |= {
        name: measure_peak_memory(project_root, source_files)
        for name, source_files in _LARGE_OUTPUT_PROJECTS.items()
    }
    (RESULTS_DIRECTORY / "memory.json").write_text(json.dumps(results, indent=1) + "\n")
    print(results)


if __name__ == "__main__":
    main()
