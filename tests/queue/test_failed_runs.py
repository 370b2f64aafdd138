"""A queued run's failure is its own."""

import time

import pytest
from freezegun import freeze_time

import webcron
from tests.support.clients import DashboardClient
from tests.support.harness import task
from tests.support.queues import enqueue, job
from tests.support.webhooks import bodies, hook, titles
from webcron.queue import health as queue_health

FIRST_FIVE_FAIL = (
    'case $WEBCRON_ARGS in *[0-4]}) echo card expired "$WEBCRON_ARGS"; test -e fine; esac'
)


def test_five_failures_are_counted_and_only_retrying_or_cancelling_clears_them(waiting_site, web):
    site = waiting_site
    site.tasks(job(command=FIRST_FIVE_FAIL, timeout=5), notify=hook(web), budget=60)
    enqueue(site, "job", 8)
    site.tick()
    assert titles(web)[-1] == "job failed in 5 queued runs" and '"4"' in bodies(web)[-1]
    assert "has 5 failed runs" in site.status().problems()[0] and "card expired" in bodies(web)[-1]
    web.requests.clear()
    site.write("fine", "")
    site.cli("run", "job")
    for key in "0123":
        assert not webcron.cancel(key, tasks=site.path)
    site.tick()
    assert 'queued run "4"' in site.status().problems()[0] and titles(web) == []
    site.cli("retry", "4")
    assert site.status().problems() == [] and site.outcomes() == [("job", "ok")]
    assert titles(web) == ["job recovered"]


@pytest.mark.slow
def test_each_failure_reaches_a_person_and_a_stream_of_them_is_gathered(site, web):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(command="false"), notify=hook(web))
    for _ in range(6):
        webcron.enqueue("job", tasks=site.path)
        site.tick()
    assert len(titles(web)) == 4
    state = site.status().state
    queue_health.add_due_alerts(state, time.time() + 3600)
    assert [alert.title for alert in state.alerts] == ["job failed in 6 queued runs"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hours", "has_later_success", "is_healthy"),
    [(23, True, False), (25, False, False), (25, True, True)],
)
def test_an_old_failure_is_a_warning_once_a_later_run_has_succeeded(
    site, hours, has_later_success, is_healthy
):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job(command=FIRST_FIVE_FAIL, timeout=5), budget=60)
    enqueue(site, "job", 5 + has_later_success)
    site.tick()
    with freeze_time(tz_offset=0) as clock:
        clock.tick(hours * 3600)
        status = site.status()
    message = (status.problems() or status.warnings())[-1]
    assert "5 failed runs" in message and (status.problems() == []) is is_healthy


def test_a_queued_success_does_not_clear_a_scheduled_failure(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.run_one(command='test -n "$WEBCRON_ARGS"')
    enqueue(site, "one", 1)
    assert site.outcomes() == [("one", "ok")] and "failed" in site.status().problems()[0]


def test_each_attempts_error_stays_with_its_run_also_through_a_restore(waiting_site):
    site = waiting_site
    site.tasks(
        job(command=f"printf '\\0'; {FIRST_FIVE_FAIL}", retries=1, retry_delay=0, timeout=5),
        budget=60,
    )
    enqueue(site, "job", 2)
    assert [len(site.outcomes()) for _ in range(3)] == [2, 2, 0]
    assert [entry["key"] for entry in site.json("history")] == ["1", "0", "1", "0"]
    assert (
        "{&#34;number&#34;:1}</code>"
        in DashboardClient(site).log_in().get("/task", name="job").text
    )
    site.cli("backup", "copy.json")
    site.cli("cancel", "0")
    site.cli("restore", "copy.json")
    with site.store() as store:
        errors = [[error.output for error in run.error_list] for run in store.open_queue()]
    assert errors == [[f'\0card expired {{"number":{n}}}\n'] * 2 for n in (0, 1)]


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize("raised", ["GiveUp()", "Reschedule(after='1h')"])
def test_what_a_run_asked_for_outlasts_a_crash_after_its_history_entry(site, raised, is_queued):
    site.set(WEBCRON_BACKGROUND="off")
    copy = (
        "shutil.copytree('.webcron', 'claimed', ignore=shutil.ignore_patterns('history', '*-shm'))"
    )
    site.write("jobs.py", f"import shutil, webcron\ndef job():\n  {copy}\n  raise webcron.{raised}")
    keys = {"call": "jobs:job", "retries": 1, "retry_delay": 0}
    site.tasks(job(**keys) if is_queued else task("job", **keys))
    if is_queued:
        site.cli("enqueue", "job")
    site.cli("tick", code=int(raised == "GiveUp()"))
    site.wait_for_runners()
    (site.folder / ".webcron/history").rename(site.folder / "claimed/history")
    site.set(WEBCRON_STORE="claimed")
    assert site.status().state.all_running() and site.outcomes() == site.outcomes() == []
    assert bool(site.status().problems()) == (raised == "GiveUp()")
