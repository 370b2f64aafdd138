"""Getting a runner onto a lane: starting one if it is free, and otherwise asking its holder."""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from webcron.core import lanes
from webcron.core.request_state import LaneRequest, Release, RequestState
from webcron.core.task import UPKEEP_LANE
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.store import Lock, Store
from webcron.store.request_state import read_request_state, update_request_state

POLL_EVERY = 0.2


def lock_or_ask(store: Store, lane: str, args: RunnerArgs) -> Lock | None:
    """None if the lane is busy. With background on, the work then starts when it comes free."""
    # A hit takes the lane all the same, because the successor may have been killed.
    if not args.wanted_at and lanes.is_reserved(read_request_state(store), lane, args.release):
        return None
    if (lock := store.try_lock(lane)) or not args.background or lane == UPKEEP_LANE:
        return lock
    request = LaneRequest(args.release, args.wanted_at, args.source)
    needs_successor = update_request_state(store, lambda r: lanes.ask(r, lane, request))
    lock = store.try_lock(lane)  # Its holder may have taken its last look just before we asked.
    if needs_successor and not lock and args.may_detach:
        with suppress(OSError):  # The next hit does the work.
            start_runner(store, args.follow_up(waits_for=lane))
    return lock


def occupy_lane(store: Store, lock: Lock, args: RunnerArgs) -> RunnerArgs:
    """The arguments for the runner that is to hold a lock which we have just taken."""
    asked_at = update_request_state(store, lambda r: lanes.occupy(r, lock.lane, args.release))
    return replace(args, lock=lock, wanted_at=max(args.wanted_at, asked_at))


def defer_lane(store: Store, lane: str, args: RunnerArgs) -> None:
    update_request_state(store, lambda r: lanes.defer(r, lane, args.release, args.wanted_at))


def start_runner(store: Store, args: RunnerArgs, *, shares_stdout: bool = False) -> None:
    from webcron.settings import Settings
    from webcron.spawn.python import spawn_runner

    store.disconnect()  # The database may allow only one connection.
    if shares_stdout:
        Progress(more_runners=1).send()
    spawn_runner(Settings(args.tasks), args, shares_stdout=shares_stdout).close()
    if args.lock:
        store.disown(args.lock)


def wake_lane(
    store: Store, lane: str, args: RunnerArgs, *, has_room: bool, shares_stdout: bool
) -> bool:
    """Returns whether it has started a runner."""
    if lock := lock_or_ask(store, lane, args):
        try:
            if has_room:
                start_runner(store, occupy_lane(store, lock, args), shares_stdout=shares_stdout)
            else:
                defer_lane(store, lane, args)
        finally:
            if lock in store.locks:
                store.unlock(lock)
    return bool(lock) and has_room


def wait_for_lane(store: Store, lane: str, args: RunnerArgs) -> Lock | None:
    """For a successor. None if another runner has taken its place."""
    while True:
        request = read_request_state(store).lanes.get(lane)
        if not (request and request.has_successor and request.release == args.release):
            return None
        if lock := store.try_lock(lane):
            return lock
        store.disconnect()
        time.sleep(POLL_EVERY)


def must_stand_down(args: RunnerArgs, requests: RequestState, lane: str) -> bool:
    """Whether the runner's release is gone, or another one has asked for the site or the lane."""
    release = args.release
    return (
        lanes.is_reserved(requests, lane, release)
        or lanes.is_outdated(requests, release, args.event_at, time.time())
        or not is_in_place(args.tasks, release)
    )


def is_in_place(tasks: str, release: Release) -> bool:
    """False once a deploy has deleted its folder, or moved the link to it."""
    return os.path.realpath(tasks) == release.path and os.path.isdir(os.path.dirname(release.path))
