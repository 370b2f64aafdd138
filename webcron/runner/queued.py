"""A pass's runs from the queue.

The claim is in the state, and the run is in the queue's table, so one transaction can't cover
both. The claim is saved first and cleared last, and `_recover` completes what a crash leaves.
"""

from msgspec.structs import replace

from webcron.core import queueing, scheduling
from webcron.core.models import QUEUE, QueuedRun, RunningAttempt
from webcron.runner.loop import Pass, current_time


class QueuePass(Pass):
    def run(self) -> None:
        self._tried: set[int] = set()
        self._recover()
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
        self.state_store.refresh_queue()
        return True

    def _run_queued(self, run: QueuedRun) -> None:
        state_store = self.state_store
        name = state_store.state.name_for_id(run.task)
        before, attempt = self.claim(
            name, lambda state: queueing.claim(state, run, current_time(), self.rules())
        )
        if not (before and isinstance(attempt, RunningAttempt)):
            return
        queue = state_store.store.open_queue()
        if not queue.take(run, attempt.started):
            state_store.update(lambda state: scheduling.release(state, before, attempt))
            return
        self._tried.add(run.id)
        taken = replace(run, started=attempt.started)
        result = self.run_attempt(before, run.args)
        queue.finish(
            taken, queueing.after_outcome(taken, before.task, attempt, result, current_time())
        )
        self.finish(before, attempt, result)

    def _recover(self) -> None:
        """We hold the lane's lock, so whoever was running one of its runs is gone."""
        state_store, lane = self.state_store, self.lane
        queue, now = state_store.store.open_queue(), current_time()
        queue.delete_expired(now)
        interrupted = set()
        for run in queue.running():
            record = state_store.state.by_id(run.task)
            if record and (record.running or record.task).lane == lane:
                attempt = record.running or RunningAttempt(run.slot, run.attempt, 0, 0, QUEUE, 0)
                queue.finish(
                    run,
                    queueing.after_outcome(run, record.task, attempt, scheduling.INTERRUPTED, now),
                )
                interrupted.add(run.id)
        state_store.update(lambda state: queueing.drop_claims(state, lane, interrupted))
        state_store.refresh_queue()
