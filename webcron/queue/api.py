"""The queue's functions for an app's own code. In a test run they use a queue in memory."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from webcron.api import Result, due_time
from webcron.core.health import is_live
from webcron.core.hit_gaps import MAX_STAY_AWAKE
from webcron.core.outcomes import INTERRUPTED
from webcron.core.state import State, TaskState
from webcron.core.task import Task
from webcron.dispatch.dispatcher import dispatcher_for
from webcron.dispatch.idle_cache import DATABASE_CACHE_SECONDS, FileSignature, file_signature
from webcron.manage.control import NoSuchTask, announce_change, find_task
from webcron.queue import health as queue_health
from webcron.queue.manage import cancel_runs, start_queued_runs
from webcron.queue.models import QueuedRun, QueueSummary, size_of
from webcron.queue.table import KEEP_CLOSED_FOR, OPEN_STATES, Queue, RunFilter
from webcron.settings import Settings, TasksPath
from webcron.store.state import StateStore
from webcron.store.user_state import check_json
from webcron.tasks_file import TasksFile
from webcron.text import one_line, quoted
from webcron.zones import time_zone

MAX_ARGS_SIZE = 1024 * 1024
MAX_COMMAND_ARGS_SIZE = 16 * 1024  # They travel in its environment.
MAX_KEY_LENGTH = 200
MAX_PRIORITY = 100
T = TypeVar("T")
STATE_CACHE_SECONDS = 10  # A restore changes the tasks' ids, and may leave the tasks file as it is.

memory_queues: dict[str, Queue] = {}  # By the path of the tasks file.


def enqueue(
    name: str,
    args: Any = None,
    *,
    after: str | float | timedelta | None = None,
    at: datetime | None = None,
    key: str | None = None,
    priority: int = 0,
    tasks: TasksPath = None,
) -> str:
    """Queue one run of a task: now, `after` a duration, or `at` a time. Returns its key.

    The task's waiting run with the same `key` is replaced. A naive `at` is in the task's zone.
    Raises ValueError for a wrong call or a full queue, and StoreError if the store is down.
    """
    queue = AppQueue.of(tasks)
    queue.add(run := queue.new_run(name, args, after, at, key, priority))
    return run.key


def cancel(key: str, *, name: str | None = None, tasks: TasksPath = None) -> bool:
    """Cancel the runs with this key, or only those of the task `name`.

    A running one goes on, and gets no retry. Returns whether any was still waiting.
    """
    return "waiting" in AppQueue.of(tasks).cancel(key, name)


def get_result(key: str, *, name: str | None = None, tasks: TasksPath = None) -> Result | None:
    """The newest run with this key, or the newest of the task `name`."""
    queue = AppQueue.of(tasks)
    run = queue.find(key, name)
    return result_of(run, queue.known_state()) if run else None


class AppQueue:
    def __init__(self, settings: Settings, *, in_memory: bool = False) -> None:
        self.settings, self._in_memory = settings, in_memory

    @classmethod
    def of(cls, tasks: TasksPath) -> Self:
        settings = dispatcher_for(tasks).settings
        return cls(settings, in_memory=settings.is_testing())

    def known_state(self) -> State:
        """The state with the present tasks file. It is cached, so use only its definitions."""
        if not self._in_memory:
            signature = file_signature(str(self.settings.tasks))
            state = _stored_state(self.settings, signature, time.monotonic() // STATE_CACHE_SECONDS)
            if not state.meta.store_id:  # The ids change when the store is created.
                _stored_state.cache_clear()
            return state
        TasksFile(self.settings.tasks).sync(state := State(), time.time())
        return state

    def task(self, name: str, *, removed_too: bool = False) -> TaskState:
        record = self.known_state().tasks.get(name)
        if record and not record.is_removed:
            return record
        _stored_state.cache_clear()  # An edit may keep the file's signature.
        try:
            return find_task(self.known_state(), str(name), removed_too=removed_too)
        except NoSuchTask as error:
            raise ValueError(str(error)) from None

    def new_run(
        self,
        name: str,
        args: Any,
        after: str | float | timedelta | None,
        at: datetime | None,
        key: str | None,
        priority: int,
    ) -> QueuedRun:
        """Checks the call, and saves nothing."""
        key = os.urandom(12).hex() if key is None else str(key)
        if not _is_valid_key(key):
            raise ValueError(f"The key needs 1 to {MAX_KEY_LENGTH} characters, on one line.")
        if type(priority) is bool or not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
            raise ValueError(
                f"The priority is a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}."
            )
        record, now = self.task(name), time.time()
        task, due = record.task, due_time(after, at, record.task.timezone, now)
        run = QueuedRun(0, key, record.id, _encode_args(args, task), due, due, now)
        return replace(run, priority=int(priority), lane=task.lane, task_name=task.name)

    def add(self, run: QueuedRun) -> None:
        if self._in_memory:
            return _add(self._memory_queue(), run)
        with self.settings.open_store() as store:
            _add(store.open_queue(), run)
            if run.due <= time.time():
                return start_queued_runs(self.settings, store, [run.lane])
        # Before any later time, each worker and the waker read the store again anyway.
        if run.due < time.time() + DATABASE_CACHE_SECONDS + MAX_STAY_AWAKE + 60:
            announce_change(self.settings)
        return None

    def cancel(self, key: str, name: str | None) -> Counter[str]:
        which = self._filter(key, name, OPEN_STATES)
        if not self._in_memory:
            return cancel_runs(self.settings, which).counts if which else Counter()
        return self._memory_queue().cancel(which, time.time(), "") if which else Counter()

    def find(self, key: str, name: str | None) -> QueuedRun | None:
        if (which := self._filter(key, name, ())) is None:
            return None
        run = self._read(lambda queue: queue.newest(which))
        is_closed = run and run.state not in OPEN_STATES
        return None if run and is_closed and run.ended < time.time() - KEEP_CLOSED_FOR else run

    def _filter(self, key: str, name: str | None, states: Sequence[str]) -> RunFilter | None:
        record = None if name is None else self.task(name, removed_too=True)
        if not _is_valid_key(str(key)):
            return None
        if record is None:
            return RunFilter(states, key=str(key))
        state = self.known_state().copy()
        state.queue = QueueSummary(names=self._read(Queue.names) or {})
        unadopted = [old for old, owner in state.unadopted_runs().items() if owner.id == record.id]
        return RunFilter(states, record.id, str(key), unadopted=unadopted)

    def _read(self, read: Callable[[Queue], T]) -> T | None:
        """Return None if no run was ever queued."""
        if self._in_memory:
            return read(self._memory_queue())
        with self.settings.open_store() as store:
            return read(store.open_queue()) if store.has_queue() else None

    def _memory_queue(self) -> Queue:
        from webcron.queue.memory import MemoryDatabase  # SQLite is optional with PostgreSQL.

        path = str(self.settings.tasks)
        return memory_queues.get(path) or memory_queues.setdefault(path, Queue(MemoryDatabase()))


def _is_valid_key(key: str) -> bool:
    return 0 < len(key) <= MAX_KEY_LENGTH and one_line(key) == key


def _add(queue: Queue, run: QueuedRun) -> None:
    if queue.add(run):
        return
    if queue.bytes() + size_of(run.args) > queue_health.MAX_BYTES:
        raise ValueError(
            f"The queue is full: its runs' arguments may have {queue_health.MAX_BYTES // 2**20} MB "
            "in all. Cancel some waiting or failed runs, or wait."
        )
    limit = f"{queue_health.MAX_RUNS:,}"
    raise ValueError(f"The queue is full, with {limit} runs. Cancel some, or wait.")


@lru_cache(maxsize=8)
def _stored_state(settings: Settings, _signature: FileSignature, _period: float) -> State:
    """Read the store too, because it has the last good tasks while the file is broken."""
    with settings.open_store() as store:
        state = StateStore(store).state
    TasksFile(settings.tasks).sync(state, time.time())
    return state


def _encode_args(args: Any, task: Task) -> str:
    if task.url and args not in (None, {}):
        raise ValueError(f"{quoted(task.name)} requests a URL, so it takes no arguments.")
    if task.call and not isinstance(args, dict | None):
        raise ValueError(f"{quoted(task.name)} calls a function, so its arguments must be a dict.")
    try:
        text = check_json({} if args is None else args)
    except ValueError as error:
        raise ValueError(f"The arguments are not JSON: {error}.") from None
    if (size := size_of(text)) > (MAX_ARGS_SIZE if task.call else MAX_COMMAND_ARGS_SIZE):
        limit = "1 MB" if task.call else "16 KB for a command"
        raise ValueError(f"The arguments are {size:,} bytes, and the limit is {limit}: pass an id.")
    return text


def result_of(run: QueuedRun, state: State) -> Result:
    record, errors = state.owner(run.task, [run.task_name or run.task]), run.error_list
    zone = time_zone(record.task.timezone if record else state.options.timezone)
    run_state, ended = run.state, run.ended or run.failed_at
    error = run.with_excerpt(run.message)
    has_further_attempt = run.state in ("running", "done") or run.outcome == "stopped"
    # Its runner has died, and no pass has come since to record that.
    if run.state == "running" and not is_live(run.running_attempt, time.time()):
        has_retry = record and run.attempt <= record.task.retries
        run_state = "cancelled" if run.no_retry else "waiting" if has_retry else "failed"
        error, ended = INTERRUPTED.message, run.deadline

    def moment(time: float) -> datetime:
        return datetime.fromtimestamp(time, zone)

    return Result(
        key=run.key,
        task=record.task.name if record else run.task_name or state.name_for_id(run.task),
        args=json.loads(run.args),
        state=run_state,
        value=json.loads(run.value or "null") if run.state == "done" else None,
        error=(run_state != "done" and error) or None,
        attempts=max(len(errors) + has_further_attempt, run.attempt * (run.state == "failed")),
        priority=run.priority,
        queued_at=moment(run.queued_at),
        due=moment(run.due),
        started=moment(run.started) if run.started else None,
        finished=moment(ended) if ended and run_state not in ("waiting", "running") else None,
    )
