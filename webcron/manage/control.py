"""What a person can do to a task, from the command line or the dashboard."""

import time
from difflib import get_close_matches

from webcron.core import reconcile
from webcron.core.state import State, TaskState
from webcron.dispatch.hits import new_caller
from webcron.manage.status import Status
from webcron.settings import Settings
from webcron.spawn import waker
from webcron.store import running_attempt
from webcron.store.machine_folder import signal_change
from webcron.store.state import StateStore, update_state
from webcron.tasks_file import TasksFile
from webcron.tasks_file.parse import name_of
from webcron.text import quoted


class NoSuchTask(Exception):
    pass


def find_task(state: State, name: str, *, removed_too: bool = False) -> TaskState:
    known = {n: record for n, record in state.tasks.items() if removed_too or not record.is_removed}
    if record := known.get(name_of({"name": name}) or ""):
        return record
    close = get_close_matches(name, known, n=1)
    hint = f"Did you mean {quoted(close[0])}?" if close else ""
    # The task may be in a part of the file that can't be read.
    unread = (
        one.message for one in state.meta.file_problems if one.level == "problem" and not one.task
    )
    hint = next(unread, hint)
    raise NoSuchTask(f"There is no task {quoted(name)}. {state.file_error or hint}".strip())


def set_paused(settings: Settings, name: str, paused: bool) -> TaskState:
    """Takes no lock, so it works while a long task is running."""
    file, now = TasksFile(settings.tasks), time.time()

    def edit(state: State) -> TaskState:
        file.sync(state, now)
        record = reconcile.set_paused(find_task(state, name), paused, now)
        state.tasks[record.task.name] = record
        return record

    with settings.open_store() as store:
        record = update_state(store, edit)
    announce_change(settings)
    return record


def announce_change(settings: Settings) -> None:
    """Tell this machine's workers and waker of a change to the state or the queue."""
    signal_change(settings.store)
    if time.time() < waker.awake_until(settings) and not settings.is_in_own_task:
        waker.notify(settings, new_caller(settings, "python", None))


def stop(settings: Settings, name: str, timeout: float) -> bool | None:
    """None if it isn't running. Otherwise, whether it has ended within `timeout`."""
    state, deadline = Status(settings).state, time.monotonic() + timeout
    record = find_task(state, name, removed_too=True)
    if (attempt := state.running(record)) is None:
        return None
    with settings.open_store() as store:
        running_attempt.request_stop(store, attempt)
        state_store = StateStore(store)
        while any(one == attempt for _, one in state_store.state.all_running()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            state_store.refresh()
    return True
