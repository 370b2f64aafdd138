"""When a pass next has something to do: a task, an alert, or putting the state right."""

import math

from webcron.core import alerts
from webcron.core.models import State
from webcron.core.reconcile import clock_trusted_from
from webcron.core.scheduling import ready_at


def next_work(state: State, problems: list[str], now: float) -> float:
    times = [alerts.problems_due(state, problems), *(alerts.try_at(a, now) for a in state.alerts)]
    usable = not state.unusable
    for record in state.records.values():
        if record.running or now < clock_trusted_from(record):
            return -math.inf
        if usable:
            times.append(ready_at(record))
    return min((time for time in times if time is not None), default=math.inf)
