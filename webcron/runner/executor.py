"""Running the attempts that a pass has claimed, whether scheduled, manual or queued."""

import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from webcron.attempt.environment import RunEnvironment
from webcron.attempt.lifecycle import Attempt
from webcron.attempt.messages import Job
from webcron.attempt.process_group import ProcessGroup
from webcron.attempt.reuse import IdleProcesses, Origin
from webcron.attempt.supervisor import Supervisor
from webcron.core.attempts import AttemptResult, RunningAttempt
from webcron.core.outcomes import history_entry
from webcron.core.request_state import Caller
from webcron.core.schedules import truncate_to_ms
from webcron.core.state import TaskState
from webcron.queue.models import LEFT_OUT, QueuedRun, is_large
from webcron.runner.recorder import Recorder
from webcron.store.request_state import end_launch
from webcron.store.state import StateStore
from webcron.text import quoted


class Executor:
    def __init__(
        self, caller: Caller, state_store: StateStore, supervisor: Supervisor, recorder: Recorder
    ) -> None:
        self._caller, self._supervisor, self._recorder = caller, supervisor, recorder
        self._state_store, self._store = state_store, state_store.store
        self._environment: RunEnvironment | None = None
        self.on_heartbeat: Callable[[], None] = lambda: None
        self.idle_processes = IdleProcesses(supervisor)
        self.attempts = 0
        self.unstartable: set[str] = set()  # Task ids.
        self.error: str | None = None

    def run(
        self, record: TaskState, claim: RunningAttempt, run: QueuedRun | None = None
    ) -> AttemptResult:
        caller, state = self._caller, self._state_store.state
        if not self.attempts:
            end_launch(self._store, claim.lane)
        self.attempts += 1
        # A pause or an edit during this pass can bring in a newer file, with other secrets.
        if self._environment is None or self._environment.options != state.options:
            self.idle_processes.end_all()
            self._environment = RunEnvironment(
                caller.tasks, state.options, background=caller.background
            )
        record = state.by_id(record.id) or record
        job = Job(claim, state.last_run(record).success, run.args if run else None, {})
        job = replace(job, django_settings=run.django_settings if run else "")
        attempt = Attempt(record, self._environment, self._store, state.meta.store_id, job)

        def on_heartbeat(group: ProcessGroup) -> None:
            attempt.exchange_with_store(group, self._store)
            self.on_heartbeat()

        self._supervisor.on_heartbeat = on_heartbeat
        if run:  # SQLite is closed for each fork. Reopening it now costs the next run no time.
            self._supervisor.after_fork = self._store.keep_queue_open
        result = self._run_in_process(attempt, record, claim, run)
        self._supervisor.after_fork = lambda: None
        self._supervisor.on_heartbeat = lambda _: None
        value, mask = result.value, self._environment.mask
        # The history recovers a result if the runner dies, but keeps no large value and no secret.
        if run and value and (is_large(value) or mask.in_json(value) != value):
            self._store.open_queue().save_value(run, value)
            result = replace(result, value=LEFT_OUT)
        if not result.never_began:
            self._recorder.add(record.id, history_entry(record.task.name, claim, result, run))
        else:
            self.unstartable.add(record.id)
            if os.path.exists(caller.deploy.path):  # Otherwise a deploy has removed this folder.
                name = quoted(record.task.name)
                self.error = f"Task {name} could not start, and keeps its slot: {result.message}."
        return result

    def _run_in_process(
        self, attempt: Attempt, record: TaskState, claim: RunningAttempt, run: QueuedRun | None
    ) -> AttemptResult:
        """Run the attempt in its task's idle process if that suits it, or else in a new one."""
        if not record.task.reuse_process:
            return attempt.run(self._supervisor)
        needed = Origin(record.task, "", 0, claim.slot)
        if run:
            needed = Origin(record.task, run.django_settings, run.serial, 0)
        if idle := self.idle_processes.take(record.id, needed):
            origin, attempt.group = idle
        else:
            serial = self._store.open_queue().last_serial() if run else 0
            origin = needed._replace(serial=serial, time=claim.started)
        result = attempt.run(self._supervisor)
        if attempt.group and attempt.group.is_idle:
            self.idle_processes.keep(record.id, origin, attempt.group)
        return result


def current_time() -> float:
    return truncate_to_ms(time.time())
