"""Job scheduling under CPU and memory limits."""

import math
import sys
from random import Random

import pytest

from doit_mlbuild.execution import scheduling_policy
from test_systems import MAKEFILE

# Logs the start and end of each compile job, and runs `pre_compile_script` before compiling.
LOGGING_COMPILER_SCRIPT = """\
#!/bin/sh
for last; do case $last in *.c) name=${{last##*/}} ;; esac; done
case "$*:$name" in *"-c "*:[ab].c | *"-c "*:main.c) ;; *) exec cc "$@" ;; esac
echo "start $name" >>{log_path}
{pre_compile_script}
cc "$@" || exit
echo "end $name" >>{log_path}
"""
HIGH_MEMORY_SCRIPT = f"""case $name in [ab].c)
    {sys.executable} -IS -c 'import time; buffer = b"x" * (100 << 20); time.sleep(1)' ;;
esac"""


class InvocationLog:
    def __init__(self, project, pre_compile_script, build="cmake: {}"):
        self.path = project.root.parent / "invocations.log"
        script = LOGGING_COMPILER_SCRIPT.format(
            log_path=self.path, pre_compile_script=pre_compile_script
        )
        compiler = project.write_file("../slow-cc", script, executable=True)
        project.allow_writes()
        project.publish_release({"Makefile": MAKEFILE})
        project.update_recipe(build=f"env: {{CC: {compiler}}}\n{build}")
        project.write_file(
            "pyproject.toml", "[tool.mlbuild]\nccache = false\npackage_cache = false\n"
        )

    def drain_lines(self):
        lines = self.path.read_text().splitlines()
        self.path.unlink()
        return lines


def get_peak_concurrency(lines):
    """Return the maximum number of simultaneous jobs in the invocation log `lines`."""
    deltas = [1 if line.startswith("start") else -1 for line in lines]
    return max(sum(deltas[:end]) for end in range(len(deltas) + 1))


@pytest.mark.parametrize("build", ["cmake: {}", "make: {}"])
def test_scheduler_serializes_high_memory_jobs_using_recorded_peaks(project, build):
    invocation_log = InvocationLog(project, HIGH_MEMORY_SCRIPT, build)
    output = project.run_build("jobs=3", "memory=160M").output
    assert ("retrying with fewer jobs" in output, project.run_packaged_program()) == (True, "1 2")
    invocation_log.drain_lines()
    project.check_doit("clean")
    assert "fewer jobs" not in project.run_build("jobs=3", "memory=160M").output
    lines = invocation_log.drain_lines()
    assert get_peak_concurrency([line for line in lines if "main" not in line]) == 1
    assert get_peak_concurrency(lines) == 2


def test_oom_killed_job_is_retried(project):
    kill_once_script = f"sleep 0.3; mkdir {project.root}/../once && kill -9 $$"
    InvocationLog(project, kill_once_script)
    output = project.run_build("jobs=2").output
    assert output.count(".c.o ran out of memory") == 1
    assert project.run_packaged_program() == "1 2"


def test_job_oom_killed_while_running_alone_is_reported(project):
    InvocationLog(project, "[ $name = b.c ] && kill -9 $$")
    assert "src/b.c.o ran out of memory, even with no other job" in project.run_expecting_failure()


def test_compile_error_is_not_retried(project):
    invocation_log = InvocationLog(project, "[ $name = b.c ] && exit 1")
    assert "memory" not in project.run_expecting_failure().replace(str(project.root), "")
    assert invocation_log.drain_lines().count("start b.c") == 1


def test_concurrent_variants_share_one_job_limit(project):
    invocation_log = InvocationLog(project, "sleep 0.3")
    project.update_recipe(variants="{one: {}, two: {}}", packages='${{ variant }}: {files: "**"}')
    project.check_doit("configure")
    project.check_doit("build", "jobs=2")
    lines = invocation_log.drain_lines()
    assert (len(lines), get_peak_concurrency(lines)) == (12, 2)


def test_recipe_option_may_shadow_a_newer_setting(project):
    project.update_recipe(
        options="memory: pool", prepare="- {append: '${{ memory }}', files: README}"
    )
    project.run_build("memory=arena")
    assert project.read_members()["share/README"] == b"demo\narena\n"


@pytest.mark.parametrize("seed", range(50))
def test_policy_respects_core_and_memory_limits_and_starts_every_job(seed):
    random = Random(seed)
    core_count, memory_limit = random.randint(1, 8), random.randint(5, 30)
    expected_sizes = random.choices([0, 1, 1, 2, 6, 40, math.inf], k=40)
    waiting, running = (
        [
            scheduling_policy.Job(core_count, math.inf, expected_bytes=size)
            for size in expected_sizes
        ],
        [],
    )
    while waiting:
        for job in list(scheduling_policy.select_startable_jobs(waiting, running, memory_limit)):
            waiting.remove(job)
            running.append(job)
        assert 1 <= len(running) <= core_count
        assert len(running) == 1 or sum(job.expected_bytes for job in running) <= memory_limit
        running.remove(random.choice(running))
