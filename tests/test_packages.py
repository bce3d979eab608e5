"""Package splitting, archiving and testing, and wheel builds."""

import zipfile

import pytest

SPLIT_PACKAGES = """
demo-doc:
  files: share
  copy: {share/licenses/header: include/common.h}
  links: {share/doc: README}
  depends: demo>=1
  test: [demo, test -s "$PREFIX/share/doc"]
demo:
  files: "**"
  test: test ! -e "$PREFIX/share"
"""
PYTHON_PROJECT_SOURCES = {
    "python/pyproject.toml": '[project]\nname = "demo"\nversion = "1"\n'
    'scripts = {demo-py = "demo:main"}\n',
    "python/demo/__init__.py": "def main(): print('one')\n",
    "python/demo/old.py": "",
}


def test_file_goes_to_first_matching_package_and_dependencies_are_built(project):
    project.update_recipe(packages=SPLIT_PACKAGES)
    assert project.check_doit("build:demo-doc").steps[-2:] == ["test:demo", "test:demo-doc"]
    assert project.read_members().keys() == {"bin/demo"}
    assert project.read_members("demo-doc") == {
        "share/README": b"demo\n",
        "share/doc": "README",
        "share/licenses/header": b"#define COMMON 0\n",
    }


def test_only_package_with_changed_files_is_archived_and_tested(project):
    project.update_recipe(packages=SPLIT_PACKAGES)
    project.check_doit("build")
    project.edit_source("README", "demo", "edited")
    assert project.check_doit("build").steps[-3:] == [
        "stage:demo",
        "package:demo-doc",
        "test:demo-doc",
    ]
    project.update_recipe(packages=SPLIT_PACKAGES.replace("licenses/header", "licenses/other"))
    assert project.check_doit("build").steps == ["package:demo-doc", "test:demo-doc"]


def test_every_staged_file_must_be_packaged_or_dropped(project):
    project.update_recipe(packages="demo: {files: bin}")
    assert (
        f"{project.find_recipe_line('files')} no package takes share/README"
        in project.run_expecting_failure()
    )
    project.update_recipe(drop="share")
    assert project.run_build().steps == ["package:demo"]
    project.update_recipe(packages="demo: {files: bin}\nextra: {files: lib}")
    assert "package 'extra' would be empty" in project.run_expecting_failure("build:extra")


def test_removed_package_is_deleted_from_dist_and_user_files_are_kept(project):
    project.update_recipe(packages=SPLIT_PACKAGES)
    project.check_doit("build")
    project.write_file("dist/demo-0.9-1.tar.gz", "mine")
    project.update_recipe(packages='demo: {files: "**"}')
    project.run_build()
    assert sorted(name[:9] for name in project.digest_artifacts()) == ["demo-0.9-", "demo-1.10"]


def test_failing_package_test_reruns_until_it_passes(project):
    project.write_file("configs/demo/expected", "7 2\n")
    project.update_recipe(
        packages='demo: {files: "**", test: {files: expected, run: demo | diff - expected}}'
    )
    for _ in range(2):
        assert "< 1 2" in project.run_expecting_failure()
    project.write_file("configs/demo/expected", "1 2\n")
    assert project.run_build().steps == ["test:demo"]


def test_installing_outside_prefix_is_an_error(project):
    project.publish_release(cmake="install(FILES README DESTINATION /data)\n")
    assert "outside its prefix /usr: /data/README" in project.run_expecting_failure()


@pytest.fixture
def wheel_project(project):
    project.publish_release(PYTHON_PROJECT_SOURCES)
    project.update_recipe(
        wheel="from: python",
        packages="python-demo: {files: lib/python*, test: demo-py}\ndemo: {files: '**'}",
    )
    return project


def list_wheel_members(project):
    (path,) = project.root.glob("dist/*.whl")
    return {name for name in zipfile.ZipFile(path).namelist() if name.startswith("demo/")}


def test_wheel_is_rebuilt_only_when_its_inputs_change(wheel_project):
    project = wheel_project
    assert "wheel" not in project.run_build().step_kinds
    project.check_doit("build")
    original_digests = project.digest_artifacts()
    assert project.read_members("python-demo")["bin/demo-py"].startswith(
        b"#!/usr/bin/env python3\n"
    )
    assert project.check_doit("diff:demo").output.endswith("has no local modifications\n")

    project.edit_source("src/a.c", "return 1", "return 7")
    assert "wheel" not in project.check_doit("build").step_kinds
    project.edit_source("python/demo/__init__.py", "one", "two")
    assert project.check_doit("build").step_kinds[-3:] == ["wheel", "package", "test"]
    (project.src / "python/demo/old.py").unlink()
    project.check_doit("build")
    assert list_wheel_members(project) == {"demo/__init__.py"}

    project.check_doit("discard:demo")
    project.check_doit("build")
    assert project.digest_artifacts() == original_digests


def test_wheel_tracks_build_directory_files_read_by_its_backend(wheel_project):
    setup_script = "import os, shutil, setuptools\n"
    setup_script += (
        "shutil.copy(os.environ['BUILD_DIR'] + '/demo', 'demo/program.py')\nsetuptools.setup()\n"
    )
    wheel_project.publish_release({"python/setup.py": setup_script})
    wheel_project.check_doit("build:python-demo")
    wheel_project.edit_source("src/a.c", "int spare = 0", 'char spare[] = "renamed"')
    wheel_project.check_doit("build:python-demo")
    members = wheel_project.read_members("python-demo")
    assert any(b"renamed" in members[name] for name in members if name.endswith("program.py"))


def test_package_applies_fixups_links_and_licenses(project):
    script_files = {"python/demo/tool.py": "#!/usr/bin/env python\n"}
    project.publish_release(PYTHON_PROJECT_SOURCES | script_files)
    package_template = """
    demo:
      files: "**"
      licenses: include/common.h
      links: {lib/python*/site-packages/demo/program: ../../../../bin/demo}
      fixups:
        - {sed: '1s|env python$|%s|', files: '**/*.py'}
        - {replace: 'Version: 1', with: 'Version: 1.post1', files: '**/METADATA'}
        - remove: '**/old.py'
    """
    project.update_recipe(wheel="from: python", packages=package_template % "python3")
    project.run_build()
    members = {
        path.rpartition("site-packages/")[2]: content
        for path, content in project.read_members().items()
    }
    assert members["demo/tool.py"] == b"#!/usr/bin/python3\n"
    assert b"Version: 1.post1" in members["demo-1.dist-info/METADATA"]
    assert members["demo/program"] == "../../../../bin/demo"
    assert members["share/licenses/demo/common.h"] == b"#define COMMON 0\n"
    assert "demo/old.py" not in members
    project.update_recipe(packages=package_template % "pypy")
    assert project.run_build().steps == ["package:demo"]
    project.update_recipe(packages=(package_template % "pypy").replace("old.py", "gone.py"))
    assert (
        f"{project.find_recipe_line('gone')} remove in package 'demo': it matches no"
        in project.run_expecting_failure()
    )


def test_wheel_can_be_built_by_custom_script(project):
    project.publish_release(PYTHON_PROJECT_SOURCES)
    project.update_recipe(wheel="from: python\nrun: 'true'")
    assert "the script left 0 wheels" in project.run_expecting_failure()
    project.update_recipe(wheel="""from: python\nrun: '"$PYTHON" -m build -nxw -o "$WHEEL_DIR"'""")
    project.run_build()
    assert "demo-1-py3-none-any.whl" in project.digest_artifacts()


def test_info_shows_package_relations_and_changing_them_reruns_no_step(built):
    relations = "provides: [a, b], conflicts: c, replaces: d, optional_depends: {e: for plots}"
    built.update_recipe(epoch="1", packages=f"demo: {{files: '**', {relations}}}")
    assert built.run_build().steps == []
    info_output = built.check_doit("info", "build:demo").output.replace("'", "")
    for expected in ("1:1.10-1", "provides: a, b", "conflicts: c", "replaces: d", "e (for plots)"):
        assert expected in info_output


def test_wheel_inputs_exclude_files_read_by_concurrent_steps(project):
    setup_script = (
        "import setuptools, time; time.sleep(0.5); setuptools.setup(name='demo', version='1')"
    )
    slow_install_cmake = (
        'install(CODE "execute_process(COMMAND sleep 0.3)")\ninstall(TARGETS demo)\n'
    )
    project.publish_release({"python/setup.py": setup_script}, cmake=slow_install_cmake)
    project.update_recipe(
        wheel="from: python",
        packages='python-demo: {files: lib}\ndemo: {files: "**", licenses: README}',
    )
    project.check_doit("build")
    project.edit_source("src/a.c", "return 1", "return 7")
    project.edit_source("README", "demo", "edited")
    assert "wheel" not in project.check_doit("build").step_kinds
