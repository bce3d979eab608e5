"""Dependency lists in the source tree, mirrors, proxies and offline builds."""

import hashlib
import shutil

import pytest

from harness import compute_sha256, create_tar

ROW_PATTERN = r"'^(?P<name>\w+);(?P<url>[^;]+);(?P<checksum>\w+)$'"
FETCH_CONTENT_CMAKE = """
include(FetchContent)
FetchContent_Declare(numbers URL http://127.0.0.1:9/never-requested)
FetchContent_MakeAvailable(numbers)
target_link_libraries(demo numbers)
"""


def create_dependency_archive(value):
    files = {
        "CMakeLists.txt": "add_library(numbers n.c)",
        "n.c": f"int n(void) {{ return {value}; }}\n",
    }
    return create_tar(files)


def format_dependency_row(server, name, path):
    return f"{name};{server.url}{path};{hashlib.sha1(server.files[path]).hexdigest()}\r\n"


def set_prepare_items(project, extra_keys="", preceding_items="", following_items=""):
    """Set the recipe's `prepare` section to a fetch item for deps.txt and the given items."""
    default_keys = f"pattern: {ROW_PATTERN}, into: deps, rename: {{num: numbers}}, skip: win_*"
    item = f"- {{fetch: deps.txt, {default_keys}, {extra_keys}}}"
    project.update_recipe(prepare=f"{preceding_items}\n{item}\n{following_items}")


@pytest.fixture
def dependency_project(project, server):
    server.files = {f"/v{value}.tar.gz": create_dependency_archive(value) for value in (5, 6)}
    dependency_list = (
        "# name;url;sha1\r\n"
        + format_dependency_row(server, "num", "/v5.tar.gz")
        + format_dependency_row(server, "win_tool", "/v6.tar.gz")
    )
    files = {"deps.txt": dependency_list, "src/a.c": "int n(void);\nint a(void) { return n(); }\n"}
    project.publish_release(files, cmake=FETCH_CONTENT_CMAKE)
    project.update_recipe(build="cmake: {fetch_content: deps}")
    set_prepare_items(project)
    return project


def test_dependency_list_sources_are_passed_to_fetchcontent_and_can_be_patched(
    dependency_project, server
):
    assert "fetch:demo:deps/num" in dependency_project.run_build().steps
    assert dependency_project.run_packaged_program() == "5 2"
    assert [path for path, _ in server.requests] == ["/v5.tar.gz"]
    assert dependency_project.run_build().steps == []
    set_prepare_items(
        dependency_project,
        following_items="- {replace: '5', with: '8', files: n.c, in: deps/numbers}",
    )
    assert dependency_project.run_build().step_kinds[:3] == ["fixup", "source", "compile"]
    assert dependency_project.run_packaged_program() == "8 2"


def test_dependency_list_fixup_applies_before_fetch_and_is_rejected_after(
    dependency_project, server
):
    dependency_project.run_build()
    old, new = (
        format_dependency_row(server, "num", f"/v{value}.tar.gz").strip() for value in (5, 6)
    )
    fixup = f"- {{replace: '{old}', with: '{new}', files: deps.txt}}"
    set_prepare_items(dependency_project, preceding_items=fixup)
    assert "fetch:demo:deps/num will run" in dependency_project.check_doit("why:demo").output
    dependency_project.run_build()
    assert dependency_project.run_packaged_program() == "6 2"
    set_prepare_items(dependency_project, following_items=fixup)
    assert (
        "deps.txt is changed after its sources are fetched"
        in dependency_project.run_expecting_failure()
    )


def test_regenerated_archive_is_rejected_until_overridden(dependency_project, server):
    original_archive, server.files["/v5.tar.gz"] = (
        server.files["/v5.tar.gz"],
        create_dependency_archive(7),
    )
    assert "wrong checksum: expected sha1" in dependency_project.run_expecting_failure()
    set_prepare_items(
        dependency_project,
        f"override: {{num: {{sha256: {compute_sha256(server.files['/v5.tar.gz'])}}}}}",
    )
    dependency_project.run_build()
    assert dependency_project.run_packaged_program() == "7 2"
    set_prepare_items(dependency_project, f"override: {{num: {{url: '{server.url}/v6.tar.gz'}}}}")
    dependency_project.run_build()
    assert dependency_project.run_packaged_program() == "6 2"
    assert (
        compute_sha256(server.files["/v6.tar.gz"])
        in (dependency_project.root / "configs/demo.lock").read_text()
    )
    server.files["/v6.tar.gz"] = create_dependency_archive(8)
    assert (
        compute_sha256(server.files["/v6.tar.gz"])
        in dependency_project.check_doit("update:demo", "name=num").output
    )
    server.files["/v5.tar.gz"] = original_archive
    set_prepare_items(dependency_project, "override: {nun: {path: x}}")
    assert "Did you mean 'num'?" in dependency_project.run_expecting_failure()


def test_new_work_directory_builds_offline_after_fetch(dependency_project, server):
    server.files["/x.patch"] = b"--- a/README\n+++ b/README\n@@ -1 +1 @@\n-demo\n+patched\n"
    set_prepare_items(dependency_project, following_items=f"- patch: {server.url}/x.patch")
    assert "offline=true, and" in dependency_project.run_expecting_failure(
        "build:demo", "offline=true"
    )
    assert server.requests == []
    assert set(dependency_project.check_doit("fetch:demo").step_kinds) == {"fetch"}
    shutil.rmtree(dependency_project.root / "work")
    server.requests.clear()
    dependency_project.run_build("offline=true")
    assert dependency_project.read_members()["share/README"] == b"patched\n"
    assert server.requests == []


def test_download_uses_rewrite_rule_or_proxy(project, server):
    server.files["/mirror/a.tar.gz"] = create_tar({"A": ""})
    server.files["http://127.0.0.2:9/b.tar.gz"] = create_tar({"B": ""})
    project.update_recipe(
        sources=f"- url: {server.url}/a.tar.gz\n- url: http://127.0.0.2:9/b.tar.gz"
    )
    project.env |= {"http_proxy": server.url, "no_proxy": "127.0.0.1"}
    project.check_doit("source:demo", f"rewrite.{server.url}/={server.url}/mirror/")
    assert sorted(path.name for path in project.src.iterdir()) == ["A", "B"]
    assert "mirror" not in (project.root / "configs/demo.lock").read_text()
    assert project.check_doit("source:demo").steps == []


def test_explicit_update_repins_changed_download(project, server):
    server.files["/a.tar.gz"] = create_tar({"A": "old"})
    project.update_recipe(sources=f"- url: {server.url}/a.tar.gz")
    project.check_doit("source:demo")
    server.files["/a.tar.gz"] = b"<html>"
    assert "an HTML page" in project.run_expecting_failure("update:demo", "name=demo")
    server.files["/a.tar.gz"] = create_tar({"A": "new"})
    project.check_doit("update:demo")
    assert project.check_doit("source:demo").steps == []
    project.check_doit("update:demo", "name=demo")
    project.check_doit("source:demo")
    assert (project.src / "A").read_text() == "new"
