"""Signals, write failures, source modifications during a build, and concurrent runs."""

import os
import resource
import signal
from pathlib import Path

import pytest

from harness import wait_until

# After compiling a.c, truncates its object file and blocks while `block_file` exists.
BLOCKING_COMPILER_SCRIPT = """\
#!/bin/sh
cc "$@" || exit
case "$*" in *"-c "*/a.c) ;; *) exit ;; esac
object=CMakeFiles/demo.dir/src/a.c.o
cp $object complete.o; : > $object
trap '' TERM
echo $$ > {block_file}.pid
while [ -e {block_file} ]; do sleep 0.02; done
mv complete.o $object
"""


class BlockingCompiler:
    def __init__(self, project):
        self.project = project
        self.block_file = project.root.parent / "block"
        compiler = project.write_file(
            "../cc", BLOCKING_COMPILER_SCRIPT.format(block_file=self.block_file), executable=True
        )
        project.update_recipe(build=f"env: {{CC: {compiler}}}\ncmake: {{}}")
        project.allow_writes()
        project.write_file("pyproject.toml", "[tool.mlbuild]\nccache = false\n")

    def start_build(self):
        """Start a build, wait until the compiler blocks, and return the doit process."""
        pid_file = self.block_file.with_suffix(".pid")
        pid_file.unlink(missing_ok=True)
        self.block_file.touch()
        process = self.project.start_doit("build:demo")
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        self.cmdline_path = Path("/proc", pid_file.read_text().strip(), "cmdline")
        return process

    def is_running(self):
        try:
            return bool(self.cmdline_path.read_bytes())
        except OSError:
            return False

    def unblock(self):
        self.block_file.unlink()


@pytest.fixture
def blocking_compiler(project):
    return BlockingCompiler(project)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_terminates_compiler_and_next_run_resumes(project, blocking_compiler, signum):
    process = blocking_compiler.start_build()
    process.send_signal(signum)
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode == -signum
    wait_until(lambda: not blocking_compiler.is_running())
    blocking_compiler.unblock()
    assert project.run_build().step_kinds == ["compile", "stage", "package"]
    assert project.run_packaged_program() == "1 2"


def test_next_run_terminates_orphaned_compiler_after_watchdog_is_killed(project, blocking_compiler):
    process = blocking_compiler.start_build()
    for child_pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        os.kill(int(child_pid), signal.SIGKILL)
    process.kill()
    process.communicate()
    assert blocking_compiler.is_running()
    project.check_doit("source:demo")
    assert not blocking_compiler.is_running()


def test_reverting_source_after_killed_compile_restores_artifacts(project, blocking_compiler):
    project.run_build()
    expected_digests = project.digest_artifacts()
    project.edit_source("src/a.c", "return 1", "return 7")
    process = blocking_compiler.start_build()
    process.kill()
    process.communicate()
    project.check_doit("discard:demo")
    blocking_compiler.unblock()
    assert project.run_build().compiled_sources == ["a.c"]
    assert project.digest_artifacts() == expected_digests


def test_modifications_during_compile_are_rebuilt_and_remain_local(project, blocking_compiler):
    process = blocking_compiler.start_build()
    project.edit_source("src/a.c", "return 1;", "extern int added; return added;")
    project.write_file("work/demo/src/src/added.c", "int added = 7;\n")
    blocking_compiler.unblock()
    process.communicate()
    assert (process.returncode, project.run_packaged_program()) == (0, "1 2")
    assert project.run_build().compiled_sources == ["a.c", "added.c"]
    assert project.run_packaged_program() == "7 2"
    assert "+int added = 7;" in project.check_doit("diff:demo").output


def test_modification_reverted_during_compile_is_not_packaged(project, blocking_compiler):
    project.run_build()
    project.edit_source("src/a.c", "return 1", "return 7")
    process = blocking_compiler.start_build()
    project.edit_source("src/a.c", "return 7", "return 1")
    blocking_compiler.unblock()
    process.communicate()
    project.run_build()
    assert project.run_packaged_program() == "1 2"


def test_concurrent_run_blocks_only_on_the_same_variant(project, blocking_compiler):
    project.update_recipe(variants="demo: {}\nother: {}", packages='${{ variant }}: {files: "**"}')
    first = blocking_compiler.start_build()
    second = project.start_doit("build:demo")
    assert "waiting for another run to release the lock on work/demo" in second.stdout.readline()
    assert project.check_doit("source:other").step_kinds == ["fetch", "source"]
    assert "build:demo" in project.check_doit("list").output
    blocking_compiler.unblock()
    first.communicate()
    assert (second.communicate()[0], first.returncode, second.returncode) == ("Up to date\n", 0, 0)


@pytest.mark.parametrize("size_limit", [0, 100, 600, 2000, 12_000])
def test_build_recovers_after_write_failure(built, size_limit):
    """RLIMIT_FSIZE causes partial writes, which simulates a full disk."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))

    built.edit_source("src/b.c", "2", "3")
    built.write_patch("x.patch", "src/a.c", "return 1", "return 7")
    built.update_recipe(prepare="- patch: x.patch")
    built.run_expecting_failure(preexec_fn=limit_file_size)
    built.run_build()
    assert built.run_packaged_program() == "7 3"
    assert "a.c" not in built.check_doit("diff:demo").output


@pytest.mark.parametrize("scenario", ["finish", "kill", "kill and clean"])
def test_modification_between_ccache_hash_and_compile_does_not_corrupt_cache(project, scenario):
    project.allow_writes()
    trigger = project.write_file("../trigger", "")
    stall, stalled = project.root / "../stall", project.root / "../stalled"
    source = project.src / "src/a.c"
    script = f"""#!/bin/sh
    case "$*" in
      *-E*) ;;
      */a.c) rm {trigger} && sed -i 's/return 1/return 7/' {source} ;;
      */main.c) rm {stall} && touch {stalled} && sleep 60 ;;
    esac
    exec cc "$@"
    """
    compiler = project.write_file("../cc", script, executable=True)
    project.update_recipe(build=f"env: {{CC: {compiler}}}\ncmake: {{}}")
    if scenario == "finish":
        project.run_build("ccache=true")
    else:
        stall.touch()
        process = project.start_doit("build:demo", "ccache=true", "jobs=1")
        wait_until(stalled.exists)
        process.kill()
        process.communicate()
    if "clean" in scenario:
        project.check_doit("clean")
    assert not trigger.exists()
    project.check_doit("discard:demo")
    project.run_build("ccache=true")
    assert project.run_packaged_program() == "1 2"


def test_output_of_killed_configure_is_not_a_modification_after_the_project_moves(project):
    project.publish_release(
        cmake="""
        file(WRITE ${CMAKE_SOURCE_DIR}/configured.txt text)
        file(WRITE ${CMAKE_BINARY_DIR}/started "")
        execute_process(COMMAND sleep 60)
        """
    )
    process = project.start_doit("build:demo")
    wait_until((project.build_dir / "started").exists)
    process.kill()
    process.communicate()
    lock_path = project.root / "work/.locks/demo"
    wait_until(lambda: not lock_path.read_bytes())  # the watchdog has stopped CMake
    project.root = project.root.rename(project.root.with_name("moved"))
    project.check_doit("source:demo")
    assert (project.src / "configured.txt").exists()
    assert "configured.txt" not in project.check_doit("diff:demo").output
