"""Stores and backups of each format, and the earlier releases, which these tests really run."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.harness import DATA, REPO, blocking_task, free_port, send, task, wait_until
from tests.support.queues import job, queued
from webcron import get_result
from webcron.core.attempts import RunningAttempt
from webcron.core.schedules import Every
from webcron.store.base import STATE
from webcron.store.history import History
from webcron.store.snapshot import FORMAT

FIXTURE = DATA / "format-1"
VERSIONS = {1: "0.1.0", 2: "0.2.0", 3: "0.3.0"}
COUNTER = "def count(run): run.state['n'] = run.shared['n'] = run.state.get('n', 0) + 1"


def stored_format(site):
    with site.store() as store:
        return json.loads(store.read(STATE))["meta"]["1"]["format"]


def values_in(document):
    if isinstance(document, dict):
        return [value for child in document.values() for value in values_in(child)]
    return [document]


@pytest.fixture(params=["folder", "backup", "database"])
def open_whole(site, request):
    """Gives the site a fixture's store, saves it again, and checks that no task lost a value."""

    def open_fixture(fixture):
        shutil.copy(fixture / "tasks.json", site.path)
        if request.param == "folder":
            shutil.copytree(fixture / "store", site.state_file.parent)
        elif request.param == "backup":
            site.cli("restore", fixture / "backup.json")
        else:
            postgres = request.getfixturevalue("postgres")
            site.set(WEBCRON_STORE=(url := postgres.new_database()))
            postgres.query(url, (fixture / "database.sql").read_text())
        site.update_state(lambda state: None)
        with site.store() as store:
            stored = json.loads(store.read(STATE))
        expected = json.loads((fixture / "store" / STATE).read_text())
        for old, new in zip(expected["tasks"].values(), stored["tasks"].values(), strict=True):
            old.pop("kept", None)
            old.get("last_run", {}).pop("queued_end", None)  # It only served the lane's turns.
            assert [value for value in values_in(old) if value not in values_in(new)] == []
        assert stored["meta"]["1"]["format"] == FORMAT and len(stored["alerts"]) == 1
        state = site.status().state
        with site.store() as store:
            history = History(store, state.meta.store_id)
            totals = [history.totals(record.id, "UTC") for record in state.tasks.values()]
        attempts = [entry for entry in site.history() if entry.outcome != "skipped"]
        assert sum(day.ok + day.failed for one in totals for day in one.days) == len(attempts)

    return open_fixture


def test_format_4_opens_whole(site, open_whole):
    open_whole(DATA / "format-4")
    check_runs_and_saved_state(site)
    status = site.status()
    with site.store() as store:
        totals = History(store, status.state.meta.store_id).totals(status.tasks["often"].id, "UTC")
    assert [(day.ok, day.missed, day.skipped) for day in totals.days] == [(3, 3, 6)]
    assert len(site.history()) == 9 and status.tasks["moved"].position.edit


def test_format_3_opens_whole(site, open_whole):
    open_whole(DATA / "format-3")
    check_runs_and_saved_state(site)
    history = [entry.task for entry in site.history()]
    assert sorted(history) == ["café", "counter", "mail", "mail", "retried"]


def check_runs_and_saved_state(site):
    runs = [get_result(key, tasks=site.path) for key in ("failed", "done", "waiting", "cancelled")]
    assert [(run.state, run.args, run.value) for run in runs] == [
        ("failed", {"order": 1}, None),
        ("done", {"order": 2}, {"sent": 2}),
        ("waiting", ["a"], None),
        ("cancelled", ["b"], None),
    ]
    assert "no address" in runs[0].error
    assert (site.user_state("counter"), site.user_state(None)) == ({"n": 1}, {"n": 1})


def test_format_2_opens_whole(site, open_whole):
    open_whole(DATA / "format-2")
    assert (site.user_state("counter"), site.user_state(None)) == ({"n": 1}, {"n": 1})
    history = sorted((entry.task, entry.outcome) for entry in site.history())
    assert history == [("café", "ok"), ("counter", "ok"), ("mail", "failed"), ("retried", "failed")]
    queue = [(run["key"], run["state"], run["args"]) for run in site.json("queue")]
    assert queue == [("failed", "failed", {"order": 1}), ("waiting", "waiting", {"order": 2})]


def test_format_1_opens_whole(site, open_whole):
    open_whole(FIXTURE)
    assert (site.user_state("counter"), site.user_state(None)) == ({"n": 1}, {"by": "counter"})
    outcomes = sorted(entry.outcome for entry in site.history())
    assert outcomes == ["failed", "failed", "ok", "rescheduled"]


def test_format_1_opens_in_mid_attempt_and_after_a_changed_schedule(site):
    stored = json.loads((FIXTURE / "store" / STATE).read_text())
    running = {"slot": 60, "attempt": 1, "started": 61, "deadline": 76, "source": "tick", "seen": 1}
    used_before = [[0.0, 60.0, {"type": "every", "period": 60.0, "start": 0.0}]]
    stored["tasks"]["1"] |= {"running": running, "used_before": used_before}
    site.write(f".webcron/{STATE}", json.dumps(stored))
    record = site.status().state.tasks["counter"]
    assert record.claim == RunningAttempt(60, 1, 61, 76, "tick", 1)
    assert record.position.used_before == [(0, 60, Every(60, 0))]


@pytest.mark.parametrize("format", VERSIONS)
def test_a_site_goes_on_where_it_stood(any_site, release, web, format):
    site, web.refuse, old_release = any_site, True, release(VERSIONS[format])
    site.write("jobs.py", COUNTER)
    tasks = [task("count", call="jobs:count"), task("once", once="2020-01-01"), task("paused")]
    tasks += [task("retried", command="false", retries=1), task("failed", command="false")]
    site.tasks(*tasks, notify=web.url.replace("http", "json"))
    site.cli("tick", code=1, env=old_release)
    site.cli("pause", "paused", env=old_release)
    before = json.loads(site.cli("status", "--json", code=1, env=old_release).stdout)["tasks"]

    def tasks_now():
        return [
            {key: row[key] for key in before[0]} for row in site.json("status", code=1)["tasks"]
        ]

    for command in ("check", "history", "backup copy.json", "next count"):
        site.cli(*command.split())
    assert tasks_now() == before and stored_format(site) == format
    assert json.loads((site.folder / "copy.json").read_text())["webcron_backup"] == FORMAT
    with site.store() as store:
        old_state = store.read(STATE)
        assert site.outcomes() == [] and store.read(f"state.format-{format}.json") == old_state
    assert tasks_now() == before and stored_format(site) == FORMAT and len(site.history()) == 5
    web.refuse = False
    site.make_alerts_due()
    site.make_due("count")
    assert site.outcomes() == [("count", "ok")] and site.user_state("count") == {"n": 2}
    assert b"failed failed" in web.requests[-1].body and web.requests[-1].code == 200
    site.set(WEBCRON_STORE="fresh")
    site.cli("restore", "copy.json")
    assert tasks_now() == before and site.user_state("count") == {"n": 1}
    assert not any(alert.title.startswith("webcron: ") for alert in site.status().state.alerts)


def test_an_alert_of_format_1_is_not_sent_again_to_an_entry_that_has_it(site):
    stored = json.loads((FIXTURE / "store" / STATE).read_text())
    stored["alerts"]["1"]["sent_to"] = ["digest"]
    site.write(f".webcron/{STATE}", json.dumps(stored))
    site.update_state(lambda state: None)
    [alert] = site.status().state.alerts
    assert {"digest/0", "digest/1"} <= set(alert.sent_to) and "webcron: " not in alert.title


def test_the_migration_turns_row_level_security_off(site, postgres):
    site.set(WEBCRON_STORE=(url := postgres.new_database()))
    postgres.query(url, (DATA / "format-2" / "database.sql").read_text())
    count = "SELECT count(*) FROM pg_class WHERE relrowsecurity"
    assert postgres.query(url, count) == [(5,)]
    site.update_state(lambda state: None)
    assert postgres.query(url, count) == [(0,)]


@pytest.mark.parametrize("format", VERSIONS)
def test_the_migration_waits_for_an_old_runner(any_site, release, format):
    site, code = any_site, "import webcron; webcron.tick(0)"
    site.tasks(blocking_task("long", **({"lane": "slow"} if format > 1 else {})))
    subprocess.run([sys.executable, "-c", code], cwd=site.folder, env=release(VERSIONS[format]))
    site.task_pid()
    assert site.tick().status == "busy" and stored_format(site) == format
    site.write("go", "")
    site.wait_for_runners()
    assert site.outcomes() == [] and stored_format(site) == FORMAT
    assert [entry.outcome for entry in site.history()] == ["ok"]


OLD_QUEUE = """
import webcron
webcron.enqueue("mail", [1], key="failed")
webcron.enqueue("mail", [2], key="later", after="1d")
webcron.enqueue("long", key="running")
webcron.enqueue("long", key="waiting")
"""


@pytest.mark.parametrize("way", ["in place", "backup", "beside its runner"])
@pytest.mark.parametrize("format", [2, 3])
def test_an_old_queue_goes_on_where_it_stood(any_site, release, request, way, format):
    site, old = any_site, release(VERSIONS[format])
    if site.settings.in_database:  # Release 0.2.0 starts no queued run without this.
        postgres, url = request.getfixturevalue("postgres"), site.settings.store
        postgres.query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET extra_float_digits = 1")
    site.tasks(job("mail", command="false"), blocking_task("long", on_demand=True), budget=60)
    subprocess.run([sys.executable, "-c", OLD_QUEUE], cwd=site.folder, env=old, check=True)
    site.task_pid()
    before = json.loads(site.cli("queue", "--json", env=old).stdout)
    assert site.json("queue") == before and len(site.status().state.all_running()) == 1
    site.cli(
        "enqueue", "mail", "--after", "1d", "--key", "later", env=old
    )  # Reading changed nothing.
    if way == "beside its runner":
        site.cli("enqueue", "long", "--key", "new")
    else:
        site.cli("backup", "copy.json", env=old)
        send(signal.SIGKILL, *site.processes())
        if site.settings.in_database:
            postgres.query(url, "DELETE FROM webcron_lease")
    site.write("go", "")
    site.wait_for_runners()
    if way == "backup":
        site.set(WEBCRON_STORE="fresh")
        site.cli("restore", "copy.json")
    wait_until(lambda: site.tick().status == "idle")
    interrupted = [] if way == "beside its runner" else [("running", "failed")]
    assert queued(site) == [("failed", "failed"), ("later", "waiting"), *interrupted]
    assert len(site.lines("pid")) == 3 - len(interrupted) and stored_format(site) == FORMAT
    assert len(site.status().problems()) == 1 + len(interrupted)
    if way != "backup" and site.settings.in_database:
        assert postgres.query(url, f"SELECT count(*) FROM webcron_queue_format_{format}") == [(4,)]
    elif way != "backup":
        with closing(
            sqlite3.connect(site.state_file.with_name(f"queue.format-{format}.sqlite"))
        ) as copy:
            assert copy.execute("SELECT count(*) FROM webcron_queue").fetchone() == (4,)


KILLED_AT_A_WRITE = """
import os, sys
from webcron.settings import Settings
from webcron.store.state import StateStore

store, writes = Settings().open_store(), iter(range(int(sys.argv[1])))

def counted(write):
    def wrapper(*args):
        if next(writes, None) is None:
            store.close()  # Saves the test from waiting for a lease to expire.
            os.kill(os.getpid(), 9)
        return write(*args)
    return wrapper

store.write, store.compare_and_swap = counted(store.write), counted(store.compare_and_swap)
StateStore(store).migrate()
"""


@pytest.mark.parametrize(("format", "writes"), [(1, 4), (2, 3), (3, 3)])
def test_the_migration_survives_a_kill_before_each_write_and_a_race(
    any_site, release, format, writes
):
    site, old_release = any_site, release(VERSIONS[format])
    site.write("jobs.py", COUNTER)
    site.tasks(task("count", call="jobs:count"))
    site.cli("tick", env=old_release)
    if format > 1:
        site.cli("enqueue", "count", "--after", "1d", "--key", "later", env=old_release)
    for done in range(writes):
        killed = subprocess.run(
            [sys.executable, "-c", KILLED_AT_A_WRITE, str(done)], cwd=site.folder
        )
        assert killed.returncode == -signal.SIGKILL and stored_format(site) == format
    site.cli("run", "count", env=old_release)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(site.update_state, [lambda state: None] * 4))
    assert site.user_state("count") == site.user_state(None) == {"n": 2} and site.outcomes() == []
    assert len(site.json("queue")) == (format > 1)


@pytest.mark.parametrize(
    ("any_site", "version"),
    [("folder", "0.1.0"), ("folder", "0.2.0"), ("postgres", "0.2.0"), ("folder", "0.3.0")],
    indirect=["any_site"],
)
def test_a_server_from_before_the_upgrade_asks_for_a_restart(any_site, release, tmp_path, version):
    site, port = any_site, free_port()
    site.tasks()
    command = [sys.executable, "-m", "gunicorn", f"-b127.0.0.1:{port}", "--no-control-socket"]
    server = site.start([*command, "webcron:create_app()"], port, env=release(version))
    assert server.tick().ok
    shutil.rmtree(tmp_path / version / "webcron")
    shutil.copytree(REPO / "webcron", tmp_path / version / "webcron")
    site.tasks(task("job"))
    reply = server.tick()
    assert reply.status_code == 503 and "restart the server" in reply.text
    site.wait_for_runners()
    assert site.outcomes() == [("job", "ok")]
