"""The waker: the one process on each machine that runs the loop when no caller can wait."""

import fcntl
import gc
import math
import os
import signal
import time
from contextlib import suppress
from io import FileIO

import msgspec
from msgspec.structs import replace

from webcron.core import deploys, lanes
from webcron.core.attempts import TIMER
from webcron.core.forecast import Forecast
from webcron.core.request_state import Caller, RequestState
from webcron.core.task import Options
from webcron.dispatch import relay
from webcron.dispatch.hits import sync_store, take_hit
from webcron.dispatch.idle_cache import IdleCache, file_signature, new_cache, watched_files
from webcron.dispatch.loop import POLL_EVERY, Loop, Work
from webcron.runner.protocol import is_in_place
from webcron.settings import Settings
from webcron.spawn.waker import awake_until, last_hit, stay_awake
from webcron.store import StoreError
from webcron.store.base import LaneBusy
from webcron.store.request_state import update_request_state
from webcron.store.snapshot import FORMAT
from webcron.tasks_file import TasksFile

ERROR_PAUSE, GIVE_UP_AFTER = 2, 20
SHARE_FOR = 60  # Page views get our cache for this long after their hit. Then they record another.


def main(argument: str) -> None:
    gc.enable()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    caller, lock = msgspec.json.decode(argument, type=tuple[Caller, int])
    Waker(Settings(caller.tasks), caller, lock).run_while_needed()


class Waker(Loop):
    def __init__(self, settings: Settings, caller: Caller, lock: int) -> None:
        super().__init__(settings, settings.open_store(), replace(caller, source=TIMER))
        self._lock, self._cache = lock, IdleCache()
        self._notified_at = self._worked_at = self._look_at = 0.0
        self._page_hit = 0.0, ""  # The last one's time, and the digest of the file that it synced.

    def run_while_needed(self) -> None:
        with suppress(BlockingIOError):  # Another waker has started meanwhile.
            while True:
                self.run()
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                # Whoever found the lock held just now has started no waker.
                if self._next_look() == math.inf:
                    return
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def own_lanes(self, work: Work) -> list[str]:
        return list(work)

    def follow(self, lane: str, pipe: FileIO) -> None:
        pipe.close()

    def wait(self) -> bool:
        """Sleep while watching only local files, so that a database can sleep too."""
        while (look_at := self._next_look()) < math.inf:
            if look_at <= (now := time.time()):
                return True
            time.sleep(min(look_at - now + 0.001, POLL_EVERY))
        return False

    def _next_look(self) -> float:
        lock, cache, now = os.fstat(self._lock), self._cache, time.time()
        if lock.st_nlink == 0 or not is_in_place(self.caller):
            return math.inf
        times, until = [self._look_at], self._awake_until()
        if cache.forecast.awaits_change or (cache.forecast.next_at or math.inf) <= until:
            times += [cache.forecast.next_at or math.inf, cache.expires, until] * (now < until)
        has_changed = [*map(file_signature, watched_files(self.settings))] != cache.signatures
        if lock.st_mtime != self._notified_at or has_changed or now < cache.created:
            times.append(min(now, cache.created) + POLL_EVERY)
        return min(times)

    def _awake_until(self) -> float:
        """Return the end of "stay_awake". It is over if the key is gone or the clock went back."""
        until, span = awake_until(self.settings), self._cache.forecast.stay_awake
        return until if span and until <= time.time() + span + 60 else 0

    def look(self) -> None:
        settings, now = self.settings, time.time()
        self._notified_at, self._look_at = os.fstat(self._lock).st_mtime, math.inf
        signatures = [*map(file_signature, watched_files(settings))]
        file = TasksFile(settings.tasks)
        deploy = replace(self.caller.deploy, digest=file.digest)
        self.caller = replace(self.caller, deploy=deploy, called_at=now)
        try:
            forecast, self._worked_at = self._serve(file), now
        except StoreError as error:
            self.store.close()
            forecast = replace(self._cache.forecast, next_at=None, error=str(error))
            is_converting = isinstance(error, LaneBusy)
            if is_converting or now < max(self._worked_at + GIVE_UP_AFTER, self._awake_until()):
                self._look_at = now + ERROR_PAUSE
        self.store.disconnect()
        self._cache = new_cache(settings, forecast or Forecast(), signatures, now)
        if forecast and self._page_hit[1] == file.digest and now < self._page_hit[0] + SHARE_FOR:
            relay.write_cache(settings, self._cache)

    def _serve(self, file: TasksFile) -> Forecast | None:
        """Start what is due. Return None if another deploy has taken over."""
        settings, now = self.settings, self.caller.called_at
        if page_hit := relay.take_hit(settings):
            self._page_hit = now, file.digest
        self.read()
        # A deploy in another folder shares this machine's record of hits, so then it is ignored.
        is_own_folder = (self.requests.deploy or self.caller.deploy).path == self.caller.deploy.path
        heard_at = max(self._notified_at, last_hit(settings) if is_own_folder else 0)
        if page_hit:
            caller = replace(self.caller, source=page_hit[0])
            self.requests = take_hit(settings, self.state_store, file, caller, page_hit[1])
            stay_awake(settings, now + self._options().stay_awake)
        elif deploys.is_replaced(self.requests, replace(self.caller, called_at=heard_at), now):
            return None
        elif (
            now < awake_until(settings)
            or self.state_store.format < FORMAT
            or self.state_store.state.unadopted_runs()
        ):
            sync_store(self.state_store, file, self.caller)
        is_in_span = self._options().stay_awake and now < awake_until(settings)
        if is_awake := is_in_span and lanes.serves(self.caller, self.requests.hit):
            self._wake_up()
        self.start_runners()
        forecast = self.forecast()
        if page_hit or (is_awake and not self.work()):
            self.start_upkeep(forecast)
        gap_end = lanes.next_gap_end(self.state_store.state, now)
        self._look_at = min(gap_end, now + POLL_EVERY if self.work() else math.inf)
        return forecast

    def _options(self) -> Options:
        return self.state_store.state.options

    def _wake_up(self) -> None:
        """Ask for the work that has fallen due, as a hit does."""

        def ask(requests: RequestState) -> RequestState:
            requests.hit = replace(requests.hit, wanted_at=time.time())
            return requests

        as_it_is, stored = self.work(), self.requests
        self.requests = ask(replace(stored))
        is_needed = self.work() != as_it_is
        self.requests = update_request_state(self.store, ask) if is_needed else stored
