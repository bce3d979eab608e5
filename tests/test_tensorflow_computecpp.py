"""The ComputeCpp recipe on a stand-in. Expected values come from running makepkg on it."""

import sys

import pytest

from standins import tensorflow_computecpp as standin

PACKAGE = "tensorflow-computecpp"
BUILD_TASKS = (f"build:{PACKAGE}", f"build:python-{PACKAGE}")
ENABLED_VARIABLES = (
    "USE_DEFAULT_PYTHON_LIB_PATH TF_NEED_COMPUTECPP TF_NEED_OPENCL TF_NEED_OPENCL_SYCL"
)
DISABLED_VARIABLES = """
    TF_CUDA_CLANG TF_DOWNLOAD_CLANG TF_ENABLE_XLA TF_NEED_CUDA TF_NEED_GCP TF_NEED_GDR TF_NEED_HDFS
    TF_NEED_JEMALLOC TF_NEED_KAFKA TF_NEED_MPI TF_NEED_S3 TF_NEED_TENSORRT TF_NEED_VERBS
    TF_SET_ANDROID_WORKSPACE TF_USE_DOUBLE_SYCL TF_USE_HALF_SYCL
"""
# The recipe sets these variables, but the PKGBUILD does not.
EXTRA_VARIABLES = {"TF_SYCL_USE_DOUBLE": "0", "TF_SYCL_USE_HALF": "0"}


@pytest.fixture
def project(tmp_path):
    return standin.create_project(tmp_path)


def test_build_matches_pkgbuild(project, bazel, tmp_path):
    toolkit = tmp_path / "computecpp"
    project.check_doit(*BUILD_TASKS, f"computecpp={toolkit}")

    patched_text = (project.root / f"work/{PACKAGE}/src/tensorflow/workspace.bzl").read_text()
    assert patched_text.splitlines()[1:] == [f"# {name}" for name in standin.PATCHES]
    assert project.read_configure_environment(PACKAGE) == {
        **dict.fromkeys(ENABLED_VARIABLES.split(), "1"),
        **dict.fromkeys(DISABLED_VARIABLES.split(), "0"),
        **EXTRA_VARIABLES,
        "CC_OPT_FLAGS": "-march=native -mfpmath=sse -O2 -pipe",
        "COMPUTE": ":0",
        "COMPUTECPP_TOOLKIT_PATH": str(toolkit),
        "PYTHON_BIN_PATH": sys.executable,
        "TF_SYCL_BITCODE_TARGET": "spir64",
    }
    assert project.get_bazel_arguments() == [
        *("-c", "opt", "--config=sycl"),
        "//tensorflow:libtensorflow.so",
        "//tensorflow/tools/pip_package:build_pip_package",
    ]

    # libtensorflow_framework.so and tflite_convert are built as runfiles, not as explicit targets.
    library_members = project.read_members(PACKAGE)
    assert sorted(library_members) == [
        "include/tensorflow/c/c_api.h",
        "lib/libtensorflow.so",
        "lib/libtensorflow_framework.so",
        "lib/pkgconfig/tensorflow.pc",
        f"share/licenses/{PACKAGE}/LICENSE",
    ]
    assert b"for spir64" in library_members["lib/libtensorflow_framework.so"]
    assert library_members["lib/pkgconfig/tensorflow.pc"] == b"prefix=/usr\nVersion: 1.9\n"
    site_packages = "lib/python{}.{}/site-packages".format(*sys.version_info)
    assert [
        path for path in project.list_members(f"python-{PACKAGE}") if ".dist-info/" not in path
    ] == [
        "bin/saved_model_cli",
        f"{site_packages}/tensorflow/__init__.py",
        f"{site_packages}/tensorflow/aux-bin/tflite_convert",
        f"{site_packages}/tensorflow/libtensorflow_framework.so",
        f"share/licenses/python-{PACKAGE}/LICENSE",
    ]
    assert project.check_doit(*BUILD_TASKS, f"computecpp={toolkit}").steps == []

    source = project.root / f"work/{PACKAGE}/src/tensorflow/framework.c"
    source.write_text(source.read_text().replace('"for "', '"edited for "'))
    assert "configure" not in project.check_doit(*BUILD_TASKS, f"computecpp={toolkit}").step_kinds
    assert b"edited" in project.read_members(PACKAGE)["lib/libtensorflow_framework.so"]
    wheel_library = project.read_members(f"python-{PACKAGE}")[
        f"{site_packages}/tensorflow/libtensorflow_framework.so"
    ]
    assert b"edited" in wheel_library


@pytest.mark.parametrize("missing_file", ["lib/libComputeCpp.so", "bin/computecpp_info"])
def test_incomplete_computecpp_toolkit_is_reported_before_configure(
    project, tmp_path, missing_file
):
    (tmp_path / "computecpp" / missing_file).unlink()
    result = project.run_doit(*BUILD_TASKS, f"computecpp={tmp_path}/computecpp")
    assert result.exit_code
    assert "computecpp=PATH" in result.output
    assert "configure" not in result.step_kinds
