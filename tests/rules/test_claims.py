"""Which lane may start what: scheduled tasks, runs from the queue, and followers."""

import pytest

from tests.rules.simulator import Simulator, at, parse
from webcron.core import chains, claims, queueing
from webcron.core.chains import has_follower_from_other_lane
from webcron.core.claims import PassRules
from webcron.core.models import MANUAL, QueuedRun, QueueSummary

NOW = at("01:00")
RUN = QueuedRun(1, "key", "job", "{}", NOW, NOW, NOW)
CLAIMS = {
    "slot": lambda state, lane: claims.claim(state, "job", NOW, PassRules(lane=lane)),
    "by hand": lambda state, lane: claims.claim(state, "job", NOW, PassRules(MANUAL, lane=lane)),
    "queue": lambda state, lane: queueing.claim(state, RUN, NOW, PassRules(lane=lane)),
}


def with_queued_run(**keys):
    simulator = Simulator(NOW, every="1h", **keys)
    simulator.state.queue = QueueSummary({"job": RUN})
    return simulator


def with_followers(*followers):
    simulator = Simulator(NOW, every="1h")
    tasks = [{"name": "job", "every": "1h"}, *(one | {"after": "job"} for one in followers)]
    simulator.load(NOW, parse(*({"command": "x"} | one for one in tasks)))
    return simulator


@pytest.mark.parametrize("second", CLAIMS)
@pytest.mark.parametrize("first", CLAIMS)
def test_only_its_own_lane_starts_a_task_and_not_while_it_runs_in_another(first, second):
    simulator = with_queued_run(lane="old")
    assert CLAIMS[first](simulator.state, "new") is None
    assert CLAIMS[first](simulator.state, "old").lane == "old"
    simulator.define(NOW, every="1h", lane="new")
    assert CLAIMS[second](simulator.state, "new") is None


def test_queued_runs_wait_while_there_are_no_options_to_run_them_with():
    simulator = with_queued_run()
    assert queueing.due_runs(simulator.state, "main", NOW) == [RUN]
    simulator.state.meta.file_missing = True
    simulator.state.meta.file_problems = parse({"name": "broken"}).problems
    assert queueing.due_runs(simulator.state, "main", NOW) == []


@pytest.mark.parametrize(
    ("keys", "slots", "dropped"),
    [({}, ["03:00"], 2), ({"catch_up": 2}, ["02:00", "03:00"], 1), ({"enabled": False}, [], 0)],
)
def test_what_a_follower_owes_after_three_successes(keys, slots, dropped):
    simulator = with_followers({"name": "next"} | keys)
    for now in ("01:00", "02:00", "03:00"):
        simulator.hit(now)
    position = simulator.state.tasks["next"].position
    assert (list(position.triggers), position.dropped_slots) == ([*map(at, slots)], dropped)


@pytest.mark.parametrize(
    ("lane", "since", "now", "expected"),
    [
        ("b", "00:30", "01:30", True),
        ("b", "01:10", "01:30", False),  # It was due when the pass began, so it is pending.
        ("b", "00:30", "00:45", False),  # The clock has been set back.
        ("main", "00:30", "01:30", False),  # Its leader is in the same lane.
        ("c", "00:30", "01:30", False),
    ],
)
def test_which_followers_get_a_runner_when_their_lane_comes_free(lane, since, now, expected):
    simulator = with_followers({"name": "main"}, {"name": "b", "lane": "b"})
    simulator.hit("01:00")
    found = has_follower_from_other_lane(simulator.state, lane, at(since), at(now))
    assert found is expected


def test_a_follower_that_was_erased_since_the_last_sync_is_left_out():
    simulator = with_followers({"name": "erased"}, {"name": "kept"})
    del simulator.state.tasks["erased"]
    assert [one.task.name for one in chains.followers(simulator.state, "job")] == ["kept"]
