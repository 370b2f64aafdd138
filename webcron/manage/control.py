"""What a person can do to a task, from the command line or the dashboard."""

import time
from collections.abc import Callable, Sequence
from difflib import get_close_matches

from webcron.core import fates, pauses
from webcron.core.state import State, TaskState
from webcron.dispatch.hits import new_caller
from webcron.manage.status import Status
from webcron.settings import Settings
from webcron.spawn import waker
from webcron.store import running_attempt
from webcron.store.machine_folder import signal_change
from webcron.store.state import StateStore, update_state
from webcron.tasks_file import TasksFile, values
from webcron.tasks_file.parse import name_of
from webcron.text import format_time, parse_duration, quoted


class NoSuchTask(Exception):
    pass


def find_task(state: State, name: str, *, removed_too: bool = False) -> TaskState:
    known = {n: record for n, record in state.tasks.items() if removed_too or not record.is_removed}
    if record := known.get(name_of({"name": name}) or ""):
        return record
    close = get_close_matches(name, known, n=1)
    hint = f"Did you mean {quoted(close[0])}?" if close else ""
    # The task may be in a part of the file that can't be read.
    unread = (
        one.message for one in state.meta.file_problems if one.level == "problem" and not one.task
    )
    hint = next(unread, hint)
    raise NoSuchTask(f"There is no task {quoted(name)}. {state.file_error or hint}".strip())


def pause(settings: Settings, names: Sequence[str] | None, until: str = "") -> list[str]:
    """Pause these tasks, or all, and return a sentence for each.

    `until` is a duration, or a date in each task's zone. Raises ValueError for a wrong one.
    """

    def change(record: TaskState, now: float) -> tuple[TaskState, str]:
        name, zone = record.task.name, record.task.timezone
        end = _end_of_pause(until, zone, now) if until.strip() else None
        words = f"Paused {name}" + (f" until {format_time(end, zone)}." if end else ".")
        return pauses.set_paused(record, True, now, end), words

    return _change_each(settings, names, change)


def _end_of_pause(text: str, zone: str, now: float) -> float:
    try:
        end = now + parse_duration(text)
    except ValueError:
        try:
            end = values.moment(text, zone)
        except ValueError as error:
            raise ValueError(f'{error}. Or write a duration, as in "3 days"') from None
    if end <= now:
        raise ValueError(f"{quoted(text)} is not in the future")
    return end


def resume(settings: Settings, names: Sequence[str] | None) -> list[str]:
    """Resume these tasks, or all that are paused. Return a sentence for each, with its skips."""

    def change(old: TaskState, now: float) -> tuple[TaskState, str]:
        record = pauses.set_paused(old, False, now)
        if not old.position.paused:
            return record, "" if names is None else f"{record.task.name} was not paused."
        words = [f"Resumed {record.task.name}."]
        if skip := pauses.skip_of_pause(record):
            words.append(f"Skipped {fates.in_words(record, skip)}.")
        return record, " ".join(words + ['But "enabled" is false.'] * (not record.task.enabled))

    return _change_each(settings, names, change)


def _change_each(
    settings: Settings,
    names: Sequence[str] | None,
    change: Callable[[TaskState, float], tuple[TaskState, str]],
) -> list[str]:
    """Change all of the tasks or none. It takes no lock, so it works beside a long task."""
    file, now = TasksFile(settings.tasks), time.time()

    def edit(state: State) -> list[str]:
        file.sync(state, now)
        everyone = [name for name, record in state.tasks.items() if not record.is_removed]
        sentences = []
        for name in dict.fromkeys(everyone if names is None else names):
            record, sentence = change(pauses.end_timed_pause(find_task(state, name), now), now)
            state.tasks[record.task.name] = record
            sentences += [sentence] if sentence else []
        return sentences

    with settings.open_store() as store:
        sentences = update_state(store, edit)
    announce_change(settings)
    return sentences


def announce_change(settings: Settings) -> None:
    """Tell this machine's workers and waker of a change to the state or the queue."""
    signal_change(settings.store)
    if time.time() < waker.awake_until(settings) and not settings.is_in_own_task:
        waker.notify(settings, new_caller(settings, "python", None))


def stop(settings: Settings, name: str, timeout: float) -> bool | None:
    """None if it isn't running. Otherwise, whether it has ended within `timeout`."""
    state, deadline = Status(settings).state, time.monotonic() + timeout
    record = find_task(state, name, removed_too=True)
    if (attempt := state.running(record)) is None:
        return None
    with settings.open_store() as store:
        running_attempt.request_stop(store, attempt)
        state_store = StateStore(store)
        while any(one == attempt for _, one in state_store.state.all_running()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            state_store.refresh()
    return True
