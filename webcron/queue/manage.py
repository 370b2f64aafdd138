"""Starting, cancelling and retrying the runs in the store's queue."""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from webcron.core.lanes import is_reserved
from webcron.core.state import State
from webcron.dispatch.hits import new_caller, sync_without_hit
from webcron.dispatch.waiting import WaitingLoop
from webcron.queue.table import Queue, RunFilter, new_token
from webcron.settings import Settings
from webcron.spawn import waker
from webcron.store import Store, StoreError
from webcron.store.machine_folder import signal_change
from webcron.store.request_state import read_request_state
from webcron.store.state import StateStore
from webcron.tasks_file import TasksFile


class Cancelled(NamedTuple):
    counts: Counter[str]  # By the state that they had.
    mark: str  # For `undo_cancel`.


def start_queued_runs(settings: Settings, store: Store, lanes: Collection[str]) -> None:
    """Start the lanes of runs that were just saved. If that fails, they wait for a hit."""
    signal_change(settings.store)
    # A task leaves this to its runner, so that its own variables reach no other task.
    if not settings.may_detach or settings.is_in_own_task:
        return
    with suppress(StoreError, OSError):
        file, requests = TasksFile(settings.tasks), read_request_state(store)
        caller, paths = new_caller(settings, "python", file), requests.hit_paths
        # A worker of the old deploy may still be answering, and must not undo the new one.
        if caller.deploy.path in paths[:-1] and os.path.exists(paths[-1]):
            return
        unreserved = [lane for lane in lanes if not is_reserved(lane, requests, time.time())]
        locks = [*filter(None, map(store.try_lock, unreserved))]
        if requests.deploy != caller.deploy or locks:
            loop = WaitingLoop(settings, store, caller, 0)
            loop.requests = sync_without_hit(loop.state_store, file, caller)
            loop.begin(lanes)
            loop.finish()
        else:  # A stream of calls to a busy lane needn't read the state.
            waker.notify(settings, caller)


def runs_of(state: State, name: str | None, states: Sequence[str]) -> RunFilter:
    """Return the filter for the runs of the task `name`, or of all tasks."""
    if name is None:
        return RunFilter(states)
    # The task's record may have expired, and left its runs behind.
    ids = [one for one in state.queue.names if state.name_for_id(one) == name]
    return RunFilter(states, state.tasks[name].id if name in state.tasks else name, unadopted=ids)


def count_runs(settings: Settings, which: RunFilter) -> int:
    with settings.open_store() as store:
        return store.open_queue().count(which) if store.has_queue() else 0


def cancel_runs(settings: Settings, which: RunFilter) -> Cancelled:
    mark, counts = new_token(), Counter[str]()
    with settings.open_store() as store:
        if store.has_queue() and (counts := store.open_queue().cancel(which, time.time(), mark)):
            store.open_queue().delete_expired(time.time())
            signal_change(settings.store)
    return Cancelled(counts, mark)


def undo_cancel(settings: Settings, mark: str) -> int:
    return _requeue(settings, lambda queue: queue.uncancel(mark))


def retry_runs(settings: Settings, which: RunFilter) -> int:
    return _requeue(settings, lambda queue: queue.retry(which, time.time()))


def _requeue(settings: Settings, change: Callable[[Queue], int]) -> int:
    with settings.open_store() as store:
        if count := change(store.open_queue()) if store.has_queue() else 0:
            start_queued_runs(settings, store, StateStore(store).state.lanes())
    return count
