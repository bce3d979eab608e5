"""`doit watch:` rebuilds on each save, and `test=false` defers the tests."""

import os
import signal
import threading
from functools import partial

import pytest

from harness import wait_until


class Watcher:
    def __init__(self, project):
        # A shell's background job, as CI may be, ignores SIGINT.
        restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        self.process = project.start_doit("watch:demo", "package_cache=false", preexec_fn=restore)
        self.lines = []
        self.reader = threading.Thread(target=self._read_lines, daemon=True)
        self.reader.start()

    def _read_lines(self):
        for line in self.process.stdout:
            self.lines.append(line)

    def wait_until_idle(self):
        """Return the output since the previous call, once it ends with the idle message."""
        wait_until(lambda: self.lines and self.lines[-1].startswith("Watching"))
        output, self.lines[:] = "".join(self.lines), []
        return output


@pytest.fixture
def watcher(project):
    watcher = Watcher(project)
    yield watcher
    watcher.process.kill()


def test_watch_rebuilds_after_each_kind_of_save_and_holds_no_lock(project, watcher):
    watcher.wait_until_idle()
    project.edit_source("src/a.c", "return 1", "return 7")
    assert watcher.wait_until_idle().count("compile:demo") == 1
    assert project.run_packaged_program() == "7 2"
    assert project.run_build("package_cache=false").executed_tasks == []

    project.update_recipe(prepare="- patch: x.patch")
    assert "x.patch does not exist" in watcher.wait_until_idle()
    project.write_patch("x.patch", "src/b.c", "2 +", "3 +")
    assert "Up to date" not in watcher.wait_until_idle().rpartition("Done in")[0]
    assert project.run_packaged_program() == "7 3"
    project.write_patch("x.patch", "src/b.c", "2 +", "4 +")
    assert "Up to date" not in watcher.wait_until_idle()  # its own writes start no build
    assert project.run_packaged_program() == "7 4"

    project.edit_source("src/a.c", "return 7", "return 8")
    wait_until(lambda: ".  stage:demo\n" in watcher.lines)  # so that the next save is during it
    project.edit_source("src/a.c", "return 8", "return 9")
    wait_until(lambda: watcher.lines.count(".  compile:demo\n") == 2)
    watcher.wait_until_idle()
    assert project.run_packaged_program() == "9 4"
    os.killpg(watcher.process.pid, signal.SIGINT)
    watcher.reader.join(30)
    assert (watcher.process.wait(30), watcher.lines) == (0, [])


def test_skipped_test_runs_in_the_next_build(project):
    project.update_recipe(packages="demo: {files: '**', test: demo}")
    assert "test:demo" not in project.run_build("test=false").steps
    assert project.run_build().steps == ["test:demo"]
    project.edit_source("src/a.c", "return 1", "return 7")
    project.run_build("test=false")
    assert project.check_doit("test:demo", "test=false").steps == ["test:demo"]
