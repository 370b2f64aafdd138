"""The rules for runs from the queue: whose turn it is, the claim, and what follows an outcome."""

from msgspec.structs import replace

from webcron.core.claims import PassRules
from webcron.core.due import next_due, next_queued_start
from webcron.core.models import (
    FAILURES,
    QUEUE,
    AttemptResult,
    QueuedRun,
    RunningAttempt,
    State,
    Task,
)
from webcron.core.outcomes import is_final_failure, retry_time


def due_runs(state: State, lane: str, now: float) -> list[QueuedRun]:
    """The first run of each of the lane's tasks, if it may start now. The earliest first."""
    runs = []
    for run in state.queue.first_waiting.values():
        record = state.by_id(run.task)
        if record and record.task.lane == lane and not record.running:
            due = next_queued_start(state, record)
            runs += [run] if due is not None and due <= now else []
    return [] if state.file_error else sorted(runs, key=lambda run: (run.due, run.id))


def goes_first(state: State, run: QueuedRun, scheduled: list[str]) -> bool:
    """The longest overdue goes first, but a scheduled task waits for one queued run at most."""
    if not scheduled:
        return True
    first = state.tasks[scheduled[0]]
    lane, oldest = first.task.lane, next_due(first) or 0
    ends = (one.last_run.queued_end for one in state.tasks.values() if one.task.lane == lane)
    return run.due < oldest and max(ends) < oldest


def claim(state: State, run: QueuedRun, now: float, rules: PassRules) -> RunningAttempt | None:
    """Mark the task as running. Its own schedule stays as it is."""
    record = state.by_id(run.task)
    if record is None or run not in due_runs(state, rules.lane, now):
        return None
    deadline = now + min(record.task.timeout, rules.max_timeout)
    since = record.position.schedule_since
    attempt = RunningAttempt(
        run.slot, run.attempt, now, deadline, QUEUE, since, rules.lane, queue_id=run.id
    )
    state.tasks[record.task.name] = record.with_last_run(running=attempt, started=now)
    return attempt


def after_outcome(
    run: QueuedRun, task: Task, attempt: RunningAttempt, result: AttemptResult, now: float
) -> QueuedRun | None:
    """What becomes of the run. None if it leaves the queue."""
    if result.never_began:
        return replace(run, state="waiting")
    if result.outcome == "rescheduled":
        due = max(result.reschedule_at or now, now)
        return replace(run, state="waiting", slot=due, due=due, attempt=1, failed_at=None)
    if result.outcome not in FAILURES:
        return None
    message = result.message or result.outcome
    if is_final_failure(task, attempt, result):
        return replace(run, state="failed", failed_at=now, message=message)
    due = retry_time(task, attempt, result, now)
    return replace(run, state="waiting", due=due, attempt=run.attempt + 1, message=message)
