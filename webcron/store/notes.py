"""The notes of hits and logins: a small document beside the state, written without fsync."""

import os
from collections.abc import Callable
from typing import TypeVar

import msgspec

from webcron.core.records import Notes
from webcron.store.base import Store

NOTES = "notes.json"
T = TypeVar("T")


def _decode(raw: bytes | None) -> Notes:
    try:
        return msgspec.json.decode(raw or b"{}", type=Notes)
    except ValueError:
        return Notes()


def read_notes(store: Store) -> Notes:
    return _decode(store.read(NOTES))


def change_notes(store: Store, edit: Callable[[Notes], T]) -> T:
    while True:
        old = store.read(NOTES)
        notes = _decode(old)
        notes.secret = notes.secret or os.urandom(32).hex()
        result = edit(notes)
        new = msgspec.json.encode(notes)
        if new == old or store.swap(NOTES, old, new, durable=False):
            return result
