"""What a hit tells the runner, and what the runner reports back, a line of JSON at a time."""

from msgspec import Struct, field

from webcron.core.models import Outcome


class RunnerArgs(Struct, kw_only=True):
    """It travels on the command line, so it holds no secret."""

    tasks: str
    source: str
    hit_at: float
    background: bool = True
    one_task: bool = False  # A visitor is waiting.
    manual: str | None = None  # Run this task, due or not, and no other.
    host_problems: list[str] = field(default_factory=list)
    lock: str = ""
    server_log: int | None = None


class Ran(Struct):
    task: str
    outcome: Outcome
    seconds: float


class Progress(Struct, omit_defaults=True):
    pid: int | None = None
    ran: Ran | None = None
    pending: int | None = None
    over: bool = False  # The lock is free. Alerts may still be on their way.
    error: str | None = None
