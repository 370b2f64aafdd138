"""What a hit writes to the store before any runner starts."""

import os
import time
from contextlib import suppress

from msgspec import Struct

from webcron.core import deploys
from webcron.core.hit_gaps import add_hit
from webcron.core.problems import Problem
from webcron.core.request_state import Caller, Deploy, Hit, RequestState
from webcron.core.state import State
from webcron.core.upkeep import note_hit, run_upkeep
from webcron.dispatch import server_log, site_address
from webcron.settings import Settings
from webcron.store import Store, StoreError
from webcron.store.base import LaneBusy
from webcron.store.request_state import update_request_state
from webcron.store.snapshot import FORMAT
from webcron.store.state import StateStore
from webcron.store.user_state import delete_task_data
from webcron.tasks_file import TasksFile
from webcron.text import iso, one_line

MAX_LOGGED_PROBLEMS = 10


class RequestInfo(Struct, frozen=True):
    """What a request reveals about the host."""

    document_root: str = ""
    behind_proxy: bool = False
    address: str = ""  # Only of a request that has the token.


def new_caller(settings: Settings, source: str, file: TasksFile | None) -> Caller:
    """`file` may be None for a caller that starts only the waker, which reads the file itself."""
    return Caller(
        tasks=str(settings.tasks),
        deploy=Deploy(os.path.realpath(settings.tasks), file.digest if file else ""),
        source=source,
        called_at=time.time(),
        in_shell=not server_log.is_in_server(source),
        background=settings.background,
        may_detach=settings.may_detach,
        server_log=server_log.descriptor(source),
    )


def take_hit(
    settings: Settings,
    state_store: StateStore,
    file: TasksFile,
    caller: Caller,
    request: RequestInfo,
) -> RequestState:
    """Record a hit, and sync the store."""
    if file.missing and state_store.snapshot_raw is None:
        raise StoreError(file.error)  # Probably the wrong folder, so create no store in it.

    def edit(requests: RequestState) -> RequestState:
        now = time.time()
        requests.hit = Hit(now, now, caller.source, caller.in_shell)
        add_hit(requests, now)
        deploys.note_hit(requests, caller)
        site_address.note_hit(requests, request.address)
        requests.document_root = request.document_root or requests.document_root
        if request.behind_proxy:
            requests.proxy_seen = now
        return requests

    requests = update_request_state(state_store.store, edit)
    sync_store(state_store, file, caller, settings.host_problems(requests.document_root))
    return requests


def sync_without_hit(state_store: StateStore, file: TasksFile, caller: Caller) -> RequestState:
    """Sync the store for a manual or queued run. From a new folder, that is a deploy."""

    def edit(requests: RequestState) -> RequestState:
        if requests.deploy is None or requests.deploy.path != caller.deploy.path:
            deploys.take_over(requests, caller)
        return requests

    requests = update_request_state(state_store.store, edit)
    sync_store(state_store, file, caller)
    return requests


def sync_store(
    state_store: StateStore,
    file: TasksFile,
    caller: Caller,
    host_problems: list[Problem] | None = None,
) -> None:
    """Bring the store up to date with this release, the clock and the tasks file.

    Raises LaneBusy if the store must be converted while a pass of the old release is under way,
    or during a restore.
    """

    def edit(state: State) -> list[str]:
        expired = run_upkeep(state, time.time())
        file.sync(state, caller.called_at)
        if host_problems is not None:  # Only a hit brings them.
            state.meta.host_problems = host_problems
            note_hit(state)
        return expired

    if state_store.format < FORMAT:
        state_store.migrate(0)
    if state_store.state.meta.restore:
        _finish_restore(state_store, file)
    store, revision = state_store.store, state_store.revision
    was_synced = file.is_synced(state_store.state)
    for task_id in state_store.update(edit):
        delete_task_data(store, state_store.state.meta.store_id, task_id)
    state_store.adopt_runs()
    if state_store.revision != revision:
        state_store.compact()
    if not was_synced:
        file.keep_if_good(store, state_store.state)
        _log_problems(store, state_store.state.meta.file_problems, caller)


def _finish_restore(state_store: StateStore, file: TasksFile) -> None:
    from webcron.backup.restore import finish_restore

    finish_restore(state_store.store)
    state_store.refresh()
    if TasksFile(file.path).digest != file.digest:  # The caller's deploy is the replaced file.
        raise LaneBusy("A restore has just replaced the tasks file. Try again.")


def _log_problems(store: Store, problems: list[Problem], caller: Caller) -> None:
    for problem in [one for one in problems if one.level == "problem"][:MAX_LOGGED_PROBLEMS]:
        line = f"[{iso(time.time() // 1)}] Problem: {one_line(problem.message)}"
        with suppress(StoreError):
            store.log(line)
        server_log.write(caller, f"{line}\n")
