"""Restoring a backup into a site that may be running."""

from typing import IO

from webcron.core.text import plural
from webcron.manage.control import announce_change
from webcron.settings import Settings
from webcron.store import Store
from webcron.store.backup import restore_backup
from webcron.store.state import StateStore
from webcron.tasksfile import TasksFile


def restore_site(
    settings: Settings, store: Store, file: IO[bytes], lock_timeout: float
) -> tuple[list[str], list[str]]:
    """Returns what to tell the person, and the copies of what was replaced."""
    copies = restore_backup(store, file, lock_timeout)
    restored = [name for name, one in StateStore(store).state.tasks.items() if not one.is_removed]
    store.close()
    announce_change(settings)
    notes = ["Restored. A slot that has run since that backup can run again at the next hit."]
    parsed = TasksFile(settings.tasks).parse()
    if missing := {*restored} - {*parsed.raw_entries, *parsed.renamed_from.values()}:
        notes.append(
            f"{settings.tasks.name} is needed too: it lacks {plural(len(missing), 'task')} of the "
            "backup. They count as deleted until your tasks file is in place, or you undelete them."
        )
    return notes, copies
