"""Which alerts go out, what they say, and when an undelivered one is tried again."""

from msgspec.structs import replace

from webcron.core.models import (
    FAILURES,
    MANUAL,
    Alert,
    AttemptResult,
    Problem,
    RunningAttempt,
    State,
    TaskState,
)
from webcron.core.text import format_time, plural

REPEAT_AFTER = 12 * 3600
KEEP_FOR = 86400
MAX_ALERTS = 1000
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 60, 900
MAX_OUTPUT_SHOWN = 1000
MAX_PROBLEMS_SHOWN = 20


def _add(state: State, subject: str, title: str, body: str, now: float, *, good: bool) -> None:
    if state.options.notify:
        alert = Alert(subject, f"webcron: {title}", body, now, now, good_news=good)
        state.alerts = [*state.alerts, alert][-MAX_ALERTS:]


def after_attempt(
    state: State,
    record: TaskState,
    attempt: RunningAttempt,
    result: AttemptResult,
    is_final: bool,
    now: float,
) -> TaskState:
    name, when = record.task.name, format_time(attempt.started, record.task.timezone)
    alerted_at = record.failure.alerted_at
    if alerted_at is not None and result.outcome not in FAILURES and attempt.source != MANUAL:
        body = f"{name} works again: its run at {when} succeeded."
        _add(state, name, f"{name} recovered", body, now, good=True)
        return record.with_failure(alerted_at=None)
    alerted_lately = alerted_at is not None and now - alerted_at < REPEAT_AFTER
    if alerted_lately or not state.options.notify or not is_final:
        return record
    tries = plural(attempt.attempt, "attempt")
    body = f"{name} failed at {when}, after {tries}: {record.failure.message}"
    if result.output.strip():
        body += f"\n\nThe end of its output:\n{result.output[-MAX_OUTPUT_SHOWN:]}"
    _add(state, name, f"{name} failed", body, now, good=False)
    return record.with_failure(alerted_at=now)


def next_work(state: State, problems: list[Problem], now: float) -> float | None:
    """When an alert next has to be queued or sent."""
    times = [_problems_due(state, problems), *(_try_at(alert, now) for alert in state.alerts)]
    return min((time for time in times if time is not None), default=None)


def _messages(problems: list[Problem]) -> list[str]:
    return [p.message for p in problems if p.level == "problem" and p.cause in ("file", "host")]


def _problems_due(state: State, problems: list[Problem]) -> float | None:
    messages, alerted = _messages(problems), state.meta.problems_alerted
    if not state.options.notify or not (messages or alerted):
        return None
    is_new = not messages or not set(messages) <= set(alerted)
    return 0 if is_new else state.meta.problems_alerted_at + REPEAT_AFTER


def report_problems(state: State, problems: list[Problem], now: float) -> None:
    due, messages = _problems_due(state, problems), _messages(problems)
    if due is None or due > now:
        return
    if messages:
        title, lines = plural(len(messages), "problem"), messages[:MAX_PROBLEMS_SHOWN]
    else:
        when = format_time(now, state.options.timezone)
        title, lines = "recovered", [f"No problem is left at {when}."]
    _add(state, "", title, "\n".join(lines), now, good=not messages)
    state.meta.problems_alerted, state.meta.problems_alerted_at = messages, now


def _try_at(alert: Alert, now: float) -> float:
    """A time far ahead means that the clock was set back. The alert must not wait for it."""
    return now if alert.try_at > now + 3600 else alert.try_at


def claim_due(state: State, now: float, delivery_seconds: float) -> list[Alert]:
    """The alerts to deliver now. They are postponed meanwhile, so no other pass sends them."""
    fresh = [one for one in state.alerts if now - one.created < KEEP_FOR and state.options.notify]
    due = [alert for alert in fresh if _try_at(alert, now) <= now]
    later = now + delivery_seconds + MIN_RETRY_DELAY
    state.alerts = [replace(a, try_at=later) if _try_at(a, now) <= now else a for a in fresh]
    return due


def identity(alert: Alert) -> tuple[str, str, float]:
    return alert.subject, alert.title, alert.created


def record_delivery(state: State, tried: list[Alert], destinations: set[str], now: float) -> None:
    """Drop the alerts that reached every destination, and set the next try of the others."""
    results = {identity(alert): alert for alert in tried}
    waiting = []
    for alert in state.alerts:
        result = results.get(identity(alert))
        if result is None:
            waiting.append(alert)
        elif not destinations <= set(result.sent_to):
            delay = min(max((now - alert.created) / 10, MIN_RETRY_DELAY), MAX_RETRY_DELAY)
            waiting.append(replace(result, try_at=now + delay))
    state.alerts = waiting


def unsent(due: list[Alert], postponed: list[Alert], destination: str) -> list[Alert]:
    """What to send there now. A "recovered" must not arrive before its "failed"."""
    oldest = {a.subject: a.created for a in reversed(postponed) if destination not in a.sent_to}
    missing = [alert for alert in due if destination not in alert.sent_to]
    return [alert for alert in missing if alert.created <= oldest.get(alert.subject, alert.created)]
