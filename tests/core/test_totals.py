"""How an entry of the history counts in a day's totals."""

from datetime import UTC, date, datetime

import pytest
from msgspec.structs import replace

from webcron.core.attempts import HistoryEntry
from webcron.core.totals import Totals, with_history

LATE = datetime(2027, 1, 3, 23, 30, tzinfo=UTC).timestamp()
ENTRY = HistoryEntry("a", LATE - 86400, 1, LATE, 2, "ok", "", "", "tick")


def rows(totals):
    return {
        one.day.day: (one.ok, one.failed, one.missed, one.skipped, one.mean_seconds)
        for one in totals.days
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {3: (1, 0, 0, 0, 2)}),
        ({"outcome": "rescheduled"}, {3: (1, 0, 0, 0, 2)}),
        ({"outcome": "failed"}, {3: (0, 1, 0, 0, 2)}),
        ({"outcome": "timeout"}, {3: (0, 1, 0, 0, 2)}),
        ({"outcome": "interrupted"}, {3: (0, 1, 0, 0, None)}),
        ({"outcome": "stopped"}, {}),
        ({"outcome": "stopped", "missed": 2, "days": {"2027-01-01": 2}}, {1: (0, 0, 2, 0, None)}),
        ({"missed": 3}, {3: (1, 0, 0, 0, 2), 2: (0, 0, 3, 0, None)}),
        ({"outcome": "skipped"}, {2: (0, 0, 0, 1, None)}),
        (
            {"outcome": "skipped", "skipped": 5, "days": {"2027-01-01": 4, "2027-01-02": 1}},
            {2: (0, 0, 0, 1, None), 1: (0, 0, 0, 4, None)},
        ),
    ],
)
def test_how_an_entry_counts(fields, expected):
    entry = replace(ENTRY, **fields)
    once = with_history(Totals("a"), [entry], "UTC")
    assert rows(once) == rows(with_history(once, [entry, entry], "UTC")) == expected


def test_a_day_is_in_the_tasks_zone():
    later = replace(ENTRY, started=LATE + 3600, seconds=6)
    [day] = with_history(Totals("a"), [ENTRY, later], "Europe/Berlin").days
    assert (day.day, day.ok, day.mean_seconds, day.max_seconds) == (date(2027, 1, 4), 2, 4, 6)


def test_the_newest_400_days_are_kept():
    entries = [replace(ENTRY, started=LATE - n * 86400) for n in range(410)]
    days = with_history(Totals("a"), entries, "UTC").days
    assert len(days) == 400 and days[0].day == date(2027, 1, 3)
