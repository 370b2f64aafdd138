"""The runner's entry point: take over a lane's lock, run its pass, and send the alerts."""

import os
import signal
import sys
from contextlib import suppress

import msgspec

from webcron.alerts.sender import Sender
from webcron.attempt.supervisor import Supervisor
from webcron.attempt.watchdog import fork_watchdog
from webcron.runner.lane_pass import Pass
from webcron.runner.protocol import PROTOCOL, Progress, RunnerArgs
from webcron.store import Lock, Store, StoreError, is_database, open_store
from webcron.store.machine_folder import signal_change
from webcron.store.request_state import end_launch
from webcron.store.state import StateStore

RESTART_NEEDED = "webcron was upgraded while this server was running: restart the server."


def main(argument: str) -> None:
    # Web servers block and ignore signals, and a child inherits both.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fields = msgspec.json.decode(argument)
    with open_store(os.environ["WEBCRON_STORE"]) as store:
        if fields.get("protocol") == PROTOCOL:
            _run(msgspec.convert(fields, RunnerArgs), store)
        else:
            with suppress(ValueError):  # A lease that can't be read expires by itself.
                store.adopt(msgspec.convert(fields.get("lock"), Lock))
            store.close()
            Progress(over=True, error=RESTART_NEEDED).send()
    sys.stderr.flush()
    os._exit(0)  # Skips the interpreter's slow shutdown, because a hit may be waiting.


def _run(args: RunnerArgs, store: Store) -> None:
    lock = store.adopt(args.lock)
    try:
        state_store = StateStore(store)  # Before the fork, so that the watchdog shares its imports.
        if state_store.state.meta.restore:  # Its caller read the state before the restore.
            from webcron.backup.restore import finish_restore

            finish_restore(store)
            state_store.refresh()
        supervisor = Supervisor(store, fork_watchdog(store))
        Progress(pid=os.getpid()).send()
        run_pass(args, state_store, supervisor)
    except (StoreError, OSError) as error:
        message = f"The runner can't work: {error}." if isinstance(error, OSError) else str(error)
        with suppress(StoreError):
            if lock in store.locks:
                end_launch(store, lock.lane, message)
        store.close()
        Progress(over=True, error=message).send()


def run_pass(args: RunnerArgs, state_store: StateStore, supervisor: Supervisor) -> None:
    store, sender = state_store.store, Sender(state_store, args.caller)
    this_pass = Pass(args, state_store, supervisor, sender)
    this_pass.run()
    end_launch(store, args.lock.lane, this_pass.error, this_pass.served)
    alerts = sender.claim()
    sender.end_gathering()
    state_store.compact()
    store.unlock(store.locks[0])
    if store.has_queue() and not is_database(location := os.environ["WEBCRON_STORE"]):
        signal_change(location)  # Queued runs leave state.json as it was.
    # After the unlock, so that it sees the work of everyone who found the lane busy.
    this_pass.leave_rest_to_waker()
    Progress(over=True, error=this_pass.error).send()
    sender.deliver(alerts, supervisor)
    with suppress(StoreError):
        store.restrict_access()
