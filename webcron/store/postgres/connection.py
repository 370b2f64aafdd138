"""A connection to PostgreSQL that is opened on demand, with time limits and safe messages."""

import json
import os
import random
import re
import time
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Conninfo, TransactionStatus

from webcron.secrets import MASK, passwords_in
from webcron.store.base import StoreError
from webcron.text import quoted

CONNECT_TIMEOUT, QUERY_TIMEOUT, CANCEL_TIMEOUT = 3, 5, 1
PREPARE_AFTER = 50  # Statements on one connection. A hit makes fewer.
_HARMLESS = re.compile(
    r"schema=public|(pgbouncer|supa|connection_limit|pool_timeout|socket_timeout|pool_mode"
    r"|statement_cache_size|workaround|uselibpqcompat)=.*"
)
_NO_FREE_CONNECTION = re.compile("too many (connections|clients)|connection slots|(?i:max.client)")
_FREE_TEXT = ("args", "errors", "message", "value")
Rows = list[tuple[Any, ...]]


class MissingTable(StoreError):
    pass


class DuplicateKey(StoreError):
    pass


class _TimedConnection(psycopg.Connection[tuple[Any, ...]]):
    statements = 0

    def prepare_if_busy(self) -> None:
        """Call it before each statement. Planning one costs the server more than running it."""
        self.statements += 1
        if self.statements == PREPARE_AFTER:
            # A pooler would lose prepared statements. It gives the client a made-up process id.
            [(pid,)] = self.execute("SELECT pg_backend_pid()")
            self.prepare_threshold = 2 if pid == self.info.backend_pid else None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        # statement_timeout is no help against a server that has stopped answering.
        return super().wait(gen, interval, timeout or QUERY_TIMEOUT)


class Connection:
    def __init__(self, url: str) -> None:
        self._url = url
        self._open: _TimedConnection | None = None
        self.has_failed = False

    def execute(self, sql: str, values: dict[str, object], retry_until: float = 0) -> Rows:
        """An outage is waited out until `retry_until`, on the monotonic clock."""
        began = time.monotonic()
        while True:
            try:
                connection = self._connect()
                connection.prepare_if_busy()
                rows = _execute(connection, sql, values)
                self.has_failed = False
                return rows
            except psycopg.errors.UndefinedTable as error:
                raise MissingTable(self._explain(error)) from None
            except psycopg.errors.UniqueViolation as error:
                raise DuplicateKey(self._explain(error)) from None
            except (psycopg.Error, UnicodeError) as error:
                self._cancel()
                self.close()
                # Our other processes hold a connection only briefly.
                if _NO_FREE_CONNECTION.search(str(error)):
                    retry_until = max(retry_until, began + CONNECT_TIMEOUT)
                is_outage = isinstance(error, psycopg.OperationalError)
                if not is_outage or time.monotonic() >= retry_until:
                    self.has_failed = True
                    raise StoreError(self._explain(error)) from None
                time.sleep(0.05)

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def abandon(self) -> None:
        """After a fork: a normal close would end the session for the other process too."""
        if self._open:
            with open(os.devnull) as null:
                os.dup2(null.fileno(), self._open.fileno())
        self.close()

    def _cancel(self) -> None:
        """Cancel a query that timed out: the server doesn't notice a close while it waits."""
        # Before libpq 17, a cancel request has no time limit.
        if (
            self._open
            and self._open.info.transaction_status == TransactionStatus.ACTIVE
            and psycopg.capabilities.has_cancel_safe()
        ):
            with suppress(psycopg.Error):
                self._open.cancel_safe(timeout=CANCEL_TIMEOUT)

    def _connect(self) -> _TimedConnection:
        if self._open is None:
            options: dict[str, Any] = {"connect_timeout": CONNECT_TIMEOUT, **self._options()}
            if options.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system":
                options = {"sslmode": "verify-full", **options, "sslrootcert": _system_roots()}
            options["client_encoding"] = "utf8"  # Or a SQL_ASCII database gives text as bytes.
            self._open = _TimedConnection.connect(
                autocommit=True, prepare_threshold=None, **options
            )
        return self._open

    def _options(self) -> dict[str, Any]:
        # libpq's errors quote pieces of a URL that it misreads, which may be part of the password.
        with suppress(psycopg.Error, UnicodeError):
            options = conninfo_to_dict(_without_foreign_parameters(self._url))
            if not any("@" in str(options.get(key)) for key in ("host", "port", "dbname")):
                return options
        raise StoreError(
            "WEBCRON_STORE is not a valid URL. Write postgresql://user:password@host/database, "
            "with @, / and % in the password as %40, %2F and %25."
        )

    def _explain(self, error: Exception) -> str:
        # With several addresses, the first line is about the last. The server's own word says more.
        refusal = re.search(r"(FATAL|ERROR): +(.*)", str(error))
        cause = refusal[2] if refusal else str(error).partition("\n")[0]
        for password in passwords_in(self._url):
            cause = cause.replace(password, MASK)
        return f"Can't use the database of WEBCRON_STORE: {cause}. Check the URL and the server."


def _execute(connection: _TimedConnection, sql: str, values: dict[str, object]) -> Rows:
    """Run a statement, and repeat it if it was rolled back for a concurrent write.

    That happens where the default isolation is above read committed. Setting the level instead
    would take session state, which a pooler doesn't keep, or an open transaction.
    """
    deadline, pause = time.monotonic() + QUERY_TIMEOUT, 0.005
    while True:
        try:
            # Binary, because as text a server may round a float to 15 digits.
            cursor = connection.execute(sql, _storable(values, connection), binary=True)
            return cursor.fetchall() if cursor.description else []
        except psycopg.errors.SerializationFailure:
            if time.monotonic() >= deadline:
                raise
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 0.25)


def _storable(values: dict[str, object], connection: _TimedConnection) -> dict[str, object] | None:
    """A LATIN1 database would refuse to save the end of a run that printed →, so escape that."""
    if connection.info.parameter_status("server_encoding") in ("UTF8", "SQL_ASCII"):
        return values or None
    texts = {name: text for name in _FREE_TEXT if isinstance(text := values.get(name), str)}
    escaped = {
        name: re.sub(r"[^\0-\x7f]+", lambda found: json.dumps(found[0])[1:-1], text)
        for name, text in texts.items()
    }
    return values | escaped or None


def _without_foreign_parameters(url: str) -> str:
    """Hosts add parameters for other clients, such as Prisma, and libpq refuses them."""
    address, _, query = url.rpartition("?")
    if not address or "@" in query:
        return url
    known = {option.keyword.decode() for option in Conninfo.get_defaults()} | {"ssl", "requiressl"}
    pairs = [pair for pair in query.split("&") if pair and not _HARMLESS.fullmatch(pair)]
    for name in (pair.partition("=")[0] for pair in pairs):
        if name not in known:
            hint = " For a schema, set the role's search_path." if name == "schema" else ""
            raise StoreError(
                f"WEBCRON_STORE has the parameter {quoted(name)}, which PostgreSQL's client "
                f"doesn't know: remove it.{hint}"
            )
    return f"{address}?{'&'.join(pairs)}"


def _system_roots() -> str:
    """psycopg's binary build has its own OpenSSL, which doesn't know where the system's are."""
    import ssl

    import certifi

    return ssl.get_default_verify_paths().cafile or certifi.where()
