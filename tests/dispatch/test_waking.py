"""Who starts a runner, and when a runner stands down."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import requests

import webcron
from tests.support.clients import hidden_fields
from tests.support.harness import PASSWORD, Site, blocking_task, send, task, wait_until
from tests.support.queues import enqueue, job, queued
from tests.support.webhooks import hook
from webcron.dispatch.dispatcher import Dispatcher
from webcron.manage import manual
from webcron.settings import Settings
from webcron.store.state import StateStore

pytestmark = pytest.mark.slow


def test_enqueue_alone_starts_no_scheduled_task(any_site):
    site = any_site
    site.tasks(job(), task("scheduled"), task("elsewhere", lane="b"))
    site.cli("enqueue", "job")
    wait_until(site.lines)
    site.wait_for_runners()
    assert site.lines() == ["job {}"]


def test_a_hit_during_a_shells_queued_run_runs_its_tasks_in_the_servers_environment(site):
    site.tasks(blocking_task("long", on_demand=True), task("scheduled", command="echo $KEY > ran"))
    server = site.gunicorn(env=os.environ | {"KEY": "the server's"})
    site.cli("enqueue", "long")
    site.task_pid()
    assert server.tick().json()["status"] == "busy"
    site.write("go", "")
    assert wait_until(site.lines) == ["the server's"]


def test_a_shells_pass_leaves_the_runs_that_a_server_queues_to_it(site):
    site.tasks(blocking_task("long", on_demand=True), job(command="echo $KEY >> ran"), budget=60)
    site.cli("enqueue", "long", env=os.environ | {"KEY": "shell"})
    site.task_pid()
    app = (
        "import webcron\ndef app(_, start): start('200 OK', []); webcron.enqueue('job'); return []"
    )
    site.write("shop.py", app)
    site.gunicorn(app="shop:app", env=os.environ | {"KEY": "server"}).get("/")
    site.write("go", "")
    assert wait_until(site.lines) == ["server"]


def test_a_run_that_is_queued_during_a_pass_gets_a_changed_env_file(site):
    site.tasks(blocking_task("long", on_demand=True), job(command="echo $KEY >> ran"), budget=60)
    site.cli("enqueue", "long")
    site.task_pid()
    site.set(KEY="new")
    site.cli("enqueue", "job")
    site.write("go", "")
    assert wait_until(site.lines) == ["new"]


def test_a_one_off_container_only_saves_the_run(site):
    site.tasks(job())
    site.cli("enqueue", "job", "--key", "k", env=os.environ | {"DYNO": "run.4821"})
    assert not site.processes() and queued(site) == [("k", "waiting")]


def test_runs_that_ask_for_the_next_hit_wait_for_one(site):
    site.write(
        "jobs.py",
        "import time, webcron\ndef job(number): time.sleep(0.2); raise webcron.Reschedule()",
    )
    site.tasks(*(job(name, call="jobs:job", lane=name) for name in "ab"), budget=0.3)
    for name in "ab":
        enqueue(site, name, 3)
    for hits in (1, 2):
        site.wait_for_runners()
        assert len(site.history()) == 6 * hits
        site.tick()


def test_what_the_first_pass_of_a_new_store_left_pending_waits(any_site):
    any_site.tasks(*(task(name) for name in "abc"), budget=0.001)
    assert any_site.json("tick")["pending"] == 2
    any_site.wait_for_runners()
    assert any_site.lines() == ["a"]


def test_a_short_gap_is_waited_out_with_the_lane_free(any_site):
    site = any_site
    site.tasks(job(min_gap=1), task("scheduled"))
    enqueue(site, "job", 5)
    wait_until(lambda: site.tick(25) and "scheduled" in site.lines())
    wait_until(lambda: len(site.lines()) == 6)
    site.wait_for_runners()
    starts = [entry.started for entry in site.history("job")]
    assert site.lines()[-1] != "scheduled" and all(a - b >= 0.999 for a, b in pairwise(starts))


@pytest.mark.parametrize("change", ["delete", "keep", "link"])
def test_after_a_deploy_the_backlog_goes_on_from_the_new_folder(any_site, tmp_path, change):
    store, log = any_site.settings.store, tmp_path / "ran"
    command = f"cat name >> {log}; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    with Site(tmp_path / "r1") as old, Site(tmp_path / "r2") as new:
        for site in (old, new):
            site.set(WEBCRON_STORE=store)
            site.write("name", f"{site.folder.name}\n")
            site.tasks(job(command=command, timeout=60))
        (current := tmp_path / "current").symlink_to(old.folder)
        paths = [current / "tasks.json"] * 2 if change == "link" else [old.path, new.path]
        for _ in range(10):
            webcron.enqueue("job", tasks=paths[0])
        wait_until(lambda: log.exists() and log.read_text())
        current.unlink()
        current.symlink_to(new.folder)
        if change == "delete":
            shutil.rmtree(old.folder)
        assert Dispatcher(Settings(paths[1])).hit("tick", 25).status == "busy"
        (tmp_path / "go").touch()
        wait_until(lambda: not queued(new))
        old.wait_for_runners()
        assert log.read_text().split() == ["r1"] + ["r2"] * 9


def test_a_runner_stands_down_when_the_link_moves_before_any_hit(site, tmp_path):
    site.set(WEBCRON_STORE=tmp_path / "store")
    site.tasks(blocking_task("job", on_demand=True))
    (current := tmp_path / "current").symlink_to(site.folder)
    for _ in range(2):
        webcron.enqueue("job", tasks=current / "tasks.json")
    site.task_pid()
    current.unlink()
    current.symlink_to(tmp_path)
    site.write("go", "")
    site.wait_for_runners()
    assert len(site.lines("pid")) == 1 and [state for _, state in queued(site)] == ["waiting"]


def test_an_old_deploys_runners_and_waker_never_apply_its_file_again(any_site, tmp_path):
    old = any_site
    old.tasks(task("deleted", every="1s"), job(command="sleep 0.1"), budget=0.2, stay_awake="1h")
    old.tick(wait=25)
    enqueue(old, "job", 20)
    with Site(tmp_path / "r2") as new:
        new.set(WEBCRON_STORE=old.settings.store)
        new.tasks(job(command="true"))
        wait_until(lambda: new.tick(25) and not queued(new))
        old.wait_for_runners()
        with new.store() as store:
            assert StateStore(store).state.tasks["deleted"].is_removed


def test_a_script_that_keeps_queueing_does_not_take_the_lane_from_a_hit(site):
    site.tasks(job(command="sleep 0.1"), task("scheduled"))
    server = site.gunicorn()
    enqueue(site, "job", 5)
    server.tick(wait=0)
    wait_until(lambda: webcron.enqueue("job", key="k", tasks=site.path) and site.lines())


def test_an_edit_and_an_enqueue_leave_a_hits_pass_its_work(site):
    site.tasks(blocking_task("long"), task("next"), budget=60)
    site.tick(wait=0)
    site.task_pid()
    site.tasks(blocking_task("long"), task("next"), job(), budget=60)
    webcron.enqueue("job", tasks=site.path)
    site.write("go", "")
    wait_until(lambda: sorted(site.lines()) == ["job {}", "next"])


def test_an_enqueue_from_the_old_folder_does_not_undo_a_deploy(site, tmp_path):
    site.tasks(job())
    site.tick()
    with Site(tmp_path / "r2") as new:
        new.set(WEBCRON_STORE=site.settings.store)
        new.tasks(job(), job("added"))
        new.tick()
        site.cli("enqueue", "job")
        assert not site.processes() and new.outcomes() == [("job", "ok")] and not site.lines()


@pytest.mark.parametrize("meanwhile", ["a slow alert", "an edit"])
def test_a_gap_is_waited_out_whatever_happens_meanwhile(site, web, meanwhile):
    is_slow = meanwhile == "a slow alert"
    spaced = job(min_gap=2, command=f"echo >> ran; test $(wc -l < ran) -gt {int(is_slow)}")
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(spaced, notify=hook(web, "/slow"))
    enqueue(site, "job", 2)
    site.set(WEBCRON_BACKGROUND="on")
    site.tick(25)
    if not is_slow:
        site.tasks(spaced)
        site.tick(25)
    wait_until(lambda: len(site.lines()) == 2)


def test_a_servers_hit_during_a_shells_tick_gets_the_servers_environment(any_site):
    site = any_site
    later = task("later", once="2100-01-01", command="echo $KEY > ran")
    site.tasks(blocking_task("long"), later, budget=60)
    server = site.gunicorn(env=os.environ | {"KEY": "server"})
    with ThreadPoolExecutor() as pool:
        shell = pool.submit(site.cli, "tick", env=os.environ | {"KEY": "shell"})
        site.task_pid()
        site.make_due("later")
        assert server.tick().json()["status"] == "busy"
        site.write("go", "")
        assert "later" not in shell.result().stdout
    assert wait_until(site.lines) == ["server"]


@pytest.mark.parametrize("command", [["tick"], ["run", "long"]])
@pytest.mark.parametrize("asked_by", ["leader", "button"])
def test_a_shell_leaves_the_servers_follower_or_manual_run_to_it(site, command, asked_by):
    keys = {"after": "leader", "lane": "b", "command": "echo $KEY > ran"}
    leader = task("leader", once="2100-01-01", command="true")
    site.tasks(blocking_task("long", lane="b"), leader, task("x", **keys), budget=60)
    server = site.gunicorn(env=os.environ | {"KEY": "server"})
    with ThreadPoolExecutor() as pool, requests.Session() as browser:
        shell = pool.submit(site.cli, *command, env=os.environ | {"KEY": "shell"})
        site.task_pid()
        if asked_by == "leader":
            site.make_due("leader")
            server.tick()
        else:
            form = hidden_fields(browser.get(f"{server.url}/login"))
            browser.post(f"{server.url}/login", form | {"password": PASSWORD})
            form = hidden_fields(browser.get(f"{server.url}/task?name=x"), "/run")
            browser.post(f"{server.url}/run", form)
        site.write("go", "")
        shell.result()
    assert wait_until(site.lines) == ["server"]


def test_a_manual_run_of_a_leader_waits_for_the_servers_chain(site):
    show = "echo $WEBCRON_TASK $KEY >> ran"
    steps = [blocking_task("b", after="a"), task("c", after="b", command=show)]
    site.tasks(task("a", command=show), *steps, budget=60)
    site.gunicorn(env=os.environ | {"KEY": "server"}).tick(wait=0)
    site.task_pid()
    with ThreadPoolExecutor() as pool:
        shell = pool.submit(site.cli, "run", "a", env=os.environ | {"KEY": "shell"})
        wait_until(lambda: site.status().requests.reserved)
        site.write("go", "")
        shell.result()
    assert site.lines() == ["a server", "c server", "a shell", "c shell"]


def test_run_now_is_not_withdrawn_by_a_shells_run_of_the_same_task(site, monkeypatch):
    site.tasks(blocking_task("long", on_demand=True))
    monkeypatch.setattr("webcron.dispatch.server_log.is_in_server", lambda _: True)
    with ThreadPoolExecutor() as pool:
        shell = pool.submit(site.cli, "run", "long")
        site.task_pid()
        assert manual.request_run(site.settings, "long", manual.Request(), 0).status == "busy"
        site.write("go", "")
        shell.result()
    wait_until(lambda: len(site.history()) == 2)


def test_a_manual_run_goes_next_in_a_backlog_and_keeps_its_environment(any_site):
    site = any_site
    site.tasks(job(command="sleep 0.3"), job("x", command="echo $KEY"), budget=300)
    enqueue(site, "job", 120)
    wait_until(site.history)
    assert site.cli("run", "x", env=os.environ | {"KEY": "shell"}).stdout.startswith("shell")
    [manual_run] = site.history("x")
    wait_until(lambda: site.history("job")[0].started > manual_run.started)
    assert len(queued(site)) > 60


def test_one_waker_waits_out_all_gaps_and_a_killed_one_costs_only_a_wait(any_site):
    site = any_site
    site.tasks(job("rare", min_gap=55), job(min_gap=0.5))
    enqueue(site, "rare", 2)
    for count in (3, 5):
        enqueue(site, "job", 2)
        wait_until(lambda count=count: len(site.history()) == count)
        wait_until(lambda: len(site.processes()) == len(site.wakers()) == 1)
    send(signal.SIGKILL, *site.wakers())
    site.wait_for_runners()
    assert site.tick().status == "idle" and wait_until(site.wakers)


def test_one_task_and_one_url_start_no_waker(site):
    site.tasks(task("job"))
    server = site.gunicorn()
    for wait in (0, 25):
        assert server.tick(wait=wait).json()["status"] in ("started", "ran")
        site.wait_for_runners()
        site.make_due("job")
    assert len(site.lines()) == 2 and not (site.state_file.parent / "waker.lock").exists()


def test_a_chain_and_a_backlog_go_on_with_hits_from_two_machines(site, postgres, tmp_path):
    url, note = postgres.new_database(), f"echo $WEBCRON_TASK >> {tmp_path}/ran"
    steps = [task("a"), task("b", after="a", lane="b"), task("c", after="b"), job(lane="b")]
    with Site(tmp_path / "other machine") as other, ThreadPoolExecutor() as pool:
        # Another spelling of the URL has another local folder, and so another waker.
        for one, store in ((site, url), (other, url.replace("postgres:", "postgresql:"))):
            one.set(WEBCRON_STORE=store)
            one.tasks(*(step | {"command": note} for step in steps), budget=0.001)
        enqueue(site, "job", 5)
        replies = pool.map(lambda one: one.tick(0), [site, other] * 2)
        assert [reply.error for reply in replies] == [None] * 4
        wait_until(lambda: len(site.history()) == 8)
        site.wait_for_runners()
        other.wait_for_runners()
    assert [name for name in (tmp_path / "ran").read_text().split() if name != "job"] == [*"abc"]
