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
from typing import Literal, NoReturn

from webcron.store import Store

GRACE = 2  # From SIGTERM to SIGKILL.
LINGER = 0.2  # For what a task leaves behind to finish writing, or to leave the group.
LEASE_MARGIN = GRACE + 2
TAIL = 64 * 1024
CHANNEL = 3  # The descriptor on which the work talks to the runner.
NEWS = struct.Struct("qdd")  # To the keeper: pid (0 for none), deadline, when to stop it.

Stop = Literal["timeout", "lock", "signal"]


class Group:
    """A running process group, and the end of its output."""

    def __init__(self, pid: int, deadline: float, output: int, tail_size: int = TAIL) -> None:
        self.pid, self.deadline = pid, deadline
        self.output: int | None = output
        self.tail, self.tail_size = b"", tail_size
        self.exit_code: int | None = None
        self.stopped: Stop | None = None

    def send(self, number: int) -> bool:
        """Returns whether anybody is left to get the signal."""
        with suppress(OSError):
            os.killpg(self.pid, number)
            return True
        return False

    def leader_ended(self) -> bool:
        if self.exit_code is not None:
            return True
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # The keeper can't wait for its grandchild.
            return not self._has_living_member()
        self.exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return bool(pid)

    def ended(self) -> bool:
        return self.leader_ended() and not self._has_living_member()

    def _has_living_member(self) -> bool:
        if not self.send(0):
            return False
        # Signals still reach zombies, and in a container nobody may ever reap an orphan.
        if not os.path.isdir("/proc/self"):
            return True
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.getpgid(int(pid)) == self.pid:
                    with open(f"/proc/{pid}/stat", "rb") as stat:
                        if not stat.read().rpartition(b")")[2].startswith(b" Z"):
                            return True
        return False

    def read(self) -> None:
        assert self.output is not None
        if data := os.read(self.output, TAIL):
            self.tail = (self.tail + data)[-self.tail_size :]
        else:
            self.close()

    def close(self) -> None:
        if self.output is not None:
            os.close(self.output)
        self.output = None


class Supervisor:
    def __init__(self, store: Store, keeper: socket.socket | None = None) -> None:
        self._store, self._keeper = store, keeper
        self.stopping = False
        self._channel: socket.socket | None = None
        self._unread = b""
        self._on_message: Callable[[Group, bytes], bytes] = lambda *_: b""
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
        on_message: Callable[["Group", bytes], bytes],
        tail_size: int = TAIL,
    ) -> Group:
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
                self._become(work, Group(os.getpid(), deadline, output), writer, theirs.fileno())
            theirs.close()
            writing.close()
            self._channel, self._unread, self._on_message = channel, b"", on_message
            group = Group(pid, deadline, output, tail_size)
            self.see_out(group)
        self._tell_keeper(None)
        return group

    def _become(self, work: Callable[[], None], own: Group, writer: int, channel: int) -> NoReturn:
        try:
            os.setsid()
            # The child announces itself, so at no moment does only the runner know of it.
            self._tell_keeper(own, own.output)
            signal.set_wakeup_fd(-1)
            for name in ("CHLD", "TERM", "INT", "HUP", "QUIT", "ALRM"):
                signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_DFL)
            # The last resort, should the runner and the keeper both be killed. It survives exec.
            signal.alarm(int(own.deadline - time.monotonic()) + GRACE + 2)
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

    def see_out(self, group: Group) -> None:
        told = self._store.safe_until
        while not group.leader_ended():
            self._store.renew()
            if told != self._store.safe_until:
                told = self._store.safe_until
                self._tell_keeper(group)
            left = self._stop_at(group) - time.monotonic()
            if self.stopping or left <= 0:
                if not group.leader_ended():
                    timed_out = group.deadline <= time.monotonic()
                    group.stopped = "timeout" if timed_out else "signal" if left > 0 else "lock"
                break
            self._listen(group, min(left, 0.25))
        if not self._await_end(group, 0 if group.stopped else LINGER):
            group.send(signal.SIGTERM)
            if not self._await_end(group, GRACE):
                group.send(signal.SIGKILL)
                self._await_end(group, LINGER)
        group.send(signal.SIGKILL)  # A process that was forked during the last look.
        # Bounded, because a daemon that has left the group may write for ever.
        for _ in range(16):
            if not self._listen(group, 0):
                break
        group.close()

    def _stop_at(self, group: Group) -> float:
        return min(group.deadline, self._store.safe_until - LEASE_MARGIN)

    def _await_end(self, group: Group, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not group.ended():
            if time.monotonic() >= deadline:
                return False
            self._listen(group, 0.01)
        return True

    def _listen(self, group: Group, seconds: float) -> bool:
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

    def _answer(self, group: Group) -> None:
        assert self._channel
        data = b""
        with suppress(OSError):
            data = self._channel.recv(TAIL)
        *messages, self._unread = (self._unread[-16 * TAIL :] + data).split(b"\n")
        for message in messages:
            answer = self._on_message(group, message)
            with suppress(OSError):
                self._channel.send(answer + b"\n", socket.MSG_DONTWAIT)
        if not data:
            self._channel = None

    def _tell_keeper(self, group: Group | None, output: int | None = None) -> None:
        news = (group.pid, group.deadline, self._stop_at(group)) if group else (0, 0, 0)
        if self._keeper:
            with suppress(OSError):
                socket.send_fds(self._keeper, [NEWS.pack(*news)], [output] if output else [])


def ask(message: bytes) -> bytes:
    """From inside the work: send the runner one line, and wait for its answer."""
    with open(CHANNEL, "wb", closefd=False) as writer:
        writer.write(message + b"\n")
    with open(CHANNEL, "rb", closefd=False) as reader:
        if not (answer := reader.readline()):
            raise ConnectionError("webcron's runner is gone")
    return answer[:-1]
