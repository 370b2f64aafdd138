"""What an edit of the tasks file, or a pause, does to a task's state."""

from typing import Any

from msgspec import Struct, field

from webcron.core.models import Definition, Options, Position, Problem, State, Task, TaskState
from webcron.core.schedules import Cron, Every, Once, latest_slot, truncate_to_ms
from webcron.core.scheduling import cancel_retries, plan_next_slot, unused_slot_after
from webcron.core.upkeep import used_spans


class ParsedFile(Struct):
    """What a tasks file says. If `options` is None, the file is unusable as a whole."""

    options: Options | None = None
    raw_entries: dict[str, dict[str, Any]] = field(default_factory=dict)  # Valid or not, by name.
    tasks: dict[str, Task] = field(default_factory=dict)  # The valid ones.
    has_nameless: bool = False
    missing: bool = False
    problems: list[Problem] = field(default_factory=list)


def apply_file(state: State, parsed: ParsedFile, now: float) -> None:
    state.meta.file_problems, state.meta.file_missing = parsed.problems, parsed.missing
    if parsed.options is None:
        return
    state.meta.options = parsed.options
    before, state.tasks = state.tasks, {}
    for name, raw_entry in parsed.raw_entries.items():
        record = (before.pop(name, None) or new_task(name, now)).with_definition(
            raw_entry=raw_entry
        )
        if task := parsed.tasks.get(name):
            state.tasks[name] = redefine(record, task, now)
        else:
            record = _reactivate(record, now) if record.is_removed else record
            state.tasks[name] = record.with_definition(broken=True, removed_at=None)
    for name, record in before.items():
        if not record.is_removed:
            # An entry with no readable name may be this task, which must then keep its slots.
            removed_at = None if parsed.has_nameless else now
            record = record.with_definition(broken=parsed.has_nameless, removed_at=removed_at)
        state.tasks[name] = record


def new_task(name: str, now: float) -> TaskState:
    return TaskState(Definition(Task(name), {}), Position(now))


def redefine(old: TaskState, task: Task, now: float) -> TaskState:
    record = old.with_definition(task=task, broken=False, removed_at=None)
    if task.schedule != old.task.schedule or not old.task.schedule_text:
        return _begin_schedule(record.with_position(used=None, used_before=used_spans(old)), now)
    return _reactivate(record, now) if record.is_active and not old.is_active else record


def set_paused(record: TaskState, paused: bool, now: float) -> TaskState:
    if paused == record.position.paused:
        return record
    record = cancel_retries(record).with_position(paused=paused)
    return record if paused else _reactivate(record, now)


def _begin_schedule(record: TaskState, now: float) -> TaskState:
    anchor = truncate_to_ms(record.last_run.scheduled_start or now)
    record = cancel_retries(record).with_position(
        schedule_since=now, anchor=anchor if _needs_anchor(record) else None, reschedule_at=None
    )
    return record.with_position(next_slot=_first_slot(record, now), planned_at=now)


def _first_slot(record: TaskState, now: float) -> float | None:
    schedule = record.schedule
    if isinstance(schedule, Cron):
        return unused_slot_after(record, now)
    if _needs_anchor(record) and record.last_run.scheduled_start:
        return unused_slot_after(record, record.last_run.scheduled_start)
    start = schedule.at if isinstance(schedule, Once) else schedule.start or 0
    slot = latest_slot(schedule, start, now)
    ends = [last for _, last, _ in record.position.used_before]
    # After an early hit or a clock that was set back, future slots may have been used as well.
    if _was_used(record, slot) or (isinstance(schedule, Every) and max(ends, default=0) > now):
        return unused_slot_after(record, start - 1)
    return schedule.after(max((end for end in ends if end < slot), default=start - 1))


def _was_used(record: TaskState, slot: float) -> bool:
    """Whether one of the task's earlier schedules has covered this slot."""
    return any(
        slot in (first, last) or (first < slot < last and schedule.after(slot - 0.5) == slot)
        for first, last, schedule in record.position.used_before
    )


def _needs_anchor(record: TaskState) -> bool:
    return isinstance(record.task.schedule, Every) and record.task.schedule.start is None


def _reactivate(record: TaskState, now: float) -> TaskState:
    """A task that was paused, disabled or removed doesn't catch up on the slots of that time."""
    if _needs_anchor(record) and record.position.slot is None:
        return _begin_schedule(record, now)
    due = record.position.reschedule_at
    record = record.with_position(reschedule_at=due if due and due > now else None)
    return plan_next_slot(cancel_retries(record), now)
