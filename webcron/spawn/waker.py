"""Making sure that this machine's waker is alive, and the files through which it is told things."""

import os
import time
import zlib
from contextlib import suppress

import msgspec

import webcron
from webcron.core.request_state import Caller
from webcron.settings import Settings
from webcron.spawn.python import spawn
from webcron.store import StoreError, files
from webcron.store.machine_folder import local_folder, local_path
from webcron.text import utf8

# The waker holds this file's lock, and ends if the file is replaced. The text says whose waker it
# is. The file's time is that of the last change that it was told of.
LOCK_FILE = "waker.lock"
# Its modification time is the end of "stay_awake", and its access time that of the last hit.
AWAKE_FILE = "awake-until"


def notify(settings: Settings, caller: Caller) -> None:
    """Have the waker read the store again, and start it if need be."""
    with suppress(OSError):
        os.utime(os.path.join(local_path(settings.store), LOCK_FILE), ns=(0, time.time_ns()))
    keep_alive(settings, caller)


def keep_alive(settings: Settings, caller: Caller) -> None:
    """Start a waker, unless a suitable one is alive. If that fails, the work waits for a hit."""
    if not caller.may_detach:
        return
    with suppress(OSError, StoreError):
        path = os.path.join(local_folder(settings.store), LOCK_FILE)
        own = _owner(settings, caller)
        if _read(path) != own:
            with files.locked(f"{path}.lock"):
                if _must_replace(path, own):
                    files.write_atomically(path, [own.encode()], durable=False)
        if lock := files.try_lock(path):
            try:  # The waker inherits the lock, so that many callers start one waker.
                os.utime(lock, ns=(0, time.time_ns()))
                descriptors = [lock, caller.server_log] if caller.server_log else [lock]
                argument = msgspec.json.encode((caller, lock)).decode()
                spawn(settings, "webcron.dispatch.waker", argument, descriptors).close()
            finally:
                os.close(lock)


def was_called_by_server(store: str, since: float) -> bool:
    """Whether the waker is a server's, and has been told of a change since then."""
    path = os.path.join(local_path(store), LOCK_FILE)
    with suppress(OSError):
        return " server " in _read(path) and os.stat(path).st_mtime > since
    return False


def _owner(settings: Settings, caller: Caller) -> str:
    """Hits can keep a waker alive for ever, so the hour is part of it: then no code stays old."""
    folder = zlib.crc32(utf8(f"{caller.deploy.path} {webcron.__version__}"))
    start = zlib.crc32(utf8(f"{settings.python} {time.time() // 3600}"))
    return f"{folder} {'shell' if caller.in_shell else 'server'} {start}"


def _must_replace(path: str, own: str) -> bool:
    """Whether the file must name another owner. A shell leaves its server's live waker alone."""
    (folder, side, _), found = own.split(), _read(path)
    if side == "shell" and found.startswith(f"{folder} server"):
        if (lock := files.try_lock(path)) is None:
            return False
        os.close(lock)
    return found != own


def _read(path: str) -> str:
    with suppress(FileNotFoundError), open(path, errors="replace") as file:
        return file.read()
    return ""


def stay_awake(settings: Settings, until: float) -> None:
    with suppress(OSError):
        path = os.path.join(local_folder(settings.store), AWAKE_FILE)
        os.close(files.open_private(path, os.O_WRONLY | os.O_CREAT))
        os.utime(path, (time.time(), until))


def last_hit(settings: Settings) -> float:
    """Return when this machine last had a hit with "stay_awake" on, even an idle one."""
    with suppress(OSError):
        return os.stat(os.path.join(local_path(settings.store), AWAKE_FILE)).st_atime
    return 0


def awake_until(settings: Settings) -> float:
    with suppress(OSError):
        return os.stat(os.path.join(local_path(settings.store), AWAKE_FILE)).st_mtime
    return 0
