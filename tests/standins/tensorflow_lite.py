"""A stand-in for three versions of TensorFlow Lite, two patches, the NDK and the SDK.

Nothing is compiled: each target is a text file that lists Bazel's effective build settings.
"""

import shlex
import sys

from harness import create_unified_diff
from repositories import Repository
from standins.tensorflow import (
    CONFIGURE_PY,
    CONFIGURE_SCRIPT,
    TensorFlowProject,
    create_bazel_script,
)

BAZEL_VERSION_RANGES = {
    "v1.13.1": "'0.19.0', '0.21.0'",
    "v1.14.0": "'0.24.1', '0.25.2'",
    "v2.0.0-beta1": "'0.24.1', '0.25.2'",
}
PATCHES = {
    "0001-tflite-allow-fp16-for-fp32-models.patch": ("", " fp16"),
    "0002-tflite-label-image-log-timing-dist.patch": (" fp16", " fp16 timing"),
}
FEATURES_PATH = "tensorflow/lite/features"
TARGET_TEMPLATE = 'load("//:settings.bzl", "settings")\nsettings(name = "%s")\n'

FILES = {
    "BUILD": "",
    "LICENSE": "A stand-in.\n",
    "WORKSPACE": 'workspace(name = "org_tensorflow")\n',
    "configure": CONFIGURE_SCRIPT,
    ".bazelrc": "".join(
        f"build:no{name} --define=no_{name}_support=true\n"
        for name in ("aws", "gcp", "hdfs", "kafka", "ignite", "nccl")
    )
    + """\
build:android_arm64 --cpu=arm64-v8a
build:monolithic --define=framework_shared_object=false
build:v2 --define=tf_api_version=2
try-import %workspace%/.tf_configure.bazelrc
""",
    "settings.bzl": """\
def _settings(ctx):
    cpp, out = ctx.fragments.cpp, ctx.actions.declare_file(ctx.label.name)
    flags = cpp.copts + cpp.cxxopts + ["%s=%s" % pair for pair in sorted(ctx.var.items())]
    ctx.actions.write(out, "\\n".join(flags), is_executable = True)
    return DefaultInfo(files = depset([out]))

settings = rule(_settings, fragments = ["cpp"])
""",
    FEATURES_PATH: "features:\n",
    "tensorflow/lite/BUILD": TARGET_TEMPLATE % "libtensorflowlite.so",
    "tensorflow/lite/examples/label_image/BUILD": TARGET_TEMPLATE % "label_image",
    "tensorflow/lite/tools/benchmark/BUILD": TARGET_TEMPLATE % "benchmark_model",
}


def create_project(directory):
    project = TensorFlowProject(directory, "tflite-android")
    upstream = Repository(
        project.get_origin_path("https://github.com/tensorflow/tensorflow"), FILES
    )
    for tag, versions in BAZEL_VERSION_RANGES.items():
        script = f"{CONFIGURE_PY}\ncheck_bazel_version({versions})\nwrite_rc()\n"
        upstream.commit({"configure.py": script, "VERSION": tag}, tag=tag)
    for name, states in PATCHES.items():
        project.serve_download(
            name, create_unified_diff(FEATURES_PATH, *(f"features:{state}\n" for state in states))
        )
    project.serve_download(
        "bazel-0.24.1-linux-x86_64", create_bazel_script(project.bazel_directory, "0.24.1")
    )
    project.write_tool("python2", f'exec {shlex.quote(sys.executable)} "$@"')
    project.write_file(directory / "ndk/source.properties", "Pkg.Revision = 18.1.5063045\n")
    for name in ("platforms/android-28", "build-tools/28.0.3"):
        (directory / "sdk" / name).mkdir(parents=True)
    return project
