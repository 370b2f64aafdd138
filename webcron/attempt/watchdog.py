"""The watchdog is the runner's parent. It shares the lock and knows each attempt's deadline.

If the runner is killed or stuck, the watchdog keeps the lock until the task has ended, and
enforces the timeout. If the watchdog is killed, the runner goes on without it.
"""

import os
import select
import signal
import socket
import time
from contextlib import suppress

from webcron.attempt.process_group import ProcessGroup
from webcron.attempt.supervisor import KILL_DELAY, WATCHDOG_MESSAGE, Supervisor, WatchdogLink
from webcron.store import Store, StoreError, running_attempt
from webcron.store.state import StateStore

# Extra delay, so that a healthy runner kills the task before the watchdog does.
EXTRA_DELAY = 0.5
WAKE_TOLERANCE = 0.25  # Any later, and the watchdog was frozen too.


def fork_watchdog(store: Store) -> WatchdogLink:
    """The calling process becomes the watchdog. Returns in its child, with a link to it."""
    watchdog_end, runner_end = socket.socketpair()
    liveness = os.pipe()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if (runner := os.fork()) == 0:
        watchdog_end.close()
        return WatchdogLink(runner_end, *liveness)
    runner_end.close()
    store.disconnect(after_fork=True)
    # The worker learns of the runner's death when this pipe closes, so only the runner keeps it.
    for descriptor in (1, 2):
        os.dup2(0, descriptor)
    store.keep_queue_open()
    if orphan := _watch_runner(watchdog_end):
        store.renew_lease()
        supervisor = Supervisor(store)
        supervisor.on_heartbeat = lambda group: _stop_if_requested(store, group)
        supervisor.supervise(orphan)
    if os.waitpid(runner, 0)[1]:
        store.close()
    os._exit(0)


def _stop_if_requested(store: Store, group: ProcessGroup) -> None:
    lanes = {lock.lane for lock in store.locks}
    with suppress(StoreError):
        for _, attempt in StateStore(store).state.all_running():
            if attempt.lane in lanes and running_attempt.is_stop_requested(store, attempt):
                group.stop_reason = "request"


def _watch_runner(runner: socket.socket) -> ProcessGroup | None:
    """Listen until the runner is gone. Returns the attempt that it left running."""
    group: ProcessGroup | None = None
    kill_at: float | None = None
    while True:
        timeout = None if kill_at is None else max(0, kill_at - time.monotonic())
        if not select.select([runner], [], [], timeout)[0]:
            assert group and kill_at
            if time.monotonic() < kill_at + WAKE_TOLERANCE:
                with suppress(OSError):
                    runner.send(b"!")
            group.send_signal(signal.SIGKILL)
            kill_at = None
            continue
        try:
            message, descriptors, _, _ = socket.recv_fds(runner, WATCHDOG_MESSAGE.size, 1)
        except ConnectionResetError:  # The runner died before it read our message.
            return group
        if not message:
            return group
        pid, deadline, stop_at = WATCHDOG_MESSAGE.unpack(message)
        kill_at = stop_at + KILL_DELAY + EXTRA_DELAY
        if descriptors:
            group = ProcessGroup(pid, deadline, descriptors[0])
        elif not pid:
            if group:
                group.close_output()
            group, kill_at = None, None
