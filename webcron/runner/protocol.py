"""The messages between a web worker, the runner and a task's process. Each is a line of JSON."""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from webcron.core.duetimes import DueTimes
from webcron.core.models import AttemptResult, HistoryEntry, Problem
from webcron.store import Lock
from webcron.store.requeststate import RequestInfo

PROTOCOL = 2
CHANNEL = 3  # The descriptor on which a task's process talks to the runner.
MAX_SENT_MESSAGE = 100_000  # Far more than is stored, so that a secret is masked before the cut.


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


class TaskError(Exception):
    """The attempt has failed. The message explains it, and no traceback is needed."""


class Answer(Struct, omit_defaults=True):
    """From the runner to a task's process."""

    error: str = ""
    user_state: str = "{}"  # This and `shared` are JSON, and are sent only on request.
    shared: str = "{}"


class ChildMessage(Struct, omit_defaults=True):
    """From a task's process to the runner."""

    result: AttemptResult | None = None  # None for `run.save()`.
    user_state: str | None = None  # `run.state` as JSON, if it has changed.
    shared_changed: str | None = None  # A JSON object of the keys of `run.shared` that changed.
    shared_removed: list[str] = field(default_factory=list)
    wants_saved: bool = False  # A request for `run.state` and `run.shared`.

    def send(self) -> Answer:
        answer = Answer(**msgspec.json.decode(ask_runner(msgspec.json.encode(self))))
        if answer.error:
            raise TaskError(answer.error)
        return answer


def failed(message: str, *, gave_up: bool = False) -> AttemptResult:
    text = message[:MAX_SENT_MESSAGE].encode(errors="replace").decode()
    return AttemptResult("failed", text, gave_up=gave_up)


def never_began(cause: str) -> AttemptResult:
    return AttemptResult("failed", cause, never_began=True)


def ask_runner(message: bytes) -> bytes:
    """In a supervised process: send the runner one line, and wait for its answer."""
    with open(CHANNEL, "wb", closefd=False) as writer:
        writer.write(message + b"\n")
    with open(CHANNEL, "rb", closefd=False) as reader:
        if not (answer := reader.readline()):
            raise ConnectionError("webcron's runner is gone")
    return answer[:-1]
