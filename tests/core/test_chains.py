"""What holds a leader up, and what its start does to its followers."""

import pytest

from tests.support.simulator import Simulator, at, messages, parse
from webcron.core import chains, claims, outcomes
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.due import next_due

NOW = at("01:00")


def chain(leader=(), **follower):
    """ "job", then "next", then "last"."""
    tasks = [
        {"name": "job", "every": "1h", **dict(leader)},
        {"name": "next", "after": "job", "retries": 1, "retry_delay": "9h", **follower},
        {"name": "last", "after": "next"},
    ]
    simulator = Simulator(NOW, every="1h")
    simulator.load(NOW, parse(*({"command": "x"} | one for one in tasks), notify="json://x"))
    return simulator


def run(simulator, name, now, outcome="ok"):
    attempt = claims.claim(simulator.state, name, at(now), PassRules())
    if outcome:
        outcomes.finish(simulator.state, name, attempt, AttemptResult(outcome, "no disk"), at(now))


@pytest.mark.parametrize(
    ("leader", "follower", "steps", "blocker"),
    [
        ({}, {}, [], "next"),
        ({}, {}, [("next", None)], "next"),
        ({}, {}, [("next", "ok")], "last"),
        ({}, {}, [("next", "ok"), ("last", "ok")], None),
        ({}, {}, [("next", "failed")], None),
        ({}, {}, [("next", "rescheduled")], None),
        ({"catch_up": 2}, {}, [("next", "failed")], "next"),
        ({"catch_up": 2}, {"retries": 0}, [("next", "failed")], None),
        ({"catch_up": 2}, {"min_gap": "2h"}, [("next", "failed")], None),
        ({}, {"enabled": False}, [], None),
        ({}, {"timeout": "never"}, [], None),
    ],
)
def test_what_holds_up_a_leader(leader, follower, steps, blocker):
    simulator = chain(leader, **follower)
    for name, outcome in [("job", "ok"), *steps]:
        run(simulator, name, "01:00", outcome)
    found = chains.blocker(simulator.state, simulator.record, at("02:00"))
    assert (found and found.task.name) == blocker


@pytest.mark.parametrize("outcome", ["failed", "rescheduled"])
def test_the_leaders_start_ends_a_followers_retries_and_reports_that(outcome):
    simulator = chain()
    run(simulator, "job", "01:00")
    run(simulator, "next", "01:00", outcome)
    run(simulator, "job", "02:00", "stopped")
    assert next_due(simulator.state, simulator.state.tasks["next"]) is None
    assert simulator.titles() == ["next failed"]
    assert '"job" started again' in simulator.problems("02:00")[0]


@pytest.mark.parametrize(
    ("keys", "last", "slots", "dropped"),
    [
        ({}, "ok", ["04:00"], 2),
        ({"catch_up": 2}, "ok", ["03:00", "04:00"], 1),
        ({"catch_up": 2}, "failed", [], 0),
    ],
)
def test_what_a_follower_owes_after_waiting_out_its_gap(keys, last, slots, dropped):
    simulator = chain(min_gap="1d", **keys)
    for name in ("job", "next", "last"):
        run(simulator, name, "01:00")
    for now, outcome in (("02:00", "ok"), ("03:00", "ok"), ("04:00", last)):
        run(simulator, "job", now, outcome)
    position = simulator.state.tasks["next"].position
    assert (position.triggers, position.dropped_slots) == ([*map(at, slots)], dropped)


def test_a_follower_whose_process_cannot_start_keeps_all_its_slots():
    state = chain(catch_up=3).state
    for slot in (NOW - 60, NOW):
        chains.trigger_followers(state, "job", slot, NOW)
    before = state.tasks["next"]
    claims.undo(state, before, claims.claim(state, "next", NOW, PassRules()))
    assert state.tasks["next"] == before and before.position.triggers == [NOW - 60, NOW]


def test_a_leaders_claim_that_is_undone_leaves_its_followers_retry():
    simulator = chain()
    run(simulator, "job", "01:00")
    run(simulator, "next", "01:00", "failed")
    state, before = simulator.state, simulator.state.copy()
    attempt = claims.claim(state, "job", at("02:00"), PassRules())
    claims.undo(state, before.tasks["job"], attempt)
    assert state == before and next_due(state, state.tasks["next"]) == at("10:00")


def test_a_follower_that_was_erased_since_the_last_sync_is_left_out():
    state = chain().state
    del state.tasks["last"]
    assert [one.task.name for one in chains.descendants(state, state.tasks["job"])] == ["next"]


def test_only_the_tasks_of_a_circle_stop():
    leaders = {"a": "b", "b": "c", "c": "a", "outside": "a"}
    parsed = parse(*({"name": name, "after": by, "command": "x"} for name, by in leaders.items()))
    assert list(parsed.tasks) == ["outside"] and len(messages(parsed)) == 3


def test_a_follower_gets_its_leaders_slot_and_has_its_own_retries():
    simulator = chain(retry_delay="5m")
    run(simulator, "job", "01:05")
    run(simulator, "next", "01:05", "failed")
    early, retry = (
        claims.claim(simulator.state, "next", at(t), PassRules()) for t in ("01:06", "01:10")
    )
    assert early is None and (retry.slot, retry.attempt) == (NOW, 2)
