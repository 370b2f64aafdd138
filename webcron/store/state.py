"""The state, as a TinyDB database in a store."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import convert, to_builtins
from tinydb import Storage, TinyDB
from tinydb.middlewares import CachingMiddleware

from webcron.core.models import Alert, Meta, State, TaskState
from webcron.store.base import STATE, Store, StoreError

FORMAT = 1
EMPTY = msgspec.json.encode({"meta": {"1": {"format": FORMAT}}, "alerts": {}, "tasks": {}})
T = TypeVar("T")


def checksum(raw: bytes | None) -> int:
    return -1 if raw is None else zlib.crc32(raw)


class _Overtaken(Exception):
    """Someone else has written since this handle read."""


class _Document(Storage):
    """TinyDB's own storage overwrites in place, and takes an empty file for a new database."""

    def __init__(self, store: Store, raw: bytes | None) -> None:
        self.store, self.raw = store, raw

    def read(self) -> Any:
        return msgspec.json.decode(EMPTY if self.raw is None else self.raw, type=dict[str, Any])

    def write(self, data: dict[str, dict[str, Any]]) -> None:
        raw = msgspec.json.encode(data)
        if not self.store.compare_and_swap(STATE, self.raw, raw):
            raise _Overtaken
        self.raw = raw


class StateStore:
    """A pause or a delivered alert is written beside a running pass, so no writer may assume
    that it is alone: each change is a function, repeated on fresh state if it was overtaken.
    """

    state: State

    def __init__(self, store: Store, raw: bytes | None) -> None:
        self._store = store
        self._open(raw)

    @classmethod
    def read(cls, store: Store) -> "StateStore":
        return cls(store, store.read(STATE))

    @property
    def raw(self) -> bytes | None:
        return self._document.raw

    def change(self, edit: Callable[[State], T]) -> T:
        while True:
            # Records and alerts are immutable, so a shallow copy keeps a failed edit out.
            old = self.state
            draft = State(msgspec.structs.replace(old.meta), {**old.records}, [*old.alerts])
            result = edit(draft)
            try:
                self._save(draft)
            except _Overtaken:
                self._open(self._store.read(STATE))
            except StoreError:
                self._open(self.raw)
                raise
            else:
                self.state = draft
                return result

    def _open(self, raw: bytes | None) -> None:
        # A fresh handle, as TinyDB caches ids. The middleware makes one write of several changes.
        self._document = _Document(self._store, raw)
        self._cache = CachingMiddleware(lambda: self._document)  # type: ignore[no-untyped-call]
        self._db = TinyDB(storage=self._cache)
        try:
            self.state = self._load()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise StoreError(
                f"The store's {STATE} is {'damaged' if raw else 'empty'}, so nothing runs. Recover "
                f"with `webcron restore BACKUP`, or move {STATE} away to start afresh."
            ) from None

    def _load(self) -> State:
        [meta] = self._db.table("meta").all()
        if meta["format"] > FORMAT:
            raise StoreError(
                f"The store's {STATE} is from a newer webcron (format {meta['format']}), so "
                "nothing runs. Upgrade webcron, or `webcron restore` a backup of this version."
            )
        if not {"tasks", "alerts"} <= self._db.tables():
            raise LookupError
        tasks = self._db.table("tasks").all()
        self._ids = [document.doc_id for document in tasks]
        records = {record.task.name: record for record in convert(tasks, list[TaskState])}
        alerts = convert(self._db.table("alerts").all(), list[Alert])
        return State(convert(meta, Meta), records, alerts)

    def _save(self, new: State) -> None:
        old = self.state
        if new.meta != old.meta:
            self._fill("meta", [{"format": FORMAT, **to_builtins(new.meta)}])
        if new.alerts != old.alerts:
            self._fill("alerts", to_builtins(new.alerts))
        records = list(new.records.values())
        pairs = enumerate(zip(records, old.records.values(), strict=False))
        changed = [index for index, (one, other) in pairs if one is not other]
        if len(records) != len(old.records) or len(changed) > 1:
            self._ids = self._fill("tasks", to_builtins(records))
        elif changed:
            # Each attempt comes through here twice: converting all tasks would slow a long pass.
            def rewrite(document: Any) -> None:
                document.clear()
                document.update(to_builtins(records[changed[0]]))

            self._db.table("tasks").update(rewrite, doc_ids=[self._ids[changed[0]]])
        self._cache.flush()  # type: ignore[no-untyped-call]

    def _fill(self, name: str, documents: list[dict[str, Any]]) -> list[int]:
        table = self._db.table(name)
        table.truncate()
        return table.insert_multiple(documents)
