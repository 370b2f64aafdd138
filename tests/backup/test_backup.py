import json
import tracemalloc

import pytest
from msgspec.structs import replace

import webcron
from tests.support.harness import Site, alive, blocking_task, task
from webcron.backup.file import make_backup, read_backup
from webcron.backup.restore import restore_backup
from webcron.core.attempts import HistoryEntry
from webcron.store import StoreError
from webcron.store.state import StateStore


def contents(site):
    with site.store() as store:
        state = StateStore(store).state
    saved = [site.user_state(name) for name in (None, *state.tasks)]
    return state.tasks, saved, sorted(site.history(), key=lambda entry: entry.started)


def test_from_a_folder_to_either_store_and_back(any_site, tmp_path):
    with Site(tmp_path / "old") as old:
        old.write("jobs.py", "def job(run): run.state['é'] = run.shared['n'] = 1")
        old.tasks(task("a", call="jobs:job"), task("b", command="false", retries=1, retry_delay=0))
        old.tick()
        old.tick()
        old.cli("backup", tmp_path / "one")
    any_site.run_one()
    replaced = contents(any_site)
    said = any_site.cli("restore", tmp_path / "one").stdout
    assert "can run again" in said and contents(any_site) == contents(old)
    assert [entry.attempt for entry in any_site.history("b")] == [2, 1]
    any_site.cli("backup", tmp_path / "two")
    assert (tmp_path / "two").stat().st_mode & 0o777 == 0o600
    old.cli("restore", tmp_path / "two")
    assert contents(any_site) == contents(old)
    any_site.cli("restore", said.split()[-1])
    assert contents(any_site) == replaced


def test_a_bad_backup_changes_nothing(site):
    site.run_one()
    site.cli("backup", "good")
    good, before = (site.folder / "good").read_text(), contents(site)
    bad = ["", good[:-5], site.path.read_text(), good.replace('"outcome":"ok"', '"outcome":1')]
    bad += [good.replace('"format":4', '"format":5'), good.replace('backup":4', 'backup":5')]
    for text in bad:
        assert "Nothing was changed" in site.cli("restore", site.write("bad", text), code=1).stderr
    assert "No such file" in site.cli("restore", "absent", code=1).stderr
    assert contents(site) == before


def test_restore_is_the_way_out_of_damaged_state(site):
    site.write("jobs.py", "def job(run): run.state['n'] = 7")
    site.run_one(call="jobs:job")
    site.cli("backup", "good")
    site.cli("restore", "good")  # It saves the totals, as trimming the history does.
    site.state_file.write_text("{damaged")
    site.cli("backup", "good", code=1)
    assert "To go back" not in site.cli("restore", "good").stdout
    assert site.tick().status == "idle"
    assert next(site.state_file.parent.glob("*.damaged")).read_text() == "{damaged"
    assert next(site.state_file.parent.glob("*.user-state")).read_text() == '{"n":7}\n'
    copy = json.loads(max(site.state_file.parent.glob("replaced-*.json")).read_text())
    assert [one["days"][0][1] for one in copy["totals"]] == [1]


def test_a_backup_that_a_restore_overtakes_fails(site):
    site.run_one()
    assert "as it was typed" in site.cli("backup", "good").stderr
    with site.store() as store:
        chunks = make_backup(store, None)
        site.cli("restore", "good")
        with pytest.raises(StoreError, match="Make the backup again"):
            list(chunks)


def test_a_task_backs_up_the_store_that_it_runs_under(any_site, tmp_path, monkeypatch):
    site = any_site
    location = site.variables.pop("WEBCRON_STORE", str(tmp_path / "store"))
    site.set()
    site.tasks(task("leftover"))
    site.tick()
    monkeypatch.setenv("WEBCRON_STORE", location)
    command = f"python -m webcron backup {site.folder}/copy.json; env"
    entry = site.run_one(command=command, cwd=str(tmp_path))
    backup = json.loads((site.folder / "copy.json").read_text())
    assert entry.outcome == "ok" and "postgres://" not in entry.output
    assert "leftover" not in str(backup) and '"name":"one"' in site.lines("copy.json")[1]
    site.cli("restore", "copy.json")
    assert site.tick().status == "idle" and site.status().problems() == []


@pytest.mark.parametrize(
    "how", ["cd ../other && webcron tick", "webcron tick --tasks ../other/tasks.json"]
)
def test_a_task_that_names_another_tasks_file_gets_that_files_store(site, tmp_path, how):
    with Site(tmp_path / "other") as other:
        other.tasks(task("elsewhere"))
        assert site.run_one(command=how.replace("webcron", "python -m webcron")).outcome == "ok"
        assert other.history("elsewhere") and list(site.status().state.tasks) == ["one"]


def test_backup_overwrites_nothing_of_ours(site):
    site.run_one()
    for name in (
        "tasks.json",
        ".env",
        ".webcron/queue.sqlite",
        ".webcron/history/x",
        "absent/copy.json",
    ):
        site.cli("backup", name, code=2)


def test_backup_waits_for_no_task(any_site):
    any_site.tasks(blocking_task("long"))
    any_site.tick(wait=0)
    pid = any_site.task_pid()
    any_site.cli("backup", "copy.json")
    assert alive(pid)


def test_restore_keeps_the_newest_three_copies(any_site):
    any_site.run_one()
    any_site.cli("backup", "copy.json")
    with any_site.store() as store, open(any_site.folder / "copy.json", "rb") as file:
        copies = []
        for _ in range(5):
            copies += restore_backup(store, read_backup(file), 0)
            store.close()
        assert store.list_documents("replaced-") == copies[2:]


@pytest.mark.slow
def test_backup_and_restore_hold_little_in_memory(any_site):
    any_site.run_one()
    with any_site.store() as store, open(any_site.folder / "copy.json", "w+b") as file:
        entry = HistoryEntry("", 0, 1, 0, 0, "ok", "", "x" * 8192, "tick")
        store.replace_history(
            (n, replace(entry, task=str(t), slot=n)) for t in range(60) for n in range(50)
        )
        tracemalloc.start()
        file.writelines(make_backup(store, None))
        [copy] = restore_backup(store, read_backup(file), 0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sum(1 for _ in store.history()) == 3000
        assert sum(map(len, store.read_chunks(copy))) > 24_000_000 > 2 * peak


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_backup_that_an_editor_saved_or_a_pipe_brings_restores_the_same(site, encoding):
    site.run_one(description="café")
    site.cli("backup", "copy.json")
    before, data = contents(site), json.loads((site.folder / "copy.json").read_text())
    raw = json.dumps(data, indent=2, sort_keys=True).replace("\n", "\r\n").encode(encoding)
    site.cli("restore", "/dev/stdin", input=raw.decode("latin-1"), encoding="latin-1")
    assert contents(site) == before


def test_a_restore_over_the_same_site_repeats_no_work(waiting_site):
    site, queued = waiting_site, task("q", on_demand=True, command="echo $WEBCRON_ARGS >> ran")
    site.tasks(queued, task("daily", once="2020-01-01", enabled=False))
    site.tick()
    site.cli("enqueue", "q", "--key", "old")
    site.tasks(queued, task("daily", once="2020-01-02"))
    site.cli("pause", "q")
    site.cli("resume", "q")
    site.cli("backup", "copy.json")
    assert sorted(site.outcomes()) == [("daily", "ok"), ("q", "ok")]
    site.cli("enqueue", "q", "--key", "new", "--after", "1h")
    said = site.cli("restore", "--with-tasks", "copy.json").stdout
    assert "no slot that has run runs again" in said and "live queue stays, with 1 run" in said
    assert site.outcomes() == [] and [run["key"] for run in site.json("queue")] == ["new"]


def test_a_move_can_be_rehearsed_and_then_done(waiting_site, tmp_path):
    old, typed = (
        waiting_site,
        '{"timezone": "Asia/Tokyo", "notify": "${ALERT}", // Ünïcode\n "tasks": [%s]}',
    )
    old.path.write_text(typed % json.dumps(task("q", on_demand=True)))
    old.tick()
    with Site(tmp_path / "new") as new:
        new.tasks(task("sample"))
        for key in ("first", "second"):
            old.cli("enqueue", "q", "--key", key, "--after", "1h")
            old.cli("backup", tmp_path / key)
            said = new.cli("restore", "--with-tasks", tmp_path / key).stdout
            assert "Not set here: ${ALERT}" in said
            assert ("1 task added, 0 changed, 1 removed" in said) == (key == "first")
        assert new.path.read_text() == old.path.read_text()
        assert "sample" in (new.folder / "tasks.json.bak").read_text()
        new.cli("cancel", "first")
        new.cli("restore", tmp_path / "second")
        assert [run["key"] for run in new.json("queue")] == ["second"]


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_an_older_backup_gives_its_tasks_and_settings(site, tmp_path, release, version):
    with Site(tmp_path / "old") as old:
        old.tasks(task("a", every="1d", owner="me"), timezone="Asia/Tokyo", budget="9s")
        old.cli("tick", env=(env := release(version)))
        old.cli("backup", tmp_path / "copy", env=env)
    site.cli("restore", "--with-tasks", tmp_path / "copy")
    file = json.loads(site.path.read_text())
    assert file == json.loads(old.path.read_text()) | {"budget": 9} and site.outcomes() == []


@pytest.mark.parametrize(
    "edit",
    [{"slot": float("nan")}, {"attempt": 2**40}, {"key": "a\0"}, {"args": "{"}, {"due": 1e99}],
)
def test_a_mistake_in_a_queued_run_is_named_and_changes_nothing(site, edit):
    site.tasks(task("q", on_demand=True))
    site.cli("enqueue", "q", "--after", "1h")
    site.cli("backup", "copy.json")
    data = json.loads((site.folder / "copy.json").read_text())
    data["queue"][0] |= edit
    error = site.cli("restore", site.write("bad", json.dumps(data)), code=1).stderr
    assert '"queue", item 1' in error and len(site.json("queue")) == 1


def test_a_restore_that_fails_late_changes_nothing(waiting_site, tmp_path):
    with Site(tmp_path / "other") as other:
        other.run_one(command="echo other")
        other.cli("backup", tmp_path / "copy")
    site = waiting_site
    site.run_one()
    site.cli("enqueue", "one", "--after", "1h")
    before = contents(site), site.json("queue"), site.path.read_text()
    (site.folder / "tasks.json.bak").mkdir()
    site.cli("restore", "--with-tasks", tmp_path / "copy", code=1)
    assert (contents(site), site.json("queue"), site.path.read_text()) == before


@pytest.mark.parametrize("args", [{"a": 1}, ["a"], "report.pdf", 17])
def test_a_queue_that_was_moved_away_comes_back_with_any_arguments(site, args):
    site.tasks(task("q", on_demand=True))
    site.tick()
    webcron.enqueue("q", args, after="1h", tasks=site.path)
    site.cli("backup", "copy.json")
    site.state_file.with_name("queue.sqlite").unlink()
    assert "gets the backup's 1 run" in site.cli("restore", "copy.json").stdout
    assert [run["args"] for run in site.json("queue")] == [args]


def test_a_restore_repeats_nothing_after_two_renames_or_from_before_the_first_pass(site):
    site.tasks(task("a", once="2020-01-01"))
    site.cli("backup", "blank.json")
    site.tick()
    site.cli("backup", "copy.json")
    for old, new in ("ab", "bc"):
        site.tasks(task(new, once="2020-01-01", renamed_from=old))
        site.tick()
    for backup in ("copy.json", "blank.json"):
        site.cli("restore", "--with-tasks", backup)
        assert site.outcomes() == [] and site.lines() == ["a"]


def test_a_purged_task_comes_back_with_no_pending_step(site):
    site.run_one()
    site.make_due("one")
    site.cli("backup", "copy.json")
    site.update_state(lambda state: state.tasks.clear())
    site.cli("restore", "copy.json")
    assert site.outcomes() == []


def test_a_restore_that_has_replaced_the_state_is_not_undone_by_half(site):
    site.run_one()
    site.cli("pause", "one")
    site.cli("backup", "copy.json")
    site.cli("resume", "one")
    (obstacle := site.state_file.with_name(".journal.json.new")).mkdir()
    assert "each hit tries again" in site.cli("restore", "copy.json", code=1).stderr
    assert (
        "not finished" in site.tick().error
        and "not finished" in site.cli("backup", "x", code=1).stderr
    )
    obstacle.rmdir()
    assert site.tick().status == "idle"
    assert site.status().state.tasks["one"].position.paused
