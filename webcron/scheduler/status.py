"""How things stand: the one view that /health, the command line and the dashboard read."""

import time

from webcron.core import health, reconcile, scheduling
from webcron.core.models import RequestState, State, TaskState
from webcron.core.text import format_duration, plural, quoted
from webcron.scheduler.dispatch import MAX_WAIT
from webcron.settings import Settings
from webcron.settings.environment import read_environment
from webcron.store import Store, StoreError, open_store
from webcron.store.requeststate import read_request_state
from webcron.store.state import StateStore, checksum
from webcron.tasksfile import TasksFile

PROXY_REMEMBERED = 86400


def open_configured_store(settings: Settings) -> Store:
    if settings.errors:
        raise StoreError(" ".join(settings.errors))
    return open_store(settings.store)


class Status:
    """The state as the next hit will find it, with the present tasks file. Writes nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.now = settings, time.time()
        self.state, self.notes = State(), RequestState()
        self.store_error: str | None = None
        trouble = []
        try:
            with open_configured_store(settings) as store:
                self.notes, state_store = read_request_state(store), StateStore.read(store)
            self.state = state_store.state
            if self.notes.launch_error and self.notes.launched_on == checksum(state_store.raw):
                trouble = [self.notes.launch_error]
        except StoreError as error:
            self.store_error = str(error)
            trouble = [self.store_error]
        reconcile.tidy(self.state, self.now)
        TasksFile(settings.tasks).apply_to(self.state, self.now)
        host = settings.host_problems(self.notes.document_root)
        self.setup_problems = list(dict.fromkeys(trouble + self.state.meta.problems + host))

    @property
    def records(self) -> dict[str, TaskState]:
        return {name: one for name, one in self.state.records.items() if one.removed is None}

    def problems(self) -> list[str]:
        if self.store_error:
            return self.setup_problems
        return health.verdict(self.state, self.setup_problems, self.notes.last_hit, self.now)

    def warnings(self) -> list[str]:
        settings, budget = self._settings, self.state.options.budget
        variables, lines = read_environment(settings.env_file)
        lines += self.state.meta.warnings
        lines += [
            f"${{{name}}} is not set, so what uses it will fail: add it to the environment or .env."
            for name in self.state.options.variables
            if name not in variables
        ]
        if not settings.background:
            lines += [
                f'Task {quoted(name)}, key "timeout": it is cut to the budget of '
                f"{format_duration(budget)}, because background is off."
                for name, record in self.records.items()
                if scheduling.time_limit(record.task, budget, False) < record.task.timeout
            ]
            if budget > MAX_WAIT:
                lines.append(
                    f'With background off, a "budget" above {MAX_WAIT}s can outlast the '
                    "timeout of pingers and servers: lower it."
                )
        if not settings.proxies and self.now - self.notes.proxy_seen < PROXY_REMEMBERED:
            lines.append(
                "Requests come through a proxy, so all visitors look like one address: "
                "set WEBCRON_PROXIES to the number of proxies in front."
            )
        if stuck := [alert for alert in self.state.alerts if alert.error]:
            lines.append(f"{plural(len(stuck), 'alert')} not delivered yet. {stuck[-1].error}.")
        return lines
