"""Whose turn it is in a lane."""

from webcron.core.claims import PassRules
from webcron.core.due import MAX_EARLY, is_due, next_due
from webcron.core.models import State, Task, TaskState


def has_backlog(record: TaskState, since: float) -> bool:
    """Whether it has a further slot from before `since`, or from the task that it follows."""
    position = record.position
    is_waiting = position.retry_at is not None or position.reschedule_at is not None
    is_behind = record.task.catch_up > 1 and (record.next_slot or since) < since
    return not is_waiting and (is_behind or bool(position.triggers))


def due_tasks(state: State, now: float, rules: PassRules) -> list[str]:
    """The longest overdue first, then in file order. A backlog counts from its last turn."""

    def waiting_since(record: TaskState) -> float:
        last_turn = record.last_run.scheduled_start if record.task.catch_up > 1 else None
        return max(next_due(record) or 0, last_turn or 0)

    # A quick filter, because the first task waits for this. It must pass all that `is_due` does.
    in_lane = [
        record
        for record in state.tasks.values()
        if (
            (record.position.next_slot or 0) <= now + MAX_EARLY
            or record.position.retry_at is not None
            or record.position.reschedule_at is not None
        )
        and record.task.lane == rules.lane
    ]
    due = sorted(
        (one for one in in_lane if is_due(one, now, rules.no_early_start)), key=waiting_since
    )
    return [] if state.file_error else [record.task.name for record in due]


def fits_budget(task: Task, budget: float, left: float, background: bool) -> bool:
    """Whether a pass may start this task after another one. Without background it is cut to fit."""
    return left > 0 if background else left > task.timeout or left >= 0.9 * budget
