"""The SQLite database that holds a folder store's queue."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from webcron.store import files
from webcron.store.base import StoreError
from webcron.store.queue import SCHEMA

BUSY_TIMEOUT = 10
MIN_VERSION = (3, 24)  # For ON CONFLICT.
_SHARED_FILE_SYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "ceph",
    "fuse",
    "lustre",
    "gpfs",
    "gfs2",
    "ocfs2",
    "9p",
    "virtiofs",
)
_BUSY_ADVICE = "Another process is holding it: try again, or close that program."
_DAMAGE_ADVICE = (
    "Check its permissions and the free space. If it is damaged, move it away, and "
    "`webcron restore` a backup."
)
_TRIGGERS = """
    CREATE TRIGGER added AFTER INSERT ON webcron_queue
        BEGIN UPDATE webcron_queue_size SET size = size + 1; END;
    CREATE TRIGGER removed AFTER DELETE ON webcron_queue
        BEGIN UPDATE webcron_queue_size SET size = size - 1; END;
"""

# One connection stays open, because opening and closing one costs several times an insert.
_mutex = threading.RLock()
# By path, inode and process id, because uWSGI forks its workers without calling Python's hooks.
_cached: dict[tuple[str, int, int], sqlite3.Connection] = {}


def _close_cached() -> None:
    while _cached:
        _cached.popitem()[1].close()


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

    def query(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]:
        with self._connection() as connection:
            return connection.execute(sql, values).fetchall()

    def change(self, sql: str, values: dict[str, object]) -> bool:
        with self._connection() as connection:
            return connection.execute(sql, values).rowcount > 0

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with _mutex:
            try:
                yield self._connect()
            except sqlite3.Error as error:
                _close_cached()
                is_busy = "locked" in str(error)
                advice = _BUSY_ADVICE if is_busy else _DAMAGE_ADVICE
                raise StoreError(f"Can't use {self._path}: {error}. {advice}") from None

    def _connect(self) -> sqlite3.Connection:
        with suppress(OSError, KeyError):
            return _cached[self._path, os.stat(self._path).st_ino, os.getpid()]
        _close_cached()
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise StoreError(
                f"The queue needs SQLite 3.24 or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use another Python, or a PostgreSQL store."
            )
        with self._writing():
            if not (path := Path(self._path)).exists():
                with files.locked(path.with_name("queue.lock")):
                    _create(path)
            key = self._path, path.stat().st_ino, os.getpid()
        connection = sqlite3.connect(
            path, timeout=BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        _cached[key] = connection
        # With a write-ahead log this equals FULL. Without one, only this makes a commit durable.
        connection.execute("PRAGMA synchronous = EXTRA")
        return connection


def _create(path: Path) -> None:
    """Under another name, so that no process ever opens a database with no tables."""
    if path.exists():
        return
    new = path.with_suffix(".new")
    for leftover in path.parent.glob("queue.*-*"):  # The logs of a database that was moved away.
        leftover.unlink()
    os.close(files.open_private(new, os.O_CREAT | os.O_TRUNC | os.O_WRONLY))
    connection = sqlite3.connect(new)
    schema = SCHEMA.format(id_type="INTEGER PRIMARY KEY AUTOINCREMENT")
    mode = "DELETE" if _is_on_network(path.parent) else "WAL"
    connection.executescript(f"BEGIN; {schema} {_TRIGGERS} COMMIT; PRAGMA journal_mode = {mode};")
    connection.close()
    new.replace(path)
    files.sync_folder(path.parent)


def _is_on_network(folder: Path) -> bool:
    """A write-ahead log needs shared memory, so it corrupts a file that two machines use."""
    with suppress(OSError), open("/proc/mounts", errors="replace") as table:
        mounts = {line.split()[1].replace(r"\040", " "): line.split()[2] for line in table}
        own = max(
            (one for one in mounts if folder.resolve().is_relative_to(one)), key=len, default=""
        )
        return mounts.get(own, "").startswith(_SHARED_FILE_SYSTEMS)
    return False
