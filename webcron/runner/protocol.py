"""The messages between a runner and whoever has started it. Each is a line of JSON."""

import os
import select
from contextlib import suppress

import msgspec
from msgspec import Struct

from webcron.core.attempts import HistoryEntry
from webcron.core.request_state import Caller
from webcron.store import Lock

PROTOCOL = 4


class RunnerArgs(Struct, frozen=True):
    """To a runner, on its command line."""

    caller: Caller
    lock: Lock
    is_continuation: bool = False  # The caller has waited for another pass already.
    protocol: int = PROTOCOL


class Progress(Struct, omit_defaults=True):
    """From a runner, on standard output."""

    pid: int | None = None  # The runner's, when it starts.
    run: HistoryEntry | None = None  # Without its message and output.
    log: str = ""  # For the worker to log, if the runner was given no log of its own.
    pending: int | None = None  # The lane's due tasks.
    queued: int | None = None  # The due runs in the queue, of all lanes.
    # The lock is free again, though alerts may still be on their way. This name and `error` are
    # the same in every release, so that any worker understands the request to restart.
    over: bool = False
    error: str | None = None

    def send(self) -> None:
        with suppress(OSError):  # The caller may have stopped listening.
            os.write(1, msgspec.json.encode(self) + b"\n")


def caller_is_listening() -> bool:
    poll = select.poll()
    poll.register(1, 0)  # With no events, it reports only a closed pipe.
    return not poll.poll(0)


def is_in_place(caller: Caller) -> bool:
    """False once a deploy has deleted the caller's folder, or moved the link to it."""
    path = caller.deploy.path
    return os.path.realpath(caller.tasks) == path and os.path.isdir(os.path.dirname(path))
