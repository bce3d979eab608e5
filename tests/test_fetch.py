"""Source fetching: downloads, the download cache, the lockfile, archives and local checkouts."""

import hashlib
import io
import random
import signal
import subprocess
import tarfile
import zipfile

import pytest

from harness import UPSTREAM_FILES, Project, compute_sha256, create_tar, wait_until

ARCHIVE = create_tar(UPSTREAM_FILES)
LARGE_ARCHIVE = create_tar({"noise": random.Random(0).randbytes(400_000).hex()})


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def serve_source(project, server, content=ARCHIVE, name="demo.tar.gz", extra_sources=""):
    server.files[f"/{name}"] = content
    project.update_recipe(
        sources=f"- url: {server.url}/{name}\n  sha256: {compute_sha256(content)}\n{extra_sources}"
    )


@pytest.mark.parametrize("suffix", ["tar.gz", "tar.bz2", "tar.xz", "tar.zst", "zip"])
def test_each_archive_format_is_unpacked_without_top_directory(project, server, suffix):
    if suffix == "zip":
        content = create_zip({f"top/{name}": text for name, text in UPSTREAM_FILES.items()})
    else:
        content = create_tar(UPSTREAM_FILES, compression=suffix[4:])
    serve_source(project, server, content, f"demo.{suffix}")
    project.check_doit("source:demo")
    assert (project.src / "src/a.c").read_text() == UPSTREAM_FILES["src/a.c"]


def test_unpacking_preserves_modes_links_empty_directories_and_non_utf8_names(project, server):
    members = {
        "run.sh": {"text": "x", "mode": 0o755},
        "link": {"type": tarfile.SYMTYPE, "linkname": "run.sh"},
        "hard": {"type": tarfile.LNKTYPE, "linkname": "demo/run.sh"},
        "empty": {"type": tarfile.DIRTYPE},
        "caf\udce9 $x": "y",
    }
    serve_source(project, server, create_tar(members))
    project.check_doit("source:demo")
    assert (project.src / "hard").stat().st_mode & 0o111
    assert str((project.src / "link").readlink()) == "run.sh"
    assert (project.src / "empty").is_dir()
    assert (project.src / "caf\udce9 $x").read_text() == "y"
    assert project.check_doit("source:demo").steps == []


def test_plain_files_and_archive_subsets_are_written_to_their_destinations(project, server):
    server.files["/notes.txt"] = b"notes"
    extra_sources = f"""\
- {{url: "{server.url}/notes.txt", into: doc, sha512: {hashlib.sha512(b"notes").hexdigest()}}}
- {{url: "{server.url}/demo.tar.gz", into: again, from: src, exclude: main.*}}
- {{url: "{server.url}/demo.tar.gz", into: whole, unpack: false}}"""
    serve_source(project, server, extra_sources=extra_sources)
    project.check_doit("source:demo")
    assert (project.src / "doc/notes.txt").read_text() == "notes"
    assert sorted(path.name for path in (project.src / "again").iterdir()) == ["a.c", "b.c"]
    assert (project.src / "whole/demo.tar.gz").read_bytes() == ARCHIVE


def test_mirrors_are_tried_in_order_and_excluded_from_step_key(project, server):
    server.files = {"/bad/demo.tgz": b"<html>", "/good/demo.tgz": ARCHIVE}
    mirrors = [f"{server.url}/{directory}/demo.tgz" for directory in ("absent", "bad", "good")]
    project.update_recipe(sources=f"- url: {mirrors}\n  sha256: {compute_sha256(ARCHIVE)}")
    assert project.check_doit("source:demo").step_kinds == ["fetch", "source"]
    project.update_recipe(sources=f"- url: {mirrors[1]}\n  sha256: {compute_sha256(ARCHIVE)}")
    assert project.check_doit("source:demo").steps == []


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_is_retried_and_resumed(project, server, supports_ranges):
    serve_source(project, server, LARGE_ARCHIVE)
    server.faults, server.supports_ranges = [503, "truncate"], supports_ranges
    project.check_doit("fetch:demo")
    assert len(server.requests) == 3
    assert server.requests[2][1]["Range"] != "bytes=0-"


def test_killed_download_is_resumed_by_next_run(project, server, tmp_path):
    serve_source(project, server, LARGE_ARCHIVE)
    server.faults = ["stall"]
    process = project.start_doit("fetch:demo")
    wait_until(lambda: any(p.stat().st_size for p in tmp_path.glob("cache/downloads/partial/*")))
    process.send_signal(signal.SIGKILL)
    process.communicate()
    project.check_doit("source:demo")
    assert "Range" in server.requests[1][1]
    assert (project.src / "noise").stat().st_size == 800_000


def test_checksum_mismatch_reports_both_digests_and_caches_nothing(project, server):
    serve_source(project, server)
    server.files["/demo.tar.gz"] = LARGE_ARCHIVE
    output = project.run_expecting_failure()
    for expected in (
        project.find_recipe_line("url"),
        compute_sha256(ARCHIVE),
        compute_sha256(LARGE_ARCHIVE),
    ):
        assert expected in output
    server.files["/demo.tar.gz"] = ARCHIVE
    assert project.check_doit("fetch:demo").step_kinds == ["fetch"]


def test_new_version_with_old_checksum_is_not_served_from_cache(project, server):
    server.files = {"/demo-1.10.tgz": ARCHIVE, "/demo-2.tgz": LARGE_ARCHIVE}
    url = server.url + "/demo-${{ version }}.tgz"
    project.update_recipe(sources=f"- url: {url}\n  sha256: {compute_sha256(ARCHIVE)}")
    project.check_doit("fetch:demo")
    project.update_recipe(version="2")
    assert "wrong checksum" in project.run_expecting_failure()


def test_source_without_checksum_is_pinned_and_pin_is_enforced(project, server, tmp_path):
    server.files["/demo.tgz"] = ARCHIVE
    project.update_recipe(sources=f"- url: {server.url}/demo.tgz")
    project.check_doit("source:demo")
    assert compute_sha256(ARCHIVE) in (project.root / "configs/demo.lock").read_text()
    assert project.check_doit("source:demo").steps == []
    server.files["/demo.tgz"] = LARGE_ARCHIVE
    project.env["MLBUILD_CACHE"] = str(tmp_path / "another")
    assert "pinned in configs/demo.lock" in project.run_expecting_failure()


def test_concurrent_projects_with_shared_cache_download_once(project, server, tmp_path):
    other = Project(tmp_path / "other", tmp_path / "cache")
    for current_project in (project, other):
        serve_source(current_project, server, LARGE_ARCHIVE)
    processes = [current_project.start_doit("source:demo") for current_project in (project, other)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0, 0]
    assert len(server.requests) == 1
    assert (other.src / "noise").read_bytes() == (project.src / "noise").read_bytes()


def test_credentials_are_absent_from_output_logs_lockfile_and_packages(project, server, tmp_path):
    server.files["/demo.tgz"] = ARCHIVE
    server.files["/x.patch"] = b"--- a/README\n+++ b/README\n@@ -1 +1 @@\n-demo\n+patched\n"
    base_url = server.url.replace("//", "//user:hunter2@")
    project.update_recipe(
        sources=f"- url: {base_url}/demo.tgz?token=hunter2",
        prepare=f"- patch: {base_url}/x.patch?token=hunter2",
    )
    server.faults = [403]
    output = (
        project.run_expecting_failure()
        + project.run_build().output
        + project.check_doit("list", "--all").output
    )
    assert "HTTP 403" in output
    assert "Authorization" in server.requests[-1][1]
    assert project.read_members()["share/README"] == b"patched\n"
    files_with_secret = [
        p for p in tmp_path.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()
    ]
    assert files_with_secret == [project.recipe_path]
    assert "hunter2" not in output


def create_symlink_member(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


@pytest.mark.parametrize(
    "members",
    [
        {"../../escaped": "x"},
        {"out": create_symlink_member("../.."), "out/escaped": "x"},
        {"out": create_symlink_member("/tmp")},
        {"a/up": create_symlink_member(".."), "out": create_symlink_member("a/up/..")},
        {"hard": {"type": tarfile.LNKTYPE, "linkname": "../../../dodo.py"}},
        {"device": {"type": tarfile.CHRTYPE}},
    ],
)
def test_unsafe_tar_member_is_rejected(project, server, tmp_path, members):
    serve_source(project, server, create_tar(UPSTREAM_FILES | members))
    assert "refusing" in project.run_expecting_failure("source:demo")
    assert not project.src.exists()
    assert not list(tmp_path.rglob("escaped"))


def test_zip_path_traversal_is_rejected(project, server):
    serve_source(project, server, create_zip({"a": "a", "../escaped": "x"}), "demo.zip")
    assert "refusing demo.zip" in project.run_expecting_failure("source:demo")


def test_invalid_archive_is_not_pinned(project, server):
    server.files["/demo.tgz"] = b"<html>Please sign in</html>"
    project.update_recipe(sources=f"- url: {server.url}/demo.tgz")
    assert "not a readable archive" in project.run_expecting_failure("fetch:demo")
    assert not (project.root / "configs/demo.lock").exists()


def test_debian_source_is_fetched_from_configured_mirror_pool(project, server):
    server.files["/debian/pool/contrib/libd/libdemo/libdemo_1.10+ds.orig.tar.gz"] = ARCHIVE
    project.update_recipe(
        sources="- debian: libdemo_${{ version }}+ds.orig.tar.gz\n  component: contrib"
    )
    project.check_doit("source:demo", f"debian_mirror={server.url}/debian")
    assert (project.src / "README").exists()
    assert "127.0.0.1" not in (project.root / "configs/demo.lock").read_text()


def test_pypi_source_is_fetched_from_pip_index(project, server):
    names = ["my_demo-1.1.tar.gz", "my_demo-1.10-py3-none-any.whl", "my_demo-1.10.tar.gz"]
    index_page = "".join(f'<a href="../../files/{name}#sha256=0">{name}</a>' for name in names)
    server.files = {"/simple/my-demo/": index_page.encode(), f"/files/{names[2]}": ARCHIVE}
    project.env |= {"PIP_INDEX_URL": f"{server.url}/simple", "PIP_CONFIG_FILE": "/dev/null"}
    project.env.pop("PIP_EXTRA_INDEX_URL", None)
    project.update_recipe(sources="- pypi: My_Demo==${{ version }}")
    project.check_doit("source:demo")
    assert (project.src / "README").exists()
    project.update_recipe(version="3")
    assert "no source archive or pure wheel of my-demo 3" in project.run_expecting_failure(
        "source:demo"
    )


def test_corrupt_content_store_is_repaired(project, tmp_path):
    project.check_doit("fetch:demo")
    blob_paths = list(tmp_path.glob("cache/objects/*/*"))
    assert blob_paths
    for path in blob_paths:
        path.write_text("corrupt")
    project.write_patch("one.patch", "src/a.c", "return 1", "return 7")
    project.update_recipe(prepare="- patch: one.patch")
    project.run_build()
    assert project.run_packaged_program() == "7 2"


@pytest.mark.parametrize("source_kind", ["path", "override"])
def test_local_checkout_is_built_incrementally_and_never_modified(project, source_kind):
    for name, text in (
        UPSTREAM_FILES | {".gitignore": "*.tmp\n", "ignored.tmp": "ignored"}
    ).items():
        project.write_file(f"../checkout/{name}", text)
    checkout = project.root.parent / "checkout"
    subprocess.run(["git", "init", "--quiet", checkout], check=True)
    project.update_recipe(prepare="- {replace: return 1, with: return 7, files: src/a.c}")
    args = ["source=../checkout"] if source_kind == "override" else []
    if source_kind == "path":
        project.update_recipe(sources="- path: ../checkout")
    project.run_build(*args)
    project.write_file("../checkout/include/common.h", "#define COMMON 1\n")
    original_snapshot = project.take_snapshot("../checkout")
    assert "../checkout/include/common.h changed" in project.check_doit("why:demo", *args).output
    assert project.run_build(*args).compiled_sources == ["b.c"]
    assert project.run_packaged_program() == "7 3"
    assert project.take_snapshot("../checkout") == original_snapshot
    assert not (project.src / "ignored.tmp").exists()
    assert project.run_build(*args).steps == []
