"""A task's processes, and the end of their output."""

import os
import socket
from contextlib import suppress
from typing import Literal

TAIL_SIZE = 64 * 1024


class ProcessGroup:
    def __init__(self, pid: int, deadline: float, output: int, tail_size: int = TAIL_SIZE) -> None:
        self.pid, self.deadline = pid, deadline
        self.output: int | None = output
        self.tail, self.tail_size = b"", tail_size
        self.output_size = 0
        self.frozen_for = 0.0  # How long the host kept its supervisor from running.
        self.channel: socket.socket | None = None
        self.is_idle = False  # Its attempt is over, and it waits for another.
        self.leftovers: list[str] = []  # The programs that were stopped after the leader ended.
        self.exit_code: int | None = None
        self.stop_reason: Literal["timeout", "lease", "signal", "request"] | None = None

    def send_signal(self, number: int) -> bool:
        """Returns whether any process is left in the group."""
        with suppress(OSError):
            os.killpg(self.pid, number)
            return True
        return False

    def leader_ended(self) -> bool:
        if self.exit_code is not None:
            return True
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # The watchdog can't wait for its grandchild.
            return not self.living_members()
        self.exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return bool(pid)

    def ended(self) -> bool:
        return self.leader_ended() and not self.living_members()

    def living_members(self) -> list[str]:
        """The names of their programs."""
        if not self.send_signal(0):
            return []
        if not os.path.isdir("/proc/self"):
            return ["a process"]
        names = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.getpgid(int(pid)) == self.pid:
                    with open(f"/proc/{pid}/stat", errors="replace") as stat:
                        name, _, fields = stat.read().partition("(")[2].rpartition(")")
                    # A zombie still counts for killpg, and in a container it may never be reaped.
                    names += [] if fields.startswith(" Z") else [name]
        return names

    def read_output(self) -> bytes:
        assert self.output is not None
        if data := os.read(self.output, TAIL_SIZE):
            self.tail = (self.tail + data)[-self.tail_size :]
            self.output_size += len(data)
        else:
            self.close_output()
        return data

    def close_output(self) -> None:
        if self.output is not None:
            os.close(self.output)
        self.output = None

    def close_channel(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel = None
