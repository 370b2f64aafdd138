"""The one verdict behind /health, strict=1, alerts, `webcron status` and the dashboard."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from os.path import dirname

from msgspec.structs import replace

from webcron.core import chains, hit_gaps, pauses
from webcron.core.attempts import FAILURES, RunningAttempt
from webcron.core.claims import RECENT_RUNS
from webcron.core.due import next_due, next_queued_start
from webcron.core.problems import Problem
from webcron.core.request_state import RequestState
from webcron.core.schedules import After
from webcron.core.state import Meta, State, TaskState
from webcron.core.unreached import why_unreached
from webcron.text import format_duration, format_time, labelled_last_line, plural, quoted

_MONITOR_QUESTION = "has the monitor stopped?"
_RESTORE_PENDING = "A restore is not finished, so nothing runs. Each hit tries to finish it."
OVERRUN = 5  # An attempt that is this many seconds past its limit has lost its runner.
START_TIMEOUT = 30
UNDELIVERED_AFTER = 3600
SILENT_AFTER = 600  # Beyond two usual gaps between hits.
LONG_PAUSE = 7 * 86400
REMOVED_FAILURE_SHOWN_FOR = 7 * 86400
MAX_SKIPS = 3
OFTEN = 3  # Of a task's recent runs.
RUNNER_DIED = (
    "The runner ended before its pass did. If this lasts, check WEBCRON_PYTHON, and the "
    "host's limits on processes, memory and disk."
)


def assess(
    state: State, requests: RequestState, host_problems: list[Problem], now: float
) -> list[Problem]:
    """All problems and warnings, also those that will begin later if nothing runs until then."""
    problems = [
        Problem(
            "runner", one.error or RUNNER_DIED, since=0 if one.error else one.at + START_TIMEOUT
        )
        for one in requests.launches.values()
    ]
    if restore := state.meta.restore:
        problems.append(Problem("store", _RESTORE_PENDING, since=restore.began + START_TIMEOUT))
    problems += [*state.meta.file_problems, *state.meta.notify_problems, *host_problems]
    problems += [*_file_conflict(state.meta, now), _monitor_problem(state, requests)]
    late_after, usual_gap = state.options.late_after, hit_gaps.usual_gap(requests)
    unserved: list[float] = []  # Due times that no hit has followed.
    if late_after is None:
        late_after = hit_gaps.LATE_AFTER + usual_gap
    running = {one.lane: record for record, one in state.all_running() if is_live(one, now)}

    def overdue(record: TaskState, due: float, subject: str) -> Problem:
        blocker = chains.chain_blocker(state, record, now)
        reason = _waiting_for(record, blocker, running.get(record.task.lane))
        return _overdue(record, subject, due, late_after, reason, requests, now)

    for record in state.tasks.values():
        if record.position.paused and not record.is_removed:
            problems += _pause_warning(record, now)
        if record.failure.message and not record.is_active:
            problems += _failure_warning(record, now)
        if record.is_active:
            problems += _run_problems(record, state.options.stay_awake, usual_gap)
            # Only tasks that are overdue now: a hit finds the others due before they get so.
            if (due := _overdue_from(state, record)) is not None and due + late_after <= now:
                problems.append(overdue(record, due, "Task"))
            elif due is not None and not record.claim and due > (requests.last_hit or math.inf):
                unserved.append(due)
    if requests.gaps and min(unserved, default=now) + 2 * usual_gap + SILENT_AFTER < now:
        problems.append(_silence_warning(requests.last_hit or 0, usual_gap, now))
    of_queue = list(_waiting_run_problems(state, late_after, overdue, now))
    if state.queue.size or state.queue.error:
        from webcron.queue import health as queue_health

        of_queue += queue_health.problems(state, now)
    problems += [replace(problem, in_queue=True) for problem in of_queue]
    return [*problems, *_undelivered_alerts(state, now), *_task_message_warnings(state)]


def summarized(problems: list[Problem]) -> list[Problem]:
    """Merge all that a stopped monitor causes into one problem."""
    late = [one for one in problems if one.monitor_stopped]
    others = [one for one in problems if not one.monitor_stopped]
    if not late:
        return problems
    first, count = min(late, key=lambda one: one.since), len({one.task for one in late} - {None})
    more = f" {count} tasks are overdue." if count > 1 else ""
    return [*others, Problem("no hit", first.message + more, monitor_stopped=True)]


def _file_conflict(meta: Meta, now: float) -> list[Problem]:
    if not meta.file_switches:
        return []
    times, paths = [time for time, _ in meta.file_switches], {p for _, p in meta.file_switches}
    in_one_folder = len(paths) > len({dirname(path) for path in paths})
    outlasts_a_deploy = len(times) > 5 and times[-1] - times[0] > 3600
    longest_turn = max((later - time for time, later in pairwise(times[1:])), default=3600)
    if not (in_one_folder or outlasts_a_deploy) or now > times[-1] + max(600, 3 * longest_turn):
        return []
    message = (
        f"Different tasks files take turns on this store ({' and '.join(sorted(paths))}), and each "
        "removes the other's tasks. Merge them, or give each its own WEBCRON_STORE."
    )
    return [Problem("two files", message)]


def _monitor_problem(state: State, requests: RequestState) -> Problem:
    if not requests.last_hit:
        message = "No hit has come yet: point an uptime monitor or a page at webcron."
        return Problem("no hit", message)
    when = format_time(requests.last_hit, state.options.timezone)
    message = f"No hit has come since {when}: {_MONITOR_QUESTION}"
    since = requests.last_hit + hit_gaps.stopped_after(requests)
    return Problem("no hit", message, since=since, monitor_stopped=True)


def _silence_warning(last_hit: float, usual_gap: float, now: float) -> Problem:
    message = (
        f"A task is due, but no hit has come for {_roughly(now - last_hit)}. Hits used to come "
        f"at most {_roughly(usual_gap)} apart: {_MONITOR_QUESTION}"
    )
    return Problem("silence", message, level="warning")


def _roughly(seconds: float) -> str:
    return format_duration(round(seconds / 60) * 60 if seconds >= 60 else round(seconds), 2)


def _pause_warning(record: TaskState, now: float) -> Iterator[Problem]:
    name, since = record.task.name, pauses.first_slot_of_pause(record)
    if record.task.enabled and not record.position.paused_until and since + LONG_PAUSE <= now:
        message = (
            f"Task {quoted(name)} is paused, and has skipped its slots since "
            f"{format_time(since, record.task.timezone)}. Resume it, or give the pause an end."
        )
        yield Problem("paused", message, name, level="warning")


def _failure_warning(record: TaskState, now: float) -> Iterator[Problem]:
    """For a task that is off. A removed task can't succeed again, so its warning has to end."""
    if now < (record.definition.removed_at or now) + REMOVED_FAILURE_SHOWN_FOR:
        yield replace(_failure(record), level="warning")


def _failure(record: TaskState) -> Problem:
    name, failure = record.task.name, record.failure
    excerpt = failure.excerpt or labelled_last_line(failure.last_line)
    message = f"Task {quoted(name)} failed: {failure.message}"
    return Problem("failed", message, name, excerpt=excerpt)


def _run_problems(record: TaskState, stay_awake: float, usual_gap: float) -> Iterator[Problem]:
    name, last_run = record.task.name, record.last_run
    if record.failure.message:
        yield _failure(record)
    if last_run.skips >= MAX_SKIPS:
        message = (
            f"Task {quoted(name)} was skipped {last_run.skips} times in a row, because no hit "
            'came within its "max_late". Ping nearer to its time, or raise "max_late".'
        )
        yield Problem("skipped", message, name)
    elif last_run.skips and record.next_slot is None and not isinstance(record.schedule, After):
        message = f'Task {quoted(name)} did not run: its last slot was older than its "max_late".'
        yield Problem("skipped", message, name, level="warning")
    if last_run.recent:
        yield from _missed_slots_warning(record, stay_awake, usual_gap)


def _missed_slots_warning(
    record: TaskState, stay_awake: float, usual_gap: float
) -> Iterator[Problem]:
    warning = Problem("missed", "", record.task.name, level="warning")
    recent, name = record.last_run.recent, quoted(record.task.name)
    missed = [count for count, _ in recent if count]
    [(blocker, times)] = Counter(by for _, by in recent if by).most_common(1) or [("", 0)]
    if times >= OFTEN:
        cure = f'It often waits for {quoted(blocker)}: give that task a "lane" of its own.'
    elif record.task.max_late:
        cure = 'Hits come too rarely, or not within its "max_late": ping more often.'
    elif _outlasts_its_slot(record):
        cure = "It runs for longer than its slots are apart: schedule it less often."
    elif stay_awake > usual_gap:
        return
    else:
        warning = replace(warning, in_settings=True)
        cure = (
            f"Hits come up to {_roughly(usual_gap)} apart: less often than its slots, "
            'or just before them. Ping more often, or set "stay_awake" a little above that gap.'
        )
    if len(missed) >= OFTEN:
        slots = f"{sum(missed):,} slots in {len(missed)} of its last {RECENT_RUNS} runs"
        yield replace(warning, message=f"Task {name} missed {slots}. {cure}")
    elif times >= OFTEN:
        yield replace(warning, message=f"Task {name} starts late. {cure}")


def _outlasts_its_slot(record: TaskState) -> bool:
    slot = record.position.slot or 0
    return slot + record.last_run.seconds > (record.schedule.after(slot) or math.inf)


def _waiting_for(record: TaskState, in_chain: TaskState | None, in_lane: TaskState | None) -> str:
    if in_chain:
        return f"it waits for {quoted(in_chain.task.name)}, which is in its chain."
    if in_lane and in_lane is not record:
        return f'it waits for {quoted(in_lane.task.name)}, which could use a "lane" of its own.'
    return ""


def _overdue(
    record: TaskState,
    subject: str,
    due: float,
    late_after: float,
    waiting_for: str,
    requests: RequestState,
    now: float,
) -> Problem:
    name, last_hit = record.task.name, requests.last_hit or 0
    hits_arrive = last_hit >= due and now - last_hit <= late_after
    # "overdue" follows an outage and passes by itself. "starved" lasts, so only that alerts.
    cause = "starved" if hits_arrive and now - requests.resumed_at > late_after else "overdue"
    text = f"{subject} {quoted(name)} is overdue since {format_time(due, record.task.timezone)}:"
    since = due + late_after
    if waiting_for:
        return Problem(cause, f"{text} {waiting_for}", name, since=since)
    if hits_arrive:
        text += ' hits arrive, but no pass has reached it. Raise "budget", or ping more often.'
        return Problem(cause, text, name, since=since, in_settings=True)
    return Problem(cause, f"{text} {_MONITOR_QUESTION}", name, since=since, monitor_stopped=True)


def _waiting_run_problems(
    state: State, late_after: float, overdue: Callable[[TaskState, float, str], Problem], now: float
) -> Iterator[Problem]:
    for task_id, runs in state.queue.waiting.items():
        record, name = state.by_id(task_id), state.name_for_id(task_id)
        # A run that was queued for a time in the past is not late before it was queued.
        first_due = min(max(run.due, run.queued_at) for run in runs)
        if record is None or record.is_removed:
            message = (
                f"Task {quoted(name)} is no longer in the tasks file, but has queued runs. Put it "
                "back, or cancel them: `webcron queue` and the dashboard list them."
            )
            yield Problem("removed", message, name, since=first_due + late_after)
            if now < first_due + late_after:
                yield Problem("removed", message, name, level="warning")
        elif (due := next_queued_start(state, record)) is not None:
            yield overdue(record, max(due, first_due), "The queue of task")


def _undelivered_alerts(state: State, now: float) -> list[Problem]:
    alerts = [alert for alert in state.alerts if alert.is_for_site]
    if not alerts or not state.has_destinations:
        return []
    error = next((alert.error for alert in reversed(alerts) if alert.error), None)
    cause = error or "No pass has had the time to send it: does the host end background work?"
    message = f"{plural(len(alerts), 'alert')} not delivered yet. {cause}{'.' * bool(error)}"
    since = alerts[0].created + UNDELIVERED_AFTER
    problem = Problem("alerts", message, since=since, in_settings=bool(error))
    warning = replace(problem, level="warning", since=0)
    return [problem, warning] if error and now < since else [problem]


def _task_message_warnings(state: State) -> Iterator[Problem]:
    """Only warnings, because a client's full mailbox is no fault of the site."""
    errors = {alert.task_id: alert.error for alert in state.alerts if alert.task_id and alert.error}
    for task_id, error in errors.items():
        count = sum(alert.task_id == task_id for alert in state.alerts)
        message = f"{plural(count, 'message')} not delivered yet. {error}."
        yield Problem("alerts", message, state.name_for_id(task_id), level="warning")
    for name, record in () if state.has_destinations else state.tasks.items():
        task = record.task
        if task.notify_on in ("output", "always") and not (task.notify or record.is_removed):
            message = (
                f'Task {quoted(name)}, key "notify_on": it changes nothing, because no alerts are '
                'set up and the task has no "notify"'
            )
            yield Problem("file", message, name, "notify_on", "warning")


def is_live(attempt: RunningAttempt | None, now: float) -> bool:
    return attempt is not None and now < attempt.deadline + OVERRUN


def _overdue_from(state: State, record: TaskState) -> float | None:
    due = attempt.deadline if (attempt := state.running(record)) else next_due(state, record)
    # A slot from before webcron knew the task says nothing about the monitor.
    return None if due is None else max(due, record.position.schedule_since)


def condition(state: State, record: TaskState, causes: set[str], now: float) -> str:
    """A task's state in a word. `causes` are those of its present problems."""
    attempt, outcome = state.running(record), state.last_run(record).outcome
    unreached = why_unreached(state, record, now) if outcome in (None, "ok") else None
    for word, applies in {
        "deleted": record.is_removed,
        "broken": record.definition.broken,
        "running": is_live(attempt, now),
        "paused": record.position.paused,
        "disabled": not record.task.enabled,
        "failed": "failed" in causes,
        "late": causes & {"overdue", "starved"},
        "interrupted": attempt,
        "retrying": record.position.retry_at,
        "ended": record.task.until and next_due(state, record) is None,
        "waiting": unreached and unreached.is_under_way,
        "unreached": unreached,
        "new": not outcome,
    }.items():
        if applies:
            return word
    # A failure that gets here doesn't count against health, such as that of a manual run.
    return "failed" if outcome in FAILURES else str(outcome)
