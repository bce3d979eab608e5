"""Console output of a running build: text lines and, on a terminal, progress bars."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

verbosity = 1  # doit's levels: 0 hides notices and progress; 2 also streams the step logs
_COLORS = {"red": 31, "green": 32, "faint": 2}


def write_text(stream: TextIO, text: str) -> None:
    tqdm_module = sys.modules.get("tqdm") if has_progress_bars() else None
    with tqdm_module.tqdm.external_write_mode(stream) if tqdm_module else nullcontext():
        try:
            stream.write(text)
            stream.flush()
        except BrokenPipeError:  # a closed pipe, as with `| head`, must not abort the build
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def log_notice(notice: str) -> None:
    if verbosity:
        write_text(sys.stderr, f"{notice}\n")


def colorize(stream: TextIO, color: str, text: str) -> str:
    if os.environ.get("NO_COLOR") or not _is_terminal(stream):
        return text
    return f"\033[{_COLORS[color]}m{text}\033[0m"


def has_progress_bars() -> bool:
    return bool(verbosity) and _is_terminal(sys.stderr)


def open_progress_bar(title: str, **options: Any) -> AbstractContextManager[Any]:
    from tqdm import tqdm

    return tqdm(
        desc=title, leave=False, disable=not has_progress_bars(), dynamic_ncols=True, **options
    )


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
