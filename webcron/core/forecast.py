"""Is there work? The web worker and the runner both get their answer from here."""

from msgspec import Struct, field

from webcron.alerts import rules as alert_rules
from webcron.core import chains, health
from webcron.core.due import clock_was_corrected, next_queued_start, ready_at, requested_at
from webcron.core.problems import Problem
from webcron.core.request_state import RequestState
from webcron.core.state import State
from webcron.core.task import MAIN_LANE, UPKEEP_LANE
from webcron.text import shorten_bytes

# The runner reports these in one write to a pipe, which is atomic up to 4 KB.
MAX_PROBLEMS, MAX_MESSAGE_BYTES = 4, 350


class DueTimes(Struct, frozen=True):
    """All that a hit needs to know about the state, for as long as the state doesn't change."""

    work_at: dict[str, float] = field(default_factory=dict)  # By lane. 0 means: needs a runner.
    problems: list[tuple[float, str]] = field(default_factory=list)  # The first few, with `since`.
    error: str | None = None
    stay_awake: float = 0  # Zero if the timer is off.
    revision: str = ""  # Of the state that a worker has read.

    def due_lanes(self, now: float) -> list[str]:
        """The upkeep lane last, because a pass of any lane does its work too."""
        due = (lane for lane, time in self.work_at.items() if time <= now)
        return sorted(due, key=lambda lane: lane == UPKEEP_LANE)


def due_times(
    state: State,
    requests: RequestState,
    host_problems: list[Problem],
    now: float,
    *,
    is_synced: bool = True,
    may_detach: bool = False,
) -> DueTimes:
    """`is_synced` says whether the state reflects the present tasks file and "notify" URLs."""
    problems = health.assess(state, requests, host_problems, now)
    stay_awake = state.options.stay_awake if may_detach else 0
    work_at = next_work(state, problems, now, no_early_start=bool(stay_awake))
    # Only a pass clears a launch, so a failed one is repeated even if nothing else is due.
    work_at |= dict.fromkeys([*requests.launches, *([] if is_synced else [UPKEEP_LANE])], 0)
    if not is_synced and not state.meta.file_digest:  # A new store's tasks are likely to be here.
        work_at = {MAIN_LANE: 0}
    first = sorted((p for p in problems if p.level == "problem"), key=lambda p: p.since)
    return DueTimes(
        work_at,
        [(p.since, shorten_bytes(p.message, MAX_MESSAGE_BYTES)) for p in first[:MAX_PROBLEMS]],
        state.file_error and shorten_bytes(state.file_error, MAX_MESSAGE_BYTES),
        stay_awake,
    )


def next_work(
    state: State, problems: list[Problem], now: float, no_early_start: bool
) -> dict[str, float]:
    """When a pass next has something to do, for each lane that will have anything."""
    work: list[tuple[str, float | None]] = [(run.lane, 0) for run in state.queue.running.values()]
    has_file = not state.file_error
    for record in state.tasks.values():
        if record.claim:  # Its runner may be dead. Only the lane's lock can tell.
            work.append((record.claim.lane, 0))
        elif clock_was_corrected(record, now):
            work.append((record.task.lane, 0))
        elif has_file:
            times = [ready_at(state, record, no_early_start), next_queued_start(state, record)]
            times = [time for time in (*times, requested_at(record)) if time is not None]
            # Whatever blocks it is due itself, and passes the hit on.
            if times and not chains.blocker(state, record, now):
                work += [(record.task.lane, time) for time in times]
        if state.queue.failed or record.failure.queue_alert.awaits_recovery:
            from webcron.queue.health import alert_due

            work.append((UPKEEP_LANE, alert_due(state, record, now)))
    work.append((UPKEEP_LANE, alert_rules.next_work(state, problems, now)))
    earliest: dict[str, float] = {}
    for lane, time in work:
        if time is not None:
            earliest[lane] = min(time, earliest.get(lane, time))
    return earliest
