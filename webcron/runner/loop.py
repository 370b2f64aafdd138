"""One lane's pass: its due tasks, one at a time, each saved before it begins and when it ends."""

import gc
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from webcron.attempt.environment import RunEnvironment
from webcron.attempt.execute import Attempt
from webcron.attempt.processgroup import ProcessGroup
from webcron.attempt.supervisor import Supervisor
from webcron.core import chains, claims, outcomes
from webcron.core.claims import PassRules
from webcron.core.due import requested_at
from webcron.core.models import (
    MANUAL,
    AttemptResult,
    HistoryEntry,
    RunningAttempt,
    State,
    TaskState,
)
from webcron.core.outcomes import INTERRUPTED, STOPPED, history_entry
from webcron.core.schedules import truncate_to_ms
from webcron.core.text import quoted
from webcron.core.turns import due_tasks, fits_budget, has_backlog
from webcron.delivery.sender import Sender
from webcron.runner.log import log_line, log_text
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.store import StoreError, live
from webcron.store.local import task_signal
from webcron.store.requeststate import end_launch
from webcron.store.state import StateStore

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
        self._args, self.lane, self._supervisor, self._sender = args, lane, supervisor, sender
        self.state_store, self._store = state_store, state_store.store
        self._began, self._attempts = time.monotonic(), 0
        self._environment = RunEnvironment(
            args.tasks, state_store.state.options, background=args.background
        )
        self._task_signal = task_signal(os.environ["WEBCRON_STORE"])
        self._can_record = True
        self._left_out: set[str] = set()  # Due tasks that this pass can't start.
        self._pending = 0
        self.error: str | None = None
        self.has_followers_left = self.has_queued_runs_left = False

    def take_queue_turn(self, scheduled: list[str]) -> bool:
        """`QueuePass` overrides this, for a store that has a queue."""
        return False

    def run(self) -> None:
        for record in list(self.state_store.state.tasks.values()):
            if record.running and record.running.lane == self.lane:
                self.recover(record, record.running)
        gc.freeze()  # What we have loaded so far is not garbage, so a collection can skip it.
        gc.enable()
        if self._args.manual:
            self._run_task(self._args.manual, MANUAL)
        else:
            self._run_due_tasks()
        self.state_store.flush()

    def recorded_result(self, record: TaskState, attempt: RunningAttempt) -> AttemptResult | None:
        """The history is written before the state, so it can hold what a dead runner saw."""
        for entry in self._store.history([record.id], 1):
            if entry.started == attempt.started:
                return AttemptResult(entry.outcome, entry.message, entry.output, entry.seconds)
        return None

    def recover(self, record: TaskState, attempt: RunningAttempt) -> None:
        """We hold the lane's lock, so whoever made this claim is gone."""
        result = self.recorded_result(record, attempt)
        if result is None:
            was_stopped = live.is_stop_requested(self._store, attempt)
            result = STOPPED if was_stopped else INTERRUPTED
            result = replace(result, output=live.read_output(self._store, attempt))
            self._publish(record, history_entry(record.task.name, attempt, result))
        self.finish(record, attempt, result)

    def _is_first(self) -> bool:
        """With background off, a follower in another lane is not the first task of its hit."""
        return not self._attempts and (self._args.background or not self._args.followers_only)

    def _budget_left(self) -> float:
        spent = time.monotonic() - self._began
        if not self._args.background:
            since_hit = time.time() - self._args.hit_at - START_ALLOWANCE
            spent = max(0 if self._is_first() else spent, since_hit)
        return self.state_store.state.options.budget - spent

    def rules(self) -> PassRules:
        args, options = self._args, self.state_store.state.options
        # The first task always starts. After a very slow start it still gets half the budget.
        limit = max(self._budget_left(), options.budget / 2 if self._is_first() else 0)
        no_early_start = args.allows_timer and options.stay_awake > 0
        return PassRules(
            args.source, self.lane, math.inf if args.background else round(limit, 3), no_early_start
        )

    def _run_due_tasks(self) -> None:
        """In rounds: each due task once, then one run from the queue.

        A task gets a further turn if it has a backlog, or if a queued run has come in between.
        """
        done: set[str] = set()
        began = current_time()
        while True:
            self._run_requested()
            state = self.state_store.state
            # Hits during the pass were answered "busy", so it also takes what has fallen due since.
            due = [
                name
                for name in due_tasks(state, current_time(), self.rules())
                if name not in self._left_out
                and (name not in done or has_backlog(state.tasks[name], began))
                and (state.tasks[name].position.triggers or not self._args.followers_only)
            ]
            if not self._args.followers_only and self.take_queue_turn(due):
                done.clear()
                continue
            if not due:
                return
            for index, name in enumerate(due):
                if not self.may_start(name):
                    self._pending += 1
                    self._left_out.add(name)
                    continue
                self.report_pending(len(due) - index - 1)
                if not self._run_task(name, self._args.source):
                    self._left_out.add(name)
            done.update(due)
            self.report_pending(0)
            self.state_store.refresh_queue()

    def _run_requested(self) -> None:
        """Manual runs that found this lane busy."""
        for name, record in list(self.state_store.state.tasks.items()):
            if requested_at(record) is None:
                continue
            is_ours = record.task.lane == self.lane and name not in self._left_out
            if is_ours and self.may_start(name) and not self._run_task(name, MANUAL):
                self._left_out.add(name)

    def may_start(self, name: str) -> bool:
        state = self.state_store.state
        if name not in state.tasks or self._supervisor.shutting_down or not self._can_record:
            return False
        if self._is_first():
            return True
        task, budget, args = state.tasks[name].task, state.options.budget, self._args
        fits = fits_budget(task, budget, self._budget_left(), args.background)
        return fits and not args.one_task

    def _run_task(self, name: str, source: str) -> bool:
        """Returns whether the task has moved on in its schedule."""
        before, claimed = self.claim(
            name,
            lambda s: claims.claim(s, name, current_time(), replace(self.rules(), source=source)),
        )
        if before and isinstance(claimed, HistoryEntry):
            self._publish(before, claimed)
        elif before and isinstance(claimed, RunningAttempt):
            result = self.run_attempt(before, claimed)
            self.finish(before, claimed, result)
            if result.outcome == "ok":
                self._start_followers(self.state_store.state.name_for_id(before.id))
            return not result.never_began
        return claimed is not None

    def finish(self, before: TaskState, attempt: RunningAttempt, result: AttemptResult) -> None:
        def edit(state: State) -> None:
            if result.never_began:
                claims.release(state, before, attempt)
            else:
                outcomes.finish(
                    state, state.name_for_id(before.id), attempt, result, current_time()
                )

        # The next write follows at once. After a crash, `recover` finds a success in the history.
        if result.outcome == "ok" and self._can_record:
            self.state_store.defer(edit)
        else:
            self.state_store.update(edit)

    def _start_followers(self, name: str) -> None:
        """Those of this lane get their turn in this pass, unless it is for a manual run."""
        lanes = {one.task.lane for one in chains.followers(self.state_store.state, name)}
        if self._args.manual:
            self.has_followers_left = bool(lanes)
        elif lanes - {self.lane} and self._budget_left() > 0 and not self._args.one_task:
            from webcron.runner.followup import start_runner

            self.state_store.flush()  # The new runner has to see that the followers are due.
            start_runner(self._args, [], followers_only=True)

    def _start_lanes_for_queued_runs(self) -> None:
        """A task leaves this to its runner, because a runner must not inherit its environment."""
        with suppress(OSError):
            os.unlink(self._task_signal)
            if len({record.task.lane for record in self.state_store.state.tasks.values()}) > 1:
                from webcron.runner.followup import start_runner

                start_runner(self._args, [])

    def claim(
        self, name: str, rule: Callable[[State], RunningAttempt | HistoryEntry | None]
    ) -> tuple[TaskState | None, RunningAttempt | HistoryEntry | None]:
        """Also returns the task's state from before the claim."""
        self._sender.send_beside_pass(self._supervisor)
        before: TaskState | None = None
        claimed: RunningAttempt | HistoryEntry | None = None

        def edit(state: State) -> None:
            nonlocal before, claimed
            # When a database's reply is lost, a write that succeeded can look like a conflict.
            record = state.tasks.get(name)
            if not (claimed and record and record.running == claimed):
                before, claimed = record, rule(state)

        self.state_store.update(edit)
        return before, claimed

    def run_attempt(
        self, record: TaskState, claim: RunningAttempt, queued_args: str | None = None
    ) -> AttemptResult:
        if not self._attempts:
            end_launch(self._store, self.lane)
        self._attempts += 1
        state = self.state_store.state
        # A pause or an edit during this pass can bring in a newer file, with other secrets.
        if self._environment.options != state.options:
            self._environment = RunEnvironment(
                self._args.tasks, state.options, background=self._args.background
            )
        attempt = Attempt(
            state.by_id(record.id) or record,
            self._environment,
            self._store,
            state.meta.store_id,
            queued_args,
        )

        def on_heartbeat(group: ProcessGroup) -> None:
            attempt.exchange_with_store(group, self._store)
            self._start_lanes_for_queued_runs()

        self._supervisor.on_heartbeat = on_heartbeat
        result = attempt.run(self._supervisor)
        self._supervisor.on_heartbeat = lambda _: None
        if result.never_began:
            name = quoted(record.task.name)
            self.error = f"Task {name} could not start, and keeps its slot: {result.message}."
        else:
            self._publish(record, history_entry(record.task.name, claim, result))
        self._start_lanes_for_queued_runs()
        return result

    def _publish(self, record: TaskState, entry: HistoryEntry) -> None:
        line = log_line(entry)
        try:
            self._store.add_history(replace(entry, task=record.id))
        except StoreError as error:
            self.error, self._can_record = str(error), False  # Alerts still go out.
        with suppress(StoreError):
            self._store.log(line)
        progress = Progress(run=replace(entry, message="", output=""), log=log_text(entry, line))
        if self._args.server_log:
            with suppress(OSError):
                os.write(self._args.server_log, progress.log.encode())
            progress.log = ""
        self._report(progress)

    def report_pending(self, further: int) -> None:
        self._report(Progress(pending=self._pending + further))

    def _report(self, progress: Progress) -> None:
        # After a page hit the worker reads the pipe only at later hits, so it could fill up.
        if self._args.request is None:
            replace(progress, lane=self.lane).send()


def current_time() -> float:
    return truncate_to_ms(time.time())
