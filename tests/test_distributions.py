"""pacman, RPM and deb packages, installed into temporary roots by the real package managers."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import REPOSITORY_ROOT, Project

REQUIRED_TOOLS = ("pacman", "rpm", "rpmbuild", "dpkg", "dpkg-deb", "fakeroot")
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, REQUIRED_TOOLS)), reason=f"needs {REQUIRED_TOOLS}"
)
ALL_FORMATS = "formats=tar,pacman,rpm,deb"
SPECIAL_CHARACTER_PATH = "share/50% of {a} [b]*c $(d) é#"
# Added to the example recipe: a package with special characters in its metadata and paths, and
# a package that conflicts with `example`.
EXTRA_PACKAGES = f"""packages:
  example-extra:
    summary: "100%{{nil}} %(touch /pwned) $(id) \\\\"
    copy: {{"{SPECIAL_CHARACTER_PATH}": CMakeLists.txt, share/.hidden: CMakeLists.txt}}
    links: {{share/link: .hidden, share/dangling: nowhere}}
    depends: example
    optional_depends: {{python-plots>=2: "charts\\nSecond: line"}}
  rival:
    copy: {{share/rival: CMakeLists.txt}}
    conflicts: example
"""
DISTRIBUTION_NAMES = (
    "distribution_names: {deb: {python-plots: python3-plots}, rpm: {python-plots: []}}\n"
)


class PackageManager:
    root_wrapper = ("fakeroot",)

    def __init__(self, root):
        self.root = root
        root.mkdir()

    def run_command(self, *arguments):
        command = [
            *(self.root_wrapper if os.getuid() else ()),
            *self.prepare_base_command(),
            *map(str, arguments),
        ]
        env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
        result = subprocess.run(command, capture_output=True, text=True, env=env)
        return result.returncode, result.stdout + result.stderr

    def check_command(self, *arguments):
        exit_code, output = self.run_command(*arguments)
        assert exit_code == 0, output
        return output


class Pacman(PackageManager):
    filename_pattern = "{}-{}-1-*.pkg.tar.zst"
    install_flag, remove_flag, verify_flag, info_flag = "-U", "-R", "-Qkk", "-Qi"

    def prepare_base_command(self):
        (self.root / "db").mkdir(exist_ok=True)
        (self.root / "conf").write_text("[options]\nArchitecture = auto\nSigLevel = Never\n")
        path_options = {
            "root": "",
            "dbpath": "db",
            "config": "conf",
            "cachedir": "db",
            "logfile": "log",
        }
        return [
            "pacman",
            "--noconfirm",
            *(f"--{option}={self.root / path}" for option, path in path_options.items()),
        ]


class Rpm(PackageManager):
    filename_pattern = "{}-{}-1.*.rpm"
    install_flag, remove_flag, verify_flag, info_flag = "-U", "-e", "-V", "-qi"
    root_wrapper = ("unshare", "-r")  # rpm calls chroot, which fakeroot does not emulate

    def prepare_base_command(self):
        return ["rpm", f"--root={self.root}", "--dbpath=/db"]


class Dpkg(PackageManager):
    filename_pattern = "{}_{}-1_*.deb"
    install_flag, remove_flag, verify_flag, info_flag = "-i", "-r", "--verify", "-s"

    def prepare_base_command(self):
        (self.root / "var/lib/dpkg").mkdir(parents=True, exist_ok=True)
        return ["dpkg", "--force-confold", f"--root={self.root}", f"--log={self.root}/log"]


def create_example_project(directory):
    project = Project(directory / "project", directory / "cache")
    for name in ("configs/example", "patches/example"):
        shutil.copytree(REPOSITORY_ROOT / name, project.root / name)
    project.write_file(
        "configs/example.yaml", (REPOSITORY_ROOT / "configs/example.yaml").read_text()
    )
    return project


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """Return a directory containing versions 1.0 and 1.1 of the example in every format."""
    directory = tmp_path_factory.mktemp("releases")
    project = create_example_project(directory / "50% $odd")
    recipe = (project.root / "configs/example.yaml").read_text()
    recipe = recipe.replace("packages:\n", EXTRA_PACKAGES) + DISTRIBUTION_NAMES
    for version in ("1.0", "1.1"):
        project.write_file(
            "configs/example.yaml", recipe.replace("version: 1.0", f"version: {version}")
        )
        project.check_doit("build", ALL_FORMATS)
        shutil.copytree(project.root / "dist", directory / "dist", dirs_exist_ok=True)
    return directory / "dist"


@pytest.mark.parametrize("manager_class", [Pacman, Rpm, Dpkg])
def test_package_manager_installs_verifies_upgrades_and_removes_packages(
    release_directory, manager_class, tmp_path
):
    manager = manager_class(tmp_path / "root")
    package_names = ["example", "python-example", "example-extra"]

    def find_archives(version, *packages):
        return [
            next(release_directory.glob(manager_class.filename_pattern.format(name, version)))
            for name in packages
        ]

    def capture_output(*command, **env):
        return subprocess.check_output(command, env=env, text=True).strip()

    assert (
        manager_class(tmp_path / "bare").run_command(
            manager_class.install_flag, *find_archives("1.0", "example-extra")
        )[0]
        != 0
    )
    for version in ("1.0", "1.1"):
        manager.check_command(manager_class.install_flag, *find_archives(version, *package_names))
        assert "tinynn" not in manager.check_command(manager_class.verify_flag, *package_names)
        assert capture_output(manager.root / "usr/bin/tinynn", "--version") == version
        assert len(list(manager.root.glob("usr/lib/*/site-packages/tinynn-*.dist-info"))) == 1
    assert (manager.root / "usr" / SPECIAL_CHARACTER_PATH).read_text() == (
        manager.root / "usr/share/link"
    ).read_text()
    pth_contents = [
        path.read_text() for path in manager.root.glob("usr/lib/python3/dist-packages/*.pth")
    ]
    assert pth_contents == [f"/usr/lib/python3.{sys.version_info.minor}/site-packages\n"] * (
        manager_class is Dpkg
    )
    package_info = manager.check_command(manager_class.info_flag, "example-extra")
    assert "100%{nil} %(touch /pwned) $(id) \\" in package_info
    assert ("python3-plots (>= 2)" in package_info) == (manager_class is Dpkg)

    (manager.root / "usr/include/tinynn.h").write_text("altered")
    assert "tinynn.h" in manager.run_command(manager_class.verify_flag, "example")[1]
    exit_code, output = manager.run_command(
        manager_class.install_flag, *find_archives("1.1", "rival")
    )
    assert (exit_code != 0, "conflict" in output) == (True, True)
    manager.check_command(manager_class.remove_flag, *package_names)
    assert [path for path in (manager.root / "usr").rglob("*") if not path.is_dir()] == []


def test_adding_format_reruns_only_its_package_step(built):
    assert built.run_build("formats=tar,rpm").executed_tasks == ["package:demo:rpm"]
    assert sorted(built.run_build(ALL_FORMATS).executed_tasks) == [
        "package:demo:deb",
        "package:demo:pacman",
    ]
    assert sorted(name.replace(os.uname().machine, "ARCH") for name in built.digest_artifacts())[
        :3
    ] == [*("demo-1.10-1-ARCH.pkg.tar.zst", "demo-1.10-1-ARCH.tar.zst", "demo-1.10-1.ARCH.rpm")]
    built.update_recipe(license="MIT")
    assert built.run_build("formats=tar,deb").steps == ["package:demo:deb"]
    built.run_build("formats=deb")
    assert [name.partition("-1_")[0] for name in built.digest_artifacts()] == ["demo_1.10"]


def test_metadata_invalid_for_format_is_rejected_before_build(project):
    project.update_recipe(version="1.0-extra", packages="Demo: {files: '**', provides: other>=1}")
    output = project.run_expecting_failure("build", ALL_FORMATS)
    assert "in rpm, the version '1.0-extra'" in output
    assert "in deb, the provided name 'other>=1'" in output
    assert "in deb, the name 'Demo'" in output
    assert not project.src.exists()


def test_example_artifacts_are_reproducible_across_directories_and_umasks(tmp_path):
    first_project, second_project = (
        create_example_project(tmp_path / "a"),
        create_example_project(tmp_path / "a longer name"),
    )
    arguments = ("build", ALL_FORMATS, "symbols=package")
    first_project.check_doit(*arguments)
    result = second_project.run_doit(*arguments, "ccache=false", umask=0o077)
    assert result.exit_code == 0, result.output
    assert first_project.digest_artifacts(include_json=True) == second_project.digest_artifacts(
        include_json=True
    )
    assert len(first_project.digest_artifacts()) == 17
