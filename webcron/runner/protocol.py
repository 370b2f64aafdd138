"""The messages between a web worker and the runner. Each is a line of JSON."""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from webcron.core.duetimes import DueTimes
from webcron.core.models import HistoryEntry, Problem
from webcron.store import Lock
from webcron.store.requeststate import RequestInfo

PROTOCOL = 2


class RunnerArgs(Struct, kw_only=True):
    """From the worker to the runner. It goes on the command line, so it holds no secret."""

    protocol: int = PROTOCOL
    tasks: str
    source: str
    hit_at: float
    lock: Lock | None = None  # With none, the runner takes a lock itself.
    due: DueTimes | None = None  # The worker's. They hold if the state's revision is the same.
    request: RequestInfo | None = None  # A hit that the worker has left to the runner to record.
    is_hit: bool = False  # Not for the timer, a follow-up or a manual run.
    background: bool = True
    allows_timer: bool = False
    one_task: bool = False  # Run one task at most, because a visitor is waiting.
    manual: str | None = None  # Run this task, due or not, and no other.
    # If set, it starts only these lanes, and those with queued runs or followers that are due.
    # Otherwise runners that no hit has asked for could keep starting each other.
    lanes: list[str] | None = None
    followers_only: bool = False  # Run only `after` tasks, because a success has made some due.
    host_problems: list[Problem] | None = None  # Only a hit knows them.
    server_log: int | None = None  # A descriptor.


class Progress(Struct, omit_defaults=True):
    """From the runner to the worker, on standard output."""

    lane: str = ""
    pid: int | None = None  # Of the lane's runner, when it starts.
    more_runners: int = 0  # Each will report on this pipe too, up to its own `ended`.
    run: HistoryEntry | None = None  # Without its message and output.
    log: str = ""  # For the worker to log, if the runner was given no log of its own.
    pending: int | None = None
    # The lock is free again, though alerts may still be on their way. Release 0.1.0 reads "over".
    ended: bool = field(default=False, name="over")
    busy: bool = False
    error: str | None = None
    due: DueTimes | None = None

    def send(self) -> None:
        with suppress(OSError):  # The worker may have stopped listening.
            os.write(1, msgspec.json.encode(self) + b"\n")
