"""Writing a file so that a crash leaves the old one or the new one, and never a part."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LOCK_TIMEOUT = 3


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, data: bytes, *, durable: bool = True, mode: int = 0o600) -> None:
    """The caller holds a lock. So the temporary name can be fixed, and crashes leave no pile."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        with open(temporary, "wb", opener=private) as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A lock for the moment of a write. The wait is bounded, as its holder may be frozen."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    with open(path, "ab", buffering=0, opener=private) as file:
        while not try_lock(file.fileno()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process is holding {path.name}")
            time.sleep(0.001)
        yield
