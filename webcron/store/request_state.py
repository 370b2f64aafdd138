"""What hits and logins record: a small document beside the state, written without fsync."""

import os
import time
from collections.abc import Callable, Collection
from typing import TypeVar

import msgspec

from webcron.core.health import RUNNER_DIED
from webcron.core.lanes import RESERVED_FOR
from webcron.core.request_state import Launch, RequestState
from webcron.store.base import LaneBusy, Lock, Store

REQUEST_STATE = "notes.json"  # The name that release 0.1.0 gave it.
T = TypeVar("T")


def _decode(raw: bytes | None) -> RequestState:
    try:
        return msgspec.json.decode(raw or b"{}", type=RequestState)
    except ValueError:
        return RequestState()


def read_request_state(store: Store) -> RequestState:
    return _decode(store.read(REQUEST_STATE))


def update_request_state(store: Store, edit: Callable[[RequestState], T]) -> T:
    results = []

    def apply(old: bytes | None) -> bytes:
        requests = _decode(old)
        requests.secret = requests.secret or os.urandom(32).hex()
        results.append(edit(requests))
        return msgspec.json.encode(requests)

    store.update(REQUEST_STATE, apply, durable=False)
    return results[-1]


def begin_launch(store: Store, lane: str) -> RequestState:
    """Note that a runner is being started. The caller holds the lane's lock."""

    def edit(requests: RequestState) -> RequestState:
        failed = requests.launches.get(lane)  # Its lock is free, so that runner is gone.
        requests.launches[lane] = Launch(
            time.time(), (failed.error or RUNNER_DIED) if failed else ""
        )
        return requests

    return update_request_state(store, edit)


def end_launch(store: Store, lane: str, error: str | None = None, served: float = 0) -> None:
    """Clear the lane's launch, or record why its pass can't work. `served` marks a hit as done."""

    def edit(requests: RequestState) -> None:
        requests.launches.pop(lane, None)
        if error:
            requests.launches[lane] = Launch(time.time(), error)
        if served:
            requests.served[lane] = served

    update_request_state(store, edit)


def record_launch_error(store: Store, lane: str, launched_at: float, error: str) -> None:
    """Record why a runner died, unless a later launch has replaced its own."""

    def edit(requests: RequestState) -> None:
        if (launch := requests.launches.get(lane)) and launch.at == launched_at:
            launch.error = error

    update_request_state(store, edit)


def take_lanes(
    store: Store, wanted: Collection[str], timeout: float, *, will_retry: bool = False
) -> list[Lock]:
    """Lock these lanes. Their runners give way after the current attempt, and no others start.

    With `will_retry`, the lanes stay reserved for a few seconds after LaneBusy.
    """

    def reserve(until: float) -> None:
        update_request_state(store, lambda r: r.reserved.update(dict.fromkeys(wanted, until)))

    deadline, locks = time.monotonic() + timeout, dict[str, Lock]()
    stays_reserved = False
    try:
        while True:
            for lane in sorted({*wanted} - locks.keys()):  # In one order, so that no two deadlock.
                if not (lock := store.try_lock(lane)):
                    break
                locks[lane] = lock
            else:
                return [*locks.values()]
            reserve(time.time() + RESERVED_FOR)
            if time.monotonic() > deadline:
                stays_reserved = will_retry
                raise LaneBusy("Another pass is under way. Try again when it has ended.")
            time.sleep(0.1)
    finally:
        if not stays_reserved and read_request_state(store).reserved.keys() & {*wanted}:
            update_request_state(store, lambda r: [r.reserved.pop(lane, 0) for lane in wanted])
