"""Starting a runner, and turning its progress into the reply to a hit."""

import logging
import os
import signal
import time
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from webcron.core.duetimes import MAX_MESSAGE_BYTES, DueTimes
from webcron.core.health import RUNNER_DIED
from webcron.core.models import HistoryEntry
from webcron.core.text import shorten_bytes
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.runner.spawn import spawn
from webcron.settings import Settings
from webcron.store import Store, StoreError

MAX_REPLY_SIZE = 2000


class Reply(Struct):
    status: Literal["idle", "ran", "started", "busy", "error"]
    runs: list[HistoryEntry] = field(default_factory=list)
    pending: int = 0
    error: str | None = None
    problems: list[str] = field(default_factory=list)  # For strict=1.

    def as_dict(self) -> dict[str, Any]:
        """Cut to MAX_REPLY_SIZE, because some pingers give up on a long reply."""
        reply: dict[str, Any] = {"status": self.status, "runs": [], "pending": self.pending}
        if self.error:
            reply["error"] = shorten_bytes(self.error, MAX_MESSAGE_BYTES)
        if self.problems:
            reply["problems"] = [shorten_bytes(p, MAX_MESSAGE_BYTES) for p in self.problems[:4]]
            while len(msgspec.json.encode(reply)) > MAX_REPLY_SIZE - 100:
                reply["problems"].pop()
        room = MAX_REPLY_SIZE - len(msgspec.json.encode(reply | {"more": len(self.runs)}))
        for entry in self.runs:
            run = {"task": entry.task, "outcome": entry.outcome, "seconds": entry.seconds}
            if (room := room - len(msgspec.json.encode(run)) - 1) < 0:
                return reply | {"more": len(self.runs) - len(reply["runs"])}
            reply["runs"].append(run)
        return reply


class RunnerProcess:
    def __init__(self, settings: Settings, args: RunnerArgs) -> None:
        self.reply = Reply("started")
        self.due: DueTimes | None = None
        self._pid: int | None = None
        self._unread = self._last_stray_line = b""
        descriptors = [int(args.lock.handle)] if args.lock and not settings.in_database else []
        try:
            if log := _gunicorn_log():
                args.server_log = os.dup(log)
                descriptors.append(args.server_log)
            argument = msgspec.json.encode(args).decode()
            self._pipe = spawn(settings, "webcron.runner.main", argument, descriptors)
        except OSError as error:
            raise StoreError(f"The runner can't be started: {error.strerror}.") from None
        finally:
            if args.server_log:
                os.close(args.server_log)

    def wait(self, timeout: float | None) -> None:
        """Until the pass is over. With no timeout, until the runner has also sent its alerts."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is None or self.reply.status == "started":
            try:
                data = self._pipe.read(deadline)
            except KeyboardInterrupt:
                if self._pid:
                    os.kill(self._pid, signal.SIGINT)
                raise
            if data == b"" and self.reply.status == "started":
                cause = self._last_stray_line.decode(errors="replace")
                self.reply.status, self.reply.error = "error", f"{RUNNER_DIED} {cause}".strip()
            if not data:
                return
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                try:
                    self._apply(msgspec.json.decode(line, type=Progress))
                except ValueError:
                    self._last_stray_line = line  # An error of the shell or the interpreter.

    def _apply(self, progress: Progress) -> None:
        reply = self.reply
        self._pid, self.due = progress.pid or self._pid, progress.due or self.due
        if progress.run:
            reply.runs.append(progress.run)
        if progress.pending is not None:
            reply.pending = progress.pending
        if progress.ended:
            reply.error = progress.error
            quiet: Literal["busy", "idle"] = "busy" if progress.busy else "idle"
            reply.status = "error" if progress.error else "ran" if reply.runs else quiet

    def close(self) -> None:
        self._pipe.close()


def hand_over(
    settings: Settings, store: Store, args: RunnerArgs, wait: float | None
) -> RunnerProcess:
    """Start a runner with the lock in `args`, and wait for it."""
    assert args.lock
    store.disconnect()  # The database may allow only one connection.
    runner = RunnerProcess(settings, args)
    store.disown(args.lock)
    try:
        if wait != 0:
            runner.wait(wait)
    finally:
        runner.close()
    return runner


def _gunicorn_log() -> int | None:
    """No other server's log is passed on: under CGI, the reply would wait until it is closed."""
    for handler in logging.getLogger("gunicorn.error").handlers:
        with suppress(AttributeError, OSError, ValueError):
            return int(handler.stream.fileno())  # type: ignore[attr-defined]
    return None
