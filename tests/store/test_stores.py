"""One suite for both kinds of store."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from tinydb import TinyDB

from tests.support.harness import task
from webcron.alerts.models import Alert
from webcron.core.attempts import HistoryEntry
from webcron.queue.models import QueuedRun
from webcron.store import StoreError
from webcron.store.base import STATE
from webcron.store.request_state import take_lanes
from webcron.store.state import StateStore
from webcron.tasks_file import TasksFile


def entry(name, number):
    return HistoryEntry(name, number, 1, number, 0.5, "ok", "", "\0é", "tick")


def test_a_swap_needs_the_present_content(any_site):
    with any_site.store() as store:
        assert store.read("a") is None
        assert store.compare_and_swap("a", None, b"1") and not store.compare_and_swap(
            "a", None, b"2"
        )
        assert store.compare_and_swap("a", b"1", b"3") and not store.compare_and_swap(
            "a", b"1", b"4"
        )
        assert store.read("a") == b"3"


def test_one_holds_the_lock_at_a_time(any_site):
    with any_site.store() as one, any_site.store() as other:
        lock = one.try_lock("main")
        assert lock and not other.try_lock("main")
        assert other.try_lock("slow") and not one.try_lock("slow")
        with pytest.raises(StoreError, match="Another pass"):
            take_lanes(other, ["main"], 0)
        one.unlock(lock)
        assert other.try_lock("main")


def test_simultaneous_changes_are_all_kept(any_site):
    def count(state):
        state.meta.created += 1

    with ThreadPoolExecutor(4) as pool:
        any_site.run_one()
        any_site.update_state(lambda state: setattr(state.meta, "created", 0))
        list(pool.map(any_site.update_state, [count] * 40))
    with any_site.store() as store:
        assert StateStore(store).state.meta.created == 40


def test_history_is_capped_and_apart_for_each_name(any_site):
    names = ["../a/b", "A", "a", "報告" * 50]
    with any_site.store() as store:
        for number in range(55):
            assert store.add_history(entry("a", number)) == number + 1
        for name in names[:2] + names[3:]:
            store.add_history(entry(name, 0))
        assert list(store.history(["a"])) == [entry("a", n) for n in range(54, 4, -1)]
        assert sorted(e.task for e in store.history(names, 1)) == names
        store.delete_history("a")
        assert len(list(store.history())) == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: b"", "empty"),
        (lambda raw: raw[:-9], "damaged"),
        (lambda raw: b"{}", "damaged"),
        (lambda raw: b"[1]", "damaged"),
        (lambda raw: raw.replace(b'"tasks"', b'"tusks"'), "damaged"),
        (lambda raw: raw.replace(b'"outcome":"ok"', b'"outcome":5'), "damaged"),
        (lambda raw: raw.replace(b'"format":4', b'"format":99'), "newer"),
    ],
)
def test_damaged_state_runs_nothing_and_is_left_as_it_is(any_site, damage, message):
    any_site.run_one()
    any_site.tasks(task("new"))
    with any_site.store() as store:
        good = store.read(STATE)
        store.compare_and_swap(STATE, good, damage(good))
        error = any_site.tick().error
        assert message in error and "restore" in error and any_site.status().problems() == [error]
        assert store.read(STATE) == damage(good) and any_site.lines() == ["one"]


def test_the_folder_is_private_and_stock_tinydb_opens_it(site):
    site.run_one(description="café")
    with TinyDB(site.state_file, access_mode="r", encoding="utf-8") as db:
        [document] = db.table("tasks").all()
    assert document["definition"]["task"]["schedule"]["period"] == 3600
    assert document["last_run"]["outcome"] == "ok"
    for path in (site.state_file.parent, *site.state_file.parent.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_the_log_rotates_itself(site):
    with site.store() as store:
        for _ in range(50):
            store.log("x" * 100_000)
    sizes = [path.stat().st_size for path in site.state_file.parent.glob("webcron.log*")]
    assert len(sizes) == 2 and max(sizes) < 1_200_000


def test_a_store_of_another_user_is_named_and_left_alone(site, monkeypatch):
    site.run_one()
    if os.geteuid() == 0:
        os.chown(site.state_file, 65534, 65534)
        assert "as that user" in site.cli("pause", "one", code=1).stderr
        monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write anywhere.
    site.state_file.parent.chmod(0o500)
    assert "not writable" in site.status().problems()[0]
    site.state_file.parent.chmod(0o700)


def test_a_journal_fits_a_snapshot_that_another_writer_compacted(any_site, monkeypatch):
    any_site.run_one()
    with any_site.store() as store:
        compactor = StateStore(store)
        compactor.update(lambda state: state.alerts.append(Alert("", "t", "b", 1, 1)))
        writer, write_journal = StateStore(store), compactor._write_journal

        def lose_the_race(journal):
            writer.update(lambda state: state.alerts.clear())
            return write_journal(journal)

        monkeypatch.setattr(compactor, "_write_journal", lose_the_race)
        compactor.compact()
        assert b'"title"' in store.read(STATE) and StateStore(store).state.alerts == []


def test_a_long_pass_keeps_the_journal_small_and_ends_with_a_whole_snapshot(site):
    size = "wc -c < .webcron/journal.json >> sizes"
    site.tasks(*(task(f"t{n}", command=size, description="x" * 1000) for n in range(40)), budget=99)
    assert len(site.outcomes()) == 40 and max(map(int, site.lines("sizes"))) < 36_000
    site.state_file.with_name("journal.json").unlink()
    assert {record.last_run.outcome for record in site.status().tasks.values()} == {"ok"}


@pytest.mark.parametrize("damaged", ["state.json", "journal.json"])
def test_moving_damaged_state_away_starts_afresh(site, damaged):
    site.run_one()
    site.write(f".webcron/{damaged}", "{")
    assert f"{damaged} is damaged" in site.tick().error
    site.state_file.unlink()
    assert site.outcomes() == [("one", "ok")] and site.status().problems() == []


def test_a_change_from_1_to_true_is_saved(site):
    site.run_one(call="builtins:dict", args={"x": 1})
    site.tasks(task("one", call="builtins:dict", args={"x": True}))
    with site.store() as store:
        StateStore(store).update(lambda state: TasksFile(site.path).sync(state, 0))
        assert StateStore(store).state.tasks["one"].task.args["x"] is True


def test_a_deferred_change_shows_at_once_and_is_saved_with_the_next_one(any_site):
    def add(amount):
        return lambda state: setattr(state.meta, "created", state.meta.created + amount)

    any_site.run_one()
    any_site.update_state(lambda state: setattr(state.meta, "created", 0))
    with any_site.store() as store:
        ours = StateStore(store)
        ours.defer(add(1))
        assert (ours.state.meta.created, StateStore(store).state.meta.created) == (1, 0)
        any_site.update_state(add(10))
        ours.update(add(100))
        ours.flush()
        assert ours.state.meta.created == StateStore(store).state.meta.created == 111


def test_a_queued_run_keeps_its_exact_time_and_only_its_claim_ends_it(any_site):
    with any_site.store() as store:
        store.try_lock("main")
        queue, due = store.open_queue(), 1798554567.2011235  # More digits than Supabase prints.
        queue.merge([QueuedRun(1, "key", "job", "{}", due, due, due)], [])
        [run] = queue
        assert run.due == due and queue.claim(run, replace(run, token="ours"))
        for token, state in (("earlier", "running"), ("ours", "done")):
            queue.finish(replace(run, token=token, state="done"))
            assert [one.state for one in queue] == [state]
