"""Settings from .env and from the environment."""

import os

import pytest

from tests.support.clients import HEALTH, TICK, client_of
from tests.support.harness import (
    TOKEN,
    Site,
    task,
)
from webcron.settings import Settings


@pytest.mark.parametrize(
    "raw",
    [
        f"WEBCRON_TOKEN={TOKEN}".encode("utf-8-sig"),
        f"WEBCRON_TOKEN={TOKEN}\r\n".encode("utf-16"),
        f"# café\rexport WEBCRON_TOKEN = '{TOKEN}' # secret\r".encode("cp1252"),
    ],
)
def test_a_hand_written_env_file(site, raw):
    (site.folder / ".env").write_bytes(raw)
    assert site.settings.token == TOKEN


def test_the_environment_wins_and_is_not_changed(tmp_path, monkeypatch):
    site = Site(tmp_path)
    site.write(".env", "WEBCRON_STORE=${DATABASE_URL}\nWEBCRON_EDIT=on\n\nWEBCRON_PROXIES: 1\n")
    monkeypatch.setenv("DATABASE_URL", "postgres://db/x")
    monkeypatch.setenv("WEBCRON_EDIT", "off")
    before, settings = dict(os.environ), Settings(site.path)
    assert (settings.store, settings.edit, dict(os.environ)) == ("postgres://db/x", False, before)
    monkeypatch.setenv("DATABASE_URL", "folder")
    assert site.status().warnings() == [".env, line 4: write it as NAME=value"]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("WEBCRON_STOR=x", "did you mean WEBCRON_STORE?"),
        ("webcron_edit=on", "did you mean WEBCRON_EDIT?"),
        ("WEBCORN_TOKEN=hidden", "did you mean WEBCRON_TOKEN?"),
        ("WEBCRON_PASSWORD=hidden", "too short"),
        ("WEBCRON_TASKS=other.json", "no effect there"),
    ],
)
def test_a_setting_with_no_effect_is_named_with_its_line(site, line, warning):
    site.tasks()
    site.write(".env", f"WEB_CONCURRENCY=2\n{line}\n")
    [found] = site.status().warnings()
    assert found.startswith(".env, line 2: ") and warning in found and "hidden" not in found


def test_a_store_setting_may_have_its_quotes(site, monkeypatch):
    monkeypatch.setenv("WEBCRON_STORE", "'${DATABASE_URL}'")
    monkeypatch.setenv("DATABASE_URL", "postgres://u@ep.neon.tech/db")
    assert site.settings.store == "postgres://u@ep.neon.tech/db"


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
