"""The store in PostgreSQL.

Each operation is one statement, with no session state and no open transaction. So it works
behind a transaction pooler, and a frozen process blocks nobody. The lock is a lease on the
database's clock; its holder's writes check and extend it within the same statement.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from webcron.core.models import HistoryEntry
from webcron.core.secrets import MASK, passwords_in
from webcron.store.base import HISTORY_LENGTH, Store, StoreError, entries_in

LEASE = 20
RENEW_EVERY = 2
CONNECT_TIMEOUT, QUERY_TIMEOUT = 3, 5
PAGE = 20  # Tasks whose history is fetched at once, to stay far below the query timeout.

_TABLES = """DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('webcron'));
    CREATE TABLE IF NOT EXISTS webcron_documents (name text PRIMARY KEY, body bytea NOT NULL);
    CREATE TABLE IF NOT EXISTS webcron_lease (
        id int PRIMARY KEY, holder text NOT NULL, expires timestamptz NOT NULL);
    CREATE TABLE IF NOT EXISTS webcron_history (
        task text, id bigserial, body bytea NOT NULL, PRIMARY KEY (task, id));
END $$"""
_EXPIRY = f"clock_timestamp() + interval '{LEASE} seconds'"
_AS_HOLDER = f"UPDATE webcron_lease SET expires = {_EXPIRY} WHERE holder = %(holder)s RETURNING 1"
_ALLOWED = "EXISTS (SELECT FROM allowed)"


class _Connection(psycopg.Connection[tuple[Any, ...]]):
    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        # statement_timeout is no help against a server that has stopped answering.
        return super().wait(gen, interval, timeout or QUERY_TIMEOUT)


class PostgresStore(Store):
    def __init__(self, url: str) -> None:
        self._url = url
        self._connection: _Connection | None = None
        self._holder: str | None = None
        self._renewed = 0.0
        self._in_pass = False

    def read(self, name: str) -> bytes | None:
        rows = self._query("SELECT body FROM webcron_documents WHERE name = %(name)s", name=name)
        return rows[0][0] if rows else None

    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        # Accepting `new` too makes it safe to repeat after a reply that was lost.
        versions = [hashlib.sha256(body).digest() for body in (old, new) if body is not None]
        return self._write(
            f"""done AS (
                INSERT INTO webcron_documents AS d SELECT %(name)s, %(new)s WHERE {_ALLOWED}
                ON CONFLICT (name) DO UPDATE SET body = excluded.body
                WHERE sha256(d.body) = ANY(%(versions)s) RETURNING 1)""",
            name=name,
            new=new,
            versions=versions,
        )

    def record(self, entry: HistoryEntry) -> None:
        self._write(
            f"""done AS (
                INSERT INTO webcron_history (task, body) SELECT %(task)s, %(body)s WHERE {_ALLOWED}
                RETURNING 1),
            capped AS (
                DELETE FROM webcron_history WHERE {_ALLOWED} AND task = %(task)s AND id <= (
                    SELECT id FROM webcron_history WHERE task = %(task)s
                    ORDER BY id DESC OFFSET {HISTORY_LENGTH - 1} LIMIT 1))""",
            task=entry.task,
            body=msgspec.json.encode(entry),
        )

    def history(
        self, names: list[str] | None = None, limit: int = HISTORY_LENGTH
    ) -> list[HistoryEntry]:
        if names is None:
            names = [row[0] for row in self._query("SELECT DISTINCT task FROM webcron_history")]
        sql = """SELECT body FROM unnest(%(names)s::text[]) AS name, LATERAL (
            SELECT id, body FROM webcron_history WHERE task = name ORDER BY id DESC LIMIT %(limit)s
        ) AS newest ORDER BY id DESC"""
        return entries_in(
            row[0]
            for first in range(0, len(names), PAGE)
            for row in self._query(sql, names=names[first : first + PAGE], limit=limit)
        )

    def forget(self, names: list[str] | None) -> None:
        if names != []:
            self._write(
                f"""done AS (DELETE FROM webcron_history WHERE {_ALLOWED}
                AND (%(names)s::text[] IS NULL OR task = ANY(%(names)s)) RETURNING 1)""",
                names=names,
            )

    def lock(self) -> bool:
        holder = os.urandom(16).hex()
        sql = f"""INSERT INTO webcron_lease AS lease VALUES (1, %(holder)s, {_EXPIRY})
            ON CONFLICT (id) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
            WHERE lease.expires < clock_timestamp() RETURNING 1"""
        self._holder = holder if self._query(sql, holder=holder) else None
        return self._holder is not None

    def unlock(self) -> None:
        holder, self._holder = self._holder, None
        try:
            if holder:
                self._query("DELETE FROM webcron_lease WHERE holder = %(holder)s", holder=holder)
        finally:
            self._in_pass, self.lease_expires_at = False, Store.lease_expires_at

    @contextmanager
    def handing_over(self) -> Iterator[tuple[str, list[int]]]:
        assert self._holder
        yield self._holder, []
        self._holder = None

    def take_over(self, handle: str) -> None:
        # The first write confirms the lease. Until then this only bounds the wait for the server.
        self._holder, self._in_pass = handle, True
        self.lease_expires_at = time.monotonic() + CONNECT_TIMEOUT

    def renew(self) -> None:
        if self._holder and time.monotonic() - self._renewed > RENEW_EVERY:
            self._in_pass = False  # One try only: the caller has an attempt to watch.
            with suppress(StoreError):
                self._write("done AS (SELECT 1)")
            self._in_pass, self._renewed = True, time.monotonic()

    def close(self) -> None:
        # Without a connection the server is in trouble, and the lease runs out by itself.
        if self._connection:
            super().close()
        self._disconnect()

    def _write(self, steps: str, **values: object) -> bool:
        """Run steps that depend on `allowed`. Returns whether the one named `done` did anything."""
        asked = time.monotonic()
        [(allowed, done)] = self._query(
            f"WITH allowed AS ({_AS_HOLDER if self._holder else 'SELECT 1'}), {steps} "
            f"SELECT {_ALLOWED}, EXISTS (SELECT FROM done)",
            holder=self._holder,
            **values,
        )
        if not allowed:
            self.lease_expires_at = 0
            raise StoreError("The lock has passed to another process, so this one wrote nothing.")
        if self._holder:
            self._renewed, self.lease_expires_at = asked, asked + LEASE
        return bool(done)

    def _query(self, sql: str, **values: object) -> list[tuple[Any, ...]]:
        while True:
            try:
                return self._execute(sql, values)
            except (psycopg.Error, UnicodeError) as error:
                self._disconnect()
                # A pass outwaits a restart: giving up would lose the outcome of an attempt.
                passing = isinstance(error, psycopg.OperationalError)
                if not (passing and self._in_pass and time.monotonic() < self.lease_expires_at):
                    raise StoreError(self._explain(error)) from None
                time.sleep(0.2)

    def _execute(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]:
        if self._connection is None:
            options: dict[str, Any] = {"connect_timeout": CONNECT_TIMEOUT, **self._options()}
            self._connection = _Connection.connect(
                autocommit=True, prepare_threshold=None, **options
            )
        try:
            cursor = self._connection.execute(sql, values, binary=True)
        except psycopg.errors.UndefinedTable:
            self._connection.execute(_TABLES)
            cursor = self._connection.execute(sql, values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def _options(self) -> dict[str, Any]:
        # libpq quotes pieces of a URL that it misreads, and they may be pieces of the password.
        with suppress(psycopg.Error, UnicodeError):
            options = conninfo_to_dict(self._url)
            if not any("@" in str(options.get(key)) for key in ("host", "port", "dbname")):
                return options
        raise StoreError(
            "WEBCRON_STORE is not a valid URL. Write postgresql://user:password@host/database, "
            "with @, / and % in the password as %40, %2F and %25."
        )

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _explain(self, error: Exception) -> str:
        cause = str(error).partition("\n")[0]
        for password in passwords_in(self._url):
            cause = cause.replace(password, MASK)
        return f"Can't use the database of WEBCRON_STORE: {cause}. Check the URL and the server."
