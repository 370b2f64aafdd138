"""An edit moves runs, and adds or drops none."""

import pytest

from tests.support.simulator import Simulator, at
from webcron.core import edits

BERLIN = {"timezone": "Europe/Berlin"}


def monthly(day, hour=9):
    return {"cron": f"0 {hour} {day} * *"}


def january(time):
    return at(f"2027-{time}")


@pytest.mark.parametrize(
    ("old", "hit", "edit_at", "new", "coming", "note"),
    [
        (monthly(1), "01-01 09:00", "01-01 09:30", monthly(1, 10), ["02-01 10:00"], "left out"),
        (monthly(1), "01-01 09:00", "01-10 12:00", monthly(25), ["02-25 09:00"], "left out"),
        (monthly(1), None, "01-01 08:30", monthly(1, 8), ["01-01 09:00", "02-01 08:00"], "stays"),
        (monthly(25), None, "01-10 12:00", monthly(1), ["01-25 09:00", "02-01 09:00"], "stays"),
        (monthly(1), None, "01-10 12:00", monthly(25), ["01-25 09:00", "02-25 09:00"], ""),
        (monthly(1), None, "01-10 12:00", monthly(5), ["01-01 09:00", "02-05 09:00"], "stays"),
        ({"daily": "22:00"}, None, "01-01 08:00", {"daily": "09:00"}, ["01-01 09:00"], ""),
        (
            {"daily": ["09:00"]},
            "01-01 09:00",
            "01-01 09:30",
            {"daily": ["09:00", "10:00"]},
            ["01-01 10:00"],
            "",
        ),
        (
            {"daily": "09:00"},
            "01-06 09:00",
            "01-06 12:00",
            {"daily": "09:00", "days": "fri"},
            ["01-08 09:00"],
            "",
        ),
        (
            {"daily": "09:00", "days": "wed"},
            "01-06 09:00",
            "01-06 12:00",
            {"daily": "09:00", "days": "sun"},
            ["01-17 09:00"],
            "left out",
        ),
        (
            {"daily": "22:00"} | BERLIN,
            None,
            "01-01 17:22",
            {"daily": "22:00", "timezone": "Asia/Tokyo"},
            ["01-01 21:00", "01-02 13:00"],
            "stays",
        ),
        (
            {"daily": "22:30", "timezone": "Asia/Tokyo"},
            None,
            "01-01 08:00",
            {"daily": "00:30", "timezone": "Australia/Sydney"},
            ["01-01 13:29:59", "01-01 13:30", "01-02 13:30"],
            "stays",
        ),
        (
            {"cron": "*/15 9-17 * * mon-fri"},
            "01-04 17:00",
            "01-04 17:10",
            {"cron": "*/15 9-17 * * mon-fri", "timezone": "CET"},
            ["01-05 08:00"],
            "",
        ),
        (
            {"daily": "22:00"},
            None,
            "01-01 10:00",
            {"every": "1d", "start": "2020-01-01 09:00"},
            ["01-01 22:00", "01-02 09:00"],
            "stays",
        ),
        (
            {"once": "2027-01-01 09:00"},
            "01-01 09:00",
            "01-01 10:00",
            {"once": "2027-01-01 09:00", "timezone": "America/New_York"},
            [],
            "left out",
        ),
    ],
)
def test_the_runs_after_an_edit(old, hit, edit_at, new, coming, note):
    simulator = Simulator(january("01-01 00:00"), **old)
    assert hit is None or simulator.hit(january(hit))
    simulator.define(now := january(edit_at), **new)
    record, slots = simulator.record, [*map(january, coming)]
    words = edits.note(record, now)
    assert note in words and bool(note) == bool(words) and record.position.skips == []
    listed = [slot for slot in slots if slot > now]
    assert record.upcoming_slots(now, len(listed) or 1) == listed
    for slot in slots:
        assert simulator.next_due == slot == simulator.hit(max(slot, now))
    assert [attempt.missed for attempt in simulator.attempts[bool(hit) :]] == [0] * len(slots)


@pytest.mark.parametrize("back_at", ["17:24", "17:30"])
def test_a_zone_that_is_saved_and_taken_back_gives_one_run(back_at):
    simulator = Simulator(daily="18:25", **BERLIN)
    for minute in range(20, 60):
        now = f"17:{minute}"
        if now in ("17:23", back_at):
            zone = BERLIN if now == back_at else {"timezone": "Europe/Helsinki"}
            simulator.define(now, daily="18:25", **zone)
        simulator.hit(now)
    assert [attempt.slot for attempt in simulator.attempts] == [at("17:25")]


def test_an_overdue_slot_with_no_place_in_the_new_schedule_is_skipped_unless_that_is_undone():
    simulator = Simulator(cron="@hourly")
    before = simulator.record
    simulator.define("02:30", daily="09:00")
    [skip] = simulator.record.position.skips
    assert (skip.cause, skip.count, skip.days) == (edits.EDITED, 2, {"2027-03-01": 2})
    simulator.define("03:10", cron="@hourly")
    assert simulator.record.position.skips == [] and simulator.record.next_slot == before.next_slot


@pytest.mark.parametrize(
    ("start", "has_run", "skipped", "coming"),
    [
        ("2027-02-01 00:20", False, 3, "03:20"),
        ("2027-02-01 00:20", True, 2, "03:20"),
        ("2027-03-02 00:20", True, 2, "2027-03-02 00:20"),
    ],
)
def test_a_frequent_every_with_a_new_start_goes_on_from_its_next_slot(
    start, has_run, skipped, coming
):
    simulator = Simulator(every="1h", start="2027-03-01 00:00")
    assert not has_run or simulator.hit("00:00")
    simulator.define("02:30", every="1h", start=start)
    assert [skip.count for skip in simulator.record.position.skips] == [skipped]
    assert simulator.next_due == at(coming) == simulator.hit(coming)
    assert simulator.attempts[-1].missed == 0


@pytest.mark.parametrize("is_running", [False, True])
def test_a_retry_goes_on_after_an_edit(is_running):
    simulator = Simulator(**monthly(1), retries=1)
    move = lambda: simulator.define("09:01", **monthly(2), retries=1)  # noqa: E731
    simulator.hit("09:00", "failed", meanwhile=move if is_running else None)
    move()
    assert simulator.hit("09:05") == at("09:00") and simulator.attempts[-1].attempt == 2
    assert simulator.next_due == at("2027-04-02 09:00")


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize(
    "typo",
    [
        {"cron": "* 20 1 * *"},
        {"cron": "0 9 * * 5"},
        {"on_demand": True},
        {"daily": "8:00"} | BERLIN,
    ],
)
@pytest.mark.parametrize(
    ("old", "hit", "edit_at", "new", "coming"),
    [
        (monthly(1), "01-01 09:00", "01-01 09:30", monthly(1, 10), "02-01 10:00"),
        (monthly(1), "01-01 09:00", "01-10 12:00", monthly(25), "02-25 09:00"),
        (monthly(1), None, "01-01 08:30", monthly(1, 7), "01-01 09:00"),
        (monthly(25), None, "01-10 12:00", monthly(1), "01-25 09:00"),
    ],
)
def test_a_typo_that_is_corrected_leaves_no_trace(old, hit, edit_at, new, coming, typo, is_paused):
    simulator, now = Simulator(january("01-01 00:00"), **old), january(edit_at)
    assert hit is None or simulator.hit(january(hit))
    simulator.pause(now - 1, is_paused)
    for seconds, keys in enumerate([typo, {"cron": "* 21 1 * *"}, new]):
        simulator.define(now + seconds, **keys)
        for paused in (not is_paused, is_paused):
            simulator.pause(now + seconds, paused)
    simulator.pause(now + 9, False)
    assert simulator.next_due == january(coming) and simulator.record.position.skips == []


@pytest.mark.parametrize(
    ("old", "new", "runs", "missed", "skipped"),
    [
        ({"daily": ["09:00"]}, {"daily": ["09:00", "21:00"]}, ["09:00"], 0, 0),
        ({"cron": "0 9,17 * * *"}, {"cron": "0 9,18 * * *"}, ["09:00"], 0, 0),
        ({"once": "2027-03-01 09:00"}, {"daily": "09:00"}, ["09:00"], 0, 0),
        ({"daily": "09:00"}, {"once": "2027-03-01 09:00"}, ["09:00"], 0, 0),
        ({"cron": "@hourly"}, {"cron": "0 */4 * * *"}, ["08:00"], 1, 7),
        ({"cron": "@hourly"}, {"cron": "0 */4 * * *", "catch_up": 2}, ["04:00", "08:00"], 0, 7),
        (
            {"cron": "@hourly"},
            {"cron": "*/30 * * * *", "until": "2027-03-01 7:30"},
            ["07:00"],
            6,
            2,
        ),
        (
            {"every": "3h", "start": "2027-03-01 03:00"},
            {"every": "3h", "start": "2027-02-01 00:00"},
            ["09:00"],
            2,
            0,
        ),
    ],
)
def test_a_due_slot_that_both_schedules_have_stays(old, new, runs, missed, skipped):
    simulator = Simulator(**old)
    simulator.define("09:05", **new)
    assert edits.note(simulator.record, at("09:05")) == ""
    assert sum(skip.count for skip in simulator.record.position.skips) == skipped
    assert [simulator.hit("09:05") for _ in range(len(runs) + 1)] == [*map(at, runs), None]
    assert sum(attempt.missed for attempt in simulator.attempts) == missed
