"""The idle processes of tasks with "reuse_process". They end with the pass."""

import msgspec

from webcron.attempt.messages import Answer
from webcron.attempt.process_group import ProcessGroup
from webcron.attempt.supervisor import Supervisor
from webcron.core.state import TaskState
from webcron.core.task import Task

MAX_IDLE = 4  # Each holds a loaded app.
ATEXIT_TIMEOUT = 4  # For a function's exit handlers. Sentry's takes up to 2 seconds.


class IdleProcesses:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._idle: dict[str, tuple[Task, ProcessGroup]] = {}

    def take(self, record: TaskState) -> ProcessGroup | None:
        """None unless the task has a live process that began with its present definition."""
        task, group = self._idle.pop(record.id, (None, None))
        if group and (task != record.task or group.leader_ended()):
            self._end(group)
            return None
        return group

    def keep(self, record: TaskState, group: ProcessGroup) -> None:
        self._idle[record.id] = record.task, group
        if len(self._idle) > MAX_IDLE:
            self._end(self._idle.pop(next(iter(self._idle)))[1])

    def end_all(self) -> None:
        while self._idle:
            self._end(self._idle.popitem()[1][1])

    def _end(self, group: ProcessGroup) -> None:
        no_job = msgspec.json.encode(Answer())
        self._supervisor.resume(group, no_job, ATEXIT_TIMEOUT, lambda *_: no_job)
