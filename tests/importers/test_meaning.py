"""An imported job does what it did before."""

import json

import pytest

from tests.support.harness import task
from tests.support.parsing import parsed
from webcron import importers


def imported(text, format="crontab", base=None):
    found = importers.read_jobs(text.encode(), format, base)
    tasks, notes = importers.plan_import(found, None)
    return tasks, " ".join(notes)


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
