"""The messages between a web worker and the runner. Each is a line of JSON."""

import os
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from webcron.core.attempts import PAGE_SOURCES, HistoryEntry
from webcron.core.forecast import DueTimes
from webcron.core.problems import Problem
from webcron.core.request_state import Release
from webcron.store import Lock
from webcron.store.request_state import RequestInfo
from webcron.tasks_file import TasksFile

PROTOCOL = 3


class Hit(Struct, frozen=True):
    """What only the first runner of a hit is told."""

    host_problems: list[Problem]
    due: DueTimes | None = None  # The worker's. They hold if the state's revision is the same.
    request: RequestInfo | None = None  # Set if the worker has left it to the runner to record.


class RunnerArgs(Struct, kw_only=True):
    """To a runner. It goes on the command line, so it holds no secret."""

    protocol: int = PROTOCOL
    tasks: str
    release: Release
    source: str
    event_at: float  # Of the hit, `enqueue` or Run now that this runner goes back to.
    wanted_at: float = 0  # The scheduled work that was due by then is to run.
    hit: Hit | None = None  # With it, the runner starts every lane that has work.
    lock: Lock | None = None
    waits_for: str | None = None  # A lane whose lock a runner of another release still holds.
    is_follow_up: bool = False  # Another runner has started it.
    background: bool = True
    may_detach: bool = False  # As the host has it, where `webcron tick` overrides `background`.
    server_log: int | None = None  # A descriptor.

    @property
    def has_waiting_visitor(self) -> bool:
        return not self.background and self.source in PAGE_SOURCES

    def follow_up(self, **changes: Any) -> "RunnerArgs":
        return replace(replace(self, hit=None, lock=None, waits_for=None), **changes)


def release_of(file: TasksFile, *, in_shell: bool = False) -> Release:
    return Release(os.path.realpath(file.path), file.digest, in_shell)


class Progress(Struct, omit_defaults=True):
    """From the runner to the worker, on standard output."""

    lane: str = ""
    pid: int | None = None  # Of the lane's runner, when it starts.
    more_runners: int = 0  # Each will report on this pipe too, up to its own `over`.
    run: HistoryEntry | None = None  # Without its message and output.
    log: str = ""  # For the worker to log, if the runner was given no log of its own.
    pending: int | None = None  # The lane's due tasks.
    queued: int | None = None  # The due runs in the queue, of all lanes.
    # The lock is free again, though alerts may still be on their way. This name and `error` are
    # the same in every release, so that any worker understands the request to restart.
    over: bool = False
    busy: bool = False
    error: str | None = None
    due: DueTimes | None = None

    def send(self) -> None:
        with suppress(OSError):  # The worker may have stopped listening.
            os.write(1, msgspec.json.encode(self) + b"\n")
