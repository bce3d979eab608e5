"""`doit prune` deletes the toolchains, downloads and sources that no project uses."""

import shutil

from repositories import Repository
from test_toolchain import write_channel


def list_cache(project, pattern):
    return sorted(project.root.parent.glob(f"cache/{pattern}"))


def set_inputs(project, number):
    directory = project.root.parent / f"repositories-{number}"
    inner = Repository(directory / "inner", {f"inner-{number}": "text"})
    repository = Repository(directory / "outer", {"outer": "text"}, {"inner": (inner, "../inner")})
    project.publish_release({"README": f"release {number}\n"})
    project.update_recipe(
        sources=f"{project.sections['sources']}\n- git: {repository.url}\n  submodules: true",
        prepare=f"- {{append: 'line {number}', files: README}}",
        toolchain=f"conda: [flavor={number}]",
    )


def test_prune_keeps_only_what_existing_projects_use(project, tmp_path):
    write_channel(tmp_path / "channel", [("flavor", "1"), ("flavor", "2")])
    arguments = (
        "source:demo",
        "toolchain:demo",
        f"conda_channel={(tmp_path / 'channel').as_uri()}",
    )
    set_inputs(project, 1)
    project.check_doit(*arguments)
    other = project.clone_project("other", separate_cache=False)
    other.check_doit(*arguments)
    set_inputs(project, 2)
    project.check_doit(*arguments)
    project.edit_source("src/a.c", "return 1", "return 7")

    def count_entries():
        patterns = (
            "toolchains/*/.complete",
            "downloads/*/demo-*",
            "git/inner-*.git",
            "conda/packages/flavor*/",
        )
        return [len(list_cache(project, each)) for each in patterns]

    blob_count = len(list_cache(project, "objects/*/*"))
    project.check_doit("prune")
    assert (count_entries(), len(list_cache(project, "objects/*/*"))) == ([2] * 4, blob_count)
    shutil.rmtree(other.root)
    project.check_doit("prune")
    assert (count_entries(), len(list_cache(project, "objects/*/*"))) == ([1] * 4, blob_count - 1)
    stored = [path.read_text() for path in project.root.glob("work/.objects/*/*")]
    assert [text for text in stored if "line" in text[:20]] == ["release 2\nline 2\n"]
    assert "-int a(void) { return 1; }" in project.check_doit("diff:demo").output

    shutil.rmtree(project.root / "work")
    project.check_doit("prune")
    for directory in ("channel", "releases", "repositories-2"):
        shutil.rmtree(tmp_path / directory)
    project.check_doit(*arguments, "prune")
    assert (project.src / "README").read_text() == "release 2\nline 2\n"
