"""Which slot a manual run takes."""

import pytest

from tests.support.simulator import Simulator, at
from webcron.core.attempts import AttemptResult
from webcron.core.outcomes import history_entry


def ask(simulator, now, request):
    record = simulator.record.with_last_run(requested_at=at(now), request=request)
    simulator.state.tasks["job"] = record


@pytest.mark.parametrize(
    ("keys", "slot", "missed", "then_hit_runs"),
    [
        ({}, "03:00", 2, None),
        ({"max_late": "1m"}, "03:00", 2, None),
        ({"catch_up": 2}, "02:00", 1, "03:00"),
        ({"min_gap": "1d"}, "03:00", 2, None),
        ({"enabled": False}, "03:30", 0, None),
    ],
)
def test_it_is_the_run_of_the_slot_that_is_due(keys, slot, missed, then_hit_runs):
    simulator = Simulator(cron="@hourly", **keys)
    simulator.hit("00:10")
    assert simulator.hit("00:20", source="manual") == at("00:20")
    assert simulator.hit("03:30", source="manual") == at(slot)
    assert simulator.attempts[-1].missed == missed
    assert simulator.hit("03:31") == (then_hit_runs and at(then_hit_runs))


@pytest.mark.parametrize(("now", "is_extra"), [("02:59", True), ("03:00", False), ("03:01", False)])
def test_it_is_extra_only_before_the_moment_of_the_slot(now, is_extra):
    simulator = Simulator(daily="03:00")
    simulator.hit("01:00")
    simulator.hit(now, source="manual")
    entry = history_entry("job", attempt := simulator.attempts[-1], AttemptResult("ok"))
    assert attempt.is_extra == entry.is_extra == is_extra


def test_it_has_the_slots_retries_and_alerts():
    simulator = Simulator(daily="03:00", retries=1)
    simulator.hit("01:00")
    simulator.hit("04:00", "failed", source="manual")
    assert simulator.next_due == at("04:05") and simulator.titles() == []
    assert simulator.hit("04:06", "failed", source="manual") == at("03:00")
    assert simulator.titles() == ["job failed"]


def test_a_first_trial_before_any_hit_takes_no_slot_and_alerts_nobody():
    simulator = Simulator(every="1h")
    assert simulator.hit("00:05", "failed", source="manual") == at("00:05")
    assert simulator.titles() == [] and simulator.hit("00:10") == at("00:00")


@pytest.mark.parametrize(
    ("request_", "hit_first", "slots"),
    [
        ("extra", False, ["04:00", "03:00"]),
        ("slot", False, ["03:00"]),
        ("slot", True, ["03:00"]),
        ("either", True, ["03:00", "04:00"]),
    ],
)
def test_a_request_and_a_hit(request_, hit_first, slots):
    simulator = Simulator(daily="03:00")
    simulator.hit("01:00")
    ask(simulator, "04:00", request_)
    for source in ["tick", "manual"] if hit_first else ["manual", "tick"]:
        if source == "tick" or simulator.record.last_run.requested_at:
            simulator.hit("04:00", source=source)
    assert [attempt.slot for attempt in simulator.attempts] == [*map(at, slots)]
