"""The one verdict behind /health, strict=1, alerts, `webcron status` and the dashboard."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from os.path import dirname

from msgspec.structs import replace

from webcron.core import hits
from webcron.core.claims import RECENT_RUNS
from webcron.core.due import next_due, next_queued_start
from webcron.core.models import FAILURES, Meta, Problem, RequestState, State, TaskState
from webcron.core.schedules import After
from webcron.core.text import format_time, plural, quoted

NO_HIT = "No hit has come yet: point an uptime monitor or a page at webcron."
OVERRUN = 5  # An attempt that is this many seconds past its limit has lost its runner.
START_TIMEOUT = 30
UNDELIVERED_AFTER = 3600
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
            "runner",
            launch.error or RUNNER_DIED,
            since=0 if launch.error else launch.at + START_TIMEOUT,
        )
        for launch in requests.launches.values()
    ]
    problems += [*state.meta.file_problems, *state.meta.notify_problems, *host_problems]
    problems += [*_file_conflict(state.meta, now), _pinger_problem(state, requests)]
    late_after = state.options.late_after
    if late_after is None:
        late_after = hits.LATE_AFTER + hits.usual_gap(requests)
    running = {r.running.lane: r for r in state.tasks.values() if r.running and is_running(r, now)}
    for record in state.tasks.values():
        if record.is_active:
            problems += _run_problems(record)
            # A task that will be overdue needs no forecast: a hit finds it due before that.
            if (due := _overdue_from(record)) is not None and due + late_after <= now:
                blocker = running.get(record.task.lane)
                problems.append(_overdue(record, due, late_after, blocker, requests, now))
    of_queue = _queue_problems(state, late_after, running, requests, now)
    problems += [replace(problem, in_queue=True) for problem in of_queue]
    return problems + _undelivered_alerts(state, now)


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


def _pinger_problem(state: State, requests: RequestState) -> Problem:
    if not requests.last_hit:
        return Problem("no hit", NO_HIT)
    when = format_time(requests.last_hit, state.options.timezone)
    message = f"No hit has come since {when}: has the pinger stopped?"
    return Problem("no hit", message, since=requests.last_hit + hits.stopped_after(requests))


def _run_problems(record: TaskState) -> Iterator[Problem]:
    name, last_run = record.task.name, record.last_run
    if record.failure.message:
        yield Problem("failed", f"Task {quoted(name)} failed: {record.failure.message}", name)
    if last_run.skips >= MAX_SKIPS:
        message = (
            f"Task {quoted(name)} was skipped {last_run.skips} times in a row, because no hit "
            'came within its "max_late". Ping nearer to its time, or raise "max_late".'
        )
        yield Problem("skipped", message, name)
    elif last_run.skips and record.next_slot is None and not isinstance(record.schedule, After):
        message = f'Task {quoted(name)} did not run: its last slot was older than its "max_late".'
        yield Problem("skipped", message, name, level="warning")
    if last_run.recent and (message := _missed_slots_message(record)):
        yield Problem("missed", message, name, level="warning")


def _missed_slots_message(record: TaskState) -> str:
    recent, name = record.last_run.recent, quoted(record.task.name)
    missed = [count for count, _ in recent if count]
    [(blocker, times)] = Counter(by for _, by in recent if by).most_common(1) or [("", 0)]
    if times >= OFTEN:
        cure = f'It often waits for {quoted(blocker)}: give that task a "lane" of its own.'
    elif record.task.max_late:
        cure = 'Hits come too rarely, or not within its "max_late": ping more often.'
    elif _outlasts_its_slot(record):
        cure = "It runs for longer than its slots are apart: schedule it less often."
    else:
        cure = (
            "Hits come less often than its slots, or just before them. Ping more often, or set "
            '"stay_awake" to a little more than the time between hits.'
        )
    if len(missed) >= OFTEN:
        slots = f"{sum(missed):,} slots"
        return f"Task {name} missed {slots} in {len(missed)} of its last {RECENT_RUNS} runs. {cure}"
    return f"Task {name} starts late. {cure}" if times >= OFTEN else ""


def _outlasts_its_slot(record: TaskState) -> bool:
    slot = record.position.slot or 0
    return slot + record.last_run.seconds > (record.schedule.after(slot) or math.inf)


def _overdue(
    record: TaskState,
    due: float,
    late_after: float,
    blocker: TaskState | None,
    requests: RequestState,
    now: float,
) -> Problem:
    name, last_hit = record.task.name, requests.last_hit or 0
    hits_arrive = last_hit >= due and now - last_hit <= late_after
    if blocker and blocker is not record:
        reason = f'it waits for {quoted(blocker.task.name)}, which could use a "lane" of its own.'
    elif hits_arrive:
        reason = 'hits arrive, but no pass has reached it. Raise "budget", or ping more often.'
    else:
        reason = "has the pinger stopped?"
    when = format_time(due, record.task.timezone)
    # Right after an outage much is overdue, and it mends itself. "starved" doesn't, so it alerts.
    cause = "starved" if hits_arrive and now - requests.resumed_at > late_after else "overdue"
    message = f"Task {quoted(name)} is overdue since {when}: {reason}"
    return Problem(cause, message, name, since=due + late_after)


def _queue_problems(
    state: State,
    late_after: float,
    running: dict[str, TaskState],
    requests: RequestState,
    now: float,
) -> Iterator[Problem]:
    for run in state.queue.first_waiting.values():
        record, name = state.by_id(run.task), state.name_for_id(run.task)
        if record is None or record.is_removed:
            message = (
                f"Task {quoted(name)} is no longer in the tasks file, but has queued runs. Put it "
                "back, or cancel them: `webcron queue` and the dashboard list them."
            )
            since = max(run.due, run.queued_at) + late_after
            yield Problem("removed", message, name, since=since)
            if now < since:
                yield Problem("removed", message, name, level="warning")
        elif (due := next_queued_start(state, record)) is not None:
            blocker = running.get(record.task.lane)
            problem = _overdue(record, max(due, run.queued_at), late_after, blocker, requests, now)
            yield replace(
                problem, message=f"The queue of task{problem.message.removeprefix('Task')}"
            )
    for run in state.queue.last_failed.values():
        record, name = state.by_id(run.task), state.name_for_id(run.task)
        if record and record.is_active:
            message = (
                f"Task {quoted(name)} failed in its queued run {quoted(run.key)}: {run.message}"
            )
            if (record.last_run.success or 0) < (run.failed_at or 0):
                yield Problem("failed", message, name)
            elif run.state == "failed":
                advice = "Later runs succeeded, but that one is not done: retry or cancel it."
                yield Problem("failed", f"{message.rstrip('.')}. {advice}", name, level="warning")


def _undelivered_alerts(state: State, now: float) -> list[Problem]:
    if not state.alerts or not state.options.notify:
        return []
    error = next((alert.error for alert in reversed(state.alerts) if alert.error), None)
    cause = error or "No pass has had the time to send it: does the host end background work?"
    message = f"{plural(len(state.alerts), 'alert')} not delivered yet. {cause}{'.' * bool(error)}"
    problem = Problem("alerts", message, since=state.alerts[0].created + UNDELIVERED_AFTER)
    is_warning = error and now < problem.since
    return [problem, Problem("alerts", message, level="warning")] if is_warning else [problem]


def is_running(record: TaskState, now: float) -> bool:
    return record.running is not None and now < record.running.deadline + OVERRUN


def _overdue_from(record: TaskState) -> float | None:
    due = record.running.deadline if record.running else next_due(record)
    # A slot from before webcron knew the task says nothing about the pinger.
    return None if due is None else max(due, record.position.schedule_since)


def condition(record: TaskState, causes: set[str], now: float) -> str:
    """A task's state in a word. `causes` are those of its present problems."""
    for word, applies in {
        "deleted": record.is_removed,
        "broken": record.definition.broken,
        "running": is_running(record, now),
        "paused": record.position.paused,
        "disabled": not record.task.enabled,
        "failed": "failed" in causes,
        "late": causes & {"overdue", "starved"},
        "interrupted": record.running,
        "retrying": record.position.retry_at,
        "ended": record.task.until and next_due(record) is None,
        "new": not record.last_run.outcome,
    }.items():
        if applies:
            return word
    # A failure that gets here was a manual run, which doesn't count against health.
    return "failed" if record.last_run.outcome in FAILURES else str(record.last_run.outcome)
