"""Putting a backup into a store."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO

from msgspec.structs import replace

from webcron.backup import file as backup_file
from webcron.backup.rules import is_same_site, restored_state
from webcron.core.attempts import HistoryEntry
from webcron.core.state import State
from webcron.core.totals import identity
from webcron.store.base import JOURNAL, MAX_KEPT, STATE, Store, StoreError
from webcron.store.history import History
from webcron.store.request_state import take_lanes
from webcron.store.snapshot import FORMAT
from webcron.store.state import StateStore, new_store_id, replace_state
from webcron.store.user_state import PREFIX, UserState

COPY_PREFIX = "replaced-"
MAX_COPIES = 3


def live_state(store: Store) -> State:
    """Empty if it is damaged."""
    with suppress(StoreError):
        return StateStore(store).state
    return State()


def keeps_queue(store: Store, live: State, backup: backup_file.Backup) -> bool:
    is_lost = live.queue.error or (backup.counts["queue"] and not store.has_queue())
    return is_same_site(live, backup.state, backup.made_at) and not is_lost


def restore_backup(
    store: Store,
    backup: backup_file.Backup,
    lock_timeout: float,
    tasks_file: str | None = None,
    replace_tasks_file: Callable[[], None] = lambda: None,
) -> list[str]:
    """Returns the documents that keep what was replaced, with the present `tasks_file`."""
    with suppress(StoreError):
        if (state_store := StateStore(store)).format < FORMAT:
            state_store.migrate()
    take_lanes(store, backup.state.lanes() | live_state(store).lanes(), lock_timeout)
    store.upgrade_tables()
    live, copies = live_state(store), _copy_present_data(store, tasks_file)
    state = restored_state(live, backup.state, backup.made_at, time.time())
    state.meta.store_id, with_queue = new_store_id(), not keeps_queue(store, live, backup)
    try:
        user_state = _write_user_state(store, backup, live, state)
        history = _write_totals(store, backup, live, state)
        _write_lists(store, backup.file, with_queue)
        replace_tasks_file()
        replace_state(store, state)
    except BaseException:
        with (
            suppress(StoreError, OSError),
            backup_file.copy_to_file(store.read_chunks(copies[0])) as copy,
        ):
            _write_lists(store, copy, with_queue)
        raise
    with suppress(StoreError):  # The restore is complete.
        user_state.delete_stale()
        history.delete_stale()
        _prune_copies(store)
    return copies


def _write_user_state(
    store: Store, backup: backup_file.Backup, live: State, state: State
) -> UserState:
    """Write it under the new store id, so that nothing reads it until the state is replaced."""
    user_state, old = UserState(store, state.meta.store_id), UserState(store, live.meta.store_id)
    in_backup = {one.id for one in backup.state.tasks.values()}
    for record in state.tasks.values():
        if record.id not in in_backup and (text := old.read(record.id)) != "{}":
            user_state.write(record.id, text)
    for task, text in backup.old_user_state.items():
        user_state.write(task, text)
    for item in backup.items("user_state"):
        user_state.write(item.task, item.json)
    return user_state


def _write_totals(store: Store, backup: backup_file.Backup, live: State, state: State) -> History:
    """Write them under the new store id. The same site keeps its own, as it keeps its schedules."""
    history, old = History(store, state.meta.store_id), History(store, live.meta.store_id)
    is_same = is_same_site(live, backup.state, backup.made_at)
    zones = {one.id: one.task.timezone for one in live.tasks.values()} if is_same else {}
    for totals in backup.items("totals"):
        history.write(totals)
    returning = defaultdict(list)  # These entries were counted when they ran.
    for entry in backup.items("history") if zones else ():
        returning[entry.task].append(identity(entry))
    for task, zone in zones.items():
        if (totals := old.totals(task, zone)).days:
            history.write(replace(totals, counted=[*totals.counted, *returning[task]], kept=0))
    return history


def _write_lists(store: Store, file: IO[bytes], with_queue: bool) -> None:
    if with_queue and (store.has_queue() or next(backup_file.items_in(file, "queue"), None)):
        store.open_queue().replace_all(
            backup_file.items_in(file, "queue"), backup_file.items_in(file, "queue_totals")
        )
    store.replace_history(_numbered(backup_file.items_in(file, "history")))


def _numbered(entries: Iterator[HistoryEntry]) -> Iterator[tuple[int, HistoryEntry]]:
    counts: Counter[str] = Counter()
    for entry in entries:
        if counts[entry.task] < MAX_KEPT:
            yield counts[entry.task], entry
        counts[entry.task] += 1


def _copy_present_data(store: Store, tasks_file: str | None) -> list[str]:
    now = time.time()
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    stem = f"{COPY_PREFIX}{when}-{int(now % 1 * 1000):03}{os.urandom(1).hex()}"
    try:
        documents: dict[str, Iterable[bytes]] = {
            f"{stem}.json": backup_file.make_backup(store, tasks_file)
        }
    except StoreError:
        documents = {
            f"{stem}.json": backup_file.make_backup_without_state(store, tasks_file),
            f"{stem}.damaged": [store.read(STATE) or b""],
            f"{stem}.journal": [store.read(JOURNAL) or b""],
            # Without the state, their tasks' names are unknown. Each line is one task's JSON.
            f"{stem}.user-state": (
                (store.read(n) or b"") + b"\n" for n in store.list_documents(PREFIX)
            ),
        }
    for name, chunks in documents.items():
        store.write(name, chunks)
    return list(documents)


def _prune_copies(store: Store) -> None:
    names = store.list_documents(COPY_PREFIX)
    newest = sorted({name.partition(".")[0] for name in names})[-MAX_COPIES:]
    for name in names:
        if name.partition(".")[0] not in newest:
            store.delete(name)
