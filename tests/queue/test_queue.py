"""Runs from the app's own code, on real processes."""

import errno
import io
import json
import random
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
from freezegun import freeze_time
from msgspec.structs import replace

import webcron
from tests.support.harness import blocking_task, free_port, program, send, snippet, task, wait_until
from tests.support.queues import enqueue, job, queued
from webcron.dispatch.dispatcher import Dispatcher
from webcron.store.machine_folder import local_path


def test_a_run_that_is_due_starts_without_a_hit_and_its_arguments_are_literal(any_site):
    site, text = any_site, "${HOME} $(touch hacked) é"
    site.write("jobs.py", "def job(run, a, b): print(a, b, run.slot.year)")
    site.tasks(job(), job("function", call="jobs:job", args={"a": 1, "b": "${SITE}"}, lane="b"))
    webcron.enqueue("job", {"text": text}, tasks=site.path)
    webcron.enqueue("function", {"b": text}, at=datetime(2020, 1, 1), tasks=site.path)
    wait_until(lambda: len(site.history()) == 2)
    site.wait_for_runners()
    assert site.lines() == [f'job {{"text":"{text}"}}'] and queued(site) == []
    assert site.history("function")[0].output == f"1 {text} 2020\n"
    assert site.status().requests.last_hit is None


def test_keys_order_and_cancelling(waiting_site):
    site = waiting_site
    site.tasks(job("a"), job("b"))
    for name, key, day in (
        ("a", "x", 3),
        ("b", "y", 2),
        ("a", "z", 1),
        ("a", "x", 4),
        ("b", "w", 5),
    ):
        assert (
            webcron.enqueue(
                name, [day], key=key, at=datetime(2020, 1, day, tzinfo=UTC), tasks=site.path
            )
            == key
        )
    assert webcron.cancel("w", tasks=site.path) and not webcron.cancel("w", tasks=site.path)
    first = {
        "key": "z",
        "task": "a",
        "due": "2020-01-01T00:00:00+00:00",
        "args": [1],
        "state": "waiting",
    }
    assert site.json("queue")[0] == first and "overdue" not in str(site.status().problems())
    site.tick()
    assert site.lines() == ["a [1]", "b [2]", "a [4]"] and not webcron.cancel("x", tasks=site.path)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("jbo", {}, 'Did you mean "job"'),
        ("job", {"args": {"a": {1}}}, "not JSON"),
        ("job", {"args": {7: 1}}, "must be text"),
        ("job", {"args": ["é" * 9000]}, "16 KB"),
        ("function", {"args": {"a": "é" * 2**19}}, "1 MB"),
        ("function", {"args": [1]}, "must be a dict"),
        ("ping", {"args": {"a": 1}}, "takes no arguments"),
        ("job", {"after": "1M"}, "ambiguous"),
        ("job", {"after": 5, "at": datetime(2030, 1, 1)}, "either"),
        ("job", {"at": "2030-01-01"}, "either"),
        ("job", {"key": "a\nb"}, "on one line"),
    ],
)
def test_a_wrong_call_queues_nothing(site, name, keys, message):
    site.tasks(job(), job("function", call="a:b"), task("ping", url="http://127.0.0.1"))
    with pytest.raises(ValueError, match=message):
        webcron.enqueue(name, **keys, tasks=site.path)
    assert not site.state_file.parent.exists()


def test_a_full_queue_and_a_store_that_is_down(any_site, monkeypatch):
    site = any_site
    site.tasks(job())
    monkeypatch.setattr("webcron.queue.health.MAX_RUNS", 5)
    site.tick()
    for key in "abcdab":
        webcron.enqueue("job", after="1d", key=key, tasks=site.path)
    assert "has 4 runs" in site.status().warnings()[0] and site.status().problems() == []
    webcron.enqueue("job", after="1d", tasks=site.path)
    with pytest.raises(ValueError, match="full"):
        webcron.enqueue("job", after="1d", tasks=site.path)
    assert "queue is full" in site.status().problems()[0] and webcron.cancel("a", tasks=site.path)
    webcron.enqueue("job", after="1d", tasks=site.path)
    monkeypatch.setenv("WEBCRON_STORE", f"postgres://127.0.0.1:{free_port()}/x")
    with pytest.raises(webcron.StoreError):
        webcron.enqueue("job", tasks=site.path)


def test_a_later_run_starts_at_the_first_hit_after_its_time_in_any_worker(any_site):
    site = any_site
    site.tasks(job())
    worker = Dispatcher(site.settings)
    wait_until(lambda: worker.hit("tick", 25) and worker.is_idle())
    site.cli("enqueue", "job", "--after", "0.5s", "--args", '{"n": 1}')
    wait_until(lambda: worker.hit("tick", 25).runs, 10)
    assert site.lines() == ['job {"n":1}'] and site.history()[0].started >= site.history()[0].slot


def test_reschedule_min_gap_max_late_and_followers(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.write(
        "jobs.py",
        "import webcron\ndef job(run):\n  if run.slot.year == 2020: raise webcron.Reschedule()",
    )
    site.tasks(
        job(call="jobs:job", max_late=1), job("spaced", min_gap="1h"), task("next", after="job")
    )
    for name in ("job", "spaced", "spaced"):
        webcron.enqueue(name, at=datetime(2020, 1, 1), tasks=site.path)
    assert site.outcomes() == [("job", "rescheduled"), ("spaced", "ok")]
    assert site.outcomes() == [("job", "ok")] and len(queued(site)) == 1


@pytest.mark.slow
def test_a_long_queue_holds_up_a_scheduled_task_by_one_run_and_outlasts_the_budget(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(command="sleep 0.1; echo queued >> ran"), task("scheduled"), budget=0.1)
    for _ in range(8):
        webcron.enqueue("job", tasks=site.path)
    site.set(WEBCRON_BACKGROUND="on")
    site.tick()
    wait_until(lambda: len(site.lines()) == 9)
    assert site.lines().index("scheduled") == 1


def test_the_runs_of_a_paused_or_removed_task_wait_and_an_overdue_queue_is_unhealthy(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job("paused"), job("removed"), job("late"))
    site.cli("pause", "paused")
    for name in ("paused", "removed"):
        webcron.enqueue(name, tasks=site.path)
    site.tasks(job("paused"), job("late"))
    assert site.outcomes() == [] and '"removed" is no longer' in site.status().warnings()[0]
    webcron.enqueue("late", tasks=site.path)
    with freeze_time(tz_offset=0) as clock:
        clock.tick(3700)
        removed, late = site.status().problems()
    assert late.startswith('The queue of task "late" is overdue') and "has queued runs" in removed


def test_a_running_task_queues_for_its_own_lane_and_another(any_site):
    site = any_site
    site.write(
        "jobs.py",
        """
        import os, time, webcron

        def job():
            webcron.enqueue("other"), webcron.enqueue("own")
            while not os.path.exists("ran"):
                time.sleep(0.02)
        """,
    )
    other = job("other", lane="b", command="echo other $OWN >> ran")
    site.tasks(task("job", call="jobs:job", env={"OWN": "leaked"}), job("own"), other)
    site.tick()
    wait_until(lambda: site.lines() == ["other", "own {}"])


def test_the_run_of_a_killed_runner_is_listed_as_failed(site):
    site.tasks(blocking_task("job", on_demand=True))
    key = site.cli("enqueue", "job").stdout.strip()
    site.task_pid()
    assert queued(site) == [(key, "running")]
    send(signal.SIGKILL, *site.processes())
    site.wait_for_runners()
    assert wait_until(site.outcomes) == [("job", "interrupted")]
    assert queued(site) == [(key, "failed")]


ENQUEUER = """
import os, sys, webcron
for number in range(12):
    key = f"{sys.argv[1]}-{number}"
    webcron.enqueue("job", [key], key=key)
    print(key, flush=True)
"""


@pytest.mark.slow
def test_eight_processes_queue_under_random_kills(any_site, request):
    site, rng = any_site, random.Random(1)
    site.tasks(job(command='echo "$WEBCRON_ARGS" >> ran'))
    commands = ([sys.executable, "-c", ENQUEUER, str(number)] for number in range(8))
    enqueuers = [
        subprocess.Popen(one, cwd=site.folder, stdout=subprocess.PIPE, text=True)
        for one in commands
    ]

    def expire_dead_leases():
        if site.settings.in_database and not site.processes():
            request.getfixturevalue("postgres").query(
                site.settings.store, "UPDATE webcron_lease SET expires = now()"
            )

    wait_until(site.lines, 60)
    for enqueuer in enqueuers[:3]:
        send(signal.SIGKILL, enqueuer.pid, *rng.sample(pids := site.processes(), min(len(pids), 2)))
        time.sleep(rng.uniform(0, 0.2))
    returned = {key for enqueuer in enqueuers for key in enqueuer.communicate()[0].split()}
    wait_until(lambda: expire_dead_leases() or site.tick().status == "idle", 60)
    started = Counter(json.loads(line)[0] for line in site.lines())
    assert set(started.values()) == {1} and {state for _, state in queued(site)} <= {"failed"}
    assert len(returned) >= 60 and returned <= {*started, *(key for key, _ in queued(site))}


@pytest.mark.parametrize("framework", ["flask", "django"])
def test_the_manuals_shops_send_their_mail(site, framework):
    site.write("mails.py", snippet("queue.md", "mails.py"))
    site.tasks(json.loads(snippet("queue.md", "task")))
    if framework == "flask":
        site.write("shop.py", snippet("queue.md", "flask"))
    else:
        subprocess.run(
            [sys.executable, "-m", "django", "startproject", "mysite", site.folder], check=True
        )
        site.write("mysite/urls.py", snippet("queue.md", "django"))
    server = site.gunicorn(app="shop:app" if framework == "flask" else "mysite.wsgi:application")
    assert server.get("/orders/17/confirm").ok
    assert wait_until(site.history)[0].output == "mail for order 17\n"


def test_a_run_of_a_new_task_starts_when_its_busy_lane_is_free(site):
    site.tasks(blocking_task("long"))
    site.tick(wait=0)
    site.task_pid()
    site.tasks(blocking_task("long"), job())
    webcron.enqueue("job", tasks=site.path)
    site.write("go", "")
    assert wait_until(site.lines) == ["job {}"]


@pytest.mark.parametrize("change", [{"args": [2]}, {"after": "1h"}, None])
def test_a_run_that_is_replaced_or_cancelled_since_it_was_read_is_not_claimed(waiting_site, change):
    site = waiting_site
    site.tasks(job())
    webcron.enqueue("job", key="x", tasks=site.path)
    with site.store() as store:
        [seen] = queue = store.open_queue()
        if change:
            webcron.enqueue("job", key="x", tasks=site.path, **change)
        else:
            webcron.cancel("x", tasks=site.path)
        assert not queue.claim(seen, replace(seen, token="new"))
    assert queued(site) == ([("x", "waiting")] if change else [])


def test_a_task_has_one_running_run_and_a_claim_may_be_repeated(waiting_site):
    waiting_site.tasks(job())
    enqueue(waiting_site, "job", 2)
    with waiting_site.store() as store:
        one, other = queue = store.open_queue()
        claims = [queue.claim(run, replace(run, token=run.key)) for run in (one, one, other)]
    assert [run and run.key for run in claims] == ["0", "0", None]


def test_an_old_sqlite_is_named(site, monkeypatch):
    site.tasks(job())
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 7, 17))
    with pytest.raises(webcron.StoreError, match=r"needs SQLite 3\.24"):
        webcron.enqueue("job", tasks=site.path)
    assert site.tick().error is None


def test_a_key_replaces_a_run_of_the_same_task_only_and_cancel_takes_all(waiting_site):
    site = waiting_site
    site.tasks(job("mail"), job("invoice"))
    for name in ("mail", "invoice", "mail"):
        webcron.enqueue(name, key="order-17", tasks=site.path)
    assert sorted(site.outcomes()) == [("invoice", "ok"), ("mail", "ok")]
    for name in ("mail", "invoice"):
        webcron.enqueue(name, key="order-17", tasks=site.path)
    assert webcron.cancel("order-17", tasks=site.path) and queued(site) == []


def test_queued_runs_leave_the_state_alone_and_still_show_as_the_tasks_last_run(site):
    site.write("jobs.py", "def job(run, number): print(run.last_success and 'after a success')")
    site.tasks(job(call="jobs:job"))
    site.tick()
    stored = [site.state_file, site.state_file.with_name("journal.json")]
    before = [path.read_bytes() for path in stored]
    enqueue(site, "job", 2)
    wait_until(lambda: len(site.history()) == 2)
    site.wait_for_runners()
    assert [path.read_bytes() for path in stored] == before
    assert [entry.output for entry in site.history()] == ["after a success\n", "None\n"]
    assert site.json("status")["tasks"][0]["last_outcome"] == "ok"


def test_a_queued_run_takes_at_most_two_fsyncs(site):
    strace = [program("strace"), "-fo", site.folder / "calls", "-e", "trace=fsync,fdatasync"]
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(call="builtins:dict"), budget=600)
    site.tick()
    enqueue(site, "job", 40)
    subprocess.run([*strace, sys.executable, "-m", "webcron", "tick"], cwd=site.folder, check=True)
    assert queued(site) == [] and 40 <= sum("sync(" in line for line in site.lines("calls")) <= 80


def test_a_run_whose_claim_is_always_refused_ends_the_pass_with_a_problem(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job())
    site.tick()
    enqueue(site, "job", 1)
    with closing(sqlite3.connect(site.state_file.with_name("queue.sqlite"))) as database:
        database.execute(
            "CREATE TRIGGER no BEFORE UPDATE ON webcron_queue BEGIN SELECT RAISE(IGNORE); END"
        )
    site.set(WEBCRON_BACKGROUND="on")
    assert "can't be saved" in site.tick().error
    site.wait_for_runners()
    assert "can't be saved" in site.status().problems()[0]


@pytest.mark.parametrize("cause", ["not a database", "built without it"])
def test_scheduled_tasks_go_on_beside_a_queue_that_cannot_be_read(site, monkeypatch, cause):
    site.tasks(job(), task("scheduled"))
    site.cli("enqueue", "job", "--after", "1h")
    if cause == "not a database":
        site.write(".webcron/queue.sqlite", "damaged" * 100)
    else:
        monkeypatch.setenv(
            "PYTHONPATH",
            str(
                site.write(
                    "lib/sitecustomize.py", "import sys; sys.modules['_sqlite3'] = None"
                ).parent
            ),
        )
    site.cli("tick")
    assert site.lines() == ["scheduled"] and cause in site.cli("status", code=1).stdout
    assert cause in site.cli("enqueue", "job", code=1).stderr


def test_a_disk_that_is_too_full_for_the_queue_is_named(site, monkeypatch):
    site.run_one()

    class NearlyFull(io.BytesIO):
        def write(self, data):
            if len(data) > 50_000:
                raise OSError(errno.ENOSPC, "No space left on device")

    site.write(".webcron/queue.sqlite", "unreadable" * 100)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: NearlyFull())
    problems = site.status().problems()
    assert problems and all("the disk is full" in one and "move it" not in one for one in problems)


def test_with_no_folder_for_signals_each_hit_asks_the_database(site, postgres):
    site.set(WEBCRON_STORE=postgres.new_database(), WEBCRON_BACKGROUND="off")
    site.tasks(job())
    (blocked := Path(local_path(site.settings.store))).write_text("a file in the folder's place")
    worker = Dispatcher(site.settings)
    wait_until(lambda: time.time() > site.path.stat().st_ctime + 0.05)
    assert [worker.hit("tick", 25).status for _ in range(2)] == ["idle", "idle"]
    site.cli("enqueue", "job")
    status = worker.hit("tick", 25).status
    blocked.unlink()
    assert status == "ran"


@pytest.mark.slow
def test_with_background_off_quick_runs_use_half_the_budget_and_the_rest_is_counted(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(command="sleep 0.1", timeout="5m"), budget=4)
    enqueue(site, "job", 60)
    reply = site.tick()
    assert reply.runs[-1].started - reply.runs[0].started > 1
    assert reply.pending == 60 - len(reply.runs) > 30 and {r.outcome for r in reply.runs} == {"ok"}


def test_with_background_off_what_a_task_queues_runs_or_is_counted(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.write(
        "jobs.py", "from webcron import enqueue\ndef job(): enqueue('own'); enqueue('other')"
    )
    site.tasks(task("job", call="jobs:job"), job("own", timeout=1), job("other", lane="b"))
    reply = site.tick()
    assert ([run.task for run in reply.runs], reply.pending) == (["job", "own"], 1)


@pytest.mark.slow
def test_stop_and_live_output_reach_a_queued_run(any_site):
    site = any_site
    site.tasks(blocking_task("job", on_demand=True, retries=1, retry_delay=0))
    enqueue(site, "job", 1)
    wait_until(lambda: (s := site.status()).live_output(s.tasks["job"]))
    site.cli("stop", "job")
    site.wait_for_runners()
    with site.store() as store:
        assert [run.state for run in store.open_queue()] == ["cancelled"]


def test_scheduled_tasks_go_on_beside_a_queue_that_cannot_be_written(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(), task("scheduled"))
    enqueue(site, "job", 1)
    with closing(sqlite3.connect(site.state_file.with_name("queue.sqlite"))) as database:
        database.execute("DROP TABLE webcron_queue_size")
        database.execute("CREATE VIEW webcron_queue_size AS SELECT 1 size, 0 bytes, 0 serial")
    assert "No queued run can start" in site.tick().error and site.lines() == ["scheduled"]
