"""When a task is due, which slot it runs for, and what follows its outcome."""

from msgspec.structs import replace

from webcron.core.models import (
    FAILURES,
    MANUAL,
    AttemptResult,
    RunningAttempt,
    State,
    Task,
    TaskState,
)
from webcron.core.schedules import Every, latest

MAX_EARLY = 30
MAX_RETRY_DELAY = 366 * 86400


def next_due(record: TaskState, *, early: float = 0) -> float | None:
    """When the task wants to run next; a regular slot counts from `early` seconds before."""
    if record.broken or not record.is_active:
        return None
    slot = None if record.next_slot is None else record.next_slot - early
    wishes = [slot, record.retry_at] if record.rescheduled_at is None else [record.rescheduled_at]
    due = min((wish for wish in wishes if wish is not None), default=None)
    if due is not None and record.task.min_gap and record.last_start is not None:
        return max(due, record.last_start + record.task.min_gap)
    return due


def early_tolerance(record: TaskState) -> float:
    """How early a hit may be, so that a pinger with the task's own period misses no slot."""
    schedule = record.task.schedule
    return min(schedule.period / 10, MAX_EARLY) if isinstance(schedule, Every) else 0


def ready_at(record: TaskState) -> float | None:
    return next_due(record, early=early_tolerance(record))


def is_due(record: TaskState, now: float) -> bool:
    ready = ready_at(record)
    return ready is not None and ready <= now


def due_tasks(state: State, now: float) -> list[str]:
    """The longest overdue first, then in file order."""
    due = [record for record in state.records.values() if is_due(record, now)]
    return [record.task.name for record in sorted(due, key=lambda one: next_due(one) or 0)]


def too_late(record: TaskState, slot: float, now: float) -> bool:
    on_schedule = record.retry_at is None and record.rescheduled_at is None
    return on_schedule and record.task.max_late is not None and now - slot > record.task.max_late


def slot_to_run(record: TaskState, now: float) -> float:
    """The slot of a task that is due."""
    if record.rescheduled_at is not None:
        return record.rescheduled_at
    first, reach = record.next_slot, now + early_tolerance(record)
    if first is None or first > reach:
        assert record.slot is not None, "only a retry is due without a new slot"
        return record.slot
    # A single missed slot goes before one that is nearly here. Otherwise a pinger that jitters
    # around the edge of the early_tolerance would keep taking the second and losing the first.
    only_one_missed = record.used and latest(record.schedule, first, now) == first
    if only_one_missed and not too_late(record, first, now):
        return first
    return latest(record.schedule, first, reach)


def slot_after(record: TaskState, moment: float) -> float | None:
    """The first slot after `moment` that no schedule of this task has reached yet."""
    ends = [span[1] for span in (record.used, *record.used_before) if span]
    return record.schedule.after(max([moment, *ends]))


def plan(record: TaskState, now: float) -> TaskState:
    return replace(record, next_slot=slot_after(record, now), planned=now)


def use_slot(record: TaskState, slot: float, now: float) -> TaskState:
    first, last = record.used or (slot, slot)
    record = replace(record, slot=slot, used=(min(first, slot), max(last, slot)))
    return replace(plan(record, now), retry_at=None, rescheduled_at=None)


def time_limit(task: Task, budget: float, background: bool) -> float:
    return task.timeout if background else min(task.timeout, budget)


def fits(task: Task, budget_left: float, background: bool) -> bool:
    """Whether a pass may start this task after another one."""
    return budget_left > (0 if background else task.timeout)


def start(record: TaskState, now: float, timeout: float, source: str) -> TaskState:
    if source == MANUAL:
        return replace(
            record,
            running=RunningAttempt(now, 1, now, now + timeout, source, record.seen),
            last_start=now,
        )
    slot = slot_to_run(record, now)
    claim = RunningAttempt(slot, record.failures + 1, now, now + timeout, source, record.seen)
    record = use_slot(record, slot, now)
    return replace(record, running=claim, last_start=now, last_scheduled_start=now)


def skip(record: TaskState, slot: float, now: float) -> TaskState:
    return replace(use_slot(record, slot, now), last_outcome="skipped")


def is_final(record: TaskState, claim: RunningAttempt, ending: AttemptResult) -> bool:
    failed = ending.outcome in FAILURES and claim.source != MANUAL
    return failed and (ending.final or claim.attempt > record.task.retries)


def finish(
    record: TaskState, claim: RunningAttempt, ending: AttemptResult, now: float
) -> TaskState:
    """What follows an outcome."""
    record = replace(record, running=None, last_outcome=ending.outcome)
    if ending.outcome == "ok":
        return replace(record, last_success=claim.started, failing=None, failures=0, retry_at=None)
    if claim.source == MANUAL:
        return record
    if is_final(record, claim, ending):
        return replace(record, failing=ending.message or ending.outcome, failures=0)
    # A pause or a new schedule that came during the attempt outranks what the attempt asks for.
    overtaken = not record.is_active or record.seen != claim.seen
    if ending.outcome == "rescheduled":
        again = None if overtaken else max(ending.again or now, now)
        return replace(record, failing=None, failures=0, rescheduled_at=again)
    if overtaken:
        return record
    # An interruption is found at the next hit, which can be long after it happened.
    ended = min(now, claim.deadline) if ending.outcome == "interrupted" else now
    return replace(record, failures=claim.attempt, retry_at=ended + retry_delay(record, claim))


def retry_delay(record: TaskState, claim: RunningAttempt) -> float:
    growth = record.task.retry_backoff ** (claim.attempt - 1)
    return min(record.task.retry_delay * growth, MAX_RETRY_DELAY)
