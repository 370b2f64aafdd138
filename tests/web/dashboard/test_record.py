"""What the pages show of a task's past, and of an edit."""

import re
import time
from datetime import date

from freezegun import freeze_time

from tests.support.clients import text_of
from tests.support.harness import task
from webcron.core.attempts import HistoryEntry
from webcron.core.totals import DayTotals
from webcron.web.dashboard import charts, views, year_calendar


def test_the_calendar_and_the_chart_cover_a_year():
    today = date(2028, 2, 29)
    days = [
        DayTotals(today, ok=2, failed=1, timed=100, seconds=150, max_seconds=90),
        DayTotals(date(2028, 2, 3), skipped=1440),
        DayTotals(date(2027, 1, 31), ok=1, timed=1, seconds=999, max_seconds=999),
    ]
    months = year_calendar.months(days, today)
    assert len(months) == 13 and months[-1][0] == (date(2027, 2, 1), "", "nothing recorded.")
    assert months[0][2][1:] == ("skipped", "1,440 skipped.")
    words = "1 failed, 2 ok. Mean 1.5 seconds, longest 1 minute 30 seconds."
    assert months[0][-1] == (today, "failed", words)
    assert charts.durations(days, today) == (date(2028, 1, 31), today, 90, [(29, 1.5, 90)])


def test_a_task_that_failed_and_recovered_is_found_for_a_week(site, admin):
    site.tasks(task("steady"), task("shaky", command="[ -e fixed ]"))
    site.tick()
    site.write("fixed", "")
    site.make_due("shaky")
    site.tick()
    assert "1 task failed in the last 7 days" in admin.get("/").text
    found = text_of(admin.get("/", q="Failed"))
    assert "shaky" in found and "✕ Failed" in found and "steady" not in found
    assert "1 failed" in admin.get("/task", name="shaky").text
    with freeze_time(tz_offset=0) as clock:
        clock.tick(7 * 86400 + 60)
        assert "No task matches" in admin.log_in().get("/", q="failed").text


def test_a_skip_does_not_hide_the_last_error(site):
    failed = site.run_one(command="echo no space; false")
    skipped = HistoryEntry("one", 0, 1, 0, 0, "skipped", "it was paused", "", "tick")
    for entries in ([skipped, failed], [skipped]):
        error = views.last_error(site.status().tasks["one"], entries)
        assert error.startswith("exit status 1") and "no space" in error


def test_an_edit_says_which_slot_it_keeps(site, admin):
    zone = f"Etc/GMT{time.gmtime().tm_hour - 12:+d}"  # It is about noon there.
    site.tasks(entry := task("a", daily="20:00"), timezone=zone)
    site.tick()
    form = admin.open_form(name="a") | {"daily": "8:00"}
    del form["save"]
    note = r"\S+ 20:00:00 \S+ stays, this once"
    assert re.search(note, admin.post("/edit", {"name": "a"}, **form).text)
    admin.edit(entry, daily="8:00")
    assert re.search(f"Saved. {note}", admin.get("/task", name="a").text)
    assert re.search(note, admin.get("/task", name="a").text)
