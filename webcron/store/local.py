"""A folder for what the processes of one machine tell each other. Nothing in it has to last."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from webcron.store import is_database
from webcron.store.base import STATE, file_name_for


def local_path(location: str) -> Path:
    """The store's own folder or, for a database, one in the temporary folder."""
    if not is_database(location):
        return Path(location)
    # The name doesn't depend on TMPDIR, which a shell and a web server often set differently.
    return Path("/tmp", f"webcron-{os.geteuid()}-{file_name_for(location.partition('?')[0])}")


def local_folder(location: str) -> Path:
    """Creates it. Raises OSError if that fails, or if another user could write there."""
    folder = local_path(location)
    if is_database(location):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
            raise PermissionError(0, "it belongs to another user, or is not private", str(folder))
    return folder


def change_signal(location: str) -> Path:
    """Workers and the timer watch this file, to learn of a change that no hit has brought."""
    return local_path(location) / "changed"


def signal_change(location: str) -> None:
    with suppress(OSError):  # They then learn of it when their cache expires.
        local_folder(location)
        change_signal(location).touch(0o600)
        if not is_database(location):
            os.utime(os.path.join(location, STATE))  # Workers watch this file in its place.


def task_signal(location: str) -> Path:
    """A task creates this file when it has queued a run, for its runner to start another lane."""
    return local_path(location) / "queued-by-task"
