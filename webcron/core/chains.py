"""Tasks that run "after" another."""

from webcron.core.models import State, TaskState


def followers(state: State, name: str) -> list[TaskState]:
    # While the tasks file is broken, the index can name a task that has been erased.
    records = map(state.tasks.get, state.meta.followers.get(name, ()))
    return [record for record in records if record and record.is_active]


def has_follower_from_other_lane(state: State, lane: str, since: float, now: float) -> bool:
    """Whether a success in another lane made a follower in `lane` due, from `since` to `now`."""
    return any(
        one.task.lane == lane and one.position.triggers and since <= (one.next_slot or 0) <= now
        for name in state.meta.followers
        if name in state.tasks and state.tasks[name].task.lane != lane
        for one in followers(state, name)
    )


def trigger_followers(state: State, name: str, slot: float, now: float) -> None:
    for record in followers(state, name):
        position, slots = record.position, [*record.position.triggers, slot]
        state.tasks[record.task.name] = record.with_position(
            triggers=slots[-record.task.catch_up :],
            dropped_slots=position.dropped_slots + max(0, len(slots) - record.task.catch_up),
            next_slot=position.next_slot or now,
        )
