"""When a task is due."""

from webcron.core.models import State, TaskState
from webcron.core.schedules import Every

MAX_EARLY = 30
CLOCK_CORRECTION = 3 * 3600


def next_due(record: TaskState, *, early: float = 0) -> float | None:
    """When the task should run next. A regular slot counts from `early` seconds before."""
    if record.definition.broken or not record.is_active:
        return None
    position, due = record.position, record.position.reschedule_at
    if due is None and record.task.catch_up > 1:
        due = position.retry_at  # A slot's retries end before the next slot starts.
    if due is None:
        slot = None if record.next_slot is None else record.next_slot - early
        due = min((time for time in (slot, position.retry_at) if time is not None), default=None)
    return None if due is None else _after_min_gap(record, due)


def _after_min_gap(record: TaskState, due: float) -> float:
    gap, started = record.task.min_gap, record.last_run.started
    return max(due, started + gap) if gap and started is not None else due


def requested_at(record: TaskState) -> float | None:
    """When Run now was pressed, if that run is still to start."""
    time = record.last_run.requested_at
    if time is None or record.definition.broken or record.is_removed or record.running:
        return None
    return time


def next_queued_start(state: State, record: TaskState) -> float | None:
    """When the task's first run in the queue may start."""
    run = state.queue.first_waiting.get(record.id)
    if run is None or record.definition.broken or not record.is_active:
        return None
    return _after_min_gap(record, run.due)


def early_tolerance(record: TaskState, no_early_start: bool) -> float:
    """How early a hit may be, so that a pinger with the task's own period misses no slot."""
    schedule = record.task.schedule
    return (
        min(schedule.period / 10, MAX_EARLY)
        if isinstance(schedule, Every) and not no_early_start
        else 0
    )


def ready_at(record: TaskState, no_early_start: bool) -> float | None:
    return (
        None if record.running else next_due(record, early=early_tolerance(record, no_early_start))
    )


def is_due(record: TaskState, now: float, no_early_start: bool) -> bool:
    ready = ready_at(record, no_early_start)
    return ready is not None and ready <= now


def clock_was_corrected(record: TaskState, now: float) -> bool:
    """Whether the task's stored times lie so far ahead that they came from a wrong clock."""
    position = record.position
    newest = max(position.schedule_since, position.planned_at, record.last_run.started or 0)
    return now < newest - CLOCK_CORRECTION
