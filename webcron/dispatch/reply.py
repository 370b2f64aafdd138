"""Starting a runner, and turning its progress into the reply to a hit."""

import os
import signal
import time
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from webcron.core.attempts import QUEUE, HistoryEntry
from webcron.core.forecast import MAX_MESSAGE_BYTES, DueTimes
from webcron.core.health import RUNNER_DIED
from webcron.core.request_state import Release
from webcron.dispatch import server_log
from webcron.runner.protocol import Progress, RunnerArgs, release_of
from webcron.settings import Settings
from webcron.spawn.python import spawn_runner
from webcron.store import Store, StoreError
from webcron.tasks_file import TasksFile
from webcron.text import shorten_bytes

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
    """A runner, and those that it forks for other lanes. They all report on one pipe."""

    def __init__(self, settings: Settings, args: RunnerArgs) -> None:
        self.reply, self._source = Reply("started"), args.source
        self.due: DueTimes | None = None
        self.pids: dict[str, int] = {}  # Of the lanes whose pass is under way.
        self._pending: dict[str, int] = {}
        self._queued = 0
        self._unfinished, self._found_busy_lane = 1, False
        self._unread = self._last_stray_line = b""
        try:
            self._pipe = spawn_runner(settings, args)
        except OSError as error:
            raise StoreError(f"The runner can't be started: {error.strerror}.") from None

    def wait(self, timeout: float | None) -> None:
        """Until each lane's pass is over. With no timeout, until their alerts are sent too."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is None or self.reply.status == "started":
            try:
                data = self._pipe.read(deadline)
            except KeyboardInterrupt:
                for pid in self.pids.values():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGINT)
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
        self.due, reply.error = progress.due or self.due, reply.error or progress.error
        self._unfinished += progress.more_runners - progress.over
        self._found_busy_lane |= progress.busy
        if progress.pid:
            self.pids[progress.lane] = progress.pid
        if progress.run:
            reply.runs.append(progress.run)
        if progress.log and server_log.is_wanted(self._source):
            server_log.write(progress.log)
        if progress.pending is not None:
            self._pending[progress.lane] = progress.pending
        if progress.queued is not None:
            self._queued = progress.queued
        elif progress.run and progress.run.source == QUEUE:
            self._queued = max(0, self._queued - 1)
        reply.pending = sum(self._pending.values()) + self._queued
        if progress.over:
            self.pids.pop(progress.lane, None)
        if self._unfinished:
            return
        if reply.error or reply.runs:
            reply.status = "error" if reply.error else "ran"
        else:
            reply.status = "busy" if self._found_busy_lane else "idle"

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


def runner_args(settings: Settings, source: str, release: Release | None = None) -> RunnerArgs:
    return RunnerArgs(
        tasks=str(settings.tasks),
        release=release or release_of(TasksFile(settings.tasks)),
        source=source,
        event_at=time.time(),
        background=settings.background,
        may_detach=settings.may_detach,
        server_log=server_log.descriptor(source),
    )


def args_without_hit(settings: Settings, source: str) -> RunnerArgs:
    """For `enqueue` or a manual run. From a shell, its runner leaves a hit's work to the server."""
    release = release_of(TasksFile(settings.tasks), in_shell=not server_log.is_in_server())
    return runner_args(settings, source, release)
