"""Converting a store of format 1, which release 0.1.0 wrote, to the present format."""

from webcron.core.models import MAIN_LANE
from webcron.store import snapshot
from webcron.store.base import STATE, Store, StoreError
from webcron.store.format1 import convert_format_1
from webcron.store.userstate import UserState

COPY = "state.format-1.json"
LOCK_TIMEOUT = 3


def migrate(store: Store) -> None:
    """Safe to interrupt and to repeat: only its last write, of state.json, has any effect."""
    lock = None
    if not any(held.lane == MAIN_LANE for held in store.locks):
        try:
            lock = store.wait_for_lock(MAIN_LANE, LOCK_TIMEOUT)  # An old runner may be at work.
        except StoreError:
            if _read_old_state(store):
                raise
    try:
        store.restrict_access()
        # The old release writes pauses and delivered alerts without the lock, hence the loop.
        while raw := _read_old_state(store):
            state, texts = convert_format_1(raw)
            store.write(COPY, [raw])
            user_state = UserState(store, state.meta.store_id)
            user_state.delete_stale()
            for task, text in texts.items():
                user_state.write(task, text)
            store.compare_and_swap(STATE, raw, snapshot.encode(state, 0))
    finally:
        if lock:
            store.unlock(lock)


def _read_old_state(store: Store) -> bytes | None:
    raw = store.read(STATE)
    return raw if raw and snapshot.decode(raw).format < snapshot.FORMAT else None
