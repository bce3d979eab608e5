"""A source that is being edited is compiled with its leading includes precompiled."""

import pytest

from doit_mlbuild.execution import precompiler
from harness import wait_until
from test_watch import Watcher

CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.20)
set(CMAKE_CXX_COMPILER_FORCED ON)
project(demo CXX)
add_executable(demo src/main.cc)
install(TARGETS demo)
"""
MAIN = """\
// A comment.
#include "all.h"

extern "C" int printf(const char *, ...);
int main() { printf("%d %d %s", 1, get_value(), get_file()); }
"""
HEADERS = {f"src/h{n}.h": f"#pragma once\nenum {{ e{n} }};\n" for n in range(200)}
ALL = "".join(f'#include "h{n}.h"\n' for n in range(200)) + (
    "inline int get_value() { return 10; }\ninline const char *get_file() { return __FILE__; }\n"
)


@pytest.fixture
def edited(project):
    """Return a project whose compiler logs its commands, and whose source is being edited."""
    log = project.root.with_name("commands")
    script = f'#!/bin/sh\necho "$*" >>{log}\nexec c++ "$@"\n'
    compiler = project.write_file("../compiler", script, executable=True)
    project.update_recipe(build=f"env: {{CXX: {compiler}}}\ncmake: {{}}")
    project.allow_writes(log)
    log.touch()
    files = {
        "CMakeLists.txt": CMAKE_LISTS,
        "src/all.h": f"#pragma once\n{ALL}",
        "src/main.cc": MAIN,
    }
    project.publish_release(files | HEADERS)
    return project


def edit_and_build(project, path, old, new):
    """Return True if the precompiled header was used."""
    project.edit_source(path, old, new)
    (log := project.root.with_name("commands")).write_text("")
    project.run_build()
    return any("leading.h" in x and "/main.cc.o -c" in x for x in log.read_text().splitlines())


def wait_for_verdict(project):
    def read_verdict():
        directories = project.root.glob("work/demo/.state/build/precompiled/*")
        return {precompiler.Precompiler(str(each)).get_verdict() for each in directories} - {None}

    wait_until(read_verdict)
    return read_verdict().pop()


def test_second_edit_uses_the_header_until_it_is_out_of_date(edited):
    edited.run_build()
    assert not edit_and_build(edited, "src/main.cc", '", 1,', '", 2,')
    assert wait_for_verdict(edited)
    assert edit_and_build(edited, "src/main.cc", '", 2,', '", 3,')
    assert edited.run_packaged_program() == "3 10 ../src/src/all.h"
    assert edited.run_build().executed_tasks == []
    edited.check_doit("save:demo", "name=three")
    clone = edited.clone_project("clone")
    clone.run_build()
    assert edited.digest_artifacts() == clone.digest_artifacts()

    watcher = Watcher(edited)
    try:
        watcher.wait_until_idle()
        (log := edited.root.with_name("commands")).write_text("")
        edited.edit_source("src/main.cc", '", 3,', '", 4,')
        watcher.wait_until_idle()
    finally:
        watcher.process.kill()
    (command,) = (line for line in log.read_text().splitlines() if " -c " in line)
    assert "early.o" in command and edited.run_packaged_program().startswith("4 10")

    assert not edit_and_build(edited, "src/all.h", "return 10", "return 20")
    assert not edit_and_build(edited, "src/main.cc", '", 4,', '", 5,')
    assert wait_for_verdict(edited) and edited.run_packaged_program().startswith("5 20")
    edited.edit_source("src/main.cc", '", 5,', '", unknown,')
    assert "main.cc:5" in edited.run_expecting_failure()


def test_header_that_changes_the_object_is_not_used(edited):
    # Without a guard, the source includes it a second time.
    counter = "#ifdef SEEN\n#define get_value() 99\n#else\n#define SEEN\n"
    edited.publish_release({"src/all.h": f"{counter}{ALL}#endif\n"})
    edited.run_build()
    edit_and_build(edited, "src/main.cc", '", 1,', '", 2,')
    assert not wait_for_verdict(edited)
    assert not edit_and_build(edited, "src/main.cc", '", 2,', '", 3,')
    assert edited.run_packaged_program().startswith("3 10")
