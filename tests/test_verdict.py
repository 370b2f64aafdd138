"""Ordinary deployments in which work would go undone. The verdict has to say so."""

import json
import os
import resource
import shutil
from importlib.resources import files

import pytest
from freezegun import freeze_time

from tests.support.clients import HEALTH, TICK, DashboardClient, client_of
from tests.support.harness import REPO, Site, blocking_task, task
from webcron.dispatch.dispatcher import Dispatcher
from webcron.settings import Settings


@pytest.mark.parametrize(("gap", "healthy_for"), [(300, 2), (86400, 3)])
def test_the_pinger_counts_as_stopped_after_two_days_or_three_of_its_gaps(site, gap, healthy_for):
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
        assert "has the pinger stopped?" in client.get(HEALTH).json["problems"][0]


def test_missed_slots_show_everywhere(site):
    site.run_one(every="5m")
    hours_ago = site.status().tasks["one"].position.anchor - 8 * 3600
    site.set_position("one", next_slot=hours_ago, anchor=hours_ago, schedule_since=hours_ago)
    site.tick()
    assert (
        site.json("history")[0]["missed"] == 96 and "96 missed slots" in site.cli("history").stdout
    )
    newest = DashboardClient(site).log_in().get("/task", name="one").text.split("</details>")[0]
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


def test_a_strict_reply_stays_within_its_size(site):
    site.tasks(*(task("報" * 90 + str(n), command="false") for n in range(20)))
    client = client_of(site)
    for _ in range(3):
        reply = client.get(TICK + "&strict=1")
        assert reply.json["problems"] and len(reply.data) <= 2048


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


@pytest.mark.parametrize("server_was_running", [False, True])
def test_an_unreadable_env_file_runs_nothing(site, server_was_running):
    site.set(WEBCRON_STORE="elsewhere")
    site.tasks(task("job"))
    client = client_of(site)
    site.settings.env_file.unlink()
    (site.folder / ".env").symlink_to("gone")
    client = client if server_was_running else client_of(site)
    for reply in map(client.get, (TICK, HEALTH)):
        assert reply.status_code == 503 and ".env can't be read" in reply.text
    assert not site.lines() and not site.state_file.parent.exists()


@pytest.mark.parametrize(
    "line", ["WEBCRON_STORE=", "WEBCRON_STORE='postgres://x", "WEBCRON_STORE=${NO}"]
)
def test_a_store_setting_that_says_nothing_is_not_the_default(site, line, monkeypatch):
    site.write(".env", line)
    assert Settings(site.path).errors
    monkeypatch.setenv("WEBCRON_STORE", "")  # As the `flask` command leaves it.
    assert Settings(site.path).errors


def test_an_unset_name_in_the_env_file_gets_a_warning(site):
    site.tasks()
    site.write(".env", "A=1\nB=${A}${C:-x}\nKEY='a${secret}c'\n")
    [warning] = site.status().warnings()
    assert warning.startswith(".env, line 3") and "secret" not in warning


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


def test_a_task_whose_process_the_host_refuses_keeps_its_slot(site, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would win over the one in .env.
    site.write(
        "limits/sitecustomize.py",
        """
        import os

        def fork(real=os.fork, allowed=[1]):
            if not allowed:
                raise BlockingIOError(11, "Resource temporarily unavailable")
            return allowed.pop() and real()

        os.fork = fork
        """,
    )
    site.set(PYTHONPATH=site.folder / "limits")
    site.tasks(task("job", once="2020-01-01"))
    assert "refused a new process" in site.tick().error and not site.history()
    assert ["keeps its slot" in line for line in site.status().problems()] == [True]
    site.set(PYTHONPATH="")
    assert site.outcomes() == [("job", "ok")] and site.status().problems() == []


@pytest.mark.parametrize("action", ["url", "call"])
def test_an_upgrade_during_a_pass_loses_no_slot(site, web, tmp_path, action):
    shutil.copytree(REPO / "webcron", tmp_path / "lib/webcron")
    upgrade = task("upgrade", command=f"rm {tmp_path}/lib/webcron/attempt/{action}.py")
    target = {"url": web.url, "call": "os:getpid"}[action]
    site.tasks(upgrade, task("job", **{action: target}), task("next"))
    reply = site.cli(
        "tick", "--json", code=1, env=os.environ | {"PYTHONPATH": str(tmp_path / "lib")}
    )
    assert "keeps its slot" in reply.stdout and site.lines() == ["next"]
    assert site.outcomes() == [("job", "ok")]


@pytest.mark.parametrize(
    "schedule, where",
    [
        ({"daily": "03:00"}, "task"),
        ({"cron": "0 3 * * *"}, "file"),
        ({"every": "1h"}, "task, in a file that is then cut short"),
    ],
)
def test_a_time_zone_that_the_host_has_dropped_breaks_only_its_tasks(site, schedule, where):
    def write(zone):
        job = task("job", **schedule) | ({} if where == "file" else {"timezone": zone})
        site.tasks(job, task("next", timezone="UTC"), timezone=zone if where == "file" else "UTC")

    zone = site.write("zones/Old/Name", "")
    zone.write_bytes(files("tzdata.zoneinfo").joinpath("UTC").read_bytes())
    site.set(PYTHONTZPATH=str(site.folder / "zones"))
    write("Old/Name")
    site.tick()
    site.make_due("job", "next")
    site.tick()
    site.make_due("job", "next")
    zone.unlink()
    if "cut short" in where:
        site.path.write_text('{"tasks": [')
    assert site.outcomes() == [("next", "ok")]
    status = site.cli("status", code=1).stdout
    assert "broken" in status and ("cut short" in where or '"Old/Name" is not a time' in status)
    write("Europe/Madrid")
    site.tick()
    site.cli("status")
    site.make_due("job")
    assert site.outcomes() == [("job", "ok")]


def test_a_runner_that_dies_unheard_becomes_a_problem(site):
    site.run_one()
    site.set(WEBCRON_PYTHON="/bin/false")
    site.make_due("one")
    assert site.tick(wait=0).status == "started"
    with freeze_time(tz_offset=0) as clock:
        clock.tick(31)
        assert "WEBCRON_PYTHON" in site.status().problems()[0]
