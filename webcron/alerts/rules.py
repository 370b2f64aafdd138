"""Which alerts are queued and what they say, and when an undelivered one is tried again."""

from msgspec.structs import replace

from webcron.alerts.models import Alert, AlertState
from webcron.core.attempts import FAILURES, AttemptResult, RunningAttempt
from webcron.core.due import next_due
from webcron.core.problems import Problem
from webcron.core.schedules import After
from webcron.core.state import State, TaskState
from webcron.core.task import Task
from webcron.secrets import public_url
from webcron.text import format_time, one_line, plural, quoted, shorten, with_excerpt

REPEAT_AFTER = 12 * 3600
FLAPPING_WITHIN = 3600
LAST_MESSAGE_TRIED_FOR = 86400
MAX_ALERTS, MAX_QUEUE_SIZE = 1000, 2_000_000
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 60, 900
MAX_OUTPUT_SHOWN, MAX_REPORT = 1000, 64 * 1024
MAX_PROBLEMS_SHOWN = 20
# A failed task has an alert of its own. The others are over by the time an alert can be sent.
_NOT_ALERTED = ("failed", "no hit", "overdue", "alerts")


def add(state: State, alert: Alert) -> None:
    """Queue it for the site, and a copy for its task's own "notify", which alone gets reports."""
    record = state.tasks.get(alert.subject)
    own = [replace(alert, task_id=record.id)] if record and record.task.notify else []
    is_for_site = state.has_destinations and not (own and alert.is_report)
    queue = state.alerts = [*state.alerts, *[alert] * is_for_site, *own]
    while (
        len(queue) > MAX_ALERTS or sum(len(a.body) + len(a.output) for a in queue) > MAX_QUEUE_SIZE
    ):
        # The oldest stays, because its age tells that alerts are not arriving.
        queue.remove(next((one for one in queue[1:] if one.is_report or one.task_id), queue[1]))


def has_readers(state: State, task: Task) -> bool:
    """Whether anyone gets the task's messages."""
    return task.notify_on != "never" and (state.has_destinations or bool(task.notify))


def add_last_message(state: State, removed: list[str], now: float) -> None:
    """For the entries of a "notify" that is now empty. It is dropped if WEBCRON_NOTIFY is set."""
    body = (
        'The tasks file no longer has "notify", so this is the last message: the site\'s failures '
        "now reach nobody. If you didn't mean that, add a destination in the dashboard's Settings "
        "or to WEBCRON_NOTIFY, where an upload of the tasks file can't remove it."
    )
    others = [alert for alert in state.alerts if not alert.last_for]
    state.alerts = [*others, Alert("", "alerts are off", body, now, now, last_for=removed)]


def _went_wrong(state: State, told: AlertState, now: float) -> tuple[AlertState, bool]:
    """Note a failure, and say whether to alert. Flapping delays only the recovery notice."""
    if told.alerted_at is None or told.recovery:
        is_flapping = told.began_at is not None and 0 <= now - told.began_at < FLAPPING_WITHIN
        told = AlertState(told.alerted_at, now, now + FLAPPING_WITHIN if is_flapping else 0)
    is_recent = told.alerted_at is not None and abs(now - told.alerted_at) < REPEAT_AFTER
    if is_recent and not (told.site_missed_it and state.has_destinations):
        return told, False
    return replace(told, alerted_at=now, site_missed_it=not state.has_destinations), True


def _recovery_due(told: AlertState, now: float) -> float | None:
    return _wait_until(told.quiet_until, now) if told.recovery else None


def _send_recovery(state: State, subject: str, told: AlertState, now: float) -> AlertState:
    if not told.recovery or _wait_until(told.quiet_until, now) > now:
        return told
    if subject and state.tasks[subject].id in state.queue.failed:
        return told
    add(state, Alert(subject, *told.recovery, now, now, good_news=True))
    return AlertState(began_at=told.began_at)


def after_attempt(
    state: State,
    record: TaskState,
    attempt: RunningAttempt,
    result: AttemptResult,
    is_final: bool,
    now: float,
) -> TaskState:
    task, told = record.task, record.failure.alert
    if attempt.is_extra and result.outcome == "ok" and told.alerted_at is not None:
        # After a manual success, alert on the next failure.
        return record.with_failure(alert=replace(told, alerted_at=now - REPEAT_AFTER))
    is_by_hand = attempt.is_extra or result.outcome == "stopped"
    if is_by_hand or not has_readers(state, task):
        return record
    name, when, is_alerted = task.name, format_time(attempt.started, task.timezone), False
    if is_final:
        told, is_alerted = _went_wrong(state, told, now)
    elif result.outcome not in FAILURES and told.alerted_at is not None:
        told = replace(told, recovery=_recovery_text(name, when, result))
        told = _send_recovery(state, name, told, now)
    if is_alerted:
        output = result.report or result.output
        output = output[-MAX_OUTPUT_SHOWN:] if task.notify_on == "failure" else output
        cause = with_excerpt(result.message or result.outcome, result.output, result.excerpt)
        _add_failure(state, record, attempt.attempt, cause, now, output)
    else:
        add_report(state, record, attempt, result, now)
    return record.with_failure(alert=told)


def after_retries_ended(
    state: State, record: TaskState, attempts: int, cause: str, now: float
) -> TaskState:
    if not has_readers(state, record.task):
        return record
    told, is_alerted = _went_wrong(state, record.failure.alert, now)
    if is_alerted:
        _add_failure(state, record, attempts, cause, now)
    return record.with_failure(alert=told)


def _add_failure(
    state: State, record: TaskState, attempts: int, cause: str, now: float, output: str = ""
) -> None:
    name, body = record.task.name, failure_body(state, record, attempts, cause, now)
    add(state, Alert(name, f"{name} failed", body, now, now, output=output))


def failure_body(state: State, record: TaskState, attempts: int, cause: str, now: float) -> str:
    when = format_time(record.last_run.started or now, record.task.timezone)
    return (
        f"{record.task.name} failed: {cause}{task_details(state, record)}\n"
        f"Failed run: {when}, after {plural(attempts, 'attempt')}"
    )


def task_details(state: State, record: TaskState) -> str:
    """The lines that follow an alert's cause."""
    task, due = record.task, next_due(state, record)
    if due is not None:
        coming = format_time(due, task.timezone)
    elif isinstance(task.schedule, After):
        coming = f"when {leader_name(task, task.schedule.task)} next succeeds"
    else:
        coming = "none is scheduled"
    lines = [
        task.url and f"URL: {public_url(task.url)}",
        task.description and f"Description: {shorten(one_line(task.description), 300)}",
        f"Next {'retry' if record.position.retry_at else 'run'}: {coming}",
    ]
    return "".join(f"\n{line}" for line in lines if line)


def leader_name(task: Task, name: str) -> str:
    """What a task's messages call its leader. Its own readers learn nothing of other tasks."""
    return "an earlier step" if task.notify else quoted(name)


def wants_report(task: Task, result: AttemptResult) -> bool:
    is_wanted = task.notify_on == "always" or (task.notify_on == "output" and result.output.strip())
    return bool(is_wanted) and result.outcome != "stopped"


def add_report(
    state: State,
    record: TaskState,
    attempt: RunningAttempt,
    result: AttemptResult,
    now: float,
    run: str = "",
) -> None:
    """Queue the message that "notify_on" asks for. `run` names a queued run."""
    if wants_report(task := record.task, result):
        when = format_time(attempt.started, task.timezone) + (run and f", for its queued run {run}")
        body = f"{task.name} ran at {when}: {result.outcome}. {result.message}".rstrip()
        body += task_details(state, record) if result.outcome in FAILURES else ""
        title = f"{task.name} ran: {result.outcome}"
        output = result.report or result.output
        report = Alert(task.name, title, body, now, now, is_report=True, output=output)
        add(state, replace(report, good_news=result.outcome not in FAILURES))


def _recovery_text(name: str, when: str, result: AttemptResult) -> tuple[str, str]:
    if result.outcome == "ok":
        return f"{name} recovered", f"{name} works again: its run at {when} succeeded."
    body = f"{name} has not finished yet: its run at {when} rescheduled itself, without an error."
    return f"{name} was rescheduled", body


def _alertable(state: State, problems: list[Problem], now: float) -> dict[str, str]:
    """Messages by identity. The same problem can change its wording, as a line number does."""
    return {
        f"{problem.cause}:{problem.task or ''}:{problem.key or ''}": problem.message
        for problem in (problems if state.has_destinations else ())
        if problem.level == "problem" and problem.since <= now and problem.cause not in _NOT_ALERTED
    }


def _problems_due(state: State, current: dict[str, str], now: float) -> float | None:
    told = state.meta.problems_alert
    if told.alerted_at is None:
        return 0 if current else None
    if not current:
        return _recovery_due(told, now) or 0
    is_new = told.recovery or not current.keys() <= set(state.meta.problems_alerted)
    return 0 if is_new or now <= told.alerted_at - REPEAT_AFTER else told.alerted_at + REPEAT_AFTER


def add_due(state: State, problems: list[Problem], now: float) -> None:
    """Queue the alert about the site's problems, and the recovery notices that were held back."""
    for name, record in state.tasks.items():
        if record.failure.alert.recovery:
            told = _send_recovery(state, name, record.failure.alert, now)
            state.tasks[name] = record.with_failure(alert=told)
    meta, current = state.meta, _alertable(state, problems, now)
    told = meta.problems_alert
    if current:
        told, is_due = _went_wrong(state, told, now)
        if is_due or not current.keys() <= set(meta.problems_alerted):
            meta.problems_alerted = sorted({*current, *([] if is_due else meta.problems_alerted)})
            lines = list(dict.fromkeys(current.values()))
            body = "\n".join(lines[:MAX_PROBLEMS_SHOWN])
            add(state, Alert("", plural(len(lines), "problem"), body, now, now))
    elif told.alerted_at is not None:
        body = f"No problem is left at {format_time(now, state.options.timezone)}."
        told = replace(told, recovery=told.recovery or ("recovered", body))
        told = _send_recovery(state, "", told, now)
    meta.problems_alert = told


def next_work(state: State, problems: list[Problem], now: float) -> float | None:
    """When an alert next has to be queued or sent."""
    times = [_problems_due(state, _alertable(state, problems, now), now)]
    times += [
        _recovery_due(record.failure.alert, now)
        for record in state.tasks.values()
        if record.failure.alert.recovery and record.id not in state.queue.failed
    ]
    times += [_wait_until(alert.try_at, now) for alert in state.alerts]
    return min((time for time in times if time is not None), default=None)


def _wait_until(time: float, now: float) -> float:
    """`time`, or `now` if it is over an hour away, which means that the clock was set back."""
    return now if time > now + 3600 else time


def claim_due(state: State, now: float, timeout: float) -> list[Alert]:
    """The alerts to deliver now. They are marked as sending, so no other process sends them."""
    state.alerts = [alert for alert in state.alerts if _is_wanted(state, alert, now)]
    if all(_wait_until(alert.try_at, now) > now for alert in state.alerts):
        return []
    # Alerts that wait for another try go along. Those that another process is sending hold back
    # the later ones on their subject, so that a recovery never overtakes its failure.
    claimed, held, queue = [], set(), []
    for alert in state.alerts:
        if alert.sending and _wait_until(alert.try_at, now) > now:
            held.add((alert.subject, alert.task_id))
        elif (alert.subject, alert.task_id) in held:
            alert = replace(alert, try_at=now + MIN_RETRY_DELAY)
        else:
            claimed.append(alert)
            alert = replace(alert, try_at=now + timeout + MIN_RETRY_DELAY, sending=True)
        queue.append(alert)
    state.alerts = queue
    return claimed


def _is_wanted(state: State, alert: Alert, now: float) -> bool:
    if alert.last_for:
        has_expired = alert.error and now > alert.created + LAST_MESSAGE_TRIED_FOR
        return not (state.has_destinations or has_expired)
    if alert.task_id:
        record = state.by_id(alert.task_id)
        return bool(record and record.task.notify and not (record.is_removed and alert.error))
    return state.has_destinations


def record_delivery(state: State, tried: list[Alert], now: float) -> None:
    """Drop the tried alerts that have no error left, and set the next try of the others."""
    results = {_identity(alert): alert for alert in tried}
    waiting = []
    for alert in state.alerts:
        result = results.get(_identity(alert))
        if result is None:
            waiting.append(alert)
        elif result.error:
            delay = min(max((now - alert.created) / 10, MIN_RETRY_DELAY), MAX_RETRY_DELAY)
            waiting.append(replace(result, try_at=now + delay, sending=False))
    state.alerts = waiting


def _identity(alert: Alert) -> tuple[str, str, str, float]:
    return alert.subject, alert.task_id, alert.title, alert.created
