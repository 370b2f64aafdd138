"""Lanes, catching up, and hits that find their lane busy."""

import time

import pytest

from tests.support.harness import blocking_task, task, wait_until
from tests.support.webhooks import hook, titles
from webcron.dispatch.dispatcher import Dispatcher
from webcron.store.state import StateStore


def test_a_long_task_holds_up_only_its_own_lane(any_site):
    site = any_site
    tasks = [blocking_task("dump", lane="slow"), task("after dump", lane="slow"), task("mail")]
    site.tasks(*tasks, budget=60)
    server = site.gunicorn()
    assert server.tick(wait=0).json()["status"] == "started"
    wait_until(lambda: site.lines() == ["mail"] and site.lines("pid"))
    wait_until(lambda: server.tick().json()["status"] == "busy")
    site.tasks(*tasks, task("new", lane="third"), budget=60)
    assert [run["task"] for run in server.tick().json()["runs"]] == ["new"]
    assert [row["lane"] for row in site.json("status")["tasks"]] == [
        "slow",
        "slow",
        "main",
        "third",
    ]
    site.write("go", "")
    site.wait_for_runners()
    assert site.lines() == ["mail", "new", "after dump"]


def test_one_hit_starts_and_waits_for_every_lane_and_they_share_keys(any_site):
    any_site.write(
        "jobs.py",
        """
        import os, time

        def job(run):
            open(f"started-{run.name}", "w").close()
            while sum(name.startswith("started-") for name in os.listdir()) < 8:
                time.sleep(0.02)
            run.shared[run.name] = 1
        """,
    )
    any_site.tasks(*(task(name, lane=name, call="jobs:job", timeout=30) for name in "abcdefgh"))
    reply = any_site.tick(wait=25)
    assert reply.status == "ran" and {run.outcome for run in reply.runs} == {"ok"}
    assert any_site.user_state(None) == dict.fromkeys("abcdefgh", 1)


def test_a_task_that_changes_lanes_does_not_overlap_itself(site):
    site.tasks(blocking_task("job"))
    site.tick(wait=0)
    site.task_pid()
    site.tasks(blocking_task("job", lane="other"))
    site.make_due("job")
    assert site.tick().status == "busy" and len(site.lines("pid")) == 1
    site.write("go", "")
    wait_until(lambda: len(site.history()) == 2)
    assert {entry.outcome for entry in site.history()} == {"ok"}


def test_page_views_start_another_lane_beside_a_long_task(site, postgres):
    site.set(WEBCRON_STORE=postgres.new_database())
    site.tasks(blocking_task("dump", lane="slow"), task("mail", every="2s"))
    server, image = site.gunicorn(), f"/tick/image?key={site.settings.page_key}"
    wait_until(lambda: server.get(image) and len(site.lines()) > 1)
    assert len(site.lines("pid")) == 1


def test_work_that_was_due_at_a_busy_hit_starts_when_the_lane_is_free(any_site):
    site = any_site
    site.tasks(blocking_task("long"), task("next"), budget=0.1)
    site.tick(wait=0)
    site.task_pid()
    assert site.tick().status == "busy"
    site.write("go", "")
    assert wait_until(site.lines) == ["next"]
    site.wait_for_runners()


def test_a_backlog_takes_turns_and_each_run_has_its_own_slot(site):
    note = "echo $WEBCRON_TASK $WEBCRON_SLOT >> ran"
    site.tasks(*(task(name, cron="@yearly", catch_up=3, command=note) for name in "ab"))
    site.tick()
    for name in "ab":
        site.set_position(name, next_slot=946684800.0, schedule_since=0)
    site.tick()
    year = time.gmtime().tm_year
    assert [line[:6] for line in site.lines()] == [
        f"{name} {year - back}" for back in (2, 1, 0) for name in "ab"
    ]


@pytest.mark.slow
def test_an_alert_does_not_wait_for_the_rest_of_its_pass(any_site, web):
    any_site.tasks(task("job", command="false"), blocking_task("long"), notify=hook(web))
    any_site.tick(wait=0)
    assert wait_until(lambda: titles(web)) == ["job failed"]
    any_site.write("go", "")
    any_site.wait_for_runners()
    assert len(web.requests) == 1 and any_site.history("long")[0].outcome == "ok"


def test_with_background_off_quick_tasks_share_a_hit_whatever_their_timeout(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(*(task(name, timeout="5m") for name in "abc"))
    assert len(site.outcomes()) == 3


@pytest.mark.slow
def test_with_background_off_an_alert_with_no_time_left_goes_first_at_the_next_hit(site, web):
    site.set(WEBCRON_BACKGROUND="off")
    stubborn = task("stubborn", command="trap '' TERM; sleep 99")
    site.tasks(stubborn, task("next", url=f"{web.url}/task"), budget=2, notify=hook(web))
    assert site.outcomes() == [("stubborn", "timeout")] and not web.requests
    assert site.outcomes()[0][0] == "next" and web.requests[0].path == "/"


@pytest.mark.slow
def test_runners_do_not_keep_starting_each_other_without_hits(site):
    slow = {"every": "1s", "command": "echo >> ran; sleep 1.2"}
    site.tasks(task("a", **slow), task("b", lane="b", **slow | {"command": "sleep 1.7"}))
    site.tick(wait=0)
    wait_until(lambda: site.lines() and time.time() > site.status().tasks["a"].position.next_slot)
    site.tick(wait=0)
    site.wait_for_runners()
    assert len(site.lines()) <= 2


@pytest.mark.slow
def test_a_lane_that_a_running_pass_has_synced_starts_at_its_first_hit(site):
    site.run_one()
    worker = Dispatcher(site.settings)
    site.tasks(blocking_task("long"), task("later", lane="fast", once="2100-01-01"))
    wait_until(lambda: time.time() > site.path.stat().st_ctime + 0.05)  # So the cache lasts.
    worker.hit("tick", 0)
    site.task_pid()
    with site.store() as store:  # Like a pass, this writes only the journal.
        StateStore(store).update(
            lambda s: s.tasks.update(later=s.tasks["later"].with_position(reschedule_at=1))
        )
    assert [run.task for run in worker.hit("tick", 25).runs] == ["later"]
