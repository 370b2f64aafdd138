"""The timer of "stay_awake": a sleeping process that starts runners between hits.

It never opens the store. Runners write the due times to a local file, which it watches.
"""

import gc
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from webcron.dispatch.duecache import FileSignature, file_signature
from webcron.runner import awake
from webcron.runner.spawn import spawn_runner, without_hit
from webcron.settings import Settings
from webcron.store import StoreError, files
from webcron.store.local import change_signal, local_path

POLL_EVERY = 0.25
COARSE_FILE_TIME = 0.02
MIN_WAKE_INTERVAL = 0.5  # For one lane, so that a task that is always due can't spin.
RECHECK_AFTER = 30  # A lane whose time has not moved has a long task, or its runner was killed.


def main(argument: str) -> None:
    gc.enable()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    args = msgspec.json.decode(argument, type=awake.TimerArgs)
    timer, lock = Timer(args), args.lock
    if lock is None:
        time.sleep(2 * POLL_EVERY)  # For the outdated timer to see its new tag, and exit.
        lock = files.try_lock(timer.folder / awake.LOCK)
    while lock is not None:
        while timer.is_needed():
            timer.wake_or_sleep()
        os.close(lock)
        # A hit that saw the lock held just now has started no timer, so look once more.
        lock = files.try_lock(timer.folder / awake.LOCK) if timer.is_needed() else None


class Timer:
    def __init__(self, args: awake.TimerArgs) -> None:
        self._args, self._due, self._due_at = args, args.due, args.read_at
        self._settings = Settings(args.runner.tasks)
        self.folder = Path(local_path(self._settings.store))
        self._watched = [args.runner.tasks, change_signal(self._settings.store)]
        signatures = [*map(file_signature, self._watched)]
        has_changed = signatures[0] is None or any(map(self._is_newer, signatures))
        self._signatures = None if has_changed else signatures
        self._due_signature: object = None
        # For each lane: the due time that a runner was last started for, and when. What is due
        # already belongs to the runner or the hit that started this timer.
        started = args.runner.hit_at
        in_progress = args.due.work_at.items() if args.has_runner else ()
        self._woken = {lane: (at, started) for lane, at in in_progress if at <= started}

    def _is_newer(self, signature: FileSignature) -> bool:
        return signature is not None and signature[0] / 1e9 >= self._due_at - COARSE_FILE_TIME

    def is_needed(self) -> bool:
        signature = file_signature(str(self.folder / awake.DUE))
        if signature and signature != self._due_signature:
            self._due_signature = signature
            if self._is_newer(signature):
                self._due = awake.read_due(self.folder) or self._due
        is_current = awake.read_tag(self.folder) == self._args.tag
        return is_current and awake.has_work_in_span(self.folder, self._due)

    def wake_or_sleep(self) -> None:
        now, signatures = time.time(), [*map(file_signature, self._watched)]
        times = [self._wake_at(lane, at, now) for lane, at in self._due.work_at.items()]
        if signatures == self._signatures and all(at > now for at in times):
            time.sleep(min([POLL_EVERY, *(at - now + 0.001 for at in times)]))
            return
        has_changed, self._signatures = signatures != self._signatures, signatures
        for lane in self._due.due_lanes(now):
            self._woken[lane] = (self._due.work_at[lane], now)
        with suppress(OSError, StoreError):  # The next hit meets the same error, and reports it.
            spawn_runner(self._settings, without_hit(self._args.runner, "timer")).close()
        time.sleep(POLL_EVERY if has_changed else 0)

    def _wake_at(self, lane: str, due: float, now: float) -> float:
        woken_for, woken_at = self._woken.get(lane, (None, 0))
        if woken_at > now or (not due and woken_for != due):  # Zero: the lane's pass is under way.
            woken_for, woken_at = self._woken[lane] = (due, now)
        return (
            woken_at + RECHECK_AFTER if woken_for == due else max(due, woken_at + MIN_WAKE_INTERVAL)
        )
