"""What a person can do to a task, from the command line or the dashboard."""

import time
from difflib import get_close_matches

from webcron.core import reconcile
from webcron.core.models import MANUAL, State, TaskState
from webcron.core.text import quoted
from webcron.runner.protocol import RunnerArgs
from webcron.scheduler.launch import Reply, launch
from webcron.scheduler.status import Status, open_configured_store
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.store.state import StateStore
from webcron.tasksfile import TasksFile
from webcron.tasksfile.parse import name_of


class NoSuchTask(Exception):
    pass


def find(state: State, name: str, *, removed_too: bool = False) -> TaskState:
    known = {n: r for n, r in state.records.items() if removed_too or r.removed is None}
    if record := known.get(name_of({"name": name}) or ""):
        return record
    close = get_close_matches(name, known, n=1)
    hint = f"Did you mean {quoted(close[0])}?" if close else ""
    raise NoSuchTask(f"There is no task {quoted(name)}. {state.unusable or hint}".strip())


def set_paused(settings: Settings, name: str, paused: bool) -> TaskState:
    """Needs no lock, so it works while a long task is running."""
    file, now = TasksFile(settings.tasks), time.time()

    def edit(state: State) -> TaskState:
        file.apply_to(state, now)
        record = reconcile.set_paused(find(state, name), paused, now)
        state.records[record.task.name] = record
        return record

    with open_configured_store(settings) as store:
        return StateStore.read(store).change(edit)


def run_now(settings: Settings, name: str, *, lock_wait: float, wait: float | None) -> Reply:
    view = Status(settings)
    record = find(view.state, name)
    if record.broken or view.state.unusable or view.store_error:
        raise StoreError(f"{quoted(name)} can't run now. {' '.join(view.setup_problems[:3])}")
    with open_configured_store(settings) as store:
        store.wait_for_lock(lock_wait)
        job = RunnerArgs(tasks=str(settings.tasks), source=MANUAL, hit_at=time.time())
        job.manual, job.background = record.task.name, settings.background
        return launch(settings, store, job, wait if settings.background else None)


def sync_tasks_file(settings: Settings) -> None:
    """Store the tasks file's present definitions, so that a task can be undeleted later."""
    file = TasksFile(settings.tasks)
    with open_configured_store(settings) as store:
        StateStore.read(store).change(lambda state: file.apply_to(state, time.time()))


def purge(settings: Settings, name: str) -> None:
    def edit(state: State) -> None:
        if name not in state.records or state.records[name].removed is None:
            raise NoSuchTask(f"There is no deleted task {quoted(name)}.")
        del state.records[name]

    sync_tasks_file(settings)
    with open_configured_store(settings) as store:
        StateStore.read(store).change(edit)
        store.forget([name])
