"""Sources as they are really published: mislabeled, made on a Mac, in Git LFS, or too large."""

import gzip
import io
import os
import subprocess
import zipfile

import pytest
import zstandard

from doit_mlbuild.source import limits
from harness import UPSTREAM_FILES, compute_sha256, create_tar
from repositories import Repository, run_git
from servers import require_program
from test_fetch import ARCHIVE, create_zip

ZIP = create_zip({"top/README": "demo\n"})
TAR = gzip.decompress(ARCHIVE)
APPLE_DOUBLE = "\0\5\26\7"


def set_file_source(project, name, content, keys=""):
    path = project.write_file(f"../files/{name}", content).resolve()
    project.update_recipe(sources=f"- {{url: '{path.as_uri()}', {keys}}}")


def list_source_files(project):
    return sorted(str(p.relative_to(project.src)) for p in project.src.rglob("*") if p.is_file())


def test_archive_is_unpacked_by_its_content(project):
    two_frames = zstandard.compress(TAR[:1000]) + zstandard.compress(TAR[1000:])
    for name, content, keys in [
        ("v1.2", ARCHIVE, ""),
        ("download.php", ARCHIVE, ""),
        ("demo.crate", ARCHIVE, ""),
        ("demo.gz", ARCHIVE, ""),
        ("zip.tar.gz", ZIP, ""),
        ("tar.zip", TAR, ""),
        ("frames.tar.xz", two_frames, ""),
        ("demo.src", ZIP, "unpack: true"),
    ]:
        set_file_source(project, name, content, keys)
        project.check_doit("source:demo")
        assert "README" in list_source_files(project), name


def test_file_of_another_type_stays_a_file(project):
    for name, content in [
        ("tool.jar", ZIP),
        ("model.nemo", TAR),
        ("model.pth.tar", ZIP),
        ("words.txt.gz", gzip.compress(b"words")),
        ("tool-1.0-linux", b"\x7fELF" + ZIP),
    ]:
        set_file_source(project, name, content)
        output = project.check_doit("source:demo").output
        assert list_source_files(project) == [name]
        assert ("Set 'unpack: true'" in output) == (content in (ZIP, TAR))


def test_unusable_download_is_an_error_that_names_the_cause(project):
    for name, content, cause in [
        ("demo.tar.gz", "<!DOCTYPE html>", "an HTML page"),
        ("repository", "\n<html>", "an HTML page"),
        ("demo.tgz", "", "it is empty"),
        ("demo.7z", b"7z\xbc\xaf", "unsupported format 7z"),
        ("zipball", ZIP, "'unpack: false'"),
        ("cut.tgz", ARCHIVE[:-200], "not a readable archive"),
        ("crc.tgz", ARCHIVE[:-8] + bytes(8), "CRC check failed"),
        ("header.tar", TAR[:1030] + b"??" + TAR[1032:], "bad checksum"),
        ("download", b"Rar!", "unsupported format RAR"),
    ]:
        set_file_source(project, name, content)
        output = project.run_expecting_failure("source:demo")
        assert f"configs/demo.yaml:8: {name}" in output
        assert cause in output
    assert not (project.root / "configs/demo.lock").exists()


def test_macos_metadata_is_dropped_and_zip_names_are_decoded(project):
    files = {"demo/a.c": "", "demo/._own": "text", "demo/é": ""}
    metadata = {"._demo": APPLE_DOUBLE, ".DS_Store": "x", "demo/._a.c": APPLE_DOUBLE}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in (files | {"__MACOSX/demo/._a.c": APPLE_DOUBLE}).items():
            archive.writestr(name.replace("é", "@@"), text)  # so that the UTF-8 flag is not set
    for name, content in [
        ("demo.tgz", create_tar(metadata | files, "")),
        ("demo.zip", buffer.getvalue().replace(b"demo/@@", "demo/é".encode())),
    ]:
        set_file_source(project, name, content)
        project.check_doit("source:demo")
        assert list_source_files(project) == ["._own", "a.c", "é"]


def test_local_archive_is_verified_against_its_checksum(project):
    project.write_file("demo.tgz", ARCHIVE)
    project.update_recipe(sources=f"- {{path: demo.tgz, sha256: {compute_sha256(ARCHIVE)}}}")
    project.check_doit("source:demo")
    assert project.check_doit("source:demo").steps == []
    project.write_file("demo.tgz", TAR)
    assert f"got {compute_sha256(TAR)}" in project.run_expecting_failure("source:demo")
    project.update_recipe(sources=f"- {{path: configs, sha256: {compute_sha256(ARCHIVE)}}}")
    assert "configs is a directory" in project.run_expecting_failure("source:demo")


def test_checkout_follows_ignore_rules_of_nested_submodules(project, tmp_path):
    inner = Repository(tmp_path / "checkout/a/b", {".gitignore": "*.o\n", "kept.c": ""})
    (inner.path / "x.o").touch()
    for directory, name in ((inner.path.parent, "b"), (inner.path.parents[1], "a")):
        (directory / ".gitmodules").write_text(f'[submodule "{name}"]\npath = {name}\n')
        run_git(directory, "init", "--quiet")
    (tmp_path / "checkout/a/own.o").touch()
    project.update_recipe(sources="- {path: ../checkout, exclude: '**/.git*'}")
    project.check_doit("source:demo")
    assert list_source_files(project) == ["a/b/kept.c", "a/own.o"]


@pytest.fixture
def lfs_repository(tmp_path):
    require_program("git-lfs")
    repository = Repository(tmp_path / "repository", UPSTREAM_FILES)
    run_git(repository.path, "lfs", "install", "--local", "--skip-repo")
    files = {"data/a, [b].bin": "weights", "unused.bin": "unused"}
    repository.commit({".gitattributes": "*.bin filter=lfs -text\n", **files})
    (unused,) = repository.path.glob(f".git/lfs/objects/*/*/{compute_sha256(b'unused')}")
    unused.unlink()
    return repository


def test_lfs_files_that_the_source_selects_are_fetched(project, lfs_repository):
    project.update_recipe(sources=f"- git: {lfs_repository.url}")
    assert "Git LFS files data/a, [b].bin, unused.bin" in project.run_expecting_failure(
        "source:demo"
    )
    project.update_recipe(sources=f"- {{git: '{lfs_repository.url}', from: data}}")
    project.check_doit("source:demo")
    assert (project.src / "a, [b].bin").read_text() == "weights"


def test_lfs_pointer_is_kept_on_request_but_not_packaged(project, lfs_repository):
    project.update_recipe(
        sources=f"- {{git: '{lfs_repository.url}', lfs: false}}",
        build="script: ':'",
        packages="demo: {copy: {model: unused.bin}}",
    )
    assert "model in demo is only a Git LFS pointer" in project.run_expecting_failure()


def test_every_kind_of_source_is_refused_by_size_without_reading_it(project, server):
    path = project.write_file("../large/data/weights.bin", "").resolve()
    project.write_file("../large/README", "")
    os.truncate(path, limits.MAX_BYTES + 1)
    subprocess.run(["tar", "-cSf", "sparse.tar", "large"], cwd=path.parents[2], check=True)
    server.files["/large.tgz"], server.faults[:] = ARCHIVE, [{"Content-Length": 101 << 30}]
    for source in (
        "path: ../large",
        f"path: {path}",
        "path: ../sparse.tar",
        f"url: {path.as_uri()}",
        f"url: {server.url}/large.tgz",
    ):
        project.update_recipe(sources=f"- {source}")
        assert "100 GiB" in project.run_expecting_failure("source:demo"), source
    for keys in ("exclude: data", "only: README"):
        project.update_recipe(sources=f"- {{path: ../large, {keys}}}")
        project.check_doit("source:demo")
        assert list_source_files(project) == ["README"]


def test_git_tree_is_refused_by_size_before_export(project, tmp_path):
    repository = Repository(tmp_path / "repository", {"blob": "0" * (20 << 20)})
    blob = run_git(repository.path, "rev-parse", "HEAD:blob")
    entries = "".join(f"100644 {blob}\t{index}\n" for index in range(5200))
    command = ["git", "update-index", "--index-info"]
    subprocess.run(command, cwd=repository.path, input=entries, text=True, check=True)
    run_git(repository.path, "commit", "--quiet", "--message=large")
    project.update_recipe(sources=f"- git: {repository.url}")
    assert "100 GiB" in project.run_expecting_failure("source:demo")


def test_old_git_is_named_before_any_step(project):
    git = project.write_file("../bin/git", "#!/bin/sh\necho git version 1.8.3.1\n", executable=True)
    project.env["PATH"] = f"{git.parent}:{project.env['PATH']}"
    result = project.run_doit("build:demo")
    assert "git 2.20 or later is required" in result.output
    assert (result.exit_code, result.executed_tasks) == (3, [])
