"""With a database, page views leave their hit in a file, and the waker leaves what it has found."""

import os
from contextlib import suppress

import msgspec

from webcron.dispatch.hits import RequestInfo
from webcron.dispatch.idle_cache import IdleCache
from webcron.settings import Settings
from webcron.store import files
from webcron.store.machine_folder import local_path

HIT_FILE, CACHE_FILE = "page-hit.json", "idle-cache.json"


def write_hit(settings: Settings, source: str, request: RequestInfo) -> None:
    _write(settings, HIT_FILE, (source, request))


def take_hit(settings: Settings) -> tuple[str, RequestInfo] | None:
    """Return the source and the request of a hit that is waiting, and remove it."""
    path = os.path.join(local_path(settings.store), HIT_FILE)
    with suppress(OSError, ValueError), open(path, "rb") as file:
        os.unlink(path)
        return msgspec.json.decode(file.read(), type=tuple[str, RequestInfo])
    return None


def write_cache(settings: Settings, cache: IdleCache) -> None:
    _write(settings, CACHE_FILE, cache)


def read_cache(settings: Settings) -> IdleCache:
    path = os.path.join(local_path(settings.store), CACHE_FILE)
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=IdleCache)
    return IdleCache()


def _write(settings: Settings, name: str, value: object) -> None:
    path = os.path.join(local_path(settings.store), name)
    with files.locked(f"{path}.lock"):
        files.write_atomically(path, [msgspec.json.encode(value)], durable=False)
