"""The state: each task's place in its schedule. It is stored, so a new field needs a default."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace

from webcron.alerts.models import Alert, AlertState, QueueAlertState
from webcron.core.attempts import Outcome, RunningAttempt
from webcron.core.problems import Problem
from webcron.core.schedules import Edited, Every, Schedule, Slots, next_slots
from webcron.core.task import MAIN_LANE, Options, Task
from webcron.queue.models import QueueSummary
from webcron.zones import find_zone


class Definition(Struct, frozen=True, omit_defaults=True):
    """What the tasks file says about a task."""

    task: Task  # The last valid version.
    raw_entry: dict[str, Any]  # As written in the file, for undelete.
    broken: bool = False
    removed_at: float | None = None
    id: str = ""  # The key of its history, saved state and queued runs. It never changes.
    former_name: str = ""
    renamed_at: float | None = None  # None until a sync has seen `former_name`.
    deleted_text: tuple[int, str] | None = None  # Its place and text in the file, for undelete.

    def __post_init__(self) -> None:
        if not self.id:  # Formats 1 to 3 left out an id that was equal to the name.
            force_setattr(self, "id", self.task.name)


class Skip(Struct, frozen=True):
    """Slots in a row that did not run, for one cause."""

    cause: str
    first: float
    last: float
    count: int
    days: dict[str, int]
    noted_at: float


class Edit(Struct, frozen=True, omit_defaults=True):
    """How the last edit has moved the task's runs. See `core/edits.py`."""

    period: str
    at: float
    left_out: float | None = None  # The new schedule's last slot that is left out.
    # The old schedule's slots that stay, each with its date in that schedule's zone.
    kept: list[tuple[float, str]] = field(default_factory=list)


class PreviousSchedule(Struct, frozen=True):
    """Where a task stood before its schedule was changed, in case the change is undone."""

    schedule: Schedule
    replaced_at: float
    schedule_since: float
    anchor: float | None
    next_slot: float | None
    dropped_slots: int
    dropped_days: dict[str, int] = field(default_factory=dict)
    skips: list[Skip] = field(default_factory=list)
    edit: Edit | None = None
    zone: str = ""  # Empty before format 4.


class Position(Struct, frozen=True, omit_defaults=True):
    """Where a task stands in its schedule."""

    schedule_since: float  # When webcron first saw the present schedule.
    unseen: bool = False  # No hit has come since the task was added.
    paused: bool = False
    paused_at: float = 0  # The start of its last pause.
    paused_until: float | None = None
    anchor: float | None = None  # The start of an `every` that has no "start" key.
    next_slot: float | None = None  # The first slot that has been neither run nor passed over.
    planned_at: float = 0  # When `next_slot` was computed.
    retry_at: float | None = None
    reschedule_at: float | None = None
    slot: float | None = None  # The slot of the last scheduled attempt, which a retry keeps.
    used: tuple[float, float] | None = None  # The first and last slot used by this schedule.
    used_before: list[tuple[float, float, Schedule]] = field(default_factory=list)
    # The first and last slot of each recent series with none missed. They don't run again after a
    # clock correction. Only for schedules with one slot a day at most.
    run_series: list[tuple[float, float]] = field(default_factory=list)
    last_day: str = ""  # The ISO date of the latest slot that has started, in that slot's zone.
    edit: Edit | None = None
    dropped_slots: int = 0  # The next run stands in for them, and reports them as missed.
    dropped_days: dict[str, int] = field(default_factory=dict)
    skips: list[Skip] = field(default_factory=list)  # Until its next run moves them to the history.
    previous: PreviousSchedule | None = None
    triggers: list[float] = field(default_factory=list)  # For `after`: the slots that are waiting.
    # The triggers that were waiting when its leader started again, until the leader next succeeds.
    held_triggers: list[float] = field(default_factory=list)


class LastRun(Struct, frozen=True, omit_defaults=True):
    """A task's latest scheduled or manual run. `State.last_run` includes queued runs."""

    running: RunningAttempt | None = None
    started: float | None = None
    scheduled_start: float | None = None  # The last start that was not a manual run.
    success: float | None = None  # The start of the last successful attempt.
    failed: float | None = None  # The start of the last failed attempt.
    outcome: Outcome | None = None
    seconds: float = 0
    ended: float = 0
    requested_at: float | None = None  # A manual run was asked for, and has yet to start.
    # What it is to run: the slot that is due, an extra run, or whichever of those applies.
    request: Literal["slot", "extra", "either"] = "either"
    request_token: str = ""  # Of the last press, so that a double click counts once.
    requested_in_shell: bool = False
    in_shell: bool = False  # Its last scheduled or manual attempt had a shell's environment.
    skips: int = 0  # Skipped slots in a row.
    # For each of the last runs: the slots that it missed, and the task that held it up, if any.
    # Runs before the first that had either are left out.
    recent: list[tuple[int, str]] = field(default_factory=list)


class Failure(Struct, frozen=True, omit_defaults=True):
    attempts: int = 0  # Failed attempts in a row. Reset when the retries are used up.
    retry_cause: str = ""  # Of the last of those.
    message: str | None = None  # The cause of a final failure that no success has followed.
    last_line: str = ""  # That the attempt printed, if it says more than `message`.
    excerpt: str = ""  # As in its result.
    alert: AlertState = AlertState()
    queue_alert: QueueAlertState = QueueAlertState()


class TaskState(Struct, frozen=True, omit_defaults=True):
    definition: Definition
    position: Position
    last_run: LastRun = LastRun()
    failure: Failure = Failure()

    @property
    def task(self) -> Task:
        return self.definition.task

    @property
    def id(self) -> str:
        return self.definition.id

    @property
    def claim(self) -> RunningAttempt | None:
        """Its scheduled or manual attempt under way. `State.running` includes queued ones."""
        return self.last_run.running

    @property
    def schedule(self) -> Schedule:
        schedule = self.task.schedule
        if isinstance(schedule, Every) and schedule.start is None:
            return replace(schedule, start=self.position.anchor)
        return schedule

    @property
    def slots(self) -> Slots:
        """The schedule's slots, as the last edit has moved them."""
        if (edit := self.position.edit) is None:
            return self.schedule
        return Edited(self.schedule, edit.left_out or edit.at, [slot for slot, _ in edit.kept])

    @property
    def is_removed(self) -> bool:
        return self.definition.removed_at is not None

    @property
    def is_active(self) -> bool:
        return self.task.enabled and not self.position.paused and not self.is_removed

    @property
    def next_slot(self) -> float | None:
        """None if there is none up to "until"."""
        slot, until = self.position.next_slot, self.task.until
        return None if slot and until and slot > until else slot

    def upcoming_slots(self, moment: float, count: int) -> list[float]:
        moment = max(moment, (self.position.paused_until or 0) - 0.001)
        slots = next_slots(self.slots, moment, count) if self.task.schedule_text else []
        return [slot for slot in slots if slot <= (self.task.until or slot)]

    def with_definition(self, **fields: Any) -> Self:
        return replace(self, definition=replace(self.definition, **fields))

    def with_position(self, **fields: Any) -> Self:
        return replace(self, position=replace(self.position, **fields))

    def with_last_run(self, **fields: Any) -> Self:
        return replace(self, last_run=replace(self.last_run, **fields))

    def with_failure(self, **fields: Any) -> Self:
        return replace(self, failure=replace(self.failure, **fields))


class PendingRestore(Struct, frozen=True):
    """A restore that has replaced the state, but not yet the history, queue and tasks file."""

    began: float
    merges_queue: bool
    goes_back_to: float  # If it undoes an earlier restore: when that began.
    # The tasks file to replace, if any. One that has been edited since then stays.
    file_path: str = ""
    file_digest: str = ""


class Meta(Struct, omit_defaults=True):
    store_id: str = ""  # Random. A restore or a fresh start changes it.
    created: float = 0
    tasks_added: int = 0  # Ever. New ids are derived from it, so no id is used twice.
    copied_at: float = 0  # If it began as a backup of another store: when that backup was made.
    restore: PendingRestore | None = None  # Nothing runs until it is finished.
    options: Options | None = None  # Of the last valid tasks file.
    file_digest: str = ""  # Of the tasks file as last read, valid or not.
    read_by: str = ""  # The version of webcron that read it.
    file_missing: bool = False
    file_problems: list[Problem] = field(default_factory=list)
    earlier_digests: list[str] = field(default_factory=list)
    # The time and the path of each recent sync that brought an earlier content back.
    file_switches: list[tuple[float, str]] = field(default_factory=list)
    file_path: str = ""
    # The names of the tasks that are "after" each task, so that a success searches no others.
    followers: dict[str, list[str]] = field(default_factory=dict)
    notify_digest: str = ""  # Of the "notify" URLs that were last checked.
    notify_checksums: list[str] = field(default_factory=list)  # Of WEBCRON_NOTIFY's URLs.
    notify_problems: list[Problem] = field(default_factory=list)
    host_problems: list[Problem] = field(default_factory=list)  # As the last hit saw them.
    problems_alerted: list[str] = field(default_factory=list)
    problems_alert: AlertState = AlertState()


class State(Struct, dict=True):
    meta: Meta = field(default_factory=Meta)
    tasks: dict[str, TaskState] = field(default_factory=dict)  # By name, in file order.
    alerts: list[Alert] = field(default_factory=list)  # Not delivered yet.
    queue: QueueSummary = QueueSummary()  # Read from the queue's own table, and never written.

    @property
    def options(self) -> Options:
        return self.meta.options or Options()

    @property
    def has_destinations(self) -> bool:
        """Whether the site's own alerts have anywhere to go."""
        return bool(self.options.notify or self.meta.notify_checksums)

    @property
    def file_error(self) -> str | None:
        """Why there is no tasks file to work from, if there is none."""
        if self.meta.file_missing or self.meta.options is None:
            return next((problem.message for problem in self.meta.file_problems), None)
        return None

    def running(self, record: TaskState) -> RunningAttempt | None:
        """Its attempt that is under way, whether scheduled, manual or queued."""
        run = self.queue.running.get(record.id) if self.queue.running else None
        return record.claim or (run.running_attempt if run else None)

    def all_running(self) -> list[tuple[TaskState, RunningAttempt]]:
        return [(one, attempt) for one in self.tasks.values() if (attempt := self.running(one))]

    def last_run(self, record: TaskState) -> LastRun:
        last = record.last_run
        if totals := self.queue.totals.get(record.id):
            last = replace(last, success=max(last.success or 0, totals.success) or None)
            if totals.started > (last.started or 0):
                seconds = totals.ended - totals.started
                last = replace(
                    last, started=totals.started, outcome=totals.outcome, seconds=seconds
                )
        run = self.queue.running.get(record.id)
        return replace(last, started=run.started) if run else last

    def lanes(self) -> set[str]:
        """Every lane whose lock a runner may hold."""
        running = {attempt.lane for _, attempt in self.all_running()}
        return {MAIN_LANE, *running, *(record.task.lane for record in self.tasks.values())}

    def tasks_with_lost_zone(self) -> list[str]:
        """The working tasks whose time zone this host lacks, as after an update or a move."""
        zones = {record.definition.task.timezone for record in self.tasks.values()}
        if not (lost := {zone for zone in zones if not find_zone(zone)}):
            return []
        return [
            name
            for name, record in self.tasks.items()
            if record.task.timezone in lost and not (record.definition.broken or record.is_removed)
        ]

    @cached_property
    def _names_by_id(self) -> dict[str, str]:
        """An index. `tasks` changes in place, so an entry is checked before it is used."""
        return {}

    def _with_id(self, task_id: str) -> TaskState | None:
        record = self.tasks.get(self._names_by_id.get(task_id, ""))
        if record and record.id == task_id:
            return record
        self._names_by_id.update({one.definition.id: name for name, one in self.tasks.items()})
        record = self.tasks.get(self._names_by_id.get(task_id, ""))
        return record if record and record.id == task_id else None

    def by_id(self, task_id: str) -> TaskState | None:
        return self._with_id(self.queue.owners.get(task_id, task_id))

    def name_for_id(self, task_id: str) -> str:
        if record := self.by_id(task_id):
            return record.task.name
        return self.queue.names.get(task_id, [task_id.partition("\n")[0]])[0]

    def owner(self, task_id: str, names: Collection[str]) -> TaskState | None:
        """The task of the runs that were queued with this id, and under these names.

        If the id is unknown, that is the task of such a name, or else the one renamed from it.
        A removed task's runs go to a task that has since been renamed from it.
        """
        if record := self._with_id(task_id):
            return self._renamed_after_removal(record) or record
        found = [self.tasks[name] for name in names if name in self.tasks]
        found += [one for one in self.tasks.values() if one.definition.former_name in names]
        return min(found, key=lambda one: one.is_removed, default=None)

    def _renamed_after_removal(self, record: TaskState) -> TaskState | None:
        """Return the task whose "renamed_from" has named this one since it was removed."""
        removed_at = record.definition.removed_at
        for one in self.tasks.values() if removed_at else ():
            is_later = (one.definition.renamed_at or 0) >= (removed_at or 0)
            if one.definition.former_name == record.task.name and is_later and not one.is_removed:
                return one
        return None

    def unadopted_runs(self) -> dict[str, TaskState]:
        """For each unknown task id in the queue, the task that its runs belong to, if any."""
        owners = {old: self.owner(old, names) for old, names in self.queue.names.items()}
        return {old: record for old, record in owners.items() if record and record.id != old}

    def copy(self) -> "State":
        """A shallow copy is enough, because task states and alerts are immutable."""
        copy = State(replace(self.meta), dict(self.tasks), list(self.alerts), self.queue)
        copy._names_by_id = self._names_by_id
        return copy
