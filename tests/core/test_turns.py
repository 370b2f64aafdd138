"""Which lane may start what, and in which order."""

import pytest
from msgspec.structs import replace

from tests.support.simulator import Simulator, at, parse
from webcron.core import claims
from webcron.core.attempts import MANUAL
from webcron.core.claims import PassRules
from webcron.core.task import Task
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
    simulator.state.tasks["job"] = simulator.record.with_definition(id="job")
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


@pytest.mark.parametrize(
    ("slot_ran", "last_queued", "keys", "kinds"),
    [
        ("00:00", "00:55", {"every": "1h", "min_gap": "2m"}, "scheduled"),
        ("00:00", "00:59", {"every": "1h", "min_gap": "2m"}, ""),
        ("00:30", "00:55", {"every": "1h", "min_gap": "2m"}, "queued"),
        ("00:00", "00:55", {"every": "1h"}, "queued scheduled"),
        ("00:55", "00:53", {"every": "1m", "min_gap": "2m"}, "queued scheduled"),
        ("00:53", "00:55", {"every": "1m", "min_gap": "2m"}, "scheduled"),
    ],
)
def test_a_due_slot_goes_before_the_queued_runs_that_would_restart_its_gap(
    slot_ran, last_queued, keys, kinds
):
    simulator = Simulator(slot_ran, **keys)
    simulator.hit(slot_ran)
    totals = {simulator.record.id: QueueTotals("", at(last_queued), at(last_queued))}
    run = replace(RUN, task=simulator.record.id, due=0)
    simulator.state.queue = QueueSummary({run.task: [run]}, totals=totals)
    assert [turn.kind for turn in next_round(simulator.state, NOW, PassRules())] == kinds.split()


def test_a_slot_that_no_hit_has_seen_holds_up_no_queued_run():
    simulator = Simulator(every="1h", min_gap="2s")
    simulator.hit("00:00")
    run = replace(RUN, task=simulator.record.id, due=0)
    simulator.state.queue = QueueSummary({run.task: [run]})
    [turn] = next_round(simulator.state, NOW, PassRules(wanted_at=at("00:59")))
    assert turn.kind == "queued"


@pytest.mark.parametrize(
    ("delay", "hit_at", "has_turn"), [(0, 0, False), (0, 1, True), (2, 0, True)]
)
def test_a_reschedule_with_no_delay_needs_a_real_hit(delay, hit_at, has_turn):
    simulator = Simulator(NOW, every="1h")
    simulator.hit(NOW, "rescheduled", reschedule_at=NOW + delay)
    rules = PassRules(wanted_at=NOW + 5, hit_at=NOW + hit_at)
    assert bool(next_round(simulator.state, NOW + 5, rules)) is has_turn
