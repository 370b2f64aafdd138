"""The slots that don't run. Each one passes through `miss` or `skip`, so none is lost.

A slot is missed if a later run stands in for it. Otherwise it is skipped, for a stated cause.
"""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from webcron.core.attempts import HistoryEntry
from webcron.core.schedules import MAX_COUNT
from webcron.core.slots import day_of
from webcron.core.state import Skip, State, TaskState
from webcron.text import format_time, plural

DAYS_KEPT = 400


def miss(record: TaskState, slots: list[float]) -> TaskState:
    """Note slots for the next run to report as missed."""
    position = record.position
    slots = slots[: MAX_COUNT - position.dropped_slots]
    days = _add_days(position.dropped_days, record, slots)
    return record.with_position(
        dropped_slots=position.dropped_slots + len(slots), dropped_days=days
    )


def skip(record: TaskState, slots: list[float], cause: str, now: float) -> TaskState:
    """Note slots as skipped. They join the last ones, if those have the same cause."""
    if not slots:
        return record
    skips, old = record.position.skips, Skip(cause, min(slots), 0, 0, {}, 0)
    if skips and skips[-1].cause == cause and _may_grow(record, skips[-1]):
        *skips, old = skips
    days = _add_days(old.days, record, slots)
    new = Skip(cause, old.first, max(old.last, *slots), old.count + len(slots), days, now)
    return record.with_position(skips=[*skips, new])


def _may_grow(record: TaskState, skip: Skip) -> bool:
    """Whether further slots may join it. A turn copies it to the history, and a pause ends it."""
    started, slot = record.last_run.started or 0, record.position.slot or 0
    return max(started, record.position.paused_at) <= skip.noted_at and slot < skip.last


def _add_days(days: dict[str, int], record: TaskState, slots: list[float]) -> dict[str, int]:
    counts = Counter(days) + Counter(day_of(record, slot).isoformat() for slot in slots)
    return dict(sorted(counts.items())[-DAYS_KEPT:])


def in_words(record: TaskState, skip: Skip) -> str:
    first, last = (format_time(slot, record.task.timezone) for slot in (skip.first, skip.last))
    if skip.count == 1:
        return f"1 slot, {first}"
    count = plural(skip.count, "slot")
    return (
        f"{count} or more, from {first}"
        if skip.count >= MAX_COUNT
        else f"{count}, {first} to {last}"
    )


def history_entry(record: TaskState, skip: Skip, source: str = "tick") -> HistoryEntry:
    message = f"{skip.cause} ({in_words(record, skip)})"
    entry = HistoryEntry(
        record.task.name, skip.last, 1, skip.noted_at, 0, "skipped", message, "", source
    )
    return replace(entry, skipped=skip.count, days=skip.days)


def unrecorded(
    record: TaskState, skips: list[Skip], history: Iterable[HistoryEntry]
) -> list[HistoryEntry]:
    """Return the entries of those skips that the history lacks, oldest first."""
    recorded = {(entry.slot, entry.started) for entry in history if entry.outcome == "skipped"}
    return [history_entry(record, one) for one in skips if (one.last, one.noted_at) not in recorded]


def forget_recorded(state: State, recorded: TaskState) -> None:
    if record := state.by_id(recorded.id):
        left = [one for one in record.position.skips if one not in recorded.position.skips]
        state.tasks[record.task.name] = record.with_position(skips=left)
