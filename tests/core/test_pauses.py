"""The slots of a task that is paused, disabled or removed."""

import pytest

from tests.support.simulator import Simulator, at, parse
from webcron.core import claims, outcomes, pauses
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.forecast import forecast
from webcron.core.request_state import RequestState

HOWS = ["paused", "disabled", "removed"]


@pytest.mark.parametrize("how", HOWS)
def test_a_long_time_off_is_one_skip_that_counts_each_days_slots(how):
    simulator = Simulator("21:30", **(keys := {"cron": "@hourly", "timezone": "Europe/Berlin"}))
    simulator.switch(how, "21:45", keys, on=False)
    [so_far] = pauses.skips_so_far(simulator.record, at("23:30"))
    simulator.switch(how, "2027-03-03 01:30", keys, on=True)
    [skip] = simulator.record.position.skips
    assert how in skip.cause and (so_far.count, skip.count) == (2, 28)
    assert skip.days == {"2027-03-01": 1, "2027-03-02": 24, "2027-03-03": 3}
    assert simulator.hit("2027-03-03 02:00") and simulator.attempts[0].missed == 0


def test_a_pause_ends_by_itself_and_a_slot_at_its_end_runs():
    simulator = Simulator(cron="@hourly")
    simulator.pause("00:10", until="03:00")
    assert forecast(simulator.state, RequestState(), [], at("01:00")).first_at == at("03:00")
    assert simulator.record.upcoming_slots(at("01:00"), 1) == [at("03:00")]
    assert [simulator.hit(now) for now in ("02:59", "04:30")] == [None, at("04:00")]
    assert (simulator.record.position.skips[0].count, simulator.attempts[0].missed) == (2, 1)


@pytest.mark.parametrize("outcome", ["failed", "rescheduled"])
@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize(
    "keys", [{"once": "2027-03-01 3:00"}, {"daily": "3:00", "until": "2027-03-01"}]
)
def test_a_last_slot_goes_on_if_its_task_was_switched_off_while_it_ran(keys, how, outcome):
    simulator = Simulator(**(keys := keys | {"retries": 2}))
    simulator.hit(
        "03:00", outcome, meanwhile=lambda: simulator.switch(how, "03:00", keys, on=False)
    )
    assert simulator.hit("04:00") is None
    simulator.switch(how, "09:00", keys, on=True)
    assert simulator.hit("09:00") and simulator.hit("10:00") is None


def test_retries_that_a_pause_ends_are_a_failure():
    simulator = Simulator(daily="03:00", retries=2)
    simulator.hit("03:00", "failed")
    simulator.pause("03:01")
    simulator.pause("03:02", False)
    assert "a pause ended its retries" in simulator.problems("03:03")[0]


@pytest.mark.parametrize("how", HOWS)
def test_work_in_steps_goes_on_afterwards(how):
    simulator = Simulator(**(keys := {"cron": "0 3 1 * *"}))
    simulator.hit("03:00", "rescheduled")
    simulator.switch(how, "03:01", keys, on=False)
    assert simulator.hit("04:00") is None
    simulator.switch(how, "09:00", keys, on=True)
    assert simulator.hit("09:00") and simulator.next_due == at("2027-04-01 03:00")


def test_a_second_pause_is_not_blamed_for_the_first_ones_slots():
    simulator = Simulator(cron="0 3 1 * *")
    simulator.pause("01:00")
    simulator.pause("04:00", False)
    simulator.pause(now := "2027-03-20 00:00")
    assert simulator.problems(now, "warning") == [] and not pauses.skip_of_pause(simulator.record)
    simulator.pause("2027-04-02 00:00", False)
    assert [skip.count for skip in simulator.record.position.skips] == [1, 1]


@pytest.mark.parametrize(
    ("count", "cause"), [(2, "it was disabled"), (1, "it was removed from the tasks file")]
)
def test_a_follower_that_is_off_skips_its_leaders_slots(count, cause):
    simulator, state = (one := Simulator(every="1h")), one.state
    tasks = [{"name": "job", "every": "1h"}, {"name": "next", "after": "job", "enabled": False}]
    for entries in (tasks, tasks[:count]):
        simulator.load("00:00", parse(*(task | {"command": "x"} for task in entries)))
    for now in map(at, ("00:00", "01:00")):
        attempt = claims.claim(state, "job", now, PassRules())
        outcomes.finish(state, "job", attempt, AttemptResult("ok"), now)
    position = state.tasks["next"].position
    assert [(skip.cause, skip.count) for skip in position.skips] == [(cause, 2)]
    assert position.triggers == [] and position.next_slot is None


def test_a_skip_that_a_run_may_have_recorded_does_not_grow():
    simulator = Simulator(cron="@hourly")
    for start, end, hit in [("00:10", "02:10", "03:00"), ("03:10", "04:10", "04:20")]:
        simulator.pause(start)
        simulator.pause(end, False)
        simulator.hit(hit)
    assert [skip.count for skip in simulator.record.position.skips] == [2, 1]
