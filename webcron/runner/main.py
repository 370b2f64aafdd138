"""The runner's entry point: get the lock, run the pass, free the lock, deliver alerts."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from webcron.core.duetimes import DueTimes, due_times
from webcron.core.models import MAIN_LANE, RequestState
from webcron.runner.loop import Pass
from webcron.runner.notifycheck import is_checked
from webcron.runner.protocol import PROTOCOL, Progress, RunnerArgs
from webcron.runner.supervisor import Supervisor
from webcron.runner.watchdog import fork_watchdog
from webcron.store import Lock, Store, StoreError, open_store
from webcron.store.requeststate import end_launch, read_request_state, record_hit
from webcron.store.state import StateStore
from webcron.tasksfile import TasksFile

RESTART_NEEDED = "webcron was upgraded while this server was running: restart the server."


def main(argument: str) -> None:
    # Web servers block and ignore signals, and a child inherits both.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open_store(os.environ["WEBCRON_STORE"]) as store:
        fields = msgspec.json.decode(argument)
        if fields.get("protocol") == PROTOCOL:
            _run(msgspec.convert(fields, RunnerArgs), store)
        else:
            store.adopt(Lock(MAIN_LANE, fields["lock"]))
            store.close()
            Progress(ended=True, error=RESTART_NEEDED).send()
    sys.stderr.flush()
    os._exit(0)  # Skips the interpreter's slow shutdown, because a hit may be waiting.


def _run(args: RunnerArgs, store: Store) -> None:
    lock = None
    try:
        lock = args.lock or _lock_due_lane(args, store)
        if lock:
            _run_pass(args, store, store.adopt(lock))
    except (StoreError, OSError) as error:
        message = (
            f"The runner can't work: {error.strerror}."
            if isinstance(error, OSError)
            else str(error)
        )
        if lock:
            with suppress(StoreError):
                end_launch(store, lock.lane, message)
        store.close()
        Progress(ended=True, error=message).send()


def _lock_due_lane(args: RunnerArgs, store: Store) -> Lock | None:
    """The worker's part of a hit, for a worker that must not wait for the store."""
    now = time.time()
    requests = record_hit(store, args.request, now) if args.request else read_request_state(store)
    due = _due_times(args, StateStore(store), requests)
    lock = next(filter(None, map(store.try_lock, due.due_lanes(now))), None)
    if lock is None:
        Progress(ended=True, busy=bool(due.due_lanes(now)), error=due.error, due=due).send()
    return lock


def _run_pass(args: RunnerArgs, store: Store, lock: Lock) -> None:
    supervisor = Supervisor(store, fork_watchdog(store))
    Progress(pid=os.getpid()).send()
    state_store = StateStore(store)
    this_pass = Pass(args, lock.lane, state_store, supervisor)
    alerts = this_pass.run()
    store.unlock(lock)
    due = _due_times(args, state_store, this_pass.requests)
    Progress(ended=True, error=this_pass.error or due.error, due=due).send()
    if alerts:
        from webcron.runner.notify import deliver

        with suppress(StoreError):
            deliver(alerts, state_store, supervisor, this_pass.alert_timeout)
            state_store.compact()


def _due_times(args: RunnerArgs, state_store: StateStore, requests: RequestState) -> DueTimes:
    state = state_store.state
    is_synced = TasksFile(Path(args.tasks)).is_synced(state) and is_checked(state, os.environ)
    return due_times(state, requests, args.host_problems, is_synced, time.time())
