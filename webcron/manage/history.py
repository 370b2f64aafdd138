"""What has run and what was skipped, as the command line and the dashboard show it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Protocol

from msgspec.structs import replace

from webcron.core import fates, pauses, totals
from webcron.core.attempts import HistoryEntry
from webcron.core.state import State, TaskState
from webcron.core.totals import DayTotals
from webcron.settings import Settings
from webcron.store.history import History, kept
from webcron.text import local_time


class Status(Protocol):
    """What we need of `manage.status.Status`, which imports this module."""

    settings: Settings
    state: State
    now: float
    store_error: str | None


def days(status: Status, record: TaskState) -> list[DayTotals]:
    """The totals of the last 400 days, newest first. Days with nothing are left out."""
    zone = record.task.timezone
    with status.settings.open_store() as store:
        found = History(store, status.state.meta.store_id).totals(record.id, zone)
    # Those that a run has recorded since the state was read are among the counted entries.
    skips = _waiting_skips(status, record, [])
    found, today = totals.with_history(found, skips, zone), local_time(status.now, zone).date()
    return [one for one in found.days if (today - one.day).days < fates.DAYS_KEPT]


def last_failures(status: Status) -> dict[str, float]:
    """The start of each task's last failed attempt, by task id. It reads nothing."""
    found = {}
    for record in status.state.tasks.values():
        last, queued = record.last_run, status.state.queue.totals.get(record.id)
        if failed := max(last.failed or 0, queued.failed if queued else 0):
            found[record.id] = failed
    return found


def entries(
    status: Status, records: list[TaskState], limit: int | None = None
) -> list[HistoryEntry]:
    """Each task's newest first, and under its present name. With no limit, all that are kept."""
    stored = defaultdict(list)
    with status.settings.open_store() as store:
        for entry in store.history([one.id for one in records], limit):
            stored[entry.task].append(entry)
    found = []
    for record in records:
        own = list(kept(stored[record.id]))
        found += list(_newest_first([_waiting_skips(status, record, own), own]))[:limit]
    return list(_named(status, found))


def all_entries(status: Status) -> Iterator[HistoryEntry]:
    """Of every task, newest first. It holds a few entries of each task at a time."""
    records = status.state.tasks.values()
    with status.settings.open_store() as store:
        # If the state is damaged, no id is known, and the history is all that there is to see.
        stored = store.histories(None if status.store_error else [one.id for one in records])
        skips = [_waiting_skips(status, one, store.history([one.id])) for one in records]
        yield from _named(status, _newest_first([*skips, *map(kept, stored)]))


def _waiting_skips(
    status: Status, record: TaskState, stored: Iterable[HistoryEntry]
) -> list[HistoryEntry]:
    """The entries of the skips that no run has moved to the history yet, newest first."""
    skips = pauses.skips_so_far(record, status.now)
    found = fates.unrecorded(record, skips, stored) if skips else []
    return [replace(entry, task=record.id) for entry in reversed(found)]


def _newest_first(histories: Iterable[Iterable[HistoryEntry]]) -> Iterator[HistoryEntry]:
    return iter(heapq.merge(*histories, key=lambda entry: -entry.started))


def _named(status: Status, found: Iterable[HistoryEntry]) -> Iterator[HistoryEntry]:
    name_for_id = cache(status.state.name_for_id)
    return (replace(entry, task=name_for_id(entry.task)) for entry in found)
