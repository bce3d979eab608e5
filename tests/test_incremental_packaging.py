"""A wheel and its test environment are updated in place, and equal those of a clean build."""

import io
import zipfile
from random import Random

import pytest

from doit_mlbuild.packaging import zip_rewrite

# It logs each run. With --describe it also records the program's size, as a manifest would.
BACKEND = """\
import base64, hashlib, os, pathlib, sys, zipfile
print("backend has run")
members = {p: pathlib.Path(p).read_bytes() for p in ("demo/program", "demo/__init__.py")}
if "--describe" in sys.argv:
    members["demo/digest"] = hashlib.sha256(members["demo/program"]).hexdigest().encode()
members["demo-1.dist-info/METADATA"] = b"Name: demo\\n" + os.environb.get(b"EXTRA", b"")
members["demo-1.dist-info/WHEEL"] = b"Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n"
encode = lambda data: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
rows = [f"{name},sha256={encode(data)},{len(data)}\\n" for name, data in members.items()]
members["demo-1.dist-info/RECORD"] = "".join(rows) + "demo-1.dist-info/RECORD,,\\n"
with zipfile.ZipFile(os.environ["WHEEL_DIR"] + "/demo-1-py3-none-any.whl", "w") as wheel:
    for name, data in members.items():
        member = zipfile.ZipInfo(name)
        member.external_attr = 0o100755 << 16
        wheel.writestr(member, data, zipfile.ZIP_DEFLATED)
"""


def add_wheel(project, option="", extra=""):
    project.publish_release({"backend.py": BACKEND, "demo/__init__.py": "VALUE = 1\n"})
    copy = "copy: {demo/program: '${{ build_dir }}/demo'}"
    project.update_recipe(wheel=f"{copy}\nrun: $PYTHON -IS backend.py {option}\n{extra}")


def has_backend_run(project):
    return "backend has run" in (project.root / "work/demo/logs/wheel-demo.log").read_text()


def assert_equals_clean_build(project):
    project.check_doit("save:demo", "name=edits")
    clone = project.clone_project("clone")
    clone.run_build()
    assert project.digest_artifacts() == clone.digest_artifacts()
    assert project.run_build().step_kinds.count("wheel") == 0


def test_changed_binary_is_put_into_the_wheel_without_the_backend(project):
    add_wheel(project)
    project.run_build()
    for old, new, is_rebuilt in [
        (("src/a.c", "return 1"), "return 5", False),
        (("demo/__init__.py", "1"), "2", True),
        (("src/a.c", "return 5"), "return 6", False),
        (("src/a.c", "return 6"), "return 7", False),
    ]:
        project.edit_source(*old, new)
        assert "wheel" in project.run_build().step_kinds
        assert has_backend_run(project) == is_rebuilt
    assert_equals_clean_build(project)


def test_backend_that_examines_a_binary_runs_again(project):
    add_wheel(project, "--describe")
    project.run_build()
    project.edit_source("src/a.c", "return 1", "return 5")
    project.run_build()
    assert has_backend_run(project)
    assert_equals_clean_build(project)


def write_dependency(directory):
    members = {
        "helper.py": "VALUE = 3\n",
        "helper-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: helper\nVersion: 1\n",
        "helper-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "helper-1.dist-info/RECORD": "",
    }
    directory.mkdir()
    with zipfile.ZipFile(directory / "helper-1-py3-none-any.whl", "w") as wheel:
        for name, text in members.items():
            wheel.writestr(name, text)


def test_venv_has_the_new_wheel_and_reuses_its_dependencies(project, tmp_path):
    write_dependency(tmp_path / "index")
    project.env |= {"PIP_FIND_LINKS": str(tmp_path / "index"), "PIP_NO_INDEX": "1"}
    add_wheel(project, extra="env: {EXTRA: 'Requires-Dist: helper'}")
    script = (
        "python -c 'import demo, helper; print(\"sum\", demo.VALUE + helper.VALUE)'; "
        "! python -c 'import doit'"
    )
    project.update_recipe(
        packages=f"demo:\n  files: '**'\n  test:\n    venv: true\n    run: {script}"
    )
    log = project.root / "work/demo/logs/test-demo.log"
    project.run_build()
    assert "sum 4" in log.read_text() and "pip" in log.read_text()
    project.edit_source("demo/__init__.py", "1", "2")
    project.run_build()
    assert "sum 5" in log.read_text() and " pip " not in log.read_text()

    next(project.root.glob("work/demo/.state/**/helper.py")).write_text("VALUE = 100\n")
    project.edit_source("demo/__init__.py", "2", "3")
    project.run_build()
    assert "sum 6" in log.read_text()


@pytest.mark.parametrize("size", [1, 1 << 20, (2 << 20) + 1])
def test_rewritten_archive_does_not_depend_on_the_replaced_content(tmp_path, size):
    content = bytes(Random(size).choices(b"abc", k=min(size, 999))) * (size // 999 + 1)
    (tmp_path / "new").write_bytes(content[:size])
    results = []
    for old_content in (b"", b"old" * 999):
        with zipfile.ZipFile(tmp_path / "old.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("binary"), old_content)
            archive.writestr(zipfile.ZipInfo("größe"), "kept" * 99, zipfile.ZIP_DEFLATED)
        zip_rewrite.rewrite_archive(
            tmp_path / "old.zip", {"binary": tmp_path / "new"}, new := io.BytesIO()
        )
        results.append(new.getvalue())
    assert results[0] == results[1]
    with zipfile.ZipFile(new) as archive:
        assert [archive.read(name) for name in ("binary", "größe")] == [
            content[:size],
            b"kept" * 99,
        ]
