"""The shapes of the two charts: a row's recent attempts, and a task's durations by day."""

from datetime import date, timedelta
from typing import NamedTuple

from webcron.core.attempts import HistoryEntry
from webcron.core.totals import DayTotals
from webcron.text import format_duration

BARS = 16
MIN_DAYS, MAX_DAYS = 30, 366


def chart_bars(entries: list[HistoryEntry]) -> list[HistoryEntry | int | None]:
    """Newest first: an entry, a number of missed slots (three gaps at most), or None."""
    bars: list[HistoryEntry | int | None] = []
    for entry in entries:
        bars += [entry, *[entry.missed] * min(entry.missed, 3)]
    return [*bars, *[None] * BARS][:BARS]


def rounded_duration(seconds: float) -> str:
    return format_duration(round(seconds, 3 if seconds < 1 else 1 if seconds < 60 else 0), 2)


class Durations(NamedTuple):
    first: date
    last: date
    longest: float
    # For each day with attempts: its distance from `first`, and its mean and longest seconds.
    bars: list[tuple[int, float, float]]


def durations(days: list[DayTotals], today: date) -> Durations | None:
    """Return the chart of the last year, or None if it has no attempt."""
    timed = {
        one.day: (one.mean_seconds or 0, one.max_seconds)
        for one in days
        if one.max_seconds and (today - one.day).days < MAX_DAYS
    }
    if not timed:
        return None
    first, last = min(*timed, today - timedelta(MIN_DAYS - 1)), max(*timed, today)
    bars = [((day - first).days, mean, longest) for day, (mean, longest) in timed.items()]
    return Durations(first, last, max(longest for _, _, longest in bars), bars)
