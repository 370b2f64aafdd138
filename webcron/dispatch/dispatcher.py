"""The path of a hit: is anything due, take the lock, start the runner."""

import os
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from webcron.alerts.url_check import is_checked
from webcron.core import lanes
from webcron.core.attempts import PAGE_SOURCES, TIMER
from webcron.core.forecast import DueTimes, due_times
from webcron.core.health import RUNNER_DIED
from webcron.core.hit_gaps import add_hit
from webcron.core.request_state import Launch, Release, RequestState
from webcron.core.task import MAIN_LANE
from webcron.dispatch import rate_limit
from webcron.dispatch.idle_cache import (
    DueCache,
    FileSignature,
    file_signature,
    new_cache,
    watched_files,
)
from webcron.dispatch.reply import Reply, hand_over, runner_args
from webcron.runner.protocol import Hit, RunnerArgs
from webcron.runner.wakeup import lock_or_ask
from webcron.settings import Settings, TasksPath, working_folder
from webcron.store import Store, StoreError
from webcron.store.request_state import (
    RequestInfo,
    read_request_state,
    record_hit,
    record_launch_error,
    update_request_state,
)
from webcron.store.snapshot import FORMAT
from webcron.store.state import StateStore
from webcron.tasks_file import TasksFile

DEFAULT_WAIT, MAX_WAIT = 2, 25
NO_REQUEST = RequestInfo()
CHECK_TIMER_EVERY = 0.02
# Seconds between launches of a runner that keeps failing. Page views are many, so they wait longer.
BACK_OFF, PAGE_BACK_OFF = 2, 30


class Dispatcher:
    """One for each worker. It opens nothing until a hit needs it, so a server may preload it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = DueCache()
        self._awake_checked = 0.0
        self._files = watched_files(settings)

    def signatures(self) -> list[FileSignature]:
        return [*map(file_signature, self._files)]

    def is_idle(self) -> bool:
        """For a hit, which it counts towards "stay_awake"."""
        cache, now = self.cache, time.time()
        if cache.due.stay_awake and not 0 <= now - self._awake_checked < CHECK_TIMER_EVERY:
            self._stay_awake(now)
        return self.has_nothing_due(now)

    def has_nothing_due(self, now: float) -> bool:
        cache = self.cache
        return cache.created <= now < cache.idle_until and cache.signatures == self.signatures()

    def _stay_awake(self, now: float) -> None:
        from webcron.spawn import waker

        self._awake_checked, release = now, Release(os.path.realpath(self.settings.tasks), "")
        waker.extend(self.settings, runner_args(self.settings, TIMER, release), self.cache.due)

    def hit(
        self,
        source: str,
        wait: float | None,
        request: RequestInfo = NO_REQUEST,
        visitor: str | None = None,
    ) -> Reply:
        """`visitor` is the address behind a page view."""
        if self.is_idle():
            return Reply("idle")
        reply = self.wake(runner_args(self.settings, source), wait, request, visitor)
        if self.cache.due.stay_awake and reply.status in ("idle", "busy"):  # Else the runner does.
            self._stay_awake(time.time())
        return reply

    def wake(
        self,
        args: RunnerArgs,
        wait: float | None,
        request: RequestInfo | None,
        visitor: str | None = None,
    ) -> Reply:
        """Start the lanes that have work. With no `request`, this doesn't count as a hit."""
        try:
            with self.settings.open_store() as store:
                return self._dispatch(store, args, wait, request, visitor)
        except StoreError as error:
            self.cache = DueCache()
            return Reply("error", error=str(error))

    def _dispatch(
        self,
        store: Store,
        args: RunnerArgs,
        wait: float | None,
        request: RequestInfo | None,
        visitor: str | None,
    ) -> Reply:
        self.refresh_cache(store, args, request)
        tried: set[str] = set()
        is_busy = False
        while lanes := [one for one in self.cache.due.due_lanes(time.time()) if one not in tried]:
            if self._waited_recently(store, visitor):
                break
            tried.add(lanes[0])
            args.wanted_at = time.time()
            if (lock := lock_or_ask(store, lanes[0], args)) is None:
                is_busy = True
                continue
            # A pass may have ended since the cache was filled. No watched file shows that with a
            # database, or if the pass only cleared its launch, which the cache has as the time 0.
            may_be_stale = self.settings.in_database or not self.cache.due.work_at.get(lock.lane)
            self.refresh_cache(store, args, request, force=may_be_stale)
            if lock.lane in (due := self.cache.due).due_lanes(time.time()):
                reply = self._start_pass(store, replace(args, lock=lock), due, wait, visitor)
                return Reply("busy") if is_busy and reply.status == "idle" else reply
            store.unlock(lock)
            # An enqueue may have found us holding the lock.
            if self.signatures() != self.cache.signatures:
                tried.remove(lock.lane)
                self.refresh_cache(store, args, request)
        error = self.cache.due.error
        return Reply("busy") if is_busy else Reply("error" if error else "idle", error=error)

    def refresh_cache(
        self, store: Store, args: RunnerArgs, request: RequestInfo | None, *, force: bool = False
    ) -> None:
        # Taken first, so that a change that comes while we read shows as a new signature.
        signatures, now = self.signatures(), time.time()
        if not force and self.cache.is_fresh(now) and signatures == self.cache.signatures:
            return
        file, state_store = TasksFile(self.settings.tasks), StateStore(store)
        if file.missing and state_store.snapshot_raw is None:
            raise StoreError(file.error)  # Probably the wrong folder, so create no store in it.
        state = state_store.state
        if request is None:
            requests = read_request_state(store)
        else:
            requests = record_hit(store, request, args.release, args.event_at)
        host_problems = self.settings.host_problems(requests.document_root)
        is_synced = file.is_synced(state) and is_checked(state, self.settings.read_variables())
        due = due_times(
            state,
            requests,
            host_problems,
            now,
            is_synced=is_synced,
            may_detach=self.settings.may_detach,
        )
        if (
            state_store.format < FORMAT
        ):  # One runner migrates the store, and starts the other lanes.
            due = replace(due, work_at={MAIN_LANE: 0})
        due = replace(due, revision=state_store.revision)
        self.cache = new_cache(self.settings, due, signatures, now)

    def _waited_recently(self, store: Store, visitor: str | None) -> bool:
        if visitor is None or self.settings.background:
            return False
        return rate_limit.waited_recently(read_request_state(store), visitor, time.time())

    def _start_pass(
        self, store: Store, args: RunnerArgs, due: DueTimes, wait: float | None, visitor: str | None
    ) -> Reply:
        settings, signatures, now = self.settings, self.signatures(), time.time()
        assert args.lock
        lane, launch = args.lock.lane, Launch(os.urandom(8).hex(), now)
        requests = update_request_state(store, lambda r: _record_launch(r, lane, launch, args))
        if (last := requests.launches[lane]).id != launch.id:
            return Reply("error", error=last.error or RUNNER_DIED)
        # Messages stay off the command line.
        due = replace(due, problems=[], error=None)
        args.hit, args.wanted_at = Hit(settings.host_problems(requests.document_root), due), now
        try:
            runner = hand_over(settings, store, args, wait if settings.background else None)
        except StoreError as error:
            record_launch_error(store, lane, launch.id, str(error))
            raise
        reply = runner.reply
        if runner.due and settings.in_database:  # Or the next hit would wake the database to ask.
            self.cache = new_cache(settings, runner.due, signatures, now)
        with suppress(StoreError):
            if reply.error:
                record_launch_error(store, lane, launch.id, reply.error)
            if visitor is not None and any(run.outcome != "skipped" for run in reply.runs):
                update_request_state(store, lambda r: rate_limit.record_wait(r, visitor, now))
        return reply


def _record_launch(
    requests: RequestState, lane: str, launch: Launch, args: RunnerArgs
) -> RequestState:
    """In the store, because under CGI a worker remembers nothing from one hit to the next."""
    is_page = args.source in PAGE_SOURCES
    back_off = 0 if args.source == "cli" else PAGE_BACK_OFF if is_page else BACK_OFF
    failed = requests.launches.get(lane)  # We hold the lock, so that runner is gone.
    if not failed or not 0 <= launch.at - failed.at < back_off:
        launch.error = (failed.error or RUNNER_DIED) if failed else ""
        requests.launches[lane] = launch
        lanes.occupy(requests, lane, args.release)
        if args.source != TIMER:
            add_hit(requests, launch.at)
            lanes.note_release(requests, args.release, args.event_at)
    return requests


@lru_cache(maxsize=16)
def _cached_dispatcher(tasks: str, *_cache_key: object) -> Dispatcher:
    return Dispatcher(Settings(tasks))


def dispatcher_for(tasks: TasksPath) -> Dispatcher:
    """The same one for each call, for as long as the settings' sources stay the same."""
    names = (f"WEBCRON_{name}" for name in ("TASKS", "STORE", "BACKGROUND", "PYTHON", "TESTING"))
    key = (os.fspath(tasks or ""), working_folder(), *map(os.environ.get, names))
    dispatcher = _cached_dispatcher(*key)
    if dispatcher.settings.errors:  # They may be fixed by the next call.
        _cached_dispatcher.cache_clear()
    return dispatcher


def tick(wait: float = DEFAULT_WAIT, *, tasks: TasksPath = None) -> dict[str, Any]:
    """One hit, from any Python code. Returns what /tick would reply."""
    if not 0 <= wait <= MAX_WAIT:
        raise ValueError(f"wait must be from 0 to {MAX_WAIT} seconds")
    return dispatcher_for(tasks).hit("python", wait).as_dict()
