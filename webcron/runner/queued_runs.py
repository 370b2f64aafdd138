"""A pass's runs from the queue. Each is claimed by one statement, and finished by one."""

from msgspec.structs import replace

from webcron.alerts import rules as alert_rules
from webcron.alerts.sender import Sender
from webcron.core import chains
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.due import waiting_runs
from webcron.core.state import Definition, Position, State, TaskState
from webcron.core.task import Task
from webcron.queue import rules as queue_rules
from webcron.queue.health import run_name
from webcron.queue.models import QueuedRun
from webcron.queue.table import new_token
from webcron.runner.executor import Executor, current_time
from webcron.runner.recorder import Recorder
from webcron.store.state import StateStore


class QueuedRuns:
    def __init__(
        self, state_store: StateStore, executor: Executor, recorder: Recorder, sender: Sender
    ) -> None:
        self._state_store, self._queue = state_store, state_store.store.open_queue()
        self._executor, self._recorder, self._sender = executor, recorder, sender
        self._needs_sync = False

    def run(self, seen: QueuedRun, task: Task, rules: PassRules) -> bool:
        """Returns whether it could claim the run."""
        self._state_store.flush()
        claimed = queue_rules.claimed(seen, task, new_token(), current_time(), rules)
        if not (run := self._queue.claim(seen, claimed)):
            return False
        record = self._begin(run)
        result = record and self._executor.run(record, run.running_attempt, run)
        if record and result and not result.never_began:
            self._finish(run, record.task, result, current_time(), rules)
        else:
            self._queue.finish(replace(run, state="waiting", ended=current_time()))
        self._needs_sync = True
        return record is not None

    def _begin(self, run: QueuedRun) -> TaskState | None:
        """Return the run's task, unless it was paused, moved or held up before the claim."""
        state_store = self._state_store
        state_store.refresh_tasks()
        record = state_store.state.by_id(run.task)
        if record and chains.is_in_chain(state_store.state, record):
            state_store.refresh_next_runs()
        return record if queue_rules.may_begin(state_store.state, run, current_time()) else None

    def recover(self, run: QueuedRun, now: float, rules: PassRules) -> None:
        state = self._state_store.state
        record = state.by_id(run.task) or TaskState(Definition(Task(run.task), {}), Position(now))
        result = self._recorder.result_of_dead_attempt(record, run.running_attempt, run)
        self._finish(run, record.task, result, now, rules)
        self._needs_sync = True
        self._state_store.refresh_next_runs()

    def _finish(
        self, run: QueuedRun, task: Task, result: AttemptResult, now: float, rules: PassRules
    ) -> None:
        after = queue_rules.after_outcome(run, task, result, now, rules)
        if self._state_store.state.name_for_id(run.task) in self._state_store.state.meta.followers:
            # Before the row, so that a crash in between lets no follower go on.
            self._state_store.update(lambda state: _after_leader(state, run.task, now))
        self._queue.finish(after)
        queue_rules.add_to_totals(self._state_store.state, after)
        if after.state == "failed":
            self._sender.has_work = True
        elif alert_rules.wants_report(task, result):
            attempt, name = run.running_attempt, run_name(run)
            self._state_store.update(
                lambda s: alert_rules.add_report(
                    s, s.by_id(run.task) or s.tasks[task.name], attempt, result, now, name
                )
            )

    def count_due(self) -> int:
        state = self._state_store.state
        counts = self._queue.count_due(current_time())
        records = (record for record in map(state.by_id, counts) if record)
        return sum(counts[record.id] for record in records if waiting_runs(state, record))

    def close(self) -> None:
        self._queue.delete_expired(current_time())
        if self._needs_sync:
            self._queue.sync()
        self._state_store.refresh()


def _after_leader(state: State, task_id: str, now: float) -> None:
    if leader := state.by_id(task_id):
        chains.after_leader_ran(state, leader, now)
        chains.skip_held_slots(state, leader, now)
