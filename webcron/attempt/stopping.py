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
from itertools import islice
from types import FrameType
from typing import Any

from webcron.attempt.messages import Stopped
from webcron.attempt.supervisor import DUMP_STACK, KILL_DELAY

THREAD_WAIT = KILL_DELAY - 0.5  # The rest is for the traceback, saved state and exit handlers.
MAX_THREADS_SHOWN, MAX_FRAMES_SHOWN = 2, 8  # A queued run keeps 4 KB of output.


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
            signal.signal(signal.SIGTERM, (lambda *_: None) if Stopped.raised else signal.SIG_DFL)

    def _raise(self, _number: int, frame: FrameType | None) -> None:
        if Stopped.raised:  # From the timer below, or from a host that sends it several times.
            if _waits_for_thread(frame) and not self._is_cleaning_up(THREAD_WAIT):
                raise Stopped.raised
            return
        self._stopped_at = time.monotonic()
        Stopped.raised = Stopped(is_timeout=self._stopped_at >= self._deadline)
        self._coroutines, threads = _unfinished_coroutines(), unfinished_threads()
        for name, top in [*threads.items()][:MAX_THREADS_SHOWN]:
            stack = "".join(traceback.format_stack(top, MAX_FRAMES_SHOWN)).rstrip()
            Stopped.raised.add_note(f"{name} was at:\n{stack}")
        for task in self._coroutines:
            Stopped.raised.add_note(f"{task.get_name()} was waiting at:\n{_await_chain(task)}")
            # Django runs an async task's loop in another thread, which no signal reaches.
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)
        if threads:
            # A pool's `with` waits for a thread that hangs, so that wait is interrupted too.
            own = threading.get_ident()
            timer = threading.Timer(THREAD_WAIT, signal.pthread_kill, [own, signal.SIGTERM])
            timer.daemon = True
            with suppress(RuntimeError):  # The host's process limit counts threads too.
                timer.start()
        raise Stopped.raised

    def _is_cleaning_up(self, seconds: float) -> bool:
        """Whether a coroutine is cleaning up, or other threads still have time to end."""
        running = [
            one for one in self._coroutines if not one.done() and one.get_loop().is_running()
        ]
        if time.monotonic() < self._stopped_at + seconds:
            return bool(running or unfinished_threads())
        return any(task.cancelling() for task in running)  # The others' loops are blocked.

    def wait_for_cleanup(self) -> None:
        while self._is_cleaning_up(KILL_DELAY / 2):
            time.sleep(0.01)


def end_by_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def unfinished_threads() -> dict[str, FrameType]:
    """Return the name and top frame of each other thread that is at work, except daemon threads."""
    own, frames = threading.current_thread(), sys._current_frames()
    others = (one for one in threading.enumerate() if not (one is own or one.daemon))
    # A ThreadPoolExecutor's idle threads stay alive, waiting in its function `_worker`.
    return {
        one.name: top
        for one in others
        if (top := frames.get(one.ident or 0)) and top.f_code.co_name != "_worker"
    }


def _waits_for_thread(frame: FrameType | None) -> bool:
    """Whether it is in `threading`, or in an event loop, as for `asyncio.to_thread`."""
    modules = [one.f_globals.get("__name__") for one, _ in islice(traceback.walk_stack(frame), 2)]
    return modules[:1] == ["threading"] or modules == ["selectors", "asyncio.base_events"]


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
