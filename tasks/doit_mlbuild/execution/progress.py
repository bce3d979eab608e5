"""Report the progress of a running step by polling its log."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from doit_mlbuild.support import console, files, units

_PROGRESS_PATTERN = re.compile(rb"^\[([\d,]+) ?/ ?([\d,]+)\]", re.MULTILINE)  # Ninja and Bazel
_POLL_SECONDS = 0.25
_BAR_DELAY_SECONDS = 1  # shorter steps get no progress bar
_FIRST_HEARTBEAT_SECONDS, _MAX_HEARTBEAT_SECONDS = 5, 60
_BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| {n}/{total}, {elapsed} so far, {remaining} to go"


@contextmanager
def show_progress(title: str, log_path: Path) -> Iterator[None]:
    report_progress = (
        _stream_log
        if console.verbosity > 1
        else _draw_progress_bar
        if console.has_progress_bars()
        else _log_heartbeats
    )
    finished = threading.Event()
    reporter_thread = threading.Thread(
        target=report_progress, args=(title, log_path, finished), daemon=True
    )
    reporter_thread.start()
    try:
        yield
    finally:
        finished.set()
        reporter_thread.join()


def _read_progress_counts(log_path: Path) -> tuple[int, int] | None:
    matches = _PROGRESS_PATTERN.findall(files.read_tail(log_path))
    completed, total = (int(n.replace(b",", b"")) for n in matches[-1]) if matches else (0, 0)
    return (completed, total) if total else None


def _draw_progress_bar(title: str, log_path: Path, finished: threading.Event) -> None:
    if finished.wait(_BAR_DELAY_SECONDS):
        return
    with console.open_progress_bar(
        title, bar_format="{desc} {elapsed}", smoothing=0.02, miniters=1
    ) as progress_bar:
        while not finished.is_set():
            if counts := _read_progress_counts(log_path):
                progress_bar.total, progress_bar.bar_format = counts[1], _BAR_FORMAT
                progress_bar.update(counts[0] - progress_bar.n)
            progress_bar.refresh()
            finished.wait(_POLL_SECONDS)


def _log_heartbeats(title: str, log_path: Path, finished: threading.Event) -> None:
    start_time, interval_seconds = time.monotonic(), _FIRST_HEARTBEAT_SECONDS
    while not finished.wait(interval_seconds):
        interval_seconds = min(2 * interval_seconds, _MAX_HEARTBEAT_SECONDS)
        counts = _read_progress_counts(log_path)
        suffix = f": {counts[0]} of {counts[1]}" if counts else ""
        console.log_notice(
            f"   {title} has run for {units.format_duration(time.monotonic() - start_time)}{suffix}"
        )


def _stream_log(_title: str, log_path: Path, finished: threading.Event) -> None:
    with log_path.open(encoding=sys.getfilesystemencoding(), errors="replace") as stream:
        is_finished = False
        while not is_finished:
            is_finished = finished.wait(_POLL_SECONDS)
            while text := stream.read(1 << 16):
                console.write_text(sys.stdout, text)
