"""What a function that runs as a task can use."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any


@dataclass(kw_only=True)
class Run:
    """The present attempt. A function gets it by having a parameter named `run`."""

    name: str
    slot: datetime
    attempt: int
    last_success: datetime | None
    state: dict[str, Any]
    shared: dict[str, Any]
    _deadline: float = field(repr=False)
    _save: Callable[["Run"], None] = field(repr=False)

    def save(self) -> None:
        """Save `state` and `shared` now, so that a kill doesn't lose them."""
        self._save(self)

    def seconds_left(self) -> float:
        """The time until the task is stopped."""
        return max(0.0, self._deadline - time.monotonic())


class Reschedule(BaseException):
    """Set the next run in place of the schedule, once. With no argument: at the next hit.

    A naive `at` is in the task's zone.
    """

    def __init__(
        self, after: str | float | timedelta | None = None, *, at: datetime | None = None
    ) -> None:
        from webcron.tasksfile.values import YEARS, duration

        if at is not None and not (after is None and isinstance(at, datetime)):
            raise TypeError("Reschedule takes either after=<a duration> or at=<a datetime>")
        if at is not None and at.year not in YEARS:
            raise ValueError(f"Reschedule takes a year from {YEARS[0]} to {YEARS[-1]}")
        super().__init__()
        self.at = at
        after = after.total_seconds() if isinstance(after, timedelta) else after or 0
        # A delay that is computed from a target time can be just below zero.
        self.after = duration(after if isinstance(after, str) else max(after, 0))


class GiveUp(BaseException):
    """Fail for good, with no retry. The argument says why."""
