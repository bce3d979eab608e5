"""Compare two installations of doit-mlbuild on one recipe, such as a release and a checkout."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import markers
from build_tools import time_command
from workloads import WORKLOADS, Workload, create_project


class Installation:
    def __init__(self, doit: Path, workload: Workload, root: Path) -> None:
        self.root, self._doit, self._workload = root, doit, workload
        self.build_command = [str(doit), f"build:{workload.package}"]
        self._source_path = root / "work" / workload.name / "src" / workload.edited_file
        self._patch_path = root / "patches" / workload.name / "benchmark.patch"
        self._recipe_path = root / "configs" / f"{workload.name}.yaml"

    def prepare_project(self) -> None:
        name, package = self._workload.name, self._workload.package
        shutil.rmtree(self.root, ignore_errors=True)
        create_project(self._workload, self.root, 1)
        time_command([self._doit, f"source:{name}", f"toolchain:{name}"], self.root)
        self._patch_path.parent.mkdir(parents=True, exist_ok=True)
        text = self._source_path.read_text()
        self._patch_path.write_text(markers.create_marker_patch(self._workload.edited_file, text))
        with self._recipe_path.open("a") as recipe:
            recipe.write(f"if variant == '{name}':\n  prepare: [patch: benchmark.patch]\n")
            recipe.write(
                f"  packages: {{{package}: {{links: {{x: {markers.create_marker()}}}}}}}\n"
            )

    def measure_scenario(self, scenario: str) -> float:
        edited_paths = {
            "patch": self._patch_path,
            "packaging": self._recipe_path,
            "local edit": self._source_path,
        }
        marker = markers.read_marker(self._patch_path)
        if scenario in edited_paths:
            marker = markers.replace_marker(edited_paths[scenario])
        if scenario == "deleted":
            shutil.rmtree(self.root / "work")
            shutil.rmtree(self.root / "dist")
        command = [str(self._doit), "list"] if scenario == "list" else self.build_command
        seconds = time_command(command, self.root)
        archive = next(self.root.glob(f"dist/{self._workload.package}-[0-9]*.tar.zst"))
        if not markers.contains_marker(archive, marker):
            sys.exit(f"{archive} lacks marker {marker} after scenario '{scenario}'")
        return seconds

    def restore_and_build(self) -> None:
        name = self._workload.name
        subprocess.run([self._doit, f"discard:{name}"], cwd=self.root, capture_output=True)
        time_command([*self.build_command, f"stage:{name}"], self.root)


def measure_cold_cpu_seconds(installations: list[Installation]) -> list[float]:
    """Build concurrently with one job each, so that both see the same machine load."""
    processes = [
        subprocess.Popen(
            [*each.build_command, "jobs=1", "package_cache=false"],
            cwd=each.root,
            stdout=subprocess.DEVNULL,
        )
        for each in installations
    ]
    results = [os.wait4(process.pid, 0) for process in processes]
    if any(status for _, status, _ in results):
        sys.exit("a cold build failed")
    return [usage.ru_utime + usage.ru_stime for _, _, usage in results]


def print_row(scenario: str, values: list[float]) -> None:
    old, new = values
    print(f"| {scenario} | {old:.3f} | {new:.3f} | {new / old:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("doit", type=Path, nargs=2, help="the doit program of each installation")
    parser.add_argument("--cold", action="store_true", help="build first; empty ccache beforehand")
    parser.add_argument("--repeat", type=int, default=5)
    scenarios = ["list", "none", "patch", "packaging", "local edit", "deleted"]
    parser.add_argument("--scenarios", nargs="*", default=scenarios)
    arguments = parser.parse_args()
    installations = [
        Installation(doit, WORKLOADS[arguments.workload], arguments.directory.resolve() / name)
        for name, doit in zip(("old", "new"), arguments.doit, strict=True)
    ]
    if arguments.cold:
        for each in installations:
            each.prepare_project()
        print_row("cold, CPU", measure_cold_cpu_seconds(installations))
    for scenario in arguments.scenarios:
        for each in installations:
            each.restore_and_build()
        count = arguments.repeat * (4 if scenario in ("list", "none") else 1)
        samples = [
            [each.measure_scenario(scenario) for each in installations] for _ in range(count)
        ]
        print_row(scenario, list(map(statistics.median, zip(*samples, strict=True))))


if __name__ == "__main__":
    main()
