"""The types that users' code meets: in a function that runs as a task, and from the queue."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from webcron.core.schedules import YEARS, truncate_to_ms
from webcron.text import parse_duration
from webcron.zones import first_instant, time_zone


@dataclass(kw_only=True)
class Run:
    """The present attempt. A function gets it by having a parameter named `run`.

    In a unit test, make one with any of the public fields. Its `save` then does nothing.
    """

    name: str = "test"
    slot: datetime = field(default_factory=lambda: datetime.now(UTC))
    attempt: int = 1
    last_success: datetime | None = None
    state: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    _deadline: float = field(default_factory=lambda: time.monotonic() + 3600, repr=False)
    _save: Callable[["Run"], object] | None = field(default=None, repr=False)

    def save(self) -> None:
        """Save `state` and `shared` now, so that a kill doesn't lose them."""
        if self._save:
            self._save(self)

    def seconds_left(self) -> float:
        """The time until the task is stopped."""
        return max(0.0, self._deadline - time.monotonic())


@dataclass(frozen=True, kw_only=True)
class Result:
    """A queued run, as `get_result` found it. Its times are aware, in the task's zone."""

    key: str
    task: str
    args: Any
    state: Literal["waiting", "running", "done", "failed", "cancelled"]
    value: Any  # What its function returned, once it is done.
    error: str | None  # Why its last attempt failed, unless it is done.
    attempts: int  # How many have started.
    priority: int
    queued_at: datetime
    due: datetime
    started: datetime | None  # Its last attempt.
    finished: datetime | None


class Reschedule(BaseException):
    """Set the next run in place of the schedule, once. With no argument: at the next hit.

    A naive `at` is in the task's zone.
    """

    def __init__(
        self, after: str | float | timedelta | None = None, *, at: datetime | None = None
    ) -> None:
        if at is not None and not (after is None and isinstance(at, datetime)):
            raise TypeError("Reschedule takes either after=<a duration> or at=<a datetime>")
        due_time(after, at, "UTC", 0)  # A wrong value should fail where it was written.
        super().__init__()
        self.at, self.after = at, _seconds(after)

    def due_time(self, zone: str, now: float) -> float:
        return due_time(None if self.at else self.after, self.at, zone, now)


class GiveUp(BaseException):
    """Fail for good, with no retry. The argument says why."""


def due_time(
    after: str | float | timedelta | None, at: datetime | None, zone: str, now: float
) -> float:
    if at is None:
        return truncate_to_ms(now + _seconds(after))
    if after is not None or not isinstance(at, datetime):
        raise ValueError("give either after=<a duration> or at=<a datetime>")
    if at.year not in YEARS:
        raise ValueError(f"at needs a year from {YEARS[0]} to {YEARS[-1]}")
    return truncate_to_ms(at.timestamp() if at.tzinfo else first_instant(at, time_zone(zone)))


def _seconds(after: str | float | timedelta | None) -> float:
    after = after.total_seconds() if isinstance(after, timedelta) else after or 0
    # A delay that is computed from a target time can be just below zero.
    return parse_duration(max(after, 0) if isinstance(after, int | float) else after)
