"""Options of the ONNX Runtime recipe that the real build does not exercise."""

import hashlib

import pytest

from harness import create_tar
from repositories import Repository
from shipped import ShippedProject

DEPENDENCY_NAMES = (
    "json",
    "microsoft_gsl",
    "onnx",
    "cutlass",
    "tensorboard",
    "protoc_win64",
    "dawn",
)
PATCH = "--- a/name\n+++ b/name\n@@ -1 +1 @@\n-onnx\n+patched\n"


@pytest.fixture
def project(tmp_path):
    return ShippedProject(tmp_path, "onnxruntime")


def test_upstream_tag_option_fetches_dependencies_listed_at_that_tag(project):
    rows = ["# name;url;sha1\n"]
    for name in DEPENDENCY_NAMES:
        url, archive = f"https://example.org/{name}.tar.gz", create_tar({"name": f"{name}\n"})
        project.write_file(project.get_origin_path(url), archive)
        rows.append(f"{name};{url};{hashlib.sha1(archive).hexdigest()}\n")
    files = {"cmake/deps.txt": "".join(rows), "cmake/patches/onnx/onnx.patch": PATCH}
    Repository(
        project.get_origin_path("https://github.com/microsoft/onnxruntime"), files, tag="v1.20.1"
    )
    dependency_directory = project.root / "work/onnxruntime/src/deps"

    def fetch_dependencies(*args):
        project.check_doit("source:onnxruntime", "origin=upstream", "tag=v1.20.1", *args)
        return sorted(path.name for path in dependency_directory.iterdir())

    assert fetch_dependencies() == ["cutlass", "gsl", "nlohmann_json", "onnx"]
    assert (dependency_directory / "onnx/name").read_text() == "patched\n"
    assert fetch_dependencies("cuda=false", "training=true") == [
        "gsl",
        "nlohmann_json",
        "onnx",
        "tensorboard",
    ]
    task_list = project.check_doit("list", "--all", "origin=upstream", "tag=v1.20.1").output
    assert "dist/onnxruntime-cuda-1.20.1-1" in task_list


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["build:onnxruntime", "tag=v1.20.1"], "'tag' requires: origin == 'upstream'"),
        (["build:onnxruntime-tensorrt", "cuda=false"], "'tensorrt' requires: cuda"),
        (["build:onnxruntime", "cuda=false", "nccl=true"], "'nccl' requires: cuda"),
    ],
)
def test_incompatible_options_are_rejected(project, args, message):
    assert message in project.run_expecting_failure(*args)


def test_disabling_cuda_removes_all_cuda_tasks(project):
    task_list = project.check_doit("list", "--all", "--quiet", "cuda=false").output
    assert "fetch:onnxruntime:protobuf" in task_list
    assert not any(word in task_list for word in ("cuda", "cudnn", "cutlass"))
