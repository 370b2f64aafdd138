"""One lane's pass: its due tasks, one at a time, each saved before it begins and when it ends."""

import gc
import math
import os
import time
from contextlib import suppress

from msgspec.structs import replace

from webcron.core import scheduling
from webcron.core.models import AttemptResult, HistoryEntry, RunningAttempt, State, TaskState
from webcron.core.schedules import truncate_to_ms
from webcron.core.scheduling import PassRules
from webcron.core.text import iso, one_line, quoted
from webcron.runner.attempt import Attempt, RunEnvironment
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.runner.sender import Sender
from webcron.runner.supervisor import Supervisor
from webcron.store import StoreError
from webcron.store.requeststate import end_launch
from webcron.store.state import StateStore
from webcron.store.userstate import UserState

START_ALLOWANCE = 1.2  # With background off, this much of a slow start is not taken off the budget.


class Pass:
    def __init__(
        self,
        args: RunnerArgs,
        lane: str,
        state_store: StateStore,
        supervisor: Supervisor,
        sender: Sender,
    ) -> None:
        self._args, self._lane, self._supervisor, self._sender = args, lane, supervisor, sender
        self._state_store, self._store = state_store, state_store.store
        self._began, self._attempts = time.monotonic(), 0
        self._environment = RunEnvironment(args, state_store.state.options)
        self._can_record = True
        self.error: str | None = None

    def run(self) -> None:
        for entry in self._state_store.update(
            lambda state: scheduling.finish_abandoned(state, self._lane, _now())
        ):
            self._publish(entry)
        gc.freeze()  # Or a collection in a task would copy every page that it shares with us.
        gc.enable()
        if self._args.manual:
            self._run_task(self._args.manual)
        else:
            self._run_due_tasks()

    def _budget_left(self) -> float:
        spent = time.monotonic() - self._began
        if not self._args.background:
            since_hit = time.time() - self._args.hit_at - START_ALLOWANCE
            spent = max(spent if self._attempts else 0, since_hit)
        return self._state_store.state.options.budget - spent

    def _rules(self) -> PassRules:
        args, options = self._args, self._state_store.state.options
        # The first task always starts. After a very slow start it still gets half the budget.
        limit = max(self._budget_left(), 0 if self._attempts else options.budget / 2)
        exact = args.allows_timer and options.stay_awake > 0
        return PassRules(
            args.source, self._lane, math.inf if args.background else round(limit, 3), exact
        )

    def _run_due_tasks(self) -> None:
        """Each task runs once, but for a backlog, which gets one slot in each round."""
        done: set[str] = set()
        pending: set[str] = set()
        began = _now()
        # Hits that came during the pass were answered "busy", so it also takes what fell due since.
        while due := [
            name
            for name in scheduling.due_tasks(self._state_store.state, _now(), self._rules())
            if name not in done
        ]:
            done.update(due)
            pending.update(due)
            self._report(Progress(pending=len(pending)))
            for name in due:
                if self._may_start(name):
                    pending.remove(name)
                    self._report(Progress(pending=len(pending)))
                    record = self._run_task(name) and self._state_store.state.tasks.get(name)
                    if record and scheduling.has_backlog(record, began):
                        done.remove(name)

    def _may_start(self, name: str) -> bool:
        state = self._state_store.state
        if name not in state.tasks or self._supervisor.shutting_down or not self._can_record:
            return False
        if not self._attempts:
            return True
        task, budget, args = state.tasks[name].task, state.options.budget, self._args
        fits = scheduling.fits_budget(task, budget, self._budget_left(), args.background)
        return fits and not args.one_task

    def _run_task(self, name: str) -> bool:
        """Returns whether the task has moved on in its schedule."""
        self._sender.send_beside_pass(self._supervisor)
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
                return False
            self._publish(
                update(lambda state: scheduling.finish(state, name, claimed, result, _now()))
            )
        return claimed is not None

    def _claim(self, name: str) -> tuple[TaskState | None, RunningAttempt | HistoryEntry | None]:
        """Also returns the task's state from before the claim."""
        before: TaskState | None = None
        claimed: RunningAttempt | HistoryEntry | None = None

        def edit(state: State) -> None:
            nonlocal before, claimed
            # When a database's reply is lost, a write that succeeded can look like a conflict.
            record = state.tasks.get(name)
            if not (claimed and record and record.running == claimed):
                before, claimed = record, scheduling.claim(state, name, _now(), self._rules())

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
            replace(progress, lane=self._lane).send()


def _now() -> float:
    return truncate_to_ms(time.time())
