"""What a worker remembers of the store, so that an idle hit is two stat calls and a comparison."""

import math
import os

from msgspec import Struct, field

from webcron.core.forecast import DueTimes
from webcron.settings import Settings
from webcron.store.machine_folder import can_signal, change_signal
from webcron.store.request_state import RECORD_HITS_EVERY

DATABASE_CACHE_SECONDS = 15 * 60  # Long, so that a database that sleeps when idle can do so.

FileSignature = tuple[int, int, int] | None  # Change time, inode and size; None if it is missing.


class DueCache(Struct, frozen=True):
    due: DueTimes = DueTimes()
    signatures: list[FileSignature] = field(default_factory=list)  # Of the watched files.
    created: float = 0
    expires: float = 0
    idle_until: float = 0

    def is_fresh(self, now: float) -> bool:
        return self.created <= now < self.expires


def watched_files(settings: Settings) -> list[str]:
    return [str(settings.tasks), change_signal(settings.store)]


def file_signature(path: str) -> FileSignature:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ctime_ns, stat.st_ino, stat.st_size


def new_cache(
    settings: Settings, due: DueTimes, signatures: list[FileSignature], now: float
) -> DueCache:
    """`signatures` and `now` must be from before the store was read."""
    lifetime = DATABASE_CACHE_SECONDS if settings.in_database else RECORD_HITS_EVERY
    if settings.in_database and not can_signal(settings.store):
        lifetime = 0  # Nothing could tell this worker of a queued run.
    expires = min([now + lifetime, *(t for t in map(_reliable_from, signatures) if t > now)])
    work_at = min(due.work_at.values(), default=math.inf)
    return DueCache(due, signatures, now, expires, 0 if due.error else min(expires, work_at))


def _reliable_from(signature: FileSignature) -> float:
    """File times are coarse, so a second change right after the first can go unnoticed."""
    changed = signature[0] if signature else 0
    has_whole_seconds = changed % 10**9 == 0
    return changed / 1e9 + (2 if has_whole_seconds else 0.02)
