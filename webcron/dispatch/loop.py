"""The one function that starts runners, and the one loop that calls it."""

import math
import time
from abc import ABC, abstractmethod
from functools import cached_property
from io import FileIO

import msgspec

from webcron.alerts.url_check import is_checked
from webcron.core import deploys, lanes
from webcron.core.forecast import Forecast, forecast
from webcron.core.request_state import Caller, RequestState
from webcron.core.task import UPKEEP_LANE
from webcron.core.turns import Turn
from webcron.dispatch.process_limit import room_for_lanes
from webcron.runner.protocol import RunnerArgs
from webcron.settings import Settings
from webcron.spawn.python import spawn
from webcron.store import Lock, Store, StoreError
from webcron.store.request_state import begin_launch, end_launch, read_request_state
from webcron.store.state import StateStore

POLL_EVERY = 0.25

Work = dict[str, list[Turn]]


class Loop(ABC):
    """Starts runners until nothing is left to wait for. The waker runs it, and so does a caller."""

    def __init__(self, settings: Settings, store: Store, caller: Caller) -> None:
        self.settings, self.store, self.caller = settings, store, caller
        self.requests = RequestState()
        self.busy: set[str] = (
            set()
        )  # The own lanes whose lock another process had at the last look.
        self.is_continuation = False

    @cached_property
    def state_store(self) -> StateStore:
        return StateStore(self.store)

    @abstractmethod
    def own_lanes(self, work: Work) -> list[str]:
        """Return those of the lanes with work that this process is to start."""

    @abstractmethod
    def follow(self, lane: str, pipe: FileIO) -> None:
        """Take the pipe on which a new runner reports."""

    @abstractmethod
    def wait(self) -> bool:
        """Sleep until it is time to look again, or return False to end the loop."""

    def run(self) -> None:
        while self.wait():
            self.look()

    def look(self) -> None:
        self.read()
        self.start_runners()

    def read(self) -> None:
        # In this order, because a new deploy's hit is recorded before its tasks are.
        self.state_store.refresh()
        self.requests = read_request_state(self.store)

    def work(self) -> Work:
        state, now = self.state_store.state, time.time()
        if deploys.is_replaced(self.requests, self.caller, now):
            return {}
        return lanes.lanes_to_start(state, self.requests, self.caller, now)

    def start_runners(self) -> None:
        """Start each own lane that has work, is free, and fits under the host's process limit."""
        held, self.busy = {lock.lane: lock for lock in self.store.locks}, set()
        own = [lane for lane in self.own_lanes(self.work()) if lane not in held]
        room = room_for_lanes(self.state_store.state, self.requests) if own else 0
        for lane in own:
            if len(held) >= (1 if self.caller.has_waiting_visitor else room):
                break
            is_reserved = lanes.is_reserved(lane, self.requests, time.time())
            if not is_reserved and (lock := self.store.try_lock(lane)):
                held[lane] = lock
            else:
                self.busy.add(lane)
        if held:
            self.read()  # A lane's last runner may have done its work since we looked.
            needed = self.own_lanes(self.work())
            for lane, lock in held.items():
                self._start_runner(lock) if lane in needed else self.store.unlock(lock)

    def forecast(self) -> Forecast:
        settings, state = self.settings, self.state_store.state
        return forecast(
            state,
            self.requests,
            settings.host_problems(self.requests.document_root),
            time.time(),
            is_checked=is_checked(state, settings.read_variables()),
            caller=self.caller,
        )

    def start_upkeep(self, due: Forecast) -> bool:
        """Start a runner for the alerts, if any is due. Return whether their lane is busy."""
        if (
            due.work_at.get(UPKEEP_LANE, math.inf) > time.time()
            or UPKEEP_LANE in self.requests.launches
        ):
            return False
        if lock := self.store.try_lock(UPKEEP_LANE):
            self._start_runner(lock)
        return not lock

    def _start_runner(self, lock: Lock) -> None:
        store, log = self.store, self.caller.server_log
        self.requests = begin_launch(store, lock.lane)
        argument = msgspec.json.encode(RunnerArgs(self.caller, lock, self.is_continuation)).decode()
        descriptors = [] if self.settings.in_database else [int(lock.handle)]
        descriptors += [log] if log else []
        store.disconnect()  # The database may allow only one connection.
        try:
            pipe = spawn(self.settings, "webcron.runner.main", argument, descriptors)
        except OSError as error:
            end_launch(store, lock.lane, cause := f"The runner can't be started: {error.strerror}.")
            raise StoreError(cause) from None
        store.disown(lock)
        self.follow(lock.lane, pipe)
