"""Why the last run of a chain has not reached one of its steps."""

import math
from itertools import pairwise
from typing import NamedTuple

from webcron.core import chains
from webcron.core.state import State, TaskState

_OUTCOMES = {
    "failed": "failed",
    "timeout": "timed out",
    "interrupted": "was interrupted",
    "stopped": "was stopped",
    "rescheduled": "has rescheduled itself",
}


class Unreached(NamedTuple):
    step: TaskState  # The earlier step at which the chain stands.
    reason: str  # The words that follow that step's name.

    @property
    def is_under_way(self) -> bool:
        """Whether the chain goes on by itself, since that step is running or is still to start."""
        can_start = self.step.is_active and not self.step.definition.broken
        return bool(self.step.claim) or (can_start and chains.awaits_first_attempt(self.step))


def why_unreached(state: State, record: TaskState, now: float) -> Unreached | None:
    """Return the nearest earlier step that has not succeeded since the steps after it last ran.

    Queued runs don't count, because they start no follower.
    """
    later_start = 0.0
    for follower, step in pairwise([record, *chains.ancestors(state, record)]):
        if follower.position.triggers:
            return None
        later_start = max(later_start, follower.last_run.started or 0)
        reason, since = _setback(step, now)
        if reason and since > later_start:
            return Unreached(step, reason)
    return None


def _setback(step: TaskState, now: float) -> tuple[str, float]:
    """Say what has kept a step from succeeding, if anything, and when."""
    position, last_run = step.position, step.last_run
    if step.claim:
        return "has not ended yet", step.claim.started
    if position.skips or (step.next_slot or math.inf) <= now:
        for reason, applies in {
            "is deleted": step.is_removed,
            "has a mistake in the tasks file": step.definition.broken,
            "is paused": position.paused,
            "is disabled": not step.task.enabled,
        }.items():
            if applies:
                return reason, now
    if chains.awaits_first_attempt(step):
        return "has not started yet", position.next_slot or now
    if position.skips:
        return "was skipped", position.skips[-1].last
    if last_run.outcome == "skipped":
        return "was skipped", position.used[1] if position.used else now
    reason = _OUTCOMES.get(last_run.outcome or "", "")
    return reason + ", and will try again" * bool(position.retry_at), last_run.started or 0
