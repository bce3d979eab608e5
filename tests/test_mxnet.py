"""configs/mxnet.yaml on a stand-in. Expected values come from running its PKGBUILD on it."""

import importlib.util
import shutil

import pytest

from shipped import ShippedProject
from standins import mxnet
from standins.mxnet import BACKPORTED_FILE, SITE_PACKAGES

CBLAS_DEFINES = {"USE_BLAS": "blas", "USE_MKLDNN": "OFF"}
MKL_DEFINES = {"USE_BLAS": "mkl", "USE_MKL_IF_AVAILABLE": "ON"}
CUDA_DEFINES = {
    "USE_NCCL": "ON",
    "MXNET_CUDA_ARCH": "5.0;6.0;7.0;7.5;8.0",
    "CMAKE_CUDA_ARCHITECTURES": "OFF",
}
CBLAS_LINES = """\
list(APPEND mshadow_LINKER_LIBS -lcblas -fopenmp)
add_definitions("-DMSHADOW_USE_MKL=0")
add_definitions("-DMSHADOW_USE_CBLAS=1")
"""
COMMON_DEPENDS = "double-conversion, hdf5, libjpeg-turbo, python-numpy, python-requests, opencv"
# 300 from the backported file, 20 from MXNet's own dmlc-core, 1 from the deepest submodule.
EXPECTED_RETURN_VALUE = 321


@pytest.fixture
def project(tmp_path):
    return mxnet.create_project(tmp_path)


@pytest.mark.parametrize(
    ("variant", "defines", "config", "appended", "depends"),
    [
        ("mxnet", CBLAS_DEFINES, "cpu", CBLAS_LINES, "cblas, lapack"),
        (
            "mxnet-cuda",
            CBLAS_DEFINES | CUDA_DEFINES,
            "cu102",
            CBLAS_LINES,
            "cblas, lapack, cuda, cudnn, nccl",
        ),
        ("mxnet-mkl", MKL_DEFINES, "cpu", "", "intel-mkl, onednn"),
        (
            "mxnet-mkl-cuda",
            MKL_DEFINES | CUDA_DEFINES,
            "cu102",
            "",
            "intel-mkl, onednn, cuda, cudnn, nccl",
        ),
    ],
    ids=["mxnet", "cuda", "mkl", "mkl-cuda"],
)
def test_variant_matches_pkgbuild(project, variant, defines, config, appended, depends):
    args = [f"build:{variant}", f"cuda_home={project.cuda_home}"]
    project.check_doit(*args)

    src = project.root / "work" / variant / "src"
    distribution_config = (src / f"config/distribution/linux_{config}.cmake").read_text()
    assert (src / "config.cmake").read_text() == distribution_config + appended
    common_defines = {"CMAKE_BUILD_TYPE": "", "CMAKE_INSTALL_PREFIX": "/usr"}
    assert project.get_recipe_defines() == common_defines | defines
    environment = project.get_cmake_environment()
    assert ("MKLROOT" in environment) == ("mkl" in variant)
    if "cuda" in variant:
        assert environment["CUDACXX"] == f"{project.cuda_home}/bin/nvcc"
        assert environment["PATH"].startswith(f"{project.cuda_home}/bin:")
        assert (environment["CC"], environment["CXX"]) == ("gcc", "g++")

    assert project.list_installed_files(variant) == [
        "bin/im2rec",
        "include/dlpack/dlpack.h",
        "include/dmlc/base.h",
        "include/mxnet/c_api.h",
        "lib/libmxnet.so",
        f"{SITE_PACKAGES}/mxnet/__init__.py",
        f"{SITE_PACKAGES}/mxnet/_cy3/__init__.py",
        f"{SITE_PACKAGES}/mxnet/libmxnet.so -> ../../../libmxnet.so",
        f"share/licenses/{variant}/LICENSE",
    ]
    assert project.call_packaged_library(variant) == EXPECTED_RETURN_VALUE
    metadata = project.get_metadata(variant, *args[1:])
    assert metadata["version"] == "1.7.0-2"
    assert metadata["depends"] == f"{COMMON_DEPENDS}, {depends}"
    assert metadata["optional depends"].startswith("python-graphviz")
    replaced_package = None if variant == "mxnet" else "mxnet"
    assert metadata.get("provides") == replaced_package
    assert metadata.get("conflicts") == replaced_package

    # The MKL variants create in-source outputs, which must not count as local modifications.
    assert project.check_doit(*args).steps == []


def test_source_tree_contains_submodules_and_backported_file(project):
    shutil.rmtree(project.get_origin_path("https://github.com/NVlabs/cub"))  # a fetch now fails
    project.check_doit("source:mxnet")
    src = project.root / "work/mxnet/src"
    assert not (src / "3rdparty/nvidia_cub").exists()
    onnx = src / "3rdparty/onnx-tensorrt/third_party/onnx"
    assert (onnx / "third_party/pybind11/tools/clang/deepest.h").exists()
    assert "20" in (src / "include/dmlc/base.h").read_text()
    assert "10" in (src / "3rdparty/tvm/3rdparty/dmlc-core/include/dmlc/base.h").read_text()
    assert "300" in (src / BACKPORTED_FILE).read_text()
    assert (src / "LICENSE").read_text() == "the license at the tag\n"
    assert (src / "R-package/DESCRIPTION").exists()  # marked export-ignore


def test_deleted_work_directory_is_rebuilt_without_origins(project):
    project.check_doit("build:mxnet")
    expected_digests = project.digest_artifacts()
    for directory in (project.origins, project.root / "work", project.root / "dist"):
        shutil.rmtree(directory)
    assert "compile:mxnet" in project.check_doit("build:mxnet", "package_cache=false").steps
    assert project.digest_artifacts() == expected_digests


def test_cuda_architectures_accept_comma_separator(project):
    project.check_doit(
        "configure:mxnet-cuda", f"cuda_home={project.cuda_home}", "mxnet_cuda_arch=7.5,8.6"
    )
    assert project.get_recipe_defines()["MXNET_CUDA_ARCH"] == "7.5;8.6"


def test_list_requires_no_options_or_sources(tmp_path):
    task_names = ShippedProject(tmp_path, "mxnet").check_doit("list", "--quiet").output.split()
    targets = [name for name in task_names if name.startswith("build:")]
    assert targets == [f"build:mxnet{suffix}" for suffix in ("", "-cuda", "-mkl", "-mkl-cuda")]


@pytest.mark.skipif(bool(importlib.util.find_spec("Cython")), reason="Cython is installed")
def test_missing_cython_is_reported(tmp_path):
    assert "Install Cython" in ShippedProject(tmp_path, "mxnet").run_expecting_failure(
        "toolchain:mxnet"
    )
