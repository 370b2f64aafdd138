"""A folder for what the processes of one machine tell each other. Nothing in it has to last."""

import os
import stat
from contextlib import suppress

from webcron.store import files, is_database
from webcron.store.base import STATE, file_name_for


def local_path(location: str) -> str:
    """The store's own folder or, for a database, one in the temporary folder."""
    if not is_database(location):
        return location
    # The name doesn't depend on TMPDIR, which a shell and a web server often set differently.
    return f"/tmp/webcron-{os.geteuid()}-{file_name_for(location.partition('?')[0])}"


def local_folder(location: str) -> str:
    """Create and return it. Raises OSError if that fails, or if another user could write there."""
    folder = local_path(location)
    if is_database(location):
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
            raise PermissionError(0, "it belongs to another user, or is not private", folder)
    return folder


def change_signal(location: str) -> str:
    """Workers and the waker watch this file, to learn of a change that no hit has brought."""
    return os.path.join(local_path(location), "changed" if is_database(location) else STATE)


def can_signal(location: str) -> bool:
    with suppress(OSError):
        return os.access(local_folder(location), os.W_OK)
    return False


def signal_change(location: str) -> None:
    with suppress(OSError):  # They then learn of it when their cache expires.
        local_folder(location)
        path = change_signal(location)
        files.touch(path) if is_database(location) else os.utime(path)
