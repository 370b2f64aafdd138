"""The life of a queued run: its claim, and what follows from each attempt."""

import math

import msgspec
from msgspec.structs import replace

from webcron.core import chains
from webcron.core.attempts import FAILURES, AttemptResult
from webcron.core.claims import PassRules
from webcron.core.outcomes import is_final_failure, retry_time
from webcron.core.state import State
from webcron.core.task import Task
from webcron.queue.models import QueuedRun, QueueTotals, RunError
from webcron.text import one_line

MAX_ERRORS = 101  # A first attempt, and the most retries.
MAX_ERROR_OUTPUT = 4096


def claimed(run: QueuedRun, task: Task, token: str, now: float, rules: PassRules) -> QueuedRun:
    deadline = now + min(task.timeout, rules.max_timeout)
    run = replace(run, state="running", token=token, lane=rules.lane, outcome="")
    return replace(run, started=now, deadline=deadline)


def may_begin(state: State, run: QueuedRun, now: float) -> bool:
    """Asked after the claim, because the state and the queue can't be changed in one step."""
    record = state.by_id(run.task)
    if record is None or record.definition.broken or not record.is_active or state.file_error:
        return False
    is_free = not record.claim and not chains.chain_blocker(state, record, now)
    return is_free and record.task.lane == run.lane


def after_outcome(
    run: QueuedRun, task: Task, result: AttemptResult, now: float, rules: PassRules
) -> QueuedRun:
    attempt = run.running_attempt
    run = replace(run, ended=now, outcome=result.outcome, value=None)
    if result.outcome == "rescheduled":
        # It waits for a hit, or a run that always reschedules itself would never come to rest.
        due = max(result.reschedule_at or now, now)
        run = replace(run, slot=due, due=due, attempt=1, failed_at=None)
        return replace(run, state="waiting", waits_for_hit=True)
    if result.outcome not in FAILURES:
        state = "done" if result.outcome == "ok" else "cancelled"
        return replace(run, state=state, failed_at=None, value=result.value)
    message, output = one_line(result.message or result.outcome), result.output[-MAX_ERROR_OUTPUT:]
    error = RunError(run.attempt, run.started, message, output, result.error_type, result.excerpt)
    errors = msgspec.json.encode([*run.error_list, error][-MAX_ERRORS:]).decode()
    run = replace(run, message=message, errors=errors)
    if is_final_failure(task, attempt, result):
        return replace(run, state="failed", failed_at=now)
    run = replace(run, due=retry_time(task, attempt, result, now), attempt=run.attempt + 1)
    # With background off, a retry would use up the time that this hit has for other runs.
    return replace(run, state="waiting", waits_for_hit=rules.max_timeout < math.inf)


def add_to_totals(state: State, ended: QueuedRun) -> None:
    """The database does the same. This saves reading the totals again after each run."""
    old = state.queue.totals.get(ended.task, QueueTotals(ended.task))
    success = ended.started if ended.outcome == "ok" else old.success
    new = replace(
        old, started=ended.started, ended=ended.ended, outcome=ended.outcome, success=success
    )
    state.queue = replace(state.queue, totals=state.queue.totals | {ended.task: new})
