"""Faults at random moments, under bursts of hits. `make soak` is the long form."""

import io
import json
import os
import random
import resource
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
import requests

import webcron
from tests.support.harness import TOKEN, children_of, process_table, program, send, task, wait_until
from tests.support.servers import Postgres
from webcron.backup.file import read_backup
from webcron.backup.site import Restore, back_up_site
from webcron.manage import control
from webcron.store import StoreError
from webcron.store.state import update_state
from webcron.tasks_file import TasksFile

KILLS = int(os.environ.get("SOAK_KILLS", 25))
SEEDS = [int(seed) for seed in os.environ.get("SOAK_SEEDS", "1").split()]
TOP = {"stay_awake": 2}


def note(label):
    """With a fixed label, so that a rename can't hide a second start."""
    return f'echo {label} $WEBCRON_SLOT "$WEBCRON_ARGS" $WEBCRON_ATTEMPT >> ran'


def in_lane(name, lane, command="true", **keys):
    """Its processes hold a file lock of the lane, so the next task can tell if any is left."""
    # A status of its own, because flock itself may be the process that a fault kills.
    alone = f"exec 9> {lane}.lock; flock -n -E 75 9; [ $? = 75 ] && echo {name} >> overlaps"
    return task(
        name, lane=lane, command=f"{alone}; {note(name)}; {command}", **{"every": "1s"} | keys
    )


TASKS = [
    in_lane("quick", "main"),
    in_lane("slow", "b", "sleep 0.2 & sleep 0.1", timeout=1),
    in_lane("hangs", "c", "exec sleep 99", every="5s", timeout=0.3),
    in_lane("fails", "b", "false", every="2s", retries=2, retry_delay=0),
    in_lane("backlog", "c", catch_up=3),
    task("counts", every="1s", call="jobs:count", timeout=2),
    in_lane("follows", "b", every=None, after="backlog"),
    in_lane("follows-too", "main", every=None, after="follows"),
    task("reused", on_demand=True, call="jobs:queued", reuse_process=True, lane="b"),
    in_lane(
        "queued", "c", 'echo "$WEBCRON_ARGS $WEBCRON_ATTEMPT" >> queued', every=None, on_demand=True
    ),
    *(in_lane(f"more-{n}", lane, "sleep 0.03") for n, lane in enumerate(["main", "b", "c"] * 2)),
]
JOBS = f"""
    import os

    def count(run):
        os.system({note("counts")!r})
        run.state["n"] = run.state.get("n", 0) + 1
        run.save()

    def queued(run, key):
        for name, line in (("ran", f"reused {{key}}"), ("queued", f'["{{key}}"]')):
            with open(name, "a") as file:
                file.write(f"{{line}} {{run.attempt}}\\n")
"""


class Faults:
    def __init__(self, site, server, postgres, seed):
        self.site, self.server, self.postgres = site, server, postgres
        self.random, self.done = random.Random(seed), Counter()
        self.kills, self.backup = 0, b""
        self.tasks = [one | {"cwd": str(site.folder)} for one in TASKS]
        self.queued, self.accounted = set(), {}
        self.quick = site.status().tasks["quick"].id

    def inject(self):
        weights = {self.kill_some: 60, self.kill_worker: 4, self.kill_all: 25, self.rewrite_file: 6}
        weights |= {self.enqueue: 25, self.stop: 4, self.rename: 4, self.deploy: 4}
        weights |= {self.deploy_into_new_folder: 2, self.back_up: 2, self.restore: 3}
        of_database = {self.restart_database: 3, self.refuse_writes: 3}
        weights |= of_database if self.postgres else {self.fail_writes: 4}
        [fault] = self.random.choices(list(weights), list(weights.values()))
        # Most faults wait for a task to begin. The others meet starting runners and idle times.
        begun, timeout = len(self.site.lines()), time.monotonic() + self.random.choice([0, 1, 1])
        wait_until(lambda: len(self.site.lines()) > begun or time.monotonic() > timeout)
        time.sleep(self.random.uniform(0, 0.05))
        with suppress(StoreError):  # A database that is read-only, or has just restarted.
            fault()
        self.done[fault.__name__] += 1

    def read_history(self):
        """Often, because it keeps only the last 50 attempts."""
        with self.site.store() as store:
            self.accounted |= {one.slot: 1 + one.missed for one in store.history([self.quick])}

    def enqueue(self):
        for _ in range(self.random.randint(1, 3)):
            key, after = str(self.random.random()), self.random.choice([None, None, 0.5])
            name, args = self.random.choice([("queued", [key]), ("reused", {"key": key})])
            self.queued.add(webcron.enqueue(name, args, key=key, after=after, tasks=self.site.path))

    def back_up(self):
        with self.site.store() as store:
            self.backup = b"".join(back_up_site(self.site.settings, store))

    def check_backup(self):
        try:
            read_backup(io.BytesIO(self.backup))
        except StoreError as error:  # `inject` would take it for a fault of the database.
            pytest.fail(str(error))

    def restore(self):
        if not self.backup:
            self.back_up()
        self.check_backup()
        self.expire_dead_lease()
        with self.site.store() as store:
            restore = Restore(self.site.settings, store, io.BytesIO(self.backup), with_tasks=False)
            [copy] = restore.apply(10)
            replaced = read_backup(io.BytesIO(store.read(copy))).items("history")
        self.accounted |= {one.slot: 1 + one.missed for one in replaced if one.task == self.quick}
        self.done["restores that got the locks"] += 1

    def deploy_into_new_folder(self):
        site, old_server, old_folder = self.site, self.server, self.site.path.parent
        (folder := site.folder / f"release-{self.done.total()}").mkdir()
        for name in (".env", "tasks.json"):
            shutil.copy(old_folder / name, folder)
        site.path, self.server = folder / "tasks.json", site.gunicorn(workers=2, cwd=folder)
        old_server.stop()
        if old_folder != site.folder:
            shutil.rmtree(old_folder, ignore_errors=True)

    def stop(self):
        control.stop(self.site.settings, "hangs", 0)

    def rename(self):
        *others, last = self.tasks
        new = "renamed" if last["name"] != "renamed" else TASKS[-1]["name"]
        self.tasks = [*others, last | {"name": new, "renamed_from": last["name"]}]
        self.site.tasks(*self.tasks, **TOP)

    def deploy(self):
        """An old machine gets a last hit. Its file lacks a task, and has another schedule."""
        old = [one | {"every": "2s"} if one["name"] == "slow" else one for one in self.tasks[1:]]
        path = self.site.write("old/tasks.json", json.dumps(TOP | {"tasks": old}))
        settings = self.site.settings
        with settings.open_store() as store:
            update_state(store, lambda state: TasksFile(path).sync(state, time.time()))

    def kill(self, pids):
        send(signal.SIGKILL, *pids)
        self.kills += len(pids)

    def kill_some(self):
        pids = self.site.processes()
        self.kill(self.random.sample(pids, min(self.random.choice([1, 1, 2, 4]), len(pids))))

    def kill_worker(self):
        self.kill(children_of(self.server.process.pid)[:1])

    def kill_all(self):
        self.kill(self.site.processes())

    def rewrite_file(self):
        text = json.dumps(TOP | {"tasks": self.random.sample(self.tasks, len(TASKS) - 1)})
        self.site.path.write_text(text[: self.random.choice([0, 40, len(text)])])
        time.sleep(self.random.uniform(0, 0.2))
        self.site.tasks(*self.tasks, **TOP)

    def fail_writes(self):
        def limit(size, pids):
            for pid in pids:
                with suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, highest))

        workers = children_of(self.server.process.pid)
        highest = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        limit(self.random.choice([0, 2000]), workers + self.site.processes())
        time.sleep(self.random.uniform(0, 0.5))
        limit(highest, workers + self.site.processes())

    def refuse_writes(self):
        for read_only in ("on", "off"):
            change = f"ALTER DATABASE site1 SET default_transaction_read_only = {read_only}"
            self.postgres.query(self.postgres.url("postgres"), change)
            time.sleep(self.random.uniform(0, 0.5))

    def restart_database(self):
        self.postgres.stop()
        self.postgres.start()

    def expire_dead_lease(self):
        """A dead holder's lease has up to 20 seconds left, in which nothing would be tested."""
        if self.postgres:
            url = self.site.settings.store
            held = self.postgres.query(url, "SELECT holder FROM webcron_lease")
            if held and set(self.site.processes()) <= set(self.site.wakers()):
                holders = ", ".join(f"'{holder}'" for (holder,) in held)
                self.postgres.query(url, f"DELETE FROM webcron_lease WHERE holder IN ({holders})")


def keep_hitting(faults, stop):
    """In bursts, with pauses that the waker has to fill."""
    rng = random.Random(1)
    while not stop.wait(rng.choice([0.02] * 30 + [1.5])):
        with suppress(requests.RequestException):
            faults.server.get(f"/tick?token={TOKEN}&wait=0")


@pytest.mark.parametrize("store", ["folder", "postgres"])
@pytest.mark.parametrize("seed", SEEDS)
def test_soak(site, store, seed, release):
    process_table()
    program("flock")
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if store == "postgres" else None
        site.set(WEBCRON_STORE=postgres.new_database() if postgres else site.folder / "store")
        site.write("jobs.py", JOBS)
        site.tasks(TASKS[0], TASKS[5])
        site.cli("tick", env=release(f"0.{3 - seed % 3}.0"))
        faults = Faults(site, site.gunicorn(workers=2), postgres, seed)
        site.tasks(*faults.tasks, **TOP)
        hitter = threading.Thread(target=keep_hitting, args=(faults, stop := threading.Event()))
        hitter.start()
        stack.callback(stop.set)
        while faults.kills < KILLS:
            faults.inject()
            faults.read_history()
            faults.expire_dead_lease()
        calm = time.time()
        for name, args in (("queued", ["last"]), ("reused", {"key": "last"})):
            faults.queued.add(webcron.enqueue(name, args, key="last", tasks=site.path))

        def all_run_again():
            faults.expire_dead_lease()
            faults.read_history()
            state = site.status().state
            starts = [state.last_run(record).started or 0 for record in state.tasks.values()]
            return len(starts) == len(TASKS) and min(starts) > calm and not state.queue.waiting

        wait_until(all_run_again, 60 + len(faults.queued))  # A busy lane's queue lags.
        stop.set()
        hitter.join()
        site.wait_for_runners()
        status, attempts = site.status(), Counter(site.lines())
        assert status.problems(setup_only=True) == status.state.all_running() == []
        assert [attempt for attempt, count in attempts.items() if count > 1] == []
        assert site.lines("overlaps") == []
        failed = {
            run["key"] for run in site.json("queue", "--state", "failed", "--tasks", site.path)
        }
        assert {line.split('"')[1] for line in site.lines("queued")} | failed == faults.queued
        faults.read_history()
        slots = faults.accounted
        assert sum(slots.values()) == round(max(slots) - min(slots)) + slots[min(slots)]
        assert {line.split()[0] for line in attempts if not line.endswith(" 1")} <= {"fails"}
        print(f"\n{store}: {faults.kills} kills, {len(attempts)} attempts, {dict(faults.done)}")
        print(f"{len(faults.queued)} queued, {len(failed)} failed; {sum(slots.values())} slots")
