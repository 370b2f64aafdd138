"""The backup file: writing it and reading it. Both stream."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import IO, Any, NamedTuple

import msgspec
from msgspec import Struct, convert
from msgspec.structs import asdict

from webcron.backup.json_stream import read_members
from webcron.core.attempts import HistoryEntry
from webcron.core.state import State
from webcron.core.totals import Totals, with_history
from webcron.queue.models import QueuedRun, QueueTotals, RunError
from webcron.queue.table import RunFilter
from webcron.store import snapshot, upgrade
from webcron.store.base import QueueError, Store, StoreError
from webcron.store.history import History, kept, saved_totals
from webcron.store.state import StateStore, decode_snapshot
from webcron.store.user_state import UserState
from webcron.text import one_line, quoted, shorten

CONTENTS = (
    "It holds the tasks file as it was typed, with any password in it, the tasks' output and "
    "saved state, and the queued runs' exact arguments and results. Keep it private. It holds "
    "neither .env nor the value of any ${NAME} that is not in those."
)
CHUNK_SIZE = 1024 * 1024
EMPTY_RUN_SIZE = 450
LAST_TIME = 253_402_300_800  # The end of the year 9999.


class _UserStateItem(Struct):
    task: str | None  # None for `run.shared`.
    json: str


def make_backup(store: Store, tasks_file: str | None, restore_at: float = 0) -> Iterator[bytes]:
    """A backup in the present format. The state is read now, and the rest as chunks are taken.

    `restore_at` marks it as the copy that a restore keeps.
    """
    stored = StateStore(store)
    if stored.state.meta.restore:
        raise StoreError("A restore is not finished. Make the backup after the next hit.")
    state = upgrade.converted(stored.state) if stored.format < snapshot.FORMAT else stored.state
    inline = decode_snapshot(stored.snapshot_raw or b"").user_state if stored.format == 1 else {}
    history = History(store, state.meta.store_id)
    totals = (history.totals(one.id, one.task.timezone) for one in state.tasks.values())
    return _chunks(_lines(store, state, inline, totals, tasks_file, restore_at))


def estimated_size(store: Store) -> int:
    """Of a backup, without reading the data. Escapes can make the queue's part twice as large."""
    size = store.history_size()
    with suppress(QueueError):
        if store.has_queue():
            queue = store.open_queue()
            size += queue.bytes() + queue.count(RunFilter(())) * EMPTY_RUN_SIZE
    return size


def make_backup_without_state(
    store: Store, tasks_file: str | None, restore_at: float
) -> Iterator[bytes]:
    return _chunks(_lines(store, State(), {}, saved_totals(store), tasks_file, restore_at))


def _lines(
    store: Store,
    state: State,
    old_user_state: dict[str | None, str],
    totals: Iterable[Totals],
    tasks_file: str | None,
    restore_at: float,
) -> Iterator[bytes]:
    yield b'{"webcron_backup":%d,"about":"%s",' % (snapshot.FORMAT, CONTENTS.encode())
    yield b'"made_at":%r,"tasks_file":%s,' % (time.time(), msgspec.json.encode(tasks_file))
    yield b'"restore_at":%r,\n"state":%s' % (restore_at, snapshot.encode(state, 0))
    user_state = UserState(store, state.meta.store_id)
    saved = (
        _UserStateItem(task, old_user_state.get(task) or user_state.read(task))
        for task in (None, *(record.id for record in state.tasks.values()))
    )
    by_task = groupby(store.history(None, None), lambda entry: entry.task)
    lists: dict[str, Iterable[object]] = {
        "user_state": (item for item in saved if item.json != "{}"),
        # Before the history, so that each entry there is either named as counted or newer.
        "totals": (one for one in totals if one.days),
        "history": (entry for _, entries in by_task for entry in kept(entries)),
        "queue": store.open_queue() if store.has_queue() else (),
        "queue_totals": state.queue.totals.values(),
    }
    for key, items in lists.items():
        yield b',\n"%s":[' % key.encode()
        for index, item in enumerate(items):
            # The hook is for freezegun's subclass of `date`.
            yield (b",\n" if index else b"\n") + msgspec.json.encode(item, enc_hook=str)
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


_ITEM_TYPES: dict[str, Any] = {
    "history": HistoryEntry,
    "totals": Totals,
    "user_state": _UserStateItem,
    "queue": QueuedRun,
    "queue_totals": QueueTotals,
}


class Backup(NamedTuple):
    file: IO[bytes]
    state: State
    old_user_state: dict[str | None, str]  # Format 1 holds it inside the state.
    made_at: float
    restore_at: float  # If it is the copy that a restore kept: when that restore began.
    tasks_file: str | None  # Backups of 0.1.0 and 0.2.0 have none.
    counts: Counter[str]  # Of the items in each list. For the queue, of those that have not ended.

    def items(self, wanted: str) -> Iterator[Any]:
        return items_in(self.file, wanted)


def items_in(file: IO[bytes], wanted: str) -> Iterator[Any]:
    return (convert(item, _ITEM_TYPES[key]) for key, item in read_members(file) if key == wanted)


def read_backup(file: IO[bytes]) -> Backup:
    """Checks all of the file."""
    head: dict[str, Any] = {}
    seen, counts, place = Counter[str](), Counter[str](), ""
    try:
        for key, value in read_members(file):
            seen[key] += 1
            place = f"{quoted(key)}, item {seen[key]}" if key in _ITEM_TYPES else quoted(key)
            _check_numbers(value, key)
            if key in _ITEM_TYPES:
                counts[key] += _check_item(convert(value, _ITEM_TYPES[key]))
            else:
                head[key] = value
            place = ""
        if head["webcron_backup"] > snapshot.FORMAT:
            raise ValueError
        raw, place = msgspec.json.encode(head["state"]), '"state"'
        saved, place = decode_snapshot(raw), ""
        # Old backups have only the time of the last hit.
        made_at = convert(head.get("made_at", head.get("last_hit") or 1), float)
        restore_at = convert(head.get("restore_at", 0), float)
        tasks_file = convert(head.get("tasks_file"), str | None)
        msgspec.json.encode(tasks_file)
    except (*snapshot.DAMAGE_ERRORS, StoreError) as error:
        cause = "This is not a whole backup, or it is from a newer webcron"
        if place and not isinstance(error, StoreError):
            cause = f"This backup has a mistake in {place}: {shorten(one_line(str(error)), 200)}"
        raise StoreError(
            f"{cause}. Nothing was changed. "
            "Give a file that `webcron backup` or the dashboard wrote."
        ) from None
    state = upgrade.converted(saved.state) if saved.format < snapshot.FORMAT else saved.state
    return Backup(file, state, saved.user_state, made_at, restore_at, tasks_file, counts)


def _check_numbers(value: Any, key: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{quoted(key)} is not a number")
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else ((key, v) for v in value):
            _check_numbers(inner, name)


def _check_item(item: Struct) -> bool:
    """Refuses what a store or a page could not take. Returns whether the item counts."""
    msgspec.json.encode(item)
    is_row = isinstance(item, QueuedRun | QueueTotals)
    for name, value in asdict(item).items():
        limit = 2**31 if isinstance(value, int) and name not in ("id", "serial") else LAST_TIME
        is_limited = is_row or name in ("started", "slot")
        if is_limited and isinstance(value, int | float) and abs(value) >= limit:
            raise ValueError(f"{quoted(name)} is too large")
        if (is_row or name == "task") and isinstance(value, str) and "\0" in value:
            raise ValueError(f"{quoted(name)} has a null character")
    if isinstance(item, HistoryEntry):
        with_history(Totals(item.task), [item], "UTC")
    if isinstance(item, QueuedRun):
        msgspec.json.decode(item.args)
        msgspec.json.decode(item.value or "null")
        msgspec.json.decode(item.errors, type=list[RunError])
    return not isinstance(item, QueuedRun) or item.state not in ("done", "cancelled")


def copy_to_file(chunks: Iterable[bytes]) -> IO[bytes]:
    """Put a pipe or a stored copy into a file, because a restore reads it more than once."""
    temporary = tempfile.TemporaryFile()  # noqa: SIM115
    temporary.writelines(chunks)
    return temporary
