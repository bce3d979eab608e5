"""Patches give the tree that git gives, and `doit save` saves any edit."""

import os
import random
import shutil
import subprocess

import pytest

from harness import UPSTREAM_FILES, create_unified_diff
from repositories import run_git

NAMES = ["a.c", "b", "d", "s p", "tab\t", "é", "caf\udce9", 'q"\\', "new\nline", "-x", "git~1", "*"]
SEEDS = range(3 * int(os.environ.get("MLBUILD_SOAK", 1)))


def read_tree(root):
    """Map each path under `root` to its link target, or to its executable bit and content."""
    paths = (p for p in root.rglob("*") if p.relative_to(root).parts[0] != ".git")
    return {
        str(p.relative_to(root)): os.readlink(p)
        if p.is_symlink()
        else (os.access(p, os.X_OK), p.read_bytes())
        for p in paths
        if p.is_symlink() or p.is_file()
    }


def create_content(generator):
    lines = [b"line %d" % generator.randrange(40) for _ in range(generator.randrange(1, 30))]
    unusual = [b"-- x", b"++ y", b"From a Mon Sep 17 00:00:00 2001", b"", b"\xff ", b"@@ -1 +1 @@"]
    lines.insert(generator.randrange(len(lines)), generator.choice(unusual))
    text = b"\n".join(lines)
    kinds = [text + b"\n", text + b"\n", text, text.replace(b"\n", b"\r\n"), b"", b"\0" + text]
    return generator.choice(kinds)


def clear_path(root, generator):
    """Return a random path under `root`, after removing whatever is in its way."""
    path = root.joinpath(*generator.choices(NAMES, k=generator.choice([1, 1, 2, 3])))
    for each in (*reversed(path.parents), path):
        if each.is_symlink() or each.is_file():
            each.unlink()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def edit_tree(root, generator, operation_count):
    for _ in range(operation_count):
        tree = read_tree(root)
        regular = sorted(name for name in tree if name != "KEEP" and isinstance(tree[name], tuple))
        operation = generator.choice(
            ["add", "link", "edit", "edit", "move", "copy", "mode", "remove"]
        )
        if operation == "link":
            # Each target differs, since git cannot apply the rename of a link that it replaces.
            target = f"{generator.choice(['.', 's p', '/none'])}/{generator.random()}"
            clear_path(root, generator).symlink_to(target)
            continue
        if operation == "add" or not regular:
            clear_path(root, generator).write_bytes(create_content(generator))
            continue
        path = root / generator.choice(regular)
        content = path.read_bytes()
        if operation == "edit":
            offset = generator.randrange(len(content) + 1)
            path.write_bytes(content[:offset] + b"edit\n" + content[offset:])
        elif operation == "mode":
            path.chmod(path.stat().st_mode ^ 0o111)
        elif operation != "copy":
            path.unlink()
        if operation in ("move", "copy"):
            clear_path(root, generator).write_bytes(content + generator.choice([b"", b"more\n"]))


def commit_tree(root):
    run_git(root, "add", "--all")
    run_git(root, "commit", "--quiet", "--allow-empty", "--message=change\n\nIt has a body: é.")


def create_history_base(project, generator=None, files=None):
    """Return a repository with the tag `base`, whose files are also the project's source."""
    root = project.write_file("../repository/KEEP", "keep\n").parent.resolve()
    for name, content in (files or {}).items():
        project.write_file(root / name, content)
    edit_tree(root, generator, 25 if generator else 0)
    shutil.copytree(root, project.root / "upstream", symlinks=True)
    run_git(root, "init", "--quiet", "--template=")
    run_git(root, "config", "core.protectNTFS", "false")
    commit_tree(root)
    run_git(root, "tag", "base")
    project.update_recipe(sources="- path: upstream")
    return root


def apply_git_output(project, root, *arguments):
    content = subprocess.check_output(["git", *arguments], cwd=root, env={"PATH": os.defpath})
    project.write_file("patches/demo/x.patch", content)
    project.update_recipe(prepare="- patch: x.patch")
    return project.run_doit("source:demo")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_history_gives_git_tree_as_mailbox_and_as_diff(project, seed):
    generator = random.Random(seed)
    root = create_history_base(project, generator)
    for _ in range(6):
        edit_tree(root, generator, 4)
        commit_tree(root)
    for arguments in (
        ["format-patch", "--stdout", "--cover-letter", "--from=a <a@b>", "-C", "-C", "base"],
        ["format-patch", "--stdout", "--attach", "--no-renames", "base"],
        ["diff", "--binary", "-M", "base"],
    ):
        result = apply_git_output(
            project, root, "-c", "user.name=a", "-c", "user.email=a@b", *arguments
        )
        assert result.exit_code == 0, result.output
        assert read_tree(project.src) == read_tree(root), arguments


@pytest.mark.parametrize("seed", SEEDS)
def test_random_saved_edits_give_same_tree_in_clean_build_and_with_git_apply(project, seed):
    generator = random.Random(1000 + seed)
    root = create_history_base(project, generator)
    project.check_doit("source:demo")
    for name in ("first", "second"):
        edit_tree(project.src, generator, 12)
        project.check_doit("save:demo", f"name={name}")
        patch = project.root / f"patches/demo/{name}.patch"
        run_git(root, "apply", "--cached", "--whitespace=nowarn", patch)
    run_git(root, "checkout-index", "--all", "--prefix=../applied/")
    expected = read_tree(project.src)
    assert read_tree(root.with_name("applied")) == expected
    shutil.rmtree(project.root / "work")
    project.check_doit("source:demo")
    assert read_tree(project.src) == expected


def test_patch_in_git_form_applies_to_file_that_attributes_convert(project):
    files = {".gitattributes": "*.bat text eol=crlf\n", "x.bat": "one\r\ntwo\r\n"}
    root = create_history_base(project, files=files)
    (root / "x.bat").write_bytes(b"one\r\nthree\r\n")
    assert apply_git_output(project, root, "diff").exit_code == 0
    assert (project.src / "x.bat").read_bytes() == b"one\r\nthree\r\n"


def test_hunk_without_context_is_inserted_at_its_line(project):
    root = create_history_base(project, files={"x": "1\n2\n3\n"})
    (root / "x").write_text("1\n2\nnew\n3\n")
    assert apply_git_output(project, root, "diff", "-U0").exit_code == 0
    assert (project.src / "x").read_text() == "1\n2\nnew\n3\n"


README_PATCH = create_unified_diff("README", "demo\n", "a=b\n")
MAIL_HEADERS = "From: a <a@b>\nSubject: x\nContent-Transfer-Encoding: quoted-printable\n\n---\n"
CONTEXT_DIFF = "*** a/new\n--- b/new\n***************\n*** 0 ****\n--- 1 ----\n+ added\n"


def test_encoded_and_mixed_format_patches_apply_whole(project):
    project.update_recipe(prepare="- patch: x.patch")
    for content in (
        (MAIL_HEADERS + README_PATCH.replace("=", "=3D")).encode(),
        README_PATCH.replace("\n", "\r\n").encode("utf-16"),
        README_PATCH + CONTEXT_DIFF,
    ):
        project.write_file("patches/demo/x.patch", content)
        project.check_doit("source:demo")
        assert (project.src / "README").read_text() == "a=b\n"
    assert (project.src / "new").read_text() == "added\n"


def test_patch_that_omits_a_change_is_refused_whole_by_name(project):
    project.update_recipe(prepare="- patch: x.patch")
    git_header = "diff --git a/blob b/blob\nindex 1234567..89abcde"
    for omission in (
        f"{git_header} 100644\nBinary files a/blob and b/blob differ\n",
        f"{git_header} 160000\n--- a/blob\n+++ b/blob\n@@ -1 +1 @@\n"
        "-Subproject commit 1\n+Subproject commit 2\n",
        "Binary files old/blob and new/blob differ\n",
        "Index: blob\nCannot display: file marked as a binary type.\n",
    ):
        for content in (omission + README_PATCH, README_PATCH + omission):
            project.write_file("patches/demo/x.patch", content)
            output = project.run_expecting_failure("source:demo")
            assert ("x.patch" in output, "blob" in output, "Nothing was applied" in output) == (
                True,
            ) * 3
    assert not project.src.exists()


def test_large_file_is_summarized_by_diff_refused_by_save_and_copied_by_discard(project):
    project.check_doit("source:demo")
    project.edit_source("README", "demo", "edited")
    os.truncate(project.write_file("work/demo/src/weights.bin", ""), 257 << 20)
    output = project.check_doit("diff:demo").output
    assert "Binary files a/weights.bin and b/weights.bin differ" in output
    assert "+edited" in output
    assert max(p.stat().st_size for p in project.root.glob("work/.objects/*/*")) < 1000
    assert "weights.bin exceeds 256 MiB" in project.run_expecting_failure("save:demo", "name=x")
    project.check_doit("discard:demo")
    (backup,) = project.root.glob("work/demo/discarded/*/weights.bin")
    assert backup.stat().st_size == 257 << 20
    assert {k: v[1].decode() for k, v in read_tree(project.src).items()} == UPSTREAM_FILES
    shutil.rmtree(project.root / "work")  # which is large


def test_lines_outside_hunks_are_refused_and_commit_messages_are_not_parsed(project):
    root = create_history_base(project, files={"x": "".join(f"{n}\n" for n in range(50))})
    (root / "x").write_text((root / "x").read_text().replace("\n3\n", "\na\n").replace("40", "b"))
    run_git(root, "commit", "-qam", "subject\n\nBinary files a.o and b.o differ")
    assert apply_git_output(project, root, "format-patch", "--stdout", "base").exit_code == 0
    diff = run_git(root, "diff", "base") + "\n"
    for content in (diff.replace("@@ -38", "\n@@ -38"), f"{diff}+extra\n"):
        project.write_file("patches/demo/x.patch", content)
        assert "a line outside its hunks" in project.run_expecting_failure("source:demo")
    project.write_file("patches/demo/x.patch", f"{diff}Only in b: new.c\n")
    assert "names b/new.c without content" in project.check_doit("source:demo").output


def test_fold_into_series_keeps_every_commit_message(project):
    root = create_history_base(project)
    for text in ("first", "second"):
        (root / "KEEP").write_text(f"{text}\n")
        run_git(root, "commit", "-qam", f"The {text} commit")
    apply_git_output(project, root, "format-patch", "--stdout", "base")
    project.edit_source("KEEP", "second", "edited")
    project.check_doit("fold:demo", "name=x")
    run_git(root, "reset", "--quiet", "--hard", "base")
    run_git(root, "am", project.root / "patches/demo/x.patch")
    assert run_git(root, "log", "--format=%s", "base..") == "The second commit\nThe first commit"
    assert (root / "KEEP").read_text() == "edited\n"
