"""The idle processes of tasks with "reuse_process". They end with the pass."""

from typing import NamedTuple

import msgspec

from webcron.attempt.messages import Answer
from webcron.attempt.process_group import ProcessGroup
from webcron.attempt.supervisor import Supervisor
from webcron.core.task import Task

MAX_IDLE = 4  # Each holds a loaded app.
ATEXIT_TIMEOUT = 4  # For a function's exit handlers. Sentry's takes up to 2 seconds.


class Origin(NamedTuple):
    """What a process began with, or what a run needs of one."""

    task: Task
    django_settings: str
    serial: int  # A place in the queue's order.
    time: float

    def suits(self, run: "Origin") -> bool:
        """Whether the run was there before this process, which so has code at least as new."""
        return self[:2] == run[:2] and run.serial <= self.serial and run.time <= self.time


class IdleProcesses:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._idle: dict[str, tuple[Origin, ProcessGroup]] = {}

    def take(self, task_id: str, run: Origin) -> tuple[Origin, ProcessGroup] | None:
        found = self._idle.pop(task_id, None)
        if found and (not found[0].suits(run) or found[1].leader_ended()):
            self._end(found[1])
            return None
        return found

    def keep(self, task_id: str, origin: Origin, group: ProcessGroup) -> None:
        self._idle[task_id] = origin, group
        if len(self._idle) > MAX_IDLE:
            self._end(self._idle.pop(next(iter(self._idle)))[1])

    def end_all(self) -> None:
        while self._idle:
            self._end(self._idle.popitem()[1][1])

    def _end(self, group: ProcessGroup) -> None:
        no_job = msgspec.json.encode(Answer())
        self._supervisor.resume(group, no_job, ATEXIT_TIMEOUT, lambda *_: no_job)
