"""When a runner's alerts are sent: at the end of its pass, or beside it if the pass goes on."""

import math
import os
import select
import time
from contextlib import suppress

from webcron.alerts import rules as alert_rules
from webcron.alerts.models import Alert
from webcron.alerts.url_check import check_notify, is_checked, url_checksums
from webcron.attempt.environment import current_variables
from webcron.attempt.supervisor import KILL_DELAY, Supervisor
from webcron.core import health, lanes
from webcron.core.forecast import forecast
from webcron.core.request_state import Caller
from webcron.core.state import State
from webcron.core.task import UPKEEP_LANE
from webcron.store import StoreError
from webcron.store.request_state import read_request_state
from webcron.store.state import StateStore

TIMEOUT, FOREGROUND_TIMEOUT, MIN_TIMEOUT = 20, 8, 2.5
REPLY_MARGIN = 3.5  # With background off, alerts end this long after the budget at the latest.
GATHER_DELAYS = (4, 15, 60)  # For more failures to join the first, second and later messages.


class Sender:
    def __init__(self, state_store: StateStore, caller: Caller) -> None:
        self._state_store, self._store, self._caller = state_store, state_store.store, caller
        self._hit_at, self._background = caller.called_at, caller.background
        self._delays = iter(GATHER_DELAYS)
        self._gathering_until = 0.0
        self._note_new_urls()
        self.has_work = self._is_alert_due()  # It may not be queued yet.
        self._pass_pipes: list[int] = []  # Closing them tells the helpers that the pass is over.

    def _note_new_urls(self) -> None:
        """Before any task fails, since no alert is queued while a site has no destination."""
        own = set(url_checksums(os.environ))

        def note(state: State) -> None:
            state.meta.notify_checksums = sorted(own.union(state.meta.notify_checksums))

        if not own.issubset(self._state_store.state.meta.notify_checksums):
            self._state_store.update(note)

    def _is_alert_due(self) -> bool:
        state, now = self._state_store.state, time.time()
        if not (state.has_destinations or any(one.task.notify for one in state.tasks.values())):
            return False
        due = forecast(state, read_request_state(self._store), state.meta.host_problems, now)
        return due.work_at.get(UPKEEP_LANE, math.inf) <= now or not is_checked(state, os.environ)

    def _deadline(self) -> float:
        reply_by = self._hit_at + self._state_store.state.options.budget + REPLY_MARGIN
        return math.inf if self._background else reply_by

    def claim(self) -> list[Alert]:
        """Queue what is due, and return the alerts that this process is to deliver."""
        requests = read_request_state(self._store)

        def edit(state: State) -> list[Alert]:
            # A shell may lack the variables that the server has.
            if lanes.serves(self._caller, requests.hit):
                check_notify(state, current_variables(self._caller))
            now = time.time()
            if self._store.has_queue():
                from webcron.queue.health import add_due_alerts

                add_due_alerts(state, now)
            alert_rules.add_due(
                state, health.assess(state, requests, state.meta.host_problems, now), now
            )
            has_time = self._deadline() - now >= MIN_TIMEOUT
            return alert_rules.claim_due(state, now, TIMEOUT + KILL_DELAY) if has_time else []

        return self._state_store.update(edit)

    def deliver(self, due: list[Alert], supervisor: Supervisor) -> None:
        if due:
            from webcron.alerts.delivery import deliver
            from webcron.alerts.routes import route

            limit = time.time() + (TIMEOUT if self._background else FOREGROUND_TIMEOUT)
            with suppress(StoreError):
                targets = route(self._state_store.state, due, current_variables(self._caller))
                deliver(due, targets, self._state_store, supervisor, min(limit, self._deadline()))
                self._state_store.compact()

    def send_beside_pass(self, supervisor: Supervisor) -> None:
        """Call before each task. If an alert waits, a forked helper sends it meanwhile."""
        now, queue = time.time(), self._state_store.state.alerts
        waiting = [alert for alert in queue if alert.try_at <= now]
        if not (waiting or self.has_work) or now < self._gathering_until:
            return
        self.has_work = False
        self._state_store.flush()  # Or the helper would inherit the change, and save it too.
        is_left_over = any(alert.created < self._hit_at for alert in waiting)
        delay = 0 if is_left_over else next(self._delays, GATHER_DELAYS[-1])
        self._gathering_until = now + max(delay, 1)
        pass_ended, pass_pipe = os.pipe()
        helper_ended, helper_pipe = os.pipe()
        self._pass_pipes.append(pass_pipe)
        with suppress(OSError):  # With no helper, they go out at the end of the pass.
            if os.fork() == 0:
                try:
                    self._run_helper(supervisor, pass_ended, delay)
                finally:
                    os._exit(0)
        os.close(pass_ended)
        os.close(helper_pipe)
        # An alert that the last hit had no time for goes first.
        if is_left_over and not self._background and not all(a.error for a in waiting):
            select.select([helper_ended], [], [], MIN_TIMEOUT)
        os.close(helper_ended)

    def _run_helper(self, supervisor: Supervisor, pass_ended: int, delay: float) -> None:
        self.end_gathering()
        supervisor.close()
        self._store.disconnect(after_fork=True)
        for lock in list(self._store.locks):
            self._store.disown(lock)
        own_supervisor = Supervisor(self._store)
        select.select([pass_ended], [], [], delay)
        self._state_store.refresh()
        due = self.claim()
        self._store.disconnect()
        self.deliver(due, own_supervisor)
        self._store.close()

    def end_gathering(self) -> None:
        while self._pass_pipes:
            os.close(self._pass_pipes.pop())
