import json
import shutil

import msgspec
import pytest

from tests.harness import DATA, Site, task
from webcron.store.base import STATE
from webcron.store.state import StateStore


def contents(site):
    with site.store() as store:
        return store.read(STATE), sorted(store.history(), key=lambda entry: entry.started)


def test_from_a_folder_to_either_store_and_back(any_site, tmp_path):
    with Site(tmp_path / "old") as old:
        old.tasks(task("a"), task("b", command="false", retries=1, retry_delay=0))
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
    bad += [good.replace('"format":1', '"format":2'), good.replace('backup":1', 'backup":2')]
    for text in bad:
        assert "Nothing was changed" in site.cli("restore", site.write("bad", text), code=1).stderr
    assert "No such file" in site.cli("restore", "absent", code=1).stderr
    assert contents(site) == before


def test_restore_is_the_way_out_of_damaged_state(site):
    site.run_one()
    site.cli("backup", "good")
    site.state_file.write_text("{damaged")
    site.cli("backup", "good", code=1)
    assert "To go back" not in site.cli("restore", "good").stdout
    assert site.tick().status == "idle"
    assert next(site.state_file.parent.glob("*.damaged")).read_text() == "{damaged"


@pytest.mark.parametrize("way", ["folder", "backup", "database"])
def test_format_1_opens_whole(site, way, request):
    fixture = DATA / "format-1"
    shutil.copy(fixture / "tasks.json", site.path)
    if way == "folder":
        shutil.copytree(fixture / "store", site.state_file.parent)
    elif way == "backup":
        site.cli("restore", fixture / "backup.json")
    else:
        postgres = request.getfixturevalue("postgres")
        site.set(WEBCRON_STORE=(url := postgres.new_database()))
        postgres.query(url, (fixture / "database.sql").read_text())
    with site.store() as store:
        state = StateStore.read(store).state
    expected = json.loads((fixture / "store" / STATE).read_text())
    records = json.loads(msgspec.json.encode(list(state.records.values())))
    assert records == list(expected["tasks"].values())
    assert state.records["paused"].paused and state.records["counter"].kept == '{"n":1}'
    assert state.meta.shared == '{"by":"counter"}' and len(state.alerts) == 1
    assert sorted(entry.outcome for entry in site.history()) == [
        "failed",
        "failed",
        "ok",
        "rescheduled",
    ]


def test_format_1_opens_in_mid_attempt_and_after_a_changed_schedule(site):
    stored = json.loads((DATA / "format-1/store" / STATE).read_text())
    stored["tasks"]["1"] |= {
        "running": {
            "slot": 60.0,
            "attempt": 1,
            "started": 61.0,
            "deadline": 76.0,
            "source": "tick",
            "seen": 1.0,
        },
        "used_before": [[0.0, 60.0, {"type": "every", "period": 60.0, "start": 0.0}]],
    }
    site.write(f".webcron/{STATE}", json.dumps(stored))
    with site.store() as store:
        record = StateStore.read(store).state.records["counter"]
    assert json.loads(msgspec.json.encode(record)) == stored["tasks"]["1"]


def test_backup_works_as_a_task_and_overwrites_nothing_of_ours(any_site):
    location = any_site.variables.get("WEBCRON_STORE", ".webcron")
    command = "python -m webcron backup copy.json"
    assert any_site.run_one(command=command, env={"WEBCRON_STORE": location}).outcome == "ok"
    assert "webcron_backup" in any_site.lines("copy.json")[0]
    for name in ("tasks.json", ".env", ".webcron/state.json", "absent/copy.json"):
        any_site.cli("backup", name, code=2)
