"""The benchmark workloads: a generated source tree, LightGBM and ONNX Runtime."""

import io
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path
from random import Random

from doit_mlbuild.frontend.init import shipped

_GENERATED_RECIPE = """\
name: generated
version: 1.0
options:
  unity: true
sources:
  - url: {url}
prepare:
  - patch: common.patch
build:
  cmake:
    if unity: {{unity: generated}}
packages:
  generated-devel: {{files: include}}
  generated: {{files: "**"}}
"""
_GENERATED_CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.20)
project(generated C)
file(GLOB_RECURSE sources src/*.c)
add_library(generated SHARED ${sources})
target_include_directories(generated PRIVATE include)
install(TARGETS generated)
install(DIRECTORY include/ DESTINATION include)
"""
_COMMON_PATCH = """\
--- a/include/common.h
+++ b/include/common.h
@@ -1 +1 @@
-#define COMMON 1
+#define COMMON 2
"""


@dataclass(frozen=True)
class Workload:
    name: str  # the name of both the recipe and the variant
    package: str  # the package that contains `library`
    other_packages: tuple[str, ...]
    edited_file: str  # relative to the source directory
    library: str  # the library that `edited_file` is linked into, relative to the build directory
    library_sources: str  # a pattern for its sources, from which first edits are sampled
    wheel_command: str = ""  # a baseline tool runs this in the build directory
    edited_header: str = ""  # one that about 100 sources include
    header_library: str = ""  # a library that those are linked into
    has_tiny_files: bool = False  # which compile about as fast as ccache starts


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "generated",
            "generated",
            ("generated-devel",),
            "src/0/f7.c",
            "libgenerated.so",
            "src/*/*.c",
            has_tiny_files=True,
        ),
        Workload(
            "lightgbm",
            "lightgbm",
            (),
            "src/io/file_io.cpp",
            "lib_lightgbm.so",
            "src/[bimnot]*/*.cpp",
            "cd ../src && install -D ../build/lib_lightgbm.so -t lightgbm/lib && python -c '"
            "from scikit_build_core.build import build_wheel; "
            """build_wheel("../build", {"wheel.cmake": "false", "wheel.platlib": "true"})'""",
        ),
        Workload(
            "onnxruntime",
            "onnxruntime-cuda",
            ("python-onnxruntime",),
            "onnxruntime/core/providers/cuda/cuda_call.cc",
            "libonnxruntime_providers_cuda.so",
            "onnxruntime/core/providers/cuda/*/*.c[cu]",
            "cp libonnxruntime_providers_cuda.so onnxruntime/capi/"
            " && python ../src/setup.py bdist_wheel",
            "include/onnxruntime/core/optimizer/graph_transformer.h",
            "libonnxruntime.so",
        ),
    )
}


def create_project(workload: Workload, project_root: Path, scale: int) -> None:
    """Rewrite the recipe in `project_root`. work/ is preserved, so one cold build suffices."""
    project_root.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(project_root / "configs", ignore_errors=True)
    if workload.name != "generated":
        shipped.copy_recipes([workload.name], project_root)
        return
    archive = project_root / f"generated-{scale}.tar.gz"
    if not archive.exists():
        _generate_archive(archive, scale)
    shipped.write_missing_files(
        {
            "configs/generated.yaml": _GENERATED_RECIPE.format(url=archive.as_uri()).encode(),
            "patches/generated/common.patch": _COMMON_PATCH.encode(),
        },
        project_root,
    )


def _generate_archive(archive: Path, scale: int) -> None:
    """Write `archive` with 30,000 files per unit of `scale`, 1,000 of which are C sources."""
    random = Random(1)
    contents = {"CMakeLists.txt": _GENERATED_CMAKE_LISTS, "include/common.h": "#define COMMON 1\n"}
    for index in range(1000 * scale):
        contents[f"src/{index // 100}/f{index}.c"] = (
            f'#include <stdio.h>\n#include "common.h"\n\n'
            f'int f{index}(int x) {{ return printf("%d", x * {index} + COMMON); }}\n'
        )
    for index in range(30000 * scale - len(contents)):
        contents[f"data/{index // 600}/{index // 20}/{index}.txt"] = random.randbytes(
            random.randrange(999)
        ).hex()
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for name, text in contents.items():
            member = tarfile.TarInfo(f"generated/{name}")
            member.size, member.mtime = len(text), 10**9
            tar.addfile(member, io.BytesIO(text.encode()))
