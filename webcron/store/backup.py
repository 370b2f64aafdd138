"""All that a store holds as one JSON file, and back."""

import os
import time

import msgspec
from msgspec import Raw, Struct

from webcron.core.models import HistoryEntry
from webcron.store.base import STATE, Store, StoreError
from webcron.store.requeststate import read_request_state, update_request_state
from webcron.store.state import EMPTY, StateStore

FORMAT = 1
KEPT_PREFIX = "replaced-"


class _Backup(Struct):
    webcron_backup: int
    state: Raw
    history: list[HistoryEntry]  # Each task's newest first.
    last_hit: float | None


def make_backup(store: Store) -> bytes:
    """The caller holds the lock."""
    return _pack(store, StateStore.read(store).raw)


def _pack(store: Store, state: bytes | None) -> bytes:
    backup = _Backup(
        FORMAT, Raw(state or EMPTY), store.history(), read_request_state(store).last_hit
    )
    return msgspec.json.encode(backup)


def restore_backup(store: Store, data: bytes) -> list[str]:
    """The caller holds the lock. Returns the documents that keep what was replaced."""
    try:
        backup = msgspec.json.decode(data, type=_Backup)
        StateStore(store, bytes(backup.state))
    except (ValueError, RecursionError, StoreError):
        backup = None
    if backup is None or backup.webcron_backup > FORMAT:
        raise StoreError(
            "This is not a whole backup, or it is from a newer webcron. Nothing was changed. "
            "Give a file that `webcron backup` or the dashboard wrote."
        )
    old = store.read(STATE)
    kept = _keep(store, old)
    if not store.compare_and_swap(STATE, old, bytes(backup.state)):
        raise StoreError("The state changed meanwhile, so nothing was restored. Try again.")
    store.forget(None)
    for entry in reversed(backup.history):
        store.record(entry)
    update_request_state(
        store, lambda notes: setattr(notes, "last_hit", notes.last_hit or backup.last_hit)
    )
    return kept


def _keep(store: Store, old: bytes | None) -> list[str]:
    stem = f"{KEPT_PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(2).hex()}"
    try:
        documents = {f"{stem}.json": _pack(store, StateStore(store, old).raw)}
    except StoreError:
        documents = {f"{stem}.json": _pack(store, None), f"{stem}.damaged": old or b""}
    for name, body in documents.items():
        store.compare_and_swap(name, None, body)
    return list(documents)
