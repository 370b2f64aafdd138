"""What hits and logins record: a small document beside the state, written without fsync."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from webcron.core import lanes
from webcron.core.hit_gaps import add_hit
from webcron.core.request_state import Launch, Release, RequestState
from webcron.dispatch.site_address import note_hit
from webcron.store.base import Store

REQUEST_STATE = "notes.json"  # The name that release 0.1.0 gave it.
RECORD_HITS_EVERY = 60
T = TypeVar("T")


class RequestInfo(msgspec.Struct, frozen=True):
    """What a request reveals about the host."""

    document_root: str = ""
    behind_proxy: bool = False
    address: str = ""  # Only of a request that has the token.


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


def record_hit(store: Store, request: RequestInfo, release: Release, now: float) -> RequestState:
    """Writes once a minute at most, unless the request reveals something new."""

    def edit(requests: RequestState) -> RequestState:
        if not 0 <= now - (requests.last_hit or 0) < RECORD_HITS_EVERY:
            add_hit(requests, now)
        if request.behind_proxy and not 0 <= now - requests.proxy_seen < RECORD_HITS_EVERY:
            requests.proxy_seen = now
        lanes.note_release(requests, release, now)
        note_hit(requests, request.address)
        requests.document_root = request.document_root or requests.document_root
        return requests

    return update_request_state(store, edit)


def end_launch(store: Store, lane: str, error: str | None = None) -> RequestState:
    """For the holder of the lane's lock: clear the launch, or record why its pass can't work."""

    def edit(requests: RequestState) -> RequestState:
        requests.launches.pop(lane, None)
        if error:
            requests.launches[lane] = Launch("", time.time(), error)
        return requests

    return update_request_state(store, edit)


def record_launch_error(store: Store, lane: str, launch_id: str, error: str) -> None:
    """For the worker. It no longer holds the lock, so a later launch may have replaced its own."""

    def edit(requests: RequestState) -> None:
        if (launch := requests.launches.get(lane)) and launch.id == launch_id:
            launch.error = error

    update_request_state(store, edit)
