"""Recipe generation by `doit-mlbuild init` from a URL, a directory or a Git repository."""

import lzma

import pytest

from harness import UPSTREAM_FILES, Project, create_tar
from repositories import Repository
from test_systems import MAKEFILE


@pytest.fixture
def empty_project(tmp_path):
    project = Project(tmp_path / "project", tmp_path / "cache")
    (project.root / "dodo.py").unlink()
    return project


def test_init_from_url_detects_name_version_and_backend(empty_project, server):
    nested_files = {f"native/{name}": text for name, text in UPSTREAM_FILES.items()} | {
        "LICENSE": "MIT"
    }
    server.files["/demo/archive/refs/tags/v1.10.tar.gz"] = create_tar(nested_files)
    url = f"{server.url}/demo/archive/refs/tags/v1.10.tar.gz"
    assert "doit build:demo" in empty_project.run_cli("init", url).stdout
    empty_project.run_build()
    assert (empty_project.run_packaged_program(), len(server.requests)) == ("1 2", 1)
    assert "share/licenses/demo/LICENSE" in empty_project.read_members()
    assert next(iter(empty_project.digest_artifacts())).startswith("demo-1.10-1")

    empty_project.edit_source("native/src/a.c", "return 1", "return 7")
    empty_project.check_doit("save:demo", "name=seven")
    original_recipe = empty_project.recipe_path.read_text()
    assert "--name" in empty_project.run_cli("init", url).stderr
    assert empty_project.recipe_path.read_text() == original_recipe
    assert (empty_project.run_build().compiled_sources, empty_project.run_packaged_program()) == (
        ["a.c"],
        "7 2",
    )


def test_init_from_directory_with_special_characters_in_name(empty_project):
    source_directory = "../my: #${{ code }}"
    for name, text in (UPSTREAM_FILES | {"Makefile": MAKEFILE}).items():
        if name != "CMakeLists.txt":
            empty_project.write_file(f"{source_directory}/{name}", text)
    assert empty_project.run_cli("init", source_directory, "--name", "demo").returncode == 0
    empty_project.run_build()
    assert empty_project.run_packaged_program() == "1 2"


def test_init_from_git_repository(empty_project, tmp_path):
    repository = Repository(tmp_path / "demo.git")
    repository.commit(UPSTREAM_FILES)
    empty_project.run_cli("init", repository.url)
    empty_project.run_build()
    assert empty_project.run_packaged_program() == "1 2"


def test_init_writes_no_recipe_for_missing_or_rejected_url(empty_project, server):
    assert "HTTP 404" in empty_project.run_cli("init", f"{server.url}/demo-1.tar.gz").stderr
    result = empty_project.run_cli(
        "init", f"{server.url.replace('//', '//me:secret@')}/demo-1.tar.gz"
    )
    assert ("netrc" in result.stderr, "secret" in result.stderr) == (True, False)
    assert not empty_project.recipe_path.exists()


def test_init_from_debian_package_or_upstream_archive(empty_project, server):
    file_name = "demo_1.10+dfsg.orig.tar.gz"
    index = f"Package: demo\nChecksums-Sha256:\n {'0' * 64} 1 {file_name}\n"
    server.files["/dists/stable/main/source/Sources.xz"] = lzma.compress(b"")
    server.files["/dists/unstable/main/source/Sources.xz"] = lzma.compress(index.encode())
    server.files[f"/pool/main/d/demo/{file_name}"] = create_tar(UPSTREAM_FILES)
    empty_project.write_file("pyproject.toml", f"[tool.mlbuild]\ndebian_mirror = '{server.url}'\n")
    empty_project.write_file(f"files/{file_name}", create_tar(UPSTREAM_FILES))
    assert "Its versions: 1.10" in empty_project.run_cli("init", "debian:demo=2").stderr
    for argument, source in [
        ("debian:demo", "debian: demo_${{ version }}+dfsg.orig.tar.gz"),
        (f"files/{file_name}", f"path: files/{file_name}"),
    ]:
        assert empty_project.run_cli("init", argument).returncode == 0
        text = empty_project.recipe_path.read_text()
        assert f"name: demo\nversion: 1.10\n\nsources:\n  - {source}\n" in text
        assert "cmake:" in text
        empty_project.recipe_path.unlink()
