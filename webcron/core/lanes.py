"""The one rule for who starts a runner.

Each lane has a *wanted-at* time, which only a hit or the timer moves. A pass takes the scheduled
work that was due by then. Followers, manual runs and queued runs need no such time. Each of these
is used up by running, so a site comes to rest when its hits stop.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from webcron.core import chains
from webcron.core.attempts import QUEUE
from webcron.core.claims import PassRules
from webcron.core.due import gap_end, waiting_runs
from webcron.core.request_state import LaneRequest, Release, RequestState
from webcron.core.state import State
from webcron.core.turns import Turn, next_round

MAX_GAP_WAIT = 60  # A "min_gap" with more than this left waits for a hit.
MAX_FORMER_PATHS = 5


class Wakeup(NamedTuple):
    lane: str
    wanted_at: float
    is_same_hit: bool  # It goes on with a chain, so whoever waits for this pass waits for it too.


def wakeups(
    state: State, requests: RequestState, rules: PassRules, ran: Iterable[str], now: float
) -> list[Wakeup]:
    """The lanes that a pass has to wake.

    `rules` are those that it began with. `ran` has the ids of the tasks whose attempts it ended.
    """
    records = [record for record in map(state.by_id, ran) if record]
    relatives = {
        one.task.name for record in records for one in (record, *chains.relatives(state, record))
    }
    asked_at = requests.lanes[rules.lane].wanted_at if rules.lane in requests.lanes else 0
    found, latest = [], max(rules.wanted_at, asked_at)
    for lane in sorted({record.task.lane for record in state.tasks.values()}):
        if lane in requests.launches and requests.launches[lane].error:
            continue  # Only a hit tries again what could not start.
        if lane == rules.lane:
            # What the budget left pending waits, unless the lane has been asked again meanwhile.
            wanted_at, is_same_hit = asked_at, 0 < asked_at <= rules.wanted_at
            # Queued runs are never left pending, also those that have waited for this hit.
            turns = _turns(state, rules, lane, latest, now)
            wanted_at = latest if any(t.run and t.run.waits_for_hit for t in turns) else wanted_at
        elif lane in requests.lanes and requests.lanes[lane].is_deferred:
            wanted_at, is_same_hit = requests.lanes[lane].wanted_at, True
        else:
            turns = _turns(state, rules, lane, latest, now)
            is_same_hit = any(turn.name in relatives and not turn.run for turn in turns)
            wanted_at = latest if is_same_hit else 0
        if turns := _turns(state, rules, lane, wanted_at, now):
            is_same_hit |= any(turn.kind == "follower" for turn in turns)
            found.append(Wakeup(lane, wanted_at, is_same_hit))
    return found


def _turns(state: State, rules: PassRules, lane: str, wanted_at: float, now: float) -> list[Turn]:
    return next_round(state, now, replace(rules, source=QUEUE, lane=lane, wanted_at=wanted_at))


def next_gap_end(state: State, now: float) -> float | None:
    """The first moment at which a short "min_gap" lets a due queued run go."""
    ends = [
        end
        for record in map(state.by_id, state.queue.waiting)
        if record
        and now < (end := gap_end(state, record)) <= now + MAX_GAP_WAIT
        and not state.running(record)
        and any(run.due <= now and not run.waits_for_hit for run in waiting_runs(state, record))
    ]
    return min(ends, default=None)


def occupy(requests: RequestState, lane: str, release: Release) -> float:
    """For whoever has just taken a lane's lock. Returns the wanted-at time that it takes over."""
    old, requests.lanes[lane] = requests.lanes.get(lane), LaneRequest(release)
    return old.wanted_at if old and old.release == release else 0


def ask(requests: RequestState, lane: str, request: LaneRequest) -> bool:
    """For whoever finds a lane busy. Returns whether it must start a successor to the holder."""
    old = requests.lanes.get(lane, LaneRequest(request.release))
    is_hit = request.wanted_at > 0
    takes_lane = request.release.path != old.release.path or (
        is_hit and request.release != old.release
    )
    if takes_lane:
        requests.lanes[lane] = replace(request, has_successor=True)
    elif request.wanted_at > old.wanted_at:
        requests.lanes[lane] = replace(old, wanted_at=request.wanted_at, source=request.source)
    return takes_lane


def defer(requests: RequestState, lane: str, release: Release, wanted_at: float) -> None:
    """Leave a free lane to the next pass that ends."""
    wanted_at = max(wanted_at, occupy(requests, lane, release))
    requests.lanes[lane] = LaneRequest(release, wanted_at, is_deferred=True)


def is_reserved(requests: RequestState, lane: str, release: Release) -> bool:
    """Whether a successor of another release is waiting for the lane."""
    request = requests.lanes.get(lane)
    return request is not None and request.has_successor and request.release != release


def begin_sleep(requests: RequestState, release: Release, now: float, until: float) -> bool:
    """Returns False if another runner is already waiting out a gap that ends no later."""
    other = requests.sleeper
    if other and not _is_other_file(other[0], release) and now < other[1] <= until:
        return False
    requests.sleeper = release, until
    return True


def note_release(requests: RequestState, release: Release, hit_at: float) -> None:
    if requests.release != release:
        old = [requests.release.path] if requests.release else []
        paths = [path for path in (*requests.former_paths, *old) if path != release.path]
        requests.former_paths = paths[-MAX_FORMER_PATHS:]
        requests.release, requests.release_since = release, hit_at


def is_outdated(requests: RequestState, release: Release, since: float, now: float) -> bool:
    """Whether a hit has come with another tasks file `since` a runner or timer was set off."""
    latest = requests.release or release
    return since < requests.release_since <= now and _is_other_file(latest, release)


def _is_other_file(one: Release, other: Release) -> bool:
    return (one.path, one.digest) != (other.path, other.digest)
