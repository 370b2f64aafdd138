"""The store as a folder: a file for each document and each attempt, a log, and flock."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from webcron.core.models import MAIN_LANE, HistoryEntry
from webcron.store import files
from webcron.store.base import (
    HISTORY_LENGTH,
    STATE,
    Lock,
    Store,
    StoreError,
    decode_entries,
    file_name_for,
)

if TYPE_CHECKING:
    from webcron.store.queue import Queue

QUEUE_FILE = "queue.sqlite"
MAX_LOG_SIZE = 1024 * 1024
CHUNK_SIZE = 1024 * 1024


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    @contextmanager
    def _explaining_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Can't {verb} {error.filename or self.folder}: {error.strerror or error}. Check "
                "the store's owner, permissions and free space, or set WEBCRON_STORE."
            ) from None

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields the path of a file in the store, and creates the folders above it."""
        with self._explaining_errors("write"):
            if os.geteuid() == 0:
                self._refuse_other_owner()
            _make_folder((self.folder / name).parent)
            yield self.folder / name

    def _refuse_other_owner(self) -> None:
        with suppress(FileNotFoundError):
            if (self.folder / STATE).stat().st_uid != 0:
                raise StoreError(
                    f"{self.folder} belongs to another user, who could not read what root writes "
                    "there. Run webcron as that user."
                )

    def read(self, name: str) -> bytes | None:
        with self._explaining_errors("read"), suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        with self.writing(name) as path, files.locked(self.folder / "write.lock"):
            if self.read(name) != old:
                return False
            files.write_atomically(path, [new], durable=durable)
        return True

    def write(self, name: str, chunks: Iterable[bytes], *, durable: bool = True) -> None:
        with self.writing(name) as path:
            files.write_atomically(path, chunks, durable=durable)

    def read_chunks(self, name: str) -> Iterator[bytes]:
        with self._explaining_errors("read"), open(self.folder / name, "rb") as file:
            yield from iter(lambda: file.read(CHUNK_SIZE), b"")

    def list_documents(self, prefix: str) -> list[str]:
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.glob(f"{prefix}*"))

    def delete(self, name: str) -> None:
        with self._explaining_errors("write"):
            (self.folder / name).unlink(missing_ok=True)

    def add_history(self, entry: HistoryEntry) -> None:
        folder = _history_folder(entry.task)
        with self._explaining_errors("write"):
            numbers = _entry_numbers(self.folder / folder)
        self.write(f"{folder}/{max(numbers, default=0) + 1}.json", [msgspec.json.encode(entry)])
        for number in numbers[HISTORY_LENGTH - 1 :]:
            self.delete(f"{folder}/{number}.json")

    def replace_history(self, entries: Iterable[tuple[int, HistoryEntry]]) -> None:
        for folder in self.list_documents("history/"):
            self._delete_folder(folder)
        for place, entry in entries:
            name = f"{_history_folder(entry.task)}/{HISTORY_LENGTH - place}.json"
            self.write(name, [msgspec.json.encode(entry)])

    def history(
        self, names: list[str] | None = None, limit: int = HISTORY_LENGTH
    ) -> Iterator[HistoryEntry]:
        folders = self.list_documents("history/") if names is None else map(_history_folder, names)
        for folder in folders:
            with self._explaining_errors("read"):
                numbers = _entry_numbers(self.folder / folder)[:limit]
            yield from decode_entries(self.read(f"{folder}/{n}.json") or b"" for n in numbers)

    def delete_history(self, name: str) -> None:
        self._delete_folder(_history_folder(name))

    def _delete_folder(self, name: str) -> None:
        with self._explaining_errors("write"), suppress(FileNotFoundError, NotADirectoryError):
            for file in (self.folder / name).iterdir():
                file.unlink()
            (self.folder / name).rmdir()

    def check_writable(self) -> None:
        import tempfile

        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.exists(path))
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"{nearest} is not writable: allow it, or set WEBCRON_STORE.")
        with self._explaining_errors("write"), tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(bytes(4096))

    def log(self, line: str) -> None:
        with (
            self.writing("webcron.log") as path,
            open(path, "ab", opener=files.open_private) as log,
        ):
            log.write(f"{line}\n".encode())
            if log.tell() > MAX_LOG_SIZE:
                path.replace(path.with_suffix(".log.1"))
                path.touch(0o600)

    def has_queue(self) -> bool:
        return os.path.exists(self.folder / QUEUE_FILE)

    def open_queue(self) -> "Queue":
        from webcron.store.queue import Queue
        from webcron.store.sqlite import SQLiteDatabase

        return Queue(SQLiteDatabase(self, QUEUE_FILE))

    def keep_queue_open(self) -> None:
        # A runner closes SQLite before each fork, and the last one to close rewrites the file.
        if self.has_queue():
            with suppress(StoreError):
                self.open_queue().size()

    def try_lock(self, lane: str) -> Lock | None:
        with self.writing(_lock_file(lane)) as path:
            if (descriptor := files.try_lock(path)) is None:
                return None
        self.locks.append(lock := Lock(lane, str(descriptor)))
        return lock

    def note_busy(self, lane: str, now: float) -> None:
        with self._explaining_errors("write"):
            os.utime(self.folder / _lock_file(lane), (now, now))

    def last_busy(self, lane: str) -> float:
        with self._explaining_errors("read"):
            return (self.folder / _lock_file(lane)).stat().st_mtime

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


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        files.sync_folder(folder.parent)


def _lock_file(lane: str) -> str:
    # Release 0.1.0 locks pass.lock too, so its runner and ours exclude each other.
    return "pass.lock" if lane == MAIN_LANE else f"lane-{file_name_for(lane)}.lock"


def _history_folder(name: str) -> str:
    return f"history/{file_name_for(name)}"


def _entry_numbers(folder: Path) -> list[int]:
    """Newest first."""
    with suppress(FileNotFoundError, NotADirectoryError):
        stems = (name.removesuffix(".json") for name in os.listdir(folder))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)
    return []
