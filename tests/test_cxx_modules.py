"""C++20 projects, which CMake 3.28 and later scan for module imports."""

import shutil

import pytest

import real_compiler
from harness import replace_text_preserving_mtime

CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.28)
project(demo CXX)
set(CMAKE_CXX_STANDARD 20)
add_executable(demo main.cc other.cc)
install(TARGETS demo)
"""
MODULE_LIBRARY = """
add_library(part)
target_sources(part PUBLIC FILE_SET CXX_MODULES FILES part.cppm)
target_link_libraries(demo part)
install(TARGETS part EXPORT part FILE_SET CXX_MODULES DESTINATION include)
install(EXPORT part DESTINATION lib/cmake CXX_MODULES_DIRECTORY modules)
"""
MAIN = 'extern "C" int printf(const char *, ...);\nint main() { printf("%d", VALUE); }\n'


@pytest.fixture
def cxx_project(project):
    if not (prefix := real_compiler.find_prefix()):
        pytest.skip("GCC 14 is not installed; run: python tests/real_compiler.py")
    project.env["PATH"] = f"{prefix}/bin:{project.env['PATH']}"
    project.update_recipe(build=f"env: {{CXX: {next(prefix.glob('bin/*-g++'))}}}\ncmake: {{}}")
    files = {"CMakeLists.txt": CMAKE_LISTS, "main.cc": f"#define VALUE 1\n{MAIN}"}
    project.publish_release(files | {"other.cc": "int other = 1;\n"})
    return project


def test_project_without_modules_is_not_scanned_and_hits_ccache(cxx_project):
    cxx_project.run_build("package_cache=false")
    shutil.rmtree(cxx_project.root / "work")
    assert "ccache hit 2 of 2" in cxx_project.run_build("package_cache=false").output
    assert list(cxx_project.build_dir.rglob("*.ddi")) == []


def test_modules_are_recompiled_only_when_their_inputs_change(cxx_project):
    project, module = cxx_project, 'module;\n#include "value.h"\nexport module part;\n'
    files = {
        "part.cppm": f"{module}export constexpr int VALUE = NUMBER;\n",
        "value.h": "#define NUMBER 1\n",
    }
    files["other.cc"] = "int other = 1;\nstatic_assert(__cpp_modules);\n"
    project.publish_release(files | {"main.cc": f"import part;\n{MAIN}"}, cmake=MODULE_LIBRARY)
    assert "contains the path" not in project.run_build().output
    project.edit_source("other.cc", "1", "2")
    assert project.run_build().compiled_sources == ["other.cc"]
    project.edit_source("other.cc", "2", "1")
    assert "ccache hit 1 of 1" in project.run_build("package_cache=false").output
    replace_text_preserving_mtime(project.src / "value.h", "1", "7")
    assert project.run_build().compiled_sources == ["main.cc", "part.cppm"]
    assert project.run_packaged_program() == "7"
    next(project.build_dir.rglob("*.gcm")).write_text("corrupt")
    project.edit_source("main.cc", "VALUE)", "VALUE + 1)")
    project.run_build()
    assert project.run_packaged_program() == "8"
    assert project.run_build().executed_tasks == []


def test_script_build_never_takes_a_module_or_its_importer_from_ccache(cxx_project):
    files = {"part.cc": "export module part;\nexport constexpr int VALUE = 1;\n"}
    cxx_project.publish_release(files | {"main.cc": f"import part;\n{MAIN}"})
    run = (
        "for name in part main; do $CXX -std=c++20 -fmodules-ts -c $name.cc; done; $CXX *.o -o demo"
    )
    cxx_project.update_recipe(
        build=cxx_project.sections["build"].replace("cmake: {}", f"script: {run}"),
        packages="demo: {copy: {bin/demo: '${{ build_dir }}/demo'}}",
    )
    cxx_project.run_build()
    cxx_project.edit_source("part.cc", "1", "2")
    cxx_project.run_build()
    assert cxx_project.run_packaged_program() == "2"
