"""One pass: the due tasks, one at a time, each saved before it begins and when it has ended."""

import gc
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from webcron.core import alerts, reconcile, scheduling
from webcron.core.models import (
    MANUAL,
    Alert,
    AttemptResult,
    HistoryEntry,
    RunningAttempt,
    State,
    TaskState,
)
from webcron.core.schedules import truncated
from webcron.core.text import format_duration, iso, one_line
from webcron.runner.attempt import Attempt, RunEnvironment
from webcron.runner.protocol import Progress, Ran, RunnerArgs
from webcron.runner.supervisor import KILL_DELAY, Supervisor
from webcron.store import Store, StoreError
from webcron.store.state import StateStore
from webcron.tasksfile import TasksFile

UNSEEN_END = AttemptResult(
    "interrupted", "nobody saw its end: the machine or webcron's runner stopped"
)
ALERT_SECONDS, ALERT_SECONDS_WHILE_A_HIT_WAITS = 20, 8


class Pass:
    def __init__(
        self,
        job: RunnerArgs,
        store: Store,
        supervisor: Supervisor,
        report: Callable[[Progress], None],
    ) -> None:
        self._job, self._store, self._supervisor, self._report = job, store, supervisor, report
        self._began = time.monotonic()
        self._attempts = 0
        self.state_store = StateStore.read(store)
        self.error: str | None = None
        self._surroundings = RunEnvironment(self._tasks.parent, self.state_store.state.options)
        self.alert_seconds = ALERT_SECONDS if job.background else ALERT_SECONDS_WHILE_A_HIT_WAITS

    def run(self) -> list[Alert]:
        """Returns the alerts to deliver once the lock is free."""
        self._store.forget(self.state_store.change(partial(self._catch_up, TasksFile(self._tasks))))
        state = self.state_store.state
        for name, record in state.records.items():
            # We hold the lock, so whoever made this claim is gone.
            if record.running:
                self._finish(name, record.running, UNSEEN_END, None)
        gc.freeze()  # Or a collection in a task would copy all pages that it shares with us.
        gc.enable()
        if self._job.manual:
            self._take(self._job.manual)
        elif not state.unusable:
            self._take_due()
        return self.state_store.change(self._wrap_up)

    @property
    def _tasks(self) -> Path:
        return Path(self._job.tasks)

    def _catch_up(self, file: TasksFile, state: State) -> list[str]:
        expired = reconcile.tidy(state, time.time())
        file.apply_to(state, self._job.hit_at)
        return expired

    def _wrap_up(self, state: State) -> list[Alert]:
        now = state.meta.last_pass = time.time()
        if self._job.manual:
            return []
        alerts.about_problems(state, state.meta.problems + self._job.host_problems, now)
        delivery = len(state.options.notify) * (self.alert_seconds + KILL_DELAY)
        return alerts.take_due(state, now, delivery)

    def _take_due(self) -> None:
        considered: set[str] = set()
        pending = 0
        # Hits that came meanwhile were told "busy", so what fell due meanwhile is ours too.
        while queue := [
            n for n in scheduling.due_tasks(self.state_store.state, _now()) if n not in considered
        ]:
            considered.update(queue)
            pending += len(queue)
            self._report(Progress(pending=pending))
            for name in queue:
                if self._has_room_for(self.state_store.state.records.get(name)):
                    pending -= 1
                    self._report(Progress(pending=pending))
                    self._take(name)

    def _has_room_for(self, record: TaskState | None) -> bool:
        if record is None or self._supervisor.stopping or self.error:
            return False
        if not self._attempts:
            return True
        left = self.state_store.state.options.budget - (time.monotonic() - self._began)
        return scheduling.fits(record.task, left, self._job.background) and not self._job.one_task

    def _take(self, name: str) -> None:
        started = self.state_store.change(partial(self._claim, name))
        if isinstance(started, HistoryEntry):
            self._publish(started)
        elif started:
            self._attempts += 1
            # A pause or an edit beside this pass can bring in a newer file, with other secrets.
            if self._surroundings.options != self.state_store.state.options:
                self._surroundings = RunEnvironment(
                    self._tasks.parent, self.state_store.state.options
                )
            attempt = Attempt(self.state_store.state, name, started, self._surroundings)
            ending = attempt.run(self._supervisor, lambda: self.state_store.change(attempt.keep))
            self._finish(name, started, ending, attempt)

    def _claim(self, name: str, state: State) -> RunningAttempt | HistoryEntry | None:
        """The claim of an attempt, the entry of a skipped slot, or neither if it was paused."""
        record, now, source = state.records.get(name), _now(), self._job.source
        if record is None or record.broken or record.removed is not None:
            return None
        if source != MANUAL:
            if not scheduling.is_due(record, now):
                return None
            if scheduling.too_late(record, slot := scheduling.slot_to_run(record, now), now):
                state.records[name] = scheduling.skip(record, slot, now)
                why = f"{format_duration(round(now - slot), 2)} late, which is more than max_late"
                return HistoryEntry(name, slot, 1, now, 0, "skipped", why, "", source)
        timeout = scheduling.time_limit(record.task, state.options.budget, self._job.background)
        record = state.records[name] = scheduling.start(record, now, timeout, source)
        return record.running

    def _finish(
        self, name: str, claim: RunningAttempt, ending: AttemptResult, attempt: Attempt | None
    ) -> None:
        def edit(state: State) -> None:
            if attempt:
                attempt.keep(state)
            if (record := state.records.get(name)) and record.running == claim:
                now = _now()
                record = scheduling.finish(record, claim, ending, now)
                state.records[name] = alerts.about_attempt(state, record, claim, ending, now)

        self.state_store.change(edit)
        start = (name, claim.slot, claim.attempt, claim.started, ending.seconds)
        self._publish(
            HistoryEntry(*start, ending.outcome, ending.message, ending.output, claim.source)
        )

    def _publish(self, entry: HistoryEntry) -> None:
        try:
            self._store.record(entry)
        except StoreError as error:
            self.error = str(error)  # No further task starts, but alerts still go out.
        line = one_line(
            f"[{iso(entry.started // 1)}] {entry.task}: {entry.outcome} in {entry.seconds:.2f}s "
            f"(slot {iso(entry.slot)}, attempt {entry.attempt}) {entry.message}".rstrip()
        )
        with suppress(StoreError):
            self._store.log(line)
        if self._job.server_log:
            with suppress(OSError):
                os.write(self._job.server_log, f"{line}\n".encode())
        self._report(Progress(ran=Ran(entry.task, entry.outcome, entry.seconds)))


def _now() -> float:
    return truncated(time.time())
