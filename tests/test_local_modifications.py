"""Local modifications in work/<variant>/src, and the diff, save, fold, discard and keep tasks."""

import codecs
import shutil
import subprocess

import pytest

from harness import UPSTREAM_FILES


@pytest.fixture
def prepared_project(project):
    """Return `project` after its source step has run."""
    project.check_doit("source:demo")
    return project


def test_modifications_are_built_and_persist_across_recipe_changes_and_clean(built):
    built.edit_source("src/a.c", "return 1;", "int added(void); return added();")
    built.write_file("work/demo/src/src/added.c", "int added(void) { return 7; }\n")
    built.write_file("work/demo/src/src/.a.c.swp", "swap file")
    (built.src / "src/b.c").rename(built.src / "src/moved.c")
    assert built.run_build().compiled_sources == ["a.c", "added.c", "moved.c"]
    built.check_doit("clean")
    assert not built.build_dir.exists()
    assert built.digest_artifacts() == {}
    built.write_patch("x.patch", "src/a.c", "spare = 0", "spare = 1")
    built.update_recipe(prepare="- patch: x.patch")
    built.publish_release({"include/common.h": "#define COMMON 1\n"})
    built.run_build()
    assert built.run_packaged_program() == "7 3"
    assert "spare = 1" in (built.src / "src/a.c").read_text()
    assert ".swp" not in built.check_doit("diff:demo").output


@pytest.mark.parametrize(
    "upstream_changes",
    [{"src/a.c": "int a(void) { return 9; }\n"}, {"src/a.c": None}],
    ids=["changed", "deleted"],
)
def test_conflict_aborts_before_writing_and_lists_resolution_commands(
    prepared_project, upstream_changes
):
    prepared_project.edit_source("src/a.c", "return 1", "return 7")
    prepared_project.publish_release(upstream_changes | {"README": "new\n"})
    snapshot = prepared_project.take_snapshot("work/demo/src")
    output = prepared_project.run_expecting_failure()
    assert prepared_project.take_snapshot("work/demo/src") == snapshot
    for command in ("keep:demo files=src/a.c", "discard:demo files=src/a.c", "save:demo"):
        assert command in output
    prepared_project.check_doit("keep:demo", "files=src/a.c")
    prepared_project.check_doit("source:demo")
    assert "return 7" in (prepared_project.src / "src/a.c").read_text()
    assert (prepared_project.src / "README").read_text() == "new\n"


def test_source_update_never_overwrites_user_paths_or_follows_user_symlinks(prepared_project):
    external_directory = prepared_project.write_file("../mine/keep", "mine").parent
    (prepared_project.src / "vendor").symlink_to(external_directory)
    prepared_project.write_file("work/demo/src/notes/today", "mine")
    prepared_project.publish_release({"vendor/keep": "theirs", "notes": "theirs"})
    assert "local modifications to notes, vendor" in prepared_project.run_expecting_failure(
        "source:demo"
    )
    assert (external_directory / "keep").read_text() == "mine"
    prepared_project.check_doit("discard:demo")
    prepared_project.check_doit("source:demo")
    assert (external_directory / "keep").read_text() == "mine"
    assert (prepared_project.src / "vendor/keep").read_text() == "theirs"


def test_discard_requires_variant_and_writes_backup(prepared_project):
    prepared_project.edit_source("README", "demo", "user content")
    prepared_project.edit_source("src/a.c", "return 1", "return 7")
    assert "needs a variant" in prepared_project.run_expecting_failure("discard")
    prepared_project.check_doit("discard:demo", "files=README")
    assert (prepared_project.src / "README").read_text() == "demo\n"
    assert "return 7" in (prepared_project.src / "src/a.c").read_text()
    (backup,) = prepared_project.root.glob("work/demo/discarded/*")
    assert "+user content" in backup.read_text()


def test_save_writes_patch_accepted_by_git_and_patch_without_recompiling(built):
    built.edit_source("src/a.c", "return 1", "return 7")
    added_files = {"new dir/é.txt": b"crlf\r\nno end", "empty": b"", "blob": b"\0\xff\n"}
    for name, content in added_files.items():
        built.write_file(f"work/demo/src/{name}", content)
    (built.src / "alias").symlink_to("README")
    (built.src / "src/b.c").chmod(0o755)
    built.run_build()
    built.check_doit("save:demo", "name=mine")
    assert built.run_build().steps == ["patch:demo:mine", "source:demo"]
    assert "no local modifications" in built.run_expecting_failure("save:demo", "name=again")

    for patch_command in (["git", "apply"], ["patch", "-p1", "-i"]):
        upstream_directory = built.root.parent / patch_command[0]
        for name, text in UPSTREAM_FILES.items():
            built.write_file(upstream_directory / name, text)
        subprocess.run(
            [*patch_command, built.root / "patches/demo/mine.patch"],
            cwd=upstream_directory,
            check=True,
        )
        subprocess.run(
            ["diff", "-r", "--no-dereference", upstream_directory, built.src], check=True
        )
    expected_digests = built.digest_artifacts()
    shutil.rmtree(built.root / "work")
    built.run_build()
    assert built.digest_artifacts() == expected_digests


@pytest.mark.parametrize(
    ("original_section", "expected_section"),
    [
        (
            "prepare:  # why\n- remove: README # old\n\n# next\n",
            "prepare:  # why\n- remove: README # old\n- patch: x.patch\n\n# next\n",
        ),
        (
            "prepare:\n    - if true:\n        - write: w\n          text: |\n            a\n\n",
            "prepare:\n    - if true:\n        - write: w\n          text: |\n            a\n"
            "    - patch: x.patch\n\n",
        ),
        ("prepare:   # none yet\n", "prepare:   # none yet\n  - patch: x.patch\n"),
        ("prepare: []\n", 'prepare: [{"patch": "x.patch"}]\n'),
        ("prepare:\n  - remove: README", "prepare:\n  - remove: README\n  - patch: x.patch\n"),
    ],
    ids=["comments", "nested", "empty", "flow", "last-line"],
)
@pytest.mark.parametrize("is_windows_format", [False, True])
def test_save_preserves_recipe_formatting(
    project, original_section, expected_section, is_windows_format
):
    def encode_recipe(prepare_section):
        text = f"# héading\n{base_recipe}{prepare_section}".encode()
        return codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n") if is_windows_format else text

    base_recipe = project.recipe_path.read_text()
    project.write_file("configs/demo.yaml", encode_recipe(original_section))
    project.check_doit("source:demo")
    project.edit_source("src/a.c", "return 1", "return 7")
    project.check_doit("save:demo", "name=x")
    assert project.recipe_path.read_bytes() == encode_recipe(expected_section)


def test_save_rejects_existing_or_invalid_patch_name(prepared_project):
    prepared_project.write_file("patches/demo/x.patch", "user content")
    prepared_project.edit_source("README", "demo", "edited")
    assert "already" in prepared_project.run_expecting_failure("save:demo", "name=x")
    assert "name=NAME" in prepared_project.run_expecting_failure("save:demo", "name=../x")
    assert (prepared_project.root / "patches/demo/x.patch").read_text() == "user content"


def test_fold_updates_earlier_patch_and_preserves_description(project):
    project.write_patch("first.patch", "src/a.c", "return 1", "return 7", description="Why.\n\n")
    project.write_patch("later.patch", "src/a.c", "spare = 0", "spare = 1")
    project.update_recipe(prepare="- patch: first.patch\n- patch: later.patch")
    project.check_doit("source:demo")
    project.edit_source("src/a.c", "return 7", "return 8")
    project.edit_source("README", "demo", "edited")
    project.check_doit("fold:demo", "name=first")
    patch_path = project.root / "patches/demo/first.patch"
    folded_text = patch_path.read_text()
    assert folded_text.startswith("Why.\n\n")
    assert "+int a(void) { return 8; }" in folded_text
    assert "spare" not in folded_text
    snapshot = project.take_snapshot("work/demo/src")
    project.check_doit("source:demo")
    assert project.take_snapshot("work/demo/src") == snapshot
    assert "no local modifications" in project.check_doit("diff:demo").output

    project.edit_source("src/a.c", "spare = 1", "spare = 2")
    assert "a later patch" in project.run_expecting_failure("fold:demo", "name=first")
    assert patch_path.read_text() == folded_text


IN_SOURCE_GENERATORS = {
    "configure": "configure_file(value.h.in ${CMAKE_SOURCE_DIR}/local/value.h)",
    "declared": """
        add_custom_command(OUTPUT ${CMAKE_SOURCE_DIR}/local/value.h DEPENDS value.h.in
          COMMAND cp value.h.in local/value.h WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
        target_sources(demo PRIVATE local/value.h)""",
    "undeclared": """
        add_custom_command(OUTPUT stamp DEPENDS value.h.in
          COMMAND sh ${CMAKE_SOURCE_DIR}/generate.sh ${CMAKE_SOURCE_DIR} COMMAND touch stamp)
        target_sources(demo PRIVATE stamp)""",
}


@pytest.mark.parametrize("generator", IN_SOURCE_GENERATORS)
def test_in_source_output_is_not_reported_as_local_modification(project, generator):
    project.publish_release(
        {
            "src/a.c": '#include "value.h"\nint a(void) { return VALUE; }\n',
            "value.h.in": "#define VALUE 7\n",
            "generate.sh": 'cp "$1/value.h.in" "$1/local/value.h"\n',
            "include/value.h": "#define VALUE 1\n",
            "local/.keep": "",
        },
        cmake=IN_SOURCE_GENERATORS[generator] + "\n",
    )
    project.run_build()
    assert project.run_packaged_program() == "7 2"
    assert project.run_build().steps == []
    assert "no local modifications" in project.check_doit("diff:demo").output
    project.publish_release({"value.h.in": "#define VALUE 8\n"})
    assert (project.run_build().compiled_sources, project.run_packaged_program()) == (
        ["a.c"],
        "8 2",
    )
    (project.src / "local/value.h").unlink()
    project.run_build()
    assert (project.src / "local/value.h").exists()
    project.publish_release({"CMakeLists.txt": UPSTREAM_FILES["CMakeLists.txt"]})
    project.run_build()
    assert project.run_packaged_program() == "1 2"
    assert project.run_build().steps == []


def test_upstream_file_overwritten_by_configure_is_restored(project):
    overwrite_command = 'file(WRITE ${CMAKE_SOURCE_DIR}/include/common.h "#define COMMON 5")\n'
    project.publish_release(cmake=overwrite_command)
    project.run_build()
    assert project.run_packaged_program() == "1 7"
    assert "no local modifications" in project.check_doit("diff:demo").output
    project.edit_source("CMakeLists.txt", "project(", "# a comment\nproject(")
    assert project.run_build().compiled_sources == []
    project.edit_source("CMakeLists.txt", overwrite_command, "")
    project.run_build()
    assert project.run_packaged_program() == "1 2"
