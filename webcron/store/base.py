"""The interface of a store: named documents, the history, and a lock for each lane."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import msgspec

from webcron.core.attempts import HistoryEntry

if TYPE_CHECKING:
    from webcron.queue.table import Queue

STATE, JOURNAL = "state.json", "journal.json"
HISTORY_LENGTH = 50
MAX_KEPT = 2 * HISTORY_LENGTH  # The last entries, and as many failed attempts beside them.


class StoreError(Exception):
    """The store can't be used. The message says what to do, and holds no secret."""


class QueueError(StoreError):
    """The queue can't be used, though the rest of the store can."""


class LaneBusy(StoreError):
    pass


class Lock(msgspec.Struct, frozen=True):
    lane: str
    handle: str  # What another process needs to adopt the lock: a descriptor, or a lease's holder.


class Store(ABC):
    lease_expires_at = math.inf  # On the monotonic clock. Until then an adopted lock is ours.

    def __init__(self) -> None:
        self.locks: list[Lock] = []  # Those that `close` releases.

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        """Replace a document atomically, unless its content is no longer `old`."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes], *, durable: bool = True) -> None:
        """Replace a document that has one writer. Read one of several chunks with `read_chunks`."""

    @abstractmethod
    def read_chunks(self, name: str) -> Iterator[bytes]: ...

    @abstractmethod
    def list_documents(self, prefix: str) -> list[str]: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def add_history(self, entry: HistoryEntry, *, durable: bool = True) -> int:
        """Append to a task's history, and return how many entries it now has."""

    @abstractmethod
    def numbered_history(self, name: str) -> dict[int, bytes]:
        """A task's entries as they are stored, newest first."""

    @abstractmethod
    def delete_entries(self, name: str, numbers: list[int]) -> None: ...

    @abstractmethod
    def replace_history(self, entries: Iterable[tuple[int, HistoryEntry]]) -> None:
        """Replace all history. The number is an entry's place in its task's history, 0 first."""

    @abstractmethod
    def history(
        self, names: list[str] | None = None, limit: int | None = HISTORY_LENGTH
    ) -> Iterator[HistoryEntry]:
        """The last `limit` entries of these tasks, each task's newest first. None means all."""

    @abstractmethod
    def histories(self, names: list[str] | None = None) -> list[Iterator[HistoryEntry]]:
        """One for each task, newest first. Each reads only a little ahead."""

    @abstractmethod
    def history_size(self) -> int:
        """Of all tasks' entries, in bytes."""

    @abstractmethod
    def delete_history(self, name: str) -> None: ...

    @abstractmethod
    def has_queue(self) -> bool:
        """Whether the queue's table exists."""

    @abstractmethod
    def open_queue(self) -> "Queue":
        """Creates the table if needed."""

    @abstractmethod
    def try_lock(self, lane: str) -> Lock | None: ...

    @abstractmethod
    def unlock(self, lock: Lock) -> None: ...

    @abstractmethod
    def adopt(self, lock: Lock) -> Lock:
        """Take over a lock for a pass. From then on, writes fail once that lock is lost."""

    def disown(self, lock: Lock) -> None:
        """Leave a lock to the process that has adopted it."""
        self.locks.remove(lock)

    @abstractmethod
    def check_writable(self) -> None:
        """Raise StoreError if a write would fail. Changes nothing."""

    def restrict_access(self) -> None:  # noqa: B027
        """Revoke the access that other database roles have been granted."""

    def upgrade_tables(self) -> None:  # noqa: B027
        """Undo an earlier format's settings of a database's tables, and restrict access."""

    def renew_lease(self) -> None:  # noqa: B027
        """Extend `lease_expires_at`, if that is due. It may block, and never raises."""

    def disconnect(self, *, after_fork: bool = False) -> None:  # noqa: B027
        """Close any connection. `after_fork` leaves it open for the other process."""

    def keep_queue_open(self) -> None:  # noqa: B027
        """Hold a connection to the queue, so that a runner's own are cheaper to close."""

    def log(self, line: str) -> None:  # noqa: B027
        """Append to the store's own log, if it has one."""

    def update(self, name: str, edit: Callable[[bytes | None], bytes], *, durable: bool) -> None:
        """Change a document that has several writers. `edit` is repeated after a conflict."""
        while True:
            old = self.read(name)
            new = edit(old)
            if new == old or self.compare_and_swap(name, old, new, durable=durable):
                return

    def close(self) -> None:
        with suppress(StoreError):
            for lock in list(self.locks):
                self.unlock(lock)
        self.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def file_name_for(name: str) -> str:
    """A hash, because a name can hold slashes, be too long, or differ from another only in case."""
    import hashlib  # Slow to load.

    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]


def decode_entries(bodies: Iterable[bytes]) -> Iterator[HistoryEntry]:
    for body in bodies:
        try:
            entry = msgspec.json.decode(body, type=HistoryEntry)
        except ValueError:
            continue  # A damaged entry must not hide the others.
        yield entry


def in_order(table: dict[int, Any]) -> list[Any]:
    """The documents of a TinyDB table."""
    return [table[document_id] for document_id in sorted(table)]
