"""Starting the timer of "stay_awake", and keeping it alive.

One local file does both. Its time is the last hit's, and the timer holds its lock. To replace a
timer, a hit replaces the file.
"""

import os
import time
import zlib
from contextlib import suppress

import msgspec

import webcron
from webcron.core.forecast import DueTimes
from webcron.runner.protocol import RunnerArgs
from webcron.settings import Settings
from webcron.spawn.python import spawn
from webcron.store import StoreError, files
from webcron.store.machine_folder import local_folder, local_path
from webcron.text import utf8

LAST_HIT = "timer.hit"


def extend(settings: Settings, args: RunnerArgs, due: DueTimes) -> None:
    """For a hit: stay awake from now, and start the timer if there is work in that span."""
    # Hits can keep a timer alive for ever, with the code and environment that it started with.
    # So a new release replaces it, and so does each new hour.
    source = f"{args.release.path} {settings.python} {webcron.__version__} {time.time() // 3600}"
    text = f"{due.stay_awake} {zlib.crc32(utf8(source))}"
    with suppress(OSError, StoreError):  # Without the timer, tasks wait for the next hit.
        path = os.path.join(local_folder(settings.store), LAST_HIT)
        if _read(path) != text:
            with files.locked(f"{path}.lock"):
                if _read(path) != text:
                    files.write_atomically(path, [text.encode()], durable=False)
        os.utime(path, (args.event_at, args.event_at))
        if has_work(due, args.event_at + due.stay_awake) and (lock := files.try_lock(path)):
            _start(settings, args, lock, due.stay_awake)


def resume(settings: Settings, args: RunnerArgs, due: DueTimes | None = None) -> None:
    """After a change that no hit has brought. The timer ends when nothing is due in its span."""
    path = os.path.join(local_path(settings.store), LAST_HIT)
    with suppress(OSError, StoreError, ValueError):
        span, hit_at = float(_read(path).partition(" ")[0]), os.stat(path).st_mtime
        is_needed = time.time() < hit_at + span and (due is None or has_work(due, hit_at + span))
        if is_needed and (lock := files.try_lock(path)):
            # It may have a shell's environment, so the next hit is to replace it.
            os.pwrite(lock, b"-", len(_read(path)))
            os.utime(path, (hit_at, hit_at))
            _start(settings, args, lock, span)


def has_work(due: DueTimes, until: float) -> bool:
    # A tasks file that is missing may be in the middle of an upload.
    return bool(due.error) or any(at <= until for at in due.work_at.values())


def _read(path: str) -> str:
    with suppress(FileNotFoundError), open(path, errors="replace") as file:
        return file.read()
    return ""


def _start(settings: Settings, args: RunnerArgs, lock: int, span: float) -> None:
    """The timer inherits the lock, so that many hits start one timer."""
    try:
        argument = msgspec.json.encode((args.follow_up(), lock, span)).decode()
        descriptors = [number for number in (lock, args.server_log) if number is not None]
        spawn(settings, "webcron.dispatch.waker", argument, descriptors).close()
    finally:
        os.close(lock)
