"""The store in PostgreSQL.

Each operation is one statement, needing no session state or open transaction. So it works
behind a transaction pooler, and a frozen process blocks nobody. A lock is a lease on the
database's clock. A runner's writes check and extend its lease within the same statement.
"""

import hashlib
import os
import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, groupby, islice

import msgspec

from webcron.core.attempts import HistoryEntry
from webcron.core.task import MAIN_LANE
from webcron.queue.table import Queue
from webcron.store.base import HISTORY_LENGTH, MAX_KEPT, Lock, Store, StoreError, decode_entries
from webcron.store.postgres import queue as queue_schema
from webcron.store.postgres import schema
from webcron.store.postgres.connection import (
    CONNECT_TIMEOUT,
    Connection,
    DuplicateKey,
    MissingTable,
    Rows,
)

LEASE = 20
RENEW_EVERY = 2
HISTORY_PAGE = 250  # Entries in one statement, to stay far below the query timeout.
FEW_CONNECTIONS = 20

_EXPIRY = f"clock_timestamp() + interval '{LEASE} seconds'"
_RENEW = f"UPDATE webcron_lease SET expires = {_EXPIRY} WHERE holder = ANY(%(holders)s) RETURNING 1"
_LEASE_OK = "EXISTS (SELECT FROM allowed)"
_PUT = f"""INSERT INTO webcron_documents AS d SELECT %(name)s, %(new)s WHERE {_LEASE_OK}
    ON CONFLICT (name) DO UPDATE SET body = excluded.body"""
_PARAMETER = re.compile(r":(\w+)")
_NO_WAIT_FOR_DISK = "set_config('synchronous_commit', 'off', true)"  # For this statement alone.
_PART = "#"  # The further chunks of a large document are named "<name>#1", "<name>#2" and so on.


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._connection = Connection(url)
        self._mutex = threading.RLock()  # The lease is renewed from a thread.
        self._renewed_at = 0.0
        self._in_pass = self._is_located = self._has_queue = False
        self._queue_columns: list[str] = []
        self._has_few_connections: bool | None = None

    def read(self, name: str) -> bytes | None:
        rows = self.select("SELECT body FROM webcron_documents WHERE name = %(name)s", name=name)
        return rows[0][0] if rows else None

    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        # Accepting `new` too makes it safe to repeat the statement after a lost reply.
        versions = [hashlib.sha256(body).digest() for body in (old, new) if body is not None]
        sql = f"{_PUT} WHERE sha256(d.body) = ANY(%(versions)s)"
        return bool(self._write(sql, name=name, new=new, versions=versions))

    def write(self, name: str, chunks: Iterable[bytes], *, durable: bool = True) -> None:
        for number, chunk in enumerate(chunks):
            self._write(_PUT, name=f"{name}{_PART}{number}" if number else name, new=chunk)

    def read_chunks(self, name: str) -> Iterator[bytes]:
        for number in count():
            if (chunk := self.read(f"{name}{_PART}{number}" if number else name)) is None:
                return
            yield chunk

    def list_documents(self, prefix: str) -> list[str]:
        sql = "SELECT name FROM webcron_documents WHERE starts_with(name, %(prefix)s)"
        return sorted(name for (name,) in self.select(sql, prefix=prefix) if _PART not in name)

    def delete(self, name: str) -> None:
        sql = (
            f"DELETE FROM webcron_documents WHERE {_LEASE_OK} AND split_part(name, '{_PART}', 1) = "
        )
        self._write(sql + "%(name)s", name=name)

    def add_history(self, entry: HistoryEntry, *, durable: bool = True) -> int:
        return self._write(
            f"INSERT INTO webcron_history (task, body) SELECT %(task)s, %(body)s WHERE {_LEASE_OK}",
            result="SELECT count(*) + 1 FROM webcron_history WHERE task = %(task)s",
            durable=durable,
            task=entry.task,
            body=msgspec.json.encode(entry),
        )

    def numbered_history(self, name: str) -> dict[int, bytes]:
        sql = "SELECT id, body FROM webcron_history WHERE task = %(name)s ORDER BY id DESC"
        return dict(self.select(sql, name=name))

    def delete_entries(self, name: str, numbers: list[int]) -> None:
        sql = f"""DELETE FROM webcron_history
            WHERE {_LEASE_OK} AND task = %(name)s AND id = ANY(%(ids)s::bigint[])"""
        self._write(sql, durable=False, name=name, ids=numbers)

    def replace_history(self, entries: Iterable[tuple[int, HistoryEntry]]) -> None:
        for name in self._names_in_history():
            self.delete_history(name)
        remaining = iter(entries)
        while page := list(islice(remaining, HISTORY_PAGE)):
            # Negative ids sort before all that the sequence gives to later attempts.
            self._write(
                f"""INSERT INTO webcron_history SELECT *
                FROM unnest(%(tasks)s::text[], %(ids)s::bigint[], %(bodies)b::bytea[])
                WHERE {_LEASE_OK}""",
                tasks=[entry.task for _, entry in page],
                ids=[-place for place, _ in page],
                bodies=[msgspec.json.encode(entry) for _, entry in page],
            )

    def history(
        self, names: list[str] | None = None, limit: int | None = HISTORY_LENGTH
    ) -> Iterator[HistoryEntry]:
        names = self._names_in_history() if names is None else names
        sql = """SELECT body FROM unnest(%(names)s::text[]) AS name, LATERAL (
            SELECT id, body FROM webcron_history WHERE task = name ORDER BY id DESC LIMIT %(limit)s
        ) AS newest ORDER BY name, id DESC"""
        step = HISTORY_PAGE // (limit or MAX_KEPT)
        for first in range(0, len(names), step):
            rows = self.select(sql, names=names[first : first + step], limit=limit)
            # An insert that was repeated after a timeout may have been done twice.
            yield from decode_entries(body for (body,), _ in groupby(rows))

    def histories(self, names: list[str] | None = None) -> list[Iterator[HistoryEntry]]:
        return [
            decode_entries(body for body, _ in groupby(self._bodies(name)))
            for name in (self._names_in_history() if names is None else names)
        ]

    def _bodies(self, name: str) -> Iterator[bytes]:
        sql = """SELECT id, body FROM webcron_history WHERE task = %(name)s AND id < %(before)s
            ORDER BY id DESC LIMIT 3"""
        before = 2**62
        while rows := self.select(sql, name=name, before=before):
            before = rows[-1][0]
            yield from (body for _, body in rows)

    def _names_in_history(self) -> list[str]:
        return [name for (name,) in self.select("SELECT DISTINCT task FROM webcron_history")]

    def history_size(self) -> int:
        rows = self.select("SELECT coalesce(sum(octet_length(body)), 0) FROM webcron_history")
        return int(rows[0][0]) if rows else 0

    def delete_history(self, name: str) -> None:
        self._write(f"DELETE FROM webcron_history WHERE {_LEASE_OK} AND task = %(name)s", name=name)

    def has_queue(self) -> bool:
        sql = f"SELECT {schema.has_table('webcron_queue')}"
        self._has_queue = self._has_queue or self.select(sql)[0][0]
        return self._has_queue

    def open_queue(self) -> Queue:
        if not self.has_queue():
            self._run(schema.SET_UP.format(tables=queue_schema.CREATION), {})
        return Queue(self)

    def queue_columns(self) -> list[str]:
        if "task_name" not in self._queue_columns:
            self._queue_columns = [name for (name,) in self.select(schema.QUEUE_COLUMNS)]
        return self._queue_columns

    def convert_queue(self) -> None:
        self._run(schema.SET_UP.format(tables=queue_schema.conversion(self._queue_columns)), {})

    def query(self, sql: str, values: dict[str, object]) -> Rows:
        return self._run(_PARAMETER.sub(r"%(\1)s", sql), values)

    def change(self, sql: str, values: dict[str, object], *, durable: bool = True) -> int:
        sql = _PARAMETER.sub(r"%(\1)s", sql).replace("{holds_lock}", _LEASE_OK)
        # A statement's own test for a free key can't see an insert that is not committed yet.
        with suppress(DuplicateKey):
            return self._write(sql, durable=durable, **values)
        return 0

    def sync_queue(self) -> None:
        """A durable write makes all earlier ones durable."""
        self._write("UPDATE webcron_queue_size SET size = size")

    def try_lock(self, lane: str) -> Lock | None:
        # Every release uses these numbers, so that a migration can wait for an older one's runners.
        number = 1 if lane == MAIN_LANE else 2 + zlib.crc32(lane.encode()) // 4
        lock = Lock(lane, os.urandom(16).hex())
        sql = f"""INSERT INTO webcron_lease AS lease VALUES (%(id)s, %(holder)s, {_EXPIRY})
            ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
            WHERE lease.expires < clock_timestamp() RETURNING 1"""
        if not self.execute(sql, id=number, holder=lock.handle):
            return None
        self.locks.append(lock)
        return lock

    def unlock(self, lock: Lock) -> None:
        try:
            self.execute("DELETE FROM webcron_lease WHERE holder = %(holder)s", holder=lock.handle)
        finally:
            self.disown(lock)

    def disown(self, lock: Lock) -> None:
        super().disown(lock)
        if not self.locks:
            self._in_pass, self.lease_expires_at = False, Store.lease_expires_at

    def adopt(self, lock: Lock) -> Lock:
        if lock not in self.locks:
            self.locks.append(lock)
        # The first write confirms the lease. Until then this only bounds the wait for the server.
        self._in_pass, self.lease_expires_at = True, time.monotonic() + CONNECT_TIMEOUT
        self._renewed_at = 0
        return lock

    def renew_lease(self) -> None:
        with self._mutex, suppress(StoreError):
            if self.locks and time.monotonic() - self._renewed_at > RENEW_EVERY:
                self._write()
            if self._has_few_connections is None:
                [(limit,)] = self.select("SELECT rolconnlimit FROM pg_roles WHERE rolname = user")
                self._has_few_connections = 0 < limit <= FEW_CONNECTIONS
            if self._has_few_connections:  # Leave them to hits and to the task while it runs.
                self.disconnect()

    def restrict_access(self) -> None:
        self._run(schema.SET_UP.format(tables=""), {})

    def upgrade_tables(self) -> None:
        self._run(schema.SET_UP.format(tables=schema.DISABLE_ROW_SECURITY), {})

    def check_writable(self) -> None:
        self.select("UPDATE webcron_documents SET body = body WHERE false")

    def disconnect(self, *, after_fork: bool = False) -> None:
        with self._mutex:
            self._connection.abandon() if after_fork else self._connection.close()

    def close(self) -> None:
        if self._connection.has_failed:  # Don't wait for the server again: a lease ends by itself.
            self.locks.clear()
        super().close()

    def _write(
        self, sql: str = "", *, result: object = "", durable: object = True, **values: object
    ) -> int:
        """Run a statement that tests _LEASE_OK. Returns how many rows it changed.

        With `result`, it returns that query's number, which is as of before the change.
        """
        steps = [f"allowed AS ({_RENEW if self.locks else 'SELECT 1'})"]
        steps += [f"changed AS ({sql} RETURNING 1)"] if sql else []
        changed = f"({result or 'SELECT count(*) FROM changed'})" if sql else "0"
        commit_mode = "0" if durable else _NO_WAIT_FOR_DISK
        with self._mutex:
            began = time.monotonic()
            [(allowed, count, _)] = self.execute(
                f"WITH {', '.join(steps)} SELECT {_LEASE_OK}, {changed}, {commit_mode}",
                holders=[lock.handle for lock in self.locks],
                **values,
            )
            if not allowed:
                self.lease_expires_at = 0
                raise StoreError(
                    "The lock has passed to another process, so this one wrote nothing."
                )
            if self.locks:
                self._renewed_at, self.lease_expires_at = began, began + LEASE
        return int(count)

    def select(self, sql: str, **values: object) -> Rows:
        """A store that doesn't exist yet reads as empty."""
        with suppress(MissingTable):
            return self._run(sql, values)
        return []

    def execute(self, sql: str, **values: object) -> Rows:
        with suppress(MissingTable):
            return self._run(sql, values)
        self._run(schema.SET_UP.format(tables=schema.TABLES), {})
        return self._run(sql, values)

    def _run(self, sql: str, values: dict[str, object]) -> Rows:
        # A pass waits out a restart of the server: giving up would lose an attempt's outcome.
        with self._mutex:
            retry_until = self.lease_expires_at if self._in_pass else 0
            if not self._is_located:
                for row in self._connection.execute(schema.LOCATION, {}, retry_until):
                    schema.check_location(*row)
                self._is_located = True
            return self._connection.execute(sql, values, retry_until)
