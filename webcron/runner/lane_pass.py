"""One lane's pass: its turns, one at a time, within the budget."""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from webcron.alerts.sender import Sender
from webcron.attempt.environment import env_file_has_changed
from webcron.attempt.supervisor import Supervisor
from webcron.core import chains, claims, deploys, fates, lanes, outcomes
from webcron.core.attempts import MANUAL, TIMER, AttemptResult, HistoryEntry, RunningAttempt
from webcron.core.claims import RECENT_RUNS, PassRules
from webcron.core.due import is_due
from webcron.core.request_state import RequestState
from webcron.core.schedules import truncate_to_ms
from webcron.core.state import State, TaskState
from webcron.core.turns import Turn, fits_budget
from webcron.runner.executor import Executor, current_time
from webcron.runner.protocol import Progress, RunnerArgs, caller_is_listening, is_in_place
from webcron.runner.recorder import Recorder
from webcron.store.base import QueueError, StoreError
from webcron.store.request_state import read_request_state
from webcron.store.state import StateStore
from webcron.tasks_file import TasksFile
from webcron.text import quoted

if TYPE_CHECKING:
    from webcron.runner.queued_runs import QueuedRuns

START_ALLOWANCE = 1.2  # With background off, this much of a slow start is not taken off the budget.
MAX_IDLE_ROUNDS = 20
CHECK_OTHER_LANES_EVERY = 0.5


class Pass:
    def __init__(
        self, args: RunnerArgs, state_store: StateStore, supervisor: Supervisor, sender: Sender
    ) -> None:
        self._args, self._caller, self._lane = args, args.caller, args.lock.lane
        self._supervisor, self._sender = supervisor, sender
        self._state_store, self._store = state_store, state_store.store
        self._began = self._checked_other_lanes = time.monotonic()
        self._recorder = Recorder(state_store, args.caller.server_log)
        self._executor = Executor(args.caller, state_store, supervisor, self._recorder)
        if len({record.task.lane for record in state_store.state.tasks.values()}) > 1:
            self._executor.on_heartbeat = self._check_other_lanes
        self._left_out: set[tuple[bool, str]] = set()  # The turns that this pass can't take.
        self._pending, self._has_run_scheduled = 0, False
        self._read_requests()
        self._first_hit = self._requests.hit

    @property
    def served(self) -> float:
        """The hit for which this pass had its whole budget, or 0 if it has left that to another."""
        is_done = lanes.serves(self._caller, self._first_hit) and not self._gives_way
        return self._first_hit.wanted_at if is_done else 0

    @property
    def error(self) -> str | None:
        return self._recorder.error or self._executor.error

    @cached_property
    def _queued(self) -> "QueuedRuns":
        from webcron.runner.queued_runs import QueuedRuns

        return QueuedRuns(self._state_store, self._executor, self._recorder, self._sender)

    def run(self) -> None:
        self._mark_lost_zones()
        self._recover()
        gc.freeze()  # What we have loaded so far is not garbage, so a collection can skip it.
        gc.enable()
        with self._using_queue():
            self._report_queued()
        idle_rounds = 0
        while idle_rounds < MAX_IDLE_ROUNDS and (turns := self._next_round()):
            idle_rounds = 0 if self._take_round(turns) else idle_rounds + 1
        if idle_rounds == MAX_IDLE_ROUNDS:
            name = quoted(turns[0].name)
            self._executor.error = f"Task {name} is due, but its start can't be saved."
        self._state_store.flush()
        self._recorder.retry_unwritten()  # The state is saved, so the store works again.
        self._executor.idle_processes.end_all()
        Progress(pending=self._pending).send()
        if self._store.has_queue() and not self._state_store.state.queue.error:
            with self._using_queue():
                self._queued.close()
                self._report_queued()

    def leave_rest_to_waker(self) -> None:
        """If work is left, make sure that the waker is alive. A caller that listens does that."""
        caller, now = self._caller, time.time()
        if not caller.may_detach or self._supervisor.shutting_down or caller_is_listening():
            return
        self._state_store.refresh()
        state, requests = self._state_store.state, read_request_state(self._store)
        has_work = lanes.needs_waker(
            state, requests, caller, now, [lock.lane for lock in self._store.locks]
        )
        if (has_work or state.options.stay_awake) and not self._is_outdated(requests):
            from webcron.settings import Settings
            from webcron.spawn import waker

            if has_work or now < waker.awake_until(Settings(caller.tasks)):
                waker.notify(Settings(caller.tasks), caller)

    def _check_other_lanes(self) -> None:
        """Look for followers, and for runs that a task has queued, while this pass goes on."""
        if time.monotonic() - self._checked_other_lanes >= CHECK_OTHER_LANES_EVERY:
            self._checked_other_lanes = time.monotonic()
            with suppress(StoreError):  # The pass's next write meets the same error.
                self._state_store.flush()
                self.leave_rest_to_waker()

    @contextmanager
    def _using_queue(self) -> Iterator[None]:
        """Scheduled tasks go on beside a queue that has turned out to be damaged."""
        try:
            yield
        except QueueError as error:
            self._executor.error = f"No queued run can start. {error}"
            self._left_out |= {(True, name) for name in self._state_store.state.tasks}

    def _mark_lost_zones(self) -> None:
        """The worker that synced the file may still have a zone in memory that the host dropped."""
        if self._state_store.state.tasks_with_lost_zone() and not self._gives_way:
            file = TasksFile(self._caller.tasks)
            self._state_store.update(lambda state: file.sync(state, time.time()))

    def _recover(self) -> None:
        """Finish the lane's claims. We hold its lock, so whoever made them is gone."""
        state = self._state_store.state
        # As of the call, so that a retry which is due at once belongs to this pass.
        now = truncate_to_ms(self._caller.called_at)
        for record in list(state.tasks.values()):
            if record.claim and record.claim.lane == self._lane:
                result = self._recorder.result_of_dead_attempt(record, record.claim)
                self._finish(record, record.claim, result, now)
        for run in list(state.queue.running.values()):
            if run.lane == self._lane:
                with self._using_queue():
                    self._queued.recover(run, now, self._rules())

    def _read_requests(self) -> None:
        self._requests = requests = read_request_state(self._store)
        is_reserved = lanes.is_reserved(self._lane, requests, time.time())
        self._gives_way = is_reserved or self._is_outdated(requests)

    def _is_outdated(self, requests: RequestState) -> bool:
        caller = self._caller
        return deploys.is_replaced(requests, caller, time.time()) or not is_in_place(caller)

    def _rules(self) -> PassRules:
        state = self._state_store.state
        rules = lanes.pass_rules(self._lane, state, self._requests.hit, self._caller)
        # The first task always starts. After a very slow start it still gets half the budget.
        limit = max(self._budget_left(), state.options.budget / 2 if self._is_first() else 0)
        return rules if self._caller.background else replace(rules, max_timeout=round(limit, 3))

    def _is_first(self) -> bool:
        """Whether nothing has run on its budget. With background off, a hit's passes share one."""
        has_own_budget = self._caller.background or not self._args.is_continuation
        return has_own_budget and not self._executor.attempts

    def _budget_left(self) -> float:
        spent = time.monotonic() - self._began
        if not self._caller.background:
            since_call = time.time() - self._caller.called_at - START_ALLOWANCE
            spent = max(0 if self._is_first() else spent, since_call)
        return self._state_store.state.options.budget - spent

    def _next_round(self) -> list[Turn]:
        if self._gives_way:
            return []
        state, now = self._state_store.state, current_time()
        turns = lanes.turns_in(self._lane, state, self._requests, self._caller, now)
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
                Progress(pending=self._pending + later).send()
                has_moved_on |= self._take(turn, record)
                is_in_chain = chains.is_in_chain(self._state_store.state, record)
                if turn.run or is_in_chain or not lanes.serves(self._caller, self._requests.hit):
                    break
        if not self._state_store.refresh_tasks():
            self._state_store.refresh_next_runs()
        return has_moved_on

    def _may_start(self, turn: Turn, record: TaskState) -> bool:
        if self._gives_way or self._supervisor.shutting_down or self._recorder.error:
            return False
        if record.id in self._executor.unstartable:
            return False
        # The queue goes on without a hit, so it must not use up a scheduled task's only turn.
        is_first_scheduled = turn.kind == "scheduled" and not self._has_run_scheduled
        if self._is_first() or (is_first_scheduled and self._caller.background):
            return True
        if turn.run and self._has_outdated_variables():
            return False
        return not self._caller.has_waiting_visitor and fits_budget(
            turn,
            record.task,
            self._state_store.state.options.budget,
            self._budget_left(),
            background=self._caller.background,
            longest_recent_run=lambda: max(
                (entry.seconds for entry in self._store.history([record.id], RECENT_RUNS)),
                default=None,
            ),
        )

    def _has_outdated_variables(self) -> bool:
        """Whether the queue needs a new pass: .env has changed, or a server has queued a run."""
        caller = self._caller
        if not caller.may_detach:
            return False
        if caller.in_shell:
            from webcron.spawn import waker

            if waker.was_called_by_server(os.environ["WEBCRON_STORE"], caller.called_at):
                return True
        return env_file_has_changed(caller)

    def _take(self, turn: Turn, record: TaskState) -> bool:
        """Returns whether it could claim the turn."""
        self._sender.send_beside_pass(self._supervisor)
        if turn.run:
            is_claimed = False
            with self._using_queue():
                is_claimed = self._queued.run(turn.run, record.task, self._rules())
        else:
            is_claimed = self._run_task(turn.name, self._source_of(turn, record))
            self._has_run_scheduled = True
        self._read_requests()
        self._executor.on_heartbeat()
        return is_claimed

    def _source_of(self, turn: Turn, record: TaskState) -> str:
        hit, state = self._requests.hit, self._state_store.state
        is_between_hits = hit.wanted_at > hit.at and not is_due(state, record, hit.at, True)
        return MANUAL if turn.kind == "manual" else TIMER if is_between_hits else hit.source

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
        if before is None or claimed is None:
            return False
        record, attempt = self._record_skips(before), claimed
        if isinstance(attempt, HistoryEntry):
            self._recorder.add(record.id, attempt)
            self._record_skips(self._state_store.state.by_id(record.id) or record)
            return True
        has_lost = self._has_lost_to_queued_run(record)
        result = None if has_lost else self._executor.run(record, attempt)
        if result is None or result.never_began:
            self._state_store.update(lambda state: claims.undo(state, record, attempt))
        else:
            self._finish(record, attempt, result, current_time())
        return not has_lost

    def _record_skips(self, record: TaskState) -> TaskState:
        """Move the task's skips to its history, which only the holder of its lane writes.

        Call it after a claim. Until then a skip can grow, or be taken back with its edit.
        """
        if not (record.position.skips and self._recorder.add_skips(record)):
            return record
        self._state_store.defer(lambda state: fates.forget_recorded(state, record))
        return record.with_position(skips=[], previous=None)

    def _has_lost_to_queued_run(self, record: TaskState) -> bool:
        """Another lane may have claimed one of its chain since we read the queue."""
        state = self._state_store.state
        if not chains.is_in_chain(state, record):
            return False
        self._state_store.refresh_next_runs()
        return any(map(state.running, chains.relatives(state, record)))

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
        Progress(queued=self._queued.count_due() if has_any else 0).send()
