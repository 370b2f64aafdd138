"""The path of a hit: answer it from the cache, or else record it and start the lanes."""

import os
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any

from webcron.core import lanes
from webcron.core.request_state import Caller
from webcron.dispatch import idle_cache, rate_limit
from webcron.dispatch.hits import RequestInfo, new_caller, take_hit
from webcron.dispatch.reply import Reply
from webcron.dispatch.waiting import WaitingLoop
from webcron.settings import Settings, TasksPath, working_folder
from webcron.settings.django_site import site_tasks_file
from webcron.spawn import waker
from webcron.store import Store, StoreError
from webcron.store.base import LaneBusy
from webcron.store.request_state import update_request_state
from webcron.tasks_file import TasksFile

DEFAULT_WAIT, MAX_WAIT = 2, 25
NO_REQUEST = RequestInfo()
EXTEND_AWAKE_EVERY = 0.02


class Dispatcher:
    """One for each worker. It opens nothing until a hit needs it, so a server may preload it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = idle_cache.IdleCache()
        self._extended_at = 0.0
        self._files = idle_cache.watched_files(settings)

    def signatures(self) -> list[idle_cache.FileSignature]:
        return [*map(idle_cache.file_signature, self._files)]

    def is_idle(self, source: str = "tick") -> bool:
        """Whether a hit has nothing to do. It counts towards "stay_awake" all the same."""
        cache, now = self.cache, time.time()
        if not (cache.created <= now < cache.idle_until and cache.signatures == self.signatures()):
            return False
        if cache.forecast.stay_awake and not 0 <= now - self._extended_at < EXTEND_AWAKE_EVERY:
            self._stay_awake(new_caller(self.settings, source, None))
        return True

    def hit(
        self, source: str, wait: float | None, request: RequestInfo = NO_REQUEST, visitor: str = ""
    ) -> Reply:
        """`visitor` is the address behind a page view."""
        if self.is_idle(source):
            return Reply("idle")
        try:
            with self.settings.open_store() as store:
                return self._serve(store, source, wait, request, visitor)
        except LaneBusy:  # The store can't be converted yet.
            waker.notify(self.settings, new_caller(self.settings, source, None))
            return Reply("busy")
        except StoreError as error:
            self.cache = idle_cache.IdleCache()
            return Reply("error", error=str(error))

    def _serve(
        self, store: Store, source: str, wait: float | None, request: RequestInfo, visitor: str
    ) -> Reply:
        # Taken first, so that a change that comes while we read shows as a new signature.
        settings, signatures, now = self.settings, self.signatures(), time.time()
        caller = new_caller(settings, source, file := TasksFile(settings.tasks))
        loop = WaitingLoop(settings, store, caller, wait)
        loop.requests = requests = take_hit(settings, loop.state_store, file, caller, request)
        is_visitor = caller.has_waiting_visitor
        may_start = not (is_visitor and rate_limit.waited_recently(requests, visitor, now))
        if may_start:
            loop.begin()
        self.cache = idle_cache.new_cache(settings, loop.forecast(), signatures, now)
        if may_start and not loop.runners:
            loop.found_busy_lane |= loop.start_upkeep(self.cache.forecast)
        if self.cache.forecast.stay_awake:
            self._stay_awake(caller)
        reply = loop.finish()
        if loop.runners and reply.status != "started":
            self.cache = idle_cache.new_cache(settings, loop.forecast(), signatures, now)
        if is_visitor and any(run.outcome != "skipped" for run in reply.runs):
            with suppress(StoreError):
                update_request_state(store, lambda r: rate_limit.record_wait(r, visitor, now))
        if reply.status == "idle":
            errors = [lanes.launch_error(one, requests, time.time()) for one in requests.launches]
            reply.error = max(errors, default="") or None
        if reply.status in ("idle", "ran") and (error := reply.error or self.cache.forecast.error):
            reply.status, reply.error = "error", error
        return reply

    def _stay_awake(self, caller: Caller) -> None:
        self._extended_at, forecast = caller.called_at, self.cache.forecast
        waker.stay_awake(self.settings, until := caller.called_at + forecast.stay_awake)
        if forecast.first_at <= until or forecast.awaits_change:
            waker.keep_alive(self.settings, caller)


@lru_cache(maxsize=16)
def _cached_dispatcher(tasks: str, *_cache_key: object) -> Dispatcher:
    return Dispatcher(Settings(tasks))


def dispatcher_for(tasks: TasksPath) -> Dispatcher:
    """The same one for each call, for as long as the settings' sources stay the same."""
    names = (f"WEBCRON_{name}" for name in ("TASKS", "STORE", "BACKGROUND", "PYTHON", "TESTING"))
    key = (
        os.fspath(tasks or site_tasks_file() or ""),
        working_folder(),
        *map(os.environ.get, names),
    )
    dispatcher = _cached_dispatcher(*key)
    if dispatcher.settings.errors:  # They may be fixed by the next call.
        _cached_dispatcher.cache_clear()
    return dispatcher


def tick(wait: float = DEFAULT_WAIT, *, tasks: TasksPath = None) -> dict[str, Any]:
    """One hit, from any Python code. Returns what /tick would reply."""
    if not 0 <= wait <= MAX_WAIT:
        raise ValueError(f"wait must be from 0 to {MAX_WAIT} seconds")
    return dispatcher_for(tasks).hit("python", wait).as_dict()
