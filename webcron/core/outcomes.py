"""The end of an attempt: what follows from its outcome."""

from webcron.alerts import rules as alert_rules
from webcron.core.attempts import FAILURES, AttemptResult, HistoryEntry, RunningAttempt
from webcron.core.chains import after_leader_ran, trigger_followers
from webcron.core.slots import cancel_retries
from webcron.core.state import State, TaskState
from webcron.core.task import Task
from webcron.queue.models import LEFT_OUT, QueuedRun, is_large
from webcron.text import last_line

MAX_RETRY_DELAY = 366 * 86400
STOPPED = AttemptResult("stopped", "it was stopped by hand")
INTERRUPTED = AttemptResult(
    "interrupted", "nobody saw its end: the machine or webcron's runner stopped"
)


def finish(
    state: State, name: str, attempt: RunningAttempt, result: AttemptResult, now: float
) -> None:
    """Apply a scheduled or manual attempt's outcome, and add the alert that it calls for."""
    record = state.tasks.get(name)
    if record and record.claim == attempt:
        is_final = is_final_failure(record.task, attempt, result)
        record = record.with_last_run(
            running=None, outcome=result.outcome, seconds=result.seconds, ended=now
        )
        if result.outcome in FAILURES:
            record = record.with_last_run(failed=attempt.started)
        if is_final:
            message = result.message or result.outcome
            record = cancel_retries(record).with_failure(
                message=message, last_line=last_line(result.output, message), excerpt=result.excerpt
            )
        else:
            record = _after_outcome(record, attempt, result, now)
        state.tasks[name] = alert_rules.after_attempt(state, record, attempt, result, is_final, now)
        after_leader_ran(state, record, now)
        if result.outcome == "ok":
            trigger_followers(state, name, attempt.slot, now)


_RESULT_FIELDS = [
    name for name in AttemptResult.__struct_fields__ if name not in ("never_began", "report")
]


def history_entry(
    name: str, attempt: RunningAttempt, result: AttemptResult, run: QueuedRun | None = None
) -> HistoryEntry:
    fields = {field: getattr(result, field) for field in _RESULT_FIELDS}
    if run:
        args = LEFT_OUT if is_large(run.args) else run.args
        fields |= {"key": run.key, "args": args, "label": run.label}
    else:
        fields["value"] = None  # Only a queued run has a result to recover.
    fields |= {"source": attempt.source, "missed": attempt.missed, "days": attempt.days}
    fields["takes_slot"] = attempt.takes_slot
    return HistoryEntry(name, attempt.slot, attempt.attempt, attempt.started, **fields)


def result_in(entry: HistoryEntry) -> AttemptResult:
    return AttemptResult(**{field: getattr(entry, field) for field in _RESULT_FIELDS})


def is_final_failure(task: Task, attempt: RunningAttempt, result: AttemptResult) -> bool:
    has_failed = result.outcome in FAILURES and not attempt.is_extra
    return has_failed and (result.gave_up or attempt.attempt > task.retries)


def _after_outcome(
    record: TaskState, attempt: RunningAttempt, result: AttemptResult, now: float
) -> TaskState:
    """For every outcome but a final failure."""
    if result.outcome == "ok":
        record = record.with_last_run(success=attempt.started)
        return cancel_retries(record).with_failure(message=None)
    if attempt.is_extra:
        return record
    if result.outcome == "stopped":
        return cancel_retries(record)
    if result.outcome == "rescheduled":
        due = max(result.reschedule_at or now, now)
        return record.with_failure(message=None, attempts=0).with_position(reschedule_at=due)
    retry_at = retry_time(record.task, attempt, result, now)
    cause = result.message or result.outcome
    return record.with_failure(attempts=attempt.attempt, retry_cause=cause).with_position(
        retry_at=retry_at
    )


def retry_time(task: Task, attempt: RunningAttempt, result: AttemptResult, now: float) -> float:
    # An interruption is found at the next hit, which can be long after it happened.
    ended = min(now, attempt.deadline) if result.outcome == "interrupted" else now
    delay = task.retry_delay * task.retry_backoff ** (attempt.attempt - 1)
    return ended + min(delay, MAX_RETRY_DELAY)
