"""Which lanes start."""

import pytest
from msgspec.structs import replace

from tests.support.simulator import Simulator, at
from webcron.core import lanes
from webcron.core.attempts import MANUAL
from webcron.core.request_state import Caller, Deploy, Hit, Launch, RequestState
from webcron.queue.models import QueuedRun, QueueSummary

NOW = at("01:00")
SERVER = Caller(tasks="tasks.json", deploy=Deploy("", ""), source="tick", called_at=NOW)
CALLERS = {
    "server": SERVER,
    "shell": replace(SERVER, in_shell=True),
    "manual": replace(SERVER, source=MANUAL),
}
HIT = Hit(NOW, NOW)


def kinds(requests, caller, now=NOW):
    """The turns of a lane that has a due slot and a queued run. None if it doesn't start."""
    state = Simulator(NOW, every="1h").state
    run = QueuedRun(1, "key", state.tasks["job"].id, "{}", NOW, NOW, NOW)
    state.queue = QueueSummary({run.task: [run]})
    turns = lanes.lanes_to_start(state, requests, CALLERS[caller], now).get("main")
    return turns and " ".join(turn.kind for turn in turns)


@pytest.mark.parametrize(
    ("hit", "served", "caller", "expected"),
    [
        (Hit(), None, "server", "queued"),
        (Hit(), None, "shell", "queued"),
        (HIT, None, "server", "scheduled queued"),
        (HIT, NOW - 9, "server", "scheduled queued"),
        (HIT, NOW + 9, "server", "scheduled queued"),  # The clock was set back.
        (HIT, NOW, "server", "queued"),
        (HIT, NOW, "shell", "queued"),
        (HIT, None, "shell", None),
        (HIT, NOW, "manual", None),
        (Hit(NOW - 1, NOW - 1), None, "server", "queued"),  # From before the task was added.
        (replace(HIT, in_shell=True), None, "shell", "scheduled queued"),
        (replace(HIT, in_shell=True), None, "server", "scheduled queued"),
    ],
)
def test_scheduled_work_needs_a_hit_that_the_lane_has_not_served(hit, served, caller, expected):
    assert kinds(RequestState(hit=hit, served={"main": served}), caller) == expected


@pytest.mark.parametrize(
    ("error", "source", "hit_after", "starts"),
    [
        ("", "tick", -1, True),
        ("no fork", "tick", -1, False),
        ("no fork", "tick", 1, False),
        ("no fork", "tick", 2, True),
        ("no fork", "image", 29, False),
        ("no fork", "image", 30, True),
        ("no fork", "cli", -1, False),
        ("no fork", "cli", 0.1, True),
    ],
)
def test_a_lane_that_could_not_start_waits_for_a_hit(error, source, hit_after, starts):
    hit = Hit(NOW + hit_after, NOW + hit_after, source)
    requests = RequestState(hit=hit, launches={"main": Launch(NOW, error)})
    assert bool(kinds(requests, "server", NOW + 60)) is starts
