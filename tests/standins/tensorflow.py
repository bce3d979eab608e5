"""Helpers shared by the TensorFlow stand-ins: ./configure, a Bazel download, and patches."""

import json
import re
import shlex

import real_bazel
from harness import compute_sha256
from shipped import ShippedProject

CONFIGURE_SCRIPT = '#!/bin/sh\nexec "$PYTHON_BIN_PATH" configure.py\n'
# The common prefix of each stand-in's configure.py.
CONFIGURE_PY = """\
import json, os, subprocess, sys

env = os.environ
prefixes = ("TF_", "ANDROID_", "COMPUTE", "CC_OPT_", "PYTHON_BIN_", "USE_DEFAULT_")
with open("environment.json", "w") as output:
    json.dump({name: env[name] for name in env if name.startswith(prefixes)}, output)

def check_bazel_version(minimum, maximum):
    version = subprocess.check_output(["bazel", "--batch", "version"]).decode().split()[-1]
    versions = (minimum, version, maximum)
    minimum, actual, maximum = ([int(n) for n in v.split(".")] for v in versions)
    if not minimum <= actual <= maximum:
        sys.exit("configure does not accept Bazel " + version)

def write_rc(*lines):
    with open(".tf_configure.bazelrc", "w") as rc:
        rc.writelines(line + "\\n" for line in lines)
        rc.writelines("build:opt --copt=%s\\n" % flag for flag in env["CC_OPT_FLAGS"].split())
"""


def create_bazel_script(directory, version):
    """Return a script that runs the real Bazel from `directory` but reports `version`."""
    real_bazel.write_launcher(directory, directory / "calls")
    return (
        f'#!/bin/sh\ncase "$*" in *" version") echo "Build label: {version}"; exit;; esac\n'
        f'exec {directory}/bazel "$@"\n'
    )


class TensorFlowProject(ShippedProject):
    def __init__(self, directory, recipe):
        super().__init__(directory, recipe)
        self.shipped_recipe_path = self.root / f"configs/{recipe}.yaml"
        self.bazel_directory = directory / "pinned-bazel"

    def serve_download(self, name, content):
        """Serve `content` at the recipe URL that ends in `name`, and update its checksum."""
        text = self.shipped_recipe_path.read_text()
        url = re.search(rf"https://\S+/{re.escape(name)}$", text, re.MULTILINE)[0]
        digest = compute_sha256(self.write_file(self.get_origin_path(url), content).read_bytes())
        self.shipped_recipe_path.write_text(
            re.sub(rf"({re.escape(url)}\s+sha256: )\w+", rf"\g<1>{digest}", text)
        )

    def read_configure_environment(self, variant):
        """Return the environment variables that ./configure received for `variant`."""
        return json.loads((self.root / f"work/{variant}/build/environment.json").read_text())

    def get_bazel_arguments(self):
        """Return the last `bazel build` arguments, excluding those that the backend always adds."""
        args = shlex.split((self.bazel_directory / "calls").read_text().splitlines()[-1])
        backend_option_pattern = (
            r"--(jobs|local_ram|symlink_prefix|repository_cache|explain|verbose_expl|build_event|$)"
        )
        return [
            arg
            for arg in args[args.index("build") + 1 :]
            if not re.match(backend_option_pattern, arg)
        ]
