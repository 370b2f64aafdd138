"""The end of an attempt: what follows from its outcome."""

from webcron.core import alerts
from webcron.core.chains import trigger_followers
from webcron.core.models import (
    FAILURES,
    MANUAL,
    QUEUE,
    AttemptResult,
    HistoryEntry,
    RunningAttempt,
    State,
    Task,
    TaskState,
)
from webcron.core.slots import cancel_retries

MAX_RETRY_DELAY = 366 * 86400
STOPPED = AttemptResult("stopped", "it was stopped by hand")
INTERRUPTED = AttemptResult(
    "interrupted", "nobody saw its end: the machine or webcron's runner stopped"
)


def finish(
    state: State, name: str, attempt: RunningAttempt, result: AttemptResult, now: float
) -> None:
    """Apply an attempt's outcome, and queue the alert that it calls for."""
    record = state.tasks.get(name)
    if record and record.running == attempt:
        is_final = is_final_failure(record.task, attempt, result)
        record = record.with_last_run(running=None, outcome=result.outcome, seconds=result.seconds)
        if attempt.source == QUEUE:  # Its retry or failure is kept in the queue.
            record = record.with_last_run(queued_end=now)
            if result.outcome == "ok":
                record = record.with_last_run(success=attempt.started).with_failure(message=None)
        elif is_final:
            record = record.with_failure(message=result.message or result.outcome, attempts=0)
        else:
            record = _after_outcome(record, attempt, result, now)
        state.tasks[name] = alerts.after_attempt(state, record, attempt, result, is_final, now)
        if result.outcome == "ok" and attempt.source != QUEUE:
            trigger_followers(state, name, attempt.slot, now)


def history_entry(name: str, attempt: RunningAttempt, result: AttemptResult) -> HistoryEntry:
    start = (name, attempt.slot, attempt.attempt, attempt.started, result.seconds)
    return HistoryEntry(
        *start, result.outcome, result.message, result.output, attempt.source, attempt.missed
    )


def is_final_failure(task: Task, attempt: RunningAttempt, result: AttemptResult) -> bool:
    has_failed = result.outcome in FAILURES and attempt.source != MANUAL
    return has_failed and (result.gave_up or attempt.attempt > task.retries)


def _after_outcome(
    record: TaskState, attempt: RunningAttempt, result: AttemptResult, now: float
) -> TaskState:
    """For every outcome but a final failure."""
    if result.outcome == "ok":
        record = record.with_last_run(success=attempt.started)
        return cancel_retries(record).with_failure(message=None)
    if attempt.source == MANUAL:
        return record
    if result.outcome == "stopped":
        return cancel_retries(record)
    # A pause or a schedule edit during the attempt overrides its retry or its Reschedule.
    overridden = not record.is_active or record.position.schedule_since != attempt.schedule_since
    if result.outcome == "rescheduled":
        due = None if overridden else max(result.reschedule_at or now, now)
        return record.with_failure(message=None, attempts=0).with_position(reschedule_at=due)
    if overridden:
        return record
    retry_at = retry_time(record.task, attempt, result, now)
    return record.with_failure(attempts=attempt.attempt).with_position(retry_at=retry_at)


def retry_time(task: Task, attempt: RunningAttempt, result: AttemptResult, now: float) -> float:
    # An interruption is found at the next hit, which can be long after it happened.
    ended = min(now, attempt.deadline) if result.outcome == "interrupted" else now
    delay = task.retry_delay * task.retry_backoff ** (attempt.attempt - 1)
    return ended + min(delay, MAX_RETRY_DELAY)
