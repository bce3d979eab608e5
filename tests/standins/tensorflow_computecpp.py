"""A stand-in for TensorFlow 1.9 with ComputeCpp, its ten patches and the toolkit."""

import re

from harness import create_tar, create_unified_diff
from repositories import Repository
from standins.tensorflow import (
    CONFIGURE_PY,
    CONFIGURE_SCRIPT,
    TensorFlowProject,
    create_bazel_script,
)

PATCHES = (
    "python37.patch",
    "py37.diff",
    "gcc1.diff",
    "gcc2.diff",
    "gcc3.diff",
    "python38.patch",
    "gcc10.patch",
    "numpy.diff",
    "python310.diff",
    "python310or.patch",
)
# Like the real gcc2.diff, the stand-in adds a patch file with whitespace that git would normalize.
NESTED_PATCH = "--- a/mu.c\n+++ b/mu.c\n@@ -1,3 +1,3 @@\n \n \tlock();\n-\told();\n+\tnew();\n"

FILES = {
    "LICENSE": "A stand-in.\n",
    "WORKSPACE": 'workspace(name = "org_tensorflow")\n',
    "configure": CONFIGURE_SCRIPT,
    "configure.py": CONFIGURE_PY
    + """
check_bazel_version("0.10.0", "0.17.2")
assert os.path.exists(env["COMPUTECPP_TOOLKIT_PATH"] + "/lib/libComputeCpp.so")
write_rc("build:sycl --copt=-DBITCODE=%s" % env["TF_SYCL_BITCODE_TARGET"])
with open(".bazelrc", "w") as rc:
    rc.write("import %workspace%/tools/bazel.rc\\n")
    rc.write("import %s/.tf_configure.bazelrc\\n" % os.getcwd())
with open("tools/python_bin_path.sh", "w") as script:
    script.write('export PYTHON_BIN_PATH="%s"' % env["PYTHON_BIN_PATH"])
""",
    "tools/bazel.rc": "build:sycl --define=using_sycl=true\nbuild --spawn_strategy=standalone\n",
    "tensorflow/workspace.bzl": "# patched by: \n",
    "tensorflow/BUILD": """\
package(default_visibility = ["//visibility:public"])
exports_files(["__init__.py"])
cc_binary(name = "libtensorflow_framework.so", srcs = ["framework.c"], linkshared = True)
cc_binary(
    name = "libtensorflow.so",
    srcs = ["c/c_api.c", "c/c_api.h", ":libtensorflow_framework.so"],
    linkshared = True,
)
""",
    "tensorflow/__init__.py": "def main():\n    pass\n",
    "tensorflow/framework.c": (
        "#define TEXT(word) #word\n#define VALUE(name) TEXT(name)\n"
        'const char *target(void) { return "for " VALUE(BITCODE); }\n'
    ),
    "tensorflow/c/c_api.h": "const char *TF_Version(void);\n",
    "tensorflow/c/c_api.c": (
        '#include "c_api.h"\nconst char *target(void);\n'
        "const char *TF_Version(void) { return target(); }\n"
    ),
    "tensorflow/c/generate-pc.sh": (
        '#!/bin/sh\nprintf "%s\\nVersion: %s\\n" "${1#--}" "${2#--version=}" >tensorflow.pc\n'
    ),
    "tensorflow/contrib/lite/python/BUILD": """\
genrule(
    name = "converter",
    outs = ["tflite_convert"],
    cmd = "echo converter >$@",
    visibility = ["//visibility:public"],
)
""",
    "tensorflow/tools/pip_package/BUILD": """\
sh_binary(
    name = "build_pip_package",
    srcs = ["build_pip_package.sh"],
    data = [
        "//tensorflow:__init__.py",
        "//tensorflow:libtensorflow_framework.so",
        "//tensorflow/contrib/lite/python:tflite_convert",
    ],
)
""",
    # As upstream, it reads runfiles, sources, and the outputs of configure and of a dependency.
    "tensorflow/tools/pip_package/build_pip_package.sh": """\
#!/bin/bash -e
here=tensorflow/tools/pip_package
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cp -RL bazel-bin/$here/build_pip_package.runfiles/org_tensorflow/tensorflow $here/setup.py "$stage"
install -D -t "$stage/tensorflow/aux-bin" bazel-bin/tensorflow/contrib/lite/python/tflite_convert
. tools/python_bin_path.sh
cd "$stage"
"$PYTHON_BIN_PATH" setup.py --quiet bdist_wheel --dist-dir "$1"
""",
    "tensorflow/tools/pip_package/setup.py": """\
from setuptools import setup

setup(
    name="tensorflow",
    version="1.9.0",
    packages=["tensorflow"],
    package_data={"tensorflow": ["*.so", "aux-bin/*"]},
    entry_points={
        "console_scripts": ["saved_model_cli = tensorflow:main", "tensorboard = tensorboard:main"]
    },
)
""",
}


def generate_patches():
    """Yield (name, diff) pairs. All append to the same file, so they apply only in this order."""
    path = "tensorflow/workspace.bzl"
    text = FILES[path]
    for name in PATCHES:
        old, text = text, f"{text}# {name}\n"
        nested_diff = (
            create_unified_diff("third_party/gcc9.patch", "", NESTED_PATCH)
            if name == "gcc2.diff"
            else ""
        )
        yield name, create_unified_diff(path, old, text) + nested_diff


def create_project(directory):
    project = TensorFlowProject(directory, "tensorflow-computecpp")
    # Use the test interpreter instead of installing Python from conda-forge.
    project.shipped_recipe_path.write_text(
        re.sub(r"  conda: .*\n", "", project.shipped_recipe_path.read_text())
    )
    Repository(project.get_origin_path("https://github.com/codeplaysoftware/tensorflow"), FILES)
    for name, text in generate_patches():
        project.serve_download(name, text)
    program = {"text": create_bazel_script(project.bazel_directory, "0.17.2"), "mode": 0o755}
    package = {".PKGINFO": "pkgname = bazel\n", "usr/bin/bazel": program, "opt/bazel/README": ""}
    project.serve_download("bazel-0.17.2-1-x86_64.pkg.tar.xz", create_tar(package, "", "xz"))
    project.write_file(directory / "computecpp/lib/libComputeCpp.so", "")
    project.write_file(directory / "computecpp/bin/computecpp_info", "#!/bin/sh\n", executable=True)
    return project
