"""Benchmark drivers for doit and for the baseline tools that it is compared with.

Each baseline tool uses the same unpatched source, patches, CMake command, toolchain and warm
ccache, in a fixed directory. It verifies no checksum and runs no test.
"""

import copy
import fcntl
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import markers
from doit_mlbuild.frontend.project import Project
from workloads import Workload

DOIT = str(Path(sys.executable).with_name("doit"))
Command = Sequence[str | Path]
# The defines that doit or a recipe adds for speed. The baselines keep upstream's defaults.
_TUNING_DEFINE_PATTERN = re.compile(
    r"-D\w*(LINKER_LAUNCHER|LINKER_TYPE|INCLUDE_BEFORE|PROTOC|_RELEASE)"
)


def time_command(command: Command, directory: Path) -> float:
    log_path = directory / "benchmark.log"
    with log_path.open("wb") as output:
        start_time = time.perf_counter()
        exit_status = subprocess.run(
            command, cwd=directory, stdout=output, stderr=output
        ).returncode
        seconds = time.perf_counter() - start_time
    if exit_status:
        sys.exit(f"{command[0]} exited with status {exit_status}; see {log_path}")
    return seconds


def time_cold_build(command: Command, directory: Path) -> tuple[float, float]:
    """Return the wall seconds, and the CPU seconds of the whole process tree."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = time_command(command, directory)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


class BuildTool(ABC):
    name: str
    directory: Path
    root: Path  # contains src/ and build/
    patch_path: Path
    packaging_rules_path: Path
    scenarios: tuple[str, ...] = ("none", "patch", "local edit", "packaging", "deleted")

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @abstractmethod
    def get_command(self, scenario: str) -> Command: ...

    @abstractmethod
    def get_output_path(self) -> Path: ...

    def measure_scenario(self, scenario: str) -> float:
        edited_path = {"patch": self.patch_path, "packaging": self.packaging_rules_path}.get(
            scenario
        )
        source_path = self.root / "src" / self.workload.edited_file
        if scenario == "local edit":
            edited_path = source_path if source_path.exists() else self.patch_path
        if scenario == "deleted":
            self.delete_outputs()
        marker = (
            markers.replace_marker(edited_path)
            if edited_path
            else markers.read_marker(self.patch_path)
        )
        return self._time_build(scenario, marker, self.get_output_path)

    def measure_first_edits(self, paths: Sequence[str], library: str) -> list[float]:
        """Time a build after an edit to each of `paths` in turn. Then revert the edits."""
        originals = {(file := self.root / "src" / path): file.read_bytes() for path in paths}
        try:
            return [
                self._time_build("edit", marker, lambda: self.root / "build" / library)
                for marker in map(markers.append_marker, originals)
            ]
        finally:
            for file, content in originals.items():
                file.write_bytes(content)
            self.restore_and_build()

    def prepare_scenario(self, scenario: str) -> None:
        """Do any untimed runs."""
        return

    def wait_until_idle(self) -> None:
        os.sync()

    def _time_build(self, scenario: str, marker: str, find_output: Callable[[], Path]) -> float:
        self.wait_until_idle()
        seconds = time_command(self.get_command(scenario), self.directory)
        self.wait_until_idle()
        if not markers.contains_marker(find_output(), marker):
            sys.exit(f"{self.name}: the output of scenario '{scenario}' lacks marker {marker}")
        return seconds

    def restore_and_build(self) -> None:
        """Revert any local modification, and run an untimed build."""
        time_command(self.get_command("none"), self.directory)

    def delete_outputs(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
        self.get_output_path().unlink()


class Doit(BuildTool):
    name = "doit"

    def __init__(self, workload: Workload, project_root: Path, packages: Sequence[str]) -> None:
        super().__init__(workload)
        self.directory, self.root = project_root, project_root / "work" / workload.name
        self.patch_path = project_root / "patches" / workload.name / "benchmark.patch"
        self.packaging_rules_path = project_root / "configs" / f"{workload.name}.yaml"
        self._packages = packages
        self._settings: list[str] = []
        self._discard_modifications()
        time_command([DOIT, f"source:{workload.name}"], project_root)
        self.patch_path.parent.mkdir(parents=True, exist_ok=True)
        text = (self.root / "src" / workload.edited_file).read_text()
        self.patch_path.write_text(markers.create_marker_patch(workload.edited_file, text))
        links = f"{{{workload.package}: {{links: {{share/marker: {markers.create_marker()}}}}}}}"
        with self.packaging_rules_path.open("a") as recipe:
            recipe.write(f"if variant == '{workload.name}':\n  prepare: [patch: benchmark.patch]\n")
            recipe.write(f"  packages: {links}\n")
        time_command([DOIT, f"configure:{workload.name}"], project_root)

    def get_command(self, scenario: str) -> Command:
        return [DOIT, *(f"build:{package}" for package in self._packages), *self._settings]

    def add_setting(self, setting: str) -> "Doit":
        """Return a tool that shares this one's project."""
        other = copy.copy(self)
        other.name, other._settings = f"{self.name} {setting}", [*self._settings, setting]
        return other

    def prepare_scenario(self, scenario: str) -> None:
        # The scenario is a repeated edit, so the first one is not timed.
        if scenario in ("patch", "local edit"):
            self.measure_scenario(scenario)

    def wait_until_idle(self) -> None:
        """Wait for the precompiler, which would otherwise run during another tool's turn."""
        for job in self.root.glob(".state/build/precompiled/*/expected.o"):
            time.sleep(0.1)  # until it has taken the lock
            with job.with_name("lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
        super().wait_until_idle()

    def measure_cold_build(self) -> tuple[float, float]:
        """Time a build with empty compiler and package caches, but with the downloads."""
        ccache = Path(os.environ["MLBUILD_CACHE"], "ccache")
        backup = ccache.rename(ccache.with_name("ccache-backup"))
        try:
            self.delete_outputs()
            return time_cold_build(
                [*self.get_command("cold"), "package_cache=false"], self.directory
            )
        finally:
            shutil.copytree(backup, ccache, dirs_exist_ok=True)
            shutil.rmtree(backup)

    def get_output_path(self) -> Path:
        return next(self.directory.glob(f"dist/{self.workload.package}-[0-9]*.tar.zst"))

    def restore_and_build(self) -> None:
        self._discard_modifications()
        time_command([*self.get_command("none"), f"stage:{self.workload.name}"], self.directory)

    def delete_outputs(self) -> None:
        for name in ("work", "dist"):
            shutil.rmtree(self.directory / name, ignore_errors=True)

    def export_source(self, directory: Path) -> None:
        """Write the unpatched source archive and one combined patch to `directory`."""
        plan = Project(self.directory, {}, ()).plans[0]
        shutil.rmtree(directory, ignore_errors=True)
        unpatched, patched = (
            dict(plan.source.stack.get_tree_before(plan.source.stack.transforms[index]))
            for index in (0, -1)
        )
        plan.workspace.store.check_out_tree(patched | unpatched, directory / "src")
        plan.workspace.store.check_out_tree(unpatched | patched, directory / "new")
        script = """
            diff -ruN src new > recipe.patch
            tar --zstd --mtime=2020-01-01 -cf source.tar.zst src && rm -r src new
        """
        time_command(["sh", "-c", script], directory)

    def _discard_modifications(self) -> None:
        """Run `doit discard`, ignoring the error that it reports if nothing is modified."""
        subprocess.run(
            [DOIT, f"discard:{self.workload.name}"], cwd=self.directory, capture_output=True
        )


class BaselineTool(BuildTool):
    root_name: str

    def __init__(self, doit: Doit, export_directory: Path, *, builds_wheel: bool) -> None:
        super().__init__(doit.workload)
        self.directory = export_directory.with_name(self.name)
        self.root = self.directory / self.root_name
        self.patch_path, self.packaging_rules_path = (
            self.directory / "benchmark.patch",
            self.directory / "phases.sh",
        )
        shutil.copytree(export_directory, self.directory, dirs_exist_ok=True)
        shutil.copy(doit.patch_path, self.patch_path)

        def read_relocated(file: Path) -> str:
            return file.read_text().replace(str(doit.root), str(self.root))

        log_directory, name = doit.root / "logs", doit.workload.name
        shell = read_relocated(log_directory / f"configure-{name}.sh")
        (self.directory / "shell").write_text(shell)
        configure_log = read_relocated(log_directory / f"configure-{name}.log")
        self.ccache_directory = export_directory.with_name("peer-ccache")
        cmake_command = [
            re.sub(r"(?<=COMPILER_LAUNCHER=).*", "ccache", argument)
            for argument in shlex.split(configure_log.split("\n")[1])[1:]
            if not _TUNING_DEFINE_PATTERN.match(argument)
        ]
        self.packaging_rules_path.write_text(
            _PHASE_SCRIPT.format(
                directory=shlex.quote(str(self.directory)),
                root=shlex.quote(str(self.root)),
                cmake=shlex.join(cmake_command),
                ccache=shlex.quote(str(self.ccache_directory)),
                jobs=len(os.sched_getaffinity(0)),
                wheel=shlex.quote(doit.workload.wheel_command if builds_wheel else ""),
                marker=markers.create_marker(),
            )
        )
        self.write_recipe(f"bash {shlex.quote(str(self.packaging_rules_path))}")

    def write_recipe(self, run_phase: str) -> None:
        """Write a recipe that calls `run_phase` with prepare, build, or package and a directory."""


_PHASE_SCRIPT = """\
set -e
run_in_environment() {{
    bash {directory}/shell env CCACHE_DIR={ccache} CCACHE_BASEDIR={root} CCACHE_DEPEND=1 \\
        CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime,time_macros "$@"
}}
case $1 in
prepare)
    cd {root}/src
    patch -p1 <{directory}/recipe.patch
    patch -p1 <{directory}/benchmark.patch ;;
build)
    mkdir -p {root}/build
    # A second configure would cost time, and would change ONNX Runtime's compiler flags.
    [ -f {root}/build/build.ninja ] || run_in_environment {cmake}
    run_in_environment $2 ninja -j{jobs}
    run_in_environment bash -c {wheel} ;;
package)
    run_in_environment env DESTDIR="$2" cmake --install .
    for wheel in {root}/build/*.whl {root}/build/dist/*.whl; do
        [ ! -f "$wheel" ] || {{ mkdir -p "$2/usr/site"; bsdtar -xf "$wheel" -C "$2/usr/site"; }}
    done
    mkdir -p "$2/usr/share" && ln -s {marker} "$2/usr/share/marker" ;;
esac
"""


class Makepkg(BaselineTool):
    name, root_name = "makepkg", "src"

    def write_recipe(self, run_phase: str) -> None:
        (self.directory / "PKGBUILD").write_text(
            "pkgname=workload pkgver=1 pkgrel=1\narch=($CARCH)\n"
            "source=(source.tar.zst)\nsha256sums=(SKIP)\n"
            f"prepare() {{ {run_phase} prepare; }}\nbuild() {{ {run_phase} build; }}\n"
            f'package() {{ {run_phase} package "$pkgdir"; }}\n'
        )
        (self.directory / "makepkg.conf").write_text(
            f"CARCH={os.uname().machine} PKGEXT=.pkg.tar.zst SRCEXT=.src.tar.gz\n"
            "OPTIONS=(strip staticlibs !debug)\nCOMPRESSZST=(zstd -c -T0 -3 -)\n"
            "STRIP_BINARIES=-s STRIP_SHARED=--strip-unneeded STRIP_STATIC=-S\n"
        )

    def get_command(self, scenario: str) -> Command:
        options = {"local edit": ["--noextract"], "packaging": ["--repackage"]}.get(scenario, [])
        return ["makepkg", "--config", "./makepkg.conf", "--force", "--nodeps", *options]

    def get_output_path(self) -> Path:
        return next(self.directory.glob("*.pkg.tar.zst"))


class Rpmbuild(BaselineTool):
    name, root_name = "rpmbuild", "BUILD"

    def write_recipe(self, run_phase: str) -> None:
        (self.directory / "workload.spec").write_text(
            f"%define _topdir {self.directory}\n%define _binary_payload w3T0.zstdio\n"
            "%define _build_id_links none\n%define debug_package %{nil}\n"
            "%define __os_install_post find %{buildroot} -type f -name '*.so*' "
            "-exec strip --strip-unneeded {} +\n"
            "Name: workload\nVersion: 1\nRelease: 1\nSummary: -\nLicense: -\nAutoReqProv: no\n"
            f"%description\n%prep\ntar -xf ../source.tar.zst\n{run_phase} prepare\n"
            f"%build\n{run_phase} build\n%install\n{run_phase} package %{{buildroot}}\n"
            "%files\n/usr/*\n"
        )

    def get_command(self, scenario: str) -> Command:
        options = ["--noprep"] if scenario in ("local edit", "packaging") else []
        return ["rpmbuild", "-bb", "--nodeps", *options, "workload.spec"]

    def get_output_path(self) -> Path:
        return next(self.directory.glob("RPMS/*/*.rpm"))


class RattlerBuild(BaselineTool):
    """rattler-build deletes its source tree, so the local edit scenario modifies the patch."""

    name, root_name = "rattler-build", "output/bld/rattler-build_workload/work"

    def write_recipe(self, run_phase: str) -> None:
        script = f'{run_phase} prepare && {run_phase} build && {run_phase} package "$PREFIX"'
        (self.directory / "recipe.yaml").write_text(
            "package: {name: workload, version: '1'}\n"
            "source: {path: source.tar.zst, target_directory: src}\n"
            f"build:\n  script: {script}\n"
            "  dynamic_linking: {binary_relocation: false}\n  prefix_detection: {ignore: true}\n"
        )

    def get_command(self, scenario: str) -> Command:
        options = ["--no-build-id", "--no-include-recipe", "--test=skip"]
        return ["rattler-build", "build", "--package-format=conda:3", *options]

    def get_output_path(self) -> Path:
        return next(self.directory.glob("output/linux-*/*.conda"))


class Ninja(BaselineTool):
    """The lower bound: Ninja compiles and links, but creates no package."""

    name, root_name = "ninja", "tree"
    scenarios = ("none", "patch", "local edit")

    def write_recipe(self, run_phase: str) -> None:
        self.root.mkdir(exist_ok=True)
        script = f"tar -xf source.tar.zst -C tree && {run_phase} prepare"
        time_command(["sh", "-c", script], self.directory)
        self._build_command = [*shlex.split(run_phase), "build"]
        self.patch_path = self.root / "src" / self.workload.edited_file

    def restore_and_build(self) -> None:
        time_command(self._build_command, self.directory)

    def get_command(self, scenario: str) -> Command:
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        return ["bash", "shell", "env", "CCACHE_DISABLE=1", "ninja", jobs]

    def get_output_path(self) -> Path:
        return self.root / "build" / self.workload.library

    def measure_cold_build(self) -> tuple[float, float]:
        """Time a clean build. It also fills the peers' ccache, unless that would slow it."""
        for directory in (self.root / "build", self.ccache_directory):
            shutil.rmtree(directory, ignore_errors=True)
        disable = ["CCACHE_DISABLE=1"] * self.workload.has_tiny_files
        return time_cold_build([*self._build_command, *disable], self.directory)


BASELINE_TOOLS = {tool.name: tool for tool in (Makepkg, Rpmbuild, RattlerBuild, Ninja)}
