"""Lists of times, weekdays, bounds, wall-clock periods, and tasks that follow others."""

import pytest

from tests.rules.simulator import Simulator, at, messages, parse
from webcron.core import claims, outcomes, reconcile
from webcron.core.claims import PassRules
from webcron.core.models import AttemptResult, State
from webcron.core.text import local_time

MADRID = {"timezone": "Europe/Madrid"}


@pytest.mark.parametrize(
    ("keys", "slots"),
    [
        ({"daily": ["17:30", "9:00"]}, "01 09:00, 01 17:30, 02 09:00, 02 17:30"),
        ({"daily": "9am, 5:30 pm", "days": "Tue"}, "02 09:00, 02 17:30, 09 09:00, 09 17:30"),
        ({"daily": "9:00", "days": ["mon", "Friday"]}, "01 09:00, 05 09:00, 08 09:00, 12 09:00"),
        ({"daily": "9:00", "days": "Sat - Mon"}, "01 09:00, 06 09:00, 07 09:00, 08 09:00"),
        (
            {"daily": "9:00", "days": "weekday", "start": "2027-03-04 9:00"},
            "04 09:00, 05 09:00, 08 09:00, 09 09:00",
        ),
        ({"daily": "23:59", "until": "2027-03-02"}, "01 23:59, 02 23:59"),
        ({"cron": "@daily", "until": "2027-03-03"}, "02 00:00, 03 00:00"),
        ({"every": "1h", "until": "2027-03-01 2:00"}, "01 01:00, 01 02:00"),
        (
            {"daily": ["2:30", "3:15"], "start": "2027-03-27", **MADRID},
            "27 02:30, 27 03:15, 28 03:00, 28 03:15",
        ),
        (
            {"every": "2w", "start": "2027-03-15 9:00", **MADRID},
            "15 09:00, 29 10:00, 12 10:00, 26 10:00",
        ),
        (
            {"every": "2w", "start": "2027-03-15 9:00", "wall_clock": True, **MADRID},
            "15 09:00, 29 09:00, 12 09:00, 26 09:00",
        ),
        ({"on_demand": True}, ""),
    ],
)
def test_the_slots_from_monday_the_first_of_march(keys, slots):
    record = Simulator(**keys).record
    found = [
        local_time(slot, record.task.timezone) for slot in record.upcoming_slots(at("00:00"), 4)
    ]
    assert ", ".join(f"{slot:%d %H:%M}" for slot in found) == slots


def test_a_list_of_times_in_words():
    text = Simulator(daily=["9:00", "17:30"], days="Mon-Thu").record.task.schedule_text
    assert text == "At 09:00 and 17:30 on Monday through Thursday (UTC)"


def test_an_ended_task_runs_its_last_slot_stays_healthy_and_can_be_extended():
    simulator = Simulator(daily="9:00", until="2027-03-02")
    assert simulator.hit("2027-03-05 00:00") == at("2027-03-02 09:00")
    assert simulator.attempts[0].missed == 1 and simulator.hit("2027-03-09 12:00") is None
    assert simulator.problems("2027-03-09 12:00") == []
    simulator.define("2027-03-09 12:00", daily="9:00", until="2027-04-01")
    assert simulator.next_due == at("2027-03-10 09:00")


def test_wall_clock_slots_are_counted_across_a_clock_change():
    simulator = Simulator(every="1d", start="2027-03-01 9:00", wall_clock=True, **MADRID)
    assert simulator.hit("2027-11-01 08:00") == at("2027-11-01 08:00")
    assert simulator.attempts[0].missed == 245


def chain(**follower):
    state = State()
    tasks = [{"name": "dump", "cron": "@hourly"}, {"name": "upload", "after": "dump", **follower}]
    reconcile.apply_file(state, parse(*(one | {"command": "x"} for one in tasks)), at("00:00"))

    def run(name, now, outcome="ok", source="tick"):
        if attempt := claims.claim(state, name, at(now), PassRules(source)):
            outcomes.finish(state, name, attempt, AttemptResult(outcome), at(now))
        return attempt

    return run


def test_a_follower_gets_its_leaders_slot_and_has_its_own_retries():
    run = chain(retries=1)
    assert run("dump", "01:05", "failed") and run("upload", "01:05") is None
    assert run("dump", "02:05") and run("upload", "02:05", "failed").slot == at("02:00")
    assert run("upload", "02:06") is None and run("upload", "02:10").attempt == 2
    assert run("upload", "02:20") is None
    assert run("dump", "02:30", source="manual") and run("upload", "02:31").slot == at("02:30")


@pytest.mark.parametrize(
    ("catch_up", "runs"), [(1, [("03:00", 2)]), (2, [("02:00", 1), ("03:00", 0)])]
)
def test_successes_that_pile_up_collapse(catch_up, runs):
    run = chain(catch_up=catch_up)
    assert all(run("dump", now) for now in ("01:00", "02:00", "03:00"))
    entries = list(iter(lambda: run("upload", "03:01"), None))
    assert [(e.slot, e.missed) for e in entries] == [(at(slot), missed) for slot, missed in runs]


def test_only_the_tasks_of_a_circle_stop():
    leaders = {"a": "b", "b": "c", "c": "a", "outside": "a"}
    parsed = parse(*({"name": name, "after": by, "command": "x"} for name, by in leaders.items()))
    assert list(parsed.tasks) == ["outside"] and len(messages(parsed)) == 3
