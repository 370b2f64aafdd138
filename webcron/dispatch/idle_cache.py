"""What a worker remembers of the store, so that an idle hit is two stat calls and a comparison."""

import os

from msgspec import Struct, field

from webcron.core.forecast import Forecast
from webcron.settings import Settings
from webcron.store.machine_folder import can_signal, change_signal

FOLDER_CACHE_SECONDS = 60  # So that the store's time of the last hit is at most this old.
DATABASE_CACHE_SECONDS = 15 * 60  # Long, so that a database that sleeps when idle can do so.

FileSignature = tuple[int, int, int] | None  # Change time, inode and size; None if it is missing.


class IdleCache(Struct, frozen=True):
    forecast: Forecast = Forecast()
    signatures: list[FileSignature] = field(default_factory=list)  # Of the watched files.
    created: float = 0
    expires: float = 0
    idle_until: float = 0


def watched_files(settings: Settings) -> list[str]:
    return [str(settings.tasks), change_signal(settings.store)]


def file_signature(path: str) -> FileSignature:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ctime_ns, stat.st_ino, stat.st_size


def new_cache(
    settings: Settings, forecast: Forecast, signatures: list[FileSignature], now: float
) -> IdleCache:
    """`signatures` and `now` must be from before the store was read."""
    lifetime = DATABASE_CACHE_SECONDS if settings.in_database else FOLDER_CACHE_SECONDS
    if settings.in_database and not can_signal(settings.store):
        lifetime = 0  # Nothing could tell this worker of a queued run.
    expires = min([now + lifetime, *(t for t in map(_reliable_from, signatures) if t > now)])
    idle_until = 0 if forecast.error else min(expires, forecast.first_at)
    return IdleCache(forecast, signatures, now, expires, idle_until)


def _reliable_from(signature: FileSignature) -> float:
    """Return when a further change is sure to show. File times are coarse."""
    changed = signature[0] if signature else 0
    has_whole_seconds = changed % 10**9 == 0
    return changed / 1e9 + (2 if has_whole_seconds else 0.02)
