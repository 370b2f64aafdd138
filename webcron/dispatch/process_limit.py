"""How many lanes the host's limit on processes leaves room for."""

import math
import os
import resource
import time
from collections.abc import Container
from contextlib import suppress

from webcron.core.health import is_live
from webcron.core.state import State

# The watchdog, the runner and its thread, and a shell with a pipeline of three.
PROCESSES_PER_LANE = 7
RESERVE_PER_LANE = 3  # What a running lane may need beyond what it has now.
PLENTY = 1000


def room_for_lanes(state: State, own_lanes: Container[str]) -> float:
    """How many this process may start, its own included. One always may, if no other is running."""
    free = min(_free_for_user(), _free_in_cgroup())
    if free == math.inf:
        return free
    now, attempts = time.time(), (attempt for _, attempt in state.all_running())
    running = len({one.lane for one in attempts if is_live(one, now) and one.lane not in own_lanes})
    return max(0 if running else 1, (free + 1 - running * RESERVE_PER_LANE) // PROCESSES_PER_LANE)


def _free_for_user() -> float:
    """The limit counts the threads of all the user's processes. It doesn't apply to root."""
    limit, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if not 0 <= limit < PLENTY or user == 0:
        return math.inf
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError):
            threads = os.stat(f"/proc/{pid}/task")
            limit -= (threads.st_nlink - 2) * (threads.st_uid == user)
    return limit


def _free_in_cgroup() -> float:
    """A container's limit."""
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/pids.max") as file:
        if (limit := int(file.read())) < PLENTY:
            with open("/sys/fs/cgroup/pids.current") as current:
                return limit - int(current.read())
    return math.inf
