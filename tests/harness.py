"""Minimal C projects for end-to-end tests that run `doit` as a subprocess."""

import difflib
import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
import time
from pathlib import Path

import zstandard

import fork_server

REPOSITORY_ROOT = Path(__file__).parents[1]
POST_COMPILE_KINDS = ("stage", "wheel", "package", "test")
DODO_SOURCE = "from doit_mlbuild import DOIT_CONFIG, task_mlbuild\n"
PADDING = "".join(f"/* line {number} */\n" for number in range(8))

# Skipping CMake's test compile saves a third of each of hundreds of configure steps.
CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.20)
set(CMAKE_C_COMPILER_FORCED ON)
project(demo C)
file(GLOB sources src/*.c)
add_executable(demo ${sources})
target_include_directories(demo PRIVATE local include ${CMAKE_BINARY_DIR})
install(TARGETS demo)
install(FILES README DESTINATION share)
"""
UPSTREAM_FILES = {
    "CMakeLists.txt": CMAKE_LISTS,
    "README": "demo\n",
    "include/common.h": "#define COMMON 0\n",
    "src/a.c": f"int a(void) {{ return 1; }}\n{PADDING}int spare = 0;\n",
    "src/b.c": '#include "common.h"\nint b(void) { return 2 + COMMON; }\n',
    "src/main.c": (
        "#include <stdio.h>\nint a(void), b(void);\n"
        'int main(void) { printf("%d %d\\n", a(), b()); }\n'
    ),
}
DEFAULT_SECTIONS = {
    "name": "demo",
    "version": "1.10",
    "build": "cmake: {}",
    "packages": 'demo: {files: ["**"]}',
}


def create_tar(files, top_directory="demo/", compression="gz"):
    """Return a tar archive of `files`, with `top_directory` prepended to each member name.

    `files` maps each name to its text, or to a dict of TarInfo attributes and an optional "text".
    """
    buffer = io.BytesIO()
    with tarfile.open(
        fileobj=buffer, mode="w" if compression == "zst" else f"w:{compression}"
    ) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(top_directory + name)
            attributes = content if isinstance(content, dict) else {"text": content}
            data = attributes.get("text", "").encode()
            for attribute in attributes.keys() - {"text"}:
                setattr(member, attribute, attributes[attribute])
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return zstandard.compress(buffer.getvalue()) if compression == "zst" else buffer.getvalue()


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def create_unified_diff(path, old, new):
    """Return the unified diff of `path`. An empty `old` or `new` means that the file is absent."""
    names = (f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null")
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), *names))


def replace_text_preserving_mtime(path, old, new):
    original_stat = path.stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def wait_until(condition, timeout=60):
    """Poll `condition` until it returns a true value, and fail after a timeout of `timeout`."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, (
            f"condition is still false after a timeout of {timeout} s"
        )
        time.sleep(0.01)


def _get_step_sort_key(step):
    return ":" not in step, step


class Result:
    """The exit code and output of one doit run.

    `executed_tasks` is in execution order. `steps` has them in a deterministic order without the
    SBOM tasks, and `compiled_sources` has the source files whose objects were rewritten.
    """

    def __init__(self, code, output):
        self.exit_code = code
        self.output = output
        self.executed_tasks = re.findall(r"^\.  (\S+)", output, re.MULTILINE)
        # The execution order of the steps after compile is nondeterministic, so sort them.
        post_compile_groups = [
            [s for s in self.executed_tasks if s.partition(":")[0] == kind]
            for kind in POST_COMPILE_KINDS
        ]
        ordered_steps = [
            s
            for s in self.executed_tasks
            if s.partition(":")[0] not in (*POST_COMPILE_KINDS, "sbom")
        ]
        self.steps = ordered_steps + [
            s for steps in post_compile_groups for s in sorted(steps, key=_get_step_sort_key)
        ]
        self.step_kinds = [step.partition(":")[0] for step in self.steps]
        self.compiled_sources = []


class Project:
    def __init__(self, root, cache):
        self.root = root
        self.env = {**os.environ, "MLBUILD_CACHE": str(cache), "NO_PROXY": "127.0.0.1"}
        self.sections = dict(DEFAULT_SECTIONS)
        self.upstream = dict(UPSTREAM_FILES)
        self.writable_paths = []
        self.write_file("dodo.py", DODO_SOURCE)

    def clone_project(self, name, separate_cache=True):
        """Copy the recipe and patches to the sibling directory `name`, and return that project.

        If `separate_cache` is False, both projects share one cache directory.
        """
        cache = (
            self.root.with_name(f"{name}-cache") if separate_cache else self.env["MLBUILD_CACHE"]
        )
        clone = Project(self.root.with_name(name), cache)
        clone.env["PATH"], clone.sections = self.env["PATH"], dict(self.sections)
        clone.writable_paths = self.writable_paths
        for directory in ("configs", "patches"):
            if (self.root / directory).exists():
                shutil.copytree(self.root / directory, clone.root / directory)
        return clone

    def run_cli(self, *args):
        """Run `doit-mlbuild` with `args`, and return the CompletedProcess."""
        argv = [sys.executable, "-c", "from doit_mlbuild.frontend.cli import main; main()", *args]
        result = subprocess.run(argv, cwd=self.root, env=self.env, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    @property
    def src(self):
        return self.root / "work/demo/src"

    @property
    def build_dir(self):
        return self.root / "work/demo/build"

    @property
    def recipe_path(self):
        return self.root / "configs/demo.yaml"

    def write_file(self, name, content, executable=False):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if executable:
            path.chmod(0o755)
        return path

    def edit_source(self, name, old, new):
        path = self.src / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def publish_release(self, changes=None, cmake=""):
        """Archive the upstream files, and make the archive the recipe's only source.

        `changes` maps paths to new content, or to None to delete the file. `cmake` is appended to
        CMakeLists.txt.
        """
        self.upstream = {
            k: v for k, v in (self.upstream | (changes or {})).items() if v is not None
        }
        self.upstream["CMakeLists.txt"] += textwrap.dedent(cmake)
        content = create_tar(self.upstream)
        path = self.write_file(
            f"../releases/demo-{compute_sha256(content)[:8]}.tar.gz", content
        ).resolve()
        self.update_recipe(sources=f"- url: {path.as_uri()}\n  sha256: {compute_sha256(content)}")

    def update_recipe(self, **sections):
        """Set each top-level recipe key in `sections` to its YAML text, or remove it if None."""
        self.sections = {k: v for k, v in (self.sections | sections).items() if v is not None}
        blocks = {key: textwrap.dedent(text).strip("\n") for key, text in self.sections.items()}
        if self.writable_paths:
            blocks["build"] += f"\nwritable: {list(map(str, self.writable_paths))}"
        self.write_file(
            "configs/demo.yaml",
            "".join(
                f"{key}:\n{textwrap.indent(block, '  ')}\n" if ":" in block else f"{key}: {block}\n"
                for key, block in blocks.items()
            ),
        )

    def allow_writes(self, path=None):
        """Let mock tools write `path`, by default the test's whole directory."""
        self.writable_paths.append(path or self.root.parent)
        self.update_recipe()

    def write_patch(self, name, path, old, new, description=""):
        text = self.upstream[path]
        assert old in text
        self.write_file(
            f"patches/demo/{name}",
            description + create_unified_diff(path, text, text.replace(old, new)),
        )

    def find_recipe_line(self, text):
        """Return the source location of the first recipe line that contains `text`."""
        lines = self.recipe_path.read_text().splitlines()
        # A file:// URL contains the test's name, which may also contain `text`.
        matches = (n for n, line in enumerate(lines, 1) if text in line and "file://" not in line)
        return f"configs/demo.yaml:{next(matches)}:"

    def start_doit(self, *args, **options):
        return subprocess.Popen(
            [sys.executable, "-m", "doit", *args],
            cwd=self.root,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            **options,
        )

    def run_doit(self, *args, **options):
        previous_mtimes = self.get_object_mtimes()
        if fork_server.can_fork(self.env) and not options:
            exit_code, output = fork_server.run_doit(args, self.root, self.env)
        else:
            process = self.start_doit(*args, **options)
            output, exit_code = process.communicate(timeout=300)[0], process.returncode
        assert "Traceback" not in output, output
        result = Result(exit_code, output)
        result.compiled_sources = sorted(
            name
            for name, mtime in self.get_object_mtimes().items()
            if previous_mtimes.get(name) != mtime
        )
        return result

    def check_doit(self, *args):
        result = self.run_doit(*args)
        assert result.exit_code == 0, result.output
        return result

    def run_build(self, *args):
        return self.check_doit("build:demo", *args)

    def run_expecting_failure(self, *args, **options):
        result = self.run_doit(*(args or ["build:demo"]), **options)
        assert result.exit_code != 0, result.output
        return result.output

    def get_object_mtimes(self):
        # After a package cache hit, the build directory is under .state.
        roots = (self.build_dir, self.build_dir.parent / ".state/outdated-build")
        paths = (path for root in roots for path in root.glob("CMakeFiles/*.dir/**/*.o"))
        return {path.name.removesuffix(".o"): path.stat().st_mtime_ns for path in paths}

    def digest_artifacts(self, include_json=False):
        """Return the SHA-256 of each file in dist/, including the JSON files if requested."""
        paths = (p for p in self.root.glob("dist/*") if include_json or p.suffix != ".json")
        return {path.name: compute_sha256(path.read_bytes()) for path in paths if path.is_file()}

    def read_members(self, package="demo"):
        """Map each file in `package` to its bytes, and each link to its target."""
        (path,) = self.root.glob(f"dist/{package}-[0-9]*[0-9].tar.zst")
        with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            return {m.name: m.linkname or tar.extractfile(m).read() for m in tar if not m.isdir()}

    def run_packaged_program(self):
        """Run bin/demo from the package, and return its standard output."""
        program = self.write_file("../program", self.read_members()["bin/demo"], executable=True)
        return subprocess.run([program], capture_output=True, text=True, check=True).stdout.strip()

    def take_snapshot(self, directory="."):
        """Map each file under `directory` to its content and mtime."""
        paths = (path for path in (self.root / directory).rglob("*") if path.is_file())
        return {str(p): (p.read_bytes(), p.stat().st_mtime_ns) for p in paths}
