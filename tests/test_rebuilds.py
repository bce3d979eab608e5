"""Incremental builds: no output is stale, and no step or compilation runs unnecessarily."""

import os
import shutil
import subprocess
import textwrap

import pytest

from harness import UPSTREAM_FILES, replace_text_preserving_mtime

VALUE_MACRO_SOURCES = {
    "src/a.c": "#ifndef VALUE\n#define VALUE 1\n#endif\nint a(void) { return VALUE; }\n"
}
VALUE_HEADER_SOURCES = {"src/a.c": '#include "value.h"\nint a(void) { return VALUE; }\n'}


def set_old_mtime(path):
    os.utime(path, (10**9, 10**9))


def test_changing_or_removing_patch_recompiles_one_object(project):
    project.write_patch("x.patch", "src/a.c", "return 1", "return 7")
    project.update_recipe(prepare="- patch: x.patch")
    project.run_build()
    assert project.run_build().steps == []
    project.write_patch("x.patch", "src/a.c", "return 1", "return 8")
    result = project.run_build()
    assert result.step_kinds == ["patch", "source", "compile", "stage", "package"]
    assert (result.compiled_sources, project.run_packaged_program()) == (["a.c"], "8 2")
    project.write_patch("x.patch", "src/a.c", "return 1", "return 8", description="Words.\n\n")
    assert project.run_build().step_kinds == ["patch"]
    project.update_recipe(prepare=None)
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == (
        ["a.c"],
        "1 2",
    )


def test_recipe_comments_jobs_and_mtimes_rerun_no_step(built):
    built.update_recipe(version="1.10  # a comment", summary="New words")
    for path in built.root.rglob("*.[ch]"):
        path.touch()
    assert built.run_build("jobs=1").steps == []
    built.edit_source("src/a.c", "return 1", "return 7")
    assert built.run_build().compiled_sources == ["a.c"]


def test_version_upgrade_recompiles_changed_files_and_replaces_archive(built):
    # The marker is string data, because symbol names are stripped from the packaged executable.
    new_source = 'char marker[] = "added";\n'
    built.update_recipe(version="2.0")
    built.publish_release({"include/common.h": "#define COMMON 5\n", "src/new.c": new_source})
    assert (built.run_build().compiled_sources, built.run_packaged_program()) == (
        ["b.c", "new.c"],
        "1 7",
    )
    assert [name.split("-")[1] for name in built.digest_artifacts()] == ["2.0"]
    assert b"added" in built.read_members()["bin/demo"]
    built.publish_release({"src/new.c": None})
    assert built.run_build().compiled_sources == []
    assert b"added" not in built.read_members()["bin/demo"]


def test_adding_or_removing_define_recompiles_affected_objects(project):
    project.publish_release(
        VALUE_MACRO_SOURCES,
        cmake="""
        option(SEVEN "" OFF)
        if(SEVEN)
          set_source_files_properties(src/a.c PROPERTIES COMPILE_DEFINITIONS VALUE=7)
        endif()
        """,
    )
    project.run_build()
    project.update_recipe(build="cmake: {defines: {SEVEN: true}}")
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == (
        ["a.c"],
        "7 2",
    )
    project.update_recipe(build="cmake: {}")
    assert (
        project.run_build("package_cache=false").compiled_sources,
        project.run_packaged_program(),
    ) == (
        ["a.c"],
        "1 2",
    )


@pytest.mark.parametrize(
    "read_command",
    [
        "file(READ NUMBER number)",
        "execute_process(COMMAND cat ${CMAKE_SOURCE_DIR}/NUMBER OUTPUT_VARIABLE number)",
    ],
)
def test_undeclared_configure_input_is_tracked(project, read_command):
    write_command = 'file(WRITE ${CMAKE_BINARY_DIR}/value.h "#define VALUE ${number}")'
    project.publish_release(
        VALUE_HEADER_SOURCES | {"NUMBER": "1"}, cmake=f"{read_command}\n{write_command}\n"
    )
    project.run_build()
    project.edit_source("NUMBER", "1", "7")
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == (
        ["a.c"],
        "7 2",
    )
    project.edit_source("CMakeLists.txt", "project(", "# a comment\nproject(")
    assert project.run_build().compiled_sources == []


def test_generated_header_is_deleted_when_its_generator_is_removed(project):
    shadowing_cmake = 'file(WRITE ${CMAKE_BINARY_DIR}/common.h "#define COMMON 5")\n'
    shadowing_cmake += "target_include_directories(demo BEFORE PRIVATE ${CMAKE_BINARY_DIR})\n"
    project.publish_release(cmake=shadowing_cmake)
    project.run_build()
    assert project.run_packaged_program() == "1 7"
    project.update_recipe(prepare="- {sed: /WRITE/d, files: CMakeLists.txt}")
    project.run_build()
    assert project.run_packaged_program() == "1 2"


def test_new_header_that_shadows_another_or_matches_has_include_triggers_recompile(project):
    has_include_source = (
        '#if __has_include("value.h")\n#include "value.h"\n#endif\n'
        + VALUE_MACRO_SOURCES["src/a.c"]
    )
    project.publish_release({"src/a.c": has_include_source})
    project.run_build("ccache=true")
    project.publish_release(
        {"local/common.h": "#define COMMON 5\n", "local/value.h": "#define VALUE 7\n"}
    )
    assert (project.run_build("ccache=true").compiled_sources, project.run_packaged_program()) == (
        ["a.c", "b.c"],
        "7 7",
    )


def test_undeclared_inputs_of_post_build_command_are_tracked(project):
    project.publish_release(
        {"py/one.py": "1", "py/two.py": "2"},
        cmake="""
        file(GLOB modules py/*.py)
        add_library(plugin MODULE plugin/p.c)
        add_dependencies(demo plugin)
        add_custom_command(TARGET demo POST_BUILD
          COMMAND ${CMAKE_COMMAND} -E make_directory ${CMAKE_BINARY_DIR}/out
          COMMAND ${CMAKE_COMMAND} -E copy ${modules} $<TARGET_FILE:plugin> ${CMAKE_BINARY_DIR}/out)
        install(DIRECTORY ${CMAKE_BINARY_DIR}/out DESTINATION .)
        """,
    )
    project.publish_release({"plugin/p.c": "int before;\n"})
    project.run_build()
    project.edit_source("py/one.py", "1", "edited")
    project.edit_source("plugin/p.c", "before", "after")
    project.run_build()
    assert project.read_members()["out/one.py"] == b"edited"
    project.edit_source("plugin/p.c", "after", "at_last")
    project.run_build()
    assert b"at_last" in project.read_members()["out/libplugin.so"]
    project.publish_release({"py/two.py": None})
    assert project.run_build().compiled_sources == []
    assert {name for name in project.read_members() if name.startswith("out")} == {
        *("out/one.py", "out/libplugin.so")
    }
    (project.build_dir / "out/one.py").unlink()
    project.run_build()
    assert project.read_members()["out/one.py"] == b"edited"


def test_compiler_or_build_environment_change_triggers_recompile(project):
    wrapper = project.write_file(
        "../cc", '#!/bin/sh\nexec cc -DVALUE=1$DIGIT "$@"\n', executable=True
    )
    project.publish_release(VALUE_MACRO_SOURCES)
    for digit, expected in ("0", "10 2"), ("5", "15 2"):
        project.update_recipe(build=f"env: {{CC: {wrapper}, DIGIT: {digit}}}\ncmake: {{}}")
        project.run_build("ccache=true")
        assert project.run_packaged_program() == expected
    replace_text_preserving_mtime(wrapper, "=1", "=2")
    project.run_build("ccache=true")
    assert project.run_packaged_program() == "25 2"


def test_caller_environment_is_not_inherited_by_build(project):
    project.publish_release(VALUE_MACRO_SOURCES)
    project.env |= {"CFLAGS": "-DVALUE=9", "CC": "false"}
    project.run_build()
    assert project.run_packaged_program() == "1 2"


@pytest.mark.parametrize("link_argument", ["{directory}/libouter.a", "-L{directory} -louter"])
def test_external_header_or_library_change_is_detected_despite_older_mtime(project, link_argument):
    header = project.write_file(
        "../external/value.h", "#define VALUE (outer() + 10)\nint outer();\n"
    )

    def install_library(value):
        project.write_file("../external/o.c", f"int outer() {{ return {value}; }}\n")
        subprocess.run(
            "cc -c o.c; ar rcD libouter.a o.o", shell=True, cwd=header.parent, check=True
        )
        set_old_mtime(header.with_name("libouter.a"))

    install_library(1)
    project.publish_release(
        VALUE_HEADER_SOURCES,
        cmake=f"target_include_directories(demo SYSTEM PRIVATE {header.parent})\n"
        f"target_link_libraries(demo {link_argument.format(directory=header.parent)})\n",
    )
    project.run_build()
    header.write_text(header.read_text().replace("10", "20"))
    set_old_mtime(header)
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == (
        ["a.c"],
        "21 2",
    )
    install_library(2)
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == ([], "22 2")


def test_content_change_with_same_size_and_mtime_is_detected(project):
    project.write_patch("x.patch", "src/a.c", "return 1", "return 7")
    project.update_recipe(prepare="- patch: x.patch")
    project.run_build()
    replace_text_preserving_mtime(project.root / "patches/demo/x.patch", "return 7", "return 8")
    replace_text_preserving_mtime(project.src / "include/common.h", "0", "1")
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == (
        ["a.c", "b.c"],
        "8 3",
    )


@pytest.mark.parametrize(
    "output_pattern",
    [
        "dist/*.zst",
        "work/demo/stage/native/bin/demo",
        "work/demo/build/demo",
        "work/demo/build/**/a.c.o",
        "work/demo/build/build.ninja",
        "work/demo/.state/steps/configure*.json",
        "work/demo/.state/steps/configure*.stamp",
        "work/demo/.state/build/ninja-inputs.json",
    ],
)
def test_corrupt_output_is_regenerated(built, output_pattern):
    expected_digests = built.digest_artifacts()
    (path,) = built.root.glob(output_pattern)
    stat_result = path.stat()
    path.write_bytes(b"x" * stat_result.st_size)
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    built.run_build()
    assert built.digest_artifacts() == expected_digests
    built.edit_source("src/b.c", "2", "3")
    built.run_build()
    assert built.run_packaged_program() == "1 3"


@pytest.mark.parametrize(
    "directory", ["dist", "work", "work/demo/build", "work/demo/src", "../cache"]
)
def test_deleted_directory_is_regenerated(built, directory):
    expected_digests = built.digest_artifacts()
    shutil.rmtree(built.root / directory)
    built.run_build()
    assert built.digest_artifacts() == expected_digests
    assert (built.src / "README").exists()
    assert built.run_build().steps == []


def test_copied_project_builds_without_modifying_original(built):
    built.edit_source("src/a.c", "return 1", "return 7")
    snapshot = built.take_snapshot()
    old_root, built.root = built.root, shutil.copytree(built.root, built.root.with_name("a copy"))
    assert built.run_build().step_kinds[:2] == ["source", "configure"]
    assert built.run_packaged_program() == "7 2"
    assert built.take_snapshot(old_root) == snapshot


def test_ccache_hits_across_projects(built):
    built.root = shutil.copytree(built.root, built.root.with_name("second"))
    shutil.rmtree(built.root / "work")
    assert "ccache hit 3 of 3 (100%)" in built.run_build("package_cache=false").output
    env = {**os.environ, "CCACHE_DIR": built.env["MLBUILD_CACHE"] + "/ccache"}
    statistics = subprocess.check_output(["ccache", "--print-stats"], env=env, text=True)
    assert "direct_cache_hit\t3\n" in statistics


def test_why_reports_direct_and_transitive_reasons_without_side_effects(project):
    project.write_patch("x.patch", "src/a.c", "return 1", "return 7")
    project.update_recipe(prepare="- patch: x.patch", build="cmake: {defines: {USE_NCCL: false}}")
    assert "compile:demo will run\n    it has not run yet" in project.check_doit("why:demo").output
    assert not (project.root / "work").exists()
    project.run_build()
    assert project.check_doit("why:demo").output == "build:demo is up to date\n"

    project.write_patch("x.patch", "src/a.c", "return 1", "return 8")
    snapshot = project.take_snapshot("work")
    assert project.check_doit("why:demo").output == textwrap.dedent("""\
        patch:demo:x will run
            patches/demo/x.patch changed
        source:demo will run
            the output of patch:demo:x changed
        compile:demo will run
            the source tree changed
        stage:demo will run
            the source tree changed
        package:demo may run
            if compile:demo gives a new result (the source tree changed)
            if stage:demo gives a new result (the source tree changed)
        sbom:demo will run
            the package's provenance changed
        """)
    assert "patches/demo/x.patch changed" in project.run_doit("info", "build:demo").output
    assert project.take_snapshot("work") == snapshot

    project.update_recipe(build="cmake: {defines: {USE_NCCL: true}}")
    assert "argument -DUSE_NCCL: OFF to ON" in project.check_doit("why:demo").output
    assert "argument -DUSE_NCCL: OFF to ON" in project.run_doit("info", "configure:demo").output
    assert "R package:demo" in project.check_doit("list", "--all", "--status").output


def test_compile_error_is_reported_and_build_resumes_after_fix(built):
    built.edit_source("src/b.c", "return", "retrun")
    output = built.run_expecting_failure()
    assert "b.c:2:" in output
    assert "logs/compile-demo.log" in output
    built.write_file("work/demo/src/src/b.c", UPSTREAM_FILES["src/b.c"].replace("2", "3"))
    assert (built.run_build().compiled_sources, built.run_packaged_program()) == (["b.c"], "1 3")


def test_precompiled_header_is_rebuilt_on_change_and_cached(project):
    project.publish_release(
        {
            "src/a.c": None,
            "src/a.cc": '#include "common.h"\nextern "C" int a() { return COMMON; }\n',
        },
        cmake="enable_language(CXX)\ntarget_sources(demo PRIVATE src/a.cc)\n",
    )
    compiler = project.write_file("../unusual-name", '#!/bin/sh\nexec c++ "$@"\n', executable=True)
    build_section = (
        f"cmake: {{precompile: {{demo: common.h}}}}\nenv:\n  CXX: {compiler}\n  CXXFLAGS: "
    )
    project.update_recipe(build=build_section)
    project.run_build()
    assert list(project.build_dir.rglob("*.gch"))
    # Only a macro definition changes, so the header's preprocessed output stays the same.
    for old, new in ("05", "50", "06"):
        project.edit_source("include/common.h", old, new)
        result = project.run_build("package_cache=false")
        assert project.run_packaged_program() == f"{new} {int(new) + 2}"
        assert "main.c" not in result.compiled_sources
    for flags, hit_count in {"-DOTHER": 0, "": 2}.items():
        project.update_recipe(build=build_section + flags)
        assert f"ccache hit {hit_count} of 2" in project.run_build("package_cache=false").output
    second_project = project.clone_project("second", separate_cache=False)
    assert "ccache hit 4 of 4" in second_project.run_build("package_cache=false").output


REWRITE_COMMANDS = {
    "declared": "configure_file(common.h.in ${CMAKE_SOURCE_DIR}/include/common.h)",
    "during-configure": "execute_process(COMMAND sh ${CMAKE_SOURCE_DIR}/rewrite)",
    "during-compile": "add_custom_target(h sh ${CMAKE_SOURCE_DIR}/rewrite)\n"
    "add_dependencies(demo h)",
}


@pytest.mark.parametrize("rewrite_method", REWRITE_COMMANDS)
def test_source_file_rewritten_with_same_content_becomes_up_to_date(project, rewrite_method):
    script = 'cd "$(dirname "$0")"; cat common.h.in >include/common.h\n'
    rewrite_files = {"common.h.in": project.upstream["include/common.h"], "rewrite": script}
    project.publish_release(rewrite_files, cmake=REWRITE_COMMANDS[rewrite_method] + "\n")
    # The first undeclared write is indistinguishable from a concurrent local modification.
    for _ in range(1 if rewrite_method == "declared" else 2):
        project.run_build()
    assert project.run_build().executed_tasks == []
    shutil.rmtree(project.root / "work")
    assert "compile" not in project.run_build().step_kinds
