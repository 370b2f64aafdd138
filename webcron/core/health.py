"""The one verdict behind /health, strict=1, alerts, `webcron status` and the dashboard."""

import math

from webcron.core.models import FAILURES, Problem, RequestState, State, TaskState
from webcron.core.scheduling import next_due
from webcron.core.text import format_time, plural, quoted

NO_HIT = "No hit has come yet: point an uptime monitor or a page at webcron."
OVERRUN = 5  # An attempt that is this many seconds past its limit has lost its runner.
RUNNER_START_TIMEOUT = 30
RUNNER_DIED = (
    "The runner ended before its pass did. If this lasts, check WEBCRON_PYTHON, and the "
    "host's limits on processes, memory and disk."
)


def assess(state: State, requests: RequestState, host_problems: list[Problem]) -> list[Problem]:
    """All problems and warnings, also those that will begin later if nothing runs until then."""
    problems = [
        Problem("runner", launch.error)
        if launch.error
        else Problem("runner", RUNNER_DIED, since=launch.at + RUNNER_START_TIMEOUT)
        for launch in requests.launches.values()
    ]
    problems += [*state.meta.file_problems, *host_problems]
    if not requests.last_hit:
        problems.append(Problem("no hit", NO_HIT))
    for name, record in state.tasks.items():
        if record.is_active and record.failure.message:
            message = f"Task {quoted(name)} failed: {record.failure.message}"
            problems.append(Problem("failed", message, name))
        if (due := _overdue_from(record)) < math.inf:
            when = format_time(due, record.task.timezone)
            message = f"Task {quoted(name)} is overdue since {when}: has the pinger stopped?"
            problems.append(Problem("overdue", message, name, since=due + state.options.late_after))
    if stuck := [alert for alert in state.alerts if alert.error]:
        message = f"{plural(len(stuck), 'alert')} not delivered yet. {stuck[-1].error}."
        problems.append(Problem("alerts", message, level="warning"))
    return problems


def _overdue_from(record: TaskState) -> float:
    due = record.running.deadline if record.running and record.is_active else next_due(record)
    # A slot from before webcron knew the task says nothing about the pinger.
    return math.inf if due is None else max(due, record.position.schedule_since)


def condition(record: TaskState, is_late: bool, now: float) -> str:
    """A task's state in a word."""
    for word, applies in {
        "deleted": record.is_removed,
        "broken": record.definition.broken,
        "running": record.running and now < record.running.deadline + OVERRUN,
        "paused": record.position.paused,
        "disabled": not record.task.enabled,
        "failed": record.failure.message,
        "late": is_late,
        "interrupted": record.running,
        "retrying": record.position.retry_at,
        "new": not record.last_run.outcome,
    }.items():
        if applies:
            return word
    # A failure that gets here was a manual run, which doesn't count against health.
    return "failed" if record.last_run.outcome in FAILURES else str(record.last_run.outcome)
