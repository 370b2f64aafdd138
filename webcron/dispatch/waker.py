"""The timer of "stay_awake": it sleeps, and then does what a hit does, without counting as one."""

import fcntl
import gc
import os
import signal
import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from webcron.core import lanes
from webcron.core.attempts import TIMER
from webcron.dispatch.dispatcher import Dispatcher
from webcron.dispatch.reply import Reply, runner_args
from webcron.runner.protocol import RunnerArgs, release_of
from webcron.runner.wakeup import is_in_place
from webcron.settings import Settings
from webcron.spawn import waker
from webcron.store import StoreError
from webcron.store.machine_folder import local_path
from webcron.store.request_state import read_request_state
from webcron.tasks_file import TasksFile

POLL_EVERY = 0.25
# While a lane has work, so that a task that is always due can't spin; and after an error.
BUSY_INTERVAL, ERROR_INTERVAL = 0.5, 2


def main(argument: str) -> None:
    gc.enable()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    args, lock, span = msgspec.json.decode(argument, type=tuple[RunnerArgs, int, float])
    timer = Timer(args, lock, span)
    time.sleep(POLL_EVERY)  # What is due now belongs to the hit that started us.
    with suppress(OSError):  # Its file or its release is gone, or another timer has the lock.
        while True:
            while timer.is_needed():
                timer.wake_and_sleep()
            fcntl.flock(lock, fcntl.LOCK_UN)
            # Whoever saw the lock held just now has started no timer, so look once more.
            if not timer.is_needed():
                return
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Timer:
    def __init__(self, args: RunnerArgs, lock: int, span: float) -> None:
        self._args, self._lock, self._span = args, lock, span
        self._dispatcher = Dispatcher(Settings(args.tasks))

    def is_needed(self) -> bool:
        file, now, release = os.fstat(self._lock), time.time(), self._args.release
        path = os.path.join(local_path(self._dispatcher.settings.store), waker.LAST_HIT)
        is_own = os.path.samestat(file, os.stat(path)) and is_in_place(self._args.tasks, release)
        if not (is_own and file.st_mtime - 60 <= now <= file.st_mtime + self._span):
            return False
        if self._dispatcher.has_nothing_due(now):
            due = self._dispatcher.cache.due
            return bool(due.stay_awake) and waker.has_work(due, file.st_mtime + self._span)
        with suppress(StoreError), self._dispatcher.settings.open_store() as store:
            self._dispatcher.refresh_cache(store, self._args, None)
            # Another machine may have had a later hit, with another tasks file.
            release, requests = release_of(TasksFile(self._args.tasks)), read_request_state(store)
            is_outdated = lanes.is_outdated(requests, release, file.st_mtime + 1, now)
            return bool(self._dispatcher.cache.due.stay_awake) and not is_outdated
        return True

    def wake_and_sleep(self) -> None:
        if self._dispatcher.has_nothing_due(time.time()):
            reply = Reply("idle")
        else:
            args = runner_args(self._dispatcher.settings, TIMER)
            reply = self._dispatcher.wake(replace(args, server_log=self._args.server_log), 0, None)
        pause = POLL_EVERY if reply.status == "idle" else BUSY_INTERVAL
        now = time.time()
        times = [at - now + 0.001 for at in self._dispatcher.cache.due.work_at.values() if at > now]
        time.sleep(min([ERROR_INTERVAL if reply.error else pause, *times]))
