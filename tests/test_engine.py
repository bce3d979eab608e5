"""How doit schedules steps: stamp files, implementation versions, environments and graph size."""

import io
import json
import os
import shutil
import signal
import subprocess
import textwrap
import zipfile

import pytest

from harness import (
    DODO_SOURCE,
    Project,
    compute_sha256,
    create_unified_diff,
    replace_text_preserving_mtime,
)

STEPS_DIRECTORY = "work/demo/.state/steps"
CACHE_HIT_NOTE = "(from the package cache)"
# The output is the first line of input.txt, so a change to a later line stops at the compile step.
SCRIPT_BUILD = """
script:
  run: head -n1 input.txt > output.txt
  install: install -Dm644 output.txt "$DESTDIR$PREFIX/share/output.txt"
"""


class ScriptProject(Project):
    """A project with a `path:` source and a `script` build that invokes no compiler."""

    def __init__(self, directory):
        super().__init__(directory / "project", directory / "cache")
        # The backend probes each compiler on PATH, which would take half of a build's time.
        for name in ("cc", "c++", "gcc", "g++", "nvcc"):
            stub = self.write_file(f"../bin/{name}", "#!/bin/sh\n", executable=True)
        self.env["PATH"] = f"{stub.parent}:{self.env['PATH']}"
        self.write_input("one")
        self.update_recipe(
            sources="- path: source",
            build=SCRIPT_BUILD,
            packages='demo: {files: "**", test: "true"}',
        )

    def write_dodo(self, *blocks):
        self.write_file("dodo.py", DODO_SOURCE + "".join(map(textwrap.dedent, blocks)))

    def write_input(self, text):
        self.write_file("source/input.txt", f"{text}\n")

    def read_output(self):
        return self.read_members()["share/output.txt"].decode().strip()

    def read_json(self, name):
        return json.loads((self.root / name).read_text())

    def remove_outputs(self):
        for name in ("work", "dist"):
            shutil.rmtree(self.root / name)

    def list_executed_tasks(self, *args):
        """Run doit with `args`, and return the tasks that it executed, hidden ones included."""
        self.check_doit("--reporter=json", "--output-file=../report.json", *args)
        tasks = self.read_json("../report.json")["tasks"]
        return {task["name"] for task in tasks if task["result"] == "success"}


@pytest.fixture
def project(tmp_path):
    return ScriptProject(tmp_path)


def test_file_dep_lists_stamp_files_of_dependencies(project):
    project.write_dodo("""
        import json
        class Recorder(DOIT_CONFIG["reporter"]):
            def initialize(self, tasks, selected_tasks):
                self.tasks = tasks
            def complete_run(self):
                graph = {n: [sorted(t.file_dep), t.targets] for n, t in self.tasks.items()}
                json.dump(graph, open("graph.json", "w"))
        DOIT_CONFIG["reporter"] = Recorder
    """)
    project.run_build()
    build_steps = ["toolchain:demo", "source:demo", "configure:demo", "compile:demo"]
    expected_dependencies = {
        "fetch:demo:demo": [],
        "toolchain:demo": [],
        "source:demo": ["fetch:demo:demo"],
        "_file-list:demo": ["source:demo"],
        "configure:demo": ["toolchain:demo", "_file-list:demo"],
        "compile:demo": build_steps[:3],
        "stage:demo": build_steps,
        "_select:package:demo": [*build_steps, "stage:demo"],
        "package:demo": ["_select:package:demo"],
        "test:demo": ["toolchain:demo", "package:demo"],
    }
    graph = project.read_json("graph.json")
    stamp_paths = {name: graph[name][1][0] for name in expected_dependencies}
    assert all(p.endswith(".stamp") and (project.root / p).is_file() for p in stamp_paths.values())
    assert {name: graph[name][0] for name in expected_dependencies} == {
        name: sorted(map(stamp_paths.get, dependencies))
        for name, dependencies in expected_dependencies.items()
    }


def test_file_dep_reruns_dependent_whose_own_check_passes(built):
    built.write_dodo("""
        from doit_mlbuild.engine.step import Step
        get_reasons = Step.get_rebuild_reasons
        def log_reasons(step):
            reasons = get_reasons(step)
            print(step.name, file=open("stale.txt" if reasons else "current.txt", "a"))
            return reasons
        Step.get_rebuild_reasons = log_reasons
    """)
    built.write_input("two")
    executed_tasks = built.run_build().executed_tasks
    dependents = {"compile:demo", "stage:demo", "package:demo", "test:demo"}
    assert dependents <= set((built.root / "current.txt").read_text().split())
    assert dependents.isdisjoint((built.root / "stale.txt").read_text().split())
    assert dependents <= set(executed_tasks)
    assert built.read_output() == "two"


@pytest.mark.parametrize("damage", ["deleted", "binary", "same size and mtime"])
def test_damaged_stamp_reruns_only_its_step(built, damage):
    path = built.root / STEPS_DIRECTORY / "compile-demo.stamp"
    digest = path.read_text()
    if damage == "deleted":
        path.unlink()
    elif damage == "same size and mtime":
        replace_text_preserving_mtime(path, digest, "0" * len(digest))
    else:
        path.write_bytes(b"\xff\0" * 9000)
    assert built.run_build().steps == ["compile:demo"]
    assert path.read_text() == digest


@pytest.mark.parametrize("checker", ["md5", "timestamp"])
def test_changed_stamp_with_preserved_mtime_reruns_dependents(project, checker):
    settings = (f"--check_file_uptodate={checker}", "package_cache=false")
    project.check_doit(*settings, "build:demo")
    path = project.root / STEPS_DIRECTORY / "stage-demo.stamp"
    original_stat = path.stat()
    project.write_input("two")
    project.check_doit(*settings, "stage:demo")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert project.check_doit(*settings, "build:demo").steps == ["package:demo", "test:demo"]
    assert project.read_output() == "two"


def test_unchanged_output_digest_stops_rebuild(built):
    built.write_input("one\nsecond line")
    assert built.run_build().step_kinds == ["fetch", "source", "compile", "stage"]
    built.check_doit("forget", "fetch:demo:demo")
    assert built.run_build().steps == ["fetch:demo:demo"]


def add_wheel(project):
    """Add a `wheel` section whose script copies a prebuilt wheel."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        wheel.writestr("demo.py", "")
        wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1")
        wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("demo-1.dist-info/RECORD", "")
    project.write_file("source/demo-1-py3-none-any.whl", buffer.getvalue())
    project.update_recipe(wheel='run: cp demo-1-py3-none-any.whl "$WHEEL_DIR"')


def raise_version(project, class_path):
    """Append a statement to dodo.py that increments `version` of the class at `class_path`."""
    with (project.root / "dodo.py").open("a") as file:
        file.write("from pkgutil import resolve_name\n")
        file.write(f"resolve_name('doit_mlbuild.{class_path}').version += 1\n")


CACHED_STEP_CLASSES = {
    "configure:demo": "backends.steps:ConfigureStep",
    "compile:demo": "backends.steps:CompileStep",
    "stage:demo": "backends.steps:StageStep",
    "wheel:demo": "packaging.steps.wheel:WheelStep",
    "package:demo": "packaging.steps.package:PackageStep",
}
OTHER_STEP_CLASSES = {
    "fetch:demo:demo": "source.steps.local_path:PathStep",
    "fetch:demo:list": "source.steps.fetch:DownloadStep",
    "fetch:demo:repository": "source.steps.git:GitStep",
    "patch:demo:add": "source.steps.transform:PatchStep",
    "fixup:demo:write": "source.steps.transform:FixupStep",
    "source:demo": "source.steps.update_tree:SourceStep",
    "_file-list:demo": "source.steps.update_tree:FileListStep",
    "toolchain:demo": "toolchain.step:ToolchainStep",
    "_select:package:demo": "packaging.steps.artifact:SelectStep",
    "package:demo-debug": "packaging.steps.package:DebugPackageStep",
    "package:demo:pacman": "packaging.steps.convert:ConvertStep",
    "sbom:demo": "packaging.steps.sbom:SbomStep",
    "test:demo": "packaging.steps.test:TestStep",
}


def test_raising_version_reruns_step(project):
    add_wheel(project)
    download = project.write_file("../list.txt", "list\n")
    repository = project.write_file("../repository/tracked.txt", "tracked\n").parent
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=Add a file"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    project.write_file("patches/demo/add.patch", create_unified_diff("added.txt", "", "added\n"))
    project.update_recipe(
        sources=f"""
        - path: source
        - name: list
          url: {download.as_uri()}
          sha256: {compute_sha256(download.read_bytes())}
        - {{name: repository, git: "{repository}", into: repository}}
        """,
        prepare="- {name: add, patch: add.patch}\n- {name: write, write: written.txt, text: text}",
    )
    arguments = ("build:demo", "formats=pacman", "symbols=package")
    step_classes = CACHED_STEP_CLASSES | OTHER_STEP_CLASSES
    assert step_classes.keys() <= project.list_executed_tasks(*arguments)
    assert not step_classes.keys() & project.list_executed_tasks(*arguments)
    for name, class_path in step_classes.items():
        raise_version(project, class_path)
        assert name in project.list_executed_tasks(*arguments)


def test_raising_version_misses_package_cache(project):
    add_wheel(project)
    project.run_build()
    for name, class_path in CACHED_STEP_CLASSES.items():
        project.remove_outputs()
        raise_version(project, class_path)
        assert CACHE_HIT_NOTE not in project.run_build().output, name
    project.remove_outputs()
    assert project.run_build().output.count(CACHE_HIT_NOTE) == 2


@pytest.mark.parametrize(
    "build_section",
    [
        "script: {run: 'true', install: install -D <(echo $VALUE) $DESTDIR/usr/share/output.txt}",
        "cmake: {}",
    ],
    ids=["script", "cmake"],
)
def test_variable_read_only_by_install_command_reaches_package(project, build_section):
    project.write_file(
        "source/CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.20)\nproject(demo NONE)\n"
        "install(CODE [[file(WRITE $ENV{DESTDIR}/usr/share/output.txt $ENV{VALUE})]])\n",
    )
    for value in ("first", "second"):
        project.update_recipe(build=f"env: {{VALUE: {value}}}\n{build_section}")
        project.run_build()
        assert project.read_output() == value


def test_settings_that_cannot_affect_outputs_rerun_nothing(project, tmp_path):
    add_wheel(project)
    directories = [str(project.write_file(f"../{name}/file", "").parent) for name in "ab"]
    caller_path = project.env["PATH"]
    project.env["PATH"] = ":".join([*directories, caller_path])
    project.run_build("jobs=1")
    assert project.run_build("jobs=3").executed_tasks == []
    assert project.run_build("offline=true").executed_tasks == []
    for variables in (
        {"PATH": ":".join([caller_path, *reversed(directories)])},
        {"HOME": str(tmp_path / "a")},
        # Nothing is downloaded, so no connection is made.
        dict.fromkeys(["http_proxy", "HTTPS_PROXY"], "http://proxy.invalid"),
    ):
        project.env |= variables
        assert project.run_build().executed_tasks == [], variables
    project.remove_outputs()
    assert CACHE_HIT_NOTE in project.run_build("jobs=3", "offline=true").output


def test_undeclared_variables_do_not_reach_commands(project):
    names = ["configure", "build", "install", "fixup", "test"]
    project.allow_writes()
    scripts = {name: f"env > {project.root}/{name}.env" for name in names}
    project.update_recipe(
        prepare=f"- run: {scripts['fixup']}; touch added.txt",
        build=f"""
        env: {{DECLARED: from-recipe}}
        script:
          configure: {scripts["configure"]}
          run: {scripts["build"]}
          install: {scripts["install"]}
        """,
        packages=f"demo: {{copy: {{share/input.txt: input.txt}}, test: {scripts['test']}}}",
    )
    variables = ["UNDECLARED", "DECLARED", "CFLAGS", "LDFLAGS", "MAKEFLAGS", "CPATH", "CCACHE_DIR"]
    project.env |= dict.fromkeys(variables, "from-caller")
    project.run_build()
    environments = {name: (project.root / f"{name}.env").read_text() for name in names}
    assert [name for name in names if "from-caller" in environments[name]] == []
    assert "DECLARED=from-recipe" in environments["build"]
    project.env |= dict.fromkeys(variables, "changed")
    assert project.run_build().executed_tasks == []


@pytest.mark.parametrize("next_step", ["source:demo", "compile:demo", "package:demo"])
def test_kill_before_dependent_leaves_no_stale_output(project, next_step):
    project.write_dodo("""
        import os, signal
        from doit_mlbuild.engine.step import Step
        run_step = Step.run_step
        def kill_or_run_step(step):
            if step.name == os.environ.get("KILL_BEFORE"):
                os.kill(os.getpid(), signal.SIGKILL)
            run_step(step)
        Step.run_step = kill_or_run_step
    """)
    project.run_build("package_cache=false")
    for final_text in ("one", "two"):  # first revert the edit, then keep it
        project.write_input("two")
        project.env["KILL_BEFORE"] = next_step
        assert project.run_doit("build:demo", "package_cache=false").exit_code == -signal.SIGKILL
        del project.env["KILL_BEFORE"]
        project.write_input(final_text)
        result = project.run_build("package_cache=false")
        assert project.read_output() == final_text
        assert "configure:demo" not in result.steps
    assert next_step in result.steps


def test_continue_past_failed_patch_causes_no_later_reconfigure(project):
    project.update_recipe(prepare="- patch: edit.patch")

    def write_patch(old, new):
        diff = create_unified_diff("input.txt", f"{old}\n", f"{new}\n")
        project.write_file("patches/demo/edit.patch", diff)

    write_patch("one", "two")
    project.run_build("package_cache=false")
    write_patch("absent", "two")
    project.run_expecting_failure("--continue", "build:demo", "package_cache=false")
    write_patch("one", "two")
    assert project.run_build("package_cache=false").step_kinds == ["patch"]


def test_packages_with_cyclic_dependencies_build_and_rebuild(project):
    project.update_recipe(
        packages="""
        demo: {files: "**", depends: second, test: test -e "$PREFIX/third"}
        second: {copy: {second: input.txt}, depends: third}
        third: {copy: {third: input.txt}, depends: demo, test: test -e "$PREFIX/second"}
        outer: {copy: {outer: input.txt}, depends: second}
        """
    )
    expected_steps = {"package:demo", "package:second", "package:third", "test:demo", "test:third"}
    for name in ("demo", "second", "third", "outer"):
        project.write_input(name)
        assert expected_steps <= set(project.check_doit(f"build:{name}").steps), name
    assert project.check_doit("build").steps == []


@pytest.mark.parametrize("extra_keys", ["", ', test: "true"'], ids=["untested", "tested"])
def test_graph_size_is_linear_in_chained_package_count(project, extra_keys):
    project.write_dodo("""
        import json, os, pathlib
        class Counter(DOIT_CONFIG["reporter"]):
            def initialize(self, tasks, selected_tasks):
                edges = [(*t.task_dep, *t.file_dep, *t.calc_dep) for t in tasks.values()]
                counts = {"tasks": len(tasks), "edges": sum(map(len, edges))}
                pathlib.Path("counts.json").write_text(json.dumps(counts))
                os._exit(0)
        DOIT_CONFIG["reporter"] = Counter
    """)

    def count_graph_elements(package_count):
        lines = [
            f"p{i}: {{copy: {{f{i}: input.txt}}, depends: [{f'p{i - 1}' * (i > 0)}]{extra_keys}}}"
            for i in range(package_count)
        ]
        project.update_recipe(packages="\n".join(lines))
        project.check_doit(f"build:p{package_count - 1}")
        return project.read_json("counts.json")

    small, large = count_graph_elements(15), count_graph_elements(60)
    assert small["tasks"] < large["tasks"] <= 4.2 * small["tasks"]
    assert small["edges"] < large["edges"] <= 4.2 * small["edges"]
