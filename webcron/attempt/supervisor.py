"""Running a function in a forked process group, under a time limit."""

import fcntl
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from msgspec import Struct

from webcron.attempt.messages import CHANNEL
from webcron.attempt.process_group import TAIL_SIZE, ProcessGroup
from webcron.store import Store

KILL_DELAY = 2  # From SIGTERM to SIGKILL.
EXIT_WAIT = 0.2  # For a task's leftover processes to finish writing, or to leave the group.
LEASE_MARGIN = KILL_DELAY + 2  # A task is stopped this long before the lease would expire.
HEARTBEAT_EVERY = 0.5
DUMP_STACK = signal.SIGURG  # A function's process then prints its stack. Others ignore it.
DUMP_WAIT = 0.1
MAX_MESSAGE_SIZE = 8 * 1024 * 1024  # A result and saved state, with JSON's escapes.
FREEZE = 2  # A wait that returns this much too late means that the host froze us.
LIVENESS = CHANNEL + 1  # In a task's process: its end of the liveness pipe.
WATCHDOG_MESSAGE = struct.Struct("qdd")  # The task's pid (0 for none), deadline and stop time.

MessageHandler = Callable[[ProcessGroup, bytes], bytes]  # Given a message, returns its answer.


class WatchdogLink(Struct, frozen=True):
    socket: socket.socket
    # A pipe that nobody writes to. It closes when the runner and the watchdog are both gone.
    liveness_reader: int
    liveness_writer: int


class Supervisor:
    def __init__(self, store: Store, watchdog: WatchdogLink | None = None) -> None:
        self._store, self._watchdog = store, watchdog
        self.shutting_down = False
        self._unread, self._unsent = bytearray(), b""
        self._on_message: MessageHandler = lambda *_: b""
        self._heartbeat: threading.Thread | None = None
        self.on_output: Callable[[bytes], None] = lambda _: None
        self.after_fork: Callable[[], None] = lambda: None
        self.on_heartbeat: Callable[[ProcessGroup], None] = lambda _: None
        # Signals write to this pipe, so one select waits both for output and for a child's end.
        self._wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "shutting_down", True))

    def run(
        self,
        work: Callable[[], None],
        timeout: float,
        on_message: MessageHandler,
        tail_size: int = TAIL_SIZE,
    ) -> ProcessGroup:
        """Fork, and return when the whole group has ended, or `on_message` has made it idle."""
        deadline = time.monotonic() + timeout
        output, writer = os.pipe()
        channel, child_channel = socket.socketpair()
        with child_channel, open(writer, "wb", buffering=0):
            try:
                pid = os.fork()
            except OSError:
                os.close(output)
                channel.close()
                raise
            group = ProcessGroup(pid or os.getpid(), deadline, output, tail_size)
            if pid == 0:
                self._run_child(work, group, writer, child_channel.fileno())
        group.channel = channel
        self.after_fork()
        self._follow(group, on_message, b"")
        return group

    def resume(
        self, group: ProcessGroup, answer: bytes, timeout: float, on_message: MessageHandler
    ) -> None:
        """Like `run`, for an idle group: `answer` is what it has been waiting for."""
        on_output, self.on_output = self.on_output, lambda _: None
        self._drain_output(group)  # What it printed while it was idle belongs to no attempt.
        self.on_output, group.frozen_for = on_output, 0
        group.is_idle, group.deadline = False, time.monotonic() + timeout
        group.tail, group.output_size = b"", 0
        self._tell_watchdog(group, group.output)
        self._follow(group, on_message, answer + b"\n")

    def _follow(self, group: ProcessGroup, on_message: MessageHandler, unsent: bytes) -> None:
        self._on_message, self._unread, self._unsent = on_message, bytearray(), unsent
        self.supervise(group)
        if self._watchdog:
            with suppress(OSError):
                if self._watchdog.socket.recv(64, socket.MSG_DONTWAIT):
                    group.frozen_for = 0  # The watchdog ended it on time, so only we were frozen.
        self._tell_watchdog(None)

    def _run_child(
        self, work: Callable[[], None], group: ProcessGroup, writer: int, channel: int
    ) -> NoReturn:
        try:
            os.setsid()
            # Sent by the child, because the runner could be killed right after the fork.
            self._tell_watchdog(group, group.output)
            signal.set_wakeup_fd(-1)
            for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "ALRM"):
                signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_DFL)
            for source, target in ((writer, 1), (writer, 2), (channel, CHANNEL)):
                os.dup2(source, target)
            os.set_inheritable(CHANNEL, False)
            if self._watchdog:
                os.dup2(self._watchdog.liveness_reader, LIVENESS)
            os.closerange(LIVENESS + bool(self._watchdog), 256)
            guard_own_group(group.deadline - time.monotonic())
            work()
            os._exit(0)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def close(self) -> None:
        """Drop the link to the watchdog, which would take a forked helper for the runner."""
        if self._watchdog:
            self._watchdog.socket.close()
            os.close(self._watchdog.liveness_writer)

    def supervise(self, group: ProcessGroup) -> None:
        """Wait for the group's leader, or stop it. Then end what is left of the group."""
        self._wait_for_leader(group)
        group.is_idle &= not group.stop_reason
        if not group.is_idle:
            self._end(group)
        self._drain_output(group)
        if not group.is_idle:
            group.close_output()
            group.close_channel()
        if self._heartbeat:  # The next fork must not copy a running thread's locks.
            self._heartbeat.join()

    def _end(self, group: ProcessGroup) -> None:
        if not self._wait_for_group(group, 0 if group.stop_reason else EXIT_WAIT):
            group.leftovers = [] if group.stop_reason else group.living_members()
            group.send_signal(signal.SIGTERM)
            if not self._wait_for_group(group, KILL_DELAY - DUMP_WAIT):
                group.send_signal(DUMP_STACK)
            if not self._wait_for_group(group, DUMP_WAIT):
                group.send_signal(signal.SIGKILL)
                self._wait_for_group(group, EXIT_WAIT)
        group.send_signal(signal.SIGKILL)  # For a process that was forked during the last check.

    def _drain_output(self, group: ProcessGroup) -> None:
        for _ in range(16):  # Bounded, because a daemon that has left the group may write for ever.
            if not self._poll(group, 0):
                break

    def _wait_for_leader(self, group: ProcessGroup) -> None:
        lease, next_heartbeat = self._store.lease_expires_at, time.monotonic() + HEARTBEAT_EVERY
        while not (group.is_idle or group.leader_ended() or group.stop_reason):
            now = time.monotonic()
            if now >= next_heartbeat:
                self._start_heartbeat(group)
                next_heartbeat = now + HEARTBEAT_EVERY
            if lease != self._store.lease_expires_at:
                lease = self._store.lease_expires_at
                self._tell_watchdog(group)
            left = self._stop_at(group) - now
            if self.shutting_down or left <= 0:
                timed_out = group.deadline <= now
                group.stop_reason = "timeout" if timed_out else "signal" if left > 0 else "lease"
                return
            self._poll(group, min(left, HEARTBEAT_EVERY / 2))

    def _start_heartbeat(self, group: ProcessGroup) -> None:
        """Run the heartbeat in a thread, so that a slow store can't hold up the task's output."""
        if self._heartbeat and self._heartbeat.is_alive():
            return

        def beat() -> None:
            self.on_heartbeat(group)
            self._store.renew_lease()

        self._heartbeat = threading.Thread(target=beat)
        try:
            self._heartbeat.start()
        except RuntimeError:  # The host's process limit counts threads too.
            self._heartbeat = None
            beat()

    def _stop_at(self, group: ProcessGroup) -> float:
        return min(group.deadline, self._store.lease_expires_at - LEASE_MARGIN)

    def _wait_for_group(self, group: ProcessGroup, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not group.ended():
            if time.monotonic() >= deadline:
                return False
            self._poll(group, 0.01)
        return True

    def _poll(self, group: ProcessGroup, timeout: float) -> bool:
        channel = group.channel and group.channel.fileno()
        # While an answer is unsent no message is read, so that answers can't pile up.
        sources = (self._wakeup, group.output, None if self._unsent else channel)
        sinks = [channel] if channel and self._unsent else []
        expected_back = time.monotonic() + timeout
        ready, writable, _ = select.select(list(filter(None, sources)), sinks, [], timeout)
        if (late := time.monotonic() - expected_back) > FREEZE:
            group.frozen_for += late
        if self._wakeup in ready:
            os.read(self._wakeup, 1024)
        if group.output in ready:
            self.on_output(group.read_output())
        if channel in ready:
            self._answer_messages(group)
        if writable or channel in ready:
            self._send_answers(group)
        return bool(ready or writable)

    def _answer_messages(self, group: ProcessGroup) -> None:
        assert group.channel
        data = b""
        with suppress(OSError):
            data = group.channel.recv(4 * TAIL_SIZE)
        del self._unread[:-MAX_MESSAGE_SIZE]
        self._unread += data
        if b"\n" in data:
            *messages, self._unread = self._unread.split(b"\n")
            answers = b"".join(self._on_message(group, bytes(one)) + b"\n" for one in messages)
            self._unsent = b"" if group.is_idle else answers
        if not data:
            group.close_channel()

    def _send_answers(self, group: ProcessGroup) -> None:
        """Send only what fits, because waiting for a task to read would suspend its time limit."""
        if group.channel and self._unsent:
            try:
                self._unsent = self._unsent[group.channel.send(self._unsent, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                pass
            except OSError:
                self._unsent = b""

    def _tell_watchdog(self, group: ProcessGroup | None, output: int | None = None) -> None:
        fields = (group.pid, group.deadline, self._stop_at(group)) if group else (0, 0, 0)
        if self._watchdog:
            with suppress(OSError):
                message = WATCHDOG_MESSAGE.pack(*fields)
                socket.send_fds(self._watchdog.socket, [message], [output] if output else [])


def guard_own_group(timeout: float) -> None:
    """Have the kernel end this task if neither the runner nor the watchdog can."""
    signal.alarm(int(timeout) + KILL_DELAY + 2)  # If both are frozen. It survives exec.
    # If both are gone, the liveness pipe closes. Some sandboxes lack these calls.
    with suppress(OSError, AttributeError):
        fcntl.fcntl(LIVENESS, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(LIVENESS, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(LIVENESS, fcntl.F_SETFL, os.O_ASYNC)
        if select.select([LIVENESS], [], [], 0)[0]:  # It has closed already, so no signal comes.
            os.killpg(0, signal.SIGKILL)
