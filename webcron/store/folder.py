"""The store as a folder: state.json, a file for each attempt, a log, and flock."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from webcron.core.models import HistoryEntry
from webcron.store import files
from webcron.store.base import HISTORY_LENGTH, STATE, Store, StoreError, entries_in

LOG_SIZE = 1024 * 1024


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock: int | None = None

    @contextmanager
    def _doing(self, verb: str) -> Iterator[None]:
        try:
            if verb == "write" and not self._folder.is_dir():
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                files.sync_folder(self._folder.parent)
            if verb == "write" and os.geteuid() == 0:
                self._spare_the_owner()
            yield
        except OSError as error:
            raise StoreError(
                f"Can't {verb} {error.filename or self._folder}: {error.strerror or error}. Check "
                "the store's owner, permissions and free space, or set WEBCRON_STORE."
            ) from None

    def _spare_the_owner(self) -> None:
        with suppress(FileNotFoundError):
            if (self._folder / STATE).stat().st_uid != 0:
                raise StoreError(
                    f"{self._folder} belongs to another user, who could not read what root writes "
                    "there. Run webcron as that user."
                )

    def read(self, name: str) -> bytes | None:
        with self._doing("read"), suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return None

    def compare_and_swap(
        self, name: str, old: bytes | None, new: bytes, *, durable: bool = True
    ) -> bool:
        with self._doing("write"), files.locked(self._folder / "write.lock"):
            if self.read(name) != old:
                return False
            files.write_atomically(self._folder / name, new, durable=durable)
        return True

    def record(self, entry: HistoryEntry) -> None:
        [folder] = self._history_folders([entry.task])
        with self._doing("write"):
            for level in (folder.parent, folder):
                level.mkdir(0o700, exist_ok=True)
            numbers = _numbers(folder)
            files.write_atomically(
                folder / f"{max(numbers, default=0) + 1}.json", msgspec.json.encode(entry)
            )
            for number in numbers[HISTORY_LENGTH - 1 :]:
                (folder / f"{number}.json").unlink(missing_ok=True)

    def history(
        self, names: list[str] | None = None, limit: int = HISTORY_LENGTH
    ) -> list[HistoryEntry]:
        bodies = []
        with self._doing("read"):
            for folder in self._history_folders(names):
                for number in _numbers(folder)[:limit]:
                    with suppress(FileNotFoundError):  # A pass may drop it meanwhile.
                        bodies.append((folder / f"{number}.json").read_bytes())
        return entries_in(bodies)

    def forget(self, names: list[str] | None) -> None:
        for folder in self._history_folders(names):
            with self._doing("write"), suppress(FileNotFoundError):
                for file in folder.iterdir():
                    file.unlink()
                folder.rmdir()

    def _history_folders(self, names: list[str] | None) -> list[Path]:
        history = self._folder / "history"
        if names is None:
            return sorted(history.glob("*/"))
        # A name can hold slashes, be too long for a file, or differ from another in case alone.
        return [history / hashlib.sha256(name.encode()).hexdigest()[:24] for name in names]

    def log(self, line: str) -> None:
        path = self._folder / "webcron.log"
        with self._doing("write"), open(path, "ab", opener=files.private) as log:
            log.write(f"{line}\n".encode())
            if log.tell() > LOG_SIZE:
                path.replace(path.with_suffix(".log.1"))
                path.touch(0o600)

    def lock(self) -> bool:
        with self._doing("write"):
            self._lock = files.private(str(self._folder / "pass.lock"), os.O_RDWR | os.O_CREAT)
            if not files.try_lock(self._lock):
                self._let_go()
        return self._lock is not None

    def unlock(self) -> None:
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._let_go()

    def _let_go(self) -> None:
        """Unlike `unlock`, this leaves the lock with the processes that share it."""
        assert self._lock is not None
        os.close(self._lock)
        self._lock = None

    @contextmanager
    def handing_over(self) -> Iterator[tuple[str, list[int]]]:
        assert self._lock is not None
        yield str(self._lock), [self._lock]
        self._let_go()

    def take_over(self, handle: str) -> None:
        # A busy server passes a high number, and tasks close only the low ones.
        self._lock = os.dup(int(handle))
        os.close(int(handle))


def _numbers(folder: Path) -> list[int]:
    with suppress(FileNotFoundError):
        stems = (name.removesuffix(".json") for name in os.listdir(folder))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)
    return []
