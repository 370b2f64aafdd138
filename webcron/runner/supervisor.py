"""Running some work in a process group of its own, under a time limit."""

import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from webcron.runner.processgroup import TAIL_SIZE, ProcessGroup
from webcron.store import Store

KILL_DELAY = 2  # From SIGTERM to SIGKILL.
EXIT_WAIT = 0.2  # For what a task leaves behind to finish writing, or to leave the group.
LEASE_MARGIN = KILL_DELAY + 2
CHANNEL = 3  # The descriptor on which the work talks to the runner.
WATCHDOG_MESSAGE = struct.Struct(
    "qdd"
)  # To the watchdog: pid (0 for none), deadline, when to stop it.


class Supervisor:
    def __init__(self, store: Store, watchdog: socket.socket | None = None) -> None:
        self._store, self._watchdog = store, watchdog
        self.stopping = False
        self._channel: socket.socket | None = None
        self._unread = b""
        self._on_message: Callable[[ProcessGroup, bytes], bytes] = lambda *_: b""
        # Signals write to this pipe, so one select waits for output and for a child's end.
        self._wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "stopping", True))

    def run(
        self,
        work: Callable[[], None],
        seconds: float,
        on_message: Callable[["ProcessGroup", bytes], bytes],
        tail_size: int = TAIL_SIZE,
    ) -> ProcessGroup:
        """Fork, and return when nothing of the group is left. `on_message` answers `ask`."""
        deadline = time.monotonic() + seconds
        output, writer = os.pipe()
        channel, theirs = socket.socketpair()
        with channel, theirs, open(writer, "wb", buffering=0) as writing:
            try:
                pid = os.fork()
            except OSError:
                os.close(output)
                raise
            if pid == 0:
                self._become(
                    work, ProcessGroup(os.getpid(), deadline, output), writer, theirs.fileno()
                )
            theirs.close()
            writing.close()
            self._channel, self._unread, self._on_message = channel, b"", on_message
            group = ProcessGroup(pid, deadline, output, tail_size)
            self.supervise(group)
        self._tell_watchdog(None)
        return group

    def _become(
        self, work: Callable[[], None], own: ProcessGroup, writer: int, channel: int
    ) -> NoReturn:
        try:
            os.setsid()
            # The child announces itself, so at no moment does only the runner know of it.
            self._tell_watchdog(own, own.output)
            signal.set_wakeup_fd(-1)
            for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "ALRM"):
                signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_DFL)
            # The last resort, should the runner and the watchdog both be killed. It survives exec.
            signal.alarm(int(own.deadline - time.monotonic()) + KILL_DELAY + 2)
            for source, target in ((writer, 1), (writer, 2), (channel, CHANNEL)):
                os.dup2(source, target)
            os.set_inheritable(CHANNEL, False)
            os.closerange(CHANNEL + 1, 256)
            work()
            os._exit(0)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def supervise(self, group: ProcessGroup) -> None:
        told = self._store.lease_expires_at
        while not group.leader_ended():
            self._store.renew()
            if told != self._store.lease_expires_at:
                told = self._store.lease_expires_at
                self._tell_watchdog(group)
            left = self._stop_at(group) - time.monotonic()
            if self.stopping or left <= 0:
                if not group.leader_ended():
                    timed_out = group.deadline <= time.monotonic()
                    group.stopped = "timeout" if timed_out else "signal" if left > 0 else "lock"
                break
            self._listen(group, min(left, 0.25))
        if not self._await_end(group, 0 if group.stopped else EXIT_WAIT):
            group.send(signal.SIGTERM)
            if not self._await_end(group, KILL_DELAY):
                group.send(signal.SIGKILL)
                self._await_end(group, EXIT_WAIT)
        group.send(signal.SIGKILL)  # A process that was forked during the last look.
        # Bounded, because a daemon that has left the group may write for ever.
        for _ in range(16):
            if not self._listen(group, 0):
                break
        group.close()

    def _stop_at(self, group: ProcessGroup) -> float:
        return min(group.deadline, self._store.lease_expires_at - LEASE_MARGIN)

    def _await_end(self, group: ProcessGroup, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not group.ended():
            if time.monotonic() >= deadline:
                return False
            self._listen(group, 0.01)
        return True

    def _listen(self, group: ProcessGroup, seconds: float) -> bool:
        channel = self._channel and self._channel.fileno()
        sources = [source for source in (self._wakeup, group.output, channel) if source]
        ready = select.select(sources, [], [], seconds)[0]
        if self._wakeup in ready:
            os.read(self._wakeup, 1024)
        if group.output in ready:
            group.read()
        if channel in ready:
            self._answer(group)
        return bool(ready)

    def _answer(self, group: ProcessGroup) -> None:
        assert self._channel
        data = b""
        with suppress(OSError):
            data = self._channel.recv(TAIL_SIZE)
        *messages, self._unread = (self._unread[-16 * TAIL_SIZE :] + data).split(b"\n")
        for message in messages:
            answer = self._on_message(group, message)
            with suppress(OSError):
                self._channel.send(answer + b"\n", socket.MSG_DONTWAIT)
        if not data:
            self._channel = None

    def _tell_watchdog(self, group: ProcessGroup | None, output: int | None = None) -> None:
        news = (group.pid, group.deadline, self._stop_at(group)) if group else (0, 0, 0)
        if self._watchdog:
            with suppress(OSError):
                socket.send_fds(
                    self._watchdog, [WATCHDOG_MESSAGE.pack(*news)], [output] if output else []
                )


def ask(message: bytes) -> bytes:
    """From inside the work: send the runner one line, and wait for its answer."""
    with open(CHANNEL, "wb", closefd=False) as writer:
        writer.write(message + b"\n")
    with open(CHANNEL, "rb", closefd=False) as reader:
        if not (answer := reader.readline()):
            raise ConnectionError("webcron's runner is gone")
    return answer[:-1]
