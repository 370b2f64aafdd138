"""A task's totals for each day, which outlast the entries of its history."""

import zlib
from collections.abc import Iterable, Iterator
from datetime import date

from msgspec import Struct
from msgspec.structs import replace

from webcron.core.attempts import FAILURES, HistoryEntry
from webcron.core.fates import DAYS_KEPT
from webcron.text import local_time


class DayTotals(Struct, frozen=True, array_like=True):
    day: date  # In the task's zone.
    ok: int = 0
    failed: int = 0
    missed: int = 0
    skipped: int = 0
    timed: int = 0  # The attempts whose duration is known.
    seconds: float = 0  # Their sum.
    max_seconds: float | None = None

    @property
    def mean_seconds(self) -> float | None:
        return round(self.seconds / self.timed, 3) if self.timed else None

    def __add__(self, other: "DayTotals") -> "DayTotals":
        return DayTotals(
            self.day,
            self.ok + other.ok,
            self.failed + other.failed,
            self.missed + other.missed,
            self.skipped + other.skipped,
            self.timed + other.timed,
            round(self.seconds + other.seconds, 3),
            max((one.max_seconds or 0 for one in (self, other) if one.timed), default=None),
        )


class Totals(Struct, frozen=True):
    task: str  # Its id.
    days: list[DayTotals] = []  # Newest first.
    counted: list[str] = []  # The entries that are in `days`, and may still be in the history.
    kept: int = 0  # How many entries the history kept when it was last trimmed.


def identity(entry: HistoryEntry) -> str:
    """What tells an entry from the others of its task, in any store and in a backup."""
    rest = (float(entry.slot), entry.attempt, entry.outcome, entry.key)
    return f"{entry.started:.3f}/{zlib.crc32(repr(rest).encode()):x}"


def with_history(totals: Totals, history: Iterable[HistoryEntry], zone: str) -> Totals:
    """Add the entries that are not counted yet. `history` must have all that are stored."""
    days, counted = {one.day: one for one in totals.days}, set(totals.counted)
    entries = {identity(entry): entry for entry in history}
    for entry in (entry for key, entry in entries.items() if key not in counted):
        for one in _counts(entry, zone):
            days[one.day] = days[one.day] + one if one.day in days else one
    newest = [days[day] for day in sorted(days, reverse=True)[:DAYS_KEPT]]
    return replace(totals, days=newest, counted=list(entries))


def slots_skipped(entry: HistoryEntry) -> int:
    return entry.skipped or int(entry.outcome == "skipped")


def _counts(entry: HistoryEntry, zone: str) -> Iterator[DayTotals]:
    if entry.outcome not in ("skipped", "stopped"):
        day, failed = local_time(entry.started, zone).date(), int(entry.outcome in FAILURES)
        attempt, seconds = DayTotals(day, 1 - failed, failed), round(entry.seconds, 3)
        if entry.outcome != "interrupted":  # Nobody saw how long that took.
            attempt = replace(attempt, timed=1, seconds=seconds, max_seconds=seconds)
        yield attempt
    for name, count in {"missed": entry.missed, "skipped": slots_skipped(entry)}.items():
        days = entry.days if count else {}
        for text, slots in days.items():
            yield replace(DayTotals(date.fromisoformat(text)), **{name: slots})
        # Formats 1 to 3 noted no days. If `days` is full, the rest are too old to count.
        if (rest := count - sum(days.values())) > 0 and len(days) < DAYS_KEPT:
            yield replace(DayTotals(local_time(entry.slot, zone).date()), **{name: rest})
