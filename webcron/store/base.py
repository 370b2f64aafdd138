"""What every kind of store does."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import msgspec

from webcron.core.models import HistoryEntry

STATE = "state.json"
HISTORY_LENGTH = 50


class StoreError(Exception):
    """The message is for users: it says what to do, and holds no secret."""


class Store(ABC):
    """Named documents, the history, and the lock that one pass at a time holds."""

    lease_expires_at = math.inf  # On the monotonic clock: how long the lock is certain to be ours.

    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        """Replace a document atomically, unless it is no longer `old`."""

    @abstractmethod
    def record(self, entry: HistoryEntry) -> None:
        """Add to a task's history, and cap it."""

    @abstractmethod
    def history(
        self, names: list[str] | None = None, limit: int = HISTORY_LENGTH
    ) -> list[HistoryEntry]:
        """The last `limit` attempts of these tasks (or of all), each task's newest first."""

    @abstractmethod
    def forget(self, names: list[str] | None) -> None:
        """Drop the history of these tasks, or of all."""

    @abstractmethod
    def lock(self) -> bool:
        """Take the lock, if it is free."""

    @abstractmethod
    def unlock(self) -> None:
        """Free the lock, if it is held through this object."""

    @abstractmethod
    @contextmanager
    def handing_over(self) -> Iterator[tuple[str, list[int]]]:
        """Give the lock away: yields what `take_over` needs, and descriptors to pass on."""

    @abstractmethod
    def take_over(self, handle: str) -> None: ...

    def renew(self) -> None:  # noqa: B027
        """Extend `lease_expires_at`, if that is needed and possible. Cheap to call often."""

    def log(self, line: str) -> None:  # noqa: B027
        """Note an attempt in the store's own log, if it has one."""

    def close(self) -> None:
        with suppress(StoreError):
            self.unlock()

    def wait_for_lock(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.lock():
            if time.monotonic() > deadline:
                raise StoreError("Another pass is under way. Try again when it has ended.")
            time.sleep(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def entries_in(bodies: Iterable[bytes]) -> list[HistoryEntry]:
    entries = []
    for body in bodies:
        with suppress(ValueError):  # A damaged entry hides no other.
            entries.append(msgspec.json.decode(body, type=HistoryEntry))
    return entries
