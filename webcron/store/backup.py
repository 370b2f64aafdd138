"""All that a store holds as one JSON file, and back. Both directions stream."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import msgspec
from msgspec import Struct, convert

from webcron.core.models import HistoryEntry, QueuedRun, QueueTotals, State
from webcron.store import snapshot
from webcron.store.base import HISTORY_LENGTH, JOURNAL, STATE, Store, StoreError
from webcron.store.format1 import convert_format_1
from webcron.store.jsonstream import read_members
from webcron.store.requeststate import read_request_state, update_request_state
from webcron.store.state import StateStore, new_store_id, replace_state
from webcron.store.userstate import PREFIX, UserState

CONTENTS = (
    "It holds the tasks and settings of the tasks file as they were typed, with any password in "
    "them, and the tasks' output and saved state. Keep it private. It holds neither .env nor the "
    "value of any ${NAME}, and a restore doesn't rewrite the tasks file."
)
COPY_PREFIX = "replaced-"
MAX_COPIES = 3
CHUNK_SIZE = 1024 * 1024


class _UserStateItem(Struct):
    task: str | None  # None for `run.shared`.
    json: str


def make_backup(store: Store) -> Iterator[bytes]:
    """Takes no lock. The state is read now, and the rest while the chunks are consumed."""
    state_store = StateStore(store)
    state, format = state_store.state, state_store.format
    # In the store's own format, so that the release which wrote it can restore it.
    if format == 1:
        return _chunks(_lines(store, format, state_store.snapshot_raw or b"", State()))
    return _chunks(_lines(store, format, snapshot.encode(state, 0, format), state))


def _lines(store: Store, format: int, raw_state: bytes, state: State) -> Iterator[bytes]:
    last_hit = msgspec.json.encode(read_request_state(store).last_hit)
    yield b'{"webcron_backup":%d,"about":"%s",' % (format, CONTENTS.encode())
    yield b'"last_hit":%s,\n"state":%s' % (last_hit, raw_state)
    user_state = UserState(store, state.meta.store_id)
    saved = (
        _UserStateItem(task, user_state.read(task))
        for task in (None, *(record.id for record in state.tasks.values()))
    )
    lists: dict[str, Iterable[object]] = {
        "user_state": (item for item in saved if item.json != "{}"),
        "history": store.history(),
        "queue": store.open_queue() if store.has_queue() else (),
        "queue_totals": state.queue.totals.values(),
    }
    for key, items in lists.items():
        yield b',\n"%s":[' % key.encode()
        for index, item in enumerate(items):
            yield (b",\n" if index else b"\n") + msgspec.json.encode(item)
        yield b"]"
    if state.meta.store_id and StateStore(store).state.meta.store_id != state.meta.store_id:
        raise StoreError("The store was restored during the backup. Make the backup again.")
    yield b"}\n"


def _chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= CHUNK_SIZE:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


def restore_backup(store: Store, file: IO[bytes], lock_timeout: float) -> list[str]:
    """Returns the names of the documents that keep what was replaced."""
    state, old_user_state, last_hit = read_backup(file)
    _lock_all_lanes(store, state, lock_timeout)
    store.restrict_access()
    copies = _copy_present_data(store)
    # The next pass must read the tasks file, which may differ from the tasks in the backup.
    state.meta.store_id, state.meta.file_digest = new_store_id(), "restored"
    # A task that ran during the backup, such as the backup's own, has not failed.
    state.tasks = {name: task.with_last_run(running=None) for name, task in state.tasks.items()}
    user_state = UserState(store, state.meta.store_id)
    for task, text in old_user_state.items():
        user_state.write(task, text)
    for item in _items(file, "user_state"):
        user_state.write(item["task"], item["json"])
    replace_state(store, state)
    store.replace_history(
        _numbered(convert(item, HistoryEntry) for item in _items(file, "history"))
    )
    queued = (convert(item, QueuedRun) for item in _items(file, "queue"))
    if store.has_queue() or next(_items(file, "queue"), None):
        store.open_queue().replace_all(
            queued, (convert(item, QueueTotals) for item in _items(file, "queue_totals"))
        )
    update_request_state(store, lambda r: setattr(r, "last_hit", r.last_hit or last_hit))
    user_state.delete_stale()
    _prune_copies(store)
    return copies


class Backup(NamedTuple):
    state: State
    old_user_state: dict[str | None, str]  # Format 1 holds it inside the state.
    last_hit: float | None


def read_backup(file: IO[bytes]) -> Backup:
    """Checks all of the file."""
    try:
        return _validate(file)
    except (*snapshot.DAMAGE_ERRORS, StoreError):
        raise StoreError(
            "This is not a whole backup, or it is from a newer webcron. Nothing was changed. "
            "Give a file that `webcron backup` or the dashboard wrote."
        ) from None


def _validate(file: IO[bytes]) -> Backup:
    item_types: dict[str, Any] = {
        "history": HistoryEntry,
        "user_state": _UserStateItem,
        "queue": QueuedRun,
        "queue_totals": QueueTotals,
    }
    head = {}
    for key, value in read_members(file):
        if key in item_types:
            msgspec.json.encode(convert(value, item_types[key]))
        else:
            head[key] = value
    if head["webcron_backup"] > snapshot.FORMAT:
        raise ValueError
    raw = msgspec.json.encode(head["state"])
    saved = snapshot.decode(raw)
    user_state = convert_format_1(raw).user_state if saved.format == 1 else {}
    return Backup(saved.state, user_state, convert(head["last_hit"], float | None))


def _items(file: IO[bytes], wanted: str) -> Iterator[Any]:
    return (item for key, item in read_members(file) if key == wanted)


def _numbered(entries: Iterator[HistoryEntry]) -> Iterator[tuple[int, HistoryEntry]]:
    counts: Counter[str] = Counter()
    for entry in entries:
        if counts[entry.task] < HISTORY_LENGTH:
            yield counts[entry.task], entry
        counts[entry.task] += 1


def _lock_all_lanes(store: Store, restored: State, timeout: float) -> None:
    lanes = restored.lanes()
    with suppress(StoreError):
        lanes |= StateStore(store).state.lanes()
    store.wait_for_locks(lanes, timeout)


def _copy_present_data(store: Store) -> list[str]:
    now = time.time()
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    stem = f"{COPY_PREFIX}{when}-{int(now % 1 * 1000):03}{os.urandom(1).hex()}"
    try:
        documents: dict[str, Iterable[bytes]] = {f"{stem}.json": make_backup(store)}
    except StoreError:
        history_only = _lines(store, snapshot.FORMAT, snapshot.encode(State(), 0), State())
        documents = {
            f"{stem}.json": _chunks(history_only),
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


def copy_to_file(chunks: Iterable[bytes]) -> IO[bytes]:
    """A restore reads its backup more than once, so a pipe or a stored copy goes into a file."""
    temporary = tempfile.TemporaryFile()  # noqa: SIM115
    temporary.writelines(chunks)
    return temporary
