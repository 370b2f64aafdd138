"""The local files through which hits and runners steer the timer of "stay_awake"."""

import os
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

import webcron
from webcron.core.duetimes import DueTimes
from webcron.core.text import utf8
from webcron.runner.protocol import RunnerArgs
from webcron.runner.spawn import spawn, without_hit
from webcron.settings import Settings
from webcron.store import StoreError, files
from webcron.store.local import local_folder

LAST_HIT = "timer.hit"  # Its time is the last hit's. It holds the tag of the timer that is wanted.
DUE = "timer.due"  # The due times, as the last runner saw them.
LOCK = "timer.lock"


class TimerArgs(Struct):
    runner: RunnerArgs
    due: DueTimes
    read_at: float  # When `due` was read from the store.
    tag: str
    has_runner: bool  # Whether a runner is already at work on the lanes that are due.
    lock: int | None  # None if it has to wait for the timer that it replaces.


def extend(settings: Settings, args: RunnerArgs, due: DueTimes, read_at: float) -> None:
    """For a hit: stay awake from now, and start the timer if there is work in that span."""
    with suppress(OSError, StoreError):  # Without the timer, tasks wait for the next hit.
        folder = Path(local_folder(settings.store))
        is_outdated = _record_hit(folder, settings, args.hit_at)
        if any(args.hit_at < at <= args.hit_at + due.stay_awake for at in due.work_at.values()):
            _start_timer(folder, settings, args, due, read_at, True, is_outdated)


def publish(
    args: RunnerArgs, read: Callable[[], DueTimes], has_runner: bool, ended_lane: str | None
) -> DueTimes:
    """For a runner. Under a lock, so that no lane overwrites newer times with older ones."""
    due, settings, read_at = None, Settings(args.tasks), time.time()
    with suppress(OSError):
        folder = Path(local_folder(settings.store))
        with files.locked(folder / f"{DUE}.lock"):
            due = read()
            # The timer wakes once for each due time. What a pass left pending needs a new one.
            moved = {
                lane: max(at, read_at) for lane, at in due.work_at.items() if lane == ended_lane
            }
            raw = msgspec.json.encode(replace(due, work_at=due.work_at | moved))
            files.write_atomically(folder / DUE, [raw], durable=False)
        is_outdated = args.is_hit and _record_hit(folder, settings, args.hit_at)
        if has_work_in_span(folder, due):
            _start_timer(folder, settings, args, due, read_at, has_runner, is_outdated)
    return due or read()


def needs_timer(folder: Path) -> bool:
    """Whether the span after the last hit still lasts, and no timer is running."""
    due = read_due(folder)
    if due is None or time.time() >= awake_until(folder, due):
        return False
    if (lock := files.try_lock(folder / LOCK)) is not None:
        os.close(lock)
    return lock is not None


def read_due(folder: Path) -> DueTimes | None:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((folder / DUE).read_bytes(), type=DueTimes)
    return None


def awake_until(folder: Path, due: DueTimes) -> float:
    try:
        last_hit = (folder / LAST_HIT).stat().st_mtime
    except OSError:
        return 0
    return last_hit + due.stay_awake if due.stay_awake and last_hit < time.time() + 60 else 0


def has_work_in_span(folder: Path, due: DueTimes) -> bool:
    until = awake_until(folder, due)
    # A tasks file that is missing may be in the middle of an upload.
    has_work = bool(due.error) or any(at <= until for at in due.work_at.values())
    return time.time() <= until and has_work


def read_tag(folder: Path) -> str:
    with suppress(FileNotFoundError):
        return (folder / LAST_HIT).read_text()
    return ""


def _record_hit(folder: Path, settings: Settings, hit_at: float) -> bool:
    """Returns whether a running timer is outdated.

    Hits can keep a timer alive for ever, with the code and environment that it started with.
    So a new release replaces it, and so does each new hour.
    """
    source = f"{os.path.realpath(settings.tasks)} {settings.python} {webcron.__version__}"
    tag, path = f"{zlib.crc32(utf8(source))}-{int(time.time() // 3600)}", folder / LAST_HIT
    old_tag = read_tag(folder)
    last_hit = path.stat().st_mtime if old_tag else 0
    if old_tag != tag:
        with files.locked(folder / f"{DUE}.lock"):
            if (old_tag := read_tag(folder)) != tag:
                files.write_atomically(path, [tag.encode()], durable=False)
    if old_tag != tag or not hit_at < last_hit <= time.time():
        os.utime(path, (hit_at, hit_at))
    return old_tag not in ("", tag)


def _start_timer(
    folder: Path,
    settings: Settings,
    args: RunnerArgs,
    due: DueTimes,
    read_at: float,
    has_runner: bool,
    replaces: bool,
) -> None:
    # The timer inherits the lock, so that many hits start one timer.
    with ExitStack() as stack:
        if (lock := files.try_lock(folder / LOCK)) is not None:
            stack.callback(os.close, lock)
        elif not replaces:
            return
        timer = TimerArgs(
            without_hit(args, "timer"), due, read_at, read_tag(folder), has_runner, lock
        )
        descriptors = [number for number in (lock, args.server_log) if number is not None]
        argument = msgspec.json.encode(timer).decode()
        spawn(settings, "webcron.dispatch.timer", argument, descriptors).close()
