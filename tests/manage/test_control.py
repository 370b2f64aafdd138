"""Renaming, watching and stopping a task."""

import os
import signal
import subprocess

import pytest

import webcron
from tests.support.harness import Site, blocking_task, parent_of, send, task, wait_until
from tests.support.webhooks import hook
from webcron.manage import control


def test_a_rename_keeps_everything_and_frees_the_old_name(any_site):
    site, keys = any_site, {"call": "jobs:count", "once": "2020-01-01"}
    site.set(WEBCRON_BACKGROUND="off")
    site.write("jobs.py", "def count(run): run.state['n'] = run.state.get('n', 0) + 1")
    site.run_one(**keys)
    site.cli("pause", "one")
    webcron.enqueue("one", tasks=site.path)
    old_file = site.path.read_text()
    site.tasks(renamed := task("two", renamed_from="one", **keys))
    [row] = site.json("status")["tasks"]
    assert (
        row["paused"] and site.json("queue")[0]["task"] == site.json("history")[0]["task"] == "two"
    )
    new_file = site.path.read_text()
    for text in (new_file, old_file, new_file):  # As in a rolling deploy.
        site.path.write_text(text)
        assert site.outcomes() == []
    site.cli("resume", "two")
    site.tasks(renamed, task("one", **keys))
    assert sorted(site.outcomes()) == [("one", "ok"), ("two", "ok")]
    site.cli("backup", "copy.json")
    site.cli("restore", "copy.json")
    assert [site.user_state(name) for name in ("one", "two")] == [{"n": 1}, {"n": 2}]
    assert [len(site.history(name)) for name in ("one", "two")] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "action", [{"command": "echo $K; printf %.9s $K; sleep 99"}, {"call": "jobs:job"}]
)
def test_output_shows_as_it_comes_and_stop_is_no_failure(any_site, web, tmp_path, action):
    site = any_site
    site.set(KEY="a-long-secret")
    site.write("jobs.py", "import os, time\ndef job(): print(os.environ['K']); time.sleep(99)")
    job = task("job", **action, env={"K": "${KEY}"}, timeout=90, retries=2, notify_on="always")
    site.tasks(job, notify=hook(web))
    site.tick(wait=0)
    wait_until(lambda: (s := site.status()).live_output(s.tasks["job"]))
    assert site.json("status")["tasks"][0]["running"]["output"] == "***\n"
    with Site(tmp_path / "other machine") as other:
        other.set(WEBCRON_STORE=site.settings.store)
        other.path.write_text(site.path.read_text())
        other.cli("stop", "job")
    site.wait_for_runners()
    assert [entry.outcome for entry in site.history()] == ["stopped"] and not web.requests
    assert site.tick().status == "idle" and site.json("status")["tasks"][0]["running"] is None
    assert "not running" in site.cli("stop", "job", code=1).stderr


def test_an_interrupted_attempt_keeps_its_output(site):
    site.tasks(blocking_task("job"))
    site.tick(wait=0)
    wait_until(lambda: (s := site.status()).live_output(s.tasks["job"]))
    send(signal.SIGKILL, *site.processes())
    site.wait_for_runners()
    # A killed process frees its lock a moment after it has left the list.
    assert wait_until(site.outcomes) == [("job", "interrupted")]
    assert "waiting" in site.history()[0].output


def test_stop_reaches_an_attempt_whose_runner_has_died(any_site):
    site = any_site
    site.tasks(blocking_task("job", retries=1, retry_delay=0))
    site.tick(wait=0)
    send(signal.SIGKILL, parent_of(site.task_pid()))
    control.stop(site.settings, "job", 0)
    site.wait_for_runners()
    assert wait_until(site.outcomes) == [("job", "stopped")] and len(site.lines("pid")) == 1


@pytest.mark.parametrize(("answer", "ran"), [(b"n\n", []), (b"y\n", ["b"]), (None, ["b"])])
def test_run_says_that_a_step_was_not_reached_and_asks_at_a_terminal(site, answer, ran):
    site.tasks(task("a", command="false"), task("b", after="a"))
    site.tick()
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(answer or b"")
        done = site.cli("run", "b", stdin=stdin if answer else subprocess.DEVNULL, code=not ran)
    assert "not reached, because a failed" in done.stderr and site.lines() == ran
