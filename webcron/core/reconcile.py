"""What an edit of the tasks file, or a pause, does to a task's state."""

import hashlib
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from webcron.core import schedules
from webcron.core.problems import Problem
from webcron.core.slots import cancel_retries, count_unrun, plan_next_slot, unused_slot_after
from webcron.core.state import Definition, Meta, Position, PreviousSchedule, State, TaskState
from webcron.core.task import Options, Task
from webcron.core.upkeep import used_spans
from webcron.text import local_time
from webcron.zones import first_instant, time_zone

# During a rolling deploy, old and new machines each apply their own file for a while.
UNDO_WITHIN = 3600
MAX_FILE_SWITCHES = 6


class ParsedFile(Struct):
    """What a tasks file says. If `options` is None, the file is unusable as a whole."""

    options: Options | None = None
    raw_entries: dict[str, dict[str, Any]] = field(default_factory=dict)  # Valid or not, by name.
    tasks: dict[str, Task] = field(default_factory=dict)  # The valid ones.
    renamed_from: dict[str, str] = field(default_factory=dict)
    has_nameless: bool = False
    missing: bool = False
    problems: list[Problem] = field(default_factory=list)


def apply_file(state: State, parsed: ParsedFile, now: float) -> None:
    state.meta.file_problems, state.meta.file_missing = parsed.problems, parsed.missing
    if parsed.options is None:
        for name in state.tasks_with_lost_zone():
            state.tasks[name] = state.tasks[name].with_definition(broken=True)
        return
    state.meta.options = parsed.options
    before, state.tasks = _apply_renames(state, parsed, now), {}
    # Not random, so that a sync in memory gives the ids that the next saved sync will give.
    seed = f"{state.meta.store_id} {state.meta.tasks_added}"
    state.meta.tasks_added += len(parsed.raw_entries.keys() - before.keys())
    for name, raw_entry in parsed.raw_entries.items():
        record = before.pop(name, None) or new_task(name, now, seed)
        if old_name := _new_rename(parsed, name, record):
            record = record.with_definition(former_name=old_name, renamed_at=now)
        elif record.definition.former_name and record.definition.renamed_at is None:
            record = record.with_definition(renamed_at=now)
        record = _bring_back(record, now)
        task = parsed.tasks.get(name)
        record = redefine(record, task, raw_entry, now) if task else record
        state.tasks[name] = record.with_definition(raw_entry=raw_entry, broken=task is None)
    for name, record in before.items():
        if not record.is_removed:
            # An entry with no readable name may be this task, which must then keep its slots.
            removed_at = None if parsed.has_nameless else now
            record = record.with_definition(broken=parsed.has_nameless, removed_at=removed_at)
        state.tasks[name] = record
    state.meta.followers = {}
    for name, record in state.tasks.items():
        if isinstance(leader := record.task.schedule, schedules.After) and not record.is_removed:
            state.meta.followers.setdefault(leader.task, []).append(name)


def note_file_read(meta: Meta, path: str, digest: str, now: float) -> None:
    """Keep what `health` needs to notice two tasks files that take turns on one store."""
    if digest != meta.file_digest:
        switches = meta.file_switches or [(now, meta.file_path)]
        # The first switch stays, to tell how long this has gone on.
        switches = [switches[0], *switches[1:][1 - MAX_FILE_SWITCHES :], (now, path)]
        meta.file_switches = switches if digest in meta.earlier_digests else []
        meta.earlier_digests = [*meta.earlier_digests, meta.file_digest][-MAX_FILE_SWITCHES:]
    meta.file_digest, meta.file_path = digest, path


def _new_rename(parsed: ParsedFile, name: str, record: TaskState | None) -> str:
    """The entry's "renamed_from", unless the record has seen it: a rename is applied once."""
    seen = record.definition.raw_entry.get("renamed_from") if record else None
    return "" if seen == parsed.raw_entries[name].get("renamed_from") else parsed.renamed_from[name]


def _apply_renames(state: State, parsed: ParsedFile, now: float) -> dict[str, TaskState]:
    tasks, renames = dict(state.tasks), {}
    # During a rolling deploy, an old machine's file finds its task by the former name.
    recent = {
        record.definition.former_name: name
        for name, record in tasks.items()
        if not record.is_removed and now - (record.definition.renamed_at or now) <= UNDO_WITHIN
    }
    for new in parsed.raw_entries:
        old = _new_rename(parsed, new, present := tasks.get(new))
        if old not in tasks and present is None:
            old = recent.get(new, "")
        if old not in tasks or old in parsed.raw_entries:
            continue
        has_own_past = present and not present.is_removed and state.last_run(present).outcome
        if has_own_past or (present and state.running(present)):
            continue
        record, renames[old] = tasks.pop(old), new
        task = replace(record.task, name=new)
        tasks[new] = record.with_definition(task=task, former_name=old, renamed_at=now)
    for name, record in tasks.items() if renames else ():
        if isinstance(leader := record.task.schedule, schedules.After) and leader.task in renames:
            task = replace(record.task, schedule=schedules.After(renames[leader.task]))
            tasks[name] = record.with_definition(task=task)
    return tasks


def new_task(name: str, now: float, seed: str = "") -> TaskState:
    task_id = hashlib.sha256(f"{seed} {name}".encode()).hexdigest()[:12]
    return TaskState(Definition(Task(name), {}, id=task_id), Position(now))


def _bring_back(record: TaskState, now: float) -> TaskState:
    removed_at = record.definition.removed_at
    record = record.with_definition(removed_at=None, deleted_text=None)
    if removed_at is None or now - removed_at <= UNDO_WITHIN:
        return record
    return _reactivate(_drop_overdue(record, removed_at), now)


def redefine(old: TaskState, task: Task, raw_entry: dict[str, Any], now: float) -> TaskState:
    if task.max_late != old.task.max_late:
        old = old.with_last_run(skips=0)
    if task.schedule != old.task.schedule or not old.task.schedule_text:
        return _change_schedule(old, task, raw_entry, now)
    if old.task.enabled and not task.enabled:
        old = _drop_overdue(old, now)
    record = old.with_definition(task=task)
    was_off = not old.is_active or (old.next_slot is None and record.next_slot is not None)
    return _reactivate(record, now) if record.is_active and was_off else record


def _change_schedule(
    old: TaskState, task: Task, raw_entry: dict[str, Any], now: float
) -> TaskState:
    position = old.position
    record = _drop_overdue(old, now).with_definition(task=task).with_last_run(skips=0, recent=[])
    record = _begin_schedule(record.with_position(used=None, used_before=used_spans(old)), now)
    previous = position.previous
    if (
        previous
        and previous.schedule == task.schedule
        and now - previous.replaced_at <= UNDO_WITHIN
    ):
        record = _resume_schedule(record, previous)
    elif _only_zone_changed(old, task, raw_entry):
        record = _keep_passed_slot(_leave_out_repeat(record, old, now), old, now)
        record = record.with_failure(attempts=old.failure.attempts)
        record = record.with_position(
            retry_at=position.retry_at, reschedule_at=position.reschedule_at
        )
    if not old.task.schedule_text or not old.is_active:
        return record.with_position(previous=None)
    fields = (position.schedule_since, position.anchor, position.next_slot, position.dropped_slots)
    pending = (position.retry_at, position.reschedule_at, old.failure.attempts)
    return record.with_position(
        previous=PreviousSchedule(old.task.schedule, now, *fields, *pending)
    )


def _resume_schedule(record: TaskState, previous: PreviousSchedule) -> TaskState:
    record = record.with_position(
        schedule_since=previous.schedule_since,
        anchor=previous.anchor,
        dropped_slots=previous.dropped_slots,
        retry_at=previous.retry_at,
        reschedule_at=previous.reschedule_at,
    ).with_failure(attempts=previous.failed_attempts)
    slot = previous.next_slot
    return record.with_position(next_slot=slot and unused_slot_after(record, slot - 0.001))


def _only_zone_changed(old: TaskState, task: Task, raw_entry: dict[str, Any]) -> bool:
    keys = ("daily", "every", "start", "cron", "once", "days")
    is_same = all(old.definition.raw_entry.get(key) == raw_entry.get(key) for key in keys)
    return is_same and task.timezone != old.task.timezone


def _leave_out_repeat(record: TaskState, old: TaskState, now: float) -> TaskState:
    """A slot that has run doesn't run again because its wall time now falls in another zone."""
    if isinstance(record.schedule, schedules.Once):
        return record if old.position.next_slot else record.with_position(next_slot=None)
    if old.position.used is None or record.position.next_slot is None:
        return record
    wall = local_time(old.position.used[1], old.task.timezone).replace(tzinfo=None)
    repeat = first_instant(wall, time_zone(record.task.timezone))
    if record.position.next_slot > repeat or (
        repeat > now and not schedules.is_at_most_daily(record.schedule)
    ):
        return record
    return record.with_position(next_slot=unused_slot_after(record, repeat))


def _keep_passed_slot(record: TaskState, old: TaskState, now: float) -> TaskState:
    """A slot that was still to come runs now, if its wall time has passed in the new zone."""
    schedule, coming = record.schedule, old.next_slot
    has_fixed_hours = isinstance(schedule, schedules.Cron) and schedule.fields.split()[1] != "*"
    if not (has_fixed_hours and coming and coming > now and old.is_active):
        return record
    wall = local_time(coming, old.task.timezone).replace(tzinfo=None)
    slot = first_instant(wall, time_zone(record.task.timezone))
    is_unused = unused_slot_after(record, slot - 1) == slot
    return record.with_position(next_slot=slot) if slot <= now and is_unused else record


def _drop_overdue(record: TaskState, until: float) -> TaskState:
    """Overdue slots that will never run are counted, for the next run to report."""
    overdue = count_unrun(record, until + 0.001) if record.is_active else 0
    position = record.position
    dropped = position.dropped_slots + overdue + len(position.triggers + position.held_triggers)
    next_slot = None if position.triggers else position.next_slot
    return record.with_position(
        dropped_slots=dropped, triggers=[], held_triggers=[], next_slot=next_slot
    )


def set_paused(record: TaskState, paused: bool, now: float) -> TaskState:
    if paused == record.position.paused:
        return record
    record = _drop_overdue(record, now).with_position(paused=paused)
    record = cancel_retries(record) if record.next_slot else record
    return record if paused else _reactivate(record, now)


def _begin_schedule(record: TaskState, now: float) -> TaskState:
    anchor = schedules.truncate_to_ms(record.last_run.scheduled_start or now)
    record = cancel_retries(record).with_position(
        schedule_since=now,
        anchor=anchor if _needs_anchor(record) else None,
        reschedule_at=None,
        run_series=[],
    )
    return record.with_position(next_slot=_first_slot(record, now), planned_at=now)


def _first_slot(record: TaskState, now: float) -> float | None:
    schedule = record.schedule
    if not isinstance(schedule, schedules.Once | schedules.Every):
        return unused_slot_after(record, now)
    if _needs_anchor(record) and record.last_run.scheduled_start:
        return unused_slot_after(record, record.last_run.scheduled_start)
    start = schedule.at if isinstance(schedule, schedules.Once) else schedule.start or 0
    slot = schedules.latest_slot(schedule, start, now)
    ends = [last for _, last, _ in record.position.used_before]
    # After an early hit or a clock that was set back, future slots may have been used as well.
    if _was_used(record, slot) or (
        isinstance(schedule, schedules.Every) and max(ends, default=0) > now
    ):
        return unused_slot_after(record, start - 1)
    return schedule.after(max((end for end in ends if end < slot), default=start - 1))


def _was_used(record: TaskState, slot: float) -> bool:
    """Whether one of the task's earlier schedules has covered this slot."""
    return any(
        slot in (first, last) or (first < slot < last and schedule.after(slot - 0.5) == slot)
        for first, last, schedule in record.position.used_before
    )


def _needs_anchor(record: TaskState) -> bool:
    return isinstance(record.task.schedule, schedules.Every) and record.task.schedule.start is None


def _reactivate(record: TaskState, now: float) -> TaskState:
    """A task that was paused, disabled or removed doesn't catch up on the slots of that time."""
    if _needs_anchor(record) and record.position.slot is None:
        return _begin_schedule(record, now)
    if record.position.next_slot is None:  # No later slot will stand in for a retry or a next step.
        return record
    due = record.position.reschedule_at
    record = record.with_position(reschedule_at=due if due and due > now else None)
    return plan_next_slot(cancel_retries(record), now)
