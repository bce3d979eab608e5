"""Show how `unity_size` trades a cold build's CPU time against the first edit to a file."""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from msgspec import structs

from doit_mlbuild import execution
from doit_mlbuild.backends.ninja.backend import NinjaBackend
from doit_mlbuild.backends.unity.groups import split_by_hash
from doit_mlbuild.frontend.project import Project
from precompiled_edits import measure_cpu_seconds


def measure_group(entries: Sequence[dict[str, str]], linker: str) -> float:
    """Return the CPU seconds to compile the sources of the compilation database's `entries`."""
    script, arguments = (
        Path(execution.__file__).with_name("unity.bash"),
        shlex.split(entries[0]["command"]),
    )
    with tempfile.TemporaryDirectory() as directory:
        arguments[arguments.index("-o") + 1] = f"{directory}/group.o"
        index = arguments.index("-c") + 1
        arguments[index : index + 1] = [entry["file"] for entry in entries]
        command = ["bash", str(script), linker, str(len(entries)), *arguments]
        command += ["-MD", "-MF", f"{directory}/group.d"]
        return measure_cpu_seconds(
            partial(subprocess.run, command, cwd=entries[0]["directory"], check=True)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a project whose first variant is compiled")
    parser.add_argument("pattern", help="selects the sample, by path in the source tree")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 6, 12, 24, 48])
    arguments = parser.parse_args()
    plan = Project(arguments.project.resolve(), {}, ()).plans[0]
    os.environ.update(plan.toolchain.environment.resolve_variables())
    assert isinstance(plan.backend, NinjaBackend)
    if not (unity := plan.backend.create_unity_build()):
        sys.exit(f"{plan.config.name} has no unity build")
    unity.settings = structs.replace(unity.settings, group_size=sys.maxsize, changed_sources=[])
    samples = [
        [edge for edge in edges if fnmatchcase(edge.source_path, arguments.pattern)]
        for edges in unity.list_groups(unity.read_original())
    ]
    database = json.loads((plan.workspace.build_dir / "compile_commands.json").read_bytes())
    entries = {os.path.relpath(e["file"], plan.workspace.src_dir): e for e in database}
    for size in arguments.sizes:
        groups = [group for edges in samples if edges for group in split_by_hash(edges, size)]
        seconds = [measure_group([entries[e.source_path] for e in g], unity.linker) for g in groups]
        by_source = [each for each, group in zip(seconds, groups, strict=True) for _ in group]
        print(
            f"size {size}: {len(by_source)} sources in {len(groups)} groups take "
            f"{sum(seconds):.0f} s; the median source's group takes "
            f"{statistics.median(by_source):.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
