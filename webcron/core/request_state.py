"""What hits and logins record, apart from the state."""

from msgspec import Struct, field

from webcron.core.attempts import PAGE_SOURCES


class Deploy(Struct, frozen=True):
    """One version of the tasks file, in one folder."""

    path: str  # With its links resolved.
    digest: str


class Caller(Struct, frozen=True, kw_only=True):
    """Whoever starts runners. They get its environment. It holds no secret."""

    tasks: str
    deploy: Deploy
    source: str
    called_at: float
    in_shell: bool = False  # It has a shell's or a script's environment, and not the server's.
    background: bool = True
    may_detach: bool = False  # As the host has it, whereas `webcron tick` overrides `background`.
    server_log: int | None = None  # A descriptor.

    @property
    def has_waiting_visitor(self) -> bool:
        return not self.background and self.source in PAGE_SOURCES


class Hit(Struct, frozen=True, omit_defaults=True):
    """The last hit that read the store."""

    at: float = 0
    # Lanes run the scheduled work that was due by then. It is `at`, until "stay_awake" moves it.
    wanted_at: float = 0
    source: str = "tick"
    in_shell: bool = False


class Launch(Struct, omit_defaults=True):
    """A runner that was started, and has not yet saved a claim or ended its pass."""

    at: float
    error: str = ""


class RequestState(Struct, omit_defaults=True):
    """No promise depends on it, so it may be lost."""

    last_hit: float | None = None  # For health. Hits that a worker's cache answers are not in it.
    gaps: dict[int, list[float]] = field(default_factory=dict)  # The two longest of each day.
    resumed_at: float = 0  # The last hit that ended an unusually long gap.
    address: str = ""  # The dashboard's, for links in alerts.
    host: str = ""  # At which hits arrive. Never a loopback name.
    document_root: str = ""
    proxy_seen: float = 0
    hit: Hit = Hit()
    served: dict[str, float] = field(default_factory=dict)  # By lane: its last pass's `wanted_at`.
    launches: dict[str, Launch] = field(default_factory=dict)  # By lane.
    # By lane: until when a manual run or a restore is waiting for its lock.
    reserved: dict[str, float] = field(default_factory=dict)
    deploy: Deploy | None = None  # The one that is to run the tasks.
    deploy_since: float = 0
    hit_paths: list[str] = field(default_factory=list)  # Of the last few deploys that had a hit.
    secret: str = ""  # The random key for hashing addresses.
    visitors: dict[str, float] = field(default_factory=dict)  # When each last waited for a task.
    logins: list[tuple[str, float]] = field(default_factory=list)  # Wrong passwords.
    # When a mail server last refused each login, and its answer.
    refused_logins: dict[str, tuple[float, str]] = field(default_factory=dict)
    sessions: dict[str, float] = field(default_factory=dict)  # When each login was last used.
