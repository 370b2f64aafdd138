"""What is wrong with the queue, and the alerts about its failed runs.

Both are derived from the failed rows and a stored mark, so no crash can lose a failure.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from webcron.alerts import rules as alert_rules
from webcron.alerts.models import Alert, QueueAlertState
from webcron.core.attempts import HistoryEntry
from webcron.core.problems import Level, Problem
from webcron.core.state import State, TaskState
from webcron.queue.models import FailedRuns, QueuedRun, QueueTotals
from webcron.text import labelled_last_line, last_line, one_line, quoted, shorten

MAX_RUNS = 100_000
MAX_BYTES = 256 * 2**20  # Of all arguments and values.
NEARLY_FULL = 0.8
WARNING_AFTER = 86400
ALERTS_AN_HOUR = 4


def problems(state: State, now: float) -> Iterator[Problem]:
    queue = state.queue
    if queue.error:
        yield Problem("queue", f"No queued run can start. {queue.error}")
    if queue.size >= MAX_RUNS:
        yield Problem(
            "queue",
            f"The queue is full, with {queue.size:,} runs, so it refuses new ones: cancel some.",
        )
    elif queue.size >= NEARLY_FULL * MAX_RUNS:
        message = (
            f"The queue has {queue.size:,} runs, and refuses new ones at {MAX_RUNS:,}: cancel some."
        )
        yield Problem("queue", message, level="warning")
    for record in map(state.by_id, queue.failed):
        if record and (failed := queue.failed[record.id]).count:
            advice = f"Retry or cancel {'it' if failed.count == 1 else 'them'}."
            message = f"{_failure_text(record, failed).rstrip('.')}. {advice}"
            level: Level = "problem" if _is_problem(state, record, now) else "warning"
            error = failed.newest[0].last_error
            excerpt = error.excerpt or labelled_last_line(last_line(error.output, error.message))
            yield Problem("failed", message, record.task.name, level=level, excerpt=excerpt)


def _is_problem(state: State, record: TaskState, now: float) -> bool:
    failed_at = max((run.failed_at or 0 for run in state.queue.failed[record.id].newest), default=0)
    has_worked_since = (state.last_run(record).success or 0) > failed_at
    return record.is_active and not (has_worked_since and now >= failed_at + WARNING_AFTER)


def _failure_text(record: TaskState, failed: FailedRuns) -> str:
    name, last = quoted(record.task.name), failed.newest[0]
    if failed.count == 1:
        return f"Task {name} failed in its queued run {run_name(last)}: {last.message}"
    runs = f"{failed.count:,} failed runs in the queue"
    return f"Task {name} has {runs}. The last is {run_name(last)}: {last.message}"


def run_name(run: QueuedRun | HistoryEntry) -> str:
    return f"{quoted(run.key)} ({one_line(run.label)})" if run.label else quoted(run.key)


def alert_due(state: State, record: TaskState, now: float) -> float | None:
    """When a message about the task's failed runs is next due."""
    told, failed = record.failure.queue_alert, state.queue.failed.get(record.id)
    if not alert_rules.has_readers(state, record.task) or state.queue.error:
        return None
    if failed is None:
        return 0 if told.awaits_recovery and not record.failure.message else None
    if not failed.count:
        return None
    sent_at = [time for time in told.sent_at if time <= now]
    if _failures(state, record) != told.failures or not told.awaits_recovery:
        return sent_at[-ALERTS_AN_HOUR] + 3600 if len(sent_at) >= ALERTS_AN_HOUR else 0
    is_problem = _is_problem(state, record, now)
    return max(sent_at, default=0) + alert_rules.REPEAT_AFTER if is_problem else None


def _failures(state: State, record: TaskState) -> int:
    return state.queue.totals.get(record.id, QueueTotals(record.id)).failures


def add_due_alerts(state: State, now: float) -> None:
    for name, record in state.tasks.items():
        if (due := alert_due(state, record, now)) is None or due > now:
            continue
        told, failed = record.failure.queue_alert, state.queue.failed.get(record.id)
        if failed:
            title = f"{name} failed" + f" in {failed.count:,} queued runs" * (failed.count > 1)
            body = _alert_body(state, record, failed)
            output = failed.newest[0].last_error.output[-alert_rules.MAX_OUTPUT_SHOWN :]
            alert_rules.add(state, Alert(name, title, body, now, now, output=output))
            sent_at = [*told.sent_at, now][-ALERTS_AN_HOUR:]
            told = QueueAlertState(_failures(state, record), sent_at, awaits_recovery=True)
        else:
            body = f"{name} has no failed run left in the queue."
            alert_rules.add(state, Alert(name, f"{name} recovered", body, now, now, good_news=True))
            told = replace(told, awaits_recovery=False)
        state.tasks[name] = record.with_failure(queue_alert=told)


def _alert_body(state: State, record: TaskState, failed: FailedRuns) -> str:
    last, *others = failed.newest
    lines = [last.with_excerpt(_failure_text(record, failed))]
    for run in others:
        lines.append(f"Before it, {run_name(run)}: {run.with_excerpt(shorten(run.message, 200))}")
    lines[-1] += alert_rules.task_details(state, record)
    lines.append("`webcron queue` and the dashboard list the failed runs, to retry or cancel.")
    return "\n".join(lines)
