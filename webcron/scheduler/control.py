"""What a person can do to a task, from the command line or the dashboard."""

import time
from contextlib import suppress
from difflib import get_close_matches

from webcron.core import reconcile
from webcron.core.models import MANUAL, State, TaskState
from webcron.core.text import quoted
from webcron.runner import awake
from webcron.scheduler.launch import Reply, RunnerProcess, hand_over, runner_args
from webcron.scheduler.status import Status
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.store.local import local_path, signal_change
from webcron.store.state import update_state
from webcron.store.userstate import delete_task_data
from webcron.tasksfile import TasksFile
from webcron.tasksfile.parse import name_of

TRIAL_TIMEOUT = 20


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
    folder = local_path(settings.store)
    # The timer exits when nothing is due in its span. A runner starts it again if needed.
    with suppress(OSError, StoreError):
        if settings.allows_timer and not settings.is_in_own_task and awake.needs_timer(folder):
            RunnerProcess(settings, runner_args(settings, "timer")).close()


def run_now(settings: Settings, name: str, *, lock_timeout: float, wait: float | None) -> Reply:
    status = Status(settings)
    record = find_task(status.state, name)
    if record.definition.broken or status.state.file_error or status.store_error:
        causes = " ".join(status.problems(setup_only=True)[:3])
        raise StoreError(f"{quoted(name)} can't run now. {causes}")
    with settings.open_store() as store:
        lock = store.wait_for_lock(record.task.lane, lock_timeout)
        args = runner_args(settings, MANUAL, lock=lock, manual=record.task.name)
        reply = hand_over(settings, store, args, wait if settings.background else None).reply
    signal_change(settings.store)
    return reply


def sync_tasks_file(settings: Settings) -> None:
    """Store the tasks file's present definitions, so that a task can be undeleted later."""
    file = TasksFile(settings.tasks)
    with settings.open_store() as store:
        update_state(store, lambda state: file.sync(state, time.time()))


def purge(settings: Settings, name: str) -> None:
    file = TasksFile(settings.tasks)

    def edit(state: State) -> str:
        file.sync(state, time.time())
        if name not in state.tasks or not state.tasks[name].is_removed:
            raise NoSuchTask(f"There is no deleted task {quoted(name)}.")
        del state.tasks[name]
        return state.meta.store_id

    with settings.open_store() as store:
        delete_task_data(store, update_state(store, edit), name)


def send_trial_alert(settings: Settings) -> list[tuple[str, str]]:
    """For each URL: its label, and why the alert didn't arrive, if it didn't."""
    from webcron.runner.notify import NO_ANSWER, Destination, destinations, send

    def try_one(target: Destination) -> tuple[str, str]:
        text = ("webcron: test", "Alerts from webcron reach you here.")
        if target.service is not None and send(target.service, *text, True, TRIAL_TIMEOUT):
            return target.label, ""
        return target.label, target.error or NO_ANSWER

    state = Status(settings).state
    if not state.options.notify:
        raise StoreError(state.file_error or 'The tasks file has no "notify" URL: add one.')
    return [*map(try_one, destinations(state.options.notify, settings.read_variables()))]
