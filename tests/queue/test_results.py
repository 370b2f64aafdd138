"""Results, priorities, and many runs at once."""

import signal

import pytest
from freezegun import freeze_time

import webcron
from tests.support.harness import blocking_task, send, task, wait_until
from tests.support.queues import enqueue, job, queued
from webcron.queue.manage import cancel_runs, undo_cancel
from webcron.queue.table import RunFilter


@pytest.mark.parametrize(
    ("returned", "value"),
    [
        ("{'a': [1, None, 'é']}", {"a": [1, None, "é"]}),
        ("['key ' + os.environ['K'], int(os.environ['K'])]", ["key 1234567890", 1234567890]),
        ("'x' * (2**20 - 2)", "x" * (2**20 - 2)),
        ("'x' * (2**20 - 1)", None),
        ("{1}", None),
        ("float('nan')", None),
    ],
    ids=range(6),
)
def test_a_result_has_what_the_function_returned_if_that_can_be_kept(site, returned, value):
    site.set(WEBCRON_BACKGROUND="off", KEY="1234567890")
    site.write("jobs.py", f"import os\ndef job(number): return {returned}")
    site.tasks(job(call="jobs:job", env={"K": "${KEY}"}))
    enqueue(site, "job", 1)
    site.tick()
    result = webcron.get_result("0", tasks=site.path)
    assert (result.state, result.value, result.error, result.attempts) == ("done", value, None, 1)
    assert result.queued_at <= result.started <= result.finished
    assert "1234567890" not in str(site.history())


def test_a_result_follows_its_run_through_each_state(waiting_site):
    site = waiting_site
    site.tasks(job(command="exit 3", retries=1, retry_delay=0), job("other"))

    def result(key="0", **options):
        found = webcron.get_result(key, tasks=site.path, **options)
        return found and (found.task, found.state, found.attempts, found.error)

    assert result() is None
    enqueue(site, "job", 1)
    assert result() == ("job", "waiting", 0, None)
    for state, attempts in (("waiting", 1), ("failed", 2)):
        site.tick()
        assert result() == ("job", state, attempts, "exit status 3")
    enqueue(site, "other", 1)
    assert webcron.cancel("0", name="other", tasks=site.path)
    assert result() == ("other", "cancelled", 0, None) and result(name="job")[1] == "failed"
    assert [run["task"] for run in site.json("queue", "--state", "cancelled")] == ["other"]
    with freeze_time(tz_offset=0) as clock:
        clock.tick(8 * 86400)
        assert result(name="other") is None


def test_a_run_whose_runner_died_is_not_running_for_ever(site):
    site.tasks(blocking_task("job", on_demand=True))
    enqueue(site, "job", 1)
    site.task_pid()
    assert webcron.get_result("0", tasks=site.path).state == "running"
    send(signal.SIGKILL, *site.processes())
    with freeze_time(tz_offset=0) as clock:
        clock.tick(70)
        assert webcron.get_result("0", tasks=site.path).state == "failed"


def test_only_the_newest_closed_runs_are_kept_and_they_fill_no_queue(waiting_site, monkeypatch):
    monkeypatch.setattr("webcron.queue.table.MAX_CLOSED", 3)
    monkeypatch.setattr("webcron.queue.health.MAX_RUNS", 1)
    waiting_site.tasks(job())
    for key in "abcde":
        webcron.cancel(
            webcron.enqueue("job", key=key, tasks=waiting_site.path), tasks=waiting_site.path
        )
    assert [run["key"] for run in waiting_site.json("queue", "--state", "cancelled")] == [*"cde"]


def test_the_highest_priority_that_is_due_goes_first_also_behind_a_running_run(any_site):
    site = any_site
    site.tasks(blocking_task("long", on_demand=True), job("a"), job("b"), budget=60)
    enqueue(site, "long", 1)
    site.task_pid()
    for name, priority, after in (
        ("a", 0, 0),
        ("a", -5, 0),
        ("b", 7, 0),
        ("a", 100, 999),
        ("a", 9, 0),
    ):
        webcron.enqueue(name, [priority], priority=priority, after=after, tasks=site.path)
    site.write("go", "")
    wait_until(lambda: len(site.lines()) == 4)
    assert site.lines() == ["a [9]", "b [7]", "a [0]", "a [-5]"]
    assert "from -100 to 100" in site.cli("enqueue", "a", "--priority", "101", code=2).stderr


def test_cancelling_a_running_run_leaves_it_no_retry(any_site):
    site, command = any_site, "echo $$ >> pid; until [ -e go ]; do sleep 0.05; done; false"
    site.tasks(job(command=command, retries=3, retry_delay=0))
    enqueue(site, "job", 1)
    site.task_pid()
    assert "no retry" in site.cli("cancel", "0").stdout
    site.write("go", "")
    site.wait_for_runners()
    assert (
        webcron.get_result("0", tasks=site.path).state == "cancelled" and len(site.history()) == 1
    )


def test_many_runs_at_once(waiting_site):
    site = waiting_site
    site.tasks(job("a", command="false", timeout=1), job("b", command="false", timeout=1))
    for name in "ab":
        enqueue(site, name, 3)
    site.tick()
    assert "Nothing was retried" in site.cli("retry", "0", "absent", code=2).stderr
    assert "Queued 2 runs" in site.cli("retry", "0", "1", "--task", "a").stdout
    assert len(site.json("queue", "--task", "a", "--state", "waiting")) == 2
    assert len(site.json("queue", "--key", "2")) == 2
    assert "2 waiting runs?" in site.cli("cancel", "--task", "a", input="n\n", code=1).stdout
    assert "Cancelled 3 runs" in site.cli("cancel", "--task", "a", input="y\n").stdout
    assert "Queued 3 runs" in site.cli("retry", "--all").stdout
    site.cli("cancel", "--all", input="", code=1)
    site.cli("cancel", code=2)
    assert "Cancelled 3 runs" in site.cli("cancel", "--all", "--yes").stdout and queued(site) == []


def test_undo_leaves_out_a_run_whose_key_has_been_used_since(waiting_site):
    site = waiting_site
    site.tasks(task("q", on_demand=True))
    site.cli("enqueue", "q", "--key", "k")
    mark = cancel_runs(site.settings, RunFilter()).mark
    site.cli("enqueue", "q", "--key", "k")
    assert site.outcomes() == [("q", "ok")] and undo_cancel(site.settings, mark) == 0
    assert "give it once" in site.cli("cancel", "--task", "q", "--task", "r", code=2).stderr
