"""Lanes, chains, the queue, kills and deploys, on the real rules and the real queue table."""

import heapq
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import pytest
from hypothesis import settings
from msgspec.structs import replace

from tests.support.simulator import at, parse
from webcron.alerts import rules as alert_rules
from webcron.core import chains, claims, health, lanes, outcomes, reconcile
from webcron.core.attempts import MANUAL, QUEUE, AttemptResult
from webcron.core.claims import PassRules
from webcron.core.forecast import due_times
from webcron.core.request_state import LaneRequest, Release, RequestState
from webcron.core.state import State
from webcron.core.turns import fits_budget, next_round
from webcron.queue import health as queue_health
from webcron.queue import rules as queue_rules
from webcron.queue.memory import MemoryDatabase
from webcron.queue.models import QueuedRun
from webcron.queue.table import Queue

START, BUDGET = at("2021-03-01 00:00"), 20
LANES = ("main", "b", "c")
LEADERS = {"pack": "export", "send": "pack", "note": "export"}
OUTCOMES = {"ok": 12, "failed": 4, "rescheduled": 1, "stopped": 1}


@dataclass
class Runner:
    release: Release
    event_at: float
    rules: PassRules
    began: float = 0
    ran: set = field(default_factory=set)


class Simulation:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), START
        self.state, self.requests, self.queue = State(), RequestState(), Queue(MemoryDatabase())
        self.events, self.numbers = [], count()
        self.holders, self.successors = {}, {}
        self.running, self.files = set(), {}  # What really goes on, apart from the code under test.
        self.starts, self.seen = Counter(), Counter()
        self.unreported, self.own_slots = set(), set()
        self.deploy()
        self.hit()

    def later(self, seconds, action):
        heapq.heappush(self.events, (round(self.now + seconds, 3), next(self.numbers), action))

    def run_until(self, end):
        for _ in range(5000):
            if not self.events or self.events[0][0] > end:
                return
            self.now, _, action = heapq.heappop(self.events)
            action()
        pytest.fail("The site does not come to rest.")

    def deploy(self):
        choose = self.rng.choice
        tasks = [{"name": name, "after": leader} for name, leader in LEADERS.items()]
        tasks += [{"name": "export", "every": "100s", "catch_up": choose([1, 4])}]
        tasks += [{"name": "busy", "every": "10s"}, {"name": "mail", "on_demand": True}]
        for task in tasks:
            task |= {"command": "x", "lane": choose(LANES), "min_gap": choose([0, 0, 0, 30])}
            task |= {"retries": choose([0, 2]), "retry_delay": choose([0, 150])}
        self.file = parse(*tasks, notify="json://x")
        self.release = Release(f"/releases/{next(self.numbers)}", "")

    def hit(self):
        self.requests.last_hit = self.now
        lanes.note_release(self.requests, self.release, self.now)
        reconcile.apply_file(self.state, self.file, self.now)
        self.state.queue = self.queue.summary()
        for lane in due_times(self.state, self.requests, [], self.now).due_lanes(self.now):
            self.wake(Runner(self.release, self.now, PassRules(lane=lane, wanted_at=self.now)))

    def enqueue(self):
        name, due = self.rng.choice(["mail", "mail", "export"]), self.now + self.rng.choice([0, 40])
        self.queue.add(QueuedRun(0, str(self.rng.randrange(30)), name, "{}", due, due, self.now))
        rules = PassRules("python", self.state.tasks[name].task.lane, wanted_at=0)
        self.wake(Runner(self.requests.release, self.now, rules))

    def run_now(self):
        record = self.state.tasks["export"].with_last_run(requested_at=self.now)
        self.state.tasks["export"], rules = record, PassRules(MANUAL, record.task.lane, wanted_at=0)
        self.wake(Runner(self.requests.release, self.now, rules))

    def wake(self, runner, may_ask=True):
        lane, wanted_at = runner.rules.lane, runner.rules.wanted_at
        if lane not in self.holders:
            wanted_at = max(wanted_at, lanes.occupy(self.requests, lane, runner.release))
            runner.rules, runner.began = replace(runner.rules, wanted_at=wanted_at), self.now
            self.holders[lane] = runner
            self.later(0.05, lambda: self.begin(runner))
        elif may_ask and lanes.ask(
            self.requests, lane, LaneRequest(runner.release, wanted_at, "tick")
        ):
            runner.ran = set(self.state.tasks)
            self.successors[lane] = runner

    def begin(self, runner):
        self.state.queue = self.queue.summary()
        for record, attempt in self.state.all_running():
            if attempt.lane == runner.rules.lane:
                self.finish(runner, record.id, attempt, "interrupted")
        self.take_turn(runner, is_first=True)

    def stands_down(self, runner):
        is_replaced = lanes.is_reserved(self.requests, runner.rules.lane, runner.release)
        return is_replaced or lanes.is_outdated(
            self.requests, runner.release, runner.event_at, self.now
        )

    def take_turn(self, runner, is_first=False):
        self.state.queue, rules = self.queue.summary(), runner.rules
        if (request := self.requests.lanes[rules.lane]).wanted_at > rules.wanted_at:
            rules = replace(rules, wanted_at=request.wanted_at, source=request.source)
        left = BUDGET - (self.now - runner.began)
        for turn in () if self.stands_down(runner) else next_round(self.state, self.now, rules):
            task = self.state.tasks[turn.name].task
            if is_first or fits_budget(
                turn, task, BUDGET, left, background=True, longest_recent_run=None
            ):
                return self.start(runner, turn, task, rules)
        return self.end(runner)

    def start(self, runner, turn, task, rules):
        name, lane = turn.name, rules.lane
        if turn.run:
            run = queue_rules.claimed(turn.run, task, str(next(self.numbers)), self.now, rules)
            assert self.queue.claim(turn.run, run) and queue_rules.may_begin(
                self.state, run, self.now
            )
            chains.begin_leader(self.state, self.state.tasks[name], self.now)
            attempt = run.running_attempt
            self.starts[run.id, run.queued_at, run.slot, run.attempt] += 1
        else:
            rules = replace(rules, source=MANUAL if turn.kind == "manual" else "tick")
            attempt = claims.claim(self.state, name, self.now, rules)
        self.seen[turn.kind] += 1
        assert runner.release == self.requests.release, "a runner of an old release went on"
        above = leaders_of(name)
        assert not any(one in (name, *above) or name in leaders_of(one) for one in self.running)
        if above and not self.is_rescheduled(name, attempt):
            assert self.files[above[0]] == attempt.slot, "it sees another run's file"
        self.running.add(name)
        self.files[name] = "half written"

        def end_attempt():
            self.running.remove(name)
            if self.rng.random() < 0.03:  # The runner is killed.
                return self.release_lane(lane)
            [outcome] = self.rng.choices(list(OUTCOMES), list(OUTCOMES.values()))
            if outcome == "ok" and not turn.run:
                self.files[name] = attempt.slot
            self.finish(runner, name, attempt, outcome)
            self.wake_others(runner, leave_out=lane)
            return self.take_turn(runner)

        self.later(self.rng.choice([0.01, 1, 12]), end_attempt)

    def is_rescheduled(self, name, attempt):
        """Reschedule gives a run a slot of its own."""
        if attempt.slot not in self.own_slots:
            return False
        assert self.files[LEADERS[name]] != "half written"
        return True

    def finish(self, runner, name, attempt, outcome):
        self.state.queue, result = self.queue.summary(), AttemptResult(outcome, f"at {self.now}")
        runner.ran.add(name)
        if attempt.source == QUEUE:
            run, task = self.state.queue.running[name], self.state.tasks[name].task
            self.queue.finish(
                after := queue_rules.after_outcome(run, task, result, self.now, runner.rules)
            )
            self.unreported |= {name} if after.state == "failed" else set()
        else:
            outcomes.finish(self.state, name, attempt, result, self.now)
            self.own_slots.add(self.state.tasks[name].position.reschedule_at)
        self.state.queue = self.queue.summary()

    def wake_others(self, runner, leave_out=None):
        self.state.queue = self.queue.summary()
        found = lanes.wakeups(self.state, self.requests, runner.rules, runner.ran, self.now)
        for one in () if self.stands_down(runner) else found:
            source = runner.rules.source if one.is_same_hit else "tick"
            rules = PassRules(source, one.lane, wanted_at=one.wanted_at)
            if one.lane != leave_out:
                self.wake(Runner(runner.release, runner.event_at, rules), bool(one.wanted_at))

    def end(self, runner):
        queue_health.add_due_alerts(self.state, self.now)
        alert_rules.add_due(self.state, self.problems(), self.now)
        self.unreported -= {
            one.subject for one in self.state.alerts if "queue" in one.body and not one.good_news
        }
        self.state.alerts = []
        stands_down = self.stands_down(runner)
        self.release_lane(runner.rules.lane)
        if not stands_down:
            self.wake_others(runner)
            end = lanes.next_gap_end(self.state, self.now)
            if end and lanes.begin_sleep(self.requests, runner.release, self.now, end):
                self.later(end - self.now + 0.002, lambda: self.wake_others(runner))

    def release_lane(self, lane):
        del self.holders[lane]
        if successor := self.successors.pop(lane, None):
            self.wake(successor)

    def problems(self):
        found = health.assess(self.state, self.requests, [], self.now)
        return [one for one in found if one.since <= self.now]


def leaders_of(name):
    return [LEADERS[name], *leaders_of(LEADERS[name])] if name in LEADERS else []


@pytest.mark.parametrize("seed", range(settings().max_examples // 12))
def test_all_work_is_done_once_in_its_order_and_the_site_comes_to_rest(seed):
    site = Simulation(seed)
    actions = {site.hit: 8, site.enqueue: 8, site.run_now: 1, site.deploy: 1}
    for _ in range(200):
        [action] = site.rng.choices(list(actions), list(actions.values()))
        site.later(gap := site.rng.choice([0.02, 3, 30, 200]), action)
        site.run_until(round(site.now + gap, 3))
        if site.rng.random() < 0.05:
            site.run_until(math.inf)
    for _ in range(30):
        site.later(600, site.hit)
        site.run_until(math.inf)
    runs, reported = (
        list(site.queue),
        {one.task for one in site.problems() if one.cause == "failed"},
    )
    assert {run.state for run in runs} <= {"done", "failed", "cancelled"} and site.holders == {}
    assert set(site.starts.values()) == {1} and len(site.seen) == 4
    assert site.queue.size() == sum(run.state == "failed" for run in runs)
    assert (
        site.unreported == set() and {run.task for run in runs if run.state == "failed"} <= reported
    )
    for name, record in site.state.tasks.items():
        assert not record.failure.message or (name in reported and record.failure.alert.alerted_at)
