"""What follows an edit of the tasks file: the sync, and erasing a deleted task."""

import time

from webcron.core.state import State, TaskState
from webcron.manage.control import NoSuchTask, announce_change
from webcron.manage.status import Status
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.store.state import update_state
from webcron.store.user_state import delete_task_data
from webcron.tasks_file import TasksFile
from webcron.text import quoted


def sync_tasks_file(
    settings: Settings, deleted_text: dict[str, tuple[int, str]] | None = None
) -> None:
    """Bring the state up to date at once, so that a rename or an undelete can build on it."""
    file = TasksFile(settings.tasks)

    def edit(state: State) -> State:
        file.sync(state, time.time())
        for name, text in (deleted_text or {}).items():
            # The sync alone would keep the task if another entry has no name.
            if (record := state.tasks.get(name)) and name not in file.parse().raw_entries:
                removed_at = record.definition.removed_at or time.time()
                state.tasks[name] = record.with_definition(
                    deleted_text=text, removed_at=removed_at, broken=False
                )
        return state

    with settings.open_store() as store:
        file.keep_if_good(store, update_state(store, edit))
    announce_change(settings)


def purge(settings: Settings, name: str) -> None:
    record = Status(settings).state.tasks.get(name)
    if record is None or not record.is_removed:
        raise NoSuchTask(f"There is no deleted task {quoted(name)}.")
    sync_tasks_file(settings)
    erase(settings, record)


def erase(settings: Settings, deleted: TaskState) -> None:
    """Drop all that is stored of a deleted task. A task that has its name now starts afresh."""
    file = TasksFile(settings.tasks)

    def edit(state: State) -> str:
        if record := state.by_id(deleted.id):
            if state.running(record):
                raise StoreError(f"{quoted(deleted.task.name)} is still running: stop it first.")
            del state.tasks[record.task.name]
        state.meta.read_by = ""  # Forces the sync.
        file.sync(state, time.time())
        return state.meta.store_id

    with settings.open_store() as store:
        delete_task_data(store, update_state(store, edit), deleted.id)
        if store.has_queue():
            store.open_queue().delete_task(deleted.id)
