"""A pass's runs from the queue.

The claim is in the state, and the run is in the queue's table, so one transaction can't cover
both. The claim is saved first and cleared last, and `recover` completes what a crash leaves.
"""

from msgspec.structs import replace

from webcron.core import claims, queueing
from webcron.core.models import QUEUE, AttemptResult, QueuedRun, RunningAttempt, TaskState
from webcron.core.outcomes import INTERRUPTED
from webcron.runner.loop import Pass, current_time


class QueuePass(Pass):
    def run(self) -> None:
        self._queue, self._tried = self.state_store.store.open_queue(), set[int]()
        self._queue.delete_expired(current_time())
        self._taken = {run.id: run for run in self._queue.running()}
        for run in list(self._taken.values()):
            record = self.state_store.state.by_id(run.task)
            # Its claim is gone if state.json was replaced while it ran.
            if record and record.task.lane == self.lane and not record.running:
                attempt = RunningAttempt(run.slot, run.attempt, 0, 0, QUEUE, 0, queue_id=run.id)
                self.finish(record, attempt, INTERRUPTED)
        super().run()

    def take_queue_turn(self, scheduled: list[str]) -> bool:
        """Run one from the queue, unless the `scheduled` tasks go first. Returns whether it did."""
        state = self.state_store.state
        # A run that is due again after its attempt waits for another pass.
        runs = queueing.due_runs(state, self.lane, current_time())
        runs = [run for run in runs if run.id not in self._tried]
        if not runs or not queueing.goes_first(state, runs[0], scheduled):
            return False
        run = next((run for run in runs if self.may_start(state.name_for_id(run.task))), None)
        self.has_queued_runs_left = run is None
        if run is None:
            self.report_pending(len(runs))
            return False
        self._run_queued(run)
        return True

    def _run_queued(self, run: QueuedRun) -> None:
        state_store = self.state_store
        name = state_store.state.name_for_id(run.task)
        before, attempt = self.claim(
            name, lambda state: queueing.claim(state, run, current_time(), self.rules())
        )
        if not (before and isinstance(attempt, RunningAttempt)):
            state_store.refresh_queue()
        elif self._queue.take(run, attempt.started):
            self._tried.add(run.id)
            self._taken[run.id] = replace(run, started=attempt.started)
            self.finish(before, attempt, self.run_attempt(before, attempt, run.args))
        else:
            state_store.update(lambda state: claims.release(state, before, attempt))
            state_store.refresh_queue()

    def recover(self, record: TaskState, attempt: RunningAttempt) -> None:
        was_not_taken = attempt.queue_id is not None and attempt.queue_id not in self._taken
        if was_not_taken and self.recorded_result(record, attempt) is None:
            self.state_store.update(
                lambda s: claims.release(s, record.with_last_run(running=None), attempt)
            )
        else:
            super().recover(record, attempt)

    def finish(self, before: TaskState, attempt: RunningAttempt, result: AttemptResult) -> None:
        if run := self._taken.pop(attempt.queue_id or 0, None):
            self._queue.finish(
                run, queueing.after_outcome(run, before.task, attempt, result, current_time())
            )
            self.state_store.refresh_queue()
        super().finish(before, attempt, result)
