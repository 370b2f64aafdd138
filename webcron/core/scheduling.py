"""When a task is due, which slot it claims, what follows its outcome, and when work is next due."""

import math
from itertools import dropwhile

from msgspec import Struct
from msgspec.structs import replace

from webcron.core import alerts
from webcron.core.models import (
    FAILURES,
    MAIN_LANE,
    MANUAL,
    QUEUE,
    UPKEEP_LANE,
    AttemptResult,
    HistoryEntry,
    Problem,
    RunningAttempt,
    State,
    Task,
    TaskState,
)
from webcron.core.schedules import (
    MAX_COUNT,
    After,
    Every,
    count_slots,
    is_at_most_daily,
    latest_slot,
    oldest_of_last,
    truncate_to_ms,
)
from webcron.core.text import format_duration

MAX_EARLY = 30
MAX_RETRY_DELAY = 366 * 86400
RECENT_RUNS = 10
MAX_SERIES = 8
HELD_UP_AFTER = 30
CLOCK_CORRECTION = 3 * 3600
STOPPED = AttemptResult("stopped", "it was stopped by hand")
INTERRUPTED = AttemptResult(
    "interrupted", "nobody saw its end: the machine or webcron's runner stopped"
)


class PassRules(Struct, frozen=True):
    """What a pass's circumstances change about a claim."""

    source: str = "tick"
    lane: str = MAIN_LANE
    max_timeout: float = math.inf
    no_early_start: bool = False  # The timer is on, so the next hit doesn't matter.


def next_due(record: TaskState, *, early: float = 0) -> float | None:
    """When the task should run next. A regular slot counts from `early` seconds before."""
    if record.definition.broken or not record.is_active:
        return None
    position, due = record.position, record.position.reschedule_at
    if due is None and record.task.catch_up > 1:
        due = position.retry_at  # A slot's retries end before the next slot starts.
    if due is None:
        slot = None if record.next_slot is None else record.next_slot - early
        due = min((time for time in (slot, position.retry_at) if time is not None), default=None)
    return None if due is None else _after_min_gap(record, due)


def _after_min_gap(record: TaskState, due: float) -> float:
    gap, started = record.task.min_gap, record.last_run.started
    return max(due, started + gap) if gap and started is not None else due


def requested_at(record: TaskState) -> float | None:
    """When Run now was pressed, if that run is still to start."""
    time = record.last_run.requested_at
    if time is None or record.definition.broken or record.is_removed or record.running:
        return None
    return time


def queue_due(state: State, record: TaskState) -> float | None:
    """When the task's first run in the queue may start."""
    run = state.queue.first_waiting.get(record.id)
    if run is None or record.definition.broken or not record.is_active:
        return None
    return _after_min_gap(record, run.due)


def early_tolerance(record: TaskState, no_early_start: bool) -> float:
    """How early a hit may be, so that a pinger with the task's own period misses no slot."""
    schedule = record.task.schedule
    return (
        min(schedule.period / 10, MAX_EARLY)
        if isinstance(schedule, Every) and not no_early_start
        else 0
    )


def ready_at(record: TaskState, no_early_start: bool) -> float | None:
    return (
        None if record.running else next_due(record, early=early_tolerance(record, no_early_start))
    )


def is_due(record: TaskState, now: float, no_early_start: bool) -> bool:
    ready = ready_at(record, no_early_start)
    return ready is not None and ready <= now


def has_backlog(record: TaskState, since: float) -> bool:
    """Whether it has a further slot from before `since`, or from the task that it follows."""
    position = record.position
    is_waiting = position.retry_at is not None or position.reschedule_at is not None
    is_behind = record.task.catch_up > 1 and (record.next_slot or since) < since
    return not is_waiting and (is_behind or bool(position.triggers))


def due_tasks(state: State, now: float, rules: PassRules) -> list[str]:
    """The longest overdue first, then in file order. A backlog counts from its last turn."""

    def waiting_since(record: TaskState) -> float:
        last_turn = record.last_run.scheduled_start if record.task.catch_up > 1 else None
        return max(next_due(record) or 0, last_turn or 0)

    # A quick filter, because the first task waits for this. It must pass all that `is_due` does.
    in_lane = [
        record
        for record in state.tasks.values()
        if (
            (record.position.next_slot or 0) <= now + MAX_EARLY
            or record.position.retry_at is not None
            or record.position.reschedule_at is not None
        )
        and record.task.lane == rules.lane
    ]
    due = sorted(
        (one for one in in_lane if is_due(one, now, rules.no_early_start)), key=waiting_since
    )
    return [] if state.file_error else [record.task.name for record in due]


def next_work(
    state: State, problems: list[Problem], now: float, no_early_start: bool
) -> dict[str, float]:
    """When a pass next has something to do, for each lane that will have anything."""
    work: list[tuple[str, float | None]] = []
    has_file = not state.file_error
    for record in state.tasks.values():
        if record.running:  # Its runner may be dead. Only the lane's lock can tell.
            work.append((record.running.lane, 0))
        elif clock_was_corrected(record, now):
            work.append((record.task.lane, 0))
        elif has_file:
            work.append((record.task.lane, ready_at(record, no_early_start)))
            work.append((record.task.lane, queue_due(state, record)))
            work.append((record.task.lane, requested_at(record)))
    work.append((UPKEEP_LANE, alerts.next_work(state, problems, now)))
    earliest: dict[str, float] = {}
    for lane, time in work:
        if time is not None:
            earliest[lane] = min(time, earliest.get(lane, time))
    return earliest


def clock_was_corrected(record: TaskState, now: float) -> bool:
    """Whether the task's stored times lie so far ahead that they came from a wrong clock."""
    position = record.position
    newest = max(position.schedule_since, position.planned_at, record.last_run.started or 0)
    return now < newest - CLOCK_CORRECTION


def is_too_late(record: TaskState, slot: float, now: float) -> bool:
    on_schedule = record.position.retry_at is None and record.position.reschedule_at is None
    return on_schedule and record.task.max_late is not None and now - slot > record.task.max_late


def slot_to_run(record: TaskState, now: float, no_early_start: bool) -> float:
    """The slot of a task that is due."""
    position = record.position
    if position.reschedule_at is not None:
        return position.reschedule_at
    first, limit = record.next_slot, now + early_tolerance(record, no_early_start)
    if first is None or first > limit or (record.task.catch_up > 1 and position.retry_at):
        assert position.slot is not None, "only a retry is due without a new slot"
        return position.slot
    if position.triggers:
        return position.triggers[0]
    if record.task.until:
        now, limit = min(now, record.task.until), min(limit, record.task.until)
    if record.task.catch_up > 1:
        # Of the slots from before webcron knew the schedule, only the last one runs.
        first = latest_slot(record.schedule, first, min(position.schedule_since, limit))
        last = latest_slot(record.schedule, first, now)
        return oldest_of_last(record.schedule, first, last, record.task.catch_up)
    # A single overdue slot goes before one that is within the early tolerance. Otherwise a
    # pinger that jitters around the edge of the tolerance would keep missing the first.
    only_one_overdue = position.used and latest_slot(record.schedule, first, now) == first
    if only_one_overdue and not is_too_late(record, first, now):
        return first
    slot = latest_slot(record.schedule, first, limit)
    for series_first, series_last in sorted(position.run_series, reverse=True):
        if first < series_first <= slot <= series_last:
            slot = latest_slot(record.schedule, first, series_first - 1)
    return slot


def count_unrun(record: TaskState, end: float, *, not_before: float = 0) -> int:
    """The slots before `end` that were never run. Those from before the schedule don't count."""
    position = record.position
    if position.next_slot is None:
        return 0
    first = max(position.next_slot, truncate_to_ms(position.schedule_since), not_before)
    return count_slots(record.schedule, first, min(end, (record.task.until or end) + 0.001))


def unused_slot_after(record: TaskState, moment: float) -> float | None:
    """The first slot after `moment`, and after every slot that this task has used."""
    ends = [span[1] for span in (record.position.used, *record.position.used_before) if span]
    slot = record.schedule.after(max([moment, *ends]))
    for first, last in sorted(record.position.run_series):
        slot = record.schedule.after(last) if slot and first <= slot <= last else slot
    return slot


def plan_next_slot(record: TaskState, now: float) -> TaskState:
    slot = now if record.position.triggers else unused_slot_after(record, now)
    return record.with_position(next_slot=slot, planned_at=now)


def use_slot(record: TaskState, slot: float, now: float) -> TaskState:
    catches_up = record.task.catch_up > 1
    if catches_up and (record.position.reschedule_at or record.position.retry_at):
        return record.with_position(slot=slot, retry_at=None, reschedule_at=None)
    if isinstance(record.schedule, After):
        triggers = [one for one in record.position.triggers if one != slot]
        return record.with_position(
            slot=slot,
            triggers=triggers,
            next_slot=now if triggers else None,
            retry_at=None,
            reschedule_at=None,
        )
    first, last = record.position.used or (slot, slot)
    used = (min(first, slot), max(last, slot))
    record = record.with_position(slot=slot, used=used, retry_at=None, reschedule_at=None)
    series = record.position.run_series
    if is_at_most_daily(record.schedule) and not any(a <= slot <= b for a, b in series):
        continues = series and record.schedule.after(series[-1][1]) == slot
        series = [*series[:-1], (series[-1][0], slot)] if continues else [*series, (slot, slot)]
    record = record.with_position(run_series=series[-MAX_SERIES:], planned_at=now)
    return record.with_position(next_slot=unused_slot_after(record, slot if catches_up else now))


def cancel_retries(record: TaskState) -> TaskState:
    return record.with_failure(attempts=0).with_position(retry_at=None)


def fits_budget(task: Task, budget: float, left: float, background: bool) -> bool:
    """Whether a pass may start this task after another one. Without background it is cut to fit."""
    return left > 0 if background else left > task.timeout or left >= 0.9 * budget


def claim(
    state: State, name: str, now: float, rules: PassRules
) -> RunningAttempt | HistoryEntry | None:
    """Mark a task as running, and use up its slot.

    Returns the attempt to run, the history entry of a skipped slot, or None if nothing is due.
    """
    record, source = state.tasks.get(name), rules.source
    if record is None or record.definition.broken or record.is_removed:
        return None
    if record.running or record.task.lane != rules.lane:
        return None
    slot, number, missed = now, 1, 0
    if source != MANUAL:
        if not is_due(record, now, rules.no_early_start):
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
    attempt = RunningAttempt(
        slot,
        number,
        now,
        deadline,
        source,
        record.position.schedule_since,
        record.task.lane,
        missed,
    )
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
    due = max(next_due(record) or now, record.position.schedule_since, record.last_run.started or 0)
    enough = min((now - due) / 2, HELD_UP_AFTER) if has_missed else HELD_UP_AFTER
    if now - due < enough:
        return ""
    overlaps = [
        (min(run.seconds, run.started + run.seconds - due), name)
        for name, other in state.tasks.items()
        if (run := other.last_run).seconds >= enough
        and run.started
        and other.task.lane == record.task.lane
    ]
    overlap, name = max(overlaps, default=(0, ""))
    return name if overlap >= enough and name != record.task.name else ""


def release(state: State, before: TaskState, attempt: RunningAttempt) -> None:
    """Undo the claim of an attempt that never began, so that the task keeps its slot."""
    record = state.by_id(before.id)
    if record and record.running == attempt:
        record = replace(record, last_run=before.last_run)
        is_unchanged = record.is_active and record.position.schedule_since == attempt.schedule_since
        if is_unchanged and not record.position.triggers:
            record = replace(record, position=before.position)
        state.tasks[record.task.name] = record


def finish(
    state: State, name: str, attempt: RunningAttempt, result: AttemptResult, now: float
) -> None:
    """Apply an attempt's outcome, and queue the alert that it calls for."""
    record = state.tasks.get(name)
    if record and record.running == attempt:
        is_final = is_final_failure(record.task, attempt, result)
        record = record.with_last_run(running=None, outcome=result.outcome, seconds=result.seconds)
        if attempt.source == QUEUE:  # Its retry or failure is kept in the queue.
            record = record.with_last_run(queued_end=now)
            if result.outcome == "ok":
                record = record.with_last_run(success=attempt.started).with_failure(message=None)
        elif is_final:
            record = record.with_failure(message=result.message or result.outcome, attempts=0)
        else:
            record = _after_outcome(record, attempt, result, now)
        state.tasks[name] = alerts.after_attempt(state, record, attempt, result, is_final, now)
        if result.outcome == "ok" and attempt.source != QUEUE:
            _trigger_followers(state, name, attempt.slot, now)


def history_entry(name: str, attempt: RunningAttempt, result: AttemptResult) -> HistoryEntry:
    start = (name, attempt.slot, attempt.attempt, attempt.started, result.seconds)
    return HistoryEntry(
        *start, result.outcome, result.message, result.output, attempt.source, attempt.missed
    )


def is_final_failure(task: Task, attempt: RunningAttempt, result: AttemptResult) -> bool:
    has_failed = result.outcome in FAILURES and attempt.source != MANUAL
    return has_failed and (result.gave_up or attempt.attempt > task.retries)


def followers(state: State, name: str) -> list[TaskState]:
    # While the tasks file is broken, the index can name a task that has been erased.
    records = map(state.tasks.get, state.meta.followers.get(name, ()))
    return [record for record in records if record and record.is_active]


def has_follower_from_other_lane(state: State, lane: str, since: float, now: float) -> bool:
    """Whether a success in another lane made a follower in `lane` due, from `since` to `now`."""
    return any(
        one.task.lane == lane and one.position.triggers and since <= (one.next_slot or 0) <= now
        for name in state.meta.followers
        if name in state.tasks and state.tasks[name].task.lane != lane
        for one in followers(state, name)
    )


def _trigger_followers(state: State, name: str, slot: float, now: float) -> None:
    for record in followers(state, name):
        position, slots = record.position, [*record.position.triggers, slot]
        state.tasks[record.task.name] = record.with_position(
            triggers=slots[-record.task.catch_up :],
            dropped_slots=position.dropped_slots + max(0, len(slots) - record.task.catch_up),
            next_slot=position.next_slot or now,
        )


def _after_outcome(
    record: TaskState, attempt: RunningAttempt, result: AttemptResult, now: float
) -> TaskState:
    """For every outcome but a final failure."""
    if result.outcome == "ok":
        record = record.with_last_run(success=attempt.started)
        return cancel_retries(record).with_failure(message=None)
    if attempt.source == MANUAL:
        return record
    if result.outcome == "stopped":
        return cancel_retries(record)
    # A pause or a schedule edit during the attempt overrides its retry or its Reschedule.
    overridden = not record.is_active or record.position.schedule_since != attempt.schedule_since
    if result.outcome == "rescheduled":
        due = None if overridden else max(result.reschedule_at or now, now)
        return record.with_failure(message=None, attempts=0).with_position(reschedule_at=due)
    if overridden:
        return record
    retry_at = retry_time(record.task, attempt, result, now)
    return record.with_failure(attempts=attempt.attempt).with_position(retry_at=retry_at)


def retry_time(task: Task, attempt: RunningAttempt, result: AttemptResult, now: float) -> float:
    # An interruption is found at the next hit, which can be long after it happened.
    ended = min(now, attempt.deadline) if result.outcome == "interrupted" else now
    delay = task.retry_delay * task.retry_backoff ** (attempt.attempt - 1)
    return ended + min(delay, MAX_RETRY_DELAY)
