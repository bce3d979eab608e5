"""Run py-rattler's coroutines, whose results arrive from native threads."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _EventLoop(asyncio.SelectorEventLoop):
    """Closes only after each native thread has left Python.

    One that still waits for the GIL when the interpreter exits aborts the process.
    """

    def __init__(self) -> None:
        super().__init__()
        self._callback_lock = threading.RLock()

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        with self._callback_lock:
            return super().call_soon_threadsafe(callback, *args, context=context)

    def close(self) -> None:
        with self._callback_lock:
            super().close()


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_EventLoop) as runner:
        return runner.run(coroutine)
