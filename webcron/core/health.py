"""The one verdict behind /health, strict=1, `webcron status` and the dashboard."""

import math

from webcron.core.models import FAILURES, State, TaskState
from webcron.core.scheduling import next_due
from webcron.core.text import format_time, quoted

NO_HIT = "No hit has come yet: point an uptime monitor or a page at webcron."
OVERRUN = 5  # An attempt that is this far past its limit has lost its runner.


def late_at(record: TaskState, late_after: float) -> float:
    due = next_due(record)
    if record.running:
        due = record.running.deadline
    # Slots from before webcron knew the task say nothing about the pinger.
    return math.inf if due is None else max(due, record.seen) + late_after


def trouble_from(record: TaskState, late_after: float) -> float:
    if not record.is_active:
        return math.inf
    return -math.inf if record.failing else late_at(record, late_after)


def unhealthy_from(state: State, problems: list[str]) -> float:
    """When `verdict` stops being empty, if nothing runs until then."""
    late_after = state.options.late_after
    times = (trouble_from(record, late_after) for record in state.records.values())
    return -math.inf if problems else min(times, default=math.inf)


def verdict(state: State, problems: list[str], last_hit: float | None, now: float) -> list[str]:
    lines = [*problems] if last_hit else [*problems, NO_HIT]
    late_after = state.options.late_after
    for name, record in state.records.items():
        if now <= trouble_from(record, late_after):
            continue
        if record.failing:
            lines.append(f"Task {quoted(name)} failed: {record.failing}")
        if now > (late := late_at(record, late_after)):
            since = format_time(late - late_after, record.task.timezone)
            lines.append(f"Task {quoted(name)} is overdue since {since}: has the pinger stopped?")
    return lines


def condition(record: TaskState, late_after: float, now: float) -> str:
    """A task's state in a word."""
    running = record.running and now < record.running.deadline + OVERRUN
    for word, applies in {
        "deleted": record.removed is not None,
        "broken": record.broken,
        "running": running,
        "paused": record.paused,
        "disabled": not record.task.enabled,
        "failed": record.failing,
        "late": now > late_at(record, late_after),
        "interrupted": record.running,
        "retrying": record.retry_at,
        "new": not record.last_outcome,
    }.items():
        if applies:
            return word
    # What is left of failures is a manual run, which doesn't count against health.
    return "failed" if record.last_outcome in FAILURES else str(record.last_outcome)
