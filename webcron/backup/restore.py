"""Putting a backup into a store, all or nothing.

`restore_backup` first writes only documents that nothing reads, among them the backup itself. One
write then replaces the state, and marks it as pending. From then on nothing runs until
`finish_restore` has done the rest, in the same process or, if that dies, at the next hit.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from webcron.backup import file as backup_file
from webcron.backup.rules import is_same_site, restored_state
from webcron.core.attempts import HistoryEntry
from webcron.core.state import PendingRestore, State
from webcron.core.task import MAIN_LANE
from webcron.core.totals import identity
from webcron.store.base import JOURNAL, MAX_KEPT, STATE, LaneBusy, Store, StoreError
from webcron.store.history import History
from webcron.store.request_state import take_lanes
from webcron.store.snapshot import FORMAT
from webcron.store.state import StateStore, new_store_id, replace_state, update_state
from webcron.store.user_state import PREFIX, UserState
from webcron.tasks_file import MAX_FILE_SIZE, TasksFile
from webcron.tasks_file.writer import EditRefused, previous_path, save_file
from webcron.text import quoted

COPY_PREFIX = "replaced-"
STAGED_PREFIX = "restoring-"
MAX_COPIES = 3


def live_state(store: Store) -> State:
    """Empty if it is damaged."""
    with suppress(StoreError):
        return StateStore(store).state
    return State()


def merges_queue(store: Store, live: State, backup: backup_file.Backup) -> bool:
    """The same site's queue has had all of the backup's runs, unless it was moved away."""
    return not (is_same_site(live, backup.state, backup.made_at) and store.has_queue())


def hold_lanes(store: Store, timeout: float, more: Collection[str] = ()) -> None:
    """Lock all lanes. LaneBusy names the attempts to wait for, and no new ones start meanwhile."""
    held = {lock.lane for lock in store.locks}
    try:
        take_lanes(store, {*live_state(store).lanes(), *more} - held, timeout, will_retry=True)
    except LaneBusy:
        names = ", ".join(quoted(one.task.name) for one, _ in live_state(store).all_running())
        raise LaneBusy(
            f"Waiting for {names or 'a pass'} to end. No new attempt starts meanwhile."
        ) from None


def restore_backup(
    store: Store,
    backup: backup_file.Backup,
    lock_timeout: float,
    tasks_file: str | None = None,
    replacement: tuple[TasksFile, bytes] | None = None,
) -> list[str]:
    """Returns the documents that keep what was replaced, with the present `tasks_file`."""
    with suppress(StoreError):
        if (state_store := StateStore(store)).format < FORMAT:
            state_store.migrate()
    hold_lanes(store, lock_timeout, backup.state.lanes())
    store.upgrade_tables()
    now, live = time.time(), live_state(store)
    copies = _copy_present_data(store, tasks_file, now)
    state = restored_state(live, backup.state, backup.made_at, now)
    state.meta.store_id = new_store_id()
    _write_user_state(store, backup, live, state)
    _write_totals(store, backup, live, state)
    entries = _entries_of_dead_runners(store, live, state)
    store.write(_staged(state, "entries"), [msgspec.json.encode(entries)])
    backup.file.seek(0)
    store.write(_staged(state), iter(lambda: backup.file.read(backup_file.CHUNK_SIZE), b""))
    pending = PendingRestore(now, merges_queue(store, live, backup), backup.restore_at)
    if replacement:
        file, raw = replacement
        store.write(_staged(state, "tasks"), [raw])
        _check_replaceable(file, raw)
        pending = replace(pending, file_path=os.path.realpath(file.path), file_digest=file.digest)
    state.meta.restore = pending
    replace_state(store, state)
    finish_restore(store)
    return copies


def _entries_of_dead_runners(store: Store, live: State, state: State) -> list[HistoryEntry]:
    """Return the history entries whose claim or skip is still in the state or the queue.

    The restore keeps them, or the next runner would record each again: a success as interrupted.
    """
    found: list[HistoryEntry] = []
    for record in state.tasks.values():
        starts = {skip.noted_at for skip in record.position.skips}
        if record.claim:
            starts.add(record.claim.started)
        if starts:
            found += (entry for entry in store.history([record.id]) if entry.started in starts)
    for run in live.queue.running.values():  # In another site's state, its task has another id.
        if owner := state.owner(run.task, live.queue.names.get(run.task, ())):
            own = (entry for entry in store.history([run.task]) if entry.started == run.started)
            found += (replace(entry, task=owner.id) for entry in own)
    return found


def _check_replaceable(file: TasksFile, raw: bytes) -> None:
    """Refuse now what would keep the restore from being finished."""
    path = Path(file.path).resolve()
    if len(raw) > MAX_FILE_SIZE:
        raise EditRefused("The backup's tasks file is over 1 MB. Nothing was changed.")
    if not os.access(path.parent, os.W_OK) or previous_path(path).is_dir():
        raise EditRefused(f"{path} or its .bak can't be written. Nothing was changed.")


def _staged(state: State, ending: str = "json") -> str:
    return f"{STAGED_PREFIX}{state.meta.store_id}.{ending}"


def finish_restore(store: Store) -> None:
    """Finish a pending restore, if any. Raises LaneBusy if another process is doing that."""
    is_held, lock = any(one.lane == MAIN_LANE for one in store.locks), None
    if not is_held and not (lock := store.try_lock(MAIN_LANE)):
        raise LaneBusy("A restore is under way. Try again when it has ended.")
    try:
        state = StateStore(store).state
        if pending := state.meta.restore:
            _replace_tasks_file(store, state, pending)
            _write_lists(store, state, pending)
            update_state(store, lambda draft: setattr(draft.meta, "restore", None))
            with suppress(StoreError):  # The restore is complete.
                _delete_leftovers(store, state.meta.store_id)
    except (StoreError, EditRefused) as error:
        raise StoreError(
            f"{error} The restore is not finished, and each hit tries again."
        ) from None
    finally:
        if lock:
            store.unlock(lock)


def _replace_tasks_file(store: Store, state: State, pending: PendingRestore) -> None:
    if pending.file_path and (file := TasksFile(pending.file_path)).digest == pending.file_digest:
        save_file(file, b"".join(store.read_chunks(_staged(state, "tasks"))))


def _write_user_state(store: Store, backup: backup_file.Backup, live: State, state: State) -> None:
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


def _write_totals(store: Store, backup: backup_file.Backup, live: State, state: State) -> None:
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


def _write_lists(store: Store, state: State, pending: PendingRestore) -> None:
    with backup_file.copy_to_file(store.read_chunks(_staged(state))) as file:
        if pending.goes_back_to and store.has_queue():
            store.open_queue().cancel_restored(pending.goes_back_to, pending.began)
        if pending.merges_queue and (store.has_queue() or any(backup_file.items_in(file, "queue"))):
            runs, totals = (backup_file.items_in(file, key) for key in ("queue", "queue_totals"))
            store.open_queue().merge(runs, totals, pending.began)
        raw = store.read(_staged(state, "entries")) or b"[]"
        newest = msgspec.json.decode(raw, type=list[HistoryEntry])
        known = {(entry.task, identity(entry)) for entry in newest}
        rest = (
            e for e in backup_file.items_in(file, "history") if (e.task, identity(e)) not in known
        )
        store.replace_history(_numbered(chain(newest, rest)))


def _numbered(entries: Iterator[HistoryEntry]) -> Iterator[tuple[int, HistoryEntry]]:
    counts: Counter[str] = Counter()
    for entry in entries:
        if counts[entry.task] < MAX_KEPT:
            yield counts[entry.task], entry
        counts[entry.task] += 1


def _copy_present_data(store: Store, tasks_file: str | None, now: float) -> list[str]:
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    stem = f"{COPY_PREFIX}{when}-{int(now % 1 * 1000):03}{os.urandom(1).hex()}"
    try:
        documents: dict[str, Iterable[bytes]] = {
            f"{stem}.json": backup_file.make_backup(store, tasks_file, now)
        }
    except StoreError:
        documents = {
            f"{stem}.json": backup_file.make_backup_without_state(store, tasks_file, now),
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


def _delete_leftovers(store: Store, store_id: str) -> None:
    UserState(store, store_id).delete_stale()
    History(store, store_id).delete_stale()
    for name in store.list_documents(STAGED_PREFIX):
        store.delete(name)
    names = store.list_documents(COPY_PREFIX)
    newest = sorted({name.partition(".")[0] for name in names})[-MAX_COPIES:]
    for name in names:
        if name.partition(".")[0] not in newest:
            store.delete(name)
