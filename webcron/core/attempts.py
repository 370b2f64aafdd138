"""An attempt's claim, result and history entry. They are stored, so a new field needs a default."""

from typing import Literal

from msgspec import Struct, field

from webcron.core.task import MAIN_LANE

Outcome = Literal["ok", "failed", "timeout", "interrupted", "skipped", "rescheduled", "stopped"]
FAILURES = ("failed", "timeout", "interrupted")
MANUAL, QUEUE, TIMER = "manual", "queue", "timer"  # Three of the sources of an attempt.
PAGE_SOURCES = ("image", "include", "middleware")


class RunningAttempt(Struct, frozen=True, omit_defaults=True):
    """A claim on a slot. It is saved before the task begins."""

    slot: float
    attempt: int
    started: float
    deadline: float
    source: str
    # Copy of `schedule_since` at the start. It differs if the schedule was edited during the run.
    schedule_since: float
    lane: str = MAIN_LANE
    missed: int = 0
    days: dict[str, int] = field(default_factory=dict)  # As in its history entry.
    takes_slot: bool = False  # It is a manual run, and is the run of a slot that was due.

    @property
    def is_extra(self) -> bool:
        """Whether it is a manual run that moves nothing: it has no retries and no alerts."""
        return self.source == MANUAL and not self.takes_slot


class AttemptResult(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    message: str = ""
    output: str = ""
    seconds: float = 0
    gave_up: bool = False
    reschedule_at: float | None = None
    never_began: bool = False  # webcron or the host failed before any of the task's code ran.
    value: str | None = None  # What a function returned, as JSON.
    error_type: str = ""  # The dotted path of the exception that it raised.
    # A labelled line of the output that says more than its last, such as "page title: Not Found".
    excerpt: str = ""
    report: str = ""  # For "notify_on": more of the output than the history keeps.


class HistoryEntry(Struct, frozen=True, omit_defaults=True):
    task: str  # In the store, the task's id. Everywhere else, its name.
    slot: float
    attempt: int
    started: float
    seconds: float
    outcome: Outcome
    message: str
    output: str
    source: str
    missed: int = 0  # How many earlier slots this attempt stood in for.
    # These three say which queued run it belongs to.
    key: str | None = None
    args: str = ""
    label: str = ""
    # The rest of its result, in case its runner dies before it can act on that.
    gave_up: bool = False
    reschedule_at: float | None = None
    value: str | None = None
    error_type: str = ""
    excerpt: str = ""
    skipped: int = 0  # How many slots a `skipped` entry stands for. Before format 4 it was one.
    # The missed or skipped slots by the day that they were due, such as "2027-01-03", in the
    # task's zone. Those from before format 4, or over 400 days before the rest, are left out.
    days: dict[str, int] = field(default_factory=dict)
    takes_slot: bool = False  # As in its claim.

    @property
    def is_extra(self) -> bool:
        return self.source == MANUAL and not self.takes_slot
