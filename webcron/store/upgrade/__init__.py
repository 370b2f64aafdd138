"""Converting a store of an earlier format. Each step is safe to interrupt and to repeat."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from webcron.core.attempts import QUEUE
from webcron.core.state import State
from webcron.store import Store, snapshot
from webcron.store.base import JOURNAL, STATE, QueueError
from webcron.store.upgrade.format_1 import convert_format_1
from webcron.store.user_state import UserState

LOCK_TIMEOUT = 3


def copy_name(name: str, format: int) -> str:
    return name.replace(".json", f".format-{format}.json")


@contextmanager
def without_old_runners(store: Store, state: State) -> Iterator[None]:
    held = list(store.locks)
    try:
        store.wait_for_locks(state.lanes() - {lock.lane for lock in held}, LOCK_TIMEOUT)
        yield
    finally:
        for lock in [lock for lock in store.locks if lock not in held]:
            store.unlock(lock)


def from_format_1(store: Store, raw: bytes) -> None:
    """Only its last write has any effect, and none if the old release has written meanwhile."""
    state, texts = convert_format_1(raw)
    store.write(copy_name(STATE, 1), [raw])
    user_state = UserState(store, state.meta.store_id)
    user_state.delete_stale()
    for task, text in texts.items():
        user_state.write(task, text)
    store.compare_and_swap(STATE, raw, snapshot.encode(state, 0))


def from_format_2(store: Store, state: State, raw: bytes, journal: bytes | None) -> State:
    """Returns the state to save. Format 2 also had a queued run's claim in its task's record."""
    store.write(copy_name(STATE, 2), [raw])
    if journal:
        store.write(copy_name(JOURNAL, 2), [journal])
    with suppress(QueueError):  # Scheduled tasks go on, and the queue's next change tries again.
        if store.has_queue():
            store.open_queue().convert()
    state = state.copy()
    for name, record in state.tasks.items():
        if record.claim and record.claim.source == QUEUE:
            state.tasks[name] = record.with_last_run(running=None)
    return state
