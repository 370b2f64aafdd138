"""The start of a scheduled or manual attempt: claiming its slot, and undoing that."""

import math
from itertools import dropwhile

from msgspec import Struct
from msgspec.structs import replace

from webcron.core import chains, fates
from webcron.core.attempts import MANUAL, HistoryEntry, RunningAttempt
from webcron.core.due import due_without_gap, is_due, next_due
from webcron.core.schedules import After
from webcron.core.slots import is_too_late, slot_to_run, unrun_slots, use_slot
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
    in_shell: bool = False


def due_slot(record: TaskState, now: float) -> float | None:
    """Return the slot that a manual run would take now, or None if it would be an extra run."""
    due = due_without_gap(record)
    if record.position.unseen or due is None or due > now:
        return None
    return slot_to_run(record, now, no_early_start=True)


def claim(
    state: State, name: str, now: float, rules: PassRules
) -> RunningAttempt | HistoryEntry | None:
    """Mark a task as running, and use up its slot.

    Returns the attempt to run, the history entry of a skipped slot, or None if nothing is due.
    """
    record, by_hand = state.tasks.get(name), rules.source == MANUAL
    if record is None or record.definition.broken or record.is_removed:
        return None
    if record.task.lane != rules.lane or chains.blocker(state, record, now):
        return None
    request, slot = record.last_run.request, None
    if by_hand and request != "extra":
        slot = due_slot(record, now)
    elif not by_hand and is_due(state, record, now, rules.no_early_start):
        slot = slot_to_run(record, now, rules.no_early_start)
    if slot is not None and not by_hand and is_too_late(record, slot, now):
        state.tasks[name] = record = _skip_late(state, record, slot, now)
        return fates.history_entry(record, record.position.skips[-1], rules.source)
    if by_hand or (slot is not None and request == "slot"):
        state.tasks[name] = record = record.with_last_run(requested_at=None, request="either")
    if slot is None and (not by_hand or request == "slot"):
        return None
    deadline, since = (
        now + min(record.task.timeout, rules.max_timeout),
        record.position.schedule_since,
    )
    attempt = RunningAttempt(now, 1, now, deadline, rules.source, since, rules.lane)
    if slot is not None:
        record = _note_missed(state, record, slot, now)
        position, number = record.position, record.failure.attempts + 1
        attempt = replace(attempt, slot=slot, attempt=number, takes_slot=by_hand)
        attempt = replace(attempt, missed=position.dropped_slots, days=position.dropped_days)
        record = use_slot(record, slot, now, has_started=True)
        record = record.with_position(dropped_slots=0, dropped_days={}, unseen=False)
        record = record.with_last_run(scheduled_start=now, skips=0)
    state.tasks[name] = record.with_last_run(running=attempt, started=now, in_shell=rules.in_shell)
    return attempt


def _skip_late(state: State, record: TaskState, slot: float, now: float) -> TaskState:
    """Skip a slot that is older than "max_late", and so the ones before it too."""
    slots = [*_slots_before(record, slot), slot]
    cause = f"{format_duration(round(now - slot), 2)} late, which is more than max_late"
    record = _with_recent_run(state, record, len(slots), now)
    record = use_slot(fates.skip(record, slots, cause, now), slot, now, has_started=False)
    return record.with_last_run(outcome="skipped", skips=record.last_run.skips + 1)


def _slots_before(record: TaskState, end: float) -> list[float]:
    return [] if isinstance(record.schedule, After) else unrun_slots(record, end)


def _note_missed(state: State, record: TaskState, slot: float, now: float) -> TaskState:
    """Note the slots that a run for `slot` stands in for."""
    position, gap = record.position, record.task.min_gap
    if record.task.catch_up > 1 and (position.reschedule_at or position.retry_at):
        return record
    missed = _slots_before(record, slot if position.reschedule_at is None else now + 0.001)
    # Those that `Reschedule` or "min_gap" has replaced are no reason for a warning.
    intended_until = (record.last_run.started or 0) + gap if gap else 0
    unintended = 0 if position.reschedule_at else sum(one >= intended_until for one in missed)
    return fates.miss(_with_recent_run(state, record, unintended, now), missed)


def _with_recent_run(state: State, record: TaskState, missed: int, now: float) -> TaskState:
    this_run = (missed, _held_up_by(state, record, bool(missed), now))
    recent = [*record.last_run.recent, this_run][-RECENT_RUNS:]
    return record.with_last_run(recent=list(dropwhile(lambda run: run == (0, ""), recent)))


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
        elif not attempt.is_extra and attempt.attempt == 1:  # An edit or a pause came first.
            record = fates.skip(
                record, [attempt.slot], "its process could not start", attempt.started
            )
        state.tasks[record.task.name] = record
