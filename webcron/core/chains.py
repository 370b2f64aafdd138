"""Tasks that run "after" another. A chain is one unit for each slot.

Its steps pass their work on in files that webcron can't see. So a follower runs only between a
success of its leader and that leader's next start.
"""

import math
from collections.abc import Iterable

from webcron.alerts import rules as alert_rules
from webcron.core import fates, pauses
from webcron.core.due import gap_end, next_due
from webcron.core.schedules import After
from webcron.core.slots import cancel_retries, unrun_slots
from webcron.core.state import State, TaskState
from webcron.text import quoted


def descendants(state: State, record: TaskState) -> list[TaskState]:
    found, seen = [record], {record.task.name}
    for leader in found:
        for name in state.meta.followers.get(leader.task.name, ()):
            # While the tasks file is broken, the index can have a circle, or an erased task.
            if name in state.tasks and name not in seen and not state.tasks[name].is_removed:
                seen.add(name)
                found.append(state.tasks[name])
    return found[1:]


def ancestors(state: State, record: TaskState) -> list[TaskState]:
    found = {record.task.name: record}
    while isinstance(link := record.task.schedule, After) and link.task not in found:
        if link.task not in state.tasks:
            break
        found[link.task] = record = state.tasks[link.task]
    return [*found.values()][1:]


def relatives(state: State, record: TaskState) -> list[TaskState]:
    return [*ancestors(state, record), *descendants(state, record)]


def is_in_chain(state: State, record: TaskState) -> bool:
    return isinstance(record.task.schedule, After) or record.task.name in state.meta.followers


def is_next_step(state: State, record: TaskState, now: float) -> bool:
    """Whether it is due for its first attempt after its leader's success."""
    return awaits_first_attempt(record) and (next_due(state, record) or math.inf) <= now


def awaits_first_attempt(record: TaskState) -> bool:
    """Whether its leader has succeeded, and it has yet to start for that."""
    return bool(record.position.triggers) and not _is_unfinished(record)


def _is_unfinished(record: TaskState) -> bool:
    return record.position.retry_at is not None or record.position.reschedule_at is not None


def blocker(state: State, record: TaskState, now: float) -> TaskState | None:
    """What keeps a task from starting in any way: its own attempt, or a task of its chain."""
    return record if state.running(record) else chain_blocker(state, record, now)


def chain_blocker(state: State, record: TaskState, now: float) -> TaskState | None:
    if not is_in_chain(state, record):
        return None
    below = descendants(state, record)
    for other in (*ancestors(state, record), *below):
        if state.running(other):
            return other
    return next((one for one in below if _holds_up(state, one, record, now)), None)


def _holds_up(state: State, follower: TaskState, leader: TaskState, now: float) -> bool:
    if next_due(state, follower) is None or gap_end(state, follower) > now:
        return False
    return leader.task.catch_up > 1 or not _is_unfinished(follower)


def after_leader_ran(state: State, leader: TaskState, now: float) -> None:
    """End its followers' work on earlier slots, because the leader may have replaced its files.

    They can't start while it runs, so this can wait until it is certain that the leader began.
    """
    for record in descendants(state, leader):
        position, cause = record.position, record.failure.retry_cause
        if _is_unfinished(record):
            cause = cause if position.retry_at else "it had rescheduled itself"
            name = alert_rules.leader_name(record.task, leader.task.name)
            message = f"{cause or 'it failed'}, and {name} started again first"
            attempts = max(record.failure.attempts, 1)
            record = cancel_retries(record).with_position(reschedule_at=None)
            record = alert_rules.after_retries_ended(state, record, attempts, message, now)
            record = record.with_failure(message=message, last_line="", excerpt="")
        if position.triggers:
            held = [*position.held_triggers, *position.triggers]
            record = record.with_position(held_triggers=held, triggers=[], next_slot=None)
        state.tasks[record.task.name] = record


def skip_held_slots(state: State, leader: TaskState, now: float) -> None:
    """Skip the slots that wait for the leader's next success, because it has run from the queue."""
    cause = f"a queued run of {quoted(leader.task.name)} started first"
    for record in descendants(state, leader):
        record = fates.skip(record, record.position.held_triggers, cause, now)
        state.tasks[record.task.name] = record.with_position(held_triggers=[])


def awaited_lanes(state: State, members: Iterable[TaskState], until: float, now: float) -> set[str]:
    """Return the lanes in which a chain goes on with its slots up to `until`."""
    found = set()
    for record in members:
        position = record.position
        has_step = is_next_step(state, record, now) and position.triggers[0] <= until
        has_backlog = record.task.catch_up > 1 and not _is_unfinished(record)
        if record.claim and record.claim.slot <= until:
            found.add(record.claim.lane)
        elif has_step or (has_backlog and (next_due(state, record) or math.inf) <= until):
            # If a follower's retry holds it up, nobody waits.
            if (first := blocker(state, record, now)) is None:
                found.add(record.task.lane)
            elif attempt := state.running(first):
                found.add(attempt.lane)
    return found


def trigger_followers(state: State, name: str, slot: float, now: float) -> None:
    for record in filter(None, map(state.tasks.get, state.meta.followers.get(name, ()))):
        record = pauses.end_timed_pause(record, now)
        slots, keep = [*unrun_slots(record, now), slot], record.task.catch_up
        record = record.with_position(triggers=slots, held_triggers=[], next_slot=now)
        if record.is_active:
            record = fates.miss(record, slots[:-keep]).with_position(triggers=slots[-keep:])
        state.tasks[record.task.name] = pauses.skip_while_off(record, now)
