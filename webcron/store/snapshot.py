"""state.json: the whole state as a TinyDB database, with the tables meta, tasks and alerts."""

from typing import Any, NamedTuple

import msgspec
from msgspec import convert, to_builtins
from tinydb import TinyDB
from tinydb.storages import MemoryStorage

from webcron.core.models import Alert, Meta, State, TaskState
from webcron.store.base import STATE, StoreError

FORMAT = 2
DAMAGE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Snapshot(NamedTuple):
    state: State
    revision: int = 0
    format: int = FORMAT


def read_tables(raw: bytes) -> tuple[dict[str, Any], list[Any], list[Any]]:
    """The meta document, the tasks and the alerts."""
    # TinyDB's file storage overwrites in place, so it works in memory and the store does the I/O.
    database = TinyDB(storage=MemoryStorage)
    database.storage.write(msgspec.json.decode(raw, type=dict[str, Any]))
    [meta] = database.table("meta").all()
    if meta["format"] > FORMAT:
        raise StoreError(
            f"The store's {STATE} is from a newer webcron (format {meta['format']}), so nothing "
            "runs. Upgrade webcron and restart the server, or `webcron restore` an older backup."
        )
    if not {"tasks", "alerts"} <= database.tables():
        raise LookupError
    return meta, database.table("tasks").all(), database.table("alerts").all()


def decode(raw: bytes) -> Snapshot:
    try:
        meta, tasks, alerts = read_tables(raw)
        if meta["format"] < FORMAT:
            from webcron.store.migrate import convert_format_1

            return Snapshot(convert_format_1(raw).state, format=meta["format"])
        by_name = {record.task.name: record for record in convert(tasks, list[TaskState])}
        state = State(convert(meta, Meta), by_name, convert(alerts, list[Alert]))
        return Snapshot(state, convert(meta["revision"], int))
    except DAMAGE_ERRORS:
        raise damage_error(STATE, raw) from None


def encode(state: State, revision: int) -> bytes:
    database = TinyDB(storage=MemoryStorage)
    meta = {"format": FORMAT, "revision": revision, **to_builtins(state.meta)}
    database.table("meta").insert(meta)
    database.table("alerts").insert_multiple(to_builtins(state.alerts))
    database.table("tasks").insert_multiple(to_builtins(list(state.tasks.values())))
    return msgspec.json.encode(database.storage.read())


def damage_error(name: str, raw: bytes | None) -> StoreError:
    return StoreError(
        f"The store's {name} is {'damaged' if raw else 'empty'}, so nothing runs. Recover "
        f"with `webcron restore BACKUP`, or move {STATE} away to start afresh."
    )
