"""Converting a store of an earlier format. Each step is safe to interrupt and to repeat."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from webcron.alerts.models import Alert
from webcron.core.attempts import FAILURES, QUEUE
from webcron.core.state import State
from webcron.store import snapshot
from webcron.store.base import JOURNAL, STATE, QueueError, Store
from webcron.store.request_state import take_lanes
from webcron.store.user_state import UserState

MAX_URLS_IN_ENTRY = 20


def copy_name(name: str, format: int) -> str:
    return name.replace(".json", f".format-{format}.json")


@contextmanager
def without_old_runners(store: Store, state: State, timeout: float) -> Iterator[None]:
    held = list(store.locks)
    try:
        take_lanes(store, state.lanes() - {lock.lane for lock in held}, timeout)
        yield
    finally:
        for lock in [lock for lock in store.locks if lock not in held]:
            store.unlock(lock)


def from_format_1(store: Store, raw: bytes, saved: snapshot.Snapshot) -> None:
    """Convert the store. It takes effect at the last write, unless the old release has written."""
    store.write(copy_name(STATE, 1), [raw])
    user_state = UserState(store, saved.state.meta.store_id)
    user_state.delete_stale()
    for task, text in saved.user_state.items():
        user_state.write(task, text)
    store.compare_and_swap(STATE, raw, snapshot.encode(converted(saved.state), 0))


def keep_copies(store: Store, format: int, raw: bytes, journal: bytes | None) -> None:
    """Copy the state of format 2 or 3, and convert the queue, which makes its own copy."""
    store.write(copy_name(STATE, format), [raw])
    if journal:
        store.write(copy_name(JOURNAL, format), [journal])
    with suppress(QueueError):  # Scheduled tasks go on, and the queue's next change tries again.
        if store.has_queue():
            store.open_queue().convert()


def converted(state: State) -> State:
    """A state of an earlier format, as the present format has it."""
    state = state.copy()
    state.alerts = [_converted_alert(alert) for alert in state.alerts]
    for name, record in state.tasks.items():
        if record.last_run.outcome in FAILURES:
            state.tasks[name] = record = record.with_last_run(failed=record.last_run.started)
        if record.claim and record.claim.source == QUEUE:  # Format 2 had it here and in the queue.
            state.tasks[name] = record.with_last_run(running=None)
    return state


def _converted_alert(alert: Alert) -> Alert:
    # Format 1 noted a delivery for a whole "notify" entry. Now it is noted for each URL in it.
    entries = [one for one in alert.sent_to if "/" not in one]
    urls = [f"{entry}/{n}" for entry in entries for n in (*range(MAX_URLS_IN_ENTRY), "unreadable")]
    sent_to = [one for one in alert.sent_to if "/" in one] + urls
    return replace(alert, title=alert.title.removeprefix("webcron: "), sent_to=sent_to)
