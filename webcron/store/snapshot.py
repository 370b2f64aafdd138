"""state.json: the whole state as a TinyDB database, with the tables meta, tasks and alerts."""

from contextlib import suppress

import msgspec
from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from webcron.alerts.models import Alert
from webcron.core.state import Meta, State, TaskState
from webcron.store.base import STATE, StoreError, in_order

FORMAT = 4
DAMAGE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Snapshot(Struct, frozen=True):
    state: State
    revision: int = 0
    format: int = FORMAT
    user_state: dict[str | None, str] = {}  # Only format 1 holds it inside the state.


class _Header(Meta, kw_only=True):
    format: int
    revision: int


class _Tables(Struct):
    """TinyDB's layout: each table is an object of documents, by their ids."""

    meta: dict[int, _Header]
    tasks: dict[int, TaskState]
    alerts: dict[int, Alert]


def decode(raw: bytes) -> Snapshot | None:
    """None for format 1. It doesn't use TinyDB, whose import would delay every pass."""
    with suppress(*DAMAGE_ERRORS):
        tables = msgspec.json.decode(raw, type=_Tables)
        [header] = tables.meta.values()
        if 2 <= header.format <= FORMAT:  # Later formats have only added fields.
            tasks = {one.definition.task.name: one for one in in_order(tables.tasks)}
            meta = Meta(*(getattr(header, name) for name in Meta.__struct_fields__))
            return Snapshot(
                State(meta, tasks, in_order(tables.alerts)), header.revision, header.format
            )
    try:
        [stored] = msgspec.json.decode(raw)["meta"].values()
        is_newer = stored["format"] > FORMAT
    except DAMAGE_ERRORS:
        raise damage_error(STATE, raw) from None
    if is_newer:
        raise StoreError(
            f"The store's {STATE} is from a newer webcron (format {stored['format']}), so nothing "
            "runs. Upgrade webcron and restart the server, or `webcron restore` an older backup."
        )
    if stored["format"] != 1:
        raise damage_error(STATE, raw)
    return None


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
