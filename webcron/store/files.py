"""Atomic writes and file locks."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

LOCK_TIMEOUT = 3
MIN_FREE_SPACE = 256 * 1024
AnyPath = str | os.PathLike[str]


def open_private(path: AnyPath, flags: int) -> int:
    return os.open(path, flags, 0o600)


def touch(path: AnyPath) -> None:
    os.close(open_private(path, os.O_WRONLY | os.O_CREAT))
    os.utime(path)


def write_atomically(
    path: AnyPath, chunks: Iterable[bytes], *, durable: bool = True, mode: int = 0o600
) -> None:
    """A crash leaves the old file or the new one. Only one process may write `path` at a time."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.new")  # Fixed, so that crashes leave one at most.
    try:
        with open(temporary, "wb", opener=open_private) as file:
            os.fchmod(file.fileno(), mode)
            file.writelines(chunks)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
    if durable:
        sync_folder(folder or ".")


def sync_folder(path: AnyPath) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def check_free_space(folder: str) -> None:
    """Raises OSError. By writing, because no system call tells of a shared host's quota."""
    import tempfile

    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(MIN_FREE_SPACE))


def try_lock(path: AnyPath) -> int | None:
    """Returns the descriptor that holds the lock, or None if the lock is taken."""
    try:
        descriptor = open_private(path, os.O_RDWR | os.O_CREAT)
    except IsADirectoryError:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


@contextmanager
def locked(path: AnyPath, timeout: float = LOCK_TIMEOUT) -> Iterator[None]:
    """Hold a lock during a write. The wait is bounded, because its holder may be frozen."""
    deadline = time.monotonic() + timeout
    while (descriptor := try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process is holding {os.path.basename(path)}")
        time.sleep(0.001)
    try:
        yield
    finally:
        os.close(descriptor)


def append_lines(path: AnyPath, lines: list[str]) -> bool:
    """Returns whether there were any. A new file is private."""
    if lines:
        with open(path, "a+b", opener=open_private) as file:
            file.seek(0)
            old = file.read()
            if b"\0" in old:
                raise OSError(0, "it is not UTF-8: save it as UTF-8, and try again", path)
            gap = b"\n" if old and not old.endswith(b"\n") else b""
            file.write(gap + "".join(f"{line}\n" for line in lines).encode())
    return bool(lines)
