"""Whose turn it is in a lane, and whether it fits into the pass's budget."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from webcron.core import chains
from webcron.core.claims import PassRules
from webcron.core.due import (
    MAX_EARLY,
    due_without_gap,
    gap_end,
    is_due,
    next_due,
    requested_at,
    waiting_runs,
)
from webcron.core.state import State, TaskState
from webcron.core.task import Task
from webcron.queue.models import QueuedRun


class Turn(NamedTuple):
    kind: Literal["follower", "manual", "scheduled", "queued"]
    name: str
    run: QueuedRun | None = None

    @property
    def needs_hit(self) -> bool:
        return self.run.waits_for_hit if self.run else self.kind == "scheduled"


def next_round(state: State, now: float, rules: PassRules) -> list[Turn]:
    """Return all that a pass could start now, in order."""
    if state.file_error:
        return []
    # A quick filter, because the first task waits for this. It must pass all that has a turn.
    records = [
        record
        for record in state.tasks.values()
        if (
            (record.position.next_slot or math.inf) <= now + MAX_EARLY
            or record.position.retry_at is not None
            or record.position.reschedule_at is not None
            or record.last_run.requested_at is not None
        )
        and record.task.lane == rules.lane
        and not chains.blocker(state, record, now)
    ]
    steps = [one.task.name for one in records if chains.is_next_step(state, one, now)]
    first = [Turn("follower", name) for name in steps]
    first += [Turn("manual", one.task.name) for one in records if requested_at(one) is not None]
    due = [one for one in records if _is_wanted(state, one, now, rules)]
    due.sort(key=lambda record: _waiting_since(state, record))
    scheduled = [Turn("scheduled", one.task.name) for one in due if one.task.name not in steps]
    queued = _queued_turns(state, now, rules)
    if queued and due and _queue_goes_first(state, queued, due[0]):
        return first + queued + scheduled
    return first + scheduled + queued


def _is_wanted(state: State, record: TaskState, now: float, rules: PassRules) -> bool:
    """Whether a hit has asked for the task. Each hit gives it one turn, or more for a backlog."""
    position = record.position
    asked_at = _asked_at(position.reschedule_at or math.inf, record.last_run.ended, rules)
    wanted_at = min(asked_at, now)
    if position.schedule_since > asked_at or not is_due(
        state, record, wanted_at, rules.no_early_start
    ):
        return False
    is_waiting = position.retry_at is not None or position.reschedule_at is not None
    has_backlog = record.task.catch_up > 1 and (record.next_slot or math.inf) <= wanted_at
    has_had_turn = asked_at <= (record.last_run.scheduled_start or 0) <= now
    return not has_had_turn or (has_backlog and not is_waiting)


def _asked_at(due: float, last_end: float, rules: PassRules) -> float:
    """A `Reschedule` with no delay needs a real hit, or "stay_awake" would spin on it."""
    return rules.hit_at if due <= last_end else rules.wanted_at


def _waiting_since(state: State, record: TaskState) -> float:
    """Return when it fell due. A backlog counts from its last turn."""
    last_turn = record.last_run.scheduled_start if record.task.catch_up > 1 else None
    return max(next_due(state, record) or 0, last_turn or 0)


def _queued_turns(state: State, now: float, rules: PassRules) -> list[Turn]:
    runs = []
    for record in map(state.by_id, state.queue.waiting):
        if record and record.task.lane == rules.lane and gap_end(state, record) <= now:
            due = [
                (run, record.task.name)
                for run in waiting_runs(state, record)
                if run.due <= now
                and (not run.waits_for_hit or run.due <= _asked_at(run.due, run.ended, rules))
            ]
            is_held = chains.blocker(state, record, now) or _gives_way(state, record, now, rules)
            runs += [] if is_held or _slot_goes_first(state, record, now, rules) else due
    runs.sort(key=lambda pair: (-pair[0].priority, pair[0].due, pair[0].id))
    return [Turn("queued", name, run) for run, name in runs]


def _slot_goes_first(state: State, record: TaskState, now: float, rules: PassRules) -> bool:
    """Whether the task's next start is kept for its due slot, since each restarts its "min_gap".

    That begins with the first hit after the slot.
    If its slots come faster than the gap allows, they take turns with the queue.
    """
    gap, due = record.task.min_gap, next_due(state, record)
    if not gap or due is None or due > now or (due_without_gap(record) or 0) > rules.wanted_at:
        return False
    return due > (record.last_run.scheduled_start or 0) + gap


def _gives_way(state: State, record: TaskState, now: float, rules: PassRules) -> bool:
    """Whether a task of its chain waits in another lane. A long queue would never let it start."""
    return any(
        other.task.lane != rules.lane
        and (requested_at(other) is not None or _is_wanted(state, other, now, rules))
        and not chains.blocker(state, other, now)
        for other in chains.relatives(state, record)
    )


def _queue_goes_first(state: State, queued: list[Turn], oldest: TaskState) -> bool:
    """The longest overdue goes first, but a scheduled task waits for one queued run at most."""
    since = _waiting_since(state, oldest)
    ends = (
        totals.ended
        for totals in state.queue.totals.values()
        if (record := state.by_id(totals.task)) and record.task.lane == oldest.task.lane
    )
    is_older = any(turn.run and turn.run.due < since for turn in queued)
    return is_older and max(ends, default=0) < since


def fits_budget(
    turn: Turn,
    task: Task,
    budget: float,
    left: float,
    *,
    background: bool,
    longest_recent_run: Callable[[], float | None],
) -> bool:
    """Whether a pass may take this turn after another. Without background it is cut to fit."""
    if background:
        return left > 0 or turn.kind == "follower"
    if left > task.timeout:
        return True
    if turn.run and left >= budget / 2 and (longest := longest_recent_run()) is not None:
        return longest < budget / 2
    return left >= 0.9 * budget
