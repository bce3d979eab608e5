"""A stand-in for ONNX Runtime 1.15.1: its layout, and the lines that the recipe's fixups match."""

import hashlib
import io
import re
import shutil
import zipfile

from harness import compute_sha256, create_unified_diff
from repositories import Repository
from shipped import ShippedProject

RECIPE = "onnxruntime-1.15"
EXTERNAL_DEPS_PATH = "cmake/external/onnxruntime_external_deps.cmake"
QDQ_PATH = "onnxruntime/contrib_ops/cuda/quantization/qordered_ops/qordered_qdq.cc"
TRAINER_PATH = "orttraining/orttraining/test/training_api/trainer/trainer.cc"
ARCHIVE_BASE_URL = "https://example.org/deps"
OLD_TENSORBOARD_COMMIT = "373eb09e4c5d2b3cc2493f0949dc4be6b6a45e81"
NEW_TENSORBOARD_COMMIT = "00d59e65d866a6d4b9fe855dce81ee6ba8b40c4f"

AVAILABLE_DEPENDENCIES = """cutlass dlpack flatbuffers googletest microsoft_gsl microsoft_wil
    mp11 onnx protobuf pytorch_cpuinfo re2 safeint tensorboard"""
# These are listed in deps.txt but have no archive, so fetching one fails.
UNAVAILABLE_DEPENDENCIES = """abseil_cpp b64 boost cxxopts date eigen extensions fp16 fxdiv
    google_benchmark google_nsync googlexnnpack json mimalloc openssl protoc_linux_x64 protoc_win64
    psimd pthread pthreadpool pybind11 rapidjson triton"""
PATCHES = {
    "cutlass": "cutlass/cutlass.patch",
    "gsl": "gsl/1064.patch",
    "onnx": "onnx/onnx.patch",
    "protobuf": "protobuf/protobuf_cmake.patch",
}
# The simulated system's CMake packages, and their imported targets.
INSTALLED_PACKAGES = {
    "absl": "absl::base",
    "cxxopts": "cxxopts::cxxopts",
    "date": "date::date-tz",
    "dnnl": "DNNL::dnnl",
    "nlohmann_json": "nlohmann_json::nlohmann_json",
    "nsync_cpp": "nsync_cpp",
    "pybind11": "pybind11::module",
}

CMAKE_LISTS = r"""
cmake_minimum_required(VERSION 3.24)
project(onnxruntime C CXX)
include(FetchContent)
include(GNUInstallDirs)
set(out ${CMAKE_BINARY_DIR})
set(top ${PROJECT_SOURCE_DIR}/..)
foreach(name CC CXX CUDAHOSTCXX CFLAGS CXXFLAGS)
  file(APPEND ${out}/variables.txt "${name}=$ENV{${name}}\n")
endforeach()
include(external/onnxruntime_external_deps.cmake)
include(external/dnnl.cmake)
configure_file(../requirements.txt.in requirements.txt)
file(COPY ../VERSION_NUMBER DESTINATION .)

set(CMAKE_INSTALL_RPATH $ORIGIN)
add_library(onnxruntime SHARED ../onnxruntime/core.c)
set_target_properties(onnxruntime PROPERTIES VERSION 1.15.1)
include(onnxruntime_common.cmake)
include(onnxruntime_unittests.cmake)
add_library(onnxruntime_providers_shared SHARED ../onnxruntime/core.c)
install(TARGETS onnxruntime onnxruntime_providers_shared)
install(DIRECTORY ../include/onnxruntime TYPE INCLUDE)

add_library(onnxruntime_pybind11_state MODULE ../onnxruntime/core.c)
set_target_properties(onnxruntime_pybind11_state PROPERTIES PREFIX "" BUILD_RPATH $ORIGIN)
set(capi onnxruntime_pybind11_state onnxruntime_providers_shared)
foreach(provider dnnl cuda tensorrt)
  string(TOUPPER ${provider} upper)
  if(onnxruntime_USE_${upper})
    add_library(onnxruntime_providers_${provider} MODULE ../onnxruntime/provider.c)
    target_link_libraries(onnxruntime_providers_${provider} onnxruntime_providers_shared)
    install(TARGETS onnxruntime_providers_${provider} DESTINATION ${CMAKE_INSTALL_LIBDIR})
    list(APPEND capi onnxruntime_providers_${provider})
  endif()
endforeach()
list(TRANSFORM capi REPLACE .+ "$<TARGET_FILE:\\0>")
add_custom_command(TARGET onnxruntime_pybind11_state POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${top}/onnxruntime/python ${out}/onnxruntime
  COMMAND ${CMAKE_COMMAND} -E copy ${capi} ${out}/onnxruntime/capi)
"""

# Writes each dependency's state (installed, fetched or patched) to dependencies.txt.
EXTERNAL_DEPS_CMAKE = r"""
file(STRINGS deps.txt rows REGEX "^[^#]")
foreach(row IN LISTS rows)
  list(POP_FRONT row name url)
  set(DEP_URL_${name} ${url})
  set(DEP_SHA1_${name} ${row})
endforeach()
macro(resolve_dependency name)
  FetchContent_MakeAvailable(${name})
  string(TOLOWER ${name} lower)
  set(state "installed\n")
  if(${lower}_SOURCE_DIR)
    file(READ ${${lower}_SOURCE_DIR}/state state)
  endif()
  file(APPEND ${out}/dependencies.txt "${lower} ${state}")
endmacro()
macro(bundle name entry)
  FetchContent_Declare(${name} URL ${DEP_URL_${entry}} URL_HASH SHA1=${DEP_SHA1_${entry}} ${ARGN})
  resolve_dependency(${name})
endmacro()
set(patch PATCH_COMMAND patch -p1 -d . -i)
set(patches ${PROJECT_SOURCE_DIR}/patches)

include(external/abseil-cpp.cmake)
FetchContent_Declare(date URL ${DEP_URL_date} URL_HASH SHA1=${DEP_SHA1_date}
)
resolve_dependency(date)
FetchContent_Declare(cxxopts URL ${DEP_URL_cxxopts} URL_HASH SHA1=${DEP_SHA1_cxxopts}
)
resolve_dependency(cxxopts)
bundle(nlohmann_json json FIND_PACKAGE_ARGS 3.10 NAMES nlohmann_json)
bundle(google_nsync google_nsync FIND_PACKAGE_ARGS NAMES nsync)
bundle(pybind11_project pybind11 FIND_PACKAGE_ARGS NAMES pybind11)
bundle(Protobuf protobuf ${patch} ${patches}/protobuf/protobuf_cmake.patch)
bundle(onnx onnx ${patch} ${patches}/onnx/onnx.patch)
if(onnxruntime_USE_CUDA)
  bundle(GSL microsoft_gsl ${patch} ${patches}/gsl/1064.patch)
  bundle(cutlass cutlass ${patch} ${patches}/cutlass/cutlass.patch)
else()
  bundle(GSL microsoft_gsl)
endif()
foreach(name dlpack flatbuffers googletest microsoft_wil mp11 pytorch_cpuinfo re2 safeint
    tensorboard)
  bundle(${name} ${name})
endforeach()
set(libraries date_interface nsync::nsync_cpp)
"""

ABSEIL_CMAKE = """\
FetchContent_Declare(abseil_cpp URL ${DEP_URL_abseil_cpp}
    PATCH_COMMAND ${ABSL_PATCH_COMMAND}
)
resolve_dependency(abseil_cpp)
"""

SETUP_PY = """\
from setuptools import setup

enable_training = enable_training_apis = False
name, requirements_file = "onnxruntime", "requirements.txt"
packages = ["onnxruntime", "onnxruntime.capi"]
if enable_training or enable_training_apis:
    packages.append("onnxruntime.training")
    if enable_training:
        packages.append("onnxruntime.training.ortmodule")
    requirements_file = "requirements-training.txt"
    name = "onnxruntime-training"
if enable_training:
    raise SystemExit("enable_training must be False for this wheel")
setup(
    name=name,
    version=open("VERSION_NUMBER").read().strip(),
    long_description=open("docs/python/README.rst").read(),
    install_requires=open(requirements_file).read().split(),
    packages=packages,
    package_data={"onnxruntime": ["capi/*.so"]},
    entry_points={"console_scripts": ["onnxruntime_test = onnxruntime:main"]},
)
"""

DNNL_CMAKE = 'message(FATAL_ERROR "this would clone oneDNN")\n'
DNNL_PATCH = create_unified_diff(
    "cmake/external/dnnl.cmake", DNNL_CMAKE, "find_package(dnnl CONFIG)\n"
)

UPSTREAM_FILES = {
    "LICENSE": "license\n",
    "ThirdPartyNotices.txt": "notices\n",
    "VERSION_NUMBER": "1.15.1\n",
    "docs/python/README.rst": "A stand-in\n",
    "requirements.txt.in": "numpy\n",
    "setup.py": SETUP_PY,
    "cmake/CMakeLists.txt": CMAKE_LISTS,
    EXTERNAL_DEPS_PATH: EXTERNAL_DEPS_CMAKE + "\n" * 240,  # a fixup inserts after line 282
    "cmake/external/abseil-cpp.cmake": ABSEIL_CMAKE,
    "cmake/external/dnnl.cmake": DNNL_CMAKE,
    "cmake/onnxruntime_common.cmake": (
        "target_link_libraries(onnxruntime PRIVATE date_interface ${libraries})\n"
    ),
    "cmake/onnxruntime_mlas.cmake": 'target_compile_options(mlas PRIVATE  "$<1:131072">)\n',
    "cmake/onnxruntime_unittests.cmake": (
        "add_executable(onnx_test_runner ../onnxruntime/main.c)\n"
        "target_link_libraries(onnx_test_runner date_interface)\n"
        "install(TARGETS onnx_test_runner)\n"
    ),
    **{
        f"cmake/patches/{p}": create_unified_diff("state", "fetched\n", "patched\n")
        for p in PATCHES.values()
    },
    "include/onnxruntime/core/session/onnxruntime_c_api.h": "int core(void);\n",
    "onnxruntime/core.c": "int core(void) { return 0; }\n",
    "onnxruntime/main.c": "int main(void) { return 0; }\n",
    "onnxruntime/provider.c": "int provider(void) { return 0; }\n",
    **{
        f"onnxruntime/python/{directory}__init__.py": "\n"
        for directory in ("", "capi/", "training/", "training/ortmodule/")
    },
    QDQ_PATH: 'return status("bad shape", dims);\n',
    TRAINER_PATH: "".join(f"// line {number}\n" for number in range(1, 13)),
}


def _create_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("top/state"), "fetched\n")
    return buffer.getvalue()


class OnnxRuntimeProject(ShippedProject):
    """A project with its origins, simulated system libraries and a stub CUDA toolkit."""

    def __init__(self, directory, archive_base_url=ARCHIVE_BASE_URL):
        super().__init__(directory, RECIPE)
        self.work_dir = self.root / "work" / RECIPE
        self.cuda_home = directory / "cuda"
        upstream = UPSTREAM_FILES | {"cmake/deps.txt": self._serve_dependencies(archive_base_url)}
        url = "https://github.com/microsoft/onnxruntime"
        Repository(self.get_origin_path(url), upstream, tag="v1.15.1")
        self._serve_patch()
        self._install_libraries()
        self._install_cuda()

    def _serve_dependencies(self, archive_base_url):
        content = _create_archive()
        archive_names = {
            name: name for name in f"{AVAILABLE_DEPENDENCIES} {UNAVAILABLE_DEPENDENCIES}".split()
        }
        archive_names |= {"onnx_tensorrt": "ba6a4fb34fdeaa3613bf981610c657e7b663a699"}
        archive_names |= {"tensorboard": OLD_TENSORBOARD_COMMIT}
        for name in (
            *(archive_names[name] for name in AVAILABLE_DEPENDENCIES.split()),
            NEW_TENSORBOARD_COMMIT,
        ):
            self.write_file(self.get_origin_path(f"{ARCHIVE_BASE_URL}/{name}.zip"), content)
        checksum = hashlib.sha1(content).hexdigest()
        rows = [
            f"{name};{archive_base_url}/{stem}.zip;{checksum}\n"
            for name, stem in archive_names.items()
        ]
        # A fixup matches TensorBoard's real checksum, which no stub archive has, so add a comment.
        return "".join(["#Name;Url;SHA1\n", "#67b833913605a4f3f499894ab11528a702c2b381\n", *rows])

    def _serve_patch(self):
        """Serve DNNL_PATCH instead of the third-party patch, and update the recipe's checksum."""
        path = self.root / f"configs/{RECIPE}.yaml"
        text = path.read_text()
        url, checksum = re.search(r"patch: (https\S+)\s+sha256: (\w+)", text).groups()
        self.write_file(self.get_origin_path(url), DNNL_PATCH)
        path.write_text(text.replace(checksum, compute_sha256(DNNL_PATCH.encode())))

    def _install_libraries(self):
        for name, target in INSTALLED_PACKAGES.items():
            self.write_cmake_package(name, f"add_library({target} INTERFACE IMPORTED GLOBAL)\n")

    def write_cmake_package(self, name, config):
        """Write `config` for the package `name` under a PATH directory, which CMake searches."""
        self.write_file(self.tools / f"lib/cmake/{name}/{name}Config.cmake", config)

    def _install_cuda(self):
        self.write_file(self.cuda_home / "bin/nvcc", "#!/bin/sh\n", executable=True)
        for name, compiler in {"gcc": "cc", "g++": "c++"}.items():
            (self.cuda_home / "bin" / name).symlink_to(shutil.which(compiler))
        with (self.root / "pyproject.toml").open("a") as settings:
            settings.write(f'cuda_home = "{self.cuda_home}"\nccache = false\n')
