"""What an edit, a pause or a corrected clock does to a task's state."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from webcron.core.records import Options, Record, State, Task
from webcron.core.rules import slot_after
from webcron.core.schedule import Cron, Every, Once, latest, truncated

CLOCK_CORRECTION = 3 * 3600
REMOVED_KEPT_FOR = 30 * 86400
SCHEDULES_REMEMBERED = 20


class Reading(Struct):
    """What a tasks file says. Without `options`, it is unusable as a whole."""

    options: Options | None = None
    typed: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each named task, good or bad.
    tasks: dict[str, Task] = field(default_factory=dict)  # The good ones.
    has_nameless: bool = False
    missing: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def apply(state: State, reading: Reading, now: float) -> None:
    meta = state.meta
    meta.problems, meta.warnings = reading.problems, reading.warnings
    meta.file_missing = reading.missing
    if reading.options is None:
        return
    meta.options = reading.options
    before, state.records = state.records, {}
    for name, typed in reading.typed.items():
        record = before.pop(name, None) or Record(Task(name), typed, now)
        if task := reading.tasks.get(name):
            state.records[name] = redefine(replace(record, typed=typed), task, now)
        else:
            record = record if record.removed is None else take_up(record, now)
            state.records[name] = replace(record, typed=typed, broken=True, removed=None)
    for name, record in before.items():
        if record.removed is None:
            # A task whose name can't be read may be this one, and must not lose its slots.
            gone = None if reading.has_nameless else now
            record = replace(record, broken=reading.has_nameless, removed=gone)
        state.records[name] = record


def redefine(old: Record, task: Task, now: float) -> Record:
    record = replace(old, task=task, broken=False, removed=None)
    if task.schedule != old.task.schedule or not old.task.when:
        return begin_schedule(record, now)
    return take_up(record, now) if record.switched_on and not old.switched_on else record


def begin_schedule(record: Record, now: float) -> Record:
    spans = [*record.used_before, record.used] if record.used else record.used_before
    anchor = truncated(record.last_scheduled_start or now)
    record = replace(
        forget_failures(record),
        seen=now,
        anchor=anchor if counts_from_first_hit(record) else None,
        rescheduled_at=None,
        used=None,
        used_before=spans[-SCHEDULES_REMEMBERED:],
    )
    return replace(record, next_slot=first_slot(record, now))


def first_slot(record: Record, now: float) -> float | None:
    schedule = record.schedule
    if isinstance(schedule, Cron):
        return slot_after(record, now)
    if counts_from_first_hit(record) and record.last_scheduled_start:
        return slot_after(record, record.last_scheduled_start)
    start = schedule.at if isinstance(schedule, Once) else schedule.start or 0
    slot = latest(schedule, start, now)
    used_ahead = isinstance(schedule, Every) and any(b > now for _, b in record.used_before)
    if used_ahead or any(first <= slot <= last for first, last in record.used_before):
        return slot_after(record, start - 1)
    ends = [last for _, last in record.used_before if last < slot]
    return schedule.after(max(ends)) if ends else start


def counts_from_first_hit(record: Record) -> bool:
    return isinstance(record.task.schedule, Every) and record.task.schedule.start is None


def forget_failures(record: Record) -> Record:
    return replace(record, failures=0, retry_at=None)


def take_up(record: Record, now: float) -> Record:
    """A task returns, and doesn't catch up on the slots that passed while it was away."""
    if counts_from_first_hit(record) and record.slot is None:
        return begin_schedule(record, now)
    wish = record.rescheduled_at
    return replace(
        forget_failures(record),
        next_slot=slot_after(record, now),
        rescheduled_at=wish if wish and wish > now else None,
    )


def set_paused(record: Record, paused: bool, now: float) -> Record:
    if paused == record.paused:
        return record
    record = replace(forget_failures(record), paused=paused)
    return record if paused else take_up(record, now)


def clock_trusted_from(record: Record) -> float:
    """A clock that shows less than this has been corrected, and not just set back a little."""
    return max(record.seen, record.last_start or 0) - CLOCK_CORRECTION


def correct_clock(record: Record, now: float) -> Record:
    if now >= clock_trusted_from(record):
        return record
    spans = [span for span in (*record.used_before, record.used) if span and span[0] <= now]
    record = replace(
        forget_failures(record),
        seen=now,
        anchor=record.anchor and now,
        rescheduled_at=None,
        used=None,
        used_before=[(first, min(last, now)) for first, last in spans],
        alerted=record.alerted and now,
        last_start=record.last_start and now,
        last_scheduled_start=record.last_scheduled_start and now,
    )
    return replace(record, next_slot=slot_after(record, now))


def tidy(state: State, now: float) -> list[str]:
    """Follow a corrected clock, and drop tasks that were removed long ago. Returns their names."""
    expired = []
    for name, record in state.records.items():
        state.records[name] = correct_clock(record, now)
        if record.removed is not None and now - record.removed > REMOVED_KEPT_FOR:
            expired.append(name)
    for name in expired:
        del state.records[name]
    return expired
