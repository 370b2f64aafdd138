"""What a person can do to a task, from the command line or the dashboard."""

import time
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from webcron.core import reconcile
from webcron.core.due import requested_at
from webcron.core.models import MANUAL, State, TaskState
from webcron.core.text import quoted
from webcron.dispatch.launch import Reply, RunnerProcess, hand_over, runner_args
from webcron.manage.status import Status
from webcron.runner import awake
from webcron.settings import Settings
from webcron.store import Lock, Store, StoreError, live
from webcron.store.local import local_path, signal_change
from webcron.store.state import StateStore, update_state
from webcron.tasksfile import TasksFile
from webcron.tasksfile.parse import name_of


class NoSuchTask(Exception):
    pass


def find_task(state: State, name: str, *, removed_too: bool = False) -> TaskState:
    known = {n: record for n, record in state.tasks.items() if removed_too or not record.is_removed}
    if record := known.get(name_of({"name": name}) or ""):
        return record
    close = get_close_matches(name, known, n=1)
    hint = f"Did you mean {quoted(close[0])}?" if close else ""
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
    """Tell this machine's workers and timer of a change to the state."""
    signal_change(settings.store)
    folder = Path(local_path(settings.store))
    # The timer exits when nothing is due in its span. A runner starts it again if needed.
    with suppress(OSError, StoreError):
        if settings.allows_timer and not settings.is_in_own_task and awake.needs_timer(folder):
            RunnerProcess(settings, runner_args(settings, "timer")).close()


def _runnable_task(settings: Settings, name: str) -> TaskState:
    status = Status(settings)
    record = find_task(status.state, name)
    if record.definition.broken or status.state.file_error or status.store_error:
        causes = " ".join(status.problems(setup_only=True)[:3])
        raise StoreError(f"{quoted(name)} can't run now. {causes}")
    return record


def _start_manual_run(
    settings: Settings, store: Store, lock: Lock, name: str, wait: float | None
) -> Reply:
    args = runner_args(settings, MANUAL, lock=lock, manual=name)
    reply = hand_over(settings, store, args, wait if settings.background else None).reply
    signal_change(settings.store)
    return reply


def run_now(settings: Settings, name: str, lock_timeout: float) -> Reply:
    """Waits for the lane, and for the run's end."""
    task = _runnable_task(settings, name).task
    with settings.open_store() as store:
        lock = store.wait_for_lock(task.lane, lock_timeout)
        return _start_manual_run(settings, store, lock, task.name, None)


def request_run(settings: Settings, name: str, token: str, wait: float) -> Reply | None:
    """None if the run has to wait its turn, or if `token` has asked for it already."""
    task, file = _runnable_task(settings, name).task, TasksFile(settings.tasks)

    def edit(state: State) -> None:
        file.sync(state, now := time.time())
        record = find_task(state, name)
        if not token or token != record.last_run.request_token:
            state.tasks[task.name] = record.with_last_run(requested_at=now, request_token=token)

    with settings.open_store() as store:
        update_state(store, edit)
        lock = store.lock_for_hit(task.lane)
        # The lane's last holder may have taken the request just now.
        if lock and requested_at(find_task(StateStore(store).state, name)) is not None:
            return _start_manual_run(settings, store, lock, task.name, wait)
    signal_change(settings.store)
    return None


def stop(settings: Settings, name: str, timeout: float) -> bool | None:
    """None if it isn't running. Otherwise, whether it has ended within `timeout`."""
    record, deadline = (
        find_task(Status(settings).state, name, removed_too=True),
        time.monotonic() + timeout,
    )
    if record.running is None:
        return None
    with settings.open_store() as store:
        live.request_stop(store, record.running)
        state_store = StateStore(store)
        while (present := state_store.state.by_id(record.id)) and present.running == record.running:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            state_store.refresh()
    return True
