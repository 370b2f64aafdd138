"""A queued run, and the summary of the queue that the rules see."""

from typing import Literal, Self

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from webcron.core.attempts import QUEUE, Outcome, RunningAttempt
from webcron.core.task import MAIN_LANE
from webcron.text import with_excerpt

RunState = Literal["waiting", "running", "done", "failed", "cancelled"]
# Larger arguments and values stay in their row. Summaries, listings and the history have LEFT_OUT.
MAX_SMALL_SIZE = 16 * 1024
LEFT_OUT = "(over 16 KB)"


def size_of(text: str | None) -> int:
    return len((text or "").encode())


def is_large(text: str | None) -> bool:
    return size_of(text) > MAX_SMALL_SIZE


class RunError(Struct, frozen=True):
    """A failed attempt of a queued run."""

    attempt: int
    started: float
    message: str
    output: str
    type: str = ""
    excerpt: str = ""


class QueuedRun(Struct, frozen=True):
    """A row of the queue."""

    id: int
    key: str
    task: str  # Its id.
    args: str  # JSON.
    slot: float  # The due time that it was queued with.
    due: float  # Later than `slot` if it waits for a retry.
    queued_at: float
    state: RunState = "waiting"
    attempt: int = 1
    started: float = 0
    failed_at: float | None = None  # Stays set while a failed run is retried by hand.
    message: str = ""  # Of its last failed attempt.
    priority: int = 0
    label: str = ""  # What people call it, if its task runs many different functions.
    waits_for_hit: bool = False  # Being due is not enough: a hit must come after that.
    token: str = ""  # Random, and new with each claim or replacement.
    lane: str = MAIN_LANE
    deadline: float = 0
    ended: float = 0
    outcome: str = ""  # Of its last attempt. Empty while that runs.
    no_retry: bool = False  # It was cancelled while it ran.
    errors: str = "[]"  # JSON: a list of RunError.
    value: str | None = None  # JSON.
    task_name: str = ""  # As it was when the run was queued. Empty before format 4.
    django_settings: str = ""  # The settings module that queued it.
    serial: int = 0  # Set by the store. See `Queue.last_serial`.
    uid: str = ""  # Random, and set by the store. Empty before format 4.
    restored_at: float = 0  # If a restore added it.

    @property
    def identity(self) -> str:
        """What tells it from all other runs, in any store and in a backup."""
        return self.uid or f"{self.queued_at:.6f}/{self.key}"

    @property
    def running_attempt(self) -> RunningAttempt:
        return RunningAttempt(
            self.slot, self.attempt, self.started, self.deadline, QUEUE, 0, self.lane
        )

    @property
    def error_list(self) -> list[RunError]:
        return msgspec.json.decode(self.errors, type=list[RunError])

    @property
    def last_error(self) -> RunError:
        return (self.error_list or [RunError(0, 0, "", "")])[-1]

    def with_excerpt(self, message: str) -> str:
        error = self.last_error
        return with_excerpt(message, error.output, error.excerpt)


class QueueTotals(Struct, frozen=True):
    """What stays known of a task's queued runs when their rows are gone."""

    task: str
    started: float = 0  # This and the next two are of the last attempt that ended.
    ended: float = 0
    outcome: Outcome | None = None
    success: float = 0
    failures: int = 0  # How often a run has failed for good.
    failed: float = 0  # The start of the last failed attempt.


class FailedRuns(Struct, frozen=True):
    count: int  # Zero if all are being retried by hand.
    newest: list[QueuedRun]  # The last few to fail, newest first.


class QueueSummary(Struct, frozen=True):
    """All that the rules need to know of the queue, by task id."""

    # The earliest waiting run of each priority, with and without `waits_for_hit`.
    waiting: dict[str, list[QueuedRun]] = field(default_factory=dict)
    running: dict[str, QueuedRun] = field(default_factory=dict)
    totals: dict[str, QueueTotals] = field(default_factory=dict)
    failed: dict[str, FailedRuns] = field(default_factory=dict)
    size: int = 0  # The runs that are waiting, running or failed.
    error: str = ""  # Why the queue can't be read.
    names: dict[str, list[str]] = field(default_factory=dict)  # That the runs were queued under.
    owners: dict[str, str] = field(default_factory=dict)  # See `with_owners`.

    def with_owners(self, owners: dict[str, str]) -> Self:
        """List the runs of each unknown task id under the id of the task that owns them."""
        waiting, failed = dict(self.waiting), dict(self.failed)
        for old, new in owners.items():
            if runs := waiting.pop(old, None):
                waiting[new] = waiting.get(new, []) + runs
            if some := failed.pop(old, None):
                own = failed.get(new, FailedRuns(0, []))
                failed[new] = FailedRuns(own.count + some.count, own.newest + some.newest)
        return replace(self, waiting=waiting, failed=failed, owners=owners)
