"""What the owner is told while the site is still healthy."""

import pytest

from tests.support.simulator import Simulator, at, parse
from webcron.core import health
from webcron.core.request_state import RequestState

EVERY_MINUTE = {"cron": "* * * * *"}


def warnings(simulator, now, last_hit, gap):
    requests = RequestState(last_hit=at(last_hit), gaps={1: [gap, gap]})
    found = health.assess(simulator.state, requests, [], at(now))
    return " ".join(one.message for one in found if one.level == "warning")


@pytest.mark.parametrize(
    ("keys", "gap", "now", "is_warned"),
    [
        (EVERY_MINUTE, 60, "00:50", True),
        (EVERY_MINUTE, 60, "00:05", False),
        (EVERY_MINUTE, 3600, "00:50", False),
        ({"daily": "09:00"}, 60, "00:50", False),
    ],
)
def test_hits_that_stop_while_a_task_is_due(keys, gap, now, is_warned):
    text = warnings(Simulator(**keys), now, "00:00", gap)
    assert ("no hit has come for 50 minutes" in text) == bool(text) == is_warned


def test_missed_slots_name_the_gap_between_hits_until_stay_awake_covers_it():
    simulator = Simulator(**EVERY_MINUTE)
    for now in ("00:05", "00:10", "00:15"):
        simulator.hit(now)
    for stay_awake, is_warned in ((0, True), (200, True), (360, False)):
        simulator.load(
            "00:15",
            parse({"name": "job", "command": "true", **EVERY_MINUTE}, stay_awake=stay_awake),
        )
        text = warnings(simulator, "00:15", "00:15", 300)
        assert ("up to 5 minutes apart" in text) == bool(text) == is_warned


@pytest.mark.parametrize(
    ("until", "now", "is_warned"),
    [
        (None, "2027-03-08 08:59", False),
        (None, "2027-03-08 09:00", True),
        ("2027-04-01 00:00", "2027-03-20 09:00", False),
    ],
)
def test_a_pause_with_no_end_that_has_cost_slots_for_a_week(until, now, is_warned):
    simulator = Simulator(daily="09:00")
    simulator.pause("01:00", until=until)
    assert ("since 2027-03-01 09:00" in "".join(simulator.problems(now, "warning"))) == is_warned


@pytest.mark.parametrize("how", ["paused", "disabled", "removed"])
def test_the_failure_of_a_task_that_is_off_is_a_warning(how):
    simulator = Simulator(daily="09:00")
    simulator.hit("09:00", "failed", message="exit status 1")
    simulator.switch(how, "10:00", {"daily": "09:00"}, on=False)
    assert simulator.problems("10:00") == []
    assert simulator.problems("10:00", "warning") == ['Task "job" failed: exit status 1']
    assert bool(simulator.problems("2027-03-09 00:00", "warning")) == (how != "removed")
