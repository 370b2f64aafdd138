"""A task that is off: paused, disabled or removed. Its slots of that time are skipped."""

import math

from webcron.core import fates
from webcron.core.schedules import truncate_to_ms
from webcron.core.slots import cancel_retries, has_first_run_ahead, plan_next_slot, unrun_slots
from webcron.core.state import Skip, TaskState

PAUSED = "it was paused"


def set_paused(
    record: TaskState, paused: bool, now: float, until: float | None = None
) -> TaskState:
    if paused == record.position.paused:
        return record.with_position(paused_until=until)
    record = skip_while_off(record, now).with_position(paused=paused, paused_until=until)
    if paused:
        return record.with_position(paused_at=now)
    return reactivate(record, now) if record.is_active else record


def end_timed_pause(record: TaskState, now: float) -> TaskState:
    """Resume a task as of the end of its pause. A slot at that very time runs."""
    until = record.position.paused_until
    return set_paused(record, False, until - 0.001) if until and until <= now else record


def skip_while_off(record: TaskState, now: float) -> TaskState:
    """If the task is off, skip its slots up to now."""
    if record.is_active or has_first_run_ahead(record):
        return record
    cause = PAUSED if record.position.paused else "it was disabled"
    cause = "it was removed from the tasks file" if record.is_removed else cause
    if not (slots := unrun_slots(record, now + 0.001)) and (record.next_slot or math.inf) > now:
        return record
    record = fates.skip(record, slots, cause, now).with_position(triggers=[], held_triggers=[])
    return plan_next_slot(record, now)


def skips_so_far(record: TaskState, now: float) -> list[Skip]:
    """Return the skips that are not in the history yet, with those of a pause that goes on."""
    return skip_while_off(record, now).position.skips


def skip_of_pause(record: TaskState) -> Skip | None:
    """Return the slots that are noted as skipped by the task's last pause."""
    last, since = record.position.skips[-1:], record.position.paused_at
    return next((one for one in last if one.cause == PAUSED and one.noted_at >= since), None)


def first_slot_of_pause(record: TaskState) -> float:
    """Return when a pause began to cost slots, or will. It counts none, so it is quick."""
    skip = skip_of_pause(record)
    return skip.first if skip else record.next_slot or math.inf


def reactivate(record: TaskState, now: float) -> TaskState:
    """Go on after being off. If a later slot comes, it takes the place of a waiting retry."""
    if (previous := record.position.previous) and (previous.next_slot or math.inf) <= now:
        record = record.with_position(previous=None)  # Undoing the edit would revive that slot.
    if has_first_run_ahead(record):
        start = truncate_to_ms(now)
        return record.with_position(schedule_since=now, anchor=start, next_slot=start)
    if record.next_slot is None:
        return record
    if record.position.retry_at is not None:
        cause = record.failure.retry_cause or "it failed"
        message = f"{cause}, and a pause ended its retries"
        record = record.with_failure(message=message, last_line="", excerpt="")
    return cancel_retries(record)
