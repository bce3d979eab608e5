"""Git sources, commit pinning and submodules."""

import shutil

import pytest

from harness import UPSTREAM_FILES
from repositories import Repository, run_git

SOURCE_TEMPLATE = "int a(void) {{ return {}; }}\n"
NESTED_CMAKE = """
file(GLOB_RECURSE vendored vendor/*.c)
target_sources(demo PRIVATE ${vendored})
"""


@pytest.fixture
def origin(project, tmp_path):
    origin = Repository(tmp_path / "origins/demo", UPSTREAM_FILES, tag="v1")
    project.update_recipe(sources=f"- {{git: '{origin.url}', tag: v1}}")
    return origin


def read_lockfile(project):
    return (project.root / "configs/demo.lock").read_text()


def list_mirrors(project):
    return sorted(project.root.parent.glob("cache/git/*.git"))


def test_tag_is_pinned_and_only_its_commit_is_fetched(project, origin):
    tagged_commit = origin.commit({"src/a.c": SOURCE_TEMPLATE.format(5)}, tag="v1")
    origin.commit({"src/a.c": SOURCE_TEMPLATE.format(6)})
    project.run_build()
    assert project.run_packaged_program() == "5 2"
    assert tagged_commit in read_lockfile(project)
    assert run_git(list_mirrors(project)[0], "rev-list", "--all") == tagged_commit
    assert project.run_build().steps == []


def test_branch_pin_changes_only_on_update_and_rebuild_is_minimal(project, origin):
    project.update_recipe(sources=f"- {{git: '{origin.url}', branch: main}}")
    project.run_build()
    old_commit, new_commit = origin.head, origin.commit({"src/a.c": SOURCE_TEMPLATE.format(5)})
    assert project.run_build().steps == []
    assert (
        f"branch main moved from {old_commit[:12]} to {new_commit[:12]}"
        in project.check_doit("update:demo").output
    )
    assert project.run_build().compiled_sources == ["a.c"]
    assert project.run_packaged_program() == "5 2"


def test_moved_tag_is_reported_and_repinned_only_by_explicit_update(project, origin, tmp_path):
    project.run_build()
    old_commit, new_commit = (
        origin.head,
        origin.commit({"src/a.c": SOURCE_TEMPLATE.format(5)}, tag="v1"),
    )
    expected_message = f"has moved from {old_commit[:12]} to {new_commit[:12]}"
    assert expected_message in project.check_doit("update:demo").output
    shutil.rmtree(tmp_path / "cache")
    assert expected_message in project.run_build().output
    assert project.run_packaged_program() == "1 2"
    project.check_doit("update:demo", "name=demo")
    project.run_build()
    assert project.run_packaged_program() == "5 2"
    assert "Did you mean 'demo'?" in project.run_expecting_failure("update:demo", "name=deno")


def test_single_file_is_taken_from_abbreviated_commit(project, origin):
    fix_commit = origin.commit({"src/a.c": SOURCE_TEMPLATE.format(5), "src/b.c": "broken"})
    origin.commit({"src/a.c": SOURCE_TEMPLATE.format(6)})
    second_source = f"- {{git: '{origin.url}', commit: '{fix_commit[:7]}', only: src/a.c}}"
    project.update_recipe(sources=f"{project.sections['sources']}\n{second_source}")
    project.run_build()
    assert project.run_packaged_program() == "5 2"
    assert fix_commit in read_lockfile(project)
    project.update_recipe(
        sources=project.sections["sources"].replace("only: src/a.c", "only: src/z.c")
    )
    assert "no file that matches 'src/z.c'" in project.run_expecting_failure()


def test_source_tree_matches_git_checkout(project, origin):
    files = {
        ".gitattributes": "README export-ignore\nid export-subst\n*.bat text eol=crlf\n",
        "id": "$Format:%H$",
        "run.bat": "a\n",
        "tool": "#!/bin/sh\n",
        "link": "->README",
    }
    origin.commit(files, tag="v1")
    project.check_doit("source:demo")
    assert (project.src / "link").read_text() == "demo\n"
    assert (project.src / "id").read_text() == "$Format:%H$"
    assert (project.src / "run.bat").read_bytes() == b"a\r\n"
    assert (project.src / "tool").stat().st_mode & 0o100


def test_dumb_http_server_is_supported_and_credentials_are_not_stored(
    project, origin, server, tmp_path
):
    origin.commit({"src/a.c": SOURCE_TEMPLATE.format(6)})
    run_git(origin.path, "update-server-info")
    for path in filter(lambda path: path.is_file(), (origin.path / ".git").rglob("*")):
        server.files[f"/demo/{path.relative_to(origin.path / '.git')}"] = path.read_bytes()
    url = server.url.replace("//", "//user:hunter2@")
    project.update_recipe(sources=f"- {{git: ['{url}/absent', '{url}/demo'], tag: v1}}")
    output = project.run_build().output
    assert project.run_packaged_program() == "1 2"
    stored_files = project.take_snapshot("work") | project.take_snapshot("../cache")
    assert not [path for path, (content, _) in stored_files.items() if b"hunter2" in content]
    assert "hunter2" not in read_lockfile(project) + output


@pytest.mark.parametrize(
    ("source_keys", "message"),
    [
        ("tag: v9", "has no tag v9"),
        (f"commit: {'a' * 40}", f"has no commit {'a' * 40}"),
        ("tag: v1, branch: main", "'branch' cannot be combined with"),
        ("skip: vendor", "require 'submodules: true'"),
        ("submodules: true, override: {vendor/x: {path: .}}", "no source or submodule is named"),
    ],
)
def test_invalid_git_source_is_reported_with_source_location(project, origin, source_keys, message):
    project.update_recipe(sources=f"- {{git: '{origin.url}', {source_keys}}}")
    output = project.run_expecting_failure("source:demo")
    assert "configs/demo.yaml:" in output
    assert message in output


class SubmoduleTree:
    """Nested submodules: demo contains `one` and `two`, which both contain `shared/leaf`."""

    def __init__(self, project, origin):
        directory = origin.path.parent
        self.superproject = origin
        self.leaf = Repository(directory / "leaf", {"leaf.h": "#define LEAF 1\n"})
        self.shared = Repository(directory / "shared", None, {"leaf": (self.leaf, "../leaf")})
        self.one, self.two = (
            Repository(
                directory / name,
                {f"{name}.c": f'#include "shared/leaf/leaf.h"\nint {name} = LEAF;\n'},
                {"shared": (self.shared, url)},
            )
            for name, url in (("one", "../shared"), ("two", f"{self.shared.url}/"))
        )
        cmake = {"CMakeLists.txt": UPSTREAM_FILES["CMakeLists.txt"] + NESTED_CMAKE}
        vendored = {"vendor/one": (self.one, "./../one"), "vendor/two": (self.two, self.two.url)}
        origin.commit(cmake, vendored, tag="v1")
        self.project = project
        self.set_source_keys("")

    def set_source_keys(self, source_keys):
        self.project.update_recipe(
            sources=f"- {{git: '{self.superproject.url}', submodules: true, {source_keys}}}"
        )


@pytest.fixture
def submodule_tree(project, origin):
    return SubmoduleTree(project, origin)


def list_submodule_steps(result):
    return sorted(
        step.removeprefix("submodule:demo:")
        for step in result.steps
        if step.startswith("submodule:")
    )


@pytest.mark.parametrize("args", [(), ("-n", "3")])
def test_nested_submodules_are_tasks_and_each_is_mirrored_once(project, submodule_tree, args):
    submodule_tree.leaf.commit({"leaf.h": "not the pinned commit"})
    assert list_submodule_steps(project.check_doit(*args, "build:demo")) == [
        f"vendor/{name}{suffix}"
        for name in ("one", "two")
        for suffix in ("", "/shared", "/shared/leaf")
    ]
    assert len(list_mirrors(project)) == 5
    assert project.check_doit(*args, "build:demo").steps == []
    assert "submodule:demo:vendor/two/shared/leaf" in project.check_doit("list", "--all").output
    project.check_doit("forget", "submodule:demo:vendor/one/shared")
    assert list_submodule_steps(project.check_doit("submodule:demo:vendor/one/shared")) == [
        "vendor/one/shared"
    ]


def test_deleted_work_directory_is_rebuilt_without_origins(project, submodule_tree, tmp_path):
    project.run_build()
    expected_digests = project.digest_artifacts()
    for directory in ("origins", "project/work", "project/dist", "cache/objects", "cache/unpacked"):
        shutil.rmtree(tmp_path / directory)
    project.run_build("offline=true")
    assert project.digest_artifacts() == expected_digests


def test_submodule_update_recompiles_only_dependent_objects(project, submodule_tree):
    project.run_build()
    submodule_tree.leaf.commit({"leaf.h": "#define LEAF 2\n"})
    submodule_tree.shared.commit(None, {"leaf": (submodule_tree.leaf, "../leaf")})
    submodule_tree.two.commit(None, {"shared": (submodule_tree.shared, "../shared")})
    submodule_tree.superproject.commit(None, {"vendor/two": (submodule_tree.two, "../two")})
    project.check_doit("update:demo")
    assert "submodule:demo:vendor/two may run" in project.check_doit("why:demo").output
    result = project.run_build()
    assert list_submodule_steps(result) == [
        "vendor/two",
        "vendor/two/shared",
        "vendor/two/shared/leaf",
    ]
    assert result.compiled_sources == ["two.c"]


def test_submodule_can_be_skipped_or_overridden(project, submodule_tree, tmp_path):
    submodule_tree.one.path.rename(tmp_path / "moved")
    assert "List vendor/one under 'skip'" in project.run_expecting_failure()
    submodule_tree.set_source_keys("skip: vendor/one")
    project.run_build()
    assert sorted(project.get_object_mtimes()) == ["a.c", "b.c", "main.c", "two.c"]

    local_directory = project.write_file("leaf/leaf.h", "#define LEAF 3\n").parent
    url_overrides = (
        f"vendor/one: {{url: {tmp_path}/moved}}, "
        f"vendor/one/shared: {{url: {submodule_tree.shared.path}}}"
    )
    submodule_tree.set_source_keys(
        f"override: {{{url_overrides}, vendor/two/shared/leaf: {{path: leaf}}}}"
    )
    assert project.run_build().compiled_sources == ["one.c", "two.c"]
    (local_directory / "leaf.h").write_text("#define LEAF 4\n")
    assert project.run_build().compiled_sources == ["two.c"]
    assert project.run_build("source.vendor/one/shared/leaf=leaf").compiled_sources == ["one.c"]
    assert "Did you mean 'vendor/one'?" in project.run_expecting_failure(
        "build:demo", "source.vendor/ome=leaf"
    )


def test_fixup_and_saved_modification_apply_inside_submodules(project, submodule_tree):
    project.update_recipe(prepare="- {replace: LEAF 1, with: LEAF 2, files: vendor/one/**/leaf.h}")
    project.run_build()
    project.edit_source("vendor/two/shared/leaf/leaf.h", "1", "3")
    assert project.run_build().compiled_sources == ["two.c"]
    project.check_doit("save:demo", "name=leaf")
    assert "compile" not in project.run_build().step_kinds


def test_rewritten_url_is_fetched_from_mirror_and_pinned_unchanged(project, origin, server):
    origin.commit(None, {"inner": (origin, f"{server.url}/team/demo")}, tag="v1")
    project.update_recipe(sources=f"- {{git: '{server.url}/team/demo', tag: v1, submodules: true}}")
    mirror = origin.path.parent.as_uri()
    rules = f'"{server.url}/" = "file:///nowhere/"\n"{server.url}/team/" = "{mirror}/"'
    project.write_file("pyproject.toml", f"[tool.mlbuild.rewrite]\n{rules}\n")
    project.check_doit("source:demo")
    assert (project.src / "inner/README").exists()
    assert f"{server.url}/team/demo tag v1" in read_lockfile(project)
    assert server.requests == []


def test_from_and_only_select_submodule_paths_without_fetching_other_submodules(
    project, submodule_tree
):
    shutil.rmtree(submodule_tree.two.path)
    for source_keys, path in [
        ("only: vendor/one/**/leaf.h", "vendor/one/shared/leaf/leaf.h"),
        ("from: vendor/one/shared/leaf", "leaf.h"),
    ]:
        submodule_tree.set_source_keys(source_keys)
        project.check_doit("source:demo")
        assert list(project.take_snapshot("work/demo/src")) == [str(project.src / path)]
