"""One lane's pass: its turns, one at a time, within the budget."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from webcron.alerts.sender import Sender
from webcron.attempt.supervisor import Supervisor
from webcron.core import chains, claims, outcomes
from webcron.core.attempts import MANUAL, AttemptResult, HistoryEntry, RunningAttempt
from webcron.core.claims import PassRules
from webcron.core.schedules import truncate_to_ms
from webcron.core.state import State, TaskState
from webcron.core.turns import Turn, fits_budget, next_round
from webcron.runner.executor import Executor, current_time
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.runner.recorder import Recorder
from webcron.runner.waker import Waker, scheduled_source
from webcron.runner.wakeup import must_stand_down
from webcron.store.base import QueueError
from webcron.store.request_state import read_request_state
from webcron.store.state import StateStore
from webcron.text import quoted

if TYPE_CHECKING:
    from webcron.runner.queued_runs import QueuedRuns

START_ALLOWANCE = 1.2  # With background off, this much of a slow start is not taken off the budget.
MAX_IDLE_ROUNDS = 20
RECENT_RUNS = 10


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
        self._began = time.monotonic()
        self._wanted_at, self._source = min(args.wanted_at, time.time()), args.source
        self._recorder = Recorder(self._store, args, lane)
        self._executor = Executor(args, state_store, supervisor, self._recorder)
        self.waker = Waker(args, state_store, self._rules())
        self._left_out: set[tuple[bool, str]] = set()  # The turns that this pass can't take.
        self._pending = 0
        self._stands_down = False

    @property
    def error(self) -> str | None:
        return self._recorder.error or self._executor.error

    @cached_property
    def _queued(self) -> "QueuedRuns":
        from webcron.runner.queued_runs import QueuedRuns

        return QueuedRuns(self._state_store, self._executor, self._recorder, self._sender)

    def run(self) -> None:
        self._recover()
        gc.freeze()  # What we have loaded so far is not garbage, so a collection can skip it.
        gc.enable()
        with self._using_queue():
            self._report_queued()
        self._read_requests()
        idle_rounds = 0
        while idle_rounds < MAX_IDLE_ROUNDS and (turns := self._next_round()):
            idle_rounds = 0 if self._take_round(turns) else idle_rounds + 1
        if idle_rounds == MAX_IDLE_ROUNDS:
            self._executor.error = (
                f"Task {quoted(turns[0].name)} is due, but its start can't be saved."
            )
        self._state_store.flush()
        self._executor.idle_processes.end_all()
        self._recorder.report(Progress(pending=self._pending))
        if self._store.has_queue() and not self._state_store.state.queue.error:
            with self._using_queue():
                self._queued.close()
                self._report_queued()

    @contextmanager
    def _using_queue(self) -> Iterator[None]:
        """Scheduled tasks go on beside a queue that has turned out to be damaged."""
        try:
            yield
        except QueueError as error:
            self._executor.error = f"No queued run can start. {error}"
            self._left_out |= {(True, name) for name in self._state_store.state.tasks}

    def _recover(self) -> None:
        """We hold the lane's lock, so whoever made a claim in it is gone."""
        state = self._state_store.state
        # As of the hit, so that a retry which is due at once belongs to this pass.
        now = truncate_to_ms(self._wanted_at or time.time())
        for record in list(state.tasks.values()):
            if record.claim and record.claim.lane == self._lane:
                result = self._recorder.result_of_dead_attempt(record, record.claim)
                self._finish(record, record.claim, result, now)
                self.waker.ran.add(record.id)
        for run in list(state.queue.running.values()):
            if run.lane == self._lane:
                with self._using_queue():
                    self._queued.recover(run, now, self._rules())
                self.waker.ran.add(run.task)

    def _read_requests(self) -> None:
        requests = read_request_state(self._store)
        self._stands_down = must_stand_down(self._args, requests, self._lane)
        request = requests.lanes.get(self._lane)
        if request and self._wanted_at < request.wanted_at <= time.time():
            self._wanted_at, self._source = request.wanted_at, request.source

    def _rules(self) -> PassRules:
        args, options = self._args, self._state_store.state.options
        # The first task always starts. After a very slow start it still gets half the budget.
        limit = max(self._budget_left(), options.budget / 2 if self._is_first() else 0)
        max_timeout = math.inf if args.background else round(limit, 3)
        no_early_start = args.may_detach and options.stay_awake > 0
        return PassRules(self._source, self._lane, max_timeout, no_early_start, self._wanted_at)

    def _is_first(self) -> bool:
        """With background off, a runner that goes on with a chain has no first task of its own."""
        return not self._executor.attempts and (
            self._args.background or not self._args.is_follow_up
        )

    def _budget_left(self) -> float:
        spent = time.monotonic() - self._began
        if not self._args.background:
            since_event = time.time() - self._args.event_at - START_ALLOWANCE
            spent = max(0 if self._is_first() else spent, since_event)
        return self._state_store.state.options.budget - spent

    def _next_round(self) -> list[Turn]:
        if self._stands_down:
            return []
        turns = next_round(self._state_store.state, current_time(), self._rules())
        return [turn for turn in turns if (bool(turn.run), turn.name) not in self._left_out]

    def _take_round(self, turns: list[Turn]) -> bool:
        """Returns whether the pass has moved on."""
        has_moved_on, later = False, sum(not turn.run for turn in turns)
        for turn in turns:
            later -= not turn.run
            record = self._state_store.state.tasks.get(turn.name)
            if record and not self._may_start(turn, record):
                self._left_out.add((bool(turn.run), turn.name))
                self._pending += not turn.run
                has_moved_on = True
            elif record:
                self._recorder.report(Progress(pending=self._pending + later))
                has_moved_on |= self._take(turn, record)
                if turn.run or chains.is_in_chain(self._state_store.state, record):
                    break
        if not self._state_store.refresh_tasks():
            self._state_store.refresh_next_runs()
        return has_moved_on

    def _may_start(self, turn: Turn, record: TaskState) -> bool:
        if self._stands_down or self._supervisor.shutting_down or self._recorder.error:
            return False
        if record.id in self._executor.unstartable:
            return False
        if self._is_first():
            return True
        return not self._args.has_waiting_visitor and fits_budget(
            turn,
            record.task,
            self._state_store.state.options.budget,
            self._budget_left(),
            background=self._args.background,
            longest_recent_run=lambda: max(
                (entry.seconds for entry in self._store.history([record.id], RECENT_RUNS)),
                default=None,
            ),
        )

    def _take(self, turn: Turn, record: TaskState) -> bool:
        """Returns whether it could claim the turn."""
        self._sender.send_beside_pass(self._supervisor)
        self._executor.on_heartbeat = self.waker.during_pass
        if turn.run:
            is_claimed = False
            with self._using_queue():
                is_claimed = self._queued.run(turn.run, record.task, self._rules())
        else:
            source = MANUAL if turn.kind == "manual" else scheduled_source(self._source)
            is_claimed = self._run_task(turn.name, source)
        self._read_requests()
        if is_claimed:
            self.waker.after_attempt(record)
        return is_claimed

    def _run_task(self, name: str, source: str) -> bool:
        before: TaskState | None = None
        claimed: RunningAttempt | HistoryEntry | None = None

        def claim(state: State) -> None:
            nonlocal before, claimed
            # When a database's reply is lost, a write that succeeded can look like a conflict.
            record, rules = state.tasks.get(name), replace(self._rules(), source=source)
            if not (claimed and record and record.claim == claimed):
                before, claimed = record, claims.claim(state, name, current_time(), rules)

        self._state_store.update(claim)
        if before and isinstance(claimed, HistoryEntry):
            self._recorder.add(before.id, claimed)
        elif before and isinstance(claimed, RunningAttempt):
            if self._has_lost_to_queued_run(before):
                self._release(before, claimed)
                return False
            result = self._executor.run(before, claimed)
            if result.never_began:
                self._release(before, claimed)
            else:
                self._finish(before, claimed, result, current_time())
        return claimed is not None

    def _has_lost_to_queued_run(self, record: TaskState) -> bool:
        """Another lane may have claimed one of its chain since we read the queue."""
        state = self._state_store.state
        if not chains.is_in_chain(state, record):
            return False
        self._state_store.refresh_next_runs()
        return any(map(state.running, chains.relatives(state, record)))

    def _release(self, before: TaskState, attempt: RunningAttempt) -> None:
        self._state_store.update(lambda state: claims.release(state, before, attempt))

    def _finish(
        self, record: TaskState, attempt: RunningAttempt, result: AttemptResult, now: float
    ) -> None:
        def finish(state: State) -> None:
            outcomes.finish(state, state.name_for_id(record.id), attempt, result, now)

        # The next write follows at once. After a crash, `_recover` finds a success in the history.
        if result.outcome == "ok" and not self._recorder.error:
            self._state_store.defer(finish)
        else:
            self._state_store.update(finish)

    def _report_queued(self) -> None:
        has_any = self._state_store.state.queue.waiting
        self._recorder.report(Progress(queued=self._queued.count_due() if has_any else 0))
