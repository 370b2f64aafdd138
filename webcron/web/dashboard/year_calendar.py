"""The calendar of a task's last year."""

from datetime import date, timedelta
from itertools import groupby
from typing import NamedTuple

from webcron.core.totals import DayTotals
from webcron.web.dashboard.charts import rounded_duration

_KINDS = ("failed", "missed", "skipped", "ok")  # A day is drawn as the first that it has.


class Day(NamedTuple):
    date: date
    kind: str
    words: str


def months(days: list[DayTotals], today: date) -> list[list[Day]]:
    """Return the months, newest first, back to the first total or to this month of last year."""
    totals = {one.day: one for one in days}
    if not totals:
        return []
    first = max(min(*totals, today).replace(day=1), date(today.year - 1, today.month, 1))
    dates = (first + timedelta(n) for n in range((max(*totals, today) - first).days + 1))
    by_month = groupby(dates, key=lambda day: day.month)
    return [[_day(day, totals.get(day)) for day in month] for _, month in by_month][::-1]


def _day(day: date, totals: DayTotals | None) -> Day:
    counts = {kind: count for kind in _KINDS if totals and (count := getattr(totals, kind))}
    words = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    sentences = [f"{words}."] if words else []
    if totals and totals.max_seconds:
        mean, longest = map(rounded_duration, (totals.mean_seconds or 0, totals.max_seconds))
        sentences += [f"Took {mean}." if mean == longest else f"Mean {mean}, longest {longest}."]
    return Day(day, next(iter(counts), ""), " ".join(sentences) or "nothing recorded.")
