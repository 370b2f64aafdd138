"""Reading and changing the state.

A change is committed to journal.json, a small document that holds all that differs from the
snapshot in state.json. So an attempt writes as little with 1,000 tasks as with 10. `compact`
moves the journal's content into the snapshot.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from webcron.alerts.models import Alert
from webcron.core.state import Meta, State, TaskState
from webcron.queue.models import QueueSummary
from webcron.store import snapshot
from webcron.store.base import JOURNAL, STATE, LaneBusy, QueueError, Store, StoreError

if TYPE_CHECKING:
    from webcron.queue.table import Queue

# A compaction's fixed cost, counted as bytes of snapshot, so that small stores compact less often.
COMPACTION_OVERHEAD = 200_000
T = TypeVar("T")


class _Journal(Struct, omit_defaults=True):
    """The changes since revision `base`. They are whole values, so they fit later snapshots too."""

    store_id: str
    base: int
    revision: int
    nonce: str = ""  # Makes the journals of two writers differ, even if their changes are equal.
    meta: Meta | None = None
    alerts: list[Alert] | None = None
    names: list[str] | None = None  # Of all tasks, if any was added, removed or moved.
    tasks: dict[str, TaskState] = field(default_factory=dict)


class StateStore:
    """The stored state. Any process may write at any time, so a change is a compare-and-swap."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._deferred: Callable[[State], None] | None = None
        self._load()

    def _load(self) -> None:
        # The journal first: a snapshot that is read later can't be older than the journal's base.
        self._journal_raw = self.store.read(JOURNAL)
        self.snapshot_raw = raw = self.store.read(STATE)
        saved = snapshot.Snapshot(State()) if raw is None else decode_snapshot(raw)
        state, revision, self.format = saved.state, saved.revision, saved.format
        self._journal = _Journal(state.meta.store_id, revision, revision)
        if self._journal_raw is not None and raw is not None and self.format > 1:
            try:
                journal = msgspec.json.decode(self._journal_raw, type=_Journal)
                is_newer = journal.base <= revision < journal.revision
                if is_newer and journal.store_id == state.meta.store_id:
                    self._journal, state = journal, _apply(journal, state)
            except snapshot.DAMAGE_ERRORS:
                if not state.meta.restore:  # Or it is of the state that the restore replaced.
                    raise snapshot.damage_error(JOURNAL, self._journal_raw) from None
        self.state = self._saved = state  # `_saved` lacks a deferred change.
        self._read_queue()
        if self._deferred:
            self.state = state.copy()
            self._deferred(self.state)

    @property
    def revision(self) -> str:
        """Changes whenever a change to the state is saved."""
        return f"{self._journal.store_id}/{self._journal.revision}"

    def refresh(self) -> None:
        if not self.refresh_tasks():
            self._read_queue()

    def refresh_tasks(self) -> bool:
        """Returns whether the state had changed. The queue is then read again too."""
        has_changed = self.store.read(JOURNAL) != self._journal_raw or self.snapshot_raw is None
        if has_changed:
            self._load()
        return has_changed

    def refresh_next_runs(self) -> None:
        self._read_queue(lambda queue: queue.with_next_runs(self.state.queue))

    def _read_queue(self, read: Callable[["Queue"], QueueSummary] = lambda q: q.summary()) -> None:
        try:
            if self.store.has_queue():
                self.state.queue = read(self.store.open_queue())
        except QueueError as error:  # Scheduled tasks go on.
            self.state.queue = QueueSummary(error=str(error))

    def adopt_runs(self) -> None:
        """Give the queued runs with an unknown task id to their tasks. Call it after a sync."""
        if owners := self.state.unadopted_runs():
            with suppress(QueueError):  # Scheduled tasks go on.
                for old, record in owners.items():
                    self.store.open_queue().adopt(old, record.id, record.task.name, time.time())
            self._read_queue()

    def migrate(self, lock_timeout: float = 3) -> None:
        """Convert an old store. Raises LaneBusy if an old release's pass outlasts the timeout."""
        from webcron.store import upgrade

        try:
            with upgrade.without_old_runners(self.store, self.state, lock_timeout):
                self.store.upgrade_tables()
                self._load()
                # The old release writes pauses and delivered alerts with no lock, hence the loop.
                while self.format < snapshot.FORMAT and (raw := self.snapshot_raw):
                    if self.format == 1:
                        upgrade.from_format_1(self.store, raw, decode_snapshot(raw))
                    else:
                        upgrade.keep_copies(self.store, self.format, raw, self._journal_raw)
                        if self._commit(new := upgrade.converted(self.state)):
                            self._write_snapshot(new, self._journal.revision)
                    self._load()
        except LaneBusy:
            self._load()  # The pass may be that of a process which has just migrated the store.
            if self.format < snapshot.FORMAT:
                raise

    def update(self, edit: Callable[[State], T]) -> T:
        """Apply `edit` to a copy of the state, and save it. After a conflict `edit` is repeated."""
        if self.format < snapshot.FORMAT:
            self.migrate()
        while True:
            draft = self.state.copy()
            if self.snapshot_raw is None:  # Before the edit, because tasks' ids derive from it.
                draft.meta.store_id = new_store_id()
            result = edit(draft)
            if self._commit(draft):
                break
            self._load()
        self._saved, self._deferred = self.state, None
        # This size balances the cost of rewriting the journal against that of compacting.
        max_size = 40 * math.sqrt(COMPACTION_OVERHEAD + len(self.snapshot_raw or b""))
        if len(self._journal_raw or b"") > max_size:
            with suppress(StoreError):  # The change is saved, so the caller must not see a failure.
                self.compact()
        return result

    def defer(self, edit: Callable[[State], None]) -> None:
        """Apply `edit` now, and save it in the same write as the next update."""
        self.flush()
        self.state, self._deferred = self.state.copy(), edit
        edit(self.state)

    def flush(self) -> None:
        """Save a deferred change now."""
        if self._deferred:
            self.update(lambda _: None)

    def _commit(self, new: State) -> bool:
        old = self._saved
        if self.snapshot_raw is None:
            return replace(new, meta=replace(new.meta, store_id="")) == old or self._create(new)
        changes: dict[str, object] = {}
        if new.meta != old.meta:
            changes["meta"] = new.meta
        if new.alerts != old.alerts:
            changes["alerts"] = new.alerts
        if list(new.tasks) != list(old.tasks):
            changes["names"] = list(new.tasks)
        edited = {n: task for n, task in new.tasks.items() if task is not old.tasks.get(n)}
        encode = msgspec.json.encode  # Unlike ==, it tells 1 from true in a task's arguments.
        if edited := {n: t for n, t in edited.items() if encode(t) != encode(old.tasks.get(n))}:
            changes["tasks"] = self._journal.tasks | edited
        if not changes:
            return True
        revision, nonce = self._journal.revision + 1, os.urandom(4).hex()
        if not self._write_journal(
            replace(self._journal, revision=revision, nonce=nonce, **changes)
        ):
            return False
        self.state = new
        return True

    def _create(self, state: State) -> bool:
        state.meta.created = time.time()
        raw = snapshot.encode(state, 0)
        if not self.store.compare_and_swap(STATE, None, raw):
            return False
        self.snapshot_raw, self.state = raw, state
        self._journal = _Journal(state.meta.store_id, 0, 0)
        # A journal that an earlier store left behind may be damaged.
        self._write_journal(self._journal)
        return True

    def _write_journal(self, journal: _Journal) -> bool:
        raw = msgspec.json.encode(journal)
        if not self.store.compare_and_swap(JOURNAL, self._journal_raw, raw):
            return False
        self._journal, self._journal_raw = journal, raw
        return True

    def compact(self) -> None:
        """Rewrite state.json. That is also how the workers of a folder store notice a change."""
        while (revision := self._journal.revision) > self._journal.base:
            if self._write_snapshot(self._saved, revision):
                return
            self._load()

    def _write_snapshot(self, state: State, revision: int) -> bool:
        raw = snapshot.encode(state, revision)
        if not self.store.compare_and_swap(STATE, self.snapshot_raw, raw):
            return False
        self.snapshot_raw = raw
        # If this loses to another writer, its journal applies to the new snapshot too.
        self._write_journal(_Journal(state.meta.store_id, revision, revision, os.urandom(4).hex()))
        return True


def decode_snapshot(raw: bytes) -> snapshot.Snapshot:
    """Decode a state.json of any format."""
    if saved := snapshot.decode(raw):
        return saved
    from webcron.store.upgrade import format_1  # It loads hashlib, which is slow.

    return format_1.decode(raw)


def _apply(journal: _Journal, state: State) -> State:
    tasks = state.tasks | journal.tasks
    return State(
        journal.meta or state.meta,
        tasks if journal.names is None else {name: tasks[name] for name in journal.names},
        state.alerts if journal.alerts is None else journal.alerts,
    )


def new_store_id() -> str:
    return os.urandom(8).hex()


def update_state(store: Store, edit: Callable[[State], T]) -> T:
    """One change from outside a pass, which every worker then sees."""
    state_store = StateStore(store)
    result = state_store.update(edit)
    with suppress(StoreError):  # The change is saved. Workers then see it within a minute.
        state_store.compact()
    return result


def replace_state(store: Store, state: State) -> None:
    """Overwrite the state, whatever condition it is in. It needs a new `store_id`."""
    store.update(STATE, lambda _: snapshot.encode(state, 0), durable=True)
    empty = msgspec.json.encode(_Journal(state.meta.store_id, 0, 0))
    with suppress(StoreError):  # The state is replaced: a journal with another id is ignored.
        store.update(JOURNAL, lambda _: empty, durable=True)
