"""Show on a sample of a built variant's sources that precompiling their includes changes no byte.

Each source is copied beside itself and verified as a build would. Then the copy is edited, and
compiled both ways again.
"""

import argparse
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

import markers
from doit_mlbuild.execution.precompiler import Precompiler
from doit_mlbuild.frontend.project import Project
from doit_mlbuild.support import files


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    function()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def check_source(
    entry: dict[str, str], source: Path, directory: Path
) -> tuple[float, float] | None:
    """Return the CPU seconds without and with the header, or None if it is not used."""
    arguments, output = shlex.split(entry["command"]), directory / "expected.o"
    arguments[arguments.index("-c") + 1] = str(source)
    arguments[arguments.index("-o") + 1] = str(output)
    arguments += ["-MD", "-MF", str(directory / "expected.d")]
    compile_plain = partial(subprocess.run, arguments, cwd=entry["directory"], check=True)
    compile_plain()
    job = {"key": "sample", "arguments": arguments, "cwd": entry["directory"]}
    files.save_record(directory / "job.json", job)
    expected = {"inputs": [], "start_time_ns": files.read_filesystem_clock(directory)}
    files.save_record(directory / "expected.json", expected)
    (precompiler := Precompiler(str(directory))).prepare_header()
    if not precompiler.get_verdict():
        return None
    markers.append_marker(source)
    plain_seconds, plain_object = measure_cpu_seconds(compile_plain), output.read_bytes()
    output.unlink()
    seconds = measure_cpu_seconds(precompiler.compile_object)
    if output.read_bytes() != plain_object:
        sys.exit(f"{entry['file']}: the objects differ after an edit")
    return plain_seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a project whose first variant is compiled")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--max-bytes", type=int, default=8000, help="of a source, to save time")
    arguments = parser.parse_args()
    plan = Project(arguments.project.resolve(), {}, ()).plans[0]
    os.environ.update(plan.toolchain.environment.resolve_variables())
    entries = [
        entry
        for entry in json.loads((plan.workspace.build_dir / "compile_commands.json").read_bytes())
        if entry["file"].startswith(f"{plan.workspace.src_dir}/")
        and entry["file"].endswith((".cc", ".cpp"))
        and os.path.getsize(entry["file"]) <= arguments.max_bytes
    ]
    results = []
    for entry in Random(1).sample(entries, min(arguments.count, len(entries))):
        original = Path(entry["file"])
        source = original.with_name(f".#{original.name}")  # a name that builds ignore
        try:
            source.write_bytes(original.read_bytes())
            with tempfile.TemporaryDirectory() as directory:
                result = check_source(entry, source, Path(directory))
        finally:
            source.unlink()
        print(
            original.name,
            "{:.1f} s, {:.1f} s".format(*result) if result else "not used",
            flush=True,
        )
        results += [result] if result else []
    plain_seconds, seconds = map(sum, zip(*results, strict=True))
    print(f"{len(results)} identical after an edit: {plain_seconds:.0f} s, and {seconds:.0f} s")


if __name__ == "__main__":
    main()
