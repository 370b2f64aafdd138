"""The promises of a pass, on real processes."""

import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import (
    EXCLUSIVE_COMMAND,
    LONG_AGO,
    alive,
    blocking_task,
    children_of,
    parent_of,
    process_table,
    send,
    task,
    wait_until,
)
from webcron.core.attempts import RunningAttempt
from webcron.core.request_state import Launch
from webcron.dispatch.dispatcher import Dispatcher
from webcron.store.request_state import end_launch, update_request_state
from webcron.tasks_file import TasksFile


@pytest.mark.slow
def test_bursts_start_each_slot_once_and_one_at_a_time(site):
    site.tasks()
    server = site.gunicorn("--threads=1", workers=4)
    with ThreadPoolExecutor(50) as pool:
        for burst in range(20):
            site.tasks(
                *(
                    task(name, once=f"2020-01-{burst + 1}", command=EXCLUSIVE_COMMAND)
                    for name in "abc"
                )
            )
            replies = list(pool.map(lambda _: server.tick(wait=0), range(50)))
            assert {reply.status_code for reply in replies} == {200}
            wait_until(lambda: server.tick().json()["status"] == "idle")
    slots = [f"2020-01-{day:02}T00:00:00+00:00" for day in range(1, 21)]
    assert site.lines() == [f"{name} {slot}" for slot in slots for name in "abc"]
    site.wait_for_runners()
    workers = children_of(server.process.pid)
    assert len(workers) == 4 and not [p for p in process_table().values() if p[1] in workers]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["runner", "watchdog"])
def test_the_limit_and_the_lock_outlast_a_killed_worker_and_runner(any_site, victim):
    site = any_site
    is_alone = "grep -qs '^State:.[^Z]' /proc/$(cat pid)/status || echo alone > ran"
    site.tasks(blocking_task("long", timeout=4), task("next", command=is_alone))
    server = site.gunicorn()
    server.tick(wait=0)
    runner = parent_of(pid := site.task_pid())
    victim_pid = runner if victim == "runner" else parent_of(runner)
    send(signal.SIGKILL, victim_pid, *children_of(server.process.pid))
    assert site.tick().status == "busy" and alive(pid)
    wait_until(lambda: site.tick() and site.lines())
    assert site.lines() == ["alone"] and len(site.lines("pid")) == 1
    [entry] = site.history("long")
    assert entry.outcome == ("interrupted" if victim == "runner" else "timeout")
    assert wait_until(lambda: site.history("next"))[0].started >= entry.started + 4


@pytest.mark.slow
def test_the_limit_holds_when_the_runner_is_stuck(site):
    site.tasks(task("long", command="echo $$ > pid; exec sleep 99", timeout=2))
    site.tick(wait=0)
    runner = parent_of(pid := site.task_pid())
    send(signal.SIGSTOP, runner)
    wait_until(lambda: not alive(pid))
    send(signal.SIGCONT, runner)
    outcome = wait_until(lambda: site.tick() and site.history())[0].outcome
    assert outcome == "timeout"


@pytest.mark.parametrize(
    ("retries", "outcomes"), [(0, ["interrupted"]), (1, ["interrupted", "ok"])]
)
def test_killing_everything_leaves_an_interrupted_attempt(site, retries, outcomes):
    site.tasks(blocking_task("long", retries=retries, retry_delay=0))
    site.tick(wait=0)
    site.task_pid()
    send(signal.SIGKILL, *site.processes())
    site.write("go", "")
    site.wait_for_runners()
    assert [outcome for _, outcome in wait_until(site.outcomes)] == outcomes
    assert len(site.lines("pid")) == retries + 1 and site.tick().status == "idle"


def test_a_runner_told_to_shut_down_stops_its_attempt_and_starts_no_other(site):
    site.tasks(blocking_task("long"), task("next"))
    site.tick(wait=0)
    runner = parent_of(site.task_pid())
    send(signal.SIGTERM, runner, parent_of(runner), runner)
    site.wait_for_runners()
    assert [(entry.task, entry.outcome) for entry in site.history()] == [("long", "interrupted")]
    assert site.outcomes() == [("next", "ok")]


@pytest.mark.parametrize("file_size", [0, 400])  # 400 bytes hold a hit's notes, but not the state.
def test_a_store_that_cannot_be_written_runs_nothing(site, file_size):
    site.tasks(task("job", command="mkdir $WEBCRON_SLOT", description="x" * 400))
    limit = (resource.RLIMIT_FSIZE, (file_size, file_size))
    reply = site.cli("tick", "--json", code=1, preexec_fn=lambda: resource.setrlimit(*limit))
    assert "Can't write" in reply.stdout and not list(site.folder.glob("20*"))
    assert site.outcomes() == [("job", "ok")]


@pytest.mark.slow
def test_a_task_that_fills_the_budget_starves_no_other(site):
    site.write(
        "jobs.py", "import time, webcron\ndef hog(): time.sleep(1); raise webcron.Reschedule()"
    )
    site.tasks(task("hog", call="jobs:hog"), task("a"), task("b"), budget=1)
    first = site.tick()
    assert ([run.task for run in first.runs], first.pending) == (["hog"], 2)
    assert [name for name, _ in site.outcomes()][:2] == ["a", "b"]


def test_ten_missed_years_are_one_run(site):
    site.tasks(task("often", cron="* * * * *"))
    site.tick()
    site.set_position("often", next_slot=(time.time() // 60 - 10 * 525_600) * 60)
    assert site.outcomes() == [("often", "ok")]
    entry = site.history()[0]
    assert entry.slot == entry.started // 60 * 60


def test_a_slot_beyond_max_late_is_recorded_and_not_run(site):
    entry = site.run_one(once=LONG_AGO, max_late="1h")
    assert entry.outcome == "skipped" and "max_late" in entry.message and not site.lines()


@pytest.mark.slow
def test_with_background_off_all_ends_before_the_reply(site):
    site.set(WEBCRON_BACKGROUND="off")
    tasks = (
        task("first", command="echo first >> ran; sleep 0.4", timeout=9),
        task("big", command="sleep 99"),
        task("small", timeout=1),
    )
    site.tasks(*tasks, budget=3)
    reply = site.tick(wait=0)
    assert (reply.status, reply.pending, site.lines()) == ("ran", 1, ["first", "small"])
    assert site.outcomes() == [("big", "timeout")] and "3 seconds" in site.history("big")[0].message
    assert sum("cut to the budget" in line for line in site.status().warnings()) == 2


def test_mistakes_in_the_file_stay_small(site):
    assert "is missing" in site.tick().error and not site.state_file.parent.exists()
    site.path.write_text("{")
    assert "line 1" in site.tick().error
    site.tasks(task("job"))
    site.tick()
    for text in ("{", '{"tasks": [], "budget": "soon"}', " " * 1_100_000):
        site.path.write_text(text)
        site.make_due("job")
        assert site.outcomes() == [("job", "ok")] and len(site.status().problems()) == 1
    site.path.unlink()
    site.make_due("job")
    assert "is missing" in site.tick().error and len(site.lines()) == 4
    site.tasks(task("job"))
    assert site.outcomes() == [("job", "ok")] and site.status().problems() == []


def test_a_runner_that_cannot_start_is_reported_and_not_started_by_each_hit(site):
    python = site.write("python", "#!/bin/sh\necho x >> starts; echo no such library >&2")
    os.chmod(python, 0o700)
    site.set(WEBCRON_PYTHON=python)
    site.tasks(task("job"))
    server = site.gunicorn()
    began = time.monotonic()
    replies = [server.tick() for _ in range(20)]
    assert all(r.status_code == 503 and "no such library" in r.text for r in replies)
    assert len(site.lines("starts")) <= 1 + (time.monotonic() - began) / 2
    assert "WEBCRON_PYTHON" in site.status().problems()[0]


def test_a_file_taken_in_beside_a_pass_has_its_secrets_masked(site):
    site.set(KEY="a-long-secret")
    site.tasks(blocking_task("long"), budget=60)
    site.tick(wait=0)
    site.task_pid()
    site.tasks(
        blocking_task("long"), task("new", command="echo $X", env={"X": "${KEY}"}), budget=60
    )
    site.cli("pause", "long")
    site.tick()
    site.write("go", "")
    assert wait_until(lambda: site.history("new"))[0].output == "***\n"


def test_a_worker_of_an_older_release_starts_no_needless_runner(site, monkeypatch):
    site.run_one()
    monkeypatch.setattr("webcron.__version__", "0.0.0")
    before = site.state_file.read_bytes()
    assert site.tick().status == "idle" and site.state_file.read_bytes() == before


def test_a_history_that_cannot_be_written_ends_the_pass_but_not_its_alerts(site, web):
    site.write(".webcron/history", "a file in the folder's place")
    site.tasks(task("a", command="false"), task("b"), notify=web.url.replace("http", "json"))
    assert "Can't write" in site.tick().error and len(web.requests) == 1 and not site.lines()


def test_a_newer_release_reads_the_file_again(site):
    site.tasks(task("job"))

    def as_if_an_older_release_had_refused_it(state):
        TasksFile(site.path).sync(state, time.time())
        state.tasks["job"] = state.tasks["job"].with_definition(broken=True)
        state.meta.read_by = "0.0.9"

    site.update_state(as_if_an_older_release_had_refused_it)
    assert site.outcomes() == [("job", "ok")]


def test_a_task_ends_at_once_when_its_runner_and_watchdog_are_both_killed(site):
    site.tasks(task("long", command="sleep 999 & echo $! > pid; wait", timeout="1h"))
    site.tick(wait=0)
    runner = parent_of(parent_of(site.task_pid()))
    send(signal.SIGKILL, parent_of(runner), runner)
    site.wait_for_runners()
    assert site.outcomes() == [("long", "interrupted")]


def test_an_outcome_that_reached_the_history_outlasts_a_kill(site):
    site.tasks(task("job", retries=1, retry_delay=0))
    site.tick()
    [entry] = site.history()

    def as_if_killed_before_the_finish(state):
        attempt = RunningAttempt(entry.slot, 1, entry.started, entry.started + 15, "cli", 0)
        state.tasks["job"] = state.tasks["job"].with_last_run(running=attempt, outcome=None)

    site.update_state(as_if_killed_before_the_finish)
    assert site.outcomes() == [] and site.history() == [entry]
    assert site.status().tasks["job"].last_run.outcome == "ok"


def test_a_launch_that_has_been_cleared_starts_no_further_runner(site):
    site.run_one()
    worker = Dispatcher(site.settings)
    wait_until(lambda: time.time() > site.state_file.stat().st_ctime + 0.05)  # So the cache lasts.
    with site.store() as store:
        store.try_lock("main")
        launch = Launch(time.time())
        update_request_state(store, lambda requests: requests.launches.update(main=launch))
        assert worker.hit("tick", 0).status == "busy"
        end_launch(store, "main")
    assert worker.hit("tick", 0).status == "idle"
