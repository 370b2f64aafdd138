"""The one rule for which lanes start.

A lane starts if it has a turn that needs no hit: a step of a chain, a manual run or a queued run.
It also starts if it has not served the last hit, and a task was due by then. Running uses each of
these up, so a site comes to rest when its hits stop.
"""

import math
from collections.abc import Collection

from msgspec.structs import replace

from webcron.core import chains, deploys
from webcron.core.attempts import MANUAL, PAGE_SOURCES, TIMER
from webcron.core.claims import PassRules
from webcron.core.due import gap_end, waiting_runs
from webcron.core.request_state import Caller, Hit, RequestState
from webcron.core.state import State
from webcron.core.turns import Turn, next_round

MAX_GAP_WAIT = 60  # A "min_gap" with more than this left waits for a hit.
# Seconds between launches of a runner that keeps failing. Page views are many, so they wait longer.
BACK_OFF, PAGE_BACK_OFF = 2, 30
RESERVED_FOR = 5  # Whoever reserves a lane renews that, so a dead one holds nothing back.


def lanes_to_start(
    state: State, requests: RequestState, caller: Caller, now: float
) -> dict[str, list[Turn]]:
    """Return the lanes that need a runner, each with its turns.

    A lane with a claim or a launch is among them, since only its lock tells if its runner has died.
    """
    occupied, found = _occupied_lanes(state, requests), {}
    for lane in sorted(state.lanes() | occupied):
        turns = turns_in(lane, state, requests, caller, now)
        if (turns or lane in occupied) and not launch_error(lane, requests, now):
            found[lane] = turns
    return found


def launch_error(lane: str, requests: RequestState, now: float) -> str:
    """Return why the lane's last runner failed, until a hit comes that may try again."""
    launch, hit = requests.launches.get(lane), requests.hit
    if launch is None or launch.at > now or (hit.source == "cli" and hit.at > launch.at):
        return ""
    back_off = PAGE_BACK_OFF if hit.source in PAGE_SOURCES else BACK_OFF
    return launch.error if hit.wanted_at < launch.at + back_off else ""


def turns_in(
    lane: str, state: State, requests: RequestState, caller: Caller, now: float
) -> list[Turn]:
    """Return all that a runner of `caller` may start in the lane now, in order."""
    hit = requests.hit
    turns = next_round(state, now, pass_rules(lane, state, hit, caller))
    if requests.served.get(lane) == hit.wanted_at:
        turns = [one for one in turns if one.kind != "scheduled" or _is_in_chain(state, one)]
    # The server's runner can't start while a shell's holds the lane, so queued runs wait too.
    own = [
        one for one in turns if not (caller.in_shell and _is_for_server(state, one, hit, caller))
    ]
    if len(own) < len(turns) or caller.source == MANUAL:
        return [one for one in own if one.kind in ("follower", "manual")]
    return turns


def _is_for_server(state: State, turn: Turn, hit: Hit, caller: Caller) -> bool:
    """Whether the server has asked for it, and no hit from a shell has come since."""
    record = state.tasks[turn.name]
    if turn.kind == "follower":
        leader = next(iter(chains.ancestors(state, record)), record).last_run
        in_shell, asked_at = leader.in_shell, leader.ended
    elif turn.kind == "manual":
        in_shell, asked_at = record.last_run.requested_in_shell, record.last_run.requested_at or 0
    else:
        return turn.needs_hit and not hit.in_shell
    # With no waker, nobody else would start it.
    return caller.may_detach and not (in_shell or (hit.in_shell and hit.at >= asked_at))


def serves(caller: Caller, hit: Hit) -> bool:
    """Whether its runners do the hit's work. A server's hit must get the server's environment."""
    return caller.source != MANUAL and (hit.in_shell or not caller.in_shell)


def pass_rules(lane: str, state: State, hit: Hit, caller: Caller) -> PassRules:
    stays_awake = caller.may_detach and state.options.stay_awake > 0
    return PassRules(
        hit.source, lane, math.inf, stays_awake, hit.wanted_at, hit.at, caller.in_shell
    )


def needs_waker(
    state: State, requests: RequestState, caller: Caller, now: float, besides: Collection[str] = ()
) -> bool:
    """Whether there is work that no runner will come to. Each one asks this at its end."""
    if not caller.may_detach or deploys.is_replaced(requests, caller, now):
        return False
    work = lanes_to_start(state, requests, replace(caller, source=TIMER), now)
    # An occupied lane's runner may be a shell's, which leaves a follower to the server.
    with_follower = {lane for lane in work if any(one.kind == "follower" for one in work[lane])}
    unattended = (work.keys() - _occupied_lanes(state, requests)) | with_follower
    return bool(unattended - {*besides}) or next_gap_end(state, now) < math.inf


def next_gap_end(state: State, now: float) -> float:
    """Return the first moment at which a short "min_gap" lets a due queued run go."""
    ends = [
        end
        for record in map(state.by_id, state.queue.waiting)
        if record
        and now < (end := gap_end(state, record)) <= now + MAX_GAP_WAIT
        and not state.running(record)
        and any(run.due <= now and not run.waits_for_hit for run in waiting_runs(state, record))
    ]
    return min(ends, default=math.inf)


def is_reserved(lane: str, requests: RequestState, now: float) -> bool:
    return 0 < requests.reserved.get(lane, 0) - now <= 2 * RESERVED_FOR


def _occupied_lanes(state: State, requests: RequestState) -> set[str]:
    claimed = {record.claim.lane for record in state.tasks.values() if record.claim}
    return {*claimed, *(run.lane for run in state.queue.running.values()), *requests.launches}


def _is_in_chain(state: State, turn: Turn) -> bool:
    return chains.is_in_chain(state, state.tasks[turn.name])
