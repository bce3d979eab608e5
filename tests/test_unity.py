"""Unity builds, and `doit check-unity`."""

import json
import re
import shutil
from random import Random

import pytest

from doit_mlbuild.backends.unity.groups import CompileEdge, split_by_hash

UNITY = "cmake: {unity: [demo]}"
MERGING_CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.20)
project(demo C CXX)
file(GLOB sources src/*.c src/*.cc)
file(GLOB members library/*.c)
add_library(library STATIC ${members})
add_executable(demo ${sources})
target_link_libraries(demo library)
install(TARGETS demo)
"""
# In each pair, the first file changes the code of the second.
MERGING_FILES = {
    "src/macro1.c": "#define LIMIT 1\nint limit1(void) { return LIMIT; }\n",
    "src/macro2.c": "#ifndef LIMIT\n#define LIMIT 2\n#endif\nint limit2(void) { return LIMIT; }\n",
    "src/text1.c": '#define TEXT "one"\nconst char *text1(void) { return TEXT; }\n',
    "src/text2.c": '#ifndef TEXT\n#define TEXT "two"\n#endif\nconst char *text2 = TEXT;\n',
    "src/static1.c": "static int n;\nint count1(void) { return ++n; }\n",
    "src/static2.c": "static int n;\nint count2(void) { return ++n; }\n",
    "src/overload1.cc": "static int get(int) { return 1; }\nint get1() { return get(0); }\n",
    "src/overload2.cc": "static int get(long) { return 2; }\nint get2() { return get(0); }\n",
    "src/using1.cc": "namespace near { int pick(int) { return 1; } }\nusing namespace near;\n",
    "src/using2.cc": "int pick(long);\nint picked = pick(0);\nint pick(long) { return 2; }\n",
    "library/used.c": "int used(void) { return 0; }\n",
    "library/without_user.c": (
        "int puts(const char *);\n"
        '__attribute__((constructor)) static void announce(void) { puts("linked"); }\n'
    ),
    "src/main.c": "int used(void);\nint main(void) { return used(); }\n",
    "src/plain.cc": (
        'inline int twice(int n) { return 2 * n; }\nconst char *name() { return __FILE__ "x"; }\n'
        "static int down(int n);\nstatic int up(int n) { return n ? down(n - 1) : twice(n); }\n"
        "static int down(int n) { return up(n); }\nint walk() { return up(3) + down(2); }\n"
    ),
}


def build_clone(project, *arguments):
    clone = project.clone_project("clone")
    clone.run_build(*arguments)
    digests = clone.digest_artifacts()
    for directory in (clone.root, clone.env["MLBUILD_CACHE"]):
        shutil.rmtree(directory)
    return digests


def test_edited_source_leaves_its_group_and_returns_to_it(project):
    project.publish_release({"src/c d.c": "const char *name = __FILE__;\n", "src/z.c": "int z;\n"})
    project.update_recipe(build=UNITY)
    assert project.run_build("package_cache=false").compiled_sources == ["a.c"]
    assert b"\0../src/src/c d.c\0" in project.read_members()["bin/demo"]
    original = project.digest_artifacts()

    project.edit_source("src/b.c", "2 +", "3 +")
    assert project.run_build().compiled_sources == ["a.c", "b.c", "c_d.c"]
    project.edit_source("src/b.c", "3 +", "4 +")
    assert project.run_build().compiled_sources == ["b.c"]
    assert project.run_packaged_program() == "1 4"
    project.check_doit("save:demo", "name=four")
    assert project.run_build().compiled_sources == []
    assert project.digest_artifacts() == build_clone(project)

    project.update_recipe(prepare=None)
    project.run_build("package_cache=false")
    assert list(project.get_object_mtimes()) == ["a.c"]
    assert project.digest_artifacts() == original
    assert "5 sources in 1 groups" in project.check_doit("check-unity:demo").output
    assert project.run_build("package_cache=false").executed_tasks == []

    project.update_recipe(build="cmake: {unity: [dmeo]}")
    output = project.run_expecting_failure()
    assert "no target with C, C++ or CUDA sources matches 'dmeo'" in output and "demo" in output


def test_group_that_does_not_compile_is_split_for_only_as_long_as_that_holds(project):
    clash = "#if COMMON == 0\nstatic int clash = 1;\n#endif\n"
    files = {f"src/{name}.c": f'#include "common.h"\n{clash}int {name};\n' for name in ("c", "z")}
    project.publish_release(files)
    project.update_recipe(build=UNITY)
    assert "1 of the unity groups compiled only in parts" in project.run_build().output
    assert project.run_packaged_program() == "1 2"

    project.write_file("work/demo/src/include/common.h", "#define COMMON 0\nsyntax error\n")
    output = project.run_expecting_failure()
    assert "common.h:2" in output and "clash" not in output
    project.write_file("work/demo/src/include/common.h", "#define COMMON 5\n")
    assert "in parts" not in project.run_build().output
    assert project.run_packaged_program() == "1 7"
    project.check_doit("save:demo", "name=five")
    assert project.digest_artifacts() == build_clone(project)

    project.update_recipe(prepare=None, build="cmake: {unity: ['d*'], unity_exclude: src/c.c}")
    result = project.run_build()
    assert "in parts" not in result.output and result.compiled_sources == ["a.c", "c.c"]


def test_failure_of_the_machine_does_not_split_a_group(project):
    script = (
        '#!/bin/sh\ncase "$*" in *-include*)\n'
        "echo 'a.c:1:1: fatal error: error writing to a.s: No space left on device' >&2; exit 1\n"
        'esac\nexec cc "$@"\n'
    )
    compiler = project.write_file("../compiler", script, executable=True)
    project.update_recipe(build=f"env: {{CC: {compiler}}}\n{UNITY}")
    assert "No space left" in project.run_expecting_failure("build:demo", "ccache=false")


def test_check_names_each_source_that_a_group_changes(project):
    files = {"CMakeLists.txt": MERGING_CMAKE_LISTS, "src/a.c": None, "src/b.c": None}
    project.publish_release(files | MERGING_FILES)
    project.update_recipe(build="cmake: {unity: ['*']}")
    output = project.run_expecting_failure("check-unity:demo")
    assert dict(re.findall(r"work/demo/src/(\S+): (.*)", output)) == {
        "library/without_user.c": "only the unity build links announce into demo",
        "src/macro2.c": "the code of limit2 differs",
        "src/overload2.cc": "the code of get2 differs",
        "src/static1.c": "it shares the variable n with its group",
        "src/static2.c": "it shares the variable n with its group",
        "src/text2.c": "the code of text2 differs",
        "src/using1.cc": "only the unity build links near::pick into demo",
        "src/using2.cc": "its static initializer differs at pick",
    }
    excluded = json.dumps(["src/*2.c*", "library/without_user.c"])
    project.update_recipe(build=f"cmake: {{unity: ['*'], unity_exclude: {excluded}}}")
    assert "7 sources in 2 groups" in project.check_doit("check-unity:demo").output


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
def test_check_compares_device_code(project):
    kernel = """\
#include "counter.h"
#ifndef STEP
#define STEP {0}
#define TEXT "text{0}"
#endif
__global__ void add{0}(int *x) {{ *x += STEP; }}
__global__ void name{0}(const char **x) {{ *x = TEXT; }}
__global__ void count{0}() {{ counter++; }}
namespace {{ __global__ void hidden{0}(int *x) {{ *x = {0}; }} }}
void launch{0}(int *x) {{ hidden{0}<<<1, 1>>>(x); }}
"""
    cmake_lists = "cmake_minimum_required(VERSION 3.20)\nproject(demo CUDA)\n"
    cmake_lists += "add_library(demo SHARED one.cu two.cu)\n"
    files = {"one.cu": kernel.format(1), "two.cu": kernel.format(2)}
    files["counter.h"] = "#pragma once\nstatic __device__ int counter;\n"
    project.publish_release(files | {"CMakeLists.txt": cmake_lists})
    project.update_recipe(build=f"cuda: {{architectures: 80-real}}\n{UNITY}")
    output = project.run_expecting_failure("check-unity:demo")
    assert re.findall(r"work/demo/src/(.*)", output) == [
        "one.cu: it shares the variable counter with its group",
        "two.cu: it shares the variable counter with its group",
        "two.cu: the code of add2, name2 differs",
    ]


def test_groups_are_bounded_and_a_new_source_changes_only_its_neighbors():
    def list_groups(names):
        edges = [CompileEdge("", "", "", "", "", "", name) for name in names]
        return [tuple(edge.source_path for edge in group) for group in split_by_hash(edges, 16)]

    random = Random(1)
    names = [f"{random.random()}.c" for _ in range(1000)]
    groups = list_groups(names)
    assert [name for group in groups for name in group] == names
    assert max(map(len, groups)) <= 16 and len(groups) < 140
    for index in random.sample(range(1000), 30):
        assert len(set(groups) - set(list_groups([*names[:index], "new.c", *names[index:]]))) <= 3
