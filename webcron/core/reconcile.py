"""What an edit, a pause or a corrected clock does to a task's state."""

from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from webcron.core.models import Options, State, Task, TaskState
from webcron.core.schedules import Cron, Every, Once, Schedule, latest, truncated
from webcron.core.scheduling import plan, slot_after

CLOCK_CORRECTION = 3 * 3600
REMOVED_KEPT_FOR = 30 * 86400
SCHEDULES_REMEMBERED = 20


class ParsedFile(Struct):
    """What a tasks file says. Without `options`, it is unusable as a whole."""

    options: Options | None = None
    typed: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each named task, good or bad.
    tasks: dict[str, Task] = field(default_factory=dict)  # The good ones.
    has_nameless: bool = False
    missing: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def apply(state: State, reading: ParsedFile, now: float) -> None:
    meta = state.meta
    meta.problems, meta.warnings = reading.problems, reading.warnings
    meta.file_missing = reading.missing
    if reading.options is None:
        return
    meta.options = reading.options
    before, state.records = state.records, {}
    for name, typed in reading.typed.items():
        record = before.pop(name, None) or TaskState(Task(name), typed, now)
        if task := reading.tasks.get(name):
            state.records[name] = redefine(replace(record, typed=typed), task, now)
        else:
            record = record if record.removed is None else reactivate(record, now)
            state.records[name] = replace(record, typed=typed, broken=True, removed=None)
    for name, record in before.items():
        if record.removed is None:
            # A task whose name can't be read may be this one, and must not lose its slots.
            gone = None if reading.has_nameless else now
            record = replace(record, broken=reading.has_nameless, removed=gone)
        state.records[name] = record


def redefine(old: TaskState, task: Task, now: float) -> TaskState:
    record = replace(old, task=task, broken=False, removed=None)
    if task.schedule != old.task.schedule or not old.task.when:
        return begin_schedule(replace(record, used=None, used_before=all_used(old)), now)
    return reactivate(record, now) if record.is_active and not old.is_active else record


def all_used(record: TaskState) -> list[tuple[float, float, Schedule]]:
    present = [(*record.used, record.schedule)] if record.used else []
    return [*record.used_before, *present][-SCHEDULES_REMEMBERED:]


def was_used(record: TaskState, slot: float) -> bool:
    return any(
        slot in (first, last) or (first < slot < last and schedule.after(slot - 0.5) == slot)
        for first, last, schedule in record.used_before
    )


def begin_schedule(record: TaskState, now: float) -> TaskState:
    anchor = truncated(record.last_scheduled_start or now)
    record = replace(
        forget_failures(record),
        seen=now,
        anchor=anchor if counts_from_first_hit(record) else None,
        rescheduled_at=None,
    )
    return replace(record, next_slot=first_slot(record, now), planned=now)


def first_slot(record: TaskState, now: float) -> float | None:
    schedule = record.schedule
    if isinstance(schedule, Cron):
        return slot_after(record, now)
    if counts_from_first_hit(record) and record.last_scheduled_start:
        return slot_after(record, record.last_scheduled_start)
    start = schedule.at if isinstance(schedule, Once) else schedule.start or 0
    slot = latest(schedule, start, now)
    ends = [last for _, last, _ in record.used_before]
    # After an early hit or a clock set back, the slots to come may have been used as well.
    if was_used(record, slot) or (isinstance(schedule, Every) and max(ends, default=0) > now):
        return slot_after(record, start - 1)
    return schedule.after(max((end for end in ends if end < slot), default=start - 1))


def counts_from_first_hit(record: TaskState) -> bool:
    return isinstance(record.task.schedule, Every) and record.task.schedule.start is None


def forget_failures(record: TaskState) -> TaskState:
    return replace(record, failures=0, retry_at=None)


def reactivate(record: TaskState, now: float) -> TaskState:
    """A task returns, and doesn't catch up on the slots that passed while it was away."""
    if counts_from_first_hit(record) and record.slot is None:
        return begin_schedule(record, now)
    wish = record.rescheduled_at
    return replace(
        plan(forget_failures(record), now),
        rescheduled_at=wish if wish and wish > now else None,
    )


def set_paused(record: TaskState, paused: bool, now: float) -> TaskState:
    if paused == record.paused:
        return record
    record = replace(forget_failures(record), paused=paused)
    return record if paused else reactivate(record, now)


def clock_trusted_from(record: TaskState) -> float:
    """A clock that shows less than this has been corrected, and not just set back a little."""
    return max(record.seen, record.planned, record.last_start or 0) - CLOCK_CORRECTION


def correct_clock(record: TaskState, now: float) -> TaskState:
    if now >= clock_trusted_from(record):
        return record
    record = replace(
        forget_failures(record),
        seen=now,
        anchor=record.anchor and now,
        rescheduled_at=None,
        used=None,
        used_before=[(a, min(b, now), schedule) for a, b, schedule in all_used(record) if a <= now],
        alerted=record.alerted and now,
        last_start=record.last_start and now,
        last_scheduled_start=record.last_scheduled_start and now,
    )
    return plan(record, now)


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
