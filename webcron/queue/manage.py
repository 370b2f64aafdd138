"""Starting, cancelling and retrying the runs in the store's queue."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from webcron.core.due import next_queued_start
from webcron.core.request_state import LaneRequest
from webcron.dispatch.reply import args_without_hit, hand_over
from webcron.queue.table import Queue, RunFilter, new_token
from webcron.runner.wakeup import lock_or_ask, occupy_lane
from webcron.settings import Settings
from webcron.store import Store, StoreError
from webcron.store.machine_folder import signal_change
from webcron.store.request_state import read_request_state
from webcron.store.state import StateStore, update_state
from webcron.tasks_file import TasksFile


class Cancelled(NamedTuple):
    counts: Counter[str]  # By the state that they had.
    mark: str  # For `undo_cancel`.


def start_queued_runs(settings: Settings, store: Store, lanes: Iterable[str]) -> None:
    """The runs are saved, so nothing here may fail the call. At worst they wait for a hit."""
    signal_change(settings.store)
    # A task leaves this to its runner, so that its own variables reach no other task.
    if not settings.may_detach or settings.is_in_own_task:
        return
    with suppress(StoreError, OSError):
        args, requests = args_without_hit(settings, "python"), read_request_state(store)
        # A worker of the old release may still be answering, and must not undo the deploy.
        latest = requests.release or args.release
        if args.release.path in requests.former_paths and os.path.exists(latest.path):
            return
        for lane in lanes:
            holder = requests.lanes.get(lane, LaneRequest(args.release)).release
            if holder.path == args.release.path and holder.digest != args.release.digest:
                # The lane's holder can start the run only if the state has its task.
                update_state(
                    store, lambda state: TasksFile(settings.tasks).sync(state, time.time())
                )
            if lock := lock_or_ask(store, lane, args):
                hand_over(settings, store, occupy_lane(store, lock, args), 0)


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
            state, now = StateStore(store).state, time.time()
            records = state.tasks.values()
            lanes = {
                one.task.lane
                for one in records
                if (next_queued_start(state, one) or math.inf) <= now
            }
            start_queued_runs(settings, store, lanes)
    return count
