"""The start of a scheduled or manual attempt: claiming its slot, and undoing that."""

import math
from itertools import dropwhile

from msgspec import Struct
from msgspec.structs import replace

from webcron.core import chains
from webcron.core.attempts import MANUAL, HistoryEntry, RunningAttempt
from webcron.core.due import is_due, next_due
from webcron.core.schedules import MAX_COUNT
from webcron.core.slots import count_unrun, is_too_late, slot_to_run, use_slot
from webcron.core.state import State, TaskState
from webcron.core.task import MAIN_LANE
from webcron.text import format_duration

RECENT_RUNS = 10
HELD_UP_AFTER = 30


class PassRules(Struct, frozen=True):
    """What a pass's circumstances change about its turns and claims."""

    source: str = "tick"
    lane: str = MAIN_LANE
    max_timeout: float = math.inf
    no_early_start: bool = False  # "stay_awake" is on, so no hit has to be early.
    wanted_at: float = math.inf  # The pass takes the scheduled work that was due by then.
    hit_at: float = math.inf  # Earlier than that, if "stay_awake" has asked for the work.


def claim(
    state: State, name: str, now: float, rules: PassRules
) -> RunningAttempt | HistoryEntry | None:
    """Mark a task as running, and use up its slot.

    Returns the attempt to run, the history entry of a skipped slot, or None if nothing is due.
    """
    record, source = state.tasks.get(name), rules.source
    if record is None or record.definition.broken or record.is_removed:
        return None
    if record.task.lane != rules.lane or chains.blocker(state, record, now):
        return None
    slot, number, missed = now, 1, 0
    if source != MANUAL:
        if not is_due(state, record, now, rules.no_early_start):
            return None
        slot, number = slot_to_run(record, now, rules.no_early_start), record.failure.attempts + 1
        is_skipped = is_too_late(record, slot, now)
        record, missed = _count_missed(state, record, slot, now)
        record = use_slot(record, slot, now)
        if is_skipped:
            skips = record.last_run.skips + 1
            state.tasks[name] = record.with_last_run(outcome="skipped", skips=skips)
            reason = f"{format_duration(round(now - slot), 2)} late, which is more than max_late"
            return HistoryEntry(name, slot, 1, now, 0, "skipped", reason, "", source, missed)
        record = record.with_last_run(scheduled_start=now, skips=0)
    else:
        record = record.with_last_run(requested_at=None)
    deadline = now + min(record.task.timeout, rules.max_timeout)
    since = record.position.schedule_since
    attempt = RunningAttempt(slot, number, now, deadline, source, since, rules.lane, missed)
    state.tasks[name] = record.with_last_run(running=attempt, started=now)
    return attempt


def _count_missed(
    state: State, record: TaskState, slot: float, now: float
) -> tuple[TaskState, int]:
    """How many slots a run for `slot` stands in for."""
    position, last_run = record.position, record.last_run
    if record.task.catch_up > 1 and (position.reschedule_at or position.retry_at):
        return record, 0
    if position.reschedule_at is not None:  # The task itself chose to replace these slots.
        missed, unintended = count_unrun(record, now + 0.001), 0
    else:
        missed = unintended = count_unrun(record, slot)
        if missed and record.task.min_gap and last_run.started:
            unintended = count_unrun(
                record, slot, not_before=last_run.started + record.task.min_gap
            )
    unintended += is_too_late(record, slot, now)
    this_run = (unintended, _held_up_by(state, record, bool(unintended), now))
    recent = [*last_run.recent, this_run][-RECENT_RUNS:]
    record = record.with_last_run(recent=list(dropwhile(lambda run: run == (0, ""), recent)))
    record = record.with_position(dropped_slots=0)
    return record, min(missed + position.dropped_slots, MAX_COUNT)


def _held_up_by(state: State, record: TaskState, has_missed: bool, now: float) -> str:
    """The task of the same lane that ran for much of the time in which this one was due."""
    due = max(
        next_due(state, record) or now, record.position.schedule_since, record.last_run.started or 0
    )
    enough = min((now - due) / 2, HELD_UP_AFTER) if has_missed else HELD_UP_AFTER
    if now - due < enough:
        return ""
    overlaps = [
        (min(run.seconds, run.started + run.seconds - due), name)
        for name, other in state.tasks.items()
        if (run := state.last_run(other)).seconds >= enough
        and run.started
        and other.task.lane == record.task.lane
    ]
    overlap, name = max(overlaps, default=(0, ""))
    return name if overlap >= enough and name != record.task.name else ""


def undo(state: State, before: TaskState, attempt: RunningAttempt) -> None:
    """Undo the claim of an attempt that never began, so that the task keeps its slot."""
    record = state.by_id(before.id)
    if record and record.claim == attempt:
        record = replace(record, last_run=before.last_run)
        if record.is_active and record.position.schedule_since == attempt.schedule_since:
            record = replace(record, position=before.position)
        state.tasks[record.task.name] = record
