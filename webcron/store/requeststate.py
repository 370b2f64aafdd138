"""The notes of hits and logins: a small document beside the state, written without fsync."""

import os
from collections.abc import Callable
from typing import TypeVar

import msgspec

from webcron.core.models import RequestState
from webcron.store.base import Store

REQUEST_STATE = "notes.json"
T = TypeVar("T")


def _decode(raw: bytes | None) -> RequestState:
    try:
        return msgspec.json.decode(raw or b"{}", type=RequestState)
    except ValueError:
        return RequestState()


def read_request_state(store: Store) -> RequestState:
    return _decode(store.read(REQUEST_STATE))


def update_request_state(store: Store, edit: Callable[[RequestState], T]) -> T:
    while True:
        old = store.read(REQUEST_STATE)
        notes = _decode(old)
        notes.secret = notes.secret or os.urandom(32).hex()
        result = edit(notes)
        new = msgspec.json.encode(notes)
        if new == old or store.compare_and_swap(REQUEST_STATE, old, new, durable=False):
            return result
