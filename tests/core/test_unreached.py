"""Why a chain's step was not reached."""

import pytest

from tests.support.simulator import Simulator, at, parse
from webcron.core import claims, outcomes, pauses
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.unreached import why_unreached

STEPS = [
    {"name": "job", "every": "1h", "max_late": "30m"},
    {"name": "next", "after": "job"},
    {"name": "last", "after": "next"},
]


@pytest.mark.parametrize(
    ("events", "retries", "expected"),
    [
        ("", 0, None),
        ("job:ok", 0, "next has not started yet"),
        ("job:ok next:ok", 0, None),
        ("job:failed", 0, "job failed"),
        ("job:failed", 1, "job failed, and will try again"),
        ("job:running", 0, "job has not ended yet"),
        ("job:late", 0, "job was skipped"),
        ("job:paused", 0, "job is paused"),
        ("job:ok next:timeout", 0, "next timed out"),
        ("job:ok next:stopped", 0, "next was stopped"),
        ("next:paused job:ok", 0, "next is paused"),
        ("job:ok next:failed last:manual", 0, None),
        ("job:ok next:failed next:manual", 0, None),
        ("job:failed next:manual last:ok", 0, None),
    ],
)
def test_why_the_last_step_was_not_reached(events, retries, expected):
    simulator = Simulator("01:00", every="1h")
    simulator.load("01:00", parse(*(one | {"command": "x", "retries": retries} for one in STEPS)))
    state = simulator.state
    for now, hour in ((at("01:00"), "job:ok next:ok last:ok"), (at("02:00"), events)):
        for name, event in (one.split(":") for one in hour.split()):
            now += 2400 if event == "late" else 1
            if event == "paused":
                state.tasks[name] = pauses.set_paused(state.tasks[name], True, at("01:30"))
                continue
            rules = PassRules("manual" if event == "manual" else "tick")
            attempt = claims.claim(state, name, now, rules)
            assert attempt
            if event not in ("running", "late"):
                result = AttemptResult("ok" if event == "manual" else event)
                outcomes.finish(state, name, attempt, result, now)
    found = why_unreached(state, state.tasks["last"], now)
    assert (found and f"{found.step.task.name} {found.reason}") == expected
