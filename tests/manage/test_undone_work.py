"""Ordinary deployments in which work would go undone. The status has to say so."""

import json
import resource

import pytest
from freezegun import freeze_time

from tests.support.clients import HEALTH, TICK, DashboardClient, client_of
from tests.support.harness import Site, blocking_task, task
from webcron.dispatch.dispatcher import Dispatcher
from webcron.settings import Settings


@pytest.mark.parametrize(("gap", "healthy_for"), [(300, 2), (86400, 3)])
def test_the_monitor_counts_as_stopped_after_two_days_or_three_of_its_gaps(site, gap, healthy_for):
    site.tasks(task("yearly", cron="0 0 29 2 *"))
    site.tick()
    client = client_of(site)
    with freeze_time(tz_offset=0) as clock:
        for _ in range(3):
            clock.tick(gap)
            assert client.get(TICK + "&strict=1").status_code == 200
        clock.tick(healthy_for * 86400 - 100)
        assert client.get(HEALTH).status_code == 200
        clock.tick(200)
        assert "has the monitor stopped?" in client.get(HEALTH).json["problems"][0]


def test_missed_slots_show_everywhere(site):
    site.run_one(every="5m")
    hours_ago = site.status().tasks["one"].position.anchor - 8 * 3600
    site.set_position("one", next_slot=hours_ago, anchor=hours_ago, schedule_since=hours_ago)
    site.tick()
    assert (
        site.json("history")[0]["missed"] == 96 and "96 missed slots" in site.cli("history").stdout
    )
    page = DashboardClient(site).log_in().get("/task", name="one").text
    newest = page.partition("Triggered by")[0]
    assert "in place of 96 missed slots" in newest and "on time" not in newest


def test_a_store_that_cannot_be_written_is_unhealthy(site):
    site.run_one()
    no_writes = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # noqa: E731
    assert "Can't write" in site.cli("status", code=1, preexec_fn=no_writes).stdout


def test_a_read_only_database_is_unhealthy(site, postgres):
    site.set(WEBCRON_STORE=(url := postgres.new_database()))
    site.run_one()
    postgres.query(
        url, f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on"
    )
    assert "read-only" in site.status().problems()[0]


def test_a_task_that_waits_behind_a_long_one_names_it(site):
    site.tasks(blocking_task("dump"), task("mail"), late_after=0)
    site.tick(wait=0)
    site.task_pid()
    reply = client_of(site).get(TICK + "&strict=1")
    assert (reply.status_code, reply.json["status"]) == (503, "busy")
    assert ['it waits for "dump"' in line for line in reply.json["problems"]] == [True]


@pytest.mark.parametrize("folder", ["current", "releases/1"])
def test_a_store_inside_a_release_gets_a_warning(tmp_path, folder):
    with Site(tmp_path / "releases/1") as site:
        (tmp_path / "current").symlink_to(site.folder)
        site.run_one()
        status = json.loads(
            site.cli("--tasks", tmp_path / folder / "tasks.json", "status", "--json").stdout
        )
        assert "which is a link" in status["warnings"][0] and status["store_since"]
        site.set(WEBCRON_STORE=tmp_path / "shared")
        assert site.status().warnings() == []


@pytest.mark.parametrize("others", [["slow.json"], ["slow.json", "third.json"]])
def test_several_tasks_files_on_one_store_are_a_problem(site, others):
    site.tasks(task("quick"))
    for name in others:
        site.write(name, json.dumps({"tasks": [task(name)]}))
    for name in ("tasks.json", *others, "tasks.json"):
        Dispatcher(Settings(site.folder / name)).hit("cli", None)
    [problem] = site.status().problems()
    assert others[-1] in problem
    with freeze_time(tz_offset=0) as clock:
        clock.tick(4 * 3600)
        assert "take turns" not in "".join(site.status().problems())


def test_a_runner_that_dies_unheard_becomes_a_problem(site):
    site.run_one()
    site.set(WEBCRON_PYTHON="/bin/false")
    site.make_due("one")
    assert site.tick(wait=0).status == "started"
    with freeze_time(tz_offset=0) as clock:
        clock.tick(31)
        assert "WEBCRON_PYTHON" in site.status().problems()[0]
