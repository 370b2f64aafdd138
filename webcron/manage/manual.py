"""Manual runs: `webcron run`, and Run now."""

import os
import time
from typing import NamedTuple

from webcron.core import chains
from webcron.core.attempts import MANUAL, HistoryEntry
from webcron.core.due import next_due
from webcron.core.state import State, TaskState
from webcron.dispatch.hits import new_caller, sync_without_hit
from webcron.dispatch.loop import POLL_EVERY
from webcron.dispatch.reply import Reply
from webcron.dispatch.waiting import WaitingLoop
from webcron.manage.control import find_task
from webcron.manage.status import Status
from webcron.settings import Settings
from webcron.store import Store, StoreError
from webcron.store.machine_folder import signal_change
from webcron.store.request_state import take_lanes
from webcron.store.state import StateStore, update_state
from webcron.tasks_file import TasksFile
from webcron.text import format_time, quoted


class Request(NamedTuple):
    extra: bool = False  # It is to take no slot, even if one is due.
    # If the person was shown a due slot: the task's `scheduled_start` at that moment, or 0.
    last_start: float | None = None
    token: str = ""  # A request with the same token as the last one is a double click.


class SlotStarted(StoreError):
    def __init__(self) -> None:
        super().__init__("A hit has started that run meanwhile, so nothing more runs.")


def _runnable_task(settings: Settings, name: str) -> TaskState:
    status = Status(settings)
    record = find_task(status.state, name)
    if record.definition.broken or status.state.file_error or status.store_error:
        causes = " ".join(status.problems(setup_only=True)[:3])
        raise StoreError(f"{quoted(name)} can't run now. {causes}")
    return record


def _request(
    settings: Settings, store: Store, name: str, request: Request, wait: float | None
) -> WaitingLoop:
    """Save the request for a manual run, and return the loop that is to start it."""
    file = TasksFile(settings.tasks)
    loop = WaitingLoop(settings, store, new_caller(settings, MANUAL, file), wait)
    loop.requests = sync_without_hit(loop.state_store, file, loop.caller)

    def edit(state: State) -> None:
        record = find_task(state, name)
        last_run, token = record.last_run, request.token
        if token and token == last_run.request_token:
            return
        if request.last_start not in (None, last_run.scheduled_start or 0):
            raise SlotStarted
        kind = "extra" if request.extra else "either" if request.last_start is None else "slot"
        state.tasks[record.task.name] = record.with_last_run(
            requested_at=time.time(),
            request=kind,
            request_token=token,
            requested_in_shell=loop.caller.in_shell,
        )

    loop.state_store.update(edit)
    signal_change(settings.store)
    return loop


def withdraw_request(settings: Settings, name: str, token: str | None = None) -> bool:
    """Returns whether a manual run was still waiting. With `token`, any other request stays."""

    def edit(state: State) -> bool:
        record = find_task(state, name, removed_too=True)
        if token not in (None, record.last_run.request_token):
            return False
        state.tasks[record.task.name] = record.with_last_run(requested_at=None, request="either")
        return record.last_run.requested_at is not None

    with settings.open_store() as store:
        return update_state(store, edit)


def run_now(settings: Settings, name: str, request: Request, timeout: float) -> Reply:
    """Run a task in this process's environment, and wait for it and its followers.

    It goes after the attempts that are under way in its lane and in its chain.
    """
    record = _runnable_task(settings, name)
    deadline = time.monotonic() + timeout
    while True:
        own = request._replace(token=os.urandom(8).hex())
        reply, first = _try_to_run(settings, record, own, deadline - time.monotonic())
        if first is None:
            return reply
        if time.monotonic() > deadline:
            raise StoreError(f"{quoted(first.task.name)} has to end first. Try again then.")
        time.sleep(2 * POLL_EVERY)  # The lanes are free, so the waker can start that step.


def _try_to_run(
    settings: Settings, record: TaskState, request: Request, timeout: float
) -> tuple[Reply, TaskState | None]:
    """Also returns the step of its chain that has kept it from starting, if any."""
    name, lane = record.task.name, record.task.lane
    with settings.open_store() as store:
        state = StateStore(store).state
        others = [state.running(one) for one in (record, *chains.relatives(state, record))]
        locks = take_lanes(store, {lane, *(one.lane for one in others if one)}, timeout)
        loop = _request(settings, store, name, request, None)
        try:
            loop.begin(lock.lane for lock in locks)
            reply = loop.finish()
        finally:
            is_left = withdraw_request(settings, name, request.token)
            signal_change(settings.store)
    return reply, chains.blocker(loop.state_store.state, record, time.time()) if is_left else None


def request_run(settings: Settings, name: str, request: Request, wait: float) -> Reply:
    """Ask for a manual run. In a busy lane it goes next."""
    task = _runnable_task(settings, name).task
    with settings.open_store() as store:
        loop = _request(settings, store, task.name, request, wait)
        loop.begin([task.lane])
        return loop.finish()


def what_it_was(status: Status, record: TaskState, entry: HistoryEntry) -> str:
    """Say which slot a manual run took, or when the next scheduled run comes after an extra one."""
    zone, due = record.task.timezone, next_due(status.state, record)
    if not entry.is_extra:
        return f"That was the run for the slot of {format_time(entry.slot, zone)}."
    if due is None:
        return "That was an extra run. None is scheduled."
    when = "the next hit" if due <= status.now else format_time(due, zone)
    return f"That was an extra run. The next scheduled one is at {when}."
