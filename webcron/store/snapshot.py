"""state.json: the whole state as a TinyDB database, with the tables meta, tasks and alerts."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct, convert, to_builtins
from msgspec.structs import asdict

from webcron.core.models import Alert, Meta, State, TaskState
from webcron.store.base import STATE, StoreError

FORMAT = 2
DAMAGE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Snapshot(NamedTuple):
    state: State
    revision: int = 0
    format: int = FORMAT


class _Tables(Struct):
    """TinyDB's layout: each table is an object of documents, by their ids."""

    meta: dict[int, dict[str, Any]]
    tasks: dict[int, Raw]
    alerts: dict[int, Alert]


def read_tables(raw: bytes) -> tuple[dict[str, Any], list[Raw], list[Alert]]:
    """Every pass waits for this, so it decodes the file directly and doesn't import TinyDB."""
    tables = msgspec.json.decode(raw, type=_Tables)
    [meta] = tables.meta.values()
    if meta["format"] > FORMAT:
        raise StoreError(
            f"The store's {STATE} is from a newer webcron (format {meta['format']}), so nothing "
            "runs. Upgrade webcron and restart the server, or `webcron restore` an older backup."
        )
    return meta, _in_order(tables.tasks), _in_order(tables.alerts)


def _in_order(table: dict[int, Any]) -> list[Any]:
    return [table[document_id] for document_id in sorted(table)]


def decode(raw: bytes) -> Snapshot:
    try:
        meta, tasks, alerts = read_tables(raw)
        if meta["format"] < FORMAT:
            from webcron.store.migrate import convert_format_1

            return Snapshot(convert_format_1(raw).state, format=meta["format"])
        records = map(msgspec.json.Decoder(TaskState).decode, tasks)
        state = State(
            convert(meta, Meta), {one.definition.task.name: one for one in records}, alerts
        )
        return Snapshot(state, convert(meta["revision"], int))
    except DAMAGE_ERRORS:
        raise damage_error(STATE, raw) from None


def encode(state: State, revision: int) -> bytes:
    from tinydb import TinyDB
    from tinydb.storages import MemoryStorage

    # TinyDB's file storage overwrites in place, so it works in memory and the store does the I/O.
    database = TinyDB(storage=MemoryStorage)
    database.table("meta").insert(
        {"format": FORMAT, "revision": revision, **to_builtins(state.meta)}
    )
    database.table("alerts").insert_multiple(map(asdict, state.alerts))
    database.table("tasks").insert_multiple(map(asdict, state.tasks.values()))
    return msgspec.json.encode(database.storage.read())


def damage_error(name: str, raw: bytes | None) -> StoreError:
    return StoreError(
        f"The store's {name} is {'damaged' if raw else 'empty'}, so nothing runs. Recover "
        f"with `webcron restore BACKUP`, or move {STATE} away to start afresh."
    )
