"""When there will be work, and what is wrong until then. Idle hits are answered from this."""

import math

from msgspec import Struct, field

from webcron.alerts import rules as alert_rules
from webcron.core import chains, health
from webcron.core.due import clock_was_corrected, next_queued_start, ready_at, requested_at
from webcron.core.problems import Problem
from webcron.core.request_state import Caller, RequestState
from webcron.core.state import State
from webcron.core.task import UPKEEP_LANE
from webcron.text import shorten_bytes

MAX_PROBLEMS, MAX_MESSAGE_BYTES = 4, 350


class Forecast(Struct, frozen=True):
    """All that a hit needs to know about the state, for as long as the state doesn't change."""

    work_at: dict[str, float] = field(default_factory=dict)  # By lane. 0 means: needs a runner.
    next_at: float | None = None  # The first time at which work falls due that is not due yet.
    problems: list[tuple[float, str]] = field(default_factory=list)  # The first few, with `since`.
    error: str | None = None
    stay_awake: float = 0  # Zero where no waker can run.
    # Work may come with no hit: a missing file may be in mid-upload, or a shell may resume a task.
    awaits_change: bool = False

    @property
    def first_at(self) -> float:
        return min(self.work_at.values(), default=math.inf)


def forecast(
    state: State,
    requests: RequestState,
    host_problems: list[Problem],
    now: float,
    *,
    is_checked: bool = True,
    caller: Caller | None = None,
) -> Forecast:
    """`is_checked` says whether a runner has checked the present "notify" URLs."""
    problems = health.assess(state, requests, host_problems, now)
    stay_awake = state.options.stay_awake if caller and caller.may_detach else 0
    # Only a pass clears a launch, so a failed one is repeated even if nothing else is due.
    work = [(lane, 0.0) for lane in [*requests.launches, *([] if is_checked else [UPKEEP_LANE])]]
    work += _work_times(state, problems, now, no_early_start=bool(stay_awake))
    # A shell can start a waker of its own, but not one with the server's environment.
    in_server = caller is not None and not caller.in_shell
    has_paused = in_server and any(one.position.paused for one in state.tasks.values())
    first = sorted((p for p in problems if p.level == "problem"), key=lambda p: p.since)
    return Forecast(
        dict(sorted(work, reverse=True)),
        min((time for _, time in work if time > now), default=None),
        [(p.since, shorten_bytes(p.message, MAX_MESSAGE_BYTES)) for p in first[:MAX_PROBLEMS]],
        state.file_error and shorten_bytes(state.file_error, MAX_MESSAGE_BYTES),
        stay_awake,
        bool(state.file_error) or has_paused,
    )


def _work_times(
    state: State, problems: list[Problem], now: float, no_early_start: bool
) -> list[tuple[str, float]]:
    """Return each lane and time at which a pass will have something to do."""
    work: list[tuple[str, float | None]] = [(run.lane, 0) for run in state.queue.running.values()]
    has_file = not state.file_error
    for record in state.tasks.values():
        work.append((record.task.lane, record.position.paused_until))
        if record.claim:  # Its runner may be dead. Only the lane's lock can tell.
            work.append((record.claim.lane, 0))
        elif clock_was_corrected(record, now):
            work.append((record.task.lane, 0))
        elif has_file:
            times = [ready_at(state, record, no_early_start), next_queued_start(state, record)]
            times = [time for time in (*times, requested_at(record)) if time is not None]
            # Whatever blocks it is due or running itself.
            if times and not chains.blocker(state, record, now):
                work += [(record.task.lane, time) for time in times]
        if state.queue.failed or record.failure.queue_alert.awaits_recovery:
            from webcron.queue.health import alert_due

            work.append((UPKEEP_LANE, alert_due(state, record, now)))
    work.append((UPKEEP_LANE, alert_rules.next_work(state, problems, now)))
    return [(lane, time) for lane, time in work if time is not None]
