"""What webcron knows. These types are also the stored format, so a new field needs a default."""

from typing import Any, Literal

from msgspec import Struct, field

from webcron.core.schedules import Every, Once, Schedule

Outcome = Literal["ok", "failed", "timeout", "interrupted", "skipped", "rescheduled"]
FAILURES = ("failed", "timeout", "interrupted")
MANUAL = "manual"


class Task(Struct, frozen=True, omit_defaults=True):
    """A task of the tasks file, checked and with durations in seconds."""

    name: str
    schedule: Schedule = Once(0)  # The default stands in for a task that was never valid.
    when: str = ""  # The schedule in words.
    description: str = ""
    timezone: str = "UTC"
    enabled: bool = True
    command: str | list[str] | None = None
    url: str | None = None
    method: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: Any = None
    call: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = "."
    timeout: float = 15
    retries: int = 0
    retry_delay: float = 300
    retry_backoff: float = 1
    max_late: float | None = None
    min_gap: float | None = None


class Options(Struct, frozen=True, omit_defaults=True):
    """The top level of the tasks file."""

    timezone: str = "UTC"
    budget: float = 20
    notify: list[str] = field(default_factory=list)
    late_after: float = 3600
    app: str | None = None
    variables: list[str] = field(default_factory=list)  # Each ${NAME} that the file uses.


class RunningAttempt(Struct, frozen=True):
    """An attempt that has started. It is saved before the task begins."""

    slot: float
    attempt: int
    started: float
    deadline: float
    source: str
    seen: float  # The record's, which changes with its schedule.


class AttemptResult(Struct, frozen=True, omit_defaults=True):
    """How an attempt ended."""

    outcome: Outcome
    message: str = ""
    output: str = ""
    seconds: float = 0
    final: bool = False  # GiveUp
    again: float | None = None  # Reschedule


class TaskState(Struct, frozen=True, omit_defaults=True):
    """A task's definition together with its last-run state."""

    task: Task
    typed: dict[str, Any]  # The task as the file spelt it, for undelete.
    seen: float  # When its present schedule was first seen.
    paused: bool = False
    broken: bool = False
    removed: float | None = None
    anchor: float | None = None  # The start of an `every` that names none.
    next_slot: float | None = None  # The first slot that has not been dealt with.
    planned: float = 0  # When `next_slot` was worked out.
    retry_at: float | None = None
    rescheduled_at: float | None = None
    slot: float | None = None  # The slot of the last scheduled attempt, which a retry keeps.
    used: tuple[float, float] | None = None  # The first and last slot used by this schedule.
    used_before: list[tuple[float, float, Schedule]] = field(default_factory=list)
    running: RunningAttempt | None = None
    failures: int = 0  # Failed attempts in a row, until one is final.
    failing: str | None = None  # The cause of a final failure that no success has followed.
    alerted: float | None = None
    last_start: float | None = None
    last_scheduled_start: float | None = None
    last_success: float | None = None
    last_outcome: Outcome | None = None
    kept: str = "{}"  # `run.state`. As JSON text, no content of it can make the state unreadable.

    @property
    def schedule(self) -> Schedule:
        schedule = self.task.schedule
        if isinstance(schedule, Every) and schedule.start is None:
            return Every(schedule.period, self.anchor)
        return schedule

    @property
    def is_active(self) -> bool:
        return self.task.enabled and not self.paused and self.removed is None


class Alert(Struct, frozen=True, omit_defaults=True):
    subject: str  # The task's name; empty for problems.
    title: str
    body: str
    created: float
    try_at: float
    good_news: bool = False
    sent_to: list[str] = field(default_factory=list)  # Digests of `notify` entries.
    error: str = ""


class Meta(Struct, omit_defaults=True):
    options: Options | None = None  # Of the last good tasks file.
    file_digest: str = ""  # Of the tasks file as last seen, good or not.
    read_by: str = ""  # The version of webcron that read it.
    file_missing: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems_alerted: list[str] = field(default_factory=list)
    problems_alerted_at: float = 0
    last_pass: float = (
        0  # So that each pass that works changes the state: see RequestState.launched_on.
    )
    shared: str = "{}"  # `run.shared`


class State(Struct):
    meta: Meta = field(default_factory=Meta)
    records: dict[str, TaskState] = field(default_factory=dict)  # By name, in file order.
    alerts: list[Alert] = field(default_factory=list)  # Not delivered yet.

    @property
    def options(self) -> Options:
        return self.meta.options or Options()

    @property
    def unusable(self) -> str | None:
        """Why there is no tasks file to work from, if there is none."""
        if self.meta.file_missing or self.meta.options is None:
            return next(iter(self.meta.problems), None)
        return None


class HistoryEntry(Struct, frozen=True):
    """An attempt in the history."""

    task: str
    slot: float
    attempt: int
    started: float
    seconds: float
    outcome: Outcome
    message: str
    output: str
    source: str


class RequestState(Struct, omit_defaults=True):
    """What hits and logins jot down. No promise rests on it, so it may be lost."""

    last_hit: float | None = None
    document_root: str = ""
    proxy_seen: float = 0
    launched: float = 0
    launched_on: int = 0  # The state's checksum at that launch. A pass that worked has changed it.
    launch_error: str = ""
    secret: str = ""  # Random. Keys the hashes of addresses.
    visitors: dict[str, float] = field(default_factory=dict)  # Exempt since when.
    logins: list[tuple[str, float]] = field(default_factory=list)  # Wrong passwords.
