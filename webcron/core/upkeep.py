"""What time does to the state: a corrected clock, pauses that end, expired tasks."""

from webcron.core.due import clock_was_corrected
from webcron.core.pauses import end_timed_pause
from webcron.core.schedules import Schedule, is_at_most_daily, truncate_to_ms
from webcron.core.slots import day_of, plan_next_slot
from webcron.core.state import State, TaskState

KEEP_REMOVED_FOR = 30 * 86400
MAX_USED_SPANS = 20
MAX_LEFT_OUT = 31 * 86400  # Repeating slots is better than running none for longer than this.


def run_upkeep(state: State, now: float) -> list[str]:
    """Returns the ids of the tasks that were dropped, because they left the file long ago."""
    expired = []
    for name, record in list(state.tasks.items()):
        removed_at = record.definition.removed_at
        if (
            removed_at is not None
            and now - removed_at > KEEP_REMOVED_FOR
            and not state.running(record)
        ):
            expired.append(record.id)
            del state.tasks[name]
        elif clock_was_corrected(record, now):
            state.tasks[name] = _reset_future_times(record, now)
        elif record.position.paused_until:
            state.tasks[name] = end_timed_pause(record, now)
    return expired


def note_hit(state: State) -> None:
    for name, record in state.tasks.items():
        if record.position.unseen:
            state.tasks[name] = record.with_position(unseen=False)


def used_spans(record: TaskState) -> list[tuple[float, float, Schedule]]:
    """The first and last used slot of each of the task's schedules, the present one included."""
    position = record.position
    present = [(*position.used, record.schedule)] if position.used else []
    return [*position.used_before, *present][-MAX_USED_SPANS:]


def _reset_future_times(record: TaskState, now: float) -> TaskState:
    """Move the times that lie in the future back, or the task would wait until they come again."""
    position, last_run = record.position, record.last_run
    is_rare = is_at_most_daily(record.schedule)
    spans = [(first, min(last, now), s) for first, last, s in used_spans(record) if first <= now]
    series = [
        (first if last - max(first, now) <= MAX_LEFT_OUT else last, last)
        for first, last in position.run_series
    ]
    anchor = position.anchor

    def moved(time: float | None) -> float | None:
        """Keeps its distance from the last start."""
        return time and now + max(0, time - (last_run.started or time))

    record = record.with_position(
        schedule_since=now,
        anchor=anchor if not anchor or (is_rare and anchor <= now) else truncate_to_ms(now),
        retry_at=moved(position.retry_at),
        reschedule_at=moved(position.reschedule_at),
        used=None,
        used_before=spans,
        run_series=series,
        previous=None,
        edit=None,
        last_day=min(position.last_day, day_of(record, now).isoformat()),
    ).with_last_run(
        started=last_run.started and now, scheduled_start=last_run.scheduled_start and now
    )
    return plan_next_slot(record, now)
