"""A stand-in for MXNet 2: a single-file library, and the lines that the fixups match."""

from standins.mxnet import INIT_PY, SETUP_PY, MXNetProject, create_github_repository

# The build fails unless the recipe's fixups are applied.
CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.13)
project(mxnet C)
list(APPEND CMAKE_MODULE_PATH ${CMAKE_SOURCE_DIR}/cmake/Modules)
function(load_onednn)
  add_subdirectory(3rdparty/onednn)
endfunction()
load_onednn()
set_target_properties(dnnl PROPERTIES FOLDER other)
set(GTEST_ROOT 3rdparty/googletest)
set(GTEST_INCLUDE_DIR ${GTEST_ROOT}/include)
add_subdirectory(${GTEST_ROOT})
set_target_properties(gtest PROPERTIES FOLDER other)
set_target_properties(gtest_main PROPERTIES FOLDER other)
add_library(mxnet SHARED src/answer.c)
target_include_directories(mxnet PRIVATE include)
target_compile_options(mxnet PRIVATE -Werror)
add_custom_command(TARGET mxnet POST_BUILD
  COMMAND false
  COMMAND false)
install(DIRECTORY 3rdparty/dmlc-core/include/ DESTINATION include)
add_subdirectory(tests)
"""
_LIBINFO = "#define MXNET_USE_INT64_TENSOR_SIZE MSHADOW_INT64_TENSOR_SIZE\n"
_SOURCE = """\
#include "dlpack/dlpack.h"
#include "mxnet/libinfo.h"
int answer(void) { return DLPACK + MXNET_USE_INT64_TENSOR_SIZE; }
"""
PATCHES = {
    f"mxnet-{name}.patch": f"--- src/{name}.h\n+++ src/{name}.h\n@@ -1 +1 @@\n-old\n+new\n"
    for name in ("gcc11", "cuda11")
}
REMOVED_SUBMODULES = ("dmlc-core", "googletest", "nvidia_cub", "onednn", "openmp")


def create_repositories(origins):
    """Create all repositories under `origins`, and return the commit that replaces the spec's."""
    submodules = {
        f"3rdparty/{name}": create_github_repository(origins, f"others/{name}")
        for name in REMOVED_SUBMODULES
    }
    header = {"include/dlpack/dlpack.h": "#define DLPACK 2\n"}
    submodules["3rdparty/dlpack"] = create_github_repository(origins, "dmlc/dlpack", header)
    files = {
        **dict.fromkeys(["CONTRIBUTORS.md", "LICENSE", "README.md"], "text\n"),
        "CMakeLists.txt": CMAKE_LISTS,
        "cmake/Modules/FindDNNL.cmake": "",
        "cmake/Modules/FindOpenBLAS.cmake": "find_library(OpenBLAS_LIB libopenblas.a)\n",
        "include/dlpack": "->../3rdparty/dlpack/include/dlpack",
        "include/dmlc": "->../3rdparty/dmlc-core/include/dmlc",
        "include/mxnet/libinfo.h": _LIBINFO,
        "include/mxnet/runtime/object.h": "",
        "include/onednn/dnnl.h": "->../../3rdparty/onednn/include/dnnl.h",
        "python/mxnet/__init__.py": INIT_PY,
        "python/mxnet/tool.py": "#!/usr/bin/env python3\n",
        "python/setup.py": SETUP_PY.replace("VERSION", "2.0.0"),
        "src/answer.c": _SOURCE,
        "src/cuda11.h": "old\n",
        "src/gcc11.h": "old\n",
    }
    superproject, _ = create_github_repository(origins, "apache/incubator-mxnet", files, submodules)
    commit = superproject.head
    superproject.commit({"src/answer.c": "#error a later commit\n"})
    return commit


def create_project(directory):
    project = MXNetProject(directory, "mxnet2")
    project.edit_recipe("commit: 98e6b36", f"commit: '{create_repositories(project.origins)[:7]}'")
    for name, text in PATCHES.items():
        project.write_file(f"patches/mxnet2/{name}", text)
    return project
