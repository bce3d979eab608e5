"""Files outside the prefix, links, and versions, in archives and distribution packages."""

import os
import re
import subprocess
from itertools import pairwise

import pytest

import test_distributions
from doit_mlbuild.packaging.formats import deb, pacman
from doit_mlbuild.packaging.metadata import Metadata
from harness import Project
from test_distributions import ALL_FORMATS, Dpkg, Pacman, Rpm
from test_packages import PYTHON_PROJECT_SOURCES

pytestmark = test_distributions.pytestmark
INSTALL_SCRIPT = """
script:
  run:
    - cc -shared -fPIC src/a.c -o liba.so && cc -Iinclude src/main.c src/b.c -L. -la -o demo
  install:
    - install -D liba.so -t "$DESTDIR/opt/demo/lib" && install -D demo -t "$DESTDIR/usr/bin"
    - install -Dm644 README "$DESTDIR/etc/demo/config" && cd "$DESTDIR"
    - ln usr/bin/demo usr/bin/hard && ln -s "$DESTDIR/usr/bin/demo" usr/bin/destdir
    - ln -s /etc/demo/config usr/bin/absolute && ln -s ../../usr/bin/demo etc/demo/relative
"""
PACKAGES = """
demo: {files: "**"}
exact: {copy: {share/exact: README}, depends: [virtual=1.0, virtual<=1.0]}
newer: {copy: {share/newer: README}, depends: virtual>1.0}
provider: {copy: {share/provider: README}, provides: virtual=1.0-3}
"""


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Return a project, and its packages of version 2.7.0-rc1 and then 2.7.0, by version."""
    directory = tmp_path_factory.mktemp("system")
    project, archives = Project(directory / "project", directory / "cache"), {}
    for version in ("2.7.0-rc1", "2.7.0"):
        project.publish_release({"README": version})
        project.update_recipe(version=version, build=INSTALL_SCRIPT, packages=PACKAGES)
        project.check_doit("build", ALL_FORMATS)
        archives[version] = directory / version
        subprocess.run(["cp", "-r", project.root / "dist", archives[version]], check=True)
    return project, archives


def install_packages(manager, directory, *names):
    patterns = (manager.filename_pattern.format(name, "2*") for name in names)
    return manager.run_command(manager.install_flag, *(next(directory.glob(p)) for p in patterns))


def check_installed_links(root, prefix, configuration):
    for program in (prefix / "bin/hard", prefix / "bin/destdir", root / "etc/demo/relative"):
        assert program.samefile(prefix / "bin/demo")
    assert subprocess.check_output([prefix / "bin/hard"], env={}, text=True) == "1 2\n"
    assert (prefix / "bin/absolute").read_text() == configuration


@pytest.mark.parametrize("manager_class", [Pacman, Rpm, Dpkg])
def test_pre_release_upgrades_and_keeps_edited_configuration(releases, manager_class, tmp_path):
    manager, archives = manager_class(tmp_path / "root"), releases[1]
    assert install_packages(manager, archives["2.7.0-rc1"], "demo")[0] == 0
    check_installed_links(manager.root, manager.root / "usr", "2.7.0-rc1")
    (manager.root / "etc/demo/config").write_text("edited")
    exit_code, output = install_packages(manager, archives["2.7.0"], "demo")
    assert (exit_code, "downgrad" in output) == (0, False), output
    check_installed_links(manager.root, manager.root / "usr", "edited")


@pytest.mark.parametrize("manager_class", [Pacman, Rpm, Dpkg])
def test_constraint_without_release_compares_only_the_version(releases, manager_class, tmp_path):
    manager, directory = manager_class(tmp_path / "root"), releases[1]["2.7.0"]
    exit_code, output = install_packages(manager, directory, "provider", "exact")
    assert exit_code == 0, output
    assert install_packages(manager, directory, "newer")[0] != 0


def test_system_directories_are_installed_under_the_prefix(releases, tmp_path):
    project = releases[0]
    project.check_doit("install:demo", f"prefix={tmp_path}")
    check_installed_links(tmp_path, tmp_path, "2.7.0")
    assert project.read_members()["bin/hard"] == "bin/demo"


def test_prefix_under_opt_and_usr_etc_stay_where_the_build_put_them(project):
    project.publish_release(PYTHON_PROJECT_SOURCES, cmake="install(FILES README DESTINATION etc)\n")
    project.update_recipe(wheel="from: python")
    for prefix in ("/usr", "/opt/demo"):
        project.update_recipe(build=f"cmake: {{defines: {{CMAKE_INSTALL_PREFIX: {prefix}}}}}")
        project.run_build("formats=deb")
        listing = subprocess.check_output(["dpkg-deb", "-c", *project.root.glob("dist/*.deb")])
        assert os.fsencode(f" .{prefix}/etc/README\n") in listing
        assert re.search(rb" \./usr/lib/python3[.\d]+/site-packages/demo/old.py", listing)


def test_system_directories_merge_with_those_of_the_prefix(project):
    paths = ["etc/demo/a", "usr/etc/b", "usr/lib/c", "usr/lib/udev/d"]
    install = [
        f'install -D README "$DESTDIR/{path.replace("usr/lib/u", "lib/u")}"' for path in paths
    ]
    project.update_recipe(
        build=f"script: {{run: ':', install: {install}}}",
        packages="demo: {files: '**', links: {bin/c: /usr/lib/c}}",
    )
    project.run_build("formats=tar,deb")
    listing = subprocess.check_output(
        ["dpkg-deb", "-c", *project.root.glob("dist/*.deb")], text=True
    )
    assert re.findall(r"(?m)^-.* \./(.*)", listing) == paths
    assert project.read_members()["bin/c"] == "../lib/c"


def test_pre_releases_sort_in_order_and_other_versions_are_unchanged():
    def translate_version(format_type, version):
        package = Metadata("demo", version, "1", 0, "", "", "", "", "", {})
        return format_type().translate_versions(package).version

    ordered = [
        "2.7.0.dev3",
        "2.7.0a1",
        "2.7.0-beta.2",
        "2.7.0rc1",
        "2.7.0",
        "2.7.0.post1.dev1",
        "2.7.0.post1",
    ]
    for old, new in pairwise(translate_version(deb.Deb, each) for each in ordered):
        subprocess.run(["dpkg", "--compare-versions", old, "lt", new], check=True)
    for version in ("0.0.b4567", "1.0.c123456", "1.1.1w", "1.0+cu126"):
        assert translate_version(deb.Deb, version) == version
    assert translate_version(pacman.Pacman, "1.0+dfsg~rc1") == "1.0+dfsgrc1"
    assert translate_version(pacman.Pacman, "1.0~20240101") == "1.0pre20240101"
