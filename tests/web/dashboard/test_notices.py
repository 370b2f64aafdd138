"""The dashboard says what really happened, and to what."""

import html
import re
import time

import pytest

import webcron
from tests.support.clients import tasks_in, text_of
from tests.support.harness import blocking_task, task, wait_until
from webcron.store.request_state import update_request_state


def marked(response):
    return re.findall(r'id="(\w+)"[^>]*aria-invalid', response.text)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"schedule": "once", "once": "2031-01-01", "until": "2032-01-01"}, "until"),
        ({"schedule": "after", "after": "t1", "until": "2032-01-01"}, "until"),
        ({"start": "2032-01-01", "until": "2031-01-01"}, "until"),
        ({"lane": "ninth"}, "lane"),
        ({"name": "new", "schedule": "after", "after": "follower"}, "after"),
        ({"action": "url", "url": "http://a.example", "body": '{"a": 1, "a": 2}'}, "body"),
        (
            {"action": "url", "url": "http://a.example", "headers": '{"A": "1", "A": "2"}'},
            "headers",
        ),
    ],
)
def test_the_form_refuses_at_the_field(site, admin, changes, field):
    site.tasks(
        task("a"), task("follower", after="a"), *(task(f"t{n}", lane=f"l{n}") for n in range(7))
    )
    before = site.path.read_text()
    assert marked(admin.edit({"name": "a"}, **changes)) == [field]
    assert site.path.read_text() == before


def test_two_kinds_of_schedule_are_both_shown_and_one_can_be_saved(site, admin):
    site.tasks(task("a"))
    mine = admin.open_form(name="a") | {"every": "2h"}
    admin.edit({"name": "a"}, schedule="daily", daily="03:00", description="theirs")
    page = admin.post("/edit", {"name": "a"}, **mine)
    assert marked(page) == ["every"] and '"daily": "03:00"' in text_of(page)
    base = html.unescape(re.search('name="base" value="(.*?)"', page.text)[1])
    admin.post("/edit", {"name": "a"}, **mine | {"base": base, "description": "theirs"})
    assert tasks_in(site) == [task("a", every="2h", description="theirs")]


def test_an_import_that_changed_after_its_preview_adds_nothing(site, admin):
    site.tasks()
    digest = re.search('name="add" value="(.*?)"', admin.post("/import", text="@daily ./a").text)[1]
    assert "Nothing was added" in admin.post("/import", text="@daly ./a", add=digest).text


def test_a_task_can_be_deleted_beside_a_nameless_entry(site, admin):
    site.tasks(task("a"), {"every": "1h"})
    admin.post("/delete", name="a", base=html.unescape(admin.hidden("base", "/delete", name="a")))
    assert "Undelete" in admin.get("/task", name="a").text and "a" not in site.status().tasks


def test_the_queue_acts_on_one_row_or_on_the_filter(waiting_site, admin):
    site = waiting_site
    site.tasks(task("q", on_demand=True, command="echo why; false"), task("other", on_demand=True))
    for _ in range(2):
        webcron.enqueue("q", key="shared", tasks=site.path)
        site.tick()
    webcron.enqueue("other", after=3600, tasks=site.path)

    def states(**search):
        return re.findall(r'class="badge (\w+)', admin.get("/queue", **search).text)

    page = admin.get("/queue", q="shared")
    assert "Attempt 1" in text_of(page) and "why" in page.text
    first, second = re.findall(r'id="run-(\d+)', page.text)
    admin.post("/queue/cancel", id=first, seen="failed")
    notice = admin.get("/queue").text
    assert "Cancelled the run" in notice and states(task="q") == ["failed"]
    admin.post("/queue/undo", mark=re.search('name="mark" value="(.*?)"', notice)[1])
    site.cli("pause", "q")
    admin.post("/queue/retry", id=second, seen="failed")
    assert (
        states(task="q") == ["failed", "waiting"]
        and "Its task is paused" in admin.get("/queue").text
    )
    admin.post("/queue/cancel", task="q", shown_at=time.time())
    assert states() == ["waiting"] and states(state="cancelled") == ["cancelled"] * 2


@pytest.mark.parametrize("path", ["/withdraw", "/pause"])
def test_a_waiting_manual_run_can_be_withdrawn(site, admin, path):
    site.tasks(blocking_task("long"), task("manual", on_demand=True))
    site.tick(0)
    site.task_pid()
    admin.post("/run", name="manual")
    admin.post(path, name="manual")
    assert "is cancelled" in admin.get("/task", name="manual").text
    site.write("go", "")
    site.wait_for_runners()
    assert site.lines() == []


@pytest.mark.slow
def test_stopping_a_task_that_is_due_again_offers_pause(site, admin):
    site.tasks(blocking_task("long", every="1s"))
    site.tick(0)
    wait_until(lambda: time.time() > site.status().tasks["long"].next_slot and site.lines("pid"))
    admin.post("/stop", name="long")
    assert "starts again. Pause holds it back. Pause it" in text_of(admin.get("/task", name="long"))


def test_a_stopped_monitor_is_one_problem(site, admin):
    site.tasks(*(task(f"t{n}") for n in range(9)), task("real", command="false"))
    site.tick()
    past = time.time() - 3 * 3600
    for name in site.status().tasks:
        site.set_position(name, next_slot=past, schedule_since=past)
    with site.store() as store:
        update_request_state(store, lambda requests: setattr(requests, "last_hit", past - 1))
    failure, monitor = site.status().problems()
    assert '"real" failed' in failure and "10 tasks are overdue" in monitor
    page = admin.get("/").text
    assert "2 problems" in page and "Connect a monitor" in page


def test_a_failing_task_keeps_its_place_and_its_plain_error_while_it_runs(site, admin):
    site.write("job.py", "def run(): raise ValueError('\\x1b[31mred\\x1b[0m')")
    site.tasks(task("a"), task("z", call="job:run"))
    site.tick()
    site.tasks(task("a"), blocking_task("z"))
    site.make_due("z")
    site.tick(0)
    site.task_pid()
    text = text_of(admin.get("/"))
    assert re.search(r"Running z .* ValueError: red .* OK a ", text) and "[31m" not in text
    assert "came within the last 2 minutes" in text and f"webcron {webcron.__version__}" in text


@pytest.mark.parametrize("password", ["pa-ss-word", "pa/ss/word", "12?ss#word"])
def test_a_tasks_page_hides_the_password_of_its_url(site, admin, password):
    site.tasks(task("a", url=f"https://me:{password}@a.example/job"))
    page = admin.get("/task", name="a").text
    assert "a.example/job" in page and "word@" not in page
