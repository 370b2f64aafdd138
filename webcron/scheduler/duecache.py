"""What a worker remembers of the store, so that an idle hit is two stat calls and a comparison."""

import os
import time
from typing import NamedTuple

from msgspec import Struct, field

from webcron.core import health
from webcron.core.models import RequestState
from webcron.core.nextwork import next_work
from webcron.settings import Settings
from webcron.store import Store, StoreError
from webcron.store.base import STATE
from webcron.store.requeststate import read_request_state, update_request_state
from webcron.store.state import StateStore, checksum
from webcron.tasksfile import TasksFile

NOTE_HITS_EVERY = 60
ASK_DATABASE_EVERY = 15 * 60

FileSignature = tuple[int, int, int] | None


class RequestInfo(NamedTuple):
    """What a request gives away about the host."""

    document_root: str = ""
    behind_proxy: bool = False


class CacheKey(NamedTuple):
    """What a cache's times follow from."""

    state_checksum: int
    file_digest: str
    host_problems: list[str]


class DueCache(Struct, frozen=True):
    stamps: list[FileSignature] = field(default_factory=list)
    taken: float = 0
    good_until: float = 0
    work_from: float = 0
    unhealthy_from: float = 0
    error: str | None = None
    basis: CacheKey = field(default_factory=lambda: CacheKey(0, "", []))
    notes: RequestState = field(default_factory=RequestState)

    def is_recent(self, now: float) -> bool:
        return self.taken <= now < self.good_until


def watched_files(settings: Settings) -> list[str]:
    state = [] if settings.in_database else [os.path.join(settings.store, STATE)]
    return [str(settings.tasks), *state]


def stamp(path: str) -> FileSignature:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ctime_ns, found.st_ino, found.st_size


def refresh_cache(
    settings: Settings, store: Store, last: DueCache, origin: RequestInfo
) -> DueCache:
    """Read the store, and note the hit."""
    # Stamped first: a change that comes while we read then shows as a new stamp.
    stamps, now = [stamp(path) for path in watched_files(settings)], time.time()
    file, raw = TasksFile(settings.tasks), store.read(STATE)
    if file.missing and raw is None:
        raise StoreError(file.problem)  # Probably the wrong folder: leave no store in it.
    notes = _note_hit(store, origin, now)
    host_problems = settings.host_problems(notes.document_root)
    basis = CacheKey(checksum(raw), file.digest, host_problems)
    work_from, unhealthy_from, error = last.work_from, last.unhealthy_from, last.error
    if basis != last.basis or now < last.taken:
        state = StateStore(store, raw).state
        problems, is_seen = (
            state.meta.problems + host_problems,
            state.meta.file_digest == file.digest,
        )
        work_from = next_work(state, problems, now) if is_seen else 0
        unhealthy_from, error = health.unhealthy_from(state, problems), state.unusable
    good_until = now + (ASK_DATABASE_EVERY if settings.in_database else NOTE_HITS_EVERY)
    good_until = min([good_until, *(t for t in map(_settles_at, stamps) if t > now)])
    return DueCache(stamps, now, good_until, work_from, unhealthy_from, error, basis, notes)


def _settles_at(stamp: FileSignature) -> float:
    """Until the file system's clock has moved on, a second change can leave the same stamp."""
    changed = stamp[0] if stamp else 0
    return changed / 1e9 + (0.02 if changed % 10**9 else 2)


def _note_hit(store: Store, origin: RequestInfo, now: float) -> RequestState:
    def is_stale(moment: float | None) -> bool:
        return not 0 <= now - (moment or 0) < NOTE_HITS_EVERY

    def note(notes: RequestState) -> RequestState:
        notes.last_hit = now
        notes.document_root = origin.document_root or notes.document_root
        notes.proxy_seen = now if origin.behind_proxy else notes.proxy_seen
        return notes

    notes = read_request_state(store)
    is_news = origin.document_root not in ("", notes.document_root)
    is_news |= origin.behind_proxy and is_stale(notes.proxy_seen)
    return update_request_state(store, note) if is_news or is_stale(notes.last_hit) else notes
