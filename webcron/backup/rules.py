"""The state after a restore. Work that has been done must not be done again."""

from msgspec.structs import replace

from webcron.core.pauses import set_paused
from webcron.core.slots import cancel_retries, plan_next_slot
from webcron.core.state import State


def is_related(live: State, saved: State) -> bool:
    """Whether both go back to one store. Format 1 has no date of its own, but its tasks have."""
    if live.meta.created and not (saved.meta.created or saved.tasks):
        return True  # A backup from before the first pass knows of no slot, so the live ones count.
    known = {(one.id, one.position.schedule_since) for one in live.tasks.values()}
    return 0 < live.meta.created == saved.meta.created or any(
        (one.id, one.position.schedule_since) in known for one in saved.tasks.values()
    )


def is_same_site(live: State, saved: State, made_at: float) -> bool:
    """Whether it is the live store's own past. A later backup of a copy's original is not."""
    is_in_the_past = saved.meta.copied_at == live.meta.copied_at or made_at <= live.meta.copied_at
    return is_in_the_past and is_related(live, saved)


def restored_state(live: State, saved: State, made_at: float, now: float) -> State:
    is_same = is_same_site(live, saved, made_at)
    state = (live if is_same else saved).copy()
    state.meta.file_digest = "restored"  # The next pass must read the tasks file.
    live_by_id = {one.id: one for one in live.tasks.values()} if is_related(live, saved) else {}
    for name, old in saved.tasks.items():
        # A task that ran during the backup, such as the backup's own, has not failed.
        old, present = old.with_last_run(running=None), live_by_id.get(old.id)
        if is_same and present:
            if present.task.name != name:  # So that the backup's tasks file finds it.
                present = present.with_definition(former_name=name, renamed_at=None)
            state.tasks[present.task.name] = set_paused(
                present, old.position.paused, now, old.position.paused_until
            )
        elif is_same:  # It was purged, so which of its slots have run is unknown.
            old = old.with_position(reschedule_at=None, triggers=[], held_triggers=[])
            old = cancel_retries(old.with_last_run(requested_at=None))
            state.tasks.setdefault(name, plan_next_slot(old, now))
        elif present and (present.last_run.scheduled_start or 0) > (
            old.last_run.scheduled_start or 0
        ):
            state.tasks[name] = present.with_definition(task=replace(present.task, name=name))
        else:
            state.tasks[name] = old
    if not is_same:
        state.meta.copied_at = made_at
    return state
