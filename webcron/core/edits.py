"""What an edit does to a task's slots. It moves runs, and adds or drops none.

The *period* is the longest of a month, a week and a day in which both the old and the new schedule
have one slot at most. If the task has started a slot in a period, the new schedule's slot there is
left out. If the old slot has not run and the new one has passed, the old one stays, this once.
With no such period, the task goes on from the new schedule's next slot, after any due slot that
both schedules have.
"""

import math
from datetime import date, datetime, time, timedelta
from typing import Any

from msgspec.structs import replace

from webcron.core import fates, pauses
from webcron.core.schedules import (
    Cron,
    Every,
    Once,
    is_at_most_daily,
    next_slots,
    slots_between,
    truncate_to_ms,
)
from webcron.core.slots import (
    counts_from_first_run,
    day_of,
    plan_next_slot,
    unrun_slots,
    unused_slot_after,
)
from webcron.core.state import Edit, Position, PreviousSchedule, TaskState
from webcron.core.task import Task
from webcron.core.upkeep import used_spans
from webcron.text import format_time
from webcron.zones import first_instant, time_zone

# During a rolling deploy, old and new machines each apply their own file for a while.
UNDO_WITHIN = 3600
EDITED = "its schedule was edited"
SAMPLE = 30  # This many coming slots tell whether a schedule has two in one month or week.
_POSITION_FIELDS = set(PreviousSchedule.__struct_fields__) & set(Position.__struct_fields__)


def redefine(old: TaskState, task: Task, raw_entry: dict[str, Any], now: float) -> TaskState:
    if task == old.task:
        return old.with_definition(task=task)  # Equality takes 1 for true.
    if task.max_late != old.task.max_late:
        old = old.with_last_run(skips=0)
    if task.schedule != old.task.schedule:
        old = _before_last_edit(old, task, now) or old
    old = pauses.skip_while_off(old, now)
    record = old.with_definition(task=task)
    if task.schedule != old.task.schedule or not old.task.schedule_text:
        record = _change_schedule(old, record, raw_entry, now)
    elif old.next_slot is None and record.next_slot is not None:  # "until" has moved on.
        record = plan_next_slot(record, now)
    elif task.until and task.until < now and task.until != old.task.until:
        cut_off = [slot for slot in unrun_slots(old, now + 0.001) if slot > task.until]
        record = fates.skip(record, cut_off, EDITED, now)
    return pauses.reactivate(record, now) if record.is_active and not old.is_active else record


def note(record: TaskState, now: float) -> str:
    """Say which coming slot the last edit has left out or kept, if any."""
    edit, zone = record.position.edit, record.task.timezone
    for slot, _ in edit.kept if edit and edit.period and record.next_slot else ():
        if edit and slot >= (record.next_slot or 0):
            passed = f"the new schedule's slot of that {edit.period} has passed"
            return f"{format_time(slot, zone)} stays, this once, because {passed}."
    if edit and edit.left_out and edit.left_out > now:
        done = f"has already run in that {edit.period}" if edit.period else "has had its one slot"
        return f"{format_time(edit.left_out, zone)} is left out, because the task {done}."
    return ""


def _before_last_edit(old: TaskState, task: Task, now: float) -> TaskState | None:
    """Return the task as it was before a recent edit, if `task` undoes or corrects that edit.

    The two then count as one, so a mistyped schedule can't hide the period of the first.
    """
    previous = old.position.previous
    if previous is None or old.position.used:
        return None
    if not (old.last_run.started or 0) <= previous.replaced_at >= now - UNDO_WITHIN:
        return None
    earlier = old.with_definition(
        task=replace(old.task, schedule=previous.schedule, timezone=previous.zone or task.timezone)
    ).with_position(**{name: getattr(previous, name) for name in _POSITION_FIELDS}, previous=None)
    has_no_due_slot = (old.next_slot or math.inf) > now
    is_correction = _is_rare(earlier) and (
        has_no_due_slot or _is_rare(old.with_definition(task=task))
    )
    return earlier if is_correction or previous.schedule == task.schedule else None


def _is_rare(record: TaskState) -> bool:
    """Whether it repeats, and at most once a day."""
    schedule = record.task.schedule
    return isinstance(schedule, Cron | Every) and is_at_most_daily(schedule)


def _change_schedule(
    old: TaskState, record: TaskState, raw_entry: dict[str, Any], now: float
) -> TaskState:
    fields = {name: getattr(old.position, name) for name in _POSITION_FIELDS}
    previous = PreviousSchedule(old.task.schedule, now, **fields, zone=old.task.timezone)
    anchor = truncate_to_ms(old.last_run.scheduled_start or now)
    record = record.with_last_run(skips=0, recent=[]).with_position(
        previous=previous if old.task.schedule_text else None,
        schedule_since=now,
        planned_at=now,
        anchor=anchor if counts_from_first_run(record) else None,
        used=None,
        used_before=used_spans(old),
        run_series=[],
        triggers=[],
        held_triggers=[],
        edit=None,
    )
    if period := _period(old, record, now):
        return _move_runs(old, record, period, now)
    if not isinstance(old.schedule, Once) or not isinstance(record.schedule, Once):
        due = unrun_slots(old, now + 0.001)
        if due and not counts_from_first_run(record):
            shared = set(due).intersection(slots_between(record.schedule, due[0], now + 0.001))
            if shared:
                return _keep(old, record, Edit("", now), sorted(shared), sorted({*due} - shared))
        record = _pass_over(old, record, due, [], now)
    elif old.next_slot is None and old.definition.raw_entry.get("once") == raw_entry.get("once"):
        # Only its zone has changed, and it is done.
        return record.with_position(edit=Edit("", now, record.schedule.at), next_slot=None)
    return record.with_position(
        next_slot=_first_slot(record, now, is_new=not old.task.schedule_text)
    )


def _period(old: TaskState, new: TaskState, now: float) -> str | None:
    if counts_from_first_run(new) or not (_is_rare(old) and _is_rare(new)):
        return None
    samples = [
        [day_of(one, slot) for slot in next_slots(one.schedule, now, SAMPLE)] for one in (old, new)
    ]
    for period in ("month", "week"):
        if all(len({_first_day(day, period) for day in days}) == len(days) for days in samples):
            return period
    return "day"


def _first_day(day: date, period: str) -> date:
    if period == "month":
        return day.replace(day=1)
    return day - timedelta(day.weekday()) if period == "week" else day


def _move_runs(old: TaskState, record: TaskState, period: str, now: float) -> TaskState:
    schedule, zone = record.schedule, time_zone(record.task.timezone)

    def period_of(new_slot: float) -> date:
        return _first_day(day_of(record, new_slot), period)

    # Formats 1 to 3 have no `last_day`.
    used = used_spans(old)
    last_day = old.position.last_day or (day_of(old, used[-1][1]).isoformat() if used else "")
    left_out = None
    while (slot := schedule.after(left_out or now)) and period_of(slot).isoformat() <= last_day:
        left_out = slot
    kept, lost = [], []
    for slot in unrun_slots(old, now + 35 * 86400):
        first_day = _first_day(day_of(old, slot), period)
        new_slot = schedule.after(first_instant(datetime.combine(first_day, time()), zone) - 0.001)
        if (
            new_slot is None
            or period_of(new_slot) != first_day
            or now < new_slot <= (left_out or 0)
        ):
            lost += [slot] if slot <= now else []
        elif new_slot <= now:
            kept.append(slot)
    record = record.with_position(last_day=last_day)
    return _keep(old, record, Edit(period, now, left_out), kept, lost)


def _keep(
    old: TaskState, record: TaskState, edit: Edit, kept: list[float], lost: list[float]
) -> TaskState:
    """Go on with the `kept` slots of the old schedule, and skip the `lost` ones."""
    now, until = edit.at, record.task.until or math.inf
    lost = [*lost, *(slot for slot in kept if until < slot <= now)]
    kept = [slot for slot in kept if not until < slot <= now]
    missed = [slot for slot in kept if slot <= now][: -record.task.catch_up]
    # In two zones, one moment can be a slot of two days. The kept one then comes a second earlier.
    shared = {slot for slot in kept if slot > now and record.schedule.after(slot - 0.001) == slot}
    days = {
        slot - 1 if slot in shared else slot: day_of(old, slot).isoformat()
        for slot in sorted({*kept} - {*missed})
    }
    record = _pass_over(old, record, lost, missed, now)
    record = record.with_position(edit=replace(edit, kept=[*days.items()]))
    return record.with_position(next_slot=unused_slot_after(record, min([now, *days]) - 0.001))


def _pass_over(
    old: TaskState, record: TaskState, skipped: list[float], missed: list[float], now: float
) -> TaskState:
    """Note slots of the old schedule, each on its day in the old zone."""
    noted = fates.miss(fates.skip(old, skipped, EDITED, now), missed).position
    return record.with_position(
        skips=noted.skips, dropped_slots=noted.dropped_slots, dropped_days=noted.dropped_days
    )


def _first_slot(record: TaskState, now: float, *, is_new: bool) -> float | None:
    """Return a new schedule's first slot. For `once` and `every`, that may have passed."""
    schedule, last_start = record.schedule, record.last_run.scheduled_start
    if isinstance(schedule, Once):
        return None if _was_used(record, schedule.at) else schedule.at
    if counts_from_first_run(record) and last_start:
        return unused_slot_after(record, last_start)
    if isinstance(schedule, Every) and (is_new or counts_from_first_run(record)):
        return unused_slot_after(record, (schedule.start or 0) - 1)
    return unused_slot_after(record, now)


def _was_used(record: TaskState, slot: float) -> bool:
    """Whether one of the task's earlier schedules has covered this slot."""
    return any(
        slot in (first, last) or (first < slot < last and schedule.after(slot - 0.5) == slot)
        for first, last, schedule in record.position.used_before
    )
