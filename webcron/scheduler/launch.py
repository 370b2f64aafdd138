"""Handing the lock to a runner, and following its report."""

import logging
import os
import signal
import time
from contextlib import ExitStack, closing, suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from webcron.core.text import shorten
from webcron.runner.protocol import Progress, Ran, RunnerArgs
from webcron.runner.spawn import Pipe, spawn
from webcron.settings import Settings
from webcron.store import Store, StoreError

MAX_REPLY_SIZE = 2000


class Reply(Struct):
    status: Literal["idle", "ran", "started", "busy", "error"]
    runs: list[Ran] = field(default_factory=list)
    pending: int = 0
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Cut to fit: some pingers give up on a long reply."""
        reply: dict[str, Any] = {"status": self.status, "runs": [], "pending": self.pending}
        if self.error:
            reply["error"] = shorten(self.error.encode(errors="replace").decode(), 320)
        room = MAX_REPLY_SIZE - len(msgspec.json.encode(reply | {"more": len(self.runs)}))
        for run in self.runs:
            if (room := room - len(msgspec.json.encode(run)) - 1) < 0:
                return reply | {"more": len(self.runs) - len(reply["runs"])}
            reply["runs"].append(msgspec.to_builtins(run))
        return reply


def launch(settings: Settings, store: Store, job: RunnerArgs, wait: float | None) -> Reply:
    """The caller holds the lock. With no `wait`, wait for the runner's end, alerts included."""
    try:
        with ExitStack() as stack:
            job.lock, descriptors = stack.enter_context(store.handing_over())
            if log := _gunicorn_log():
                job.server_log = os.dup(log)
                stack.callback(os.close, job.server_log)
                descriptors.append(job.server_log)
            argument = msgspec.json.encode(job).decode()
            pipe = spawn(settings, "webcron.runner.main", argument, descriptors)
    except OSError as error:
        raise StoreError(f"The runner can't be started: {error.strerror}.") from None
    with closing(pipe):
        return _follow(pipe, None if wait is None else time.monotonic() + wait)


def _gunicorn_log() -> int | None:
    """Other servers' streams stay out of the runner: under CGI the reply would wait for them."""
    for handler in logging.getLogger("gunicorn.error").handlers:
        with suppress(AttributeError, OSError, ValueError):
            return int(handler.stream.fileno())  # type: ignore[attr-defined]
    return None


def _follow(pipe: Pipe, deadline: float | None) -> Reply:
    reply, unread, complaint, runner = Reply("started"), b"", b"", None
    while deadline is None or (reply.status == "started" and time.monotonic() < deadline):
        try:
            data = pipe.read(deadline)
        except KeyboardInterrupt:
            if runner:
                os.kill(runner, signal.SIGINT)
            raise
        if data == b"" and reply.status == "started":
            reply.status, reply.error = (
                "error",
                runner_failure_message(complaint.decode(errors="replace")),
            )
        if not data:
            break
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            try:
                progress = msgspec.json.decode(line, type=Progress)
            except ValueError:
                complaint = line  # From the shell or the interpreter; the last line says most.
                continue
            runner = progress.pid or runner
            reply.runs += [progress.ran] if progress.ran else []
            reply.pending = reply.pending if progress.pending is None else progress.pending
            if progress.over:
                reply.status = "error" if progress.error else "ran" if reply.runs else "idle"
                reply.error = progress.error
    return reply


def runner_failure_message(last_words: str = "") -> str:
    return (
        "The runner ended before its pass did. If this lasts, check WEBCRON_PYTHON, and the "
        f"host's limits on processes, memory and disk. {last_words}"
    ).strip()
