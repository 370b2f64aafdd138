"""The runner's parent. It shares the lock and knows each attempt's limit, so that a killed or
stuck runner frees neither early. The runner in turn doesn't need it.
"""

import os
import select
import signal
import socket
import time

from webcron.runner.processgroup import ProcessGroup
from webcron.runner.supervisor import KILL_DELAY, WATCHDOG_MESSAGE, Supervisor
from webcron.store import Store

SLACK = 0.5  # A runner that works gets there first.


def fork_runner(store: Store) -> socket.socket:
    """Returns only in the runner, with its line to the watchdog."""
    ours, theirs = socket.socketpair()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if (runner := os.fork()) == 0:
        ours.close()
        return theirs
    theirs.close()
    # A hit learns that the runner has died from the end of its report.
    for descriptor in (1, 2):
        os.dup2(0, descriptor)
    if orphan := _follow(ours):
        Supervisor(store).supervise(orphan)
    if os.waitpid(runner, 0)[1]:
        store.renew()
        store.close()
    os._exit(0)


def _follow(line: socket.socket) -> ProcessGroup | None:
    """Listen until the runner is gone. Returns the attempt that it left running."""
    group: ProcessGroup | None = None
    stop_at: float | None = None
    while True:
        timeout = (
            None if stop_at is None else max(0, stop_at + KILL_DELAY + SLACK - time.monotonic())
        )
        if not select.select([line], [], [], timeout)[0]:
            assert group
            group.send(signal.SIGKILL)
            stop_at = None
            continue
        news, descriptors, _, _ = socket.recv_fds(line, WATCHDOG_MESSAGE.size, 1)
        if not news:
            return group
        pid, deadline, stop_at = WATCHDOG_MESSAGE.unpack(news)
        if descriptors:
            group = ProcessGroup(pid, deadline, descriptors[0])
        elif not pid:
            if group:
                group.close()
            group, stop_at = None, None
