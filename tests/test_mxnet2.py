"""configs/mxnet2.yaml on a stand-in. Expected values come from running its RPM spec on it."""

import os
import shutil
import zipfile

import pytest

from shipped import ShippedProject
from standins import mxnet2
from standins.mxnet import SITE_PACKAGES

COMMON_DEFINES = {
    "CMAKE_BUILD_TYPE": "RelWithDebInfo",
    "CMAKE_INSTALL_PREFIX": "/usr",
    "CMAKE_SKIP_RPATH": "ON",
    "BUILD_CPP_EXAMPLES": "OFF",
    "GTEST_ROOT": "/usr/include/gtest",
    "USE_BLAS": "Open",
    **dict.fromkeys(["USE_ONEDNN", "USE_OPENCV", "USE_OPENMP"], "ON"),
    **dict.fromkeys(["USE_GPERFTOOLS", "USE_JEMALLOC", "USE_LIBJPEG_TURBO"], "OFF"),
    "USE_INT64_TENSOR_SIZE": "OFF",
}
X86_DEFINES = {"USE_SSE": "ON", "USE_F16C": "ON", "CMAKE_C_FLAGS": "-mf16c"}
NON_X86_DEFINES = {"USE_SSE": "OFF", "USE_F16C": "OFF"}
CUDA_DEFINES = {
    **dict.fromkeys(["USE_CUDA", "USE_CUDNN", "USE_NCCL", "USE_FATBIN_COMPRESSION"], "ON"),
    "CUDA_PROPAGATE_HOST_FLAGS": "OFF",
    "CMAKE_CUDA_FLAGS": "--compiler-options -fPIC -Wno-deprecated-gpu-targets",
    "MXNET_CUDA_ARCH": "3.5+PTX 5.2 6.1 7.5 8.6",
    "CMAKE_CUDA_ARCHITECTURES": "OFF",
}
PINNED_DEPENDENCY = "mxnet2=2.0.0.alpha.rc3-20210913.git98e6b36"
CUDA_DEPENDS = (
    "cuda-cudart-11-4, cuda-nvrtc-11-4, libcublas-11-4, libcufft-11-4, libcurand-11-4, "
    "libcusparse-11-4, libcusolver-11-4"
)
PREPARED_CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.13)
project(mxnet C)
list(APPEND CMAKE_MODULE_PATH ${CMAKE_SOURCE_DIR}/cmake/Modules)
function(load_onednn)
  find_package(DNNL REQUIRED)
endfunction()
find_package(DNNL REQUIRED)
set(GTEST_INCLUDE_DIR ${GTEST_ROOT})
add_library(mxnet SHARED src/answer.c)
target_include_directories(mxnet PRIVATE include)
install(DIRECTORY 3rdparty/dmlc-core/include/ DESTINATION include)
#add_subdirectory(tests)
set_target_properties(mxnet PROPERTIES SOVERSION 2)
"""


@pytest.fixture
def project(tmp_path):
    return mxnet2.create_project(tmp_path)


def mock_processor(project, name):
    """Make os.uname() report the machine `name` in doit only; builds do not inherit PYTHONPATH."""
    uname = (*os.uname()[:4], name)
    path = project.write_file(
        "../site/sitecustomize.py", f"import os\nos.uname = lambda: os.uname_result({uname})\n"
    )
    project.env["PYTHONPATH"] = str(path.parent)


def test_source_tree_matches_spec(project):
    shutil.rmtree(project.get_origin_path("https://github.com/others"))  # a fetch now fails
    project.check_doit("source:mxnet2")
    src = project.root / "work/mxnet2/src"
    assert os.listdir(src / "3rdparty") == ["dlpack"]
    assert sorted(os.listdir(src / "include")) == ["dlpack", "dmlc", "mxnet"]
    assert (src / "CMakeLists.txt").read_text() == PREPARED_CMAKE_LISTS
    assert "libopenblaso.so" in (src / "cmake/Modules/FindOpenBLAS.cmake").read_text()
    assert "['graphviz>=0.8.1']" in (src / "python/setup.py").read_text()
    assert (src / "include/mxnet/libinfo.h").read_text().endswith("TENSOR_SIZE 0\n")
    assert (src / "src/gcc11.h").read_text() == (src / "src/cuda11.h").read_text() == "new\n"


def test_cuda_build_matches_spec(project):
    mock_processor(project, "x86_64")
    project.check_doit("build", f"cuda_home={project.cuda_home}", "cuda_host_compiler=gcc")

    assert project.get_recipe_defines() == COMMON_DEFINES | X86_DEFINES | CUDA_DEFINES
    assert "-Wno-dev" in project.get_cmake_arguments()
    environment = project.get_cmake_environment()
    assert environment["CUDACXX"] == f"{project.cuda_home}/bin/nvcc"
    assert environment["CUDAHOSTCXX"] == "gcc"
    assert environment["LD_LIBRARY_PATH"] == f"{project.cuda_home}/lib64"

    assert project.list_installed_files("mxnet2") == [
        "lib/libmxnet.so -> libmxnet.so.2",
        "lib/libmxnet.so.2",
        "share/doc/mxnet2/CONTRIBUTORS.md",
        "share/doc/mxnet2/README.md",
        "share/licenses/mxnet2/LICENSE",
    ]
    headers = ["include/mxnet/libinfo.h", "include/mxnet/runtime/object.h"]
    assert project.list_installed_files("mxnet2-devel") == headers
    assert project.list_installed_files("mxnet2-python3") == [
        f"{SITE_PACKAGES}/mxnet/__init__.py",
        f"{SITE_PACKAGES}/mxnet/libmxnet.so -> ../../../libmxnet.so",
        f"{SITE_PACKAGES}/mxnet/tool.py",
    ]
    members = project.read_members("mxnet2-python3")
    for name in ("__init__.py", "tool.py"):
        assert members[f"{SITE_PACKAGES}/mxnet/{name}"].startswith(b"#!/usr/bin/python3\n")
    assert (
        b"Requires-Dist: graphviz>=0.8.1\n"
        in members[f"{SITE_PACKAGES}/mxnet-2.0.0.dist-info/METADATA"]
    )
    assert project.call_packaged_library("mxnet2", "mxnet2-python3") == 2

    assert project.get_metadata("mxnet2")["depends"] == CUDA_DEPENDS
    assert project.get_metadata("mxnet2-devel")["depends"] == PINNED_DEPENDENCY
    assert (
        project.get_metadata("mxnet2-python3")["depends"]
        == f"{PINNED_DEPENDENCY}, python3-graphviz"
    )


@pytest.mark.parametrize(
    ("processor", "defines"), [("i686", X86_DEFINES), ("aarch64", NON_X86_DEFINES)]
)
def test_sse_and_f16c_defines_depend_on_processor(project, processor, defines):
    mock_processor(project, processor)
    project.check_doit("configure:mxnet2", "cuda=false")
    assert project.get_recipe_defines() == COMMON_DEFINES | defines | {"USE_CUDA": "OFF"}
    assert "CUDACXX" not in project.get_cmake_environment()


def test_source_modification_updates_wheel_through_library_symlink(project):
    project.check_doit("build:mxnet2-python3", "cuda=false")
    source = project.root / "work/mxnet2/src/src/answer.c"
    source.write_text(source.read_text().replace("DLPACK +", "DLPACK + 5 +"))
    project.check_doit("build:mxnet2-python3", "cuda=false")
    assert project.call_packaged_library("mxnet2", "mxnet2-python3") == 7
    with zipfile.ZipFile(next(project.root.glob("dist/*.whl"))) as wheel:
        bundled_library = wheel.read("mxnet-2.0.0.data/data/mxnet/libmxnet.so")
    assert bundled_library == project.read_members("mxnet2")["lib/libmxnet.so.2"]


def test_missing_user_supplied_patches_are_reported_by_name(project):
    shutil.rmtree(project.root / "patches")
    output = project.run_expecting_failure("build:mxnet2", "cuda=false")
    assert all(f"patches/mxnet2/{name} does not exist" in output for name in mxnet2.PATCHES)
    project.check_doit("source:mxnet2", "compiler_patches=false")


def test_list_requires_no_options_patches_or_sources(tmp_path):
    task_names = ShippedProject(tmp_path, "mxnet2").check_doit("list", "--quiet").output.split()
    targets = [name for name in task_names if name.startswith("build:")]
    assert targets == ["build:mxnet2", "build:mxnet2-devel", "build:mxnet2-python3"]
