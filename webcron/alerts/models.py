"""An alert, and what a person was last told. They are stored, so a new field needs a default."""

from msgspec import Struct, field


class AlertState(Struct, frozen=True, omit_defaults=True):
    """What a person was last told about one task, or about the site's problems."""

    alerted_at: float | None = None  # Set from an alert until its recovery notice.
    began_at: float | None = None  # When the trouble last began.
    quiet_until: float = 0  # While the trouble comes and goes, its recovery notice waits.
    recovery: tuple[str, str] | None = None  # The title and body of that notice.
    site_missed_it: bool = False  # The site had no destination, so only the task's own got it.


class QueueAlertState(Struct, frozen=True, omit_defaults=True):
    """What a person was last told about a task's failed queued runs."""

    failures: int = 0  # `QueueTotals.failures` at the time.
    sent_at: list[float] = field(default_factory=list)  # Of the last few alerts.
    awaits_recovery: bool = False


class Alert(Struct, frozen=True, omit_defaults=True):
    subject: str  # The task's name; empty for problems.
    title: str
    body: str
    created: float
    try_at: float
    sending: bool = False  # A process has claimed it, until `try_at`.
    good_news: bool = False
    is_report: bool = False  # Of a run, because of "notify_on".
    sent_to: list[str] = field(default_factory=list)  # The destinations that have it.
    error: str = ""  # Why its last delivery failed.
    output: str = ""  # The end of what the task printed.
    task_id: str = ""  # If set, it goes to that task's "notify", and not to the site's.
    # If set, it goes only to these entries, which were removed from the file's "notify".
    last_for: list[str] = field(default_factory=list)

    @property
    def is_for_site(self) -> bool:
        return not (self.task_id or self.last_for)
