"""The ONNX Runtime 1.15 recipe, on a stand-in.

Expected values come from running the Arch Linux build script on the same stand-in, except for the
differences listed in docs/onnxruntime-1.15.md.
"""

import ast
import re
import shutil
import sys
import zipfile

import pytest

from doit_mlbuild.packaging import elf
from shipped import parse_defines
from standins import onnxruntime_1_15 as standin
from standins.onnxruntime_1_15 import EXTERNAL_DEPS_PATH, UPSTREAM_FILES, OnnxRuntimeProject

BASE_PACKAGE = "onnxruntime-1.15"
CUDA_PACKAGE, TENSORRT_PACKAGE, PYTHON_PACKAGE = (
    f"{BASE_PACKAGE}-cuda",
    f"{BASE_PACKAGE}-tensorrt",
    f"python-{BASE_PACKAGE}",
)
SITE_PACKAGES = f"lib/python3.{sys.version_info.minor}/site-packages"
EXTENSION_MODULE = f"{SITE_PACKAGES}/onnxruntime/capi/onnxruntime_pybind11_state.so"

DEFINES = {
    "CMAKE_BUILD_TYPE": "Debug",
    "CMAKE_CXX_STANDARD": "17",
    "CMAKE_IGNORE_PATH": "/usr/lib/cmake/flatbuffers/;/lib/cmake/flatbuffers/;"
    "/usr/lib/cmake/protobuf/;/lib/cmake/protobuf/",
    "CMAKE_INSTALL_PREFIX": "/usr",
    "CMAKE_SKIP_INSTALL_RPATH": "OFF",
    "CMAKE_SKIP_RPATH": "OFF",
    "eigen_SOURCE_PATH": "/usr/include/eigen3",
    "onnxruntime_BUILD_SHARED_LIB": "ON",
    "onnxruntime_BUILD_UNIT_TESTS": "ON",
    "onnxruntime_ENABLE_LAZY_TENSOR": "OFF",
    "onnxruntime_ENABLE_PYTHON": "ON",
    "onnxruntime_ENABLE_TRAINING": "ON",
    "onnxruntime_USE_DNNL": "ON",
    "onnxruntime_USE_FULL_PROTOBUF": "OFF",
    "onnxruntime_USE_MPI": "ON",
    "onnxruntime_USE_PREINSTALLED_EIGEN": "ON",
}
CUDA_DEFINES = {
    "CMAKE_CUDA_ARCHITECTURES": "52-real;53-real;60-real;61-real;62-real;70-real;72-real;75-real;"
    "80-real;86-real;87-real;89-real;90-real;90-virtual",
    "CMAKE_CUDA_STANDARD_REQUIRED": "ON",
    "CMAKE_CXX_STANDARD_REQUIRED": "ON",
    "onnxruntime_CUDNN_HOME": "/usr",
    "onnxruntime_USE_CUDA": "ON",
    "onnxruntime_USE_NCCL": "ON",
}
TENSORRT_DEFINES = {
    "onnxruntime_USE_TENSORRT": "ON",
    "onnxruntime_USE_TENSORRT_BUILTIN_PARSER": "ON",
}
EXTRA_DEFINE_PATTERN = re.compile(
    "FETCHCONTENT_|CMAKE_REQUIRE_FIND_PACKAGE_|Python_EXECUTABLE"
    "|CMAKE_(EXPORT_COMPILE_COMMANDS|INSTALL_LIBDIR|MAKE_PROGRAM|SUPPRESS_REGENERATION)"
)
DEPENDENCIES = {
    name: state
    for state, names in {
        "installed": "abseil_cpp cxxopts date google_nsync nlohmann_json pybind11_project",
        "patched": "cutlass gsl onnx protobuf",
        "fetched": "dlpack flatbuffers googletest microsoft_wil mp11 pytorch_cpuinfo re2 safeint "
        "tensorboard",
    }.items()
    for name in names.split()
}
BASE_FILES = [
    "bin/onnx_test_runner",
    "include/onnxruntime/core/session/onnxruntime_c_api.h",
    "lib/libonnxruntime.so -> libonnxruntime.so.1.15.1",
    "lib/libonnxruntime.so.1.15.1",
    "lib/libonnxruntime_providers_dnnl.so",
    "lib/libonnxruntime_providers_shared.so",
    f"share/licenses/{BASE_PACKAGE}/LICENSE",
    f"share/licenses/{BASE_PACKAGE}/ThirdPartyNotices.txt",
]


@pytest.fixture
def project(tmp_path):
    return OnnxRuntimeProject(tmp_path)


def check_defines(get_invocations, expected):
    (args,) = (invocation for invocation in get_invocations() if "-GNinja" in invocation)
    assert {
        k: v for k, v in parse_defines(args).items() if not EXTRA_DEFINE_PATTERN.match(k)
    } == expected


def get_cuda_defines(project):
    return DEFINES | CUDA_DEFINES | {"onnxruntime_CUDA_HOME": str(project.cuda_home)}


def read_report(project, name, separator):
    lines = (project.work_dir / "build" / name).read_text().splitlines()
    return dict(line.split(separator, 1) for line in lines)


def read_run_paths(project, package, path):
    return elf.read_elf(
        project.write_file("../binary", project.read_members(package)[path])
    ).run_paths


def apply_replacements(path, *changes):
    text = UPSTREAM_FILES[path]
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text


def get_expected_sources():
    date_replacement = ("date_interface", "date::date-tz")
    deps = apply_replacements(
        EXTERNAL_DEPS_PATH,
        date_replacement,
        ("3.10 NAMES", "NAMES"),
        ("NAMES nsync", "NAMES nsync_cpp"),
        ("SHA1_date}\n", "SHA1_date}\n      FIND_PACKAGE_ARGS NAMES date\n"),
        ("SHA1_cxxopts}\n", "SHA1_cxxopts}\n    FIND_PACKAGE_ARGS NAMES cxxopts\n"),
    ).splitlines(True)
    deps.insert(282, "add_library(nsync::nsync_cpp ALIAS nsync_cpp)\n")
    condition = "if enable_training or enable_training_apis:\n"
    changes = {
        "cmake/external/abseil-cpp.cmake": [("}\n)", "}\n    FIND_PACKAGE_ARGS NAMES absl\n)")],
        "cmake/external/dnnl.cmake": [(standin.DNNL_CMAKE, "find_package(dnnl CONFIG)\n")],
        "cmake/onnxruntime_common.cmake": [date_replacement],
        "cmake/onnxruntime_mlas.cmake": [('  "$<1:131072">', ' "$<1:131072>"')],
        "cmake/onnxruntime_unittests.cmake": [date_replacement],
        "setup.py": [
            (condition, "if True:\n"),
            ("    if enable_training:", "    if True:"),
            ("    requirements_file =", f"{condition}    requirements_file ="),
        ],
        standin.QDQ_PATH: [("dims", "TensorShape(dims)")],
        standin.TRAINER_PATH: [("11\n", "11\n#include <iostream>\n")],
    }
    return {path: apply_replacements(path, *changes.get(path, ())) for path in UPSTREAM_FILES} | {
        EXTERNAL_DEPS_PATH: "".join(deps)
    }


def test_default_build_matches_reference_script(project):
    get_invocations = project.record_invocations("cmake")
    project.check_doit("build")

    expected_sources = get_expected_sources()
    assert {
        path: (project.work_dir / "src" / path).read_text() for path in expected_sources
    } == expected_sources
    assert standin.OLD_TENSORBOARD_COMMIT in (project.work_dir / "src/cmake/deps.txt").read_text()
    check_defines(get_invocations, get_cuda_defines(project))
    assert read_report(project, "dependencies.txt", " ") == DEPENDENCIES
    assert read_report(project, "variables.txt", "=") == {
        "CC": f"{project.cuda_home}/bin/gcc",
        "CXX": f"{project.cuda_home}/bin/g++",
        "CUDAHOSTCXX": f"{project.cuda_home}/bin/g++",
        "CFLAGS": "-O2 -D_FORTIFY_SOURCE=0",
        "CXXFLAGS": "-O2 -D_FORTIFY_SOURCE=0 -Wno-maybe-uninitialized -Wno-error=restrict",
    }

    assert not list(project.root.glob(f"dist/{TENSORRT_PACKAGE}*"))
    assert project.list_members(BASE_PACKAGE) == BASE_FILES
    assert project.list_members(CUDA_PACKAGE) == [
        "lib/libonnxruntime_providers_cuda.so",
        f"share/licenses/{CUDA_PACKAGE} -> {BASE_PACKAGE}",
    ]
    assert [path for path in project.list_members(PYTHON_PACKAGE) if ".dist-info/" not in path] == [
        "bin/onnxruntime_test",
        f"{SITE_PACKAGES}/onnxruntime/__init__.py",
        f"{SITE_PACKAGES}/onnxruntime/capi/__init__.py",
        EXTENSION_MODULE,
        f"{SITE_PACKAGES}/onnxruntime/training/__init__.py",
        f"{SITE_PACKAGES}/onnxruntime/training/ortmodule/__init__.py",
        f"share/licenses/{PYTHON_PACKAGE} -> {BASE_PACKAGE}",
    ]
    (wheel,) = project.root.glob("dist/onnxruntime-1.15.1-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "onnxruntime/capi/libonnxruntime_providers_cuda.so" in archive.namelist()

    assert read_run_paths(project, BASE_PACKAGE, "lib/libonnxruntime.so.1.15.1") == ["$ORIGIN"]
    assert read_run_paths(project, PYTHON_PACKAGE, EXTENSION_MODULE) == ["$ORIGIN"]


def test_selecting_tensorrt_package_enables_tensorrt(project):
    get_invocations = project.record_invocations("cmake")
    project.check_doit(f"build:{TENSORRT_PACKAGE}", f"build:{BASE_PACKAGE}")

    dependency_list = (project.work_dir / "src/cmake/deps.txt").read_text()
    assert f"/{standin.NEW_TENSORBOARD_COMMIT}.zip" in dependency_list
    assert "ff427b6a135344d86b65fa2928fbd29886eefaec" in dependency_list
    assert "/6872a9473391a73b96741711d52b98c2c3e25146.zip" in dependency_list
    check_defines(get_invocations, get_cuda_defines(project) | TENSORRT_DEFINES)
    assert project.list_members(BASE_PACKAGE) == BASE_FILES
    assert project.list_members(TENSORRT_PACKAGE) == [
        "lib/libonnxruntime_providers_tensorrt.so",
        f"share/licenses/{TENSORRT_PACKAGE} -> {BASE_PACKAGE}",
    ]


def test_cuda_toolkit_is_required_only_for_cuda_builds(project):
    shutil.rmtree(project.cuda_home)
    task_list = project.check_doit("list").output
    assert all(
        f"build:{package} " in task_list
        for package in (BASE_PACKAGE, CUDA_PACKAGE, TENSORRT_PACKAGE, PYTHON_PACKAGE)
    )
    assert "'tensorrt' requires: cuda" in project.run_expecting_failure(
        f"build:{TENSORRT_PACKAGE}", "cuda=false"
    )

    get_invocations = project.record_invocations("cmake")
    project.check_doit(f"configure:{BASE_PACKAGE}", "cuda=false")
    check_defines(get_invocations, DEFINES)
    without_cutlass = {name: state for name, state in DEPENDENCIES.items() if name != "cutlass"}
    assert read_report(project, "dependencies.txt", " ") == without_cutlass | {"gsl": "fetched"}


def test_missing_library_is_reported(project):
    project.write_cmake_package("dnnl", "set(dnnl_FOUND FALSE)\n")
    assert "dnnlConfig.cmake" in project.run_expecting_failure(f"configure:{BASE_PACKAGE}")


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        (
            BASE_PACKAGE,
            {
                "depends": "gcc-libs glibc onednn openmpi libmpi.so abseil-cpp nsync",
                "provides": "libonnxruntime.so libonnxruntime_providers_shared.so",
            },
        ),
        (
            CUDA_PACKAGE,
            {
                "depends": "gcc-libs glibc cudnn nccl openmpi libmpi.so nsync abseil-cpp cuda "
                "libcublas.so libcudart.so",
                "conflicts": "python-onnxruntime-cuda",
                "replaces": "python-onnxruntime-cuda",
            },
        ),
        (TENSORRT_PACKAGE, {"depends": "tensorrt nsync"}),
        (
            PYTHON_PACKAGE,
            {
                "depends": f"{BASE_PACKAGE}=1.15.1-1 gcc-libs glibc abseil-cpp openmpi "
                "libmpi.so nsync python-coloredlogs python-flatbuffers python-numpy python-sympy "
                "python-packaging python-setuptools python-requests",
                "optional depends": "python-onnx python-psutil python-py-cpuinfo python-py3nvml "
                "python-transformers python-scipy python-pytorch python-pytorch-cuda "
                "python-cerberus python-h5py python-matplotlib python-tensorflow-opt-cuda "
                "python-importlib-metadata",
            },
        ),
    ],
    ids=["base", "cuda", "tensorrt", "python"],
)
def test_package_relations_match_reference_script(project, package, expected):
    output = project.run_doit("info", f"build:{package}", "tensorrt=true").output
    fields = ast.literal_eval(re.search(r"^meta +: (.*)", output, re.MULTILINE | re.DOTALL)[1])
    assert (fields.pop("version"), fields.pop("license")) == ("1.15.1-1", "MIT")
    del fields["homepage"]
    assert {key: re.sub(r" \(.*?\)|,", "", names) for key, names in fields.items()} == expected
