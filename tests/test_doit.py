"""doit's built-in commands, and project setup through dodo.py, the loader and `init`."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from harness import DODO_SOURCE, REPOSITORY_ROOT, Project, create_tar, wait_until


def test_list_hides_steps_unless_all_is_passed(project):
    project.update_recipe(summary="A demo", prepare="- {name: tidy, remove: README}")
    list_output = project.check_doit("list").output
    assert list_output.splitlines()[1].split() == ["build:demo", "A", "demo"]
    assert "compile" not in list_output
    task_names = set(project.check_doit("list", "--all", "--quiet").output.split())
    assert {"fetch:demo:demo", "fixup:demo:tidy", "compile:demo", "package:demo"} <= task_names
    # doit's shell completion script runs this command for `doit build:<Tab>`.
    assert "build:demo" in project.check_doit("list", "--quiet", "--all", "build").output.split()


def test_doit_without_arguments_prints_help_and_builds_nothing(project):
    assert "doit build:demo" in project.check_doit().output
    assert not (project.root / "work").exists()


def test_forget_always_execute_and_clean_rerun_affected_steps(built):
    built.check_doit("forget", "stage:demo")
    assert built.run_build().steps == ["stage:demo"]
    assert built.check_doit("run", "--always-execute", "--single", "package:demo").step_kinds == [
        "package"
    ]
    built.check_doit("clean", "--dry-run")
    assert built.run_build().steps == []
    built.check_doit("clean", "build:demo")
    assert built.digest_artifacts() == {}
    assert built.run_build().steps == ["package:demo"]
    built.check_doit("forget")
    result = built.run_build()
    assert (len(result.steps), result.compiled_sources) == (7, [])


def test_continue_option_runs_remaining_tasks_after_failure(project):
    project.update_recipe(packages='bad: {files: share, test: "false"}\ndemo: {files: "**"}')
    result = project.run_doit("--continue", "build:bad", "build:demo")
    assert result.exit_code != 0
    assert {"test:bad", "package:demo"} <= set(result.steps)


def test_json_reporter_reports_step_results(built):
    built.edit_source("README", "demo", "edited")
    report = json.loads(built.check_doit("--reporter", "json", "build:demo").output)
    results = {task["name"]: task["result"] for task in report["tasks"]}
    assert (results["configure:demo"], results["package:demo"]) == ("up-to-date", "success")


def test_user_task_can_depend_on_package_archive(built):
    (archive,) = built.digest_artifacts()
    task_definition = f"{{'file_dep': ['dist/{archive}'], 'actions': ['echo ran >> uploads']}}"
    built.write_file("dodo.py", f"{DODO_SOURCE}def task_test():\n    return {task_definition}\n")
    for _ in range(2):
        built.check_doit("test")
    built.edit_source("README", "demo", "edited")
    assert built.check_doit("test").steps[-2:] == ["package:demo", "test"]
    assert (built.root / "uploads").read_text() == "ran\nran\n"


def test_loader_entry_point_works_without_dodo_file(project):
    (project.root / "dodo.py").unlink()
    project.write_file("pyproject.toml", '[tool.doit]\nloader = "mlbuild"\n')
    project.run_build()
    assert project.run_packaged_program() == "1 2"


def test_init_preserves_existing_files_and_suggests_recipe_name(project):
    project.write_file("configs/example.yaml", "mine")
    assert "Did not overwrite configs/example.yaml" in project.run_cli("init", "example").stdout
    assert (project.root / "configs/example.yaml").read_text() == "mine"
    assert "Did you mean 'onnxruntime'?" in project.run_cli("init", "onxruntime").stderr


def test_list_shows_every_shipped_package(project):
    project.run_cli("init")
    expected_packages = """
        onnxruntime onnxruntime-cuda onnxruntime-tensorrt python-onnxruntime
        onnxruntime-1.15 onnxruntime-1.15-cuda onnxruntime-1.15-tensorrt python-onnxruntime-1.15
        mxnet mxnet-cuda mxnet-mkl mxnet-mkl-cuda mxnet2 mxnet2-devel mxnet2-python3
        tensorflow-computecpp python-tensorflow-computecpp tflite-android-v8a tflite-android-v8.2a
        tflite-v8a tflite-v8.2a lightgbm lightgbm-cuda example example-cuda python-example demo
    """
    task_names = project.check_doit("list", "--quiet").output.split()
    assert {name[6:] for name in task_names if name.startswith("build:")} == set(
        expected_packages.split()
    )


@pytest.mark.skipif(
    not all(map(shutil.which, ["nvcc", "cuobjdump"])), reason="needs the CUDA toolkit"
)
def test_example_cuda_package_builds_with_device_code(project):
    project.run_cli("init", "example")
    result = project.check_doit("build:example-cuda", "cuda=true", "toolchain=system")
    assert result.steps[-1] == "test:example-cuda"
    assert project.read_members("example-cuda").keys() == {"lib/libtinynn_cuda.so"}


def test_plugin_installed_from_wheel_initializes_and_builds_example(tmp_path):
    site_directory = tmp_path / "site"
    pip_command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run(
        [*pip_command, "--target", site_directory, REPOSITORY_ROOT], check=True, capture_output=True
    )
    project = Project(tmp_path / "project", tmp_path / "cache")
    (project.root / "dodo.py").unlink()
    project.env["PYTHONPATH"] = f"{site_directory}:{sysconfig.get_path('purelib')}"
    subprocess.run(
        [site_directory / "bin/doit-mlbuild", "init"], cwd=project.root, env=project.env, check=True
    )
    assert (site_directory / "doit_mlbuild/shipped/configs/onnxruntime.lock").exists()
    result = project.check_doit("build:example", "build:python-example")
    assert {"test:example", "test:python-example"} <= set(result.steps)
    assert sorted(name.split("-1")[0] for name in project.digest_artifacts()) == [
        *("example", "python-example", "tinynn")
    ]
    assert project.check_doit("build:example", "build:python-example").steps == []


def test_build_completes_after_stdout_is_closed(project):
    process = project.start_doit("build:demo")
    process.stdout.close()
    assert process.wait() == 0
    assert project.run_packaged_program() == "1 2"


def test_downloads_and_package_tests_run_concurrently(project, server):
    server.files = {"/demo.tar.gz": create_tar(project.upstream), "/extra": b"some bytes"}
    server.faults = ["stall"]
    # Each package test blocks until the other has started, so serial execution deadlocks.
    barrier_script = f"touch {project.root}/%s; until [ -e {project.root}/%s ]; do sleep 0.01; done"
    test_scripts = {
        name: json.dumps(barrier_script % (name, other_name)) for name, other_name in ("ab", "ba")
    }
    project.update_recipe(
        sources=f"- url: {server.url}/demo.tar.gz\n- url: {server.url}/extra",
        packages=f"a: {{files: bin, test: {test_scripts['a']}}}\n"
        f"b: {{files: share, test: {test_scripts['b']}}}",
    )
    process = project.start_doit("build")
    wait_until(lambda: len(server.requests) == 2, timeout=30)
    server.resume_event.set()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 0, output
