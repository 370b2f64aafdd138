import random

import pytest

from tests.support.simulator import Simulator, at, due_tasks, parse
from webcron.core import claims, health, outcomes, reconcile
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.forecast import forecast
from webcron.core.request_state import RequestState
from webcron.core.state import State
from webcron.core.upkeep import run_upkeep


@pytest.mark.parametrize(
    ("keys", "hits"),
    [
        ({"daily": "02:40"}, {"01:00": None, "02:39:59": None, "09:00": "02:40", "09:01": None}),
        ({"daily": "00:30"}, {"01:00": None, "2027-03-05 00:00": "2027-03-04 00:30"}),
        (
            {"every": "10m"},
            {"01:00": "01:00", "01:09:29": None, "01:09:30": "01:10", "01:10": None},
        ),
        ({"every": "10m"}, {"01:00": "01:00", "01:47": "01:40", "01:50": "01:50"}),
        ({"every": "10s"}, {"01:00": "01:00", "01:00:08": None, "01:00:09": "01:00:10"}),
        ({"every": "1h", "start": "2020-01-01 0:15"}, {"01:00": "00:15", "01:15": "01:15"}),
        ({"every": "1h", "start": "2027-03-01 5:00"}, {"04:00": None, "05:00": "05:00"}),
        ({"once": "2020-01-01"}, {"01:00": "2020-01-01 00:00", "02:00": None}),
        ({"once": "2027-03-01 3:00"}, {"02:59:59": None, "04:00": "03:00", "05:00": None}),
        ({"every": 600, "min_gap": 600}, {"01:05": "01:00", "01:14:59": None, "01:15": "01:10"}),
        (
            {"cron": "@hourly", "max_late": "5m"},
            {"02:06": "skipped", "02:07": None, "09:04": "09:00"},
        ),
        ({"every": "10m", "max_late": "1m"}, {"01:00": "01:00", "01:19:50": "01:20"}),
        ({"every": "1m", "enabled": False}, {"01:00": None, "09:00": None}),
        ({"cron": "* * * * *"}, {"2037-03-01 00:00:30": "2037-03-01 00:00"}),
        # A clock set back a little, and one that is corrected.
        (
            {"daily": "09:00"},
            {
                "09:00": "09:00",
                "02:00": None,
                "09:01": None,
                "2027-03-02 09:00": "2027-03-02 09:00",
            },
        ),
        ({"once": "2027-03-01 9:00"}, {"09:00": "09:00", "02:00": None, "09:01": None}),
        (
            {"every": "1d", "start": "2027-03-01 9:00"},
            {"09:00": "09:00", "02:00": None, "10:00": None},
        ),
        ({"cron": "*/5 * * * *"}, {"14:00": "14:00", "02:00": None, "02:05": "02:05"}),
        (
            {"daily": "09:00"},
            {"2027-03-03 10:00": "2027-03-03 09:00", "02:00": None, "09:00": "09:00"}
            | {"2027-03-03 09:00": "2027-03-02 09:00", "2027-03-03 09:01": None},
        ),
        (
            {"cron": "@hourly"},
            {"05:00": "05:00", "04:00": None, "05:00:01": None, "06:00": "06:00"},
        ),
        (
            {"cron": "@hourly"},
            {"2030-01-01 00:00": "2030-01-01 00:00", "04:30": None, "05:00": "05:00"},
        ),
        (
            {"every": "1h"},
            {"2030-01-01 00:00": "2030-01-01 00:00", "04:30": None, "05:30": "05:30"},
        ),
    ],
)
def test_which_slot_each_hit_runs_for_a_task_first_seen_at_one(keys, hits):
    simulator = Simulator("01:00", **keys)
    for now, slot in hits.items():
        assert simulator.hit(now) == (slot if slot in (None, "skipped") else at(slot)), now


@pytest.mark.parametrize("phase", [0, 2, 150, 269, 270, 271, 285, 298])
def test_a_jittery_monitor_with_the_same_period_misses_no_slot(phase):
    simulator, jitter = Simulator(every="5m", start="2027-03-01"), random.Random(phase)
    hits = [at("00:00") + 300 * n + phase + jitter.uniform(-4, 4) for n in range(500)]
    slots = [slot for now in hits if (slot := simulator.hit(now))]
    assert len(slots) >= 499 and slots == [slots[0] + 300 * n for n in range(len(slots))]


@pytest.mark.parametrize(
    ("before", "after", "due"),
    [
        (
            {"every": "1d"},
            {"every": "24h", "timeout": 5, "timezone": "Asia/Tokyo"},
            "2027-03-02 00:00",
        ),
        ({"daily": "2:40"}, {"cron": "40 2 * * *"}, "2027-03-02 02:40"),
        ({"daily": "5:00"}, {"daily": "5:00 am", "retries": 1}, "05:00"),
        ({"daily": "5:00"}, {"daily": "5:00", "timezone": "Europe/Madrid"}, "05:00"),
        ({"every": "1d"}, {"every": "4h"}, "07:00"),
        ({"every": "1d"}, {"every": "1h"}, "04:00"),
        ({"every": "1d"}, {"once": "2020-01-01"}, "2020-01-01 00:00"),
        ({"daily": "2:40"}, {"once": "2027-03-01 2:40"}, None),
        ({"daily": "2:40"}, {"every": "1d", "start": "2020-01-01 2:40"}, "2027-03-02 02:40"),
    ],
)
def test_edit_at_six_after_a_hit_at_three(before, after, due):
    simulator = Simulator(**before)
    simulator.hit("03:00")
    simulator.define("06:00", **after)
    assert simulator.next_due == (due and at(due))


def test_undoing_an_edit_brings_back_no_slot():
    simulator = Simulator(once="2020-01-01")
    assert simulator.hit("01:00")
    simulator.define("02:00", once="2019-01-01")
    assert simulator.hit("02:00")
    simulator.define("03:00", once="2020-01-01")
    assert simulator.hit("03:00") is None


@pytest.mark.parametrize("how", ["paused", "disabled", "removed"])
def test_a_task_that_was_away_is_healthy_and_does_not_catch_up(how):
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "failed")
    {
        "paused": lambda: simulator.pause("00:10"),
        "disabled": lambda: simulator.define("00:10", every="1h", enabled=False),
        "removed": lambda: simulator.load("00:10", parse()),
    }[how]()
    assert simulator.problems("09:00") == [] and simulator.hit("09:00") is None
    simulator.pause("09:30", False)
    simulator.define("09:30", every="1h")
    assert simulator.next_due == at("10:00")


@pytest.mark.parametrize("mistake", [{"name": "job", "evry": "1h"}, {"nmae": "job"}])
def test_a_broken_task_catches_up_once_fixed(mistake):
    simulator = Simulator(daily="02:40")
    simulator.load("01:00", parse(mistake))
    assert simulator.hit("03:00") is None
    simulator.define("04:00", daily="02:40")
    assert simulator.hit("04:00") == at("02:40")


def test_a_removed_task_is_kept_for_thirty_days():
    simulator = Simulator(daily="02:40")
    task_id = simulator.record.id
    simulator.load("01:00", parse())
    assert run_upkeep(simulator.state, at("2027-03-31 00:59")) == []
    assert run_upkeep(simulator.state, at("2027-03-31 01:01")) == [task_id]
    assert simulator.state.tasks == {}


def test_longest_overdue_first_then_file_order():
    times = {"c": "03:00", "b": "02:00", "a": "03:00", "later": "09:00"}
    state = State()
    reconcile.apply_file(
        state,
        parse(*({"name": n, "daily": t, "command": "x"} for n, t in times.items())),
        at("00:00"),
    )
    assert due_tasks(state, at("04:00"), PassRules()) == ["b", "c", "a"]
    assert forecast(state, RequestState(), [], at("00:00")).work_at == {"main": at("02:00")}


def test_overdue_counts_from_the_first_missed_slot():
    simulator = Simulator(cron="*/10 * * * *")
    assert simulator.problems("01:10") == []
    assert "overdue since 2027-03-01 00:10:00 UTC" in simulator.problems("01:11")[0]
    assert Simulator(once="2020-01-01").problems("00:30") == []


@pytest.mark.parametrize(("time", "runs"), [("01:00", False), ("01:30", True), ("02:00", False)])
def test_a_past_once_runs_unless_it_was_a_slot_of_an_earlier_schedule(time, runs):
    simulator = Simulator(every="1h")
    for now in ("00:00", "01:00", "02:00"):
        simulator.hit(now)
    simulator.define("02:10", once=f"2027-03-01 {time}")
    assert simulator.hit("02:10") == (at(time) if runs else None)


def test_a_slot_skipped_under_a_wrong_clock_does_not_strand_the_task():
    simulator = Simulator(daily="02:40", max_late="1h")
    assert simulator.hit("2028-03-01 12:00") == "skipped"
    assert simulator.hit("01:00") is None and simulator.hit("02:40") == at("02:40")


@pytest.mark.parametrize(
    ("keys", "hits"),
    [
        ({"cron": "*/5 * * * *"}, {"01:05": 0, "01:14:58": 0, "01:20:02": 1, "09:20": 95}),
        ({"every": "10m"}, {"01:00": 0, "01:47": 3, "01:49:50": 0}),
        ({"every": "1h", "start": "2020-01-01"}, {"01:00": 0, "04:00": 2}),
        ({"daily": "02:40"}, {"2027-03-08 03:00": 7}),
        ({"cron": "* * * * *"}, {"2037-03-01 00:00": 10_000}),
        ({"cron": "30 * * * *", "timezone": "Europe/Madrid"}, {"2027-11-01 01:00": 245 * 24 - 1}),
    ],
)
def test_how_many_slots_each_run_stands_in_for(keys, hits):
    simulator = Simulator("01:00", **keys)
    assert all(map(simulator.hit, hits))
    assert [attempt.missed for attempt in simulator.attempts] == list(hits.values())


@pytest.mark.parametrize(
    ("every", "warns"), [({"cron": "*/5 * * * *"}, True), ({"every": 300}, False)]
)
def test_a_monitor_that_jitters_around_cron_slots_gets_a_warning(every, warns):
    simulator = Simulator(**every)
    for number in range(1, 31):
        simulator.hit(at("00:00") + 300 * number + (2 if number % 3 else -2))
    warnings = simulator.problems("02:31", "warning")
    assert ["of its last 10 runs" in line and "Ping more" in line for line in warnings] == [
        True
    ] * warns


def test_slots_that_min_gap_or_a_reschedule_replaces_are_counted_without_a_warning():
    for keys, outcome in (({"min_gap": "1h"}, "ok"), ({}, "rescheduled")):
        simulator = Simulator(every="10m", **keys)
        for hour in range(5):
            simulator.hit(f"0{hour}:00", outcome, reschedule_at=at(f"0{hour}:55"))
        assert simulator.attempts[-1].missed >= 5 and simulator.problems("04:01", "warning") == []


def test_three_skips_in_a_row_are_a_problem_until_a_run():
    simulator = Simulator(daily="03:00", max_late="1h")
    for day, count in ((1, 0), (2, 0), (3, 1), (4, 1)):
        assert simulator.hit(now := f"2027-03-0{day} 08:00") == "skipped"
        assert len(simulator.problems(now)) == count
    assert simulator.hit("2027-03-05 03:30") and simulator.problems("2027-03-05 04:00") == []


@pytest.mark.parametrize("old_file", [[], [{"name": "job", "daily": "9:00", "command": "x"}]])
def test_a_last_hit_on_the_old_machine_loses_no_slot(old_file):
    simulator = Simulator("02:30", daily="02:40")
    simulator.load("02:39", parse(*old_file))
    simulator.define("02:45", daily="02:40")
    assert simulator.hit("02:45") == at("02:40") and simulator.attempts[0].missed == 0


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
@pytest.mark.parametrize(
    "keys",
    [{"once": "2027-03-01 9:00"}, {"daily": "9:00"}, {"every": "1d", "start": "2027-03-01 9:00"}],
)
def test_setting_the_zone_repeats_no_run(keys, zone):
    simulator = Simulator(**keys)
    assert simulator.hit("09:00")
    simulator.define("10:00", **keys, timezone=zone)
    assert simulator.hit("10:00") is simulator.hit("23:00") is None
    assert bool(simulator.hit("2027-03-02 23:00")) == ("once" not in keys)


def test_setting_the_zone_just_before_a_slot_loses_no_run():
    simulator = Simulator(daily="09:30")
    simulator.define("09:00", daily="09:30", timezone="Europe/Madrid")  # There it is 10:00.
    assert [simulator.hit(now) for now in ("09:01", "09:31", "23:59")] == [None, at("09:30"), None]


def test_a_retry_outlasts_a_corrected_clock():
    simulator = Simulator(once="2027-03-01 9:00", retries=1)
    simulator.hit("09:00", "failed")
    assert [simulator.hit(now) for now in ("02:00", "02:05")] == [None, at("09:00")]


@pytest.mark.parametrize(
    ("keys", "slots", "missed"),
    [
        ({"catch_up": 1}, ["05:00"], [4]),
        ({"catch_up": 3}, ["03:00", "04:00", "05:00"], [2, 0, 0]),
        ({"catch_up": 9}, ["01:00", "02:00", "03:00", "04:00", "05:00"], [0] * 5),
        ({"catch_up": 3, "max_late": "2h"}, ["skipped", "04:00", "05:00"], [0, 0]),
        ({"catch_up": 3, "min_gap": "1m"}, ["03:00"], [2]),
    ],
)
@pytest.mark.parametrize(
    "schedule", [{"cron": "@hourly"}, {"every": "1h", "start": "2027-03-01 1:00"}]
)
def test_catching_up_at_half_past_five(schedule, keys, slots, missed):
    simulator = Simulator(**schedule, **keys)
    ran = list(iter(lambda: simulator.hit("05:30"), None))
    assert ran == [slot if slot == "skipped" else at(slot) for slot in slots]
    assert [attempt.missed for attempt in simulator.attempts] == missed


def test_a_slots_retries_and_steps_end_before_the_backlog_goes_on():
    simulator = Simulator(cron="@hourly", catch_up=9, retries=1)
    hits = [("03:00", "failed"), ("03:01", "ok"), ("03:05", "rescheduled"), ("03:06", "ok")]
    slots = [simulator.hit(now, outcome) for now, outcome in hits + [("03:07", "ok")]]
    assert slots == [at("01:00"), None, at("01:00"), at("03:05"), at("02:00")]


def test_a_new_task_and_a_paused_one_have_no_backlog():
    simulator = Simulator("00:30", every="1h", start="2020-01-01", catch_up=9)
    assert [simulator.hit("00:30"), simulator.hit("00:30")] == [at("00:00"), None]
    simulator.pause("00:40")
    simulator.pause("05:30", False)
    assert [simulator.hit("05:30"), simulator.hit("06:00")] == [None, at("06:00")]


def test_a_task_that_often_waits_for_another_is_told_of_lanes():
    state, jobs = (
        State(),
        [{"name": n, "cron": "@hourly", "command": "x"} for n in ("dump", "mail")],
    )
    reconcile.apply_file(state, parse(*jobs), at("00:00"))
    for now in map(at, ("01:00", "02:00", "03:00")):
        for name, start, seconds in (("dump", now, 180), ("mail", now + 180, 1)):
            attempt = claims.claim(state, name, start, PassRules())
            outcomes.finish(
                state, name, attempt, AttemptResult("ok", seconds=seconds), start + seconds
            )
    [warning] = [p for p in health.assess(state, RequestState(), [], now) if p.level == "warning"]
    assert warning.task == "mail" and '"dump": give that task a "lane"' in warning.message
