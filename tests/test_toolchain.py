"""System tools, conda packages from a local channel, and CUDA architectures."""

import json
import os
import shutil
import sys

import pytest
import yaml

from doit_mlbuild.toolchain.conda import PLATFORM
from harness import compute_sha256, create_tar

FAKE_NVCC = """\
#!/bin/sh
case "$*" in
    --list-gpu-code) echo sm_80; echo sm_90 ;;
    *compute_35*) echo "nvcc fatal : Unsupported gpu architecture 'compute_35'"; exit 1 ;;
esac
"""
RECORD_ARCHITECTURES_CMAKE = (
    'file(WRITE ${CMAKE_BINARY_DIR}/architectures.txt "${CMAKE_CUDA_ARCHITECTURES}")\n'
)


def test_all_missing_tools_are_reported_before_any_step_runs(project):
    tool_directory = project.write_file("../bin/.keep", "").parent
    for name in ("cc", "bash", "git"):
        (tool_directory / name).symlink_to(shutil.which(name))
    project.env["PATH"] = str(tool_directory)
    project.update_recipe(
        toolchain="conda: [anything]\ntools: [protoc]",
        prepare="- {sed: s/a/b/, files: README}",
    )
    output = project.run_expecting_failure("build:demo", "toolchain=system", "ccache=true")
    assert "missing tools: c++, ccache, cmake, ninja, protoc, sed\n" in output
    assert not (project.root / "work").exists()


def write_channel(channel, versions):
    """Write a conda channel to the directory `channel`, with each (name, version) in `versions`.

    The `flavor` package sets CFLAGS on activation, and `strace` and `python` wrap the installed
    programs. All other packages are empty.
    """
    packages = {}
    for name, version in [("cmake", "1"), ("ninja", "1"), ("ccache", "1"), *versions]:
        index = {"name": name, "version": version, "build": "h0", "build_number": 0, "depends": []}
        index["subdir"] = PLATFORM
        script = f"export CFLAGS='-O2 -DVALUE={version}' CPPFLAGS='-DNDEBUG -O2'\n"
        contents = {"etc/conda/activate.d/flavor.sh": script, "flavor.h": ""}
        tracer = {"text": f'#!/bin/sh\nexec {shutil.which("strace")} "$@"\n', "mode": 0o755}
        tag = f"py{version.replace('.', '')}"
        python = {"text": f'#!/bin/sh\nTAG={tag} exec {sys.executable} "$@"\n', "mode": 0o755}
        programs = {"strace": {"bin/strace": tracer}, "python": {"bin/python": python}}
        files = {"flavor": contents, **programs}.get(name, {})
        paths = [{"_path": path, "path_type": "hardlink"} for path in files]
        files["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
        content = create_tar(files | {"info/index.json": json.dumps(index)}, "", "bz2")
        (channel / PLATFORM).mkdir(parents=True, exist_ok=True)
        (channel / PLATFORM / f"{name}-{version}-h0.tar.bz2").write_bytes(content)
        packages[f"{name}-{version}-h0.tar.bz2"] = index | {"sha256": compute_sha256(content)}
    (channel / "noarch").mkdir(exist_ok=True)
    (channel / "noarch/repodata.json").write_text('{"packages": {}}')
    (channel / PLATFORM / "repodata.json").write_text(json.dumps({"packages": packages}))


def test_fetch_installs_tracer_when_the_one_on_path_is_too_old(project, tmp_path):
    write_channel(tmp_path / "channel", [("strace", "6")])
    old_tracer = project.write_file("../bin/strace", "#!/bin/sh\nexit 1\n", executable=True)
    project.env["PATH"] = f"{old_tracer.parent}:{project.env['PATH']}"
    project.check_doit("fetch:demo", f"conda_channel={(tmp_path / 'channel').as_uri()}")
    assert "cannot trace" not in project.run_build("offline=true").output
    assert project.run_build("offline=true").executed_tasks == []
    assert not (project.root / "configs/demo.lock").exists()


def test_conda_toolchain_is_activated_pinned_and_tracked(project, tmp_path):
    channel = tmp_path / "channel"
    write_channel(channel, [("flavor", "7")])
    project.write_file("pyproject.toml", f"[tool.mlbuild]\nconda_channel = '{channel.as_uri()}'\n")
    project.publish_release({"src/a.c": "int a(void) { return VALUE + EXTRA; }\n"})
    project.update_recipe(toolchain="conda: [flavor]", build="env: {CFLAGS: -DEXTRA=10}\ncmake: {}")
    project.run_build()
    lockfile = project.root / "configs/demo.lock"
    assert project.run_packaged_program() == "17 2"
    assert "flavor=7=h0" in lockfile.read_text()
    assert "channel" not in lockfile.read_text()
    assert project.run_build().steps == []

    write_channel(channel, [("flavor", "7"), ("flavor", "8")])
    shutil.rmtree(tmp_path / "cache/toolchains")
    assert project.run_build().step_kinds == ["toolchain"]
    lockfile.unlink()
    project.run_build()
    assert project.run_packaged_program() == "18 2"

    project.update_recipe(toolchain="conda: [absent]")
    assert (
        f"{project.find_recipe_line('absent')} cannot solve the toolchain"
        in project.run_expecting_failure()
    )


def test_hard_linking_toolchain_file_during_build_causes_no_rebuild(project, tmp_path):
    write_channel(tmp_path / "channel", [("flavor", "7")])
    header = "$ENV{CONDA_PREFIX}/flavor.h"
    project.allow_writes()
    project.publish_release(
        cmake=f"target_compile_options(demo PRIVATE -include {header})\n"
        f"add_custom_command(TARGET demo PRE_LINK COMMAND ln {header} {tmp_path}/shared.h)\n"
    )
    project.update_recipe(toolchain="conda: [flavor]")
    project.run_build(f"conda_channel={(tmp_path / 'channel').as_uri()}")
    assert (tmp_path / "shared.h").exists()
    assert project.run_build("offline=true").executed_tasks == []


def test_locked_toolchain_installs_without_index_and_update_names_what_moved(project, tmp_path):
    channel, lockfile = tmp_path / "channel", project.root / "configs/demo.lock"
    write_channel(channel, [("flavor", "7")])
    project.write_file("pyproject.toml", f"[tool.mlbuild]\nconda_channel = '{channel.as_uri()}'\n")
    project.update_recipe(toolchain="conda: [flavor]")
    project.check_doit("toolchain:demo")
    pinned = yaml.safe_load(lockfile.read_text())
    assert f"conda {PLATFORM}/flavor-7-h0.tar.bz2" in pinned["sources"]

    (channel / PLATFORM / "repodata.json").unlink()
    for contents in ({"format": 1, "toolchains": pinned["toolchains"]}, pinned):
        lockfile.write_text(yaml.safe_dump(contents))
        shutil.rmtree(tmp_path / "cache")
        assert project.check_doit("toolchain:demo").steps == ["toolchain:demo"]
    (channel / PLATFORM / "flavor-7-h0.tar.bz2").write_text("replaced")
    shutil.rmtree(tmp_path / "cache")
    assert "wrong checksum" in project.run_expecting_failure("toolchain:demo")

    write_channel(channel, [("flavor", "8")])
    assert "Left as pinned: toolchain" in project.check_doit("update:demo").output
    assert (
        "flavor moved from 7=h0 to 8=h0"
        in project.check_doit("update:demo", "name=toolchain").output
    )
    assert "flavor-7" not in lockfile.read_text()


@pytest.mark.parametrize(
    "build",
    [
        "cmake: {defines: {CMAKE_BUILD_TYPE: Debug}}",
        "env: {CFLAGS: -O0}\nscript: {run: $CC $CFLAGS $CPPFLAGS -c src/a.c}",
        "make: {args: [CFLAGS=-g -O0 -DVALUE], targets: src/a.o, install: []}",
    ],
)
def test_debug_build_drops_the_toolchain_release_flags(project, tmp_path, build):
    write_channel(tmp_path / "channel", [("flavor", "7"), ("make", "1")])
    source = "#if __OPTIMIZE__ || NDEBUG\n#error\n#endif\nint a(void) { return VALUE; }\n"
    project.publish_release({"src/a.c": source})
    project.update_recipe(toolchain="conda: [flavor]", build=build)
    channel = f"conda_channel={(tmp_path / 'channel').as_uri()}"
    assert "compile:demo" in project.check_doit("compile:demo", channel).steps


def test_variants_build_one_wheel_for_each_python_version(project, tmp_path):
    write_channel(tmp_path / "channel", [("python", "3.10"), ("python", "3.14")])
    options = "{'bdist_wheel': {'python_tag': os.environ['TAG']}}"
    setup = f"import os, setuptools as s; s.setup(name='demo', version='1', options={options})"
    project.publish_release({"python/setup.py": setup})
    project.update_recipe(
        options="python_version: 3.10",
        variants="old: {python_version: 3.10}\nnew: {python_version: 3.14}",
        toolchain='conda: ["python=${{ python_version }}"]',
        build="script: ':'",
        wheel="from: python",
        packages=None,
    )
    project.check_doit("build:old", "build:new", f"conda_channel={(tmp_path / 'channel').as_uri()}")
    wheels = sorted(f"{path.parent.name}/{path.name}" for path in project.root.glob("dist/*/*.whl"))
    assert wheels == ["new/demo-1-py314-none-any.whl", "old/demo-1-py310-none-any.whl"]


@pytest.fixture
def cuda_project(project):
    tool_directory = project.write_file("../bin/nvcc", FAKE_NVCC, executable=True).parent
    project.write_file("../bin/nvidia-smi", "#!/bin/sh\nexit 9\n", executable=True)
    project.env["PATH"] = f"{tool_directory}:{os.environ['PATH']}"
    project.publish_release(cmake=RECORD_ARCHITECTURES_CMAKE)
    project.update_recipe(
        options="cuda_arch: native",
        build="cuda: {architectures: '${{ cuda_arch }}', without_gpu: 90}\ncmake: {}",
    )
    return project


def configure_architectures(project, *args):
    project.check_doit("configure:demo", *args)
    return (project.build_dir / "architectures.txt").read_text()


def test_cuda_architectures_come_from_gpu_fallback_or_option(cuda_project):
    assert configure_architectures(cuda_project) == "90"
    cuda_project.write_file("../bin/nvidia-smi", "#!/bin/sh\nprintf '8.6\\n12.0\\n8.6\\n'\n")
    assert configure_architectures(cuda_project) == "120;86"
    assert configure_architectures(cuda_project, "cuda_arch=8.0,sm_90a 75-real") == "75-real;80;90a"


def test_cuda_architecture_is_validated_before_configure(cuda_project):
    output = cuda_project.run_expecting_failure("build:demo", "cuda_arch=35")
    assert "Unsupported gpu architecture" in output
    assert "This nvcc lists: sm_80 sm_90" in output
    assert not cuda_project.build_dir.exists()
    assert "'hopper' is not a CUDA architecture" in cuda_project.run_expecting_failure(
        "build", "cuda_arch=hopper"
    )


@pytest.mark.parametrize("trace", ["true", "false"])
def test_file_read_by_compiler_wrapper_recompiles_despite_ccache(project, trace):
    options = project.write_file("../options.txt", "-DVALUE=3").resolve()
    script = f'#!/bin/sh\nexec cc $(cat {options}) "$@"\n'
    compiler = project.write_file("../wrapper", script, executable=True).resolve()
    project.publish_release({"src/a.c": "int a(void) { return VALUE; }\n"})
    project.update_recipe(build=f"env: {{CC: {compiler}}}\ncmake: {{}}")
    project.run_build("ccache=true", f"trace={trace}")
    assert project.run_build("ccache=true", f"trace={trace}").compiled_sources == []
    options.write_text("-DVALUE=4")
    project.run_build("ccache=true", f"trace={trace}")
    assert project.run_packaged_program() == "4 2"
