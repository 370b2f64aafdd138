"""A year's record: the kept entries and the totals, on both stores."""

import time
from contextlib import suppress

import pytest

import webcron
from tests.support.harness import task, wait_until
from webcron.core.attempts import HistoryEntry
from webcron.manage.history import last_failures
from webcron.store import StoreError
from webcron.store.history import BATCH, PREFIX, History
from webcron.store.user_state import delete_task_data


def add(site, outcomes, name="job", break_store=lambda store: None):
    """Record attempts of a task as a runner does. Each one's output is its number."""
    state, began = site.status().state, time.time()
    with site.store() as store:
        break_store(store)
        for n, outcome in enumerate(outcomes):
            started = began + n / 1e6
            entry = HistoryEntry(
                state.tasks[name].id, n, 1, started, 1, outcome, "", f"{n}", "tick"
            )
            with suppress(StoreError):
                History(store, state.meta.store_id).add(entry, "UTC", durable=False)


def total(site, key, name="job"):
    return sum(day[key] for day in site.json("history", name, "--by-day"))


def test_failures_outlast_an_hour_of_successes(any_site):
    site = any_site
    site.tasks(task("job", command="test -e fixed || { echo no disk; exit 1; }", on_demand=True))
    site.tick()
    for _ in range(4):
        site.cli("run", "job", code=1)
    add(site, ["ok"] * 110)
    entries = site.json("history", "job")
    assert [entry["outcome"] for entry in entries] == ["ok"] * 50 + ["failed"] * 4
    assert {entry["output"] for entry in entries[50:]} == {"no disk\n"}
    assert site.json("history") == entries and site.cli("history", "job").stdout.count("disk") == 5
    assert (total(site, "ok"), total(site, "failed")) == (110, 4)
    assert "MEAN SECONDS" in site.cli("history", "job", "--by-day").stdout
    assert "needs a task" in site.cli("history", "--by-day", code=2).stderr


def test_the_history_is_capped_and_a_purge_leaves_nothing(any_site):
    site = any_site
    site.tasks(task("job", on_demand=True))
    site.tick()
    add(site, ["failed"] * 70 + ["ok"] * 110)
    outputs = [int(entry["output"]) for entry in site.json("history", "job")]
    assert outputs == [*range(179, 129, -1), *range(69, 19, -1)]
    state = site.status().state
    with site.store() as store:
        assert len(list(store.history(None, None))) < 100 + 2 * BATCH
        assert store.list_documents(PREFIX)
        delete_task_data(store, state.meta.store_id, state.tasks["job"].id)
        assert not store.list_documents(PREFIX) and not list(store.history())


@pytest.mark.parametrize("step", ["totals", "deletion"])
def test_a_trim_that_stops_halfway_counts_each_attempt_once(site, step):
    def refuse(*_):
        raise StoreError("stopped")

    def break_store(store):
        write = store.write
        if step == "deletion":
            store.delete_entries = refuse
        else:
            store.write = lambda name, *a, **k: refuse() if PREFIX in name else write(name, *a, **k)

    site.tasks(task("job", on_demand=True))
    site.tick()
    add(site, ["ok"] * 110, break_store=break_store)
    assert total(site, "ok") == 110
    add(site, ["ok"] * 40)
    assert total(site, "ok") == 150


def test_totals_follow_a_rename_and_travel_in_a_backup(any_site):
    site, copy = any_site, str(any_site.folder / "copy.json")
    site.tasks(task("job", on_demand=True))
    site.tick()
    add(site, ["failed"] * 3 + ["ok"] * 80)
    site.tasks(task("new", on_demand=True, renamed_from="job"))
    site.tick()
    site.cli("backup", copy)
    add(site, ["ok"] * 90, "new")
    site.cli("restore", copy)
    assert (total(site, "ok", "new"), len(site.json("history", "new"))) == (170, 53)
    add(site, ["ok"] * 60, "new")
    assert (total(site, "ok", "new"), total(site, "failed", "new")) == (230, 3)
    with site.store() as store:
        store.write("state.json", [b"damaged"])
    assert "damaged" in site.cli("history", "new", "--by-day", code=1).stderr
    site.cli("restore", copy)
    assert (total(site, "ok", "new"), total(site, "failed", "new")) == (80, 3)
    with site.store() as store:
        assert len(store.list_documents(PREFIX)) == 1


def test_a_pause_that_goes_on_shows_its_slots(site):
    site.tasks(task("job", every="1h"))
    site.tick()
    site.cli("pause", "job")
    shift, position = 30 * 3600, site.status().tasks["job"].position
    moved = ("anchor", "next_slot", "schedule_since")
    site.set_position("job", **{name: getattr(position, name) - shift for name in moved})
    [entry] = [one for one in site.json("history") if one["outcome"] == "skipped"]
    assert entry["skipped"] == total(site, "skipped") == 30


def test_history_leaves_out_unknown_tasks(site):
    site.run_one()
    with site.store() as store:
        store.add_history(HistoryEntry("gone", 0, 1, 0, 0, "ok", "", "", "tick"))
    assert [entry["task"] for entry in site.json("history")] == ["one"]


@pytest.mark.slow
def test_the_last_failure_is_known_after_a_success(any_site):
    site = any_site
    names = ("manual", "queued", "good")
    site.tasks(*(task(name, command="test -e fixed", on_demand=True) for name in names))
    site.tick()
    site.cli("run", "manual", code=1)
    webcron.enqueue("queued", tasks=site.path)
    wait_until(lambda: site.tick() and site.history("queued"))
    site.write("fixed", "")
    site.cli("run", "manual")
    site.cli("run", "good")
    webcron.enqueue("queued", tasks=site.path)
    wait_until(lambda: site.tick() and len(site.history("queued")) == 2)
    site.wait_for_runners()
    status = site.status()
    assert last_failures(status) == {
        status.tasks[name].id: site.history(name)[1].started for name in names[:2]
    }
