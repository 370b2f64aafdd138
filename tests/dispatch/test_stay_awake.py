"""stay_awake."""

import json
import os
import signal
import time

import pytest

from tests.support.harness import Site, alive, send, task, wait_until
from webcron.dispatch.dispatcher import Dispatcher
from webcron.store.state import StateStore

pytestmark = pytest.mark.slow


def test_tasks_run_between_hits_until_the_span_is_over(any_site):
    site = any_site
    site.tasks(task("job", every="2s"), stay_awake=7)
    hit_at = time.time()
    site.tick()
    last_hit = site.status().requests.last_hit
    site.wait_for_runners()
    first, *later = reversed(site.history())
    assert len(later) >= 2 and {entry.source for entry in later} == {"timer"}
    assert all(entry.started >= entry.slot and entry.slot < hit_at + 8 for entry in later)
    assert first.source == "cli" and site.status().requests.last_hit == last_hit


def test_there_is_one_waker_and_the_next_hit_replaces_a_killed_one(any_site):
    site = any_site
    site.tasks(task("job", every="10m"), stay_awake="1h")
    worker = Dispatcher(site.settings)
    worker.hit("tick", 25)
    for _ in range(3):
        assert site.tick().status == worker.hit("tick", 25).status == "idle"
    wait_until(lambda: len(site.processes()) == 1)
    [waker] = site.wakers()
    send(signal.SIGKILL, waker)
    wait_until(lambda: not alive(waker) and worker.hit("tick", 0) and site.wakers())


def test_no_waker_sleeps_when_nothing_is_due_in_the_span_or_background_is_off(site):
    site.tasks(task("job"), stay_awake="6m")
    site.tick()
    site.wait_for_runners()
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(task("job", every="1m"), stay_awake="6m")
    site.cli("tick")
    site.wait_for_runners()
    assert '"stay_awake" does nothing' in site.cli("check").stdout


def test_it_notices_edits_retries_pauses_and_the_env_file(any_site):
    site, sleeper = any_site, task("sleeper", every="10m", command="true")
    site.set(WORD="old")
    site.tasks(sleeper, stay_awake="1h")
    site.tick()
    wait_until(lambda: len(site.processes()) == 1)
    site.set(WORD="new")
    retried = task(
        "retried", command="echo $WORD >> ran; false", retries=1, retry_delay=1, every="1d"
    )
    site.tasks(sleeper, retried, stay_awake="1h")
    wait_until(lambda: site.lines() == ["new", "new"])
    site.cli("pause", "sleeper")
    site.wait_for_runners()
    site.cli("resume", "sleeper")
    wait_until(site.wakers)
    site.tasks(sleeper)
    site.wait_for_runners()


def test_what_a_pass_left_pending_needs_no_further_hit(site):
    site.tasks(*(task(name) for name in "abcd"), budget=0.001, stay_awake=20)
    assert site.tick().pending == 3
    wait_until(lambda: site.lines() == [*"abcd"], 20)
    site.wait_for_runners()


def test_it_outlasts_a_tasks_file_that_is_missing_for_a_moment(site):
    site.tasks(task("job", every="10m"), stay_awake="1h")
    site.tick()
    wait_until(lambda: len(site.processes()) == 1)
    site.path.unlink()
    wait_until(lambda: json.loads(site.state_file.read_text())["meta"]["1"].get("file_missing"))
    site.tasks(task("new"), stay_awake="1h")
    wait_until(lambda: "new" in site.lines())


def test_a_hit_from_a_new_release_replaces_the_waker(site, monkeypatch):
    site.tasks(task("job", every="10m"), stay_awake="1h")
    site.tick()
    wait_until(lambda: len(site.processes()) == 1)
    [old] = site.wakers()
    monkeypatch.setattr("webcron.__version__", "0.0.1")
    site.tick()
    wait_until(lambda: not alive(old) and len(site.wakers()) == 1)


def test_a_reschedule_with_no_delay_waits_for_a_hit(site):
    site.write("jobs.py", "import webcron\ndef job(): raise webcron.Reschedule()")
    idle = [task("slot", call="jobs:job"), task("queued", on_demand=True, call="jobs:job")]
    site.tasks(*idle, task("clock", every="1s"), stay_awake="1h")
    site.cli("enqueue", "queued")
    site.wait_for_runners()
    for hits in (1, 2):
        site.tick()
        wait_until(lambda since=len(site.lines()): len(site.lines()) >= since + 2)  # noqa: B008
        assert (len(site.history("slot")), len(site.history("queued"))) == (hits, hits + 1)


def test_a_task_that_a_shell_resumes_runs_on_time_in_the_servers_environment(site):
    site.tasks(task("job", every="1s", command="echo $KEY >> ran"), stay_awake="1h")
    site.cli("pause", "job")
    assert site.gunicorn(env=os.environ | {"KEY": "server"}).tick().json()["status"] == "idle"
    site.cli("resume", "job", env=os.environ | {"KEY": "shell"})
    assert wait_until(site.lines)[0] == "server"


def test_a_deploy_that_drops_the_key_ends_the_old_folders_waker(site, tmp_path):
    site.tasks(task("job", every="2s"), stay_awake="1h")
    site.tick()
    wait_until(site.wakers)
    with Site(tmp_path / "new") as new:
        new.set(WEBCRON_STORE=site.settings.store)
        new.tasks(task("job", once="2100-01-01"))
        new.tick()
        site.wait_for_runners()
    with site.store() as store:
        assert StateStore(store).state.options.stay_awake == 0
