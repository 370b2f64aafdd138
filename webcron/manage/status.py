"""The status that /health, the command line and the dashboard all show."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from webcron.alerts.url_check import check_notify
from webcron.attempt.diagnosis import command_warnings
from webcron.attempt.environment import masker_for
from webcron.core import chains, health
from webcron.core.attempts import HistoryEntry
from webcron.core.due import gap_end, next_due, next_queued_start, requested_at
from webcron.core.problems import Problem
from webcron.core.request_state import RequestState
from webcron.core.state import State, TaskState
from webcron.core.upkeep import run_upkeep
from webcron.dispatch.dispatcher import MAX_WAIT
from webcron.manage import history
from webcron.queue.models import QueuedRun
from webcron.secrets import Masker, variables
from webcron.settings import Settings
from webcron.settings.environment import read_environment
from webcron.settings.hosts import deploy_link_above
from webcron.settings.mistakes import setting_mistakes
from webcron.store import StoreError, running_attempt
from webcron.store.machine_folder import local_folder
from webcron.store.request_state import read_request_state
from webcron.store.state import StateStore
from webcron.tasks_file import TasksFile
from webcron.text import format_duration, format_relative, quoted

PROXY_WARNING_SECONDS = 86400
_SETUP_CAUSES = ("store", "runner", "file", "two files", "notify", "host", "queue")


class Status:
    """The state as the next hit will find it, with the present tasks file. Writes nothing."""

    def __init__(self, settings: Settings) -> None:
        self.settings = self._settings = settings
        self.now = time.time()
        self.state, self.requests = State(), RequestState()
        self._environment = read_environment(settings.env_file)
        self.store_error: str | None = None
        self._live_output: dict[str, str] = {}
        errors = [self._environment.error]
        try:
            with settings.open_store() as store:
                self.requests, self.state = read_request_state(store), StateStore(store).state
                for record, attempt in self.state.all_running():
                    self._live_output[record.id] = running_attempt.read_output(store, attempt)
                try:
                    store.check_writable()
                except StoreError as error:
                    errors.append(str(error))
        except StoreError as error:
            self.store_error = str(error)
        run_upkeep(self.state, self.now)
        TasksFile(settings.tasks).sync(self.state, self.now)
        check_notify(self.state, self._environment.variables)
        host_problems = settings.host_problems(self.requests.document_root)
        found = health.assess(self.state, self.requests, host_problems, self.now)
        if self.store_error:  # Then nothing is known about hits and runs.
            found = [problem for problem in found if problem.cause in _SETUP_CAUSES]
        found[:0] = [Problem("store", error) for error in (self.store_error, *errors) if error]
        self.current = [problem for problem in found if problem.since <= self.now]

    @property
    def tasks(self) -> dict[str, TaskState]:
        return {name: record for name, record in self.state.tasks.items() if not record.is_removed}

    @cached_property
    def mask(self) -> Masker:
        """For arguments and values, which are stored as they are."""
        return masker_for(self.state.options, self._environment.variables, self.settings.store)

    @cached_property
    def _causes(self) -> dict[str | None, set[str]]:
        causes = defaultdict(set)
        for problem in self.current:
            causes[problem.task].add(problem.cause)
        return causes

    def condition(self, record: TaskState) -> str:
        return health.condition(self.state, record, self._causes[record.task.name], self.now)

    def live_output(self, record: TaskState) -> str | None:
        """What it has printed so far, or None unless it is running."""
        is_live = health.is_live(self.state.running(record), self.now)
        return self._live_output.get(record.id) if is_live else None

    def waits_for(self, record: TaskState) -> TaskState | None:
        """The task that has to end before this one can start."""
        in_lane = (
            other
            for other, attempt in self.state.all_running()
            if attempt.lane == record.task.lane and health.is_live(attempt, self.now)
        )
        return chains.blocker(self.state, record, self.now) or next(in_lane, None)

    def why_waiting(self, run: QueuedRun) -> str:
        """What keeps a waiting run from starting. Empty if only its time has yet to come."""
        record = self.state.by_id(run.task)
        if record is None or record.is_removed:
            return "its task is deleted: undelete it, or cancel this run"
        other = self.waits_for(record)
        for reason, applies in {
            "the tasks file is missing": self.state.file_error,
            "its task has a mistake in the tasks file": record.definition.broken,
            "its task is paused": record.position.paused,
            "its task is disabled": not record.task.enabled,
            "": run.due > self.now,
            f"it waits for {quoted(other.task.name if other else '')} to end": other,
            'it waits for its task\'s "min_gap"': gap_end(self.state, record) > self.now,
        }.items():
            if applies:
                return reason
        return "it starts when the runs before it have ended, or at the next hit"

    def last_hit_in_words(self) -> str:
        """When the last hit came. Not every hit is recorded, so a recent time is approximate."""
        if not (last_hit := self.requests.last_hit):
            return "never"
        minutes = max(2, math.ceil((self.now - last_hit) / 60))
        if minutes <= (20 if self._settings.in_database else 2):
            return f"within the last {minutes} minutes"
        return f"about {format_relative(last_hit, self.now)}"

    def history(self, records: list[TaskState], limit: int | None = None) -> list[HistoryEntry]:
        return history.entries(self, records, limit)

    def all_history(self) -> Iterator[HistoryEntry]:
        return history.all_entries(self)

    def next_run(self, record: TaskState) -> float | None:
        """When it next starts: on its schedule, from the queue, or by request."""
        times = [next_due(self.state, record), next_queued_start(self.state, record)]
        times.append(requested_at(record))
        if record.position.paused_until and record.task.enabled:
            times += record.upcoming_slots(self.now, 1)
        return min((time for time in times if time is not None), default=None)

    def problems(self, *, setup_only: bool = False, with_output: bool = True) -> list[str]:
        """`setup_only` leaves out what depends on hits and runs."""
        found = [
            p for p in health.summarized(self.current) if p.cause in _SETUP_CAUSES or not setup_only
        ]
        texts = (p.text if with_output else p.message for p in found if p.level == "problem")
        return list(dict.fromkeys(texts))

    def warnings(self) -> list[str]:
        return [warning.text for warning in self.find_warnings()]

    def find_warnings(self) -> Iterator[Problem]:
        for text in self._environment_warnings():
            yield Problem("host", text, level="warning")
        for text in self._option_warnings():
            yield Problem("file", text, level="warning", in_settings=True)
        yield from (problem for problem in self.current if problem.level == "warning")
        for name, record in self.tasks.items():
            if record.task.command and not record.definition.broken:
                for text in command_warnings(record.task, str(self._settings.tasks.parent)):
                    message = f'Task {quoted(name)}, key "command": {text}'
                    yield Problem("file", message, name, level="warning")

    def _is_frequent(self, record: TaskState) -> bool:
        slots = record.upcoming_slots(self.now, 30) if record.is_active else []
        return len(slots) == 30 and slots[-1] - slots[0] <= 29 * 600

    def _environment_warnings(self) -> Iterator[str]:
        settings, options = self._settings, self.state.options
        yield from self._environment.warnings
        yield from setting_mistakes(self._environment)
        if settings.has_empty_store_setting and not settings.errors:
            yield "WEBCRON_STORE is empty, so .webcron/ is used: give it a value, or remove it."
        is_folder = settings.store and not settings.in_database
        if link := is_folder and deploy_link_above(Path(settings.store), settings.tasks):
            yield (
                f"The store is inside {link}, which is a link. A deploy that moves the link starts "
                "a fresh store, and finished tasks run again. Set WEBCRON_STORE to a folder "
                "outside the deploys."
            )
        for name in options.variables:
            if name not in self._environment.variables and name not in variables(options.notify):
                yield (
                    f"${{{name}}} is not set, so what uses it will fail: add it to the "
                    "environment or .env."
                )
        if ".neon.tech" in settings.store and any(map(self._is_frequent, self.tasks.values())):
            yield (
                "A task that runs every 10 minutes or more often keeps this Neon database awake. "
                "On the free plan, that can use up the month's hours, and then nothing runs."
            )
        if not settings.proxies and self.now - self.requests.proxy_seen < PROXY_WARNING_SECONDS:
            yield (
                "Requests come through a proxy, so all visitors look like one address: "
                "set WEBCRON_PROXIES to the number of proxies in front."
            )

    def _option_warnings(self) -> Iterator[str]:
        settings, options = self._settings, self.state.options
        for name, record in self.tasks.items():
            if not settings.background and record.task.timeout > options.budget:
                yield (
                    f'Task {quoted(name)}, key "timeout": it is cut to the budget of '
                    f"{format_duration(options.budget)}, because background is off."
                )
        if options.stay_awake and not settings.background:
            yield '"stay_awake" does nothing here, because background is off: remove it.'
        elif options.stay_awake and settings.in_database:
            try:
                local_folder(settings.store)
            except OSError as error:
                yield f'"stay_awake" does nothing, because of {error.filename}: {error.strerror}.'
        if not settings.background and options.budget > MAX_WAIT:
            yield (
                f'With background off, a "budget" above {MAX_WAIT}s can outlast the timeout of '
                "monitors and servers: lower it."
            )
