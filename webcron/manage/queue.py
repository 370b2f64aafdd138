"""Queueing runs from an app's own code, and managing them."""

import json
import os
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from webcron.api import due_time
from webcron.core import queuehealth
from webcron.core.models import QueuedRun, State, Task, TaskState
from webcron.core.text import iso, one_line, quoted
from webcron.dispatch.dispatcher import dispatcher_for
from webcron.dispatch.duecache import DATABASE_CACHE_SECONDS, FileSignature, file_signature
from webcron.dispatch.launch import args_without_hit, hand_over
from webcron.manage.control import NoSuchTask, announce_change, find_task
from webcron.runner.wakeup import lock_or_ask, occupy_lane
from webcron.settings import Settings, TasksPath
from webcron.store import Store, StoreError
from webcron.store.local import signal_change
from webcron.store.state import StateStore
from webcron.store.userstate import check_json
from webcron.tasksfile import TasksFile

MAX_ARGS_SIZE = 16 * 1024
MAX_KEY_LENGTH = 200


def enqueue(
    name: str,
    args: Any = None,
    *,
    after: str | float | timedelta | None = None,
    at: datetime | None = None,
    key: str | None = None,
    tasks: TasksPath = None,
) -> str:
    """Queue one run of a task: now, `after` a duration, or `at` a time. Returns its key.

    The task's waiting run with the same `key` is replaced. A naive `at` is in the task's zone.
    Raises ValueError for a wrong call or a full queue, and StoreError if the store is down.
    """
    return add_run(dispatcher_for(tasks).settings, name, args, after, at, key)


def cancel(key: str, *, tasks: TasksPath = None) -> bool:
    """Take a run off the queue, also one that has failed. Returns whether it was still waiting."""
    return "waiting" in cancel_runs(dispatcher_for(tasks).settings, key)


def add_run(
    settings: Settings,
    name: str,
    args: Any,
    after: str | float | timedelta | None,
    at: datetime | None,
    key: str | None,
) -> str:
    key = os.urandom(12).hex() if key is None else str(key)
    if not 0 < len(key) <= MAX_KEY_LENGTH or one_line(key) != key:
        raise ValueError(f"The key needs 1 to {MAX_KEY_LENGTH} characters, on one line.")
    record, stay_awake = queued_task(settings, name)
    task = record.task
    now, args_json = time.time(), _encode_args(args, task)
    due = due_time(after, at, task.timezone, now)
    with settings.open_store() as store:
        if not store.open_queue().add(QueuedRun(0, key, record.id, args_json, due, due, now)):
            raise ValueError(
                f"The queue is full, with {queuehealth.MAX_RUNS:,} runs. Cancel some, or wait."
            )
        if due <= now:
            _start_now(settings, store, task.lane)
    # Before any later time, each worker and the timer read the store again anyway.
    if now < due < now + DATABASE_CACHE_SECONDS + stay_awake + 60:
        announce_change(settings)
    return key


def queued_task(settings: Settings, name: str) -> tuple[TaskState, float]:
    """The task of this name, and the file's "stay_awake"."""
    signature = file_signature(str(settings.tasks))
    state = _known_tasks(settings, signature)
    if name not in state.tasks or state.tasks[name].is_removed:  # An edit may keep the signature.
        _known_tasks.cache_clear()
        state = _known_tasks(settings, signature)
    try:
        return find_task(state, str(name)), state.options.stay_awake
    except NoSuchTask as error:
        raise ValueError(str(error)) from None


@lru_cache(maxsize=8)
def _known_tasks(settings: Settings, _signature: FileSignature) -> State:
    """From the store, which has the last good tasks while the file is broken."""
    with settings.open_store() as store:
        state = StateStore(store).state
    TasksFile(settings.tasks).sync(state, time.time())
    return state


def _encode_args(args: Any, task: Task) -> str:
    if task.url and args not in (None, {}):
        raise ValueError(f"{quoted(task.name)} requests a URL, so it takes no arguments.")
    if task.call and not isinstance(args, dict | None):
        raise ValueError(f"{quoted(task.name)} calls a function, so its arguments must be a dict.")
    try:
        text = check_json({} if args is None else args)
    except ValueError as error:
        raise ValueError(f"The arguments are not JSON: {error}.") from None
    if (size := len(text.encode())) > MAX_ARGS_SIZE:
        raise ValueError(f"The arguments are {size:,} bytes, and the limit is 16 KB: pass an id.")
    return text


def _start_now(settings: Settings, store: Store, lane: str) -> None:
    """The run is saved, so nothing here may fail the call. At worst it waits for a hit."""
    signal_change(settings.store)
    # A task leaves this to its runner, so that its own variables reach no other task.
    if settings.may_detach and not settings.is_in_own_task:
        with suppress(StoreError, OSError):
            args = args_without_hit(settings, "python")
            if lock := lock_or_ask(store, lane, args):
                hand_over(settings, store, occupy_lane(store, lock, args), 0)


def cancel_runs(settings: Settings, key: str, only_state: str | None = None) -> list[str]:
    """Returns the states of the runs that were removed."""
    with settings.open_store() as store:
        if not store.has_queue() or one_line(str(key)) != str(key):
            return []
        queue = store.open_queue()
        runs = [
            run
            for run in queue.find(str(key))
            if run.state in ("waiting", "failed") and only_state in (None, run.state)
        ]
        removed: list[str] = [run.state for run in runs if queue.cancel(run, time.time())]
    if removed:  # It can change the verdict.
        signal_change(settings.store)
    return removed


def retry_run(settings: Settings, key: str) -> None:
    with settings.open_store() as store:
        runs = store.open_queue().find(one_line(key)) if store.has_queue() else []
        failed = [run for run in runs if run.state == "failed"]
        if not failed:
            raise NoSuchTask(
                f"No failed run has the key {quoted(key)}: `webcron queue` lists them."
            )
        if not store.open_queue().retry(failed[-1], time.time()):
            raise StoreError(f"Another run with the key {quoted(key)} is waiting already.")
        record = StateStore(store).state.by_id(failed[-1].task)
        if record:
            _start_now(settings, store, record.task.lane)


def describe(run: QueuedRun, state: State) -> dict[str, Any]:
    record = state.by_id(run.task)
    due = iso(run.due, record.task.timezone if record else state.options.timezone)
    return {
        "key": run.key,
        "task": state.name_for_id(run.task),
        "due": due,
        "args": json.loads(run.args),
        "state": run.state,
    }
