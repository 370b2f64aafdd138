"""One pass: the due tasks, one at a time, each saved before it begins and when it has ended."""

import gc
import os
import time
from contextlib import suppress

from msgspec.structs import replace

from webcron.core import alerts, health, scheduling
from webcron.core.models import (
    Alert,
    AttemptResult,
    HistoryEntry,
    RequestState,
    RunningAttempt,
    State,
    TaskState,
)
from webcron.core.schedules import truncate_to_ms
from webcron.core.text import iso, one_line, quoted
from webcron.core.upkeep import run_upkeep
from webcron.runner.attempt import Attempt, RunEnvironment
from webcron.runner.notifycheck import check_notify
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.runner.supervisor import KILL_DELAY, Supervisor
from webcron.store import StoreError
from webcron.store.requeststate import end_launch
from webcron.store.state import StateStore
from webcron.store.userstate import UserState, delete_task_data
from webcron.tasksfile import TasksFile

ALERT_TIMEOUT, FOREGROUND_ALERT_TIMEOUT = 20, 8


class Pass:
    def __init__(
        self, args: RunnerArgs, lane: str, state_store: StateStore, supervisor: Supervisor
    ) -> None:
        self._args, self._lane, self._supervisor = args, lane, supervisor
        self._state_store, self._store = state_store, state_store.store
        self._began, self._attempts = time.monotonic(), 0
        self._environment = RunEnvironment(args, state_store.state.options)
        self.requests = RequestState()
        self.error: str | None = None
        self._can_record = True
        self.alert_timeout = ALERT_TIMEOUT if args.background else FOREGROUND_ALERT_TIMEOUT

    def run(self) -> list[Alert]:
        """Returns the alerts to deliver once the lock is free."""
        self._prepare()
        gc.freeze()  # Or a collection in a task would copy every page that it shares with us.
        gc.enable()
        if self._args.manual:
            self._run_task(self._args.manual)
        else:
            self._run_due_tasks()
        self.requests = end_launch(self._store, self._lane, self.error)
        due_alerts = self._state_store.update(self._claim_alerts)
        self._state_store.compact()
        return due_alerts

    def _prepare(self) -> None:
        file = TasksFile(self._environment.tasks_path)

        def edit(state: State) -> tuple[list[str], list[HistoryEntry]]:
            expired = run_upkeep(state, time.time())
            file.sync(state, self._args.hit_at)
            return expired, scheduling.finish_abandoned(state, self._lane, _now())

        expired, interrupted = self._state_store.update(edit)
        for name in expired:
            delete_task_data(self._store, self._state_store.state.meta.store_id, name)
        for entry in interrupted:
            self._publish(entry)

    def _claim_alerts(self, state: State) -> list[Alert]:
        check_notify(state, os.environ)
        if self._args.manual:
            return []
        now = time.time()
        alerts.queue_due(
            state, health.assess(state, self.requests, self._args.host_problems, now), now
        )
        return alerts.claim_due(state, now, self.alert_timeout + KILL_DELAY)

    def _run_due_tasks(self) -> None:
        considered: set[str] = set()
        pending = 0
        # Hits that came during the pass were answered "busy", so it also takes what fell due since.
        while due := [
            name
            for name in scheduling.due_tasks(self._state_store.state, _now())
            if name not in considered
        ]:
            considered.update(due)
            pending += len(due)
            self._report(Progress(pending=pending))
            for name in due:
                if self._may_start(name):
                    pending -= 1
                    self._report(Progress(pending=pending))
                    self._run_task(name)

    def _may_start(self, name: str) -> bool:
        state = self._state_store.state
        if name not in state.tasks or self._supervisor.shutting_down or not self._can_record:
            return False
        if not self._attempts:
            return True
        budget_left = state.options.budget - (time.monotonic() - self._began)
        fits = scheduling.fits_budget(state.tasks[name].task, budget_left, self._args.background)
        return fits and not self._args.one_task

    def _run_task(self, name: str) -> None:
        update = self._state_store.update
        before, claimed = self._claim(name)
        if isinstance(claimed, HistoryEntry):
            self._publish(claimed)
        elif before and claimed:
            result = self._run_attempt(name)
            if result.never_began:
                update(lambda state: scheduling.release(state, before, claimed))
                self.error = (
                    f"Task {quoted(name)} could not start, and keeps its slot: {result.message}."
                )
            else:
                self._publish(update(lambda s: scheduling.finish(s, name, claimed, result, _now())))

    def _claim(self, name: str) -> tuple[TaskState | None, RunningAttempt | HistoryEntry | None]:
        """Also returns the task's state from before the claim."""
        before: TaskState | None = None
        claimed: RunningAttempt | HistoryEntry | None = None

        def edit(state: State) -> None:
            nonlocal before, claimed
            # When a database's reply is lost, a write that succeeded can look like a conflict.
            record = state.tasks.get(name)
            if not (claimed and record and record.running == claimed):
                source, background = self._args.source, self._args.background
                before = record
                claimed = scheduling.claim(state, name, _now(), source, background=background)

        self._state_store.update(edit)
        return before, claimed

    def _run_attempt(self, name: str) -> AttemptResult:
        if not self._attempts:
            end_launch(self._store, self._lane)
        self._attempts += 1
        state = self._state_store.state
        # A pause or an edit during this pass can bring in a newer file, with other secrets.
        if self._environment.options != state.options:
            self._environment = RunEnvironment(self._args, state.options)
        user_state = UserState(self._store, state.meta.store_id)
        return Attempt(state.tasks[name], self._environment, user_state).run(self._supervisor)

    def _publish(self, entry: HistoryEntry) -> None:
        try:
            self._store.add_history(entry)
        except StoreError as error:
            self.error, self._can_record = str(error), False  # Alerts still go out.
        missed = f", {entry.missed} missed" if entry.missed else ""
        line = one_line(
            f"[{iso(entry.started // 1)}] {entry.task}: {entry.outcome} in {entry.seconds:.2f}s "
            f"(slot {iso(entry.slot)}, attempt {entry.attempt}{missed}) {entry.message}".rstrip()
        )
        with suppress(StoreError):
            self._store.log(line)
        if self._args.server_log:
            with suppress(OSError):
                os.write(self._args.server_log, f"{line}\n".encode())
        self._report(Progress(run=replace(entry, message="", output="")))

    def _report(self, progress: Progress) -> None:
        # After a page hit the worker reads the pipe only at later hits, so it could fill up.
        if self._args.request is None:
            progress.send()


def _now() -> float:
    return truncate_to_ms(time.time())
