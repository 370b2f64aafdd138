"""A task's place in its schedule: which slot runs next, and which are used."""

from webcron.core import schedules
from webcron.core.due import early_tolerance
from webcron.core.state import TaskState

MAX_SERIES = 8


def is_too_late(record: TaskState, slot: float, now: float) -> bool:
    on_schedule = record.position.retry_at is None and record.position.reschedule_at is None
    return on_schedule and record.task.max_late is not None and now - slot > record.task.max_late


def slot_to_run(record: TaskState, now: float, no_early_start: bool) -> float:
    """The slot of a task that is due."""
    position = record.position
    if position.reschedule_at is not None:
        return position.reschedule_at
    first, limit = record.next_slot, now + early_tolerance(record, no_early_start)
    if first is None or first > limit or (record.task.catch_up > 1 and position.retry_at):
        assert position.slot is not None, "only a retry is due without a new slot"
        return position.slot
    if position.triggers:
        return position.triggers[0]
    if record.task.until:
        now, limit = min(now, record.task.until), min(limit, record.task.until)
    if record.task.catch_up > 1:
        # Of the slots from before webcron knew the schedule, only the last one runs.
        first = schedules.latest_slot(record.schedule, first, min(position.schedule_since, limit))
        last = schedules.latest_slot(record.schedule, first, now)
        return schedules.oldest_of_last(record.schedule, first, last, record.task.catch_up)
    # A single overdue slot goes before one that is within the early tolerance. Otherwise a
    # pinger that jitters around the edge of the tolerance would keep missing the first.
    only_one_overdue = position.used and schedules.latest_slot(record.schedule, first, now) == first
    if only_one_overdue and not is_too_late(record, first, now):
        return first
    slot = schedules.latest_slot(record.schedule, first, limit)
    for series_first, series_last in sorted(position.run_series, reverse=True):
        if first < series_first <= slot <= series_last:
            slot = schedules.latest_slot(record.schedule, first, series_first - 1)
    return slot


def count_unrun(record: TaskState, end: float, *, not_before: float = 0) -> int:
    """The slots before `end` that were never run. Those from before the schedule don't count."""
    position = record.position
    if position.next_slot is None:
        return 0
    first = max(position.next_slot, schedules.truncate_to_ms(position.schedule_since), not_before)
    return schedules.count_slots(
        record.schedule, first, min(end, (record.task.until or end) + 0.001)
    )


def unused_slot_after(record: TaskState, moment: float) -> float | None:
    """The first slot after `moment`, and after every slot that this task has used."""
    ends = [span[1] for span in (record.position.used, *record.position.used_before) if span]
    slot = record.schedule.after(max([moment, *ends]))
    for first, last in sorted(record.position.run_series):
        slot = record.schedule.after(last) if slot and first <= slot <= last else slot
    return slot


def plan_next_slot(record: TaskState, now: float) -> TaskState:
    slot = now if record.position.triggers else unused_slot_after(record, now)
    return record.with_position(next_slot=slot, planned_at=now)


def use_slot(record: TaskState, slot: float, now: float) -> TaskState:
    catches_up = record.task.catch_up > 1
    if catches_up and (record.position.reschedule_at or record.position.retry_at):
        return record.with_position(slot=slot, retry_at=None, reschedule_at=None)
    if isinstance(record.schedule, schedules.After):
        triggers = [one for one in record.position.triggers if one != slot]
        return record.with_position(
            slot=slot,
            triggers=triggers,
            next_slot=now if triggers else None,
            retry_at=None,
            reschedule_at=None,
        )
    first, last = record.position.used or (slot, slot)
    used = (min(first, slot), max(last, slot))
    record = record.with_position(slot=slot, used=used, retry_at=None, reschedule_at=None)
    series = record.position.run_series
    if schedules.is_at_most_daily(record.schedule) and not any(a <= slot <= b for a, b in series):
        continues = series and record.schedule.after(series[-1][1]) == slot
        series = [*series[:-1], (series[-1][0], slot)] if continues else [*series, (slot, slot)]
    record = record.with_position(run_series=series[-MAX_SERIES:], planned_at=now)
    return record.with_position(next_slot=unused_slot_after(record, slot if catches_up else now))


def cancel_retries(record: TaskState) -> TaskState:
    return record.with_failure(attempts=0, retry_cause="").with_position(retry_at=None)


def format_missed(count: int) -> str:
    return f"{count:,}{' or more' * (count >= schedules.MAX_COUNT)} missed slot{'s' * (count != 1)}"
