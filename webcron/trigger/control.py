"""What a person can do to a task, from the command line or the dashboard."""

import time
from difflib import get_close_matches

from webcron.core import changes
from webcron.core.reading.tasks import name_of
from webcron.core.records import MANUAL, Record, State
from webcron.core.text import quoted
from webcron.runner.messages import Job
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.store.ledger import Ledger
from webcron.store.tasksfile import TasksFile
from webcron.trigger.launch import Reply, launch
from webcron.trigger.view import View, store_of


class NoSuchTask(Exception):
    pass


def find(state: State, name: str, *, removed_too: bool = False) -> Record:
    known = {n: r for n, r in state.records.items() if removed_too or r.removed is None}
    if record := known.get(name_of({"name": name}) or ""):
        return record
    close = get_close_matches(name, known, n=1)
    hint = f"Did you mean {quoted(close[0])}?" if close else ""
    raise NoSuchTask(f"There is no task {quoted(name)}. {state.unusable or hint}".strip())


def set_paused(settings: Settings, name: str, paused: bool) -> Record:
    """Needs no lock, so it works while a long task is running."""
    file, now = TasksFile(settings.tasks), time.time()

    def edit(state: State) -> Record:
        file.apply_to(state, now)
        record = changes.set_paused(find(state, name), paused, now)
        state.records[record.task.name] = record
        return record

    with store_of(settings) as store:
        return Ledger.read(store).change(edit)


def run_now(settings: Settings, name: str, *, lock_wait: float, wait: float | None) -> Reply:
    view = View(settings)
    record = find(view.state, name)
    if record.broken or view.state.unusable or view.store_error:
        raise StoreError(f"{quoted(name)} can't run now. {' '.join(view.setup_problems[:3])}")
    with store_of(settings) as store:
        store.wait_for_lock(lock_wait)
        job = Job(tasks=str(settings.tasks), source=MANUAL, hit_at=time.time())
        job.manual, job.background = record.task.name, settings.background
        return launch(settings, store, job, wait if settings.background else None)


def take_in(settings: Settings) -> None:
    """Store the tasks file's present definitions, so that a task can be undeleted later."""
    file = TasksFile(settings.tasks)
    with store_of(settings) as store:
        Ledger.read(store).change(lambda state: file.apply_to(state, time.time()))


def purge(settings: Settings, name: str) -> None:
    def edit(state: State) -> None:
        if name not in state.records or state.records[name].removed is None:
            raise NoSuchTask(f"There is no deleted task {quoted(name)}.")
        del state.records[name]

    take_in(settings)
    with store_of(settings) as store:
        Ledger.read(store).change(edit)
        store.forget([name])
