"""Applying the rule of `core/wake.py`, during a pass and when it has ended."""

import math
import os
import time
from contextlib import suppress
from functools import partial

from webcron.core import chains, lanes
from webcron.core.attempts import MANUAL
from webcron.core.claims import PassRules
from webcron.core.request_state import RequestState
from webcron.core.state import TaskState
from webcron.dispatch.process_limit import room_for_lanes
from webcron.runner.protocol import RunnerArgs
from webcron.runner.wakeup import must_stand_down, wake_lane
from webcron.store import StoreError
from webcron.store.request_state import read_request_state, update_request_state
from webcron.store.state import StateStore

LOOK_EVERY = 0.5


class Waker:
    def __init__(self, args: RunnerArgs, state_store: StateStore, rules: PassRules) -> None:
        self._args, self._state_store, self._rules = args, state_store, rules
        self._store = state_store.store
        self._has_other_lanes = len({one.task.lane for one in state_store.state.tasks.values()}) > 1
        self._looked_at = time.monotonic()
        self._gap_end: float | None = None
        self.ran: set[str] = set()  # The ids of the tasks whose attempts the pass has ended.
        if args.waits_for is not None:  # Its predecessor has left the waking to it.
            self.ran = {record.id for record in state_store.state.tasks.values()}

    def after_attempt(self, record: TaskState) -> None:
        self.ran.add(record.id)
        if self._has_other_lanes and chains.is_in_chain(self._state_store.state, record):
            self._looked_at = -math.inf
        self.during_pass()

    def during_pass(self) -> None:
        """For followers, and for runs that a task has queued, whose environment must not spread."""
        if self._has_other_lanes and time.monotonic() - self._looked_at >= LOOK_EVERY:
            self._looked_at = time.monotonic()
            with suppress(StoreError):  # The pass's next write meets the same error.
                self._state_store.flush()
                self._state_store.refresh()
                self._wake(read_request_state(self._store), leave_out=self._rules.lane)

    def after_pass(self, requests: RequestState) -> None:
        """Call with the lock released and the state read since, so that no request is missed."""
        self._wake(requests)

    def _wake(self, requests: RequestState, leave_out: str | None = None) -> None:
        args, now, self._gap_end = self._args, time.time(), None
        if args.has_waiting_visitor or must_stand_down(args, requests, self._rules.lane):
            return
        state = self._state_store.state
        self._gap_end = lanes.next_gap_end(state, now)
        wakeups = lanes.wakeups(state, requests, self._rules, self.ran, now)
        room = room_for_lanes(state, []) if wakeups else 0
        if leave_out is None:
            room = max(room, 1)  # This pass's own processes are about to end.
        for one in wakeups:
            # Without background, all is part of the hit, and a pass that ran nothing had no time.
            is_waited_for = one.is_same_hit and (args.background or bool(self.ran))
            if one.lane != leave_out and (is_waited_for or args.may_detach):
                new = args.follow_up(wanted_at=one.wanted_at, is_follow_up=True)
                if not is_waited_for:
                    new.source = self._source(requests, one.lane)
                # After a page hit the worker doesn't wait, so there is nobody to report to.
                reports = is_waited_for and not (args.hit and args.hit.request)
                with suppress(OSError, StoreError):  # The next hit does the work.
                    room -= wake_lane(
                        self._store, one.lane, new, has_room=room >= 1, shares_stdout=reports
                    )

    def _source(self, requests: RequestState, lane: str) -> str:
        request = requests.lanes.get(lane)
        return (request and request.source) or scheduled_source(self._args.source)

    def wait_out_gaps(self) -> None:
        """Sleep with the lane free, until a short "min_gap" lets a queued run go."""
        store, args = self._store, self._args
        while args.may_detach and (end := self._gap_end):
            begin = partial(lanes.begin_sleep, release=args.release, now=time.time(), until=end)
            if not update_request_state(store, begin):
                return
            store.disconnect()
            for descriptor in (1, 2):  # Or `webcron tick` would wait too.
                os.dup2(0, descriptor)
            time.sleep(max(0, end - time.time()) + 0.002)
            self._state_store.refresh()
            self._wake(read_request_state(store))


def scheduled_source(source: str) -> str:
    """What a manual run sets off is not a manual run."""
    return "tick" if source == MANUAL else source
