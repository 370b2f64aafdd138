"""Manual runs, and waiting for the chains that a command has begun."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from webcron.core import chains
from webcron.core.attempts import MANUAL, QUEUE, HistoryEntry
from webcron.core.health import is_live
from webcron.core.state import State, TaskState
from webcron.dispatch.reply import Reply, args_without_hit, hand_over
from webcron.manage.control import find_task
from webcron.manage.status import Status
from webcron.runner.wakeup import lock_or_ask, occupy_lane
from webcron.settings import Settings
from webcron.store import Lock, Store, StoreError
from webcron.store.machine_folder import signal_change
from webcron.store.state import StateStore, update_state
from webcron.tasks_file import TasksFile
from webcron.text import quoted

POLL_EVERY = 0.1


def _runnable_task(settings: Settings, name: str) -> TaskState:
    status = Status(settings)
    record = find_task(status.state, name)
    if record.definition.broken or status.state.file_error or status.store_error:
        causes = " ".join(status.problems(setup_only=True)[:3])
        raise StoreError(f"{quoted(name)} can't run now. {causes}")
    return record


def _request(settings: Settings, store: Store, name: str, token: str) -> None:
    file = TasksFile(settings.tasks)

    def edit(state: State) -> None:
        file.sync(state, now := time.time())
        record = find_task(state, name)
        if not token or token != record.last_run.request_token:
            state.tasks[name] = record.with_last_run(requested_at=now, request_token=token)

    update_state(store, edit)


def withdraw_request(settings: Settings, name: str) -> bool:
    """Returns whether a manual run was still waiting."""

    def edit(state: State) -> bool:
        record = find_task(state, name, removed_too=True)
        state.tasks[record.task.name] = record.with_last_run(requested_at=None)
        return record.last_run.requested_at is not None

    with settings.open_store() as store:
        return update_state(store, edit)


def _run_pass(settings: Settings, store: Store, lock: Lock, wait: float | None) -> Reply:
    signal_change(settings.store)
    args = occupy_lane(store, lock, args_without_hit(settings, MANUAL))
    reply = hand_over(settings, store, args, wait if settings.background else None).reply
    signal_change(settings.store)
    return reply


def run_now(settings: Settings, name: str, timeout: float) -> Reply:
    """Waits for the lane and the task's chain, and then for the run's end."""
    record, deadline = _runnable_task(settings, name), time.monotonic() + timeout
    with settings.open_store() as store:
        state_store = StateStore(store)
        while other := _running_relative(state_store.state, record):
            if time.monotonic() > deadline:
                raise StoreError(f"{quoted(other)} is running. Try again when it has ended.")
            time.sleep(POLL_EVERY)
            state_store.refresh()
        [lock] = store.wait_for_locks([record.task.lane], deadline - time.monotonic())
        _request(settings, store, record.task.name, "")
        try:
            reply = _run_pass(settings, store, lock, None)
        finally:
            is_left = withdraw_request(settings, record.task.name)
        state_store.refresh()
        if is_left and (first := chains.blocker(state_store.state, record, time.time())):
            raise StoreError(f"{quoted(first.task.name)} has to end first. Try again then.")
    return wait_for_chains(settings, reply)


def _running_relative(state: State, record: TaskState) -> str | None:
    """In another lane. In the task's own, the lock tells whether an attempt is really running."""
    other = chains.blocker(state, state.by_id(record.id) or record, time.time())
    attempt = other and state.running(other)
    is_elsewhere = attempt and attempt.lane != record.task.lane and is_live(attempt, time.time())
    return other.task.name if other and is_elsewhere else None


def request_run(settings: Settings, name: str, token: str, wait: float) -> Reply | None:
    """None if the run has to wait its turn, or if `token` has asked for it already."""
    task = _runnable_task(settings, name).task
    with settings.open_store() as store:
        _request(settings, store, task.name, token)
        lock = lock_or_ask(store, task.lane, args_without_hit(settings, MANUAL))
        if lock:
            return _run_pass(settings, store, lock, wait)
    signal_change(settings.store)
    return None


def wait_for_chains(settings: Settings, reply: Reply) -> Reply:
    """For followers that another pass has taken, because it held their lane. Adds their runs."""
    leaders = [run for run in reply.runs if run.outcome == "ok" and run.source != QUEUE]
    if reply.error or not leaders:
        return reply
    with settings.open_store() as store:
        state_store = StateStore(store)
        while lane := _lane_of_next_step(state_store.state, leaders):
            # If the lane is free, its runner has just ended, or has died.
            if (lock := store.try_lock(lane)) and _run_pass(settings, store, lock, None).error:
                break
            store.disconnect()
            time.sleep(POLL_EVERY)
            state_store.refresh()
        known = {(run.task, run.started) for run in reply.runs}
        for record, since in _followers(state_store.state, leaders):
            for entry in reversed([*store.history([record.id])]):
                is_new = entry.started >= since and (record.task.name, entry.started) not in known
                if is_new and entry.slot in {run.slot for run in leaders}:
                    known.add((record.task.name, entry.started))
                    reply.runs.append(replace(entry, task=record.task.name))
    return reply


def _followers(state: State, leaders: list[HistoryEntry]) -> Iterator[tuple[TaskState, float]]:
    """Each with the start of its leader's first run."""
    for name, since in {run.task: run.started for run in reversed(leaders)}.items():
        if name in state.tasks:
            yield from ((one, since) for one in chains.descendants(state, state.tasks[name]))


def _lane_of_next_step(state: State, leaders: list[HistoryEntry]) -> str | None:
    slots, now = {run.slot for run in leaders}, time.time()
    for record, _ in () if state.file_error else _followers(state, leaders):
        if record.claim and record.claim.slot in slots:
            return record.claim.lane
        if chains.is_next_step(state, record, now) and slots & {*record.position.triggers}:
            other = chains.blocker(state, record, now) or record
            if attempt := state.running(other):
                return attempt.lane
            if chains.is_next_step(state, other, now):  # Not if it waits for a retry.
                return other.task.lane
    return None
