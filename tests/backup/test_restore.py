"""A restore keeps every queued run, waits for a busy site, and survives being killed."""

import io
import itertools
import json
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from freezegun import freeze_time
from msgspec.structs import replace

import webcron
from tests.support.harness import Site, blocking_task, task, wait_until
from webcron.backup.file import make_backup, read_backup
from webcron.core import fates
from webcron.core.attempts import HistoryEntry, RunningAttempt
from webcron.dispatch.hits import new_caller
from webcron.dispatch.waiting import WaitingLoop
from webcron.tasks_file import TasksFile

pytestmark = pytest.mark.slow

QUEUED = task("q", on_demand=True, command="echo $WEBCRON_ARGS >> ran")
KILLED_RESTORE = """
import itertools, os, sys
from webcron.cli import main
from webcron.queue.sqlite import SQLiteDatabase

writes = itertools.count(1)

def counted(write):
    def call(*args, **options):
        if next(writes) == int(sys.argv[1]):
            os.kill(os.getpid(), 9)
        return write(*args, **options)
    return call

os.replace, os.unlink, os.rmdir = map(counted, (os.replace, os.unlink, os.rmdir))
SQLiteDatabase.change = counted(SQLiteDatabase.change)
if "postgres" in open(".env").read():
    from webcron.store.postgres import PostgresStore
    PostgresStore.execute = counted(PostgresStore.execute)
main(["restore", "--with-tasks", sys.argv[2]])
"""


def add(site, *numbers, **options):
    for number in numbers:
        webcron.enqueue("q", number, **{"key": str(number), **options}, tasks=site.path)


def ran(site):
    while site.outcomes():
        pass
    return sorted(map(int, site.lines()))


@pytest.fixture
def other(tmp_path):
    with Site(tmp_path / "other") as other:
        other.set(WEBCRON_BACKGROUND="off")
        other.tasks(QUEUED, task("theirs", command="true"))
        other.tick()
        yield other


def test_the_queue_stays_beside_a_damaged_state(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(QUEUED)
    site.tick()
    add(site, 1)
    site.cli("backup", "copy")
    assert ran(site) == [1]
    add(site, 2, 3)
    site.state_file.write_text("{damaged")
    assert "live queue stays, with 2 runs" in site.cli("restore", "copy").stdout
    assert ran(site) == [1, 2, 3]


@pytest.mark.parametrize("has_uids", [True, False])
def test_another_sites_backup_adds_unknown_runs_and_closes_ended_ones(
    waiting_site, other, has_uids
):
    def move():
        other.cli("backup", "copy")
        text = (other.folder / "copy").read_text()
        site.write("copy", text if has_uids else re.sub(r'"uid":"\w+",', "", text))
        site.cli("restore", "--with-tasks", "copy")

    site = waiting_site
    site.tasks(QUEUED)
    add(site, 1)
    add(other, 2)
    add(other, 3, key="replaced", after="1h")
    move()
    assert ran(other) == [2]
    add(other, 4)
    add(other, 5, key="replaced")
    move()
    assert ran(site) == [1, 4, 5] and webcron.get_result("2", tasks=site.path).state == "done"
    move()
    assert ran(site) == [1, 4, 5] and site.json("queue") == []


def test_two_interrupted_runs_of_one_task_are_both_kept(waiting_site, other):
    def interrupt(site, number):
        add(site, number)
        with site.store() as store:
            [run] = queue = store.open_queue()
            assert queue.claim(run, replace(run, token="dead", started=1, deadline=2))

    site = waiting_site
    other.cli("backup", copy := other.folder / "copy")
    site.cli("restore", "--with-tasks", copy)
    interrupt(site, 1)
    interrupt(other, 2)
    other.cli("backup", copy)
    site.cli("restore", copy)
    assert ran(site) == []
    assert {run["key"] for run in site.json("queue", "--state", "failed")} == {"1", "2"}


@pytest.mark.parametrize("backup_has_it", [False, True])
@pytest.mark.parametrize("kind", ["scheduled", "queued", "skipped"])
def test_what_a_runner_recorded_just_before_it_died_counts_once(any_site, kind, backup_has_it):
    site, now = any_site, round(time.time(), 3)
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(QUEUED | {"retries": 1, "retry_delay": 0})
    site.tick()
    site.cli("backup", "copy")
    record = site.status().tasks["q"]
    claim = RunningAttempt(now, 1, now, now + 1, "tick", 0)
    entry = HistoryEntry("q", now, 1, now, 0.1, "ok", "", "", "tick")
    if kind == "scheduled":
        site.update_state(lambda state: state.tasks.update(q=record.with_last_run(running=claim)))
    elif kind == "skipped":
        record = fates.skip(record, [now], "paused", now)
        site.update_state(lambda state: state.tasks.update(q=record))
        entry = fates.history_entry(record, *record.position.skips)
    else:
        add(site, 1)
        with site.store() as store:
            [run] = queue = store.open_queue()
            assert queue.claim(run, replace(run, token="dead", started=now, deadline=now + 1))
    with site.store() as store:
        store.add_history(replace(entry, task=record.id))
    if backup_has_it:
        site.cli("backup", "copy")
    site.cli("restore", "copy")
    assert ran(site) == [] == site.status().state.all_running()
    assert site.history() == [entry]
    [day] = site.json("history", "q", "--by-day")
    assert day["ok"] + day["failed"] + day["skipped"] == 1


def test_another_sites_backup_repeats_no_run_that_a_dead_runner_had_ended(waiting_site, other):
    site, now = waiting_site, round(time.time(), 3)
    site.tasks(QUEUED)
    site.tick()
    add(site, 1)
    with site.store() as store:
        [run] = queue = store.open_queue()
        assert queue.claim(run, replace(run, token="dead", started=now, deadline=now + 1))
        store.add_history(HistoryEntry(run.task, now, 1, now, 0.1, "ok", "", "", "queue"))
    other.cli("backup", copy := other.folder / "copy")
    site.cli("restore", copy)
    assert ran(site) == [] and [entry.outcome for entry in site.history("q")] == ["ok"]
    assert webcron.get_result("1", tasks=site.path).state == "done"


def test_going_back_cancels_only_what_the_restore_added(waiting_site, other):
    site = waiting_site
    site.tasks(QUEUED)
    site.tick()
    add(site, 1)
    add(other, 2)
    other.cli("backup", copy := other.folder / "copy")
    replaced = site.cli("restore", "--with-tasks", copy).stdout.split()[-1]
    add(site, 3)
    site.cli("restore", "--with-tasks", replaced)
    assert ran(site) == [1, 3]
    site.cli("restore", "--with-tasks", copy)
    assert ran(site) == [1, 2, 3]


def test_going_back_returns_a_run_that_the_restore_replaced(waiting_site, other):
    site = waiting_site
    site.tasks(QUEUED)
    site.tick()
    site.cli("backup", site.folder / "copy")
    other.cli("restore", "--with-tasks", site.folder / "copy")
    add(site, 1, key="digest")
    add(other, 2, key="digest")
    other.cli("backup", copy := other.folder / "copy")
    replaced = site.cli("restore", "--with-tasks", copy).stdout.split()[-1]
    assert [run["args"] for run in site.json("queue")] == [2]
    site.cli("restore", "--with-tasks", replaced)
    assert ran(site) == [1]


@pytest.mark.parametrize("background", ["on", "off"])
def test_the_browser_waits_for_a_busy_site(site, admin, monkeypatch, background):
    monkeypatch.setattr("webcron.web.dashboard.tools.LOCK_TIMEOUT", 0)
    site.set(WEBCRON_BACKGROUND=background)
    site.tasks(blocking_task("long"), task("next", env={"A": "${KEY}"}, enabled=False), QUEUED)
    hit = threading.Thread(target=site.tick)
    hit.start()
    site.task_pid()
    add(site, 1)
    page = admin.post("/restore", file=(io.BytesIO(admin.get("/backup").data), "x")).text
    assert "/settings#secrets" in page and "/settings#alerts" in page
    [name] = re.findall(r"uploaded-\w+\.json", page)
    assert admin.get("/restore", name=name).location.endswith("/tools")  # Not confirmed yet.
    reply = admin.post("/restore", name=name, confirm="yes")
    assert "Waiting for &#34;long&#34;" in reply.text and name in reply.headers["Refresh"]
    site.write("go", "")
    wait_until(lambda: admin.get("/restore", name=name).status_code == 302)
    page = admin.get("/").text
    assert "Restored." in page and 'href="/settings#alerts"' in page
    hit.join()
    site.tick()
    assert wait_until(site.lines) == ["1"]


@pytest.mark.parametrize("owner", ["no script"], indirect=True)
def test_the_waiting_page_goes_ahead_by_itself(site, owner):
    site.tasks(blocking_task("long"))
    site.tick(wait=0)
    site.task_pid()
    site.cli("backup", "copy")
    owner.open("/tools").get_by_label("A backup").set_input_files(site.folder / "copy")
    owner.press("Restore…")
    owner.press("Restore")
    owner.sees('Waiting for "long"')
    site.write("go", "")
    owner.sees("Restored.")
    owner.sees("nowhere to send alerts")


@pytest.mark.parametrize("version", ["0.2.0", "0.3.0"])
def test_an_old_releases_backup_knows_its_own_runs(site, release, version):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(QUEUED)
    site.cli("tick", env=(env := release(version)))
    site.cli("enqueue", "q", "--key", "old", "--after", "1h", env=env)
    site.cli("backup", "copy", env=env)
    site.tick()
    site.cli("cancel", "old")
    site.state_file.write_text("{damaged")
    assert "the backup's 1 run" in site.cli("restore", "copy").stdout and site.json("queue") == []


def test_the_command_waits_for_a_busy_site(site):
    site.set(WEBCRON_NOTIFY="json://127.0.0.1:9")
    site.tasks(blocking_task("long"))
    site.tick(wait=0)
    site.task_pid()
    site.cli("backup", "copy")
    command, pipe = [sys.executable, "-m", "webcron", "restore", "copy"], subprocess.PIPE
    with subprocess.Popen(command, cwd=site.folder, stdout=pipe, stderr=pipe, text=True) as process:
        waiting = process.stderr.readline()
        site.write("go", "")
        said = process.stdout.read()
    assert 'Waiting for "long"' in waiting and "Restored." in said and "nowhere" not in said


def test_a_runner_finishes_a_dead_restore_that_its_caller_has_not_seen(site, other):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(QUEUED)
    site.tick()
    add(site, 1)
    add(other, 2)
    other.cli("backup", copy := other.folder / "copy")
    with site.store() as store:
        caller = new_caller(site.settings, "cli", TasksFile(site.path))
        loop = WaitingLoop(site.settings, store, caller, None)
        loop.read()
        (obstacle := site.state_file.with_name(".journal.json.new")).mkdir()
        with patch("webcron.backup.restore.finish_restore"):
            site.cli("restore", copy)
        obstacle.rmdir()
        with freeze_time(datetime.now(UTC) + timedelta(minutes=1)):
            assert "A restore is not finished" in site.status().problems()[0]
        loop.begin(["main"])
        loop.finish()
    assert site.lines() == ["2"] and not site.status().state.meta.restore
    assert ran(site) == [1, 2]


def test_a_backup_works_under_a_frozen_clock(site):
    site.run_one()
    with freeze_time("2030-01-01"), site.store() as store:
        raw = b"".join(make_backup(store, None))
    assert read_backup(io.BytesIO(raw)).counts["totals"] == 1
    assert "last_hit" not in json.loads(raw)


def restore_beside_an_app(site, copy, write):
    """Returns the restore's exit status, and the runs that were accepted meanwhile."""
    accepted, command = [], [sys.executable, "-c", KILLED_RESTORE, str(write), copy]
    with subprocess.Popen(command, cwd=site.folder, stdout=subprocess.DEVNULL) as process:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.04)
            accepted.append(10 + len(accepted))
            add(site, accepted[-1])
    return process.returncode, accepted


@pytest.mark.parametrize("kind", ["folder", "postgres"])
def test_a_restore_that_is_killed_at_each_write_in_turn(request, other, tmp_path, kind):
    add(other, 1, 2)
    other.cli("backup", copy := other.folder / "copy")
    postgres, seen = kind == "postgres" and request.getfixturevalue("postgres"), set()
    for write in itertools.count(1):
        with Site(tmp_path / f"site-{write}") as site:
            site.set(WEBCRON_BACKGROUND="off", WEBCRON_STORE=postgres and postgres.new_database())
            site.tasks(QUEUED, task("ours", command="true"))
            site.tick()
            add(site, 3)
            status, accepted = restore_beside_an_app(site, copy, write)
            if postgres:  # Stands in for the 20 seconds that a dead holder's lease lasts.
                postgres.query(site.settings.store, "DELETE FROM webcron_lease")
            site.tick()
            is_new = "theirs" in site.path.read_text()
            assert ran(site) == [1, 2] * is_new + [3, *accepted], write
            names = [entry.task for entry in site.history() if entry.task != "q"]
            assert names == ["theirs" if is_new else "ours"], write
            assert site.status().problems() == [] and not site.status().state.meta.restore
            seen.add((status, is_new))
        if status != -signal.SIGKILL:
            break
    assert seen == {(-signal.SIGKILL, False), (-signal.SIGKILL, True), (0, True)}
