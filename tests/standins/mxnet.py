"""A stand-in for MXNet 1.7.0, and the helpers shared with the MXNet 2 stand-in."""

import ast
import re
import subprocess
import sys
import tarfile

import zstandard

from repositories import Repository
from shipped import ShippedProject, parse_defines

FIX_COMMIT = "78e31d66d19e385ca4ef73245ce79a47e375d8d1"
SITE_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
BACKPORTED_FILE = "src/operator/tensor/elemwise_binary_broadcast_op_basic.cc"

# As upstream, setup.py requires the built library and installs it as <prefix>/mxnet/libmxnet.so.
SETUP_PY = """\
import os, pathlib, sys, setuptools

here = pathlib.Path(__file__).resolve().parent
library = pathlib.Path(os.environ.get("MXNET_LIBRARY_PATH") or here.parent / "build/libmxnet.so")
assert library.is_file(), "no libmxnet.so"
packages = ["mxnet"]
if "--with-cython" in sys.argv:
    sys.argv.remove("--with-cython")
    packages += ["mxnet._cy3"]
setuptools.setup(
    name="mxnet",
    version="VERSION",
    packages=packages,
    data_files=[("mxnet", [str(library)])],
    install_requires=['graphviz<0.9.0,>=0.8.1'],
)
"""
INIT_PY = """\
#!/usr/bin/env python
import ctypes, os
answer = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libmxnet.so")).answer()
"""

# All sources are compiled as C, which skips CMake's C++ compiler detection.
_CMAKE_LISTS = f"""\
cmake_minimum_required(VERSION 3.20)
project(mxnet C)
include(config.cmake)
set_source_files_properties({BACKPORTED_FILE} PROPERTIES LANGUAGE C)
add_library(mxnet SHARED {BACKPORTED_FILE})
target_include_directories(mxnet PRIVATE include
  3rdparty/onnx-tensorrt/third_party/onnx/third_party/pybind11/tools/clang)
add_executable(im2rec tools/im2rec.c)
install(TARGETS mxnet DESTINATION lib)
install(DIRECTORY include/mxnet 3rdparty/dlpack/include/ 3rdparty/dmlc-core/include/
  DESTINATION include)

function(install_as)
  foreach(path ${{ARGN}})
    get_filename_component(directory ${{path}} DIRECTORY)
    get_filename_component(name ${{path}} NAME)
    install(FILES LICENSE DESTINATION ${{directory}} RENAME ${{name}})
  endforeach()
endfunction()
install_as(lib/libmxnet.a lib/cmake/dmlc/dmlc-config.cmake
  lib/libgomp.so lib/libiomp5.so lib/libomp.so include/omp.h)
if(USE_MKLDNN)
  install_as(lib/libdnnl.a include/dnnl.h include/mkldnn.h share/doc/dnnl/README)
  file(WRITE ${{CMAKE_BINARY_DIR}}/dnnl_config.h "")
  file(WRITE ${{CMAKE_BINARY_DIR}}/dnnl_version.h "")
  add_custom_command(TARGET mxnet POST_BUILD
    COMMAND ${{CMAKE_COMMAND}} -E copy
    ${{CMAKE_BINARY_DIR}}/dnnl_config.h ${{CMAKE_SOURCE_DIR}}/include/mkldnn/
    COMMAND ${{CMAKE_COMMAND}} -E copy
    ${{CMAKE_BINARY_DIR}}/dnnl_version.h ${{CMAKE_SOURCE_DIR}}/include/mkldnn/)
endif()
"""


def _render_config(cuda):
    """Return CMake cache defaults with USE_CUDA set to `cuda`. A -D argument overrides them."""
    values = {"CMAKE_BUILD_TYPE": "Distribution", "USE_CUDA": cuda, "USE_MKLDNN": "ON"}
    return "".join(f'set({name} {value} CACHE STRING "")\n' for name, value in values.items())


def _render_operator(return_value):
    includes = '#include "dmlc/base.h"\n#include "deepest.h"\n'
    return f"{includes}int answer(void) {{ return {return_value} + DMLC + DEEPEST; }}\n"


def create_github_repository(origins, name, files=None, submodules=None):
    """Create the stand-in for github.com/`name`, and return (repository, submodule URL)."""
    return Repository(
        origins / "github.com" / name, files, submodules
    ), f"https://github.com/{name}"


def create_repositories(origins):
    """Create all repositories under `origins`, and return the commit that replaces FIX_COMMIT."""
    clang, _ = create_github_repository(
        origins, "wjakob/clang-cindex-python3", {"deepest.h": "#define DEEPEST 1\n"}
    )
    relative_submodule = clang, "../../wjakob/clang-cindex-python3"
    onnx_submodules = {
        "third_party/benchmark": create_github_repository(origins, "google/benchmark.git"),
        "third_party/pybind11": create_github_repository(
            origins, "pybind/pybind11.git", None, {"tools/clang": relative_submodule}
        ),
    }
    tensorrt_submodules = {
        "third_party/onnx": create_github_repository(origins, "onnx/onnx", None, onnx_submodules)
    }
    dlpack = create_github_repository(origins, "dmlc/dlpack", {"include/dlpack/dlpack.h": ""})
    dmlc = create_github_repository(
        origins, "dmlc/dmlc-core", {"include/dmlc/base.h": "#define DMLC 10\n"}
    )
    rang = create_github_repository(origins, "agauniyal/rang")
    tvm_submodules = {"3rdparty/dlpack": dlpack, "3rdparty/dmlc-core": dmlc, "3rdparty/rang": rang}
    tvm = create_github_repository(origins, "dmlc/tvm", None, tvm_submodules)
    dmlc[0].commit({"include/dmlc/base.h": "#define DMLC 20\n"})  # MXNet's is newer than TVM's
    submodules = {
        "dlpack": dlpack,
        "dmlc-core": dmlc,
        "googletest": create_github_repository(origins, "google/googletest"),
        "mkldnn": create_github_repository(origins, "intel/mkl-dnn"),
        "nvidia_cub": create_github_repository(origins, "NVlabs/cub"),
        "onnx-tensorrt": create_github_repository(
            origins, "onnx/onnx-tensorrt", None, tensorrt_submodules
        ),
        "openmp": create_github_repository(origins, "llvm-mirror/openmp"),
        "ps-lite": create_github_repository(origins, "dmlc/ps-lite"),
        "tvm": tvm,
    }
    files = {
        ".gitattributes": "R-package/* export-ignore\n",
        "CMakeLists.txt": _CMAKE_LISTS,
        "LICENSE": "the license at the tag\n",
        "R-package/DESCRIPTION": "",
        "config/distribution/linux_cpu.cmake": _render_config("OFF"),
        "config/distribution/linux_cu102.cmake": _render_config("ON"),
        "include/dmlc": "->../3rdparty/dmlc-core/include/dmlc",
        "include/mkldnn/dnnl_config.h": "->../../3rdparty/mkldnn/include/dnnl_config.h",
        "include/mkldnn/dnnl.h": "->../../3rdparty/mkldnn/include/dnnl.h",
        "include/mxnet/c_api.h": "",
        "python/mxnet/__init__.py": INIT_PY,
        "python/mxnet/_cy3/__init__.py": "",
        "python/setup.py": SETUP_PY.replace("VERSION", "1.7.0"),
        "tools/im2rec.c": "int main(void) {}\n",
        BACKPORTED_FILE: _render_operator(100),
    }
    superproject, _ = create_github_repository(origins, "apache/incubator-mxnet")
    superproject.commit(
        files,
        {f"3rdparty/{name}": submodule for name, submodule in submodules.items()},
        tag="1.7.0",
    )
    fix_commit = superproject.commit(
        {BACKPORTED_FILE: _render_operator(300), "LICENSE": "a later license\n"}
    )
    superproject.commit({BACKPORTED_FILE: _render_operator(500)})
    return fix_commit


class MXNetProject(ShippedProject):
    """A project with a stub nvcc, and a CMake wrapper that logs its arguments and environment."""

    def __init__(self, directory, recipe):
        super().__init__(directory, recipe)
        self.name = recipe
        self.cuda_home = directory / "cuda"
        self.write_file(self.cuda_home / "bin/nvcc", "#!/bin/sh\n", executable=True)
        self._get_invocations = self.record_invocations("cmake")
        wrapper = self.tools / "cmake"
        record_environment = f'[ "$1" = -GNinja ] && env >"{self.tools}/cmake.env"\nexec '
        wrapper.write_text(wrapper.read_text().replace("\nexec ", f"\n{record_environment}"))

    def edit_recipe(self, old, new):
        path = self.root / f"configs/{self.name}.yaml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def get_cmake_arguments(self):
        return [args for args in self._get_invocations() if "-GNinja" in args][-1]

    def get_cmake_environment(self):
        lines = (self.tools / "cmake.env").read_text().splitlines()
        return dict(line.partition("=")[::2] for line in lines)

    def get_recipe_defines(self):
        """Return the CMake defines, excluding those that the backend adds to every build."""
        common_suffixes = (
            "_LAUNCHER",
            "_MAKE_PROGRAM",
            "_COMPILE_COMMANDS",
            "_REGENERATION",
            "_LIBDIR",
        )
        return {
            k: v
            for k, v in parse_defines(self.get_cmake_arguments()).items()
            if not k.endswith(common_suffixes)
        }

    def list_installed_files(self, package):
        """Return the members of `package`, excluding the wheel metadata."""
        return [path for path in self.list_members(package) if ".dist-info/" not in path]

    def call_packaged_library(self, *packages):
        """Extract `packages`, import the Python module, and return the library's result."""
        prefix = self.root.parent / "prefix"
        for package in packages:
            (path,) = self.root.glob(f"dist/{package}-[0-9]*.tar.zst")
            with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
                tar.extractall(prefix, filter="tar")
        command = [sys.executable, "-B", "-c", "import mxnet; print(mxnet.answer)"]
        return int(subprocess.check_output(command, cwd=prefix / SITE_PACKAGES))

    def get_metadata(self, package, *args):
        output = self.run_doit("info", f"build:{package}", *args).output
        return ast.literal_eval(re.search(r"^meta +: (.*})", output, re.M | re.S)[1])


def create_project(directory):
    project = MXNetProject(directory, "mxnet")
    project.edit_recipe(FIX_COMMIT, create_repositories(project.origins))
    # The recipe only checks that Cython is importable, so an empty module is sufficient.
    project.write_file(directory / "site/Cython.py", "")
    project.edit_recipe("\nbuild:\n", f"\nbuild:\n  env: {{PYTHONPATH: '{directory / 'site'}'}}\n")
    return project
