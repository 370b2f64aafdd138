"""Faults and an owner's actions at random moments, under hits. `make soak` is the long form."""

import os
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
import requests

import webcron
from tests.soak.faults import Faults
from tests.soak.ledger import Ledger
from tests.soak.owner import HOUR, Owner
from tests.soak.tasks import DAILY, JOBS, OF_OLD_RELEASE, TASKS
from tests.support.harness import TOKEN, process_table, program, wait_until
from tests.support.servers import Postgres
from webcron.manage import control
from webcron.store import StoreError

SECONDS = int(os.environ.get("SOAK_SECONDS", 10))
SEEDS = [int(seed) for seed in os.environ.get("SOAK_SEEDS", "1").split()]
MIN_KILLS = 25


def keep_hitting(owner, stop):
    """In bursts, with pauses that the waker has to fill."""
    rng = random.Random(1)
    while not stop.wait(rng.choice([0.02] * 30 + [1.5])):
        with suppress(requests.RequestException):
            owner.server.get(f"/tick?token={TOKEN}&wait=0")


def play(site, owner, faults, ledger, rng):
    """Draw until the time is up and the owner has done everything. Return what was done."""
    weights, done, end = faults.weights | owner.weights, Counter(), time.monotonic() + SECONDS
    while True:
        left = [action for action in owner.weights if not done[action]]
        if not left and faults.kills >= MIN_KILLS and time.monotonic() > end:
            return done
        assert time.monotonic() < end + 180, f"never done: {[one.__name__ for one in left]}"
        [action] = rng.choices(list(weights), list(weights.values()))
        action = rng.choice(left) if left and rng.random() < 0.5 else action
        wait_for_a_moment(site, rng)
        with suppress(StoreError):  # A database that is read-only, or has just restarted.
            done[action] += action() is not False
        ledger.read()
        faults.expire_dead_lease()


def wait_for_a_moment(site, rng):
    """Most draws wait for a task to begin. The others meet starting runners and idle times."""
    begun, timeout = len(site.lines()), time.monotonic() + rng.choice([0, 1, 1])
    wait_until(lambda: len(site.lines()) > begun or time.monotonic() > timeout)
    time.sleep(rng.uniform(0, 0.05))


def settle(site, owner, faults, ledger):
    """Switch everything on, and wait until each task has run and the queue is empty."""
    owner.undelete()
    control.resume(site.settings, None)
    calm = time.time()
    for name, args in (("queued", ["last"]), ("reused", {"key": "last"})):
        owner.queued.add(webcron.enqueue(name, args, key="last", tasks=site.path))

    def has_run(state, record):
        if record.task.name in DAILY:
            if 10 < record.next_slot - time.time() < 2 * HOUR:
                owner.move_daily(record.task.name, 3)
            return record.next_slot > calm + 2 * HOUR
        return (record.last_run.scheduled_start or state.last_run(record).started or 0) > calm

    def all_have_run():
        faults.expire_dead_lease()
        ledger.read()
        state = site.status().state
        assert len(state.tasks) == len(TASKS)
        waiting = [one for one in state.tasks.values() if not has_run(state, one)]
        return not waiting and not state.queue.waiting

    wait_until(all_have_run, 60 + len(owner.queued))  # A busy lane's queue lags.


@pytest.mark.parametrize("store", ["folder", "postgres"])
@pytest.mark.parametrize("seed", SEEDS)
def test_soak(site, store, seed, release):
    process_table()
    program("flock")
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if store == "postgres" else None
        site.set(WEBCRON_STORE=postgres.new_database() if postgres else site.folder / "store")
        site.write("jobs.py", JOBS)
        site.tasks(*(one for one in TASKS if one["name"] in OF_OLD_RELEASE))
        site.cli("tick", env=release(version := f"0.{3 - seed % 3}.0"))
        server, rng, ledger = site.gunicorn(workers=2), random.Random(seed), Ledger(site)
        server.tick()
        owner = Owner(site, server, ledger, rng, SECONDS)
        faults = Faults(site, owner, postgres, rng)
        ledger.read()
        hitter = threading.Thread(target=keep_hitting, args=(owner, stop := threading.Event()))
        hitter.start()
        stack.callback(stop.set)
        wait_until(lambda: time.time() > owner.start)  # An earlier move would add slots before it.
        done = play(site, owner, faults, ledger, rng)
        settle(site, owner, faults, ledger)
        stop.set()
        hitter.join()
        site.wait_for_runners()
        ledger.read()
        status, attempts = site.status(), site.lines()
        listed = site.json("queue", "--state", "failed", "--tasks", site.path)
        print(
            f"{store}, seed {seed}, from {version}: {faults.kills} kills, "
            f"{sum(done[one] for one in faults.of_store)} store faults, "
            f"{sum(done[one] for one in owner.weights if one != owner.enqueue)} owner's actions, "
            f"{len(attempts)} attempts, {len(owner.queued)} queued runs ({len(listed)} failed)"
        )
        assert status.problems(setup_only=True) == status.state.all_running() == []
        assert ledger.started_twice() == site.lines("overlaps") == []
        ran = {line.split('"')[1] for line in site.lines("queued")}
        assert ran | {run["key"] for run in listed} == owner.queued
        assert {line.split()[0] for line in attempts if not line.endswith(" 1")} <= {"fails"}
        assert ledger.wrong_sums(owner.start) == []
