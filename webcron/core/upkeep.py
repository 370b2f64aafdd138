"""Repairs to the state that each pass begins with: a corrected clock, and expired tasks."""

from webcron.core.models import State, TaskState
from webcron.core.schedules import Schedule
from webcron.core.scheduling import cancel_retries, clock_was_corrected, plan_next_slot

KEEP_REMOVED_FOR = 30 * 86400
MAX_USED_SPANS = 20


def run_upkeep(state: State, now: float) -> list[str]:
    """Returns the tasks that were dropped, because they left the file long ago."""
    expired = []
    for name, record in list(state.tasks.items()):
        removed_at = record.definition.removed_at
        if removed_at is not None and now - removed_at > KEEP_REMOVED_FOR and not record.running:
            expired.append(name)
            del state.tasks[name]
        elif clock_was_corrected(record, now):
            state.tasks[name] = _follow_clock(record, now)
    return expired


def used_spans(record: TaskState) -> list[tuple[float, float, Schedule]]:
    """The first and last used slot of each of the task's schedules, the present one included."""
    position = record.position
    present = [(*position.used, record.schedule)] if position.used else []
    return [*position.used_before, *present][-MAX_USED_SPANS:]


def _follow_clock(record: TaskState, now: float) -> TaskState:
    """Forget the times that lie in the future, or the task would wait until they come again."""
    spans = [(first, min(last, now), s) for first, last, s in used_spans(record) if first <= now]
    last_run = record.last_run
    record = record.with_position(
        schedule_since=now,
        anchor=record.position.anchor and now,
        reschedule_at=None,
        used=None,
        used_before=spans,
    )
    record = record.with_failure(alerted_at=record.failure.alerted_at and now).with_last_run(
        started=last_run.started and now, scheduled_start=last_run.scheduled_start and now
    )
    return plan_next_slot(cancel_retries(record), now)
