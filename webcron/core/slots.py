"""A task's place in its schedule: which slot runs next, and which are used."""

from datetime import date

from webcron.core import schedules
from webcron.core.due import early_tolerance
from webcron.core.state import TaskState
from webcron.text import local_time

MAX_SERIES = 8


def is_too_late(record: TaskState, slot: float, now: float) -> bool:
    on_schedule = record.position.retry_at is None and record.position.reschedule_at is None
    is_late = record.task.max_late is not None and now - slot > record.task.max_late
    return on_schedule and is_late and record.last_run.requested_at is None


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
        first = min(_first_due(record, first), schedules.latest_slot(record.slots, first, limit))
        last = schedules.latest_slot(record.slots, first, now)
        return schedules.oldest_of_last(record.slots, first, last, record.task.catch_up)
    # A single overdue slot goes before one that is within the early tolerance. Otherwise a
    # monitor that jitters around the edge of the tolerance would keep missing the first.
    only_one_overdue = position.used and schedules.latest_slot(record.slots, first, now) == first
    if only_one_overdue and not is_too_late(record, first, now):
        return first
    slot = schedules.latest_slot(record.slots, first, limit)
    for series_first, series_last in sorted(position.run_series, reverse=True):
        if first < series_first <= slot <= series_last:
            slot = schedules.latest_slot(record.slots, first, series_first - 1)
    return slot


def unrun_slots(record: TaskState, end: float) -> list[float]:
    """Return the slots before `end` that have neither run nor been passed over."""
    position = record.position
    if isinstance(record.schedule, schedules.After):
        return [*position.held_triggers, *position.triggers]
    if position.next_slot is None:
        return []
    first = _first_due(record, position.next_slot)
    end = min(end, (record.task.until or end) + 0.001)
    slots = schedules.slots_between(record.slots, first, end)
    return [slot for slot in slots if not any(a <= slot <= b for a, b in position.run_series)]


def _first_due(record: TaskState, first: float) -> float:
    """Of the slots from before webcron knew the schedule, only the last one was ever due."""
    since = record.position.schedule_since
    is_known = first >= since or record.position.edit
    return first if is_known else schedules.latest_slot(record.schedule, first, since)


def day_of(record: TaskState, slot: float) -> date:
    kept = dict(record.position.edit.kept) if record.position.edit else {}
    if slot in kept:
        return date.fromisoformat(kept[slot])
    return local_time(slot, record.task.timezone).date()


def unused_slot_after(record: TaskState, moment: float) -> float | None:
    """The first slot after `moment`, and after every slot that this task has used."""
    ends = [span[1] for span in (record.position.used, *record.position.used_before) if span]
    slot = record.slots.after(max([moment, *ends]))
    for first, last in sorted(record.position.run_series):
        slot = record.schedule.after(last) if slot and first <= slot <= last else slot
    return slot


def plan_next_slot(record: TaskState, now: float) -> TaskState:
    slot = now if record.position.triggers else unused_slot_after(record, now)
    return record.with_position(next_slot=slot, planned_at=now)


def use_slot(record: TaskState, slot: float, now: float, *, has_started: bool) -> TaskState:
    """Move past a slot that starts now, or that is skipped."""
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
    if slot != record.position.slot and record.position.reschedule_at is None and has_started:
        # After a change of zone, a slot that it stands in for can be of a later day.
        days = [day_of(record, slot).isoformat(), *record.position.dropped_days]
        record = record.with_position(last_day=max(*days, record.position.last_day))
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


def counts_from_first_run(record: TaskState) -> bool:
    """Whether it is an `every` with no "start"."""
    schedule = record.task.schedule
    return isinstance(schedule, schedules.Every) and schedule.start is None


def has_first_run_ahead(record: TaskState) -> bool:
    """Whether its slots are not fixed yet, because they count from a run that is still to come."""
    return counts_from_first_run(record) and record.position.slot is None
