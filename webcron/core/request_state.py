"""What hits and logins record, apart from the state."""

from msgspec import Struct, field


class Launch(Struct, omit_defaults=True):
    """A runner that was started, and has not yet saved a claim or ended its pass."""

    id: str
    at: float
    error: str = ""


class Release(Struct, frozen=True, omit_defaults=True):
    """The tasks file that a runner was started for."""

    path: str  # With its links resolved.
    digest: str
    in_shell: bool = False  # The runner has a shell's or script's environment, not the server's.


class LaneRequest(Struct, frozen=True, omit_defaults=True):
    """What the holder of a lane's lock is asked to do. See `core/wake.py`."""

    release: Release  # The one that is to work on the lane.
    wanted_at: float = 0
    source: str = ""
    has_successor: bool = False  # A runner of that release is waiting for the lock.
    is_deferred: bool = False  # It has no holder, because the host allows too few processes.


class RequestState(Struct, omit_defaults=True):
    """What hits and logins record. No promise depends on it, so it may be lost."""

    last_hit: float | None = None
    gaps: dict[int, list[float]] = field(default_factory=dict)  # The two longest of each day.
    resumed_at: float = 0  # The last hit that ended an unusually long gap.
    address: str = ""  # The dashboard's, for links in alerts.
    host: str = ""  # At which hits arrive. Never a loopback name.
    document_root: str = ""
    proxy_seen: float = 0
    launches: dict[str, Launch] = field(default_factory=dict)  # By lane.
    lanes: dict[str, LaneRequest] = field(default_factory=dict)
    release: Release | None = None  # Of the last hit.
    release_since: float = 0
    former_paths: list[str] = field(default_factory=list)  # Of the releases before it.
    sleeper: tuple[Release, float] | None = None  # A runner waits out a "min_gap" until then.
    secret: str = ""  # The random key for hashing addresses.
    visitors: dict[str, float] = field(default_factory=dict)  # When each last waited for a task.
    logins: list[tuple[str, float]] = field(default_factory=list)  # Wrong passwords.
    sessions: dict[str, float] = field(default_factory=dict)  # When each login was last used.
