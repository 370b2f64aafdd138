"""When a task is due."""

from webcron.core.schedules import Every
from webcron.core.state import State, TaskState
from webcron.queue.models import QueuedRun

MAX_EARLY = 30
CLOCK_CORRECTION = 3 * 3600


def next_due(state: State, record: TaskState, *, early: float = 0) -> float | None:
    """When the task should run next. A regular slot counts from `early` seconds before."""
    due = due_without_gap(record, early)
    return None if due is None else max(due, gap_end(state, record))


def due_without_gap(record: TaskState, early: float = 0) -> float | None:
    if record.definition.broken or not record.is_active:
        return None
    position, due = record.position, record.position.reschedule_at
    if due is None and record.task.catch_up > 1:
        due = position.retry_at  # A slot's retries end before the next slot starts.
    if due is None and (slot := record.next_slot) is not None:
        due = slot - early if position.retry_at is None else min(slot - early, position.retry_at)
    return position.retry_at if due is None else due


def gap_end(state: State, record: TaskState) -> float:
    """Until when its "min_gap" keeps it from starting."""
    gap = record.task.min_gap
    return started + gap if gap and (started := state.last_run(record).started) else 0


def requested_at(record: TaskState) -> float | None:
    """When a manual run was asked for, if that run is still to start."""
    time = record.last_run.requested_at
    if time is None or record.definition.broken or record.is_removed:
        return None
    return time


def waiting_runs(state: State, record: TaskState) -> list[QueuedRun]:
    """The first of each kind, unless the task is broken or off."""
    is_on = record.is_active and not record.definition.broken
    return state.queue.waiting.get(record.id, []) if is_on else []


def next_queued_start(state: State, record: TaskState) -> float | None:
    runs = waiting_runs(state, record) if state.queue.waiting else None
    return max(min(run.due for run in runs), gap_end(state, record)) if runs else None


def early_tolerance(record: TaskState, no_early_start: bool) -> float:
    """How early a hit may be, so that a monitor with the task's own period misses no slot."""
    schedule = record.task.schedule
    return (
        min(schedule.period / 10, MAX_EARLY)
        if isinstance(schedule, Every) and not no_early_start
        else 0
    )


def ready_at(state: State, record: TaskState, no_early_start: bool) -> float | None:
    return next_due(state, record, early=early_tolerance(record, no_early_start))


def is_due(state: State, record: TaskState, now: float, no_early_start: bool) -> bool:
    ready = ready_at(state, record, no_early_start)
    return ready is not None and ready <= now


def clock_was_corrected(record: TaskState, now: float) -> bool:
    """Whether the task's stored times lie so far ahead that they came from a wrong clock."""
    position = record.position
    newest = max(position.schedule_since, position.planned_at, record.last_run.started or 0)
    return now < newest - CLOCK_CORRECTION
