"""How many lanes the host's limit on processes leaves room for."""

import math
import os
import resource
import time
from contextlib import suppress

from webcron.core.health import START_TIMEOUT, is_live
from webcron.core.request_state import RequestState
from webcron.core.state import State

# The watchdog, the runner and its thread, and a shell with a pipeline of three.
PROCESSES_PER_LANE = 7
RESERVE_PER_LANE = 3  # What a running lane may need beyond what it has now.
PLENTY = 1000


def room_for_lanes(state: State, requests: RequestState) -> float:
    """Return how many more lanes may start. One always may, if no other is running."""
    free = min(_free_for_user(), _free_in_cgroup())
    if free == math.inf:
        return free
    now = time.time()
    running = {attempt.lane for _, attempt in state.all_running() if is_live(attempt, now)}
    starting = [one for one in requests.launches.values() if now - one.at < START_TIMEOUT]
    free -= len(running) * RESERVE_PER_LANE + len(starting) * (PROCESSES_PER_LANE - 1)
    return max(0 if running or starting else 1, free // PROCESSES_PER_LANE)


def _free_for_user() -> float:
    """Return what is left of the user's limit. It counts threads, and doesn't apply to root."""
    limit, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if not 0 <= limit < PLENTY or user == 0:
        return math.inf
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError):
            threads = os.stat(f"/proc/{pid}/task")
            limit -= (threads.st_nlink - 2) * (threads.st_uid == user)
    return limit


def _free_in_cgroup() -> float:
    """Return what is left of a container's limit."""
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/pids.max") as file:
        if (limit := int(file.read())) < PLENTY:
            with open("/sys/fs/cgroup/pids.current") as current:
                return limit - int(current.read())
    return math.inf
