"""The package cache hits if and only if a build would produce identical packages."""

import os
import shutil

import pytest

from test_systems import MAKEFILE, write_external_header

BUILD_STEP_KINDS = {"configure", "compile", "stage"}
WHEEL_FILES = {"python/setup.py": "import setuptools; setuptools.setup(name='demo', version='1')"}


def delete_outputs_and_build(project, *settings):
    for name in ("work", "dist"):
        shutil.rmtree(project.root / name)
    return project.run_build(*settings)


def list_cache_entries(project):
    return sorted(project.root.parent.glob("cache/packages/*"))


@pytest.mark.parametrize("build", ["cmake: {}", "make: {}"])
def test_deleted_work_directory_hits_cache_and_remains_editable(project, build):
    project.publish_release(WHEEL_FILES | {"Makefile": MAKEFILE})
    project.update_recipe(
        build=build, wheel="from: python", packages='demo: {files: "**", test: demo}'
    )
    project.run_build("formats=tar,pacman")
    expected_digests = project.digest_artifacts(include_json=True)
    result = delete_outputs_and_build(project, "formats=tar,pacman")
    assert BUILD_STEP_KINDS.isdisjoint(result.step_kinds)
    assert "test:demo" in result.steps
    assert "2 from the package cache" in result.output
    assert project.digest_artifacts(include_json=True) == expected_digests
    assert project.run_build("formats=tar,pacman").executed_tasks == []
    assert "is up to date" in project.check_doit("why:demo", "formats=tar,pacman").output
    project.check_doit("install:demo", f"prefix={project.root}/../prefix")
    assert (project.root / "../prefix/bin/demo").exists()

    project.edit_source("src/a.c", "return 1", "return 7")
    project.run_build()
    assert project.run_packaged_program() == "7 2"


def test_reverted_option_hits_cache(project):
    project.publish_release({"src/a.c": "int a(void) { return VALUE; }\n"})
    project.update_recipe(options="v: 1", build="env: {CFLAGS: '-DVALUE=${{ v }}'}\ncmake: {}")
    project.run_build()
    project.run_build("v=5")
    assert (
        "package:demo will run\n    the package cache has it"
        in project.check_doit("why:demo").output
    )
    assert (project.run_build().step_kinds, project.run_packaged_program()) == (["package"], "1 2")
    assert (project.run_build("v=5").compiled_sources, project.run_packaged_program()) == (
        [],
        "5 2",
    )


def test_changed_external_header_misses_cache(project):
    directory = write_external_header(project, 5)
    project.publish_release(
        {"src/a.c": "#include <external.h>\nint a(void) { return EXTERNAL; }\n"}
    )
    project.update_recipe(build=f"env: {{CPATH: {directory}}}\ncmake: {{}}")
    project.run_build()
    write_external_header(project, 6)
    assert "compile" in delete_outputs_and_build(project).step_kinds
    assert project.run_packaged_program() == "6 2"
    write_external_header(project, 5)
    assert "compile" not in delete_outputs_and_build(project).step_kinds
    assert project.run_packaged_program() == "5 2"


def test_only_a_file_that_configure_looked_for_causes_a_miss(project):
    prefix = project.write_file("../prefix/include/other.h", "").parents[1].resolve()
    project.publish_release(
        {"src/a.c": "int a(void) { return FOUND; }\n"},
        cmake="""
        find_file(header extra.h)
        target_compile_definitions(demo PRIVATE FOUND=$<BOOL:${header}>)
        """,
    )
    project.update_recipe(build=f"cmake: {{defines: {{CMAKE_PREFIX_PATH: {prefix}}}}}")
    project.run_build()
    project.write_file("../prefix/include/unrelated.h", "")
    second = project.clone_project("second", separate_cache=False)
    assert BUILD_STEP_KINDS.intersection(second.run_build().step_kinds) == set()
    assert second.run_build().executed_tasks == []
    project.write_file("../prefix/include/extra.h", "")
    delete_outputs_and_build(project)
    assert (second.run_packaged_program(), project.run_packaged_program()) == ("0 2", "1 2")


@pytest.mark.parametrize(
    "change",
    [
        {"packages": 'demo: {files: "**", links: {bin/other: demo}}'},
        {"drop": "share"},
        {"build": "cmake: {defines: {CMAKE_BUILD_TYPE: Debug}}"},
        {"prepare": "- {append: more, files: README}"},
    ],
)
def test_recipe_change_after_hit_matches_clean_build(built, change):
    before = built.digest_artifacts()
    delete_outputs_and_build(built)
    built.update_recipe(**change)
    built.run_build()
    clean_project = built.clone_project("clean")
    clean_project.run_build()
    assert built.digest_artifacts() == clean_project.digest_artifacts() != before


def test_new_release_number_renames_cached_package(built):
    delete_outputs_and_build(built)
    built.update_recipe(release="2")
    assert built.run_build().step_kinds == ["package"]
    assert [name.split("-")[2] for name in built.digest_artifacts()] == ["2"]


def test_package_unaffected_by_patch_is_included_in_new_cache_entry(project):
    project.update_recipe(packages='data: {files: share}\ndemo: {files: "**", depends: data}')
    project.run_build()
    project.write_patch("x.patch", "src/a.c", "return 1", "return 7")
    project.update_recipe(prepare="- patch: x.patch")
    assert "package:data" not in project.run_build().steps
    assert "compile" not in delete_outputs_and_build(project).step_kinds
    assert project.run_packaged_program() == "7 2"


def test_local_modifications_are_cached_only_after_save(built):
    before = list_cache_entries(built)
    built.edit_source("src/a.c", "return 1", "return 7")
    built.run_build()
    assert list_cache_entries(built) == before != []
    built.check_doit("save:demo", "name=seven")
    built.run_build()
    assert "compile" not in delete_outputs_and_build(built).step_kinds
    assert built.run_packaged_program() == "7 2"


@pytest.mark.parametrize("suffix", [".file", ".index"])
def test_corrupt_entry_misses_and_is_replaced(built, suffix):
    before = built.digest_artifacts()
    (path,) = (path for path in list_cache_entries(built) if path.suffix == suffix)
    path.write_bytes(path.read_bytes().replace(b"demo", b"dumo")[:-1] + b"]")
    assert "compile" in delete_outputs_and_build(built).step_kinds
    assert "compile" not in delete_outputs_and_build(built).step_kinds
    assert built.digest_artifacts() == before


def test_explicit_or_forgotten_step_bypasses_cache(built):
    delete_outputs_and_build(built)
    built.check_doit("forget", "configure:demo")
    assert set(built.run_build().step_kinds) >= BUILD_STEP_KINDS
    delete_outputs_and_build(built)
    assert built.check_doit("compile:demo").step_kinds == ["configure", "compile"]
    assert "compile" in delete_outputs_and_build(built, "package_cache=false").step_kinds


@pytest.mark.parametrize("storage", ["directory", "server"])
def test_second_project_hits_shared_cache(project, request, storage):
    server = request.getfixturevalue("nginx") if storage == "server" else None
    setting = f"package_cache={server.url if server else '../shared'}"
    project.run_build(setting)
    second = project.clone_project("second")
    assert BUILD_STEP_KINDS.isdisjoint(second.run_build(setting).step_kinds)
    assert second.digest_artifacts(include_json=True) == project.digest_artifacts(include_json=True)
    if not server:
        return
    (archive,) = server.list_stored_files("*.file")
    archive.write_bytes(b"x" + archive.read_bytes()[1:])
    third = project.clone_project("third")
    assert "compile" in third.run_build(setting).step_kinds
    server.stop()
    assert BUILD_STEP_KINDS.isdisjoint(delete_outputs_and_build(second, setting).step_kinds)
    fourth = project.clone_project("fourth")
    output = fourth.run_build(setting + "?token=secret").output
    assert (output.count("continuing without"), "secret" in output) == (1, False)
    assert fourth.digest_artifacts() == project.digest_artifacts()


def test_cache_evicts_at_size_limit_and_prune_preserves_unrelated_files(built):
    old_entries = list_cache_entries(built)
    total_size = sum(path.stat().st_size for path in old_entries)
    for path in old_entries:
        os.utime(path, (10**9, 10**9))
    built.update_recipe(prepare="- {append: more, files: README}")
    built.run_build(f"package_cache_size={(total_size + 50) / 1024:.3f}K")
    assert len(list_cache_entries(built)) == 2
    assert set(old_entries) & set(list_cache_entries(built)) == set()
    unrelated_file = built.write_file("../cache/packages/notes.txt", "unrelated").resolve()
    assert "freed" in built.check_doit("prune", "package_cache_size=0").output
    assert list_cache_entries(built) == [unrelated_file]
