"""The path of a hit: is anything due, take the lock, start the runner."""

import os
import time
from functools import lru_cache, partial
from typing import Any

from webcron.core.models import RequestState
from webcron.runner.protocol import RunnerArgs
from webcron.scheduler import ratelimit
from webcron.scheduler.duecache import (
    DueCache,
    FileSignature,
    RequestInfo,
    refresh_cache,
    stamp,
    watched_files,
)
from webcron.scheduler.launch import Reply, launch, runner_failure_message
from webcron.settings import Settings, TasksPath
from webcron.store import Store, StoreError, open_store
from webcron.store.requeststate import update_request_state

DEFAULT_WAIT, MAX_WAIT = 2, 25
NO_REQUEST = RequestInfo()
MAX_ORIGINS = 100
# After a pass that achieved nothing. Page views are many, and nobody reads their replies.
BACK_OFF, PAGE_BACK_OFF = 2, 30


class Dispatcher:
    """One for each worker. It opens nothing until a hit needs it, so a server may preload it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = DueCache()
        self.origins: set[tuple[str, bool]] = set()  # Those that the store has been told about.
        self._files = watched_files(settings)

    def stamps(self) -> list[FileSignature]:
        return [*map(stamp, self._files)]

    def is_idle(self, origin: tuple[str, bool] = NO_REQUEST) -> bool:
        cache, now = self.cache, time.time()
        return (
            cache.is_recent(now)
            and now < cache.work_from
            and not cache.error
            and origin in self.origins
            and cache.stamps == self.stamps()
        )

    def hit(
        self,
        source: str,
        wait: float | None,
        origin: RequestInfo = NO_REQUEST,
        visitor: str | None = None,
    ) -> Reply:
        """`visitor` is the address behind a page view."""
        if self.is_idle(origin):
            return Reply("idle")
        if self.settings.errors:
            return Reply("error", error=" ".join(self.settings.errors))
        try:
            with open_store(self.settings.store) as store:
                if not self._has_work(store, origin, fresh=False) or self._is_exempt(visitor):
                    return self._nothing_to_do()
                if not store.lock():
                    return Reply("busy")
                # A pass may have ended between that look and the lock.
                if not self._has_work(store, origin, fresh=True) or self._is_exempt(visitor):
                    return self._nothing_to_do()
                return self._start_pass(store, source, wait, visitor)
        except StoreError as error:
            self.cache = DueCache()
            return Reply("error", error=str(error))

    def _has_work(self, store: Store, origin: RequestInfo, *, fresh: bool) -> bool:
        cache, now = self.cache, time.time()
        is_recent = cache.is_recent(now) and origin in self.origins
        # A running pass keeps changing the state. The lock tells "busy" without reading it.
        if fresh or not is_recent or (now < cache.work_from and cache.stamps != self.stamps()):
            cache = self.cache = refresh_cache(self.settings, store, cache, origin)
            self.remember(origin)
        return time.time() >= cache.work_from

    def remember(self, origin: RequestInfo) -> None:
        self.origins = {origin, *self.origins} if len(self.origins) < MAX_ORIGINS else {origin}

    def _nothing_to_do(self) -> Reply:
        error = self.cache.error
        return Reply("error" if error else "idle", error=error)

    def _is_exempt(self, visitor: str | None) -> bool:
        if visitor is None or self.settings.background:
            return False
        return ratelimit.is_exempt(self.cache.notes, visitor, time.time())

    def _start_pass(
        self, store: Store, source: str, wait: float | None, visitor: str | None
    ) -> Reply:
        settings, now = self.settings, time.time()
        checksum, _, host_problems = self.cache.basis
        back_off = 0 if source == "cli" else BACK_OFF if visitor is None else PAGE_BACK_OFF
        if trouble := update_request_state(store, partial(_note_launch, checksum, now, back_off)):
            return Reply("error", error=trouble)
        job = RunnerArgs(
            tasks=str(settings.tasks), source=source, hit_at=now, host_problems=host_problems
        )
        if not settings.background:
            job.background, job.one_task, wait = False, visitor is not None, None
        reply = launch(settings, store, job, wait)
        if reply.error:
            update_request_state(store, lambda notes: setattr(notes, "launch_error", reply.error))
        if visitor is not None and job.one_task and any(r.outcome != "skipped" for r in reply.runs):
            update_request_state(store, lambda notes: ratelimit.exempt(notes, visitor, now))
        if reply.status in ("ran", "idle"):
            # Now, while a database is awake anyway, and not at the next hit.
            self._has_work(store, NO_REQUEST, fresh=True)
        return reply


def _note_launch(checksum: int, now: float, back_off: float, notes: RequestState) -> str | None:
    """Returns why not to launch yet. It is kept in the store, as CGI forgets all between hits."""
    last_one_failed = notes.launched_on == checksum
    notes.launch_error = (notes.launch_error or runner_failure_message()) if last_one_failed else ""
    if last_one_failed and 0 <= now - notes.launched < back_off:
        return notes.launch_error
    notes.last_hit, notes.launched, notes.launched_on = now, now, checksum
    return None


@lru_cache(maxsize=16)
def _trigger_for(tasks: str, *_surroundings: object) -> Dispatcher:
    return Dispatcher(Settings(tasks))


def tick(wait: float = DEFAULT_WAIT, *, tasks: TasksPath = None) -> dict[str, Any]:
    """One hit, from any Python code. Returns what /tick would reply."""
    if not 0 <= wait <= MAX_WAIT:
        raise ValueError(f"wait must be from 0 to {MAX_WAIT} seconds")
    names = ("WEBCRON_TASKS", "WEBCRON_STORE", "WEBCRON_BACKGROUND", "WEBCRON_PYTHON")
    dispatcher = _trigger_for(os.fspath(tasks or ""), os.getcwd(), *map(os.environ.get, names))
    return dispatcher.hit("python", wait).as_dict()
