"""The store as a folder: a file for each document and each attempt, a log, and flock."""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec

from webcron.core.attempts import HistoryEntry
from webcron.core.task import MAIN_LANE
from webcron.store import files
from webcron.store.base import (
    HISTORY_LENGTH,
    MAX_KEPT,
    STATE,
    Lock,
    QueueError,
    Store,
    StoreError,
    decode_entries,
    file_name_for,
)

if TYPE_CHECKING:
    from webcron.queue.table import Database, Queue

QUEUE_FILE = "queue.sqlite"
MAX_LOG_SIZE = 1024 * 1024
CHUNK_SIZE = 1024 * 1024
_USUAL_ADVICE = "Check the store's owner, permissions and free space, or set WEBCRON_STORE."
_ADVICE: dict[int | None, str] = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), "That is because the disk is full: free some space."
    ),
    **dict.fromkeys(
        (errno.ENOMEM, errno.EMFILE, errno.ENFILE),
        "Check the host's limits on memory and open files.",
    ),
}


class FolderStore(Store):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder
        self._database: Database | None = None

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    @contextmanager
    def _explaining_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"Can't {verb} {error.filename or self.folder}: {error.strerror or error}."
            raise StoreError(f"{cause} {_ADVICE.get(error.errno, _USUAL_ADVICE)}") from None

    @contextmanager
    def _writing(self, name: str) -> Iterator[str]:
        """Yields the path of a file in the store, and creates the folders above it."""
        with self._explaining_errors("write"):
            if os.geteuid() == 0:
                self._refuse_other_owner()
            _make_folder(os.path.dirname(path := self._path(name)))
            yield path

    def _refuse_other_owner(self) -> None:
        with suppress(FileNotFoundError):
            if os.stat(self._path(STATE)).st_uid != 0:
                raise StoreError(
                    f"{self.folder} belongs to another user, who could not read what root writes "
                    "there. Run webcron as that user."
                )

    def read(self, name: str) -> bytes | None:
        with (
            self._explaining_errors("read"),
            suppress(FileNotFoundError),
            open(self._path(name), "rb", buffering=0) as file,
        ):
            return file.read()
        return None

    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        with self._writing(name) as path, files.locked(self._path("write.lock")):
            if self.read(name) != old:
                return False
            files.write_atomically(path, [new], durable=durable)
        return True

    def write(self, name: str, chunks: Iterable[bytes], *, durable: bool = True) -> None:
        with self._writing(name) as path:
            files.write_atomically(path, chunks, durable=durable)

    def read_chunks(self, name: str) -> Iterator[bytes]:
        with self._explaining_errors("read"), open(self._path(name), "rb") as file:
            yield from iter(lambda: file.read(CHUNK_SIZE), b"")

    def list_documents(self, prefix: str) -> list[str]:
        folder = os.path.dirname(prefix)
        with self._explaining_errors("read"):
            names = [os.path.join(folder, name) for name in _file_names(self._path(folder))]
        return sorted(name for name in names if name.startswith(prefix))

    def delete(self, name: str) -> None:
        with self._explaining_errors("write"), suppress(FileNotFoundError):
            os.unlink(self._path(name))

    def add_history(self, entry: HistoryEntry, *, durable: bool = True) -> int:
        folder = _history_folder(entry.task)
        with self._explaining_errors("write"):
            numbers = _entry_numbers(self._path(folder))
        self.write(
            f"{folder}/{max(numbers, default=0) + 1}.json",
            [msgspec.json.encode(entry)],
            durable=durable,
        )
        return len(numbers) + 1

    def numbered_history(self, name: str) -> dict[int, bytes]:
        return dict(self._bodies(_history_folder(name), None))

    def delete_entries(self, name: str, numbers: list[int]) -> None:
        folder = _history_folder(name)
        for number in numbers:
            self.delete(f"{folder}/{number}.json")

    def replace_history(self, entries: Iterable[tuple[int, HistoryEntry]]) -> None:
        for folder in self.list_documents("history/"):
            self._delete_folder(folder)
        for place, entry in entries:
            name = f"{_history_folder(entry.task)}/{MAX_KEPT - place}.json"
            self.write(name, [msgspec.json.encode(entry)])

    def history(
        self, names: list[str] | None = None, limit: int | None = HISTORY_LENGTH
    ) -> Iterator[HistoryEntry]:
        for entries in self._histories(names, limit):
            yield from entries

    def histories(self, names: list[str] | None = None) -> list[Iterator[HistoryEntry]]:
        return list(self._histories(names, None))

    def _histories(
        self, names: list[str] | None, limit: int | None
    ) -> Iterator[Iterator[HistoryEntry]]:
        folders = self.list_documents("history/") if names is None else map(_history_folder, names)
        for folder in folders:
            yield decode_entries(body for _, body in self._bodies(folder, limit))

    def _bodies(self, folder: str, limit: int | None) -> Iterator[tuple[int, bytes]]:
        with self._explaining_errors("read"):
            numbers = _entry_numbers(self._path(folder))[:limit]
        for number in numbers:
            yield number, self.read(f"{folder}/{number}.json") or b""

    def history_size(self) -> int:
        size = 0
        for folder in self.list_documents("history/"):
            with suppress(OSError), os.scandir(self._path(folder)) as entries:  # It may be trimmed.
                size += sum(entry.stat().st_size for entry in entries)
        return size

    def delete_history(self, name: str) -> None:
        self._delete_folder(_history_folder(name))

    def _delete_folder(self, name: str) -> None:
        with self._explaining_errors("write"), suppress(FileNotFoundError, NotADirectoryError):
            for file in os.listdir(self._path(name)):
                self.delete(f"{name}/{file}")
            os.rmdir(self._path(name))

    def check_writable(self) -> None:
        nearest = self.folder
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest) or "."
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"{nearest} is not writable: allow it, or set WEBCRON_STORE.")
        with self._explaining_errors("write"):
            files.check_free_space(nearest)

    def log(self, line: str) -> None:
        with (
            self._writing("webcron.log") as path,
            open(path, "ab", opener=files.open_private) as log,
        ):
            log.write(f"{line}\n".encode())
            if log.tell() > MAX_LOG_SIZE:
                os.replace(path, f"{path}.1")
                files.touch(path)

    def has_queue(self) -> bool:
        return os.path.exists(self._path(QUEUE_FILE))

    def open_queue(self) -> "Queue":
        from webcron.queue.table import Queue

        if self._database is None:
            try:
                from webcron.queue.sqlite import SQLiteDatabase
            except ImportError:
                raise QueueError(
                    "The queue needs SQLite, and this Python was built without it. Use another "
                    "Python, or a PostgreSQL store."
                ) from None
            path = self._path(QUEUE_FILE)
            self._database = SQLiteDatabase(path, lambda: self._writing(QUEUE_FILE))
        return Queue(self._database)

    def keep_queue_open(self) -> None:
        # A runner closes SQLite before each fork, and the last one to close rewrites the file.
        if self.has_queue():
            with suppress(StoreError):
                self.open_queue().size()

    def try_lock(self, lane: str) -> Lock | None:
        with self._writing(_lock_file(lane)) as path:
            if (descriptor := files.try_lock(path)) is None:
                return None
        self.locks.append(lock := Lock(lane, str(descriptor)))
        return lock

    def unlock(self, lock: Lock) -> None:
        fcntl.flock(int(lock.handle), fcntl.LOCK_UN)  # Also for the processes that share it.
        self.disown(lock)

    def disown(self, lock: Lock) -> None:
        super().disown(lock)
        os.close(int(lock.handle))

    def adopt(self, lock: Lock) -> Lock:
        if lock in self.locks:
            return lock
        # A busy server passes a high descriptor, and a forked task closes only the low ones.
        self.locks.append(low := Lock(lock.lane, str(os.dup(int(lock.handle)))))
        os.close(int(lock.handle))
        return low


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(parent := os.path.dirname(folder) or ".")
        os.makedirs(folder, 0o700, exist_ok=True)
        files.sync_folder(parent)


def _lock_file(lane: str) -> str:
    # Every release uses these names, so that a migration can wait for an older one's runners.
    return "pass.lock" if lane == MAIN_LANE else f"lane-{file_name_for(lane)}.lock"


def _history_folder(name: str) -> str:
    return f"history/{file_name_for(name)}"


def _file_names(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def _entry_numbers(folder: str) -> list[int]:
    """Newest first."""
    stems = (name.removesuffix(".json") for name in _file_names(folder))
    return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)
