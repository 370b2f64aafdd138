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
from webcron.attempt.processgroup import TAIL_SIZE, ProcessGroup
from webcron.store import Store

KILL_DELAY = 2  # From SIGTERM to SIGKILL.
EXIT_WAIT = 0.2  # For a task's leftover processes to finish writing, or to leave the group.
LEASE_MARGIN = KILL_DELAY + 2  # A task is stopped this long before the lease would expire.
HEARTBEAT_EVERY = 0.5
LIVENESS = CHANNEL + 1  # In a task's process: its end of the liveness pipe.
WATCHDOG_MESSAGE = struct.Struct("qdd")  # The task's pid (0 for none), deadline and stop time.

MessageHandler = Callable[[ProcessGroup, bytes], bytes]


class WatchdogLink(Struct, frozen=True):
    socket: socket.socket
    # A pipe that nobody writes to. It closes when the runner and the watchdog are both gone.
    liveness_reader: int
    liveness_writer: int


class Supervisor:
    def __init__(self, store: Store, watchdog: WatchdogLink | None = None) -> None:
        self._store, self._watchdog = store, watchdog
        self.shutting_down = False
        self._channel: socket.socket | None = None
        self._unread = self._unsent = b""
        self._on_message: MessageHandler = lambda *_: b""
        self._heartbeat: threading.Thread | None = None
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
        """Fork, and return when the whole group has ended. `on_message` answers `ask_runner`."""
        deadline = time.monotonic() + timeout
        output, writer = os.pipe()
        channel, child_channel = socket.socketpair()
        with channel, child_channel, open(writer, "wb", buffering=0) as writer_file:
            try:
                pid = os.fork()
            except OSError:
                os.close(output)
                raise
            group = ProcessGroup(pid or os.getpid(), deadline, output, tail_size)
            if pid == 0:
                self._run_child(work, group, writer, child_channel.fileno())
            child_channel.close()
            writer_file.close()
            self._channel, self._on_message = channel, on_message
            self._unread = self._unsent = b""
            self.after_fork()
            self.supervise(group)
        self._tell_watchdog(None)
        return group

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
            # Ends the task if the runner and the watchdog are both frozen. It survives exec.
            signal.alarm(int(group.deadline - time.monotonic()) + KILL_DELAY + 2)
            for source, target in ((writer, 1), (writer, 2), (channel, CHANNEL)):
                os.dup2(source, target)
            os.set_inheritable(CHANNEL, False)
            self._die_with_supervisors()
            os.closerange(LIVENESS + 1, 256)
            work()
            os._exit(0)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _die_with_supervisors(self) -> None:
        """Have the kernel kill this group once nobody holds its lock, to prevent an overlap."""
        if not self._watchdog or not hasattr(fcntl, "F_SETSIG"):
            os.closerange(LIVENESS, LIVENESS + 1)
            return
        os.dup2(self._watchdog.liveness_reader, LIVENESS)
        with suppress(OSError):  # Some sandboxes lack these calls.
            fcntl.fcntl(LIVENESS, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(LIVENESS, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(LIVENESS, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """In a forked helper: the watchdog must not take it for the runner."""
        if self._watchdog:
            self._watchdog.socket.close()
            os.close(self._watchdog.liveness_writer)

    def supervise(self, group: ProcessGroup) -> None:
        """Wait for the group's leader, or stop it. Then end what is left of the group."""
        self._wait_for_leader(group)
        if not self._wait_for_group(group, 0 if group.stop_reason else EXIT_WAIT):
            group.leftovers = [] if group.stop_reason else group.living_members()
            group.send_signal(signal.SIGTERM)
            if not self._wait_for_group(group, KILL_DELAY):
                group.send_signal(signal.SIGKILL)
                self._wait_for_group(group, EXIT_WAIT)
        group.send_signal(signal.SIGKILL)  # For a process that was forked during the last check.
        for _ in range(16):  # Bounded, because a daemon that has left the group may write for ever.
            if not self._poll(group, 0):
                break
        group.close()
        if self._heartbeat:  # The next fork must not copy a running thread's locks.
            self._heartbeat.join()

    def _wait_for_leader(self, group: ProcessGroup) -> None:
        lease, next_heartbeat = self._store.lease_expires_at, time.monotonic() + HEARTBEAT_EVERY
        while not group.leader_ended() and not group.stop_reason:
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
        """In a thread, because a slow store must not keep us from reading the task's output."""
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
        channel = self._channel and self._channel.fileno()
        # While an answer is unsent no message is read, so that answers can't pile up.
        sources = (self._wakeup, group.output, None if self._unsent else channel)
        sinks = [channel] if channel and self._unsent else []
        ready, writable, _ = select.select(list(filter(None, sources)), sinks, [], timeout)
        if self._wakeup in ready:
            os.read(self._wakeup, 1024)
        if group.output in ready:
            group.read_output()
        if channel in ready:
            self._answer_messages(group)
        if writable or channel in ready:
            self._send_answers()
        return bool(ready or writable)

    def _answer_messages(self, group: ProcessGroup) -> None:
        assert self._channel
        data = b""
        with suppress(OSError):
            data = self._channel.recv(4 * TAIL_SIZE)
        *messages, self._unread = (self._unread[-16 * TAIL_SIZE :] + data).split(b"\n")
        self._unsent = b"".join(self._on_message(group, message) + b"\n" for message in messages)
        if not data:
            self._channel = None

    def _send_answers(self) -> None:
        """As much as fits, because waiting for a task to read would suspend its time limit."""
        if self._channel and self._unsent:
            try:
                self._unsent = self._unsent[self._channel.send(self._unsent, socket.MSG_DONTWAIT) :]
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
