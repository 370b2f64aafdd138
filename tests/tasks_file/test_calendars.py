"""Lists of times, weekdays, bounds, wall-clock periods, and tasks that follow others."""

import pytest

from tests.support.simulator import Simulator, at
from webcron.text import local_time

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
