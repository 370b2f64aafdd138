"""What an owner does neither doubles nor drops a run: one case of each kind, on real processes."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.harness import LONG_AGO, Site, blocking_task, task, wait_until
from webcron.manage import manual
from webcron.tasks_file import TasksFile
from webcron.text import iso

BILL = "echo $WEBCRON_SLOT >> ran"


def today_at_noon_zone():
    """A zone in which it is now about noon, so that no test meets the end of a day."""
    return f"Etc/GMT{datetime.now(UTC).hour - 12:+d}"


def late_invoices(site, **keys):
    """A daily task that is late for its slot of 09:00. Returns that slot."""
    site.tasks(task("invoices", daily="09:00", command=BILL, **keys), timezone=today_at_noon_zone())
    assert site.outcomes() == []
    slot = site.status().state.tasks["invoices"].next_slot - 86400
    site.set_position("invoices", next_slot=slot, schedule_since=slot - 1, planned_at=slot - 1)
    return slot


def slots_run(site):
    return [datetime.fromisoformat(line).timestamp() for line in site.lines()]


def skipped(site, name):
    entries = site.json("history", name)
    return [entry["message"] for entry in entries if entry["outcome"] == "skipped"]


def test_a_manual_run_takes_the_late_slot_and_the_next_one_is_extra(site):
    slot = late_invoices(site, max_late="1m")
    assert "That was an extra run" in site.cli("run", "invoices", "--extra").stdout
    assert "the run for the slot of" in site.cli("run", "invoices").stdout
    assert site.outcomes() == []
    assert "The next scheduled one is at" in site.cli("run", "invoices").stdout
    assert [one == slot for one in slots_run(site)] == [False, True, False]


def test_a_slot_that_a_hit_has_started_meanwhile_is_not_run_by_hand(site):
    slot = late_invoices(site)
    site.tick()
    with pytest.raises(manual.SlotStarted):
        manual.run_now(site.settings, "invoices", manual.Request(last_start=0), 5)
    assert slots_run(site) == [slot]


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize("hour", ["08:00", "17:00"])
def test_a_daily_task_runs_once_on_the_day_that_its_hour_is_moved(site, has_run, hour):
    slot = late_invoices(site)
    if has_run:
        site.tick()
    site.tasks(task("invoices", daily=hour, command=BILL), timezone=today_at_noon_zone())
    site.tick()
    is_still_to_come = site.status().state.tasks["invoices"].next_slot < slot + 12 * 3600
    assert len(site.lines()) + is_still_to_come == 1
    assert ("is left out" in site.cli("status").stdout) == (has_run and hour == "17:00")


def test_a_zone_that_is_changed_and_changed_back_starts_nothing(site):
    slot = late_invoices(site)
    site.tick()
    for zone in ("Asia/Tokyo", "America/Lima", today_at_noon_zone()):
        site.tasks(task("invoices", daily="09:00", command=BILL), timezone=zone)
        assert site.outcomes() == []
    assert slots_run(site) == [slot]


def test_a_slot_is_not_skipped_by_an_edit_that_comes_during_a_pass_and_is_undone(site):
    late = task("late", every="1h", start=LONG_AGO)
    earlier = blocking_task("a", once="2018-01-01"), task("b", once="2019-01-01")
    site.tasks(*earlier, late)
    site.tick(wait=0)
    site.task_pid()
    for entry in (late | {"every": "1000d"}, late):
        site.tasks(*earlier, entry)
        site.update_state(lambda state: TasksFile(site.path).sync(state, time.time()))
        site.write("go", "")
        site.wait_for_runners()
    assert site.outcomes() == [("late", "ok")] and skipped(site, "late") == []


def test_resume_and_the_history_say_what_a_pause_skipped(site):
    late_invoices(site)
    site.cli("pause", "--all")
    assert site.outcomes() == []
    assert "Skipped 1 slot" in site.cli("resume", "--all").stdout
    assert site.outcomes() == []
    [message] = skipped(site, "invoices")
    assert message.startswith("it was paused (1 slot") and site.json("status")["healthy"]


def test_a_pause_ends_by_itself(site):
    site.tasks(task("a", every="1s"), task("b", every="1s"))
    site.tick()
    site.cli("pause", "a", "b", "--until", iso(end := int(time.time()) + 3600))
    assert [one["paused_until"] for one in site.json("status")["tasks"]] == [iso(end)] * 2
    site.cli("pause", "a", "--until", "1s")
    assert wait_until(site.outcomes) == [("a", "ok")]
    yesterday = (datetime.now(UTC) - timedelta(1)).date()
    assert "not in the future" in site.cli("pause", "a", "--until", yesterday, code=2).stderr


def test_a_paused_follower_skips_its_slot(site):
    site.tasks(task("a"), task("b", after="a"))
    site.cli("pause", "b")
    assert site.outcomes() == [("a", "ok")]
    site.cli("resume", "b")
    assert site.outcomes() == [] and len(skipped(site, "b")) == 1


def test_a_late_slot_follows_a_rename(site):
    slot = late_invoices(site)
    renamed = task("bills", daily="09:00", command=BILL, renamed_from="invoices")
    site.tasks(renamed, timezone=today_at_noon_zone())
    assert site.outcomes() == [("bills", "ok")] and site.outcomes() == []
    assert slots_run(site) == [slot]


def test_a_slot_of_a_deleted_task_either_runs_or_is_recorded(site):
    late_invoices(site)
    before = site.path.read_text()
    site.tasks()
    site.tick()
    site.path.write_text(before)
    site.tick()
    assert len(site.lines()) + len(skipped(site, "invoices")) == 1


def test_failed_queued_runs_of_a_paused_or_removed_task_are_a_warning(site):
    site.tasks(task("a", on_demand=True, command="false"))
    site.tick()
    site.cli("enqueue", "a")
    wait_until(lambda: site.status().problems())
    for switch_off in (lambda: site.cli("pause", "a"), site.tasks):
        switch_off()
        status = site.json("status")
        assert any("Retry or cancel it" in text for text in status["warnings"])


def test_a_restore_on_a_new_site_brings_no_hit(site, tmp_path):
    site.run_one()
    site.cli("backup", tmp_path / "copy.json")
    with Site(tmp_path / "new") as new:
        new.tasks(task("one"))
        new.cli("restore", tmp_path / "copy.json")
        assert new.json("status", code=1)["last_hit"] is None


def test_a_first_trial_by_hand_takes_no_slot_and_alerts_nobody(site):
    site.tasks(task("new", command="false"), notify="json://127.0.0.1:9")
    assert "That was an extra run" in site.cli("run", "new", code=1).stdout
    assert site.status().state.alerts == [] and site.outcomes() == [("new", "failed")]
