"""Run now, and pausing several tasks."""

import re
import time

import pytest

from tests.support.clients import hidden_fields, text_of
from tests.support.harness import task


@pytest.mark.parametrize("hit_comes_first", [False, True])
def test_run_now_names_its_slot_and_runs_it_once(site, admin, hit_comes_first):
    site.run_one()
    assert "extra run. The next scheduled one is at 20" in text_of(admin.get("/task", name="one"))
    site.make_due("one")
    page = admin.get("/task", name="one")
    assert "It runs the slot of 20" in text_of(page)
    if hit_comes_first:
        site.tick()
    admin.post("/run", **hidden_fields(page, "/run"))
    site.wait_for_runners()
    assert site.outcomes() == [] and site.lines() == ["one"] * 2
    assert ("nothing more runs" in admin.get("/task", name="one").text) == hit_comes_first


def test_a_step_that_was_not_reached_says_why_and_asks_first(site, admin):
    site.tasks(task("a"), task("b", after="a", command="[ ! -e full ]"), task("c", after="b"))
    site.tick()
    site.write("full", "")
    site.make_due("a")
    site.tick()
    assert "Not reached c" in (row := text_of(admin.get("/", q="c"))) and "because b failed" in row
    page = admin.get("/task", name="c")
    assert {*re.findall(r'href="/task\?name=(\w)"', page.text)} == {"a", "b"}
    question = admin.post("/run", **hidden_fields(page, "/run"))
    assert "Run c anyway?" in question.text and not site.status().tasks["c"].last_run.requested_at
    admin.post("/run", **hidden_fields(question, "/run"))
    site.wait_for_runners()
    assert site.lines() == ["a", "c", "a", "c"] and "Not reached" not in admin.get("/").text


def test_several_tasks_or_all_are_paused_and_resumed(site, admin):
    def post(**form):
        reply = admin.post("/pauses", id=ids, name=[*"abc"], **form)
        paused = [name for name, one in site.status().tasks.items() if one.position.paused]
        return reply.status_code, "".join(paused)

    site.tasks(*(task(name, daily="4:00") for name in "abc"))
    site.tick()
    ids = re.findall(r'name="id" value="(.*?)"', admin.get("/pauses").text)
    assert post(pause="chosen") == post(pause="all", until="soon") == (422, "")
    site.tasks(task("z", daily="4:00", renamed_from="a"), *(task(n, daily="4:00") for n in "bc"))
    assert post(pause="chosen", until="3 days", **{"row-0": "on", "row-2": "on"}) == (200, "zc")
    end = site.status().tasks["z"].position.paused_until
    assert end == pytest.approx(time.time() + 3 * 86400, abs=60)
    assert "paused until" in admin.get("/task", name="z").text
    assert post(resume="chosen", **{"row-2": "on"}) == (200, "z")
    assert post(pause="all") == (200, "zbc") and post(resume="all") == (200, "")


def test_a_page_from_before_the_first_sync_still_works(site, admin):
    site.tasks(task("a"))
    form = hidden_fields(admin.get("/task", name="a"), "/pause")
    site.tick()
    admin.post("/pause", **form)
    assert site.status().tasks["a"].position.paused


def test_the_coming_slots_say_whether_they_leave_out_a_pause(site, admin):
    site.tasks(task("a", daily="4:00"))
    for options, heading in [([], "if it were on"), (["--until", "3 days"], "after its pause")]:
        site.cli("pause", "a", *options)
        assert f"Coming slots, {heading}" in admin.get("/task", name="a").text
