"""The SQLite database that holds a folder store's queue."""

import io
import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from webcron.queue import schema
from webcron.queue.schema import OPEN
from webcron.store import StoreError, files
from webcron.store.base import QueueError
from webcron.store.upgrade import queue as upgrade

BUSY_TIMEOUT = 10
MIN_VERSION = (3, 24)  # For ON CONFLICT.
# The log is mostly overwritten in place, so this spares a write to the file system's journal.
_sync_data = getattr(os, "fdatasync", os.fsync)
_SHARED_FILE_SYSTEMS = "nfs|cifs|smb|ceph|fuse|lustre|gpfs|gfs2|ocfs2|9p|virtiofs"
_BUSY_ADVICE = "Another process is holding it: try again, or close that program."
_DAMAGE_ADVICE = (
    "Check its permissions. If it is damaged, move it away, and `webcron restore` a backup."
)
_NEW_BYTES, _OLD_BYTES = (f"({row}.args_size + {row}.value_size)" for row in ("NEW", "OLD"))
TRIGGERS = [
    f"""CREATE TRIGGER added AFTER INSERT ON webcron_queue
        BEGIN UPDATE webcron_queue_size SET size = size + (NEW.{OPEN}),
            bytes = bytes + {_NEW_BYTES}, serial = max(serial, NEW.serial); END""",
    f"""CREATE TRIGGER removed AFTER DELETE ON webcron_queue
        BEGIN UPDATE webcron_queue_size SET size = size - (OLD.{OPEN}),
            bytes = bytes - {_OLD_BYTES}; END""",
    f"""CREATE TRIGGER changed AFTER UPDATE ON webcron_queue
        WHEN (NEW.{OPEN}) <> (OLD.{OPEN}) OR {_NEW_BYTES} <> {_OLD_BYTES}
            OR NEW.serial <> OLD.serial
        BEGIN UPDATE webcron_queue_size SET size = size + (NEW.{OPEN}) - (OLD.{OPEN}),
            bytes = bytes + {_NEW_BYTES} - {_OLD_BYTES},
            serial = max(serial, NEW.serial); END""",
    f"""CREATE TRIGGER ended AFTER UPDATE OF state ON webcron_queue WHEN {schema.ATTEMPT_ENDED}
        BEGIN {schema.ADD_TO_TOTALS}; END""",
]


class _Connection(sqlite3.Connection):
    columns: Sequence[str] = ()  # Kept here, so that `enqueue` needn't ask for them each time.


# One connection stays open, because opening and closing one costs several times an insert.
_mutex = threading.RLock()
# By path, inode and process id, because uWSGI forks its workers without calling Python's hooks.
_cached: dict[tuple[str, int, int], _Connection] = {}


def _close_cached() -> None:
    """Close this process's connection. SQLite forbids closing one inherited through a fork."""
    for key in [key for key in _cached if key[2] == os.getpid()]:
        _cached.pop(key).close()


def _before_fork() -> None:
    """SQLite's locks go wrong in a child that has inherited a connection."""
    _mutex.acquire()
    _close_cached()


def _after_fork() -> None:
    with suppress(RuntimeError):  # uWSGI can call this hook alone.
        _mutex.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


class SQLiteDatabase:
    def __init__(self, path: str, writing: Callable[[], AbstractContextManager[object]]) -> None:
        """`writing` creates the store's folder, and explains an OSError."""
        self._path, self._writing = path, writing
        self._folder = os.path.dirname(path)

    def query(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]:
        with self._connection() as connection:
            return connection.execute(sql, values).fetchall()

    def change(self, sql: str, values: dict[str, object], *, durable: bool = True) -> int:
        with self._connection() as connection, self._only_writer():
            try:
                count = connection.execute(sql.replace("{holds_lock}", "true"), values).rowcount
            except sqlite3.IntegrityError:
                return 0
        if count and durable:
            self.sync_queue()
        return count

    def sync_queue(self) -> None:
        # Left to SQLite, each new connection would sync the folder too, and a runner needs a new
        # one after each fork. With no log file, all is in the database already.
        try:
            with suppress(FileNotFoundError), io.FileIO(f"{self._path}-wal") as log:
                _sync_data(log.fileno())
        except OSError:
            with self._writing():  # Only to explain the error, because its checks are slow.
                raise

    def queue_columns(self) -> list[str]:
        with self._connection() as connection:
            if "task_name" not in connection.columns:
                rows = connection.execute("SELECT name FROM pragma_table_info('webcron_queue')")
                connection.columns = [name for (name,) in rows]
            return list(connection.columns)

    def convert_queue(self) -> None:
        with self._connection() as connection, self._only_writer():
            if (format := upgrade.format_of(columns := self.queue_columns())) < 4:
                with _new_database(f"{self._folder}/queue.format-{format}.sqlite") as copy:
                    connection.backup(copy)
                names = ("added", "removed", "changed", "ended")
                drops = [f"DROP TRIGGER IF EXISTS {name}" for name in names]
                _run_together(connection, [*drops, *upgrade.conversion(columns, TRIGGERS)])
                self.sync_queue()

    @contextmanager
    def _only_writer(self) -> Iterator[None]:
        """Lock other writers out. SQLite before 3.51.3 can damage a file that two write."""
        with self._writing(), files.locked(f"{self._folder}/queue.lock", BUSY_TIMEOUT):
            yield

    @contextmanager
    def _connection(self) -> Iterator[_Connection]:
        with _mutex:
            try:
                yield self._connect()
            except (sqlite3.Error, StoreError) as error:
                _close_cached()
                raise QueueError(self._explain(error)) from None

    def _explain(self, error: Exception) -> str:
        if isinstance(error, StoreError):
            return str(error)
        try:
            with self._writing():  # SQLite reports a full disk in several ways.
                files.check_free_space(self._folder)
        except StoreError as cause:
            return str(cause)
        advice = _BUSY_ADVICE if "locked" in str(error) else _DAMAGE_ADVICE
        return f"Can't use {self._path}: {error}. {advice}"

    def _connect(self) -> _Connection:
        with suppress(OSError, KeyError):
            return _cached[self._path, os.stat(self._path).st_ino, os.getpid()]
        _close_cached()
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise QueueError(
                f"The queue needs SQLite 3.24 or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use another Python, or a PostgreSQL store."
            )
        if not os.path.exists(self._path):
            with self._only_writer():
                _create(self._path)
        with self._writing():
            key = self._path, os.stat(self._path).st_ino, os.getpid()
        connection = _cached[key] = sqlite3.connect(
            self._path,
            timeout=BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        connection.create_function("lower", 1, str.lower)  # SQLite's own knows only ASCII.
        # With a write-ahead log, `sync_queue` makes a commit durable. Without one, only EXTRA does.
        [mode] = connection.execute("PRAGMA journal_mode").fetchone()
        connection.execute(f"PRAGMA synchronous = {'NORMAL' if mode == 'wal' else 'EXTRA'}")
        return connection


def _run_together(connection: sqlite3.Connection, statements: list[str]) -> None:
    connection.executescript(";".join(["BEGIN IMMEDIATE", *statements, "COMMIT"]))


@contextmanager
def _new_database(path: str) -> Iterator[sqlite3.Connection]:
    """Fill a database under another name and then rename it, so that none opens it unfinished."""
    new = Path(path).with_name("queue.new")
    for leftover in new.parent.glob("queue.new*"):
        leftover.unlink()
    files.touch(new)
    with closing(sqlite3.connect(new)) as connection:
        yield connection
    new.replace(path)
    files.sync_folder(new.parent)


def _create(path: str) -> None:
    if os.path.exists(path):
        return
    for ending in ("wal", "shm", "journal"):  # Of a database that was moved away.
        Path(f"{path}-{ending}").unlink(missing_ok=True)
    with _new_database(path) as connection:
        tables = schema.creation("INTEGER PRIMARY KEY AUTOINCREMENT")
        _run_together(connection, [*tables, *TRIGGERS])
        mode = "DELETE" if _is_on_network(Path(path).parent) else "WAL"
        connection.execute(f"PRAGMA journal_mode = {mode}")


def _is_on_network(folder: Path) -> bool:
    """A write-ahead log needs shared memory, so it corrupts a file that two machines use."""
    with suppress(OSError), open("/proc/mounts", errors="replace") as table:
        mounts = {line.split()[1].replace(r"\040", " "): line.split()[2] for line in table}
        own = max(
            (one for one in mounts if folder.resolve().is_relative_to(one)), key=len, default=""
        )
        return bool(re.match(_SHARED_FILE_SYSTEMS, mounts.get(own, "")))
    return False
