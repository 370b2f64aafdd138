"""In a function's process: turning SIGTERM into an exception, so that the function can clean up."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from webcron.attempt.messages import Stopped
from webcron.attempt.supervisor import DUMP_STACK, KILL_DELAY

THREAD_WAIT = KILL_DELAY / 2  # The rest is for the traceback, saved state and exit handlers.


class StopHandler:
    def __init__(self) -> None:
        self._deadline = self._stopped_at = 0.0
        self._coroutines: list[Any] = []
        # For a function that hangs in C code, where Python runs no handler, or in its cleanup.
        faulthandler.register(DUMP_STACK, 1)
        os.register_at_fork(after_in_child=self._uninstall)  # multiprocessing sends SIGTERM too.

    @contextmanager
    def installed(self, deadline: float) -> Iterator[None]:
        self._deadline = deadline
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # Or the app has its own handler.
            signal.signal(signal.SIGTERM, self._raise)
        try:
            yield
        finally:
            self._uninstall()

    def _uninstall(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._raise:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _raise(self, _number: int, _frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # Some hosts send it several times.
        self._stopped_at = time.monotonic()
        Stopped.raised = Stopped(is_timeout=self._stopped_at >= self._deadline)
        self._coroutines = _unfinished_coroutines()
        for task in self._coroutines:
            Stopped.raised.add_note(f"{task.get_name()} was waiting at:\n{_await_chain(task)}")
            # Django runs an async task's loop in another thread, which no signal reaches.
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)
        raise Stopped.raised

    def wait_for_cleanup(self) -> None:
        """Let the cancelled coroutines end, and then the function's other threads."""
        while any(not task.done() and task.get_loop().is_running() for task in self._coroutines):
            time.sleep(0.01)
        while unfinished_threads() and time.monotonic() < self._stopped_at + THREAD_WAIT:
            time.sleep(0.01)


def end_by_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def unfinished_threads() -> list[str]:
    """Return the names of the other threads that are at work, except daemon threads."""
    own = threading.current_thread()
    # A ThreadPoolExecutor's idle threads stay alive, waiting in its function `_worker`.
    busy = {
        ident for ident, top in sys._current_frames().items() if top.f_code.co_name != "_worker"
    }
    return [t.name for t in threading.enumerate() if t.ident in busy and not (t is own or t.daemon)]


def _unfinished_coroutines() -> list[Any]:
    """Return the tasks of all event loops. asyncio lists them only for a loop that one names."""
    kind = getattr(sys.modules.get("asyncio"), "Task", None)
    return [one for one in gc.get_objects() if type(one) is kind and not one.done()] if kind else []


def _await_chain(task: Any) -> str:
    frames, awaited = [], task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        awaited = awaited.cr_await
    return "".join(traceback.StackSummary.extract(frames).format()).rstrip()
