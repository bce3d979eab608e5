"""The current code reads the files that release 0.2.0 wrote, and writes the same formats.

The `create_*` functions produced the fixtures under 0.2.0; see fixtures/0.2.0/README.md. The tests
use only the `doit` command, and depend on no message text and no derived state.
"""

import hashlib
import io
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
import zstandard

FIXTURES = Path(__file__).parent / "fixtures/0.2.0"
SOURCE_TREE = "work/demo/src"
TREE_STATE = "work/demo/.state/tree"
INSTALL_RECORD = "prefix/.mlbuild-installed.json"
CONDA_PLATFORM = f"linux-{platform.machine().replace('x86_64', '64')}"
DODO_SOURCE = "from doit_mlbuild import DOIT_CONFIG, task_mlbuild\n"
# The fixture's CMakeLists.txt kills the process that kill.pid names.
KILL_DURING_CONFIGURE = """
import os, pathlib
pathlib.Path("kill.pid").write_text(str(os.getpid()))
"""
KILL_BEFORE_LAST_RENAME = """
import os, signal, sys
def kill_before_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("work/demo/src/updated.txt"):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_before_rename)
"""
USER_DIFF = {
    "added.txt": ["+added by user"],
    "conflict.txt": ["-conflict 1", "+conflict user"],
    "merged.txt": ["-first", "+first user"],
}
USER_DIFF_AFTER_UPDATE = USER_DIFF | {"conflict.txt": ["-conflict 2", "+conflict user"]}
PACKAGE_FILES = {
    "share/demo/added.txt": "added by user\n",
    "share/demo/conflict.txt": "conflict user\n",
    "share/demo/merged.txt": "first user\n2\n3\n4\n5\nlast\n",
    "share/demo/updated.txt": "updated 1\n",
}
PACKAGE_FILES_AFTER_UPDATE = PACKAGE_FILES | {
    "share/demo/merged.txt": "first user\n2\n3\n4\n5\nlast upstream\n",
    "share/demo/updated.txt": "updated 2\n",
}


def run_doit(root, *arguments, succeeds=True, dodo_suffix=""):
    (root / "dodo.py").write_text(DODO_SOURCE + dodo_suffix)
    environment = os.environ | {"MLBUILD_CACHE": str(root.parent / "cache")}
    command = [sys.executable, "-m", "doit", *arguments]
    result = subprocess.run(
        command, cwd=root, env=environment, capture_output=True, text=True, timeout=300
    )
    output = result.stdout + result.stderr
    assert (result.returncode == 0) == succeeds and "Traceback" not in output, output
    return result


def copy_fixtures(tmp_path, *names):
    root = tmp_path / "project"
    for name in names:
        shutil.copytree(FIXTURES / name, root, dirs_exist_ok=True)
    return root


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def read_json(path):
    return json.loads(path.read_text())


def list_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def read_package(root):
    (path,) = root.glob("dist/demo-1.0-*.tar.zst")
    with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        return {m.name: archive.extractfile(m).read().decode() for m in archive if m.isfile()}


def get_diff(root):
    """Return the added and removed lines that `doit diff:demo` prints, by path."""
    changes = {}
    for line in run_doit(root, "diff:demo").stdout.splitlines():
        if line.startswith(("--- a/", "+++ b/")):
            changed_lines = changes.setdefault(line[6:].strip(), [])
        elif line.startswith(("+", "-")) and line[4:] != "/dev/null":
            changed_lines.append(line)
    return changes


# Lockfile


def publish_upstream(root, version):
    """Add `version` to a local git branch and a local conda channel, and redirect to them."""
    upstream = root.parent / "upstream"
    repository = upstream / "repository"
    repository.mkdir(parents=True, exist_ok=True)
    (upstream / "download.txt").write_text("download 1\n")
    (repository / "branch.txt").write_text(f"branch {version}\n")
    # A fixed identity and date make the commit ID equal to the one in the fixture.
    identity = {"NAME": "Test", "EMAIL": "test@example.org", "DATE": "2020-01-01T00:00:00Z"}
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_{key}": value for key, value in identity.items()}
    for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", str(version)]):
        subprocess.run(["git", *arguments], cwd=repository, env=environment, check=True)

    channel = upstream / "channel"
    packages = {}
    for subdirectory in ("noarch", CONDA_PLATFORM):
        (channel / subdirectory).mkdir(parents=True, exist_ok=True)
    for name, number in [("ccache", 1), *(("compiler", n + 1) for n in range(version))]:
        index = {"name": name, "version": str(number), "build": "h0", "build_number": 0}
        index |= {"depends": [], "subdir": CONDA_PLATFORM}
        script_path = f"etc/conda/activate.d/{name}.sh"
        paths = {"paths": [{"_path": script_path, "path_type": "hardlink"}], "paths_version": 1}
        members = {
            script_path: f"export {name.upper()}_VERSION={number}\n",
            "info/index.json": json.dumps(index),
            "info/paths.json": json.dumps(paths),
        }
        path = channel / CONDA_PLATFORM / f"{name}-{number}-h0.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for member_name, text in members.items():
                member = tarfile.TarInfo(member_name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        packages[path.name] = index | {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    (channel / "noarch/repodata.json").write_text('{"packages": {}}')
    (channel / CONDA_PLATFORM / "repodata.json").write_text(json.dumps({"packages": packages}))
    (root / "pyproject.toml").write_text(
        f"[tool.mlbuild]\nconda_channel = '{channel.as_uri()}'\n"
        f"[tool.mlbuild.rewrite]\n'file:///upstream/' = '{upstream.as_uri()}/'\n"
    )


@pytest.fixture
def locked_project(tmp_path):
    """A project whose lockfile pins version 1, while the branch and the channel have version 2."""
    root = copy_fixtures(tmp_path, "lockfile")
    replace_text(root / "configs/demo.lock", "linux-64", CONDA_PLATFORM)
    publish_upstream(root, 1)
    publish_upstream(root, 2)
    return root


def test_lockfile_selects_pinned_commit_and_toolchain(locked_project):
    run_doit(locked_project, "build:demo")
    assert read_package(locked_project) == {
        "branch.txt": "branch 1\n",
        "compiler.txt": "1\n",
        "download.txt": "download 1\n",
    }


def test_lockfile_rejects_download_with_different_checksum(locked_project):
    download = locked_project.parent / "upstream/download.txt"
    download.write_text("download 2\n")
    run_doit(locked_project, "fetch:demo", succeeds=False)
    download.write_text("download 1\n")
    run_doit(locked_project, "fetch:demo")


def test_adding_a_pin_preserves_every_lockfile_table(locked_project):
    lockfile = locked_project / "configs/demo.lock"
    expected = yaml.safe_load(lockfile.read_text())
    assert expected.keys() == {"format", "sources", "commits", "toolchains"}
    (locked_project.parent / "upstream/extra.txt").write_text("extra\n")
    with (locked_project / "configs/demo.yaml").open("a") as recipe:
        recipe.write("  - url: file:///upstream/extra.txt\n")
    run_doit(locked_project, "fetch:demo")
    expected["sources"]["file:///upstream/extra.txt"] = hashlib.sha256(b"extra\n").hexdigest()
    assert yaml.safe_load(lockfile.read_text()) == expected


# Work tree


def build_and_modify_tree(root):
    run_doit(root, "compile:demo")
    (root / SOURCE_TREE / "added.txt").write_text("added by user\n")
    (root / SOURCE_TREE / "conflict.txt").write_text("conflict user\n")
    replace_text(root / SOURCE_TREE / "merged.txt", "first", "first user")


def update_recipe_source(root):
    source = root / "configs/demo"
    (source / "conflict.txt").write_text("conflict 2\n")
    (source / "updated.txt").write_text("updated 2\n")
    (source / "removed.txt").unlink()
    replace_text(source / "merged.txt", "last", "last upstream")


def create_kept_conflict(root):
    build_and_modify_tree(root)
    run_doit(root, "keep:demo", "files=conflict.txt")


def create_killed_configure(root):
    build_and_modify_tree(root)
    result = run_doit(root, "compile:demo", succeeds=False, dodo_suffix=KILL_DURING_CONFIGURE)
    assert result.returncode == -signal.SIGKILL


def create_killed_update(root):
    create_kept_conflict(root)
    update_recipe_source(root)
    result = run_doit(root, "source:demo", succeeds=False, dodo_suffix=KILL_BEFORE_LAST_RENAME)
    assert result.returncode == -signal.SIGKILL


def test_kept_file_wins_conflict_and_byproducts_stay_out_of_diff(tmp_path):
    root = copy_fixtures(tmp_path, "project", "kept_conflict")
    update_recipe_source(root)  # Now only work/.objects has the base versions of the files.
    assert get_diff(root) == USER_DIFF
    run_doit(root, "build:demo")
    assert read_package(root) == PACKAGE_FILES_AFTER_UPDATE
    assert get_diff(root) == USER_DIFF_AFTER_UPDATE


def test_changes_during_killed_untraced_configure_count_as_local_modifications(tmp_path):
    expected_diff = USER_DIFF | {"configured.txt": ["+configure output"]}
    root = copy_fixtures(tmp_path, "project", "killed_configure")
    run_doit(root, "source:demo")  # `diff:` takes no lock, so it does not recover from a kill.
    assert (root / SOURCE_TREE / "configured.txt").exists()
    assert get_diff(root) == expected_diff
    run_doit(root, "build:demo")
    assert read_package(root) == PACKAGE_FILES
    assert get_diff(root) == expected_diff


def test_journal_keeps_interrupted_tree_update_out_of_diff(tmp_path):
    root = copy_fixtures(tmp_path, "project", "killed_update")
    update_recipe_source(root)
    assert get_diff(root) == USER_DIFF_AFTER_UPDATE


def test_build_completes_interrupted_tree_update(tmp_path):
    root = copy_fixtures(tmp_path, "project", "killed_update")
    update_recipe_source(root)
    run_doit(root, "build:demo")
    assert read_package(root) == PACKAGE_FILES_AFTER_UPDATE
    assert get_diff(root) == USER_DIFF_AFTER_UPDATE
    assert not (root / TREE_STATE / "journal.json").exists()


@pytest.mark.parametrize(
    ("fixture_name", "create_state", "file_names"),
    [
        ("kept_conflict", create_kept_conflict, ["base.json", "notes.json"]),
        ("killed_configure", create_killed_configure, ["base.json", "notes.json"]),
        ("killed_update", create_killed_update, ["base.json", "notes.json", "journal.json"]),
    ],
    ids=["kept_conflict", "killed_configure", "killed_update"],
)
def test_tree_state_is_written_in_format_1(tmp_path, fixture_name, create_state, file_names):
    root = copy_fixtures(tmp_path, "project")
    create_state(root)
    for name in file_names:
        expected = read_json(FIXTURES / fixture_name / TREE_STATE / name)
        assert read_json(root / TREE_STATE / name) == expected, name


# Install record


def create_installation(root):
    """Request demo-data and demo. demo-runtime is installed only as a dependency of demo."""
    for package in ("demo-data", "demo"):
        run_doit(root, f"install:{package}", "prefix=prefix")


def test_uninstall_removes_unrequested_dependency_and_keeps_requested_one(tmp_path):
    root = copy_fixtures(tmp_path, "project", "installed")
    expected = read_json(root / INSTALL_RECORD)
    run_doit(root, "uninstall:demo", "prefix=prefix")
    assert list_paths(root / "prefix") == [
        ".mlbuild-installed.json",
        "share",
        "share/data",
        "share/data/updated.txt",
    ]
    expected["packages"] = {"demo-data": expected["packages"]["demo-data"]}
    expected["folders"] = ["share", "share/data"]
    assert read_json(root / INSTALL_RECORD) == expected
    run_doit(root, "uninstall:demo-data", "prefix=prefix")
    assert list_paths(root / "prefix") == []


def test_recorded_dependencies_and_conflicts_are_enforced(tmp_path):
    root = copy_fixtures(tmp_path, "project", "installed")
    replace_text(root / "configs/demo.yaml", "    conflicts: demo-legacy\n", "")
    run_doit(root, "uninstall:demo-data", "prefix=prefix", succeeds=False)
    run_doit(root, "install:demo-legacy", "prefix=prefix", succeeds=False)
    assert list_paths(root / "prefix") == list_paths(FIXTURES / "installed/prefix")
    run_doit(root, "uninstall:demo", "prefix=prefix")
    run_doit(root, "install:demo-legacy", "prefix=prefix")
    assert (root / "prefix/share/legacy/updated.txt").read_text() == "updated 1\n"


def test_install_record_is_written_in_format_1(tmp_path):
    root = copy_fixtures(tmp_path, "project")
    create_installation(root)
    assert read_json(root / INSTALL_RECORD) == read_json(FIXTURES / "installed" / INSTALL_RECORD)


# dist.json and task names


def test_outdated_archives_listed_in_dist_json_are_removed(tmp_path):
    root = copy_fixtures(tmp_path, "project", "published")
    (root / "dist/demo-data-0.9.tar.zst").write_text("not listed in dist.json\n")
    replace_text(root / "configs/demo.yaml", "version: 1.0", "version: 2.0")
    run_doit(root, "build:demo-data")
    archive_names = sorted(path.name for path in root.glob("dist/*.tar.zst"))
    assert archive_names == [
        "demo-data-0.9.tar.zst",
        f"demo-data-2.0-1-{platform.machine()}.tar.zst",
    ]


def test_every_task_name_is_still_listed(tmp_path):
    root = copy_fixtures(tmp_path, "task_names")
    output = run_doit(root, "list", "--all", "--quiet", "formats=tar,pacman").stdout
    assert set((root / "tasks.txt").read_text().split()) - set(output.split()) == set()
