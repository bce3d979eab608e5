"""The patches and fixups in a recipe's `prepare` section."""

import codecs
import subprocess
import tarfile

import pytest

from harness import PADDING, UPSTREAM_FILES, compute_sha256, create_unified_diff

README_PATCH = create_unified_diff("README", "demo\n", "patched\n")


def prepare_source(project, prepare_section):
    """Run the source step with `prepare_section`, and return each source file's text by path."""
    project.update_recipe(prepare=prepare_section)
    project.check_doit("source:demo")
    return {
        str(path.relative_to(project.src)): path.read_text()
        for path in project.src.rglob("*")
        if path.is_file()
    }


def test_all_fixup_types_apply_in_recipe_order(project):
    tree = prepare_source(
        project,
        """
        - {sed: [s/demo/one/, 's|one|& $two|'], files: README}
        - {replace: "$two", with: "a\\nb", files: "READ*"}
        - {append: last, files: README}
        - {write: tools/go.sh, text: "echo hi", executable: true}
        - {copy: include, to: vendor/include}
        - {remove: ["**/b.c", include]}
        - {run: "mv a.c z.c; wc -l < z.c > count", in: src, files: a.c}
        """,
    )
    assert tree["README"] == "one a\nb\nlast\n"
    assert tree["src/count"] == "10\n"
    assert (project.src / "tools/go.sh").stat().st_mode & 0o100
    assert tree.keys() ^ UPSTREAM_FILES.keys() == {
        *("src/a.c", "src/b.c", "include/common.h"),
        *("src/z.c", "src/count", "tools/go.sh", "vendor/include/common.h"),
    }


@pytest.mark.parametrize(
    ("fixup", "expected_cause"),
    [
        ("sed: s/absent/x/, files: README", "changes nothing"),
        ("replace: absent, with: x, files: README", "changes nothing"),
        ("append: x, files: absent", "matches no file"),
        ("copy: absent, to: x", "matches no file"),
        ("remove: absent", "matches no file"),
        ('write: README, text: "demo\\n"', "changes nothing"),
        ("run: 'true'", "changes nothing"),
    ],
)
def test_ineffective_fixup_is_an_error_unless_optional(project, fixup, expected_cause):
    project.update_recipe(prepare=f"- {{name: dead, {fixup}}}")
    assert (
        f"{project.find_recipe_line('name: dead')} fixup 'dead': it {expected_cause}"
        in project.run_expecting_failure("source:demo")
    )
    assert prepare_source(project, f"- {{optional: true, {fixup}}}") == UPSTREAM_FILES


def test_patch_loads_from_patches_directory_url_or_source_tree(project, server):
    server.files["/remote.diff"] = remote_patch = (
        README_PATCH.replace("a/", "").replace("b/", "").encode()
    )
    project.publish_release(
        {"fixes/inner.patch": create_unified_diff("common.h", "#define COMMON 0\n", "inner\n")}
    )
    project.write_patch("own.patch", "src/a.c", "return 1", "return 7")
    tree = prepare_source(
        project,
        f"""
        - patch: own.patch
        - {{patch: "{server.url}/remote.diff", sha256: {compute_sha256(remote_patch)}, strip: 0}}
        - patch: ${{{{ src_dir }}}}/fixes/inner.patch
          in: include
        """,
    )
    assert "return 7" in tree["src/a.c"]
    assert (tree["README"], tree["include/common.h"]) == ("patched\n", "inner\n")


@pytest.mark.parametrize(
    "patch_content",
    [
        README_PATCH.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + README_PATCH.encode(),
        README_PATCH.rstrip().encode(),
        f"From: x\nSubject: y\n\n--- notes\n---\n README | 2\n\n{README_PATCH}-- \n2.39\n".encode(),
        b"*** a/README\tMon\n--- b/README\tTue\n***************\n*** 1 ****\n! demo\n"
        b"--- 1 ----\n! patched\n",
    ],
    ids=["crlf", "bom", "no-last-newline", "mail", "context"],
)
def test_patch_result_is_independent_of_encoding_and_diff_format(project, patch_content):
    project.write_file("patches/demo/x.patch", patch_content)
    assert prepare_source(project, "- patch: x.patch")["README"] == "patched\n"


@pytest.mark.parametrize("is_binary", [False, True])
def test_git_patch_renames_deletes_and_changes_modes_inside_enclosing_repository(
    project, is_binary
):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(command, cwd=project.root, check=True, capture_output=True).stdout

    for name, text in UPSTREAM_FILES.items():
        project.write_file(name, text)
    run_git("init")
    run_git("add", *UPSTREAM_FILES)
    run_git("commit", "-m", "upstream")
    run_git("mv", "src/a.c", "src/é a.c")
    run_git("rm", "src/b.c")
    (project.root / "README").chmod(0o755)
    project.write_file("blob", b"\0\1" if is_binary else b"")
    run_git("add", "README", "blob")
    project.write_file("patches/demo/x.patch", run_git("diff", "--cached", "--binary"))
    tree = prepare_source(project, "- patch: x.patch")
    assert tree.keys() ^ UPSTREAM_FILES.keys() == {"src/a.c", "src/é a.c", "src/b.c", "blob"}
    assert tree["blob"] == ("\0\1" if is_binary else "")
    assert (project.src / "README").stat().st_mode & 0o100


def test_patch_requiring_fuzz_fails_unless_fuzz_is_set(project):
    project.write_patch("x.patch", "src/a.c", "line 4", "changed")
    project.publish_release({"src/a.c": UPSTREAM_FILES["src/a.c"].replace("line 1", "drifted")})
    project.update_recipe(prepare="- patch: x.patch")
    output = project.run_expecting_failure("source:demo")
    assert (
        f"{project.find_recipe_line('x.patch')} patches/demo/x.patch: the patch does not apply"
        in output
    )
    assert "changed" in prepare_source(project, "- {patch: x.patch, fuzz: 1}")["src/a.c"]


@pytest.mark.parametrize(
    ("patch", "expected_message"),
    [
        (create_unified_diff("README", "old\n", "demo\n"), "already contains this change"),
        (create_unified_diff("deep/README", "demo\n", "x\n"), "against 'strip' and 'in'"),
        (README_PATCH.replace("demo\n", "demo \n"), "only in whitespace"),
        ("Just words.\n", "contains no diff"),
        (create_unified_diff("../escaped", "", "x\n"), "refused"),
        (create_unified_diff("alias/new.c", "", "x\n"), "refused"),
        (create_unified_diff("src", "", "x\n"), "both a file and a directory"),
    ],
    ids=["applied", "strip", "spaces", "no-diff", "path", "through-link", "over-directory"],
)
def test_invalid_patch_reports_cause_and_writes_nothing(project, patch, expected_message):
    project.publish_release({"alias": {"type": tarfile.SYMTYPE, "linkname": "src"}})
    project.write_file("patches/demo/x.patch", patch)
    project.update_recipe(prepare="- patch: x.patch")
    assert expected_message in project.run_expecting_failure("source:demo")
    assert not project.src.exists()


def test_only_a_local_patch_may_link_outside_the_tree(project):
    path = project.write_file(
        "patches/demo/x.patch",
        "diff --git a/out b/out\nnew file mode 120000\n--- /dev/null\n+++ b/out\n"
        "@@ -0,0 +1 @@\n+../none\n\\ No newline at end of file\n",
    )
    project.update_recipe(prepare=f"- patch: {path.as_uri()}")
    assert "refused" in project.run_expecting_failure("source:demo")
    prepare_source(project, "- patch: x.patch")
    assert str((project.src / "out").readlink()) == "../none"


def test_patch_change_reruns_only_later_transformations_of_same_files(project):
    project.write_patch("first.patch", "src/a.c", "return 1", "return 7")
    project.write_patch("other.patch", "README", "demo", "patched")
    project.write_patch("same.patch", "src/a.c", "spare = 0", "spare = 1")
    prepare_source(
        project,
        """
        - {name: earlier, append: "/* end */", files: src/b.c}
        - patch: first.patch
        - patch: other.patch
        - patch: same.patch
        - {name: headers, sed: s/0/1/, files: include/*}
        - {name: sources, sed: s/void//, files: src/*}
        """,
    )
    snapshot = project.take_snapshot("work/demo/src")
    project.write_patch("first.patch", "src/a.c", "return 1", "return 8")
    assert project.check_doit("source:demo").steps == [
        *("patch:demo:first", "patch:demo:same", "fixup:demo:sources", "source:demo")
    ]
    rewritten_files = snapshot.items() - project.take_snapshot("work/demo/src").items()
    assert [path for path, _ in rewritten_files] == [str(project.src / "src/a.c")]
    assert (project.src / "src/a.c").read_text() == (
        f"int a() {{ return 8; }}\n{PADDING}int spare = 1;\n"
    )


def test_path_can_change_from_file_to_directory_and_back(project):
    prepare_source(project, None)
    tree = prepare_source(project, "- remove: README\n- {write: README/en, text: x}")
    assert tree["README/en"] == "x"
    assert prepare_source(project, None) == UPSTREAM_FILES
