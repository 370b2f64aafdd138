"""Lanes, chains, the queue, kills and deploys, on the real hits, waker, passes and store.

Only the clock, the start of a process, a task's own work and the delivery of alerts are simulated.
"""

import io
import json
import math
import os
import random
from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import settings
from msgspec.structs import replace

import webcron
from tests.support.processes import Killed, Machine
from tests.support.simulator import at
from webcron.alerts.rules import record_delivery
from webcron.core.attempts import MANUAL, QUEUE, AttemptResult
from webcron.core.request_state import Caller
from webcron.dispatch.dispatcher import Dispatcher
from webcron.dispatch.waker import Waker
from webcron.manage import manual
from webcron.manage.status import Status
from webcron.runner.main import run_pass
from webcron.runner.protocol import RunnerArgs
from webcron.settings import Settings
from webcron.store import open_store
from webcron.store.state import StateStore

pytestmark = pytest.mark.slow

LANES = ("main", "b", "c")
LEADERS = {"pack": "export", "send": "pack", "note": "export"}
OUTCOMES = {"ok": 12, "failed": 4, "rescheduled": 1, "stopped": 1}


class Simulation:
    def __init__(self, seed, folder, monkeypatch):
        self.rng, self.folder, self.store = random.Random(seed), folder, str(folder / "store")
        self.machine = Machine(at("2021-03-01 00:00"), monkeypatch)
        self.running, self.files = set(), {}  # What really goes on, apart from the code under test.
        self.starts, self.seen, self.callers = Counter(), Counter(), {}
        self.alerts, self.own_slots = [], set()
        monkeypatch.setenv("WEBCRON_STORE", self.store)
        for name, stand_in in {
            "webcron.dispatch.loop.spawn": self.spawn_runner,
            "webcron.spawn.waker.spawn": self.spawn_waker,
            "webcron.runner.executor.Attempt": self.attempt,
            "webcron.runner.main.Sender.send_beside_pass": lambda *_: None,
            "webcron.runner.main.Sender.deliver": lambda _, due, __: self.deliver(due),
            "webcron.runner.protocol.Progress.send": lambda _: None,
            "webcron.runner.lane_pass.caller_is_listening": lambda: False,
            "webcron.dispatch.server_log._is_lasting_server": lambda: False,
            "webcron.dispatch.waker.file_signature": lambda _: None,  # Files have the real time.
            "webcron.dispatch.waker.POLL_EVERY": 3,
            "gc.freeze": lambda: None,
            "os.fsync": lambda _: None,
        }.items():
            monkeypatch.setattr(name, stand_in)
        self.deploy()
        self.hit()

    def deploy(self):
        choose = self.rng.choice
        tasks = [{"name": name, "after": leader} for name, leader in LEADERS.items()]
        tasks += [{"name": "export", "every": "100s", "catch_up": choose([1, 4])}]
        tasks += [{"name": "busy", "every": "10s"}, {"name": "mail", "on_demand": True}]
        for task in tasks:
            task |= {"command": "x", "lane": choose(LANES), "min_gap": choose([0, 0, 0, 30])}
            task |= {"retries": choose([0, 2]), "retry_delay": choose([0, 150])}
        top = {"notify": "json://x", "stay_awake": choose([0, 0, "1m"])}
        self.new_path = self.folder / str(self.machine.now) / "tasks.json"
        self.new_path.parent.mkdir()
        self.new_path.write_text(json.dumps(top | {"tasks": tasks}))

    def hit(self):
        self.path = self.new_path
        assert Dispatcher(Settings(self.path)).hit("tick", 0).error is None

    def enqueue(self):
        name, after = self.rng.choice(["mail", "mail", "export"]), self.rng.choice([0, 40])
        key = str(self.rng.randrange(30))
        webcron.enqueue(name, self.machine.now, key=key, after=after, tasks=self.path)

    def run_now(self):
        manual.request_run(Settings(self.path), "export", manual.Request(), 0)

    def kill_waker(self):
        self.machine.kill("waker")

    def spawn_waker(self, settings, module, argument, descriptors):
        caller, lock = msgspec.json.decode(argument, type=tuple[Caller, int])

        def work(lock):
            with open(lock):
                Waker(settings, caller, lock).run_while_needed()

        self.machine.start("waker", lambda own=os.dup(lock): work(own))  # noqa: B008
        return io.BytesIO()

    def spawn_runner(self, settings, module, argument, descriptors):
        args = msgspec.json.decode(argument, type=RunnerArgs)
        lock = replace(args.lock, handle=str(os.dup(int(args.lock.handle))))

        def work():
            self.callers[lock.lane] = args.caller
            with open_store(self.store) as store:
                store.adopt(lock)
                run_pass(args, StateStore(store), SimpleNamespace(shutting_down=False))

        self.machine.start("runner", work)
        return io.BytesIO()

    def deliver(self, due):
        self.alerts += due
        with open_store(self.store) as store:
            StateStore(store).update(lambda state: record_delivery(state, due, self.machine.now))

    def attempt(self, record, environment, store, store_id, job):
        return SimpleNamespace(run=lambda *_: self.do_work(record.task.name, record, job))

    def do_work(self, name, record, job):
        claim, above = job.claim, leaders_of(name)
        caller = self.callers[claim.lane]
        kind = claim.source if claim.source in (QUEUE, MANUAL) else "follower" if above else "slot"
        self.seen[kind] += 1
        self.starts[name, kind, job.queued_args, claim.slot, claim.attempt] += kind != "follower"
        assert caller.tasks == str(self.path), "a runner of an old deploy went on"
        assert not (caller.in_shell and kind == "slot")
        assert not any(one in (name, *above) or name in leaders_of(one) for one in self.running)
        if above and claim.slot in self.own_slots:  # Reschedule gives a run a slot of its own.
            assert self.files[above[0]] != "half written"
        elif above:
            assert self.files[above[0]] == claim.slot, "it sees another run's file"
        self.running.add(name)
        self.files[name] = "half written"
        self.machine.sleep(self.rng.choice([0.01, 1, 12]))
        self.running.remove(name)
        if self.rng.random() < 0.03:
            raise Killed
        [outcome] = self.rng.choices(list(OUTCOMES), list(OUTCOMES.values()))
        if outcome == "ok" and kind != QUEUE:
            self.files[name] = claim.slot
        self.own_slots |= {self.machine.now} if outcome == "rescheduled" else set()
        return AttemptResult(outcome, f"at {self.machine.now}")


def leaders_of(name):
    return [LEADERS[name], *leaders_of(LEADERS[name])] if name in LEADERS else []


@pytest.mark.parametrize("seed", range(max(1, settings().max_examples // 16)))
def test_all_work_is_done_once_in_its_order_and_the_site_comes_to_rest(seed, tmp_path, monkeypatch):
    site = Simulation(seed, tmp_path, monkeypatch)
    machine = site.machine
    actions = {site.hit: 8, site.enqueue: 8, site.run_now: 1, site.deploy: 1, site.kill_waker: 1}
    for _ in range(150):
        [action] = site.rng.choices(list(actions), list(actions.values()))
        machine.later(gap := site.rng.choice([0.02, 3, 30, 200]), action)
        machine.run_until(round(machine.now + gap, 3))
        if site.rng.random() < 0.05:
            machine.run_until(math.inf)
    for _ in range(30):
        machine.later(600, site.hit)
        machine.run_until(math.inf)
    status = Status(Settings(site.path))
    with open_store(site.store) as store:
        runs, size = list(store.open_queue()), store.open_queue().size()
    failed = [status.state.name_for_id(run.task) for run in runs if run.state == "failed"]
    reported = {one.task for one in status.current if one.cause == "failed"}
    alerted = {one.subject for one in site.alerts if "queue" in one.body and not one.good_news}
    assert {run.state for run in runs} <= {"done", "failed", "cancelled"} and not machine.alive
    assert max(site.starts.values()) == 1 and len(site.seen) == 4
    assert size == len(failed) and {*failed} <= reported & alerted
    for name, record in status.state.tasks.items():
        assert not record.failure.message or (name in reported and record.failure.alert.alerted_at)
