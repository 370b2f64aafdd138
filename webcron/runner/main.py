"""The runner's life: take over the lock, run the pass, free the lock, deliver alerts."""

import os
import signal
import sys
from contextlib import suppress

import msgspec

from webcron.runner import watchdog
from webcron.runner.loop import Pass
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.runner.supervisor import Supervisor
from webcron.store import StoreError, open_store


def report(progress: Progress) -> None:
    # The hit may have stopped listening.
    with suppress(OSError):
        os.write(1, msgspec.json.encode(progress) + b"\n")


def main(argument: str) -> None:
    job = msgspec.json.decode(argument, type=RunnerArgs)
    # Web servers block and ignore signals, and both are inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    store = open_store(os.environ["WEBCRON_STORE"])
    store.take_over(job.lock)
    supervisor = Supervisor(store, watchdog.fork_runner(store))
    report(Progress(pid=os.getpid()))
    try:
        this_pass = Pass(job, store, supervisor, report)
        alerts = this_pass.run()
        store.unlock()
    except StoreError as error:
        store.close()
        report(Progress(over=True, error=str(error)))
    else:
        report(Progress(over=True, error=this_pass.error or this_pass.state_store.state.unusable))
        if alerts:
            from webcron.runner.notify import deliver

            with suppress(StoreError):
                deliver(alerts, this_pass.state_store, supervisor, this_pass.alert_seconds)
        store.close()
    sys.stderr.flush()
    os._exit(0)  # Nothing is left to tidy, and a hit may be waiting for this end.
