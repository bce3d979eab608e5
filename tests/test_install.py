"""The install and uninstall tasks."""

import os
import resource
import subprocess
import sys

import pytest

from test_audit import SHARED_LIBRARY_CMAKE, SHARED_LIBRARY_SOURCES
from test_packages import PYTHON_PROJECT_SOURCES

SPLIT_PACKAGES = "libdemo: {files: lib}\ndemo: {files: '**', depends: libdemo}"
INSTALL_DATABASE = ".mlbuild-installed.json"


@pytest.fixture
def split_project(project):
    """Return `project` with two packages: `libdemo`, and `demo`, which depends on it."""
    project.publish_release(SHARED_LIBRARY_SOURCES, cmake=SHARED_LIBRARY_CMAKE)
    project.update_recipe(packages=SPLIT_PACKAGES)
    return project


def list_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def capture_output(*command):
    return subprocess.check_output(command, env={}, text=True).strip()


def test_install_and_uninstall_include_runtime_dependencies(split_project):
    prefix = split_project.write_file("my prefix/share/mine", "mine").parents[1]
    assert "missing argument prefix=DIR" in split_project.run_expecting_failure("install:demo")
    assert not split_project.src.exists()
    split_project.check_doit("install:demo", "prefix=my prefix")
    assert capture_output(prefix / "bin/demo") == "4 2"
    assert "demo requires libdemo" in split_project.run_expecting_failure(
        "uninstall:libdemo", "prefix=my prefix"
    )
    split_project.check_doit("uninstall:demo", "prefix=my prefix")
    assert list_paths(prefix) == ["share", "share/mine"]
    assert "is not installed" in split_project.run_expecting_failure(
        "uninstall:demo", "prefix=my prefix"
    )


def test_explicitly_installed_dependency_is_kept_and_uninstalls_without_recipe(split_project):
    split_project.check_doit("install:libdemo", "install:demo", "prefix=p")
    split_project.check_doit("uninstall:demo", "prefix=p")
    assert list_paths(split_project.root / "p") == [INSTALL_DATABASE, "lib", "lib/libpart.so"]
    split_project.update_recipe(packages="demo: {files: '**'}")
    split_project.check_doit("uninstall:libdemo", "prefix=p")
    assert list_paths(split_project.root / "p") == []


def test_reinstall_writes_only_changed_files_and_preserves_open_files(split_project):
    split_project.check_doit("install:demo", "prefix=p")
    library = split_project.root / "p/lib/libpart.so"
    snapshot = split_project.take_snapshot("p/bin")
    with library.open("rb") as open_library:
        original_content = library.read_bytes()
        split_project.edit_source("part.c", "4", "5")
        split_project.update_recipe(drop="share")
        assert (
            "1 files written, 1 removed"
            in split_project.check_doit("install:demo", "prefix=p").output
        )
        assert open_library.read() == original_content
    assert split_project.take_snapshot("p/bin") == snapshot
    assert capture_output(split_project.root / "p/bin/demo") == "5 2"
    assert not (split_project.root / "p/share").exists()


@pytest.mark.parametrize("existing_path", ["bin/demo", "bin", "bin/demo/inner"])
def test_install_never_overwrites_unowned_file(built, existing_path):
    built.write_file(f"p/{existing_path}", "mine")
    snapshot = built.take_snapshot("p")
    assert "refusing to overwrite" in built.run_expecting_failure("install:demo", "prefix=p")
    assert built.take_snapshot("p") == snapshot


def test_install_and_uninstall_preserve_modified_installed_files(built):
    built.check_doit("install:demo", "prefix=p")
    readme = built.write_file("p/share/README", "first")
    assert (
        "Preserved modified files: share/README.changed"
        in built.check_doit("install:demo", "prefix=p").output
    )
    assert readme.read_text() == "demo\n"
    readme.write_text("second")
    built.check_doit("uninstall:demo", "prefix=p")
    assert {path.name: path.read_text() for path in readme.parent.iterdir()} == {
        "README": "second",
        "README.changed": "first",
    }


def test_reinstall_handles_path_changing_between_symlink_directory_and_file(built):
    rules = [
        "links: {x: share}",
        "copy: {x/README: README}",
        "copy: {x: README}",
        "links: {x: bin}",
    ]
    for index, rule in enumerate(rules):
        built.update_recipe(packages=f"demo: {{files: '**', {rule}}}")
        built.check_doit("install:demo", "prefix=p")
        built.check_doit("install:demo", f"prefix=clean/{index}")
        assert list_paths(built.root / "p") == list_paths(built.root / f"clean/{index}")


def test_install_rejects_declared_conflict_and_file_owned_by_other_package(built):
    packages_template = "demo: {files: '**'}\nrival: {copy: {%s: README}, conflicts: [%s]}"
    built.check_doit("install:demo", "prefix=p")
    built.update_recipe(packages=packages_template % ("other", "demo"))
    assert "rival conflicts with demo" in built.run_expecting_failure("install:rival", "prefix=p")
    built.update_recipe(packages=packages_template % ("bin/demo", ""))
    assert "belongs to demo, not rival" in built.run_expecting_failure("install:rival", "prefix=p")


@pytest.mark.parametrize("recovery_task", ["install", "uninstall"])
def test_interrupted_install_can_be_completed_or_uninstalled(built, recovery_task):
    built.write_file("work/demo/src/README", "x" * 2**21)
    built.run_build()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    built.run_expecting_failure("install:demo", "prefix=p", preexec_fn=limit_file_size)
    assert INSTALL_DATABASE in list_paths(built.root / "p")
    built.check_doit(f"{recovery_task}:demo", "prefix=p")
    installed_paths = [INSTALL_DATABASE, "bin", "bin/demo", "share", "share/README"]
    assert list_paths(built.root / "p") == (installed_paths if recovery_task == "install" else [])


def test_python_files_install_into_selected_venv_or_prefix_venv(project, tmp_path):
    project.publish_release(PYTHON_PROJECT_SOURCES)
    link_rule = "lib/python*/site-packages/demo/program: ../../../../bin/demo"
    project.update_recipe(
        wheel="from: python", packages=f"demo:\n  files: '**'\n  links:\n    {link_rule}"
    )
    venv = tmp_path / "my venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    original_paths = list_paths(venv)
    for arguments, prefix in (
        (["prefix=p", f"python={venv}"], project.root / "p"),
        ([f"prefix={venv}"], venv),
    ):
        project.check_doit("install:demo", *arguments)
        assert capture_output(prefix / "bin/demo-py") == "one"
        assert capture_output(next(venv.glob("lib/*/site-packages/demo/program"))) == "1 2"
        project.check_doit("uninstall:demo", arguments[0])
        assert list_paths(venv) == original_paths
    assert os.listdir(project.root / "p") == []


def test_uninstall_reads_install_database_format_1(project):
    database_json = """{"format": 1, "folders": ["bin"], "packages": {"old": {"version": "1-1",
    "depends": [], "conflicts": [], "chosen": true, "files": {"bin/old": ["ltarget"]}}}}"""
    project.write_file(f"p/{INSTALL_DATABASE}", database_json)
    (project.root / "p/bin").mkdir()
    (project.root / "p/bin/old").symlink_to("target")
    project.check_doit("uninstall:old", "prefix=p")
    assert list_paths(project.root / "p") == []


def test_run_paths_and_symlinks_resolve_between_venv_and_prefix(split_project, tmp_path):
    site_packages = f"lib/python3.{sys.version_info.minor}/site-packages"
    module_cmake = "add_library(m MODULE src/a.c)\ntarget_link_libraries(m part)\n"
    split_project.publish_release(
        cmake=f"{module_cmake}install(TARGETS m DESTINATION {site_packages})\n"
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    split_project.check_doit("install:libdemo", "prefix=p", f"python={tmp_path}/venv/bin/python")
    load_script = (
        f"import ctypes; print(ctypes.CDLL('{tmp_path}/venv/{site_packages}/libm.so').a())"
    )
    assert capture_output(sys.executable, "-c", load_script) == "4"

    cmake_lists = split_project.upstream["CMakeLists.txt"].replace(
        "TARGETS part", f"TARGETS part DESTINATION {site_packages}"
    )
    split_project.publish_release({"CMakeLists.txt": cmake_lists})
    split_project.update_recipe(
        packages=SPLIT_PACKAGES.replace(
            "depends", f"links: {{tool: {site_packages}/libm.so}}, depends"
        )
    )
    split_project.check_doit("install:demo", "prefix=p", f"python={tmp_path}/venv")
    assert capture_output(split_project.root / "p/bin/demo") == "4 2"
    assert (split_project.root / "p/tool").samefile(tmp_path / "venv" / site_packages / "libm.so")


def test_install_and_uninstall_do_not_follow_user_symlink(built):
    built.check_doit("install:demo", "prefix=p")
    (built.root / "p/share").rename(built.root / "mine")
    (built.root / "p/share").symlink_to("../mine")
    assert "refusing to overwrite" in built.run_expecting_failure("install:demo", "prefix=p")
    built.check_doit("uninstall:demo", "prefix=p")
    assert list_paths(built.root / "mine") == ["README"]


def test_upgrade_updates_dependents_and_removes_former_dependencies(split_project):
    split_project.check_doit("install:demo", "prefix=p")
    split_project.update_recipe(version="2")
    assert (
        "installed libdemo, demo" in split_project.check_doit("install:libdemo", "prefix=p").output
    )
    split_project.check_doit("install:demo", "prefix=q")
    split_project.update_recipe(version="3")
    split_project.check_doit("build:libdemo")
    assert [name.partition("-1-")[0] for name in split_project.digest_artifacts()] == ["libdemo-3"]
    for prefix, extra_keys in (("p", ", replaces: libdemo"), ("q", "")):
        split_project.update_recipe(packages=f"demo: {{files: '**'{extra_keys}}}")
        split_project.check_doit("install:demo", f"prefix={prefix}")
        split_project.check_doit("uninstall:demo", f"prefix={prefix}")
        assert list_paths(split_project.root / prefix) == []


def test_install_keeps_empty_directories_and_makes_absolute_symlinks_relative(project):
    install_script = 'cd "$DESTDIR"; mkdir -p usr/empty; touch usr/file; ln -s /usr/file usr/link'
    packages = "demo: {files: '**'}\nother: {copy: {other: README}}"
    project.update_recipe(
        build=f"script: {{run: ':', install: '{install_script}'}}", packages=packages
    )
    project.check_doit("install:demo", "install:other", "prefix=p")
    assert list_paths(project.root / "p") == [INSTALL_DATABASE, "empty", "file", "link", "other"]
    assert os.readlink(project.root / "p/link") == "file"


def test_prefix_with_symlinked_directories_is_reinstalled_and_emptied(split_project, tmp_path):
    packages = SPLIT_PACKAGES.replace(
        "depends", "copy: {lib64/x: README}, links: {lib/y: ../share/README}, depends"
    )
    split_project.update_recipe(packages=packages)
    prefix, elsewhere = tmp_path / "prefix", tmp_path / "disk/libraries"
    for directory in (prefix, elsewhere):
        directory.mkdir(parents=True)
    (prefix / "lib").symlink_to(elsewhere)
    (prefix / "lib64").symlink_to("lib")
    split_project.check_doit("install:demo", f"prefix={prefix}")
    assert "0 files written" in split_project.check_doit("install:demo", f"prefix={prefix}").output
    assert (capture_output(prefix / "bin/demo"), (prefix / "lib/y").read_text()) == (
        "4 2",
        "demo\n",
    )
    elsewhere = elsewhere.rename(elsewhere.with_name("moved"))
    (prefix / "lib").unlink()
    (prefix / "lib").symlink_to(elsewhere)
    split_project.update_recipe(packages=packages.replace("lib64/x", "lib/x"))
    assert "0 removed" in split_project.check_doit("install:demo", f"prefix={prefix}").output
    split_project.check_doit("uninstall:demo", f"prefix={prefix}")
    assert (sorted(os.listdir(prefix)), list_paths(elsewhere)) == (["lib", "lib64"], [])


def test_record_that_lists_a_symlink_as_created_directory_uninstalls(project):
    database_json = """{"format": 1, "folders": ["lib64"], "packages": {"old": {"version": "1-1",
    "depends": [], "conflicts": [], "chosen": true, "files": {"lib64/old": ["ltarget"]}}}}"""
    prefix = project.write_file(f"p/{INSTALL_DATABASE}", database_json).parent
    (prefix / "lib").mkdir()
    (prefix / "lib64").symlink_to("lib")
    (prefix / "lib/old").symlink_to("target")
    project.check_doit("uninstall:old", "prefix=p")
    assert list_paths(prefix) == ["lib", "lib64"]


def test_files_that_pip_has_taken_over_are_neither_replaced_nor_removed(project, tmp_path):
    project.publish_release(PYTHON_PROJECT_SOURCES)
    project.update_recipe(wheel="from: python")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    project.check_doit("install:demo", f"prefix={venv}")
    pip = [sys.executable, "-m", "pip", "--python", venv, "install", "--no-index", "--no-compile"]
    subprocess.run([*pip, "--force-reinstall", *project.root.glob("dist/*.whl")], check=True)
    assert "belongs to pip's demo-1" in project.run_expecting_failure(
        "install:demo", f"prefix={venv}"
    )
    project.check_doit("uninstall:demo", f"prefix={venv}")
    assert (capture_output(venv / "bin/demo-py"), (venv / "bin/demo").exists()) == ("one", False)
