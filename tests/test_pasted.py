"""What people type, or paste from other schedulers."""

import json

import pytest

from tests.support.harness import REPO, task
from tests.support.parsing import parsed
from webcron import importers


def imported(text, format="crontab", base=None):
    found = importers.read_jobs(text.encode(), format, base)
    tasks, notes = importers.plan_import(found, None)
    return tasks, " ".join(notes)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"from": "2027-12-01"}, "`start`"),
        ({"begin": "2027-12-01"}, "`start`"),
        ({"suspend": True}, '"enabled": false'),
        ({"colour": "red"}, '"x-colour"'),
        ({"cron": "0 0 8 ? * 2#1"}, "Sunday as 1"),
        ({"cron": "cron(45 13 ? * 1,2 *)"}, "Sunday as 1"),
        ({"cron": "rate(1 hour)"}, '"every": "1 hour"'),
        ({"cron": "every 24 hours"}, '"every": "24 hours"'),
        ({"cron": "@every 1h"}, '"every": "1h"'),
        ({"cron": "CRON_TZ=UTC 0 3 * * *"}, '"timezone": "UTC", "cron": "0 3 * * *"'),
        ({"every": "0 3 * * *"}, '"cron"'),
        ({"after": ["a", "b"]}, "exactly one"),
        ({"every": "10m", "start": "09:00", "until": "17:00"}, '"cron": "*/10 9-16 * * *"'),
        ({"expect": ""}, "1 to 1,000 characters"),
        ({"shell": "zsh"}, "bash"),
    ],
)
def test_the_task_stops_and_the_message_says_what_to_write(keys, advice):
    file = parsed(**keys)
    assert list(file.tasks) == ["a"] and advice in file.problems[0].message


@pytest.mark.parametrize(
    ("top", "keys", "warning"),
    [
        ({}, {"cron": "0 8 ? * 2"}, "Sunday as 1"),
        ({}, {"cron": "15 0 1-7 * 1"}, "Mon#1"),
        ({"stay_awake": 6}, {}, '"6m"'),
        ({"stay_awake": False}, {}, None),
        ({"stay_awake": "off", "x-team": 1}, {}, None),
        ({}, {"after": ["a"]}, None),
        (
            {},
            dict.fromkeys(["owner", "tags", "comment", "note", "notes", "_a", "x-a", "x_a"], 1),
            None,
        ),
    ],
)
def test_the_task_runs_with_or_without_a_warning(top, keys, warning):
    file = parsed(top, **keys)
    assert list(file.tasks) == ["t", "a"]
    found = [(one.level, warning in one.message) for one in file.problems]
    assert found == [("warning", True)] * bool(warning)


def test_an_unknown_key_at_the_top_is_a_problem_that_stops_nothing():
    file = parsed({"retries": 3})
    assert list(file.tasks) == ["t", "a"] and [one.level for one in file.problems] == ["problem"]
    assert "belongs inside a task" in file.problems[0].message


def test_the_readmes_line_can_be_pasted_at_the_end_of_the_samples(site):
    [line] = [one for one in (REPO / "README.md").read_text().splitlines() if '"hello"' in one][:1]
    head, _, tail = (REPO / "tasks.json").read_text().rpartition("  ]")
    site.path.write_text(f"{head}{line}\n  ]{tail}")
    assert "hello" in site.status().tasks


def test_a_missing_comma_is_named_by_the_log_and_by_each_command(site):
    site.tasks(task("a"))
    site.tick()
    site.path.write_text('{"tasks": [\n{"name": "a"}\n{"name": "hello"}]}')
    site.tick()
    assert "line 2, column 14" in (site.folder / ".webcron" / "webcron.log").read_text()
    assert "line 2, column 14" in site.cli("history", "hello", code=2).stderr
    assert "line 2, column 14" in site.cli("history").stderr


@pytest.mark.parametrize(
    ("arguments", "spelling"),
    [
        (["order=17"], """--args '{"order": 17}'"""),
        (["--args", "order=17"], """--args '{"order": 17}'"""),
        (["--at", "2h"], "--after"),
        (["--after", "2028-01-01 09:00"], "--at"),
        (["--args", "{}", "--args", "{}"], "once"),
    ],
)
def test_enqueue_gives_the_right_spelling(site, arguments, spelling):
    site.tasks(task("q", on_demand=True))
    assert spelling in site.cli("enqueue", "q", *arguments, code=2).stderr


def test_a_store_setting_may_have_its_quotes(site, monkeypatch):
    monkeypatch.setenv("WEBCRON_STORE", "'${DATABASE_URL}'")
    monkeypatch.setenv("DATABASE_URL", "postgres://u@ep.neon.tech/db")
    assert site.settings.store == "postgres://u@ep.neon.tech/db"


@pytest.mark.parametrize(
    ("line", "keys", "note"),
    [
        ("source v/bin/activate && ./a.py", {"shell": None}, ""),
        ("pg_dump a | gzip > a.gz", {"shell": None}, ""),
        ("ps ax | grep -q x || start", {"shell": "sh"}, "only the last stage"),
        ("ls | LC_ALL=C /bin/grep x | wc -l", {"shell": "sh"}, "only the last stage"),
        ("if ls a | cat; then b; fi", {"shell": "sh"}, "only the last stage"),
        ("test -d b && pg_dump test | gzip > b/$(date).gz", {"shell": None}, ""),
        ("dump | gzip > a && ls | head -n -1 | xargs rm", {"shell": None}, ""),
        (
            "dump 2>&1 | gzip > a && ls | grep 'a; b' | xargs rm # Prune",
            {
                "command": "dump 2>&1 | gzip > a && "
                "(set +o pipefail; ls | grep 'a; b' | xargs rm) # Prune",
                "shell": None,
            },
            "only the last stage",
        ),
        ("-ns ./a.sh", {"command": "./a.sh"}, "-ns are dropped"),
        ("perl -e 'sleep int(rand(43200))' && certbot -q renew", {}, "sleeps for up to 12 hours"),
        ("python -m jobs.nightly", {"cwd": "~"}, 'remove "cwd"'),
    ],
)
def test_an_imported_line_keeps_its_meaning(line, keys, note):
    [job], notes = imported(f"0 3 * * * {line}\n")
    assert {key: job.get(key) for key in keys} == keys and note in notes


def test_a_vercel_route_group_keeps_its_duration():
    functions = {"app/(jobs)/api/sync/route.ts": {"maxDuration": 800}}
    config = {"crons": [{"path": "/api/sync", "schedule": "0 3 * * *"}], "functions": functions}
    [job], _ = imported(json.dumps(config), "vercel", "https://example.org")
    assert parsed(timeout=job["timeout"]).tasks["t"].timeout == 800


def test_an_import_does_not_take_over_a_deleted_task(site):
    site.tasks(task("backup"))
    site.tick()
    site.cli("pause", "backup")
    site.tasks()
    site.cli("import", site.write("my.crontab", "0 3 * * * ./backup.sh\n"), "--write")
    [record] = site.status().tasks.values()
    assert record.is_active and not site.history(record.task.name)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"command": ["dump", "|", "gzip"]}, "as one text"),
        ({"fail_if": "${KEY}"}, "not replaced here"),
        ({"url": "https://example.org/?k=$API_KEY"}, "only in the form"),
        ({"url": "https://example.org/?k=${KEY:-x}"}, "only in the form"),
        ({"cron": "0 0 1,2,3,4,5,6,7 * 1"}, "Mon#1"),
    ],
)
def test_what_would_be_taken_another_way_gets_a_warning(keys, warning):
    assert [warning in one.message for one in parsed(**keys).problems] == [True]
