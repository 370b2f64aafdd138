"""Which lane may start what, and in which order."""

import pytest
from msgspec.structs import replace

from tests.support.simulator import Simulator, at, parse
from webcron.core import claims, lanes
from webcron.core.attempts import MANUAL
from webcron.core.claims import PassRules
from webcron.core.request_state import LaneRequest, Launch, Release, RequestState
from webcron.core.task import MAIN_LANE, Task
from webcron.core.turns import Turn, fits_budget, next_round
from webcron.queue import rules as queue_rules
from webcron.queue.models import QueuedRun, QueueSummary, QueueTotals

NOW = at("01:00")
RUN = QueuedRun(1, "key", "job", "{}", NOW, NOW, NOW)


def claim_queued(state, lane):
    rules = PassRules(lane=lane)
    if not any(turn.run for turn in next_round(state, NOW, rules)):
        return None
    run = queue_rules.claimed(RUN, state.tasks["job"].task, "token", NOW, rules)
    state.queue = replace(state.queue, running={"job": run})
    return run


CLAIMS = {
    "slot": lambda state, lane: claims.claim(state, "job", NOW, PassRules(lane=lane)),
    "by hand": lambda state, lane: claims.claim(state, "job", NOW, PassRules(MANUAL, lane=lane)),
    "queue": claim_queued,
}


def with_queued_runs(*runs, **keys):
    simulator = Simulator(NOW, every="1h", **keys)
    simulator.state.queue = QueueSummary({"job": list(runs)})
    return simulator


@pytest.mark.parametrize("second", CLAIMS)
@pytest.mark.parametrize("first", CLAIMS)
def test_only_its_own_lane_starts_a_task_and_not_while_it_runs_in_another(first, second):
    simulator = with_queued_runs(RUN, lane="old")
    assert CLAIMS[first](simulator.state, "new") is None
    assert CLAIMS[first](simulator.state, "old").lane == "old"
    simulator.define(NOW, every="1h", lane="new")
    assert CLAIMS[second](simulator.state, "new") is None


def test_nothing_has_a_turn_while_there_are_no_options_to_run_it_with():
    state = with_queued_runs(RUN).state
    assert len(next_round(state, NOW, PassRules())) == 2
    state.meta.file_missing, state.meta.file_problems = True, parse({"name": "broken"}).problems
    assert next_round(state, NOW, PassRules()) == []


@pytest.mark.parametrize(
    ("run", "last_queued_end", "rules", "kinds"),
    [
        ({}, 0, {}, "scheduled queued"),
        ({"due": NOW - 1}, 0, {}, "queued scheduled"),
        ({"due": NOW - 1}, NOW + 1, {}, "scheduled queued"),
        ({}, 0, {"wanted_at": 0}, "queued"),
        ({}, 0, {"wanted_at": NOW - 60}, "queued"),
        ({}, 0, {"wanted_at": 0, "source": MANUAL}, ""),
        ({"waits_for_hit": True}, 0, {"wanted_at": 0}, ""),
        ({"waits_for_hit": True, "due": NOW + 2}, 0, {"wanted_at": NOW + 1}, "scheduled"),
        ({"waits_for_hit": True}, 0, {"wanted_at": NOW + 1}, "scheduled queued"),
    ],
)
def test_the_turns_of_a_pass(run, last_queued_end, rules, kinds):
    state = with_queued_runs(replace(RUN, **run)).state
    state.queue.totals["job"] = QueueTotals("job", ended=last_queued_end)
    assert [turn.kind for turn in next_round(state, NOW + 5, PassRules(**rules))] == kinds.split()


@pytest.mark.parametrize(
    ("kind", "timeout", "left", "longest", "background", "fits"),
    [
        ("scheduled", 15, 0, None, True, False),
        ("follower", 15, -9, None, True, True),
        ("follower", 15, 14, None, False, False),
        ("scheduled", 300, 18, None, False, True),
        ("scheduled", 15, 14, 0.5, False, False),
        ("queued", 5, 6, 99, False, True),
        ("queued", 300, 10, 0.5, False, True),
        ("queued", 300, 9.9, 0.5, False, False),
        ("queued", 300, 19, 12, False, False),
        ("queued", 300, 15, None, False, False),
    ],
)
def test_what_fits_into_a_budget_of_20(kind, timeout, left, longest, background, fits):
    turn, task = Turn(kind, "job", RUN if kind == "queued" else None), Task("job", timeout=timeout)
    assert (
        fits_budget(turn, task, 20, left, background=background, longest_recent_run=lambda: longest)
        is fits
    )


@pytest.mark.parametrize(("error", "woken"), [("", [MAIN_LANE]), ("no fork", [])])
def test_a_lane_that_could_not_start_waits_for_a_hit(error, woken):
    requests = RequestState(launches={MAIN_LANE: Launch("id", NOW, error)})
    wakeups = lanes.wakeups(with_queued_runs(RUN).state, requests, PassRules(lane="b"), [], NOW)
    assert [one.lane for one in wakeups] == woken


def test_a_hit_on_a_busy_lane_is_served_when_its_pass_ends():
    state, release = Simulator(NOW, every="1h").state, Release("tasks.json", "digest")
    requests, rules = RequestState(), PassRules(wanted_at=NOW - 9)
    lanes.occupy(requests, MAIN_LANE, release)
    assert lanes.wakeups(state, requests, rules, [], NOW) == []
    for hit in (NOW, NOW - 5):
        assert not lanes.ask(requests, MAIN_LANE, LaneRequest(release, hit))
    assert [one.wanted_at for one in lanes.wakeups(state, requests, rules, [], NOW)] == [NOW]
