"""Which alerts go out, what they say, and when an undelivered one is tried again."""

from msgspec.structs import replace

from webcron.core.models import (
    FAILURES,
    MANUAL,
    Alert,
    AttemptResult,
    RunningAttempt,
    State,
    TaskState,
)
from webcron.core.scheduling import is_final
from webcron.core.text import format_time, plural

REPEAT_AFTER = 12 * 3600
KEPT_FOR = 86400
MAX_KEPT = 1000
MIN_PAUSE, MAX_PAUSE = 60, 900
OUTPUT_SHOWN = 1000
PROBLEMS_SHOWN = 20


def queue(state: State, subject: str, title: str, body: str, now: float, *, good: bool) -> None:
    if state.options.notify:
        alert = Alert(subject, f"webcron: {title}", body, now, now, good_news=good)
        state.alerts = [*state.alerts, alert][-MAX_KEPT:]


def about_attempt(
    state: State, record: TaskState, claim: RunningAttempt, ending: AttemptResult, now: float
) -> TaskState:
    """Queue what a finished attempt calls for."""
    name, when = record.task.name, format_time(claim.started, record.task.timezone)
    if record.alerted is not None and ending.outcome not in FAILURES and claim.source != MANUAL:
        body = f"{name} works again: its run at {when} succeeded."
        queue(state, name, f"{name} recovered", body, now, good=True)
        return replace(record, alerted=None)
    told_lately = record.alerted is not None and now - record.alerted < REPEAT_AFTER
    if told_lately or not state.options.notify or not is_final(record, claim, ending):
        return record
    body = f"{name} failed at {when}, after {plural(claim.attempt, 'attempt')}: {record.failing}"
    if ending.output.strip():
        body += f"\n\nThe end of its output:\n{ending.output[-OUTPUT_SHOWN:]}"
    queue(state, name, f"{name} failed", body, now, good=False)
    return replace(record, alerted=now)


def problems_due(state: State, problems: list[str]) -> float | None:
    """When the next alert about these problems, or about their end, is due."""
    told = state.meta.problems_alerted
    if not state.options.notify or not (problems or told):
        return None
    is_news = not problems or not set(problems) <= set(told)
    return 0 if is_news else state.meta.problems_alerted_at + REPEAT_AFTER


def about_problems(state: State, problems: list[str], now: float) -> None:
    due = problems_due(state, problems)
    if due is None or due > now:
        return
    if problems:
        title, lines = plural(len(problems), "problem"), problems[:PROBLEMS_SHOWN]
    else:
        title, lines = (
            "recovered",
            [f"No problem is left at {format_time(now, state.options.timezone)}."],
        )
    queue(state, "", title, "\n".join(lines), now, good=not problems)
    state.meta.problems_alerted, state.meta.problems_alerted_at = problems, now


def try_at(alert: Alert, now: float) -> float:
    """After the clock was set back, an alert from "the future" must not wait for it."""
    return now if alert.try_at > now + KEPT_FOR / 24 else alert.try_at


def take_due(state: State, now: float, delivery_seconds: float) -> list[Alert]:
    """The alerts to deliver now. They are put off meanwhile, so no other pass sends them too."""
    fresh = [one for one in state.alerts if now - one.created < KEPT_FOR and state.options.notify]
    due = [alert for alert in fresh if try_at(alert, now) <= now]
    later = now + delivery_seconds + MIN_PAUSE
    state.alerts = [replace(a, try_at=later) if try_at(a, now) <= now else a for a in fresh]
    return due


def identity(alert: Alert) -> tuple[str, str, float]:
    return alert.subject, alert.title, alert.created


def settle(state: State, tried: list[Alert], destinations: set[str], now: float) -> None:
    """Forget the alerts that reached every destination, and set the next try of the others."""
    results = {identity(alert): alert for alert in tried}
    waiting = []
    for alert in state.alerts:
        result = results.get(identity(alert))
        if result is None:
            waiting.append(alert)
        elif not destinations <= set(result.sent_to):
            pause = min(max((now - alert.created) / 10, MIN_PAUSE), MAX_PAUSE)
            waiting.append(replace(result, try_at=now + pause))
    state.alerts = waiting


def owed(due: list[Alert], put_off: list[Alert], destination: str) -> list[Alert]:
    """What to send there now. A "recovered" must not arrive before its "failed"."""
    behind = {a.subject: a.created for a in reversed(put_off) if destination not in a.sent_to}
    unsent = [alert for alert in due if destination not in alert.sent_to]
    return [alert for alert in unsent if alert.created <= behind.get(alert.subject, alert.created)]
