"""Compare doit's rebuild times with those of makepkg, rpmbuild, rattler-build and Ninja.

Run this as a non-root user, which makepkg requires. docs/benchmarks.md describes the method.
"""

import argparse
import json
import os
import shutil
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import watch_latency
from build_tools import BASELINE_TOOLS, DOIT, BuildTool, Doit, Ninja, time_command
from doit_mlbuild.frontend.init import shipped
from workloads import WORKLOADS, create_project

RESULTS_DIRECTORY = Path(__file__).with_name("results")
_TIME_BUDGET_SECONDS = 15  # per tool and scenario; no repetition starts after it is used
_SCENARIOS = ("cold", "list", *BuildTool.scenarios, "watch", "first edit", "header")
Timings = dict[str, dict[str, float]]  # seconds, by scenario and tool


def measure_scenarios(
    doit: Doit, baselines: Sequence[BuildTool], scenarios: list[str], repeat_count: int
) -> Iterator[Timings]:
    untested = doit.add_setting("test=false")
    pair: list[Doit | Ninja] = [untested, *(tool for tool in baselines if isinstance(tool, Ninja))]
    if "cold" in scenarios:
        per_file = [untested.add_setting("unity=false")] * doit.workload.has_tiny_files
        yield measure_cold_builds([*per_file, *pair])
    for tool in (doit, *baselines):
        tool.restore_and_build()
    for scenario in scenarios:
        if scenario in BuildTool.scenarios:
            tools = [t for t in (doit, untested, *baselines) if scenario in t.scenarios]
            yield measure_rebuild(tools, scenario, repeat_count)
        elif scenario in ("first edit", "header"):
            yield measure_first_edits(pair, scenario)
        elif scenario == "watch":
            yield {scenario: {doit.name: watch_latency.measure_latency(untested, repeat_count)}}
        elif scenario == "list":
            yield measure_startup(doit.directory.parent)


def measure_rebuild(tools: list[BuildTool], scenario: str, repeat_count: int) -> Timings:
    samples: dict[str, list[float]] = {tool.name: [] for tool in tools}
    for tool in tools:
        tool.prepare_scenario(scenario)
    for tool in tools * repeat_count:
        if sum(samples[tool.name]) < _TIME_BUDGET_SECONDS:
            samples[tool.name].append(tool.measure_scenario(scenario))
    medians = {name: round(statistics.median(each), 3) for name, each in samples.items()}
    print(scenario, medians, flush=True)
    for tool in tools if scenario == "local edit" else ():
        tool.restore_and_build()
    return {scenario: medians}


def measure_cold_builds(tools: list[Doit | Ninja]) -> Timings:
    results = {tool.name: tool.measure_cold_build() for tool in tools}
    print("cold", results, flush=True)
    return {
        scenario: {name: round(seconds[index], 1) for name, seconds in results.items()}
        for index, scenario in enumerate(("cold", "cold, CPU"))
    }


def measure_first_edits(tools: list[Doit | Ninja], scenario: str) -> Timings:
    """Edit the workload's header, or each of a sample of its sources."""
    workload, root = tools[0].workload, tools[0].root / "src"
    sources = sorted(str(path.relative_to(root)) for path in root.glob(workload.library_sources))
    paths, library = Random(1).sample(sources, 10), workload.library
    if scenario == "header":
        paths, library = [workload.edited_header], workload.header_library
    samples = {tool.name: tool.measure_first_edits(paths, library) for tool in tools if library}
    print(scenario, paths, samples, flush=True)
    return {scenario: {name: round(statistics.median(each), 3) for name, each in samples.items()}}


def measure_startup(directory: Path) -> Timings:
    directories = {"bare doit": directory / "bare", "doit": directory / "listed"}
    shutil.rmtree(directories["doit"], ignore_errors=True)
    shipped.copy_recipes([], directories["doit"])
    shipped.write_missing_files(
        {"dodo.py": b"def task_a(): return {'actions': None}\n"}, directory / "bare"
    )
    samples = [
        [time_command([DOIT, "list"], path) for path in directories.values()] for _ in range(21)
    ]
    medians = map(statistics.median, zip(*samples, strict=True))
    timings = {name: round(median, 3) for name, median in zip(directories, medians, strict=True)}
    print("list", timings, flush=True)
    return {"list": timings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("directory", type=Path, help="where to build; a second run reuses it")
    parser.add_argument("--all", action="store_true", help="build every package, not one")
    parser.add_argument("--scale", type=int, default=1, help="size factor of the generated tree")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=BASELINE_TOOLS, default=list(BASELINE_TOOLS))
    parser.add_argument("--scenarios", nargs="*", choices=_SCENARIOS, default=_SCENARIOS[1:])
    arguments = parser.parse_args()

    workload, directory = WORKLOADS[arguments.workload], arguments.directory.resolve()
    os.environ.setdefault("MLBUILD_CACHE", str(directory / "cache"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    builds_all = arguments.all or not workload.other_packages
    create_project(workload, directory / "p", arguments.scale)
    doit = Doit(
        workload,
        directory / "p",
        [workload.package, *(workload.other_packages if builds_all else ())],
    )
    doit.export_source(directory / "exported")
    baselines = [
        BASELINE_TOOLS[name](doit, directory / "exported", builds_wheel=builds_all)
        for name in arguments.peers
    ]
    suffix = "-all" * arguments.all + f"-x{arguments.scale}" * (arguments.scale > 1)
    path = RESULTS_DIRECTORY / f"{workload.name}{suffix}.json"
    for timings in measure_scenarios(doit, baselines, arguments.scenarios, arguments.repeat):
        old_timings = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(old_timings | timings, indent=1) + "\n")


if __name__ == "__main__":
    main()
