"""Measure the time from saving a file under `doit watch` until its compiler starts."""

import statistics
import subprocess
import time

import psutil

import markers
from build_tools import Doit

_POLL_INTERVAL_SECONDS = 0.002


def measure_latency(doit: Doit, repeat_count: int) -> float:
    """Return the median for repeated edits to one file."""
    command = [str(each).replace("build:", "watch:") for each in doit.get_command("local edit")]
    samples = []
    with subprocess.Popen(
        command, cwd=doit.directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as watcher:
        assert watcher.stdout
        for _ in range(repeat_count + 1):
            next(line for line in watcher.stdout if line.startswith(b"Watching"))
            doit.wait_until_idle()
            time.sleep(1)  # the next build's interpreter starts meanwhile
            markers.replace_marker(doit.root / "src" / doit.workload.edited_file)
            start_time, process = time.perf_counter(), psutil.Process(watcher.pid)
            while not _has_compiler(process):
                time.sleep(_POLL_INTERVAL_SECONDS)
            samples.append(time.perf_counter() - start_time)
        next(line for line in watcher.stdout if line.startswith(b"Watching"))
        watcher.terminate()
    doit.restore_and_build()
    print("watch", samples, flush=True)
    return round(statistics.median(samples[1:]), 3)


def _has_compiler(process: psutil.Process) -> bool:
    try:
        return any(child.name().startswith("cc1") for child in process.children(recursive=True))
    except psutil.NoSuchProcess:
        return False
