"""An imported job does what it did before."""

import json
import subprocess

import pytest

from tests.support.harness import program, task
from tests.support.parsing import parsed
from webcron import importers
from webcron.attempt.command import command_arguments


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
        (
            "ls | LC_ALL=C /bin/grep x | wc -l",
            {"command": "ls | { LC_ALL=C /bin/grep x || [ $? = 1 ]; } | wc -l", "shell": None},
            "",
        ),
        ("ls | LC_ALL=C /bin/grep -m1 x | wc -l", {"shell": "sh"}, "only the last stage"),
        ("ls | grep x && start", {"shell": "sh"}, "only the last stage"),
        ("(ls | grep x; ) || start", {"shell": "sh"}, "only the last stage"),
        ("ls | grep x | head", {"command": "ls | grep x | head"}, "only the last stage"),
        ("if ls a | cat; then b; fi", {"shell": "sh"}, "only the last stage"),
        ("test -d b && pg_dump test | gzip > b/$(date).gz", {"shell": None}, ""),
        ("dump | gzip > a && ls | head -n -1 | xargs rm", {"shell": None}, ""),
        (
            "dump 2>&1 | gzip > a && ls | grep 'a; b' | head | xargs rm # Prune",
            {
                "command": "dump 2>&1 | gzip > a && "
                "(set +o pipefail; ls | grep 'a; b' | head | xargs rm) # Prune",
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


@pytest.mark.parametrize(
    "line",
    [
        "job 2>&1 | grep -v 'All done' >> log",
        "cd . && job | grep -v All | egrep -v 'a|b' >>log 2>&1 # Quiet",
        "job | grep Oops | tee log",
        "(job 2>&1 | grep -v All) >> log",
        "{ job 2>&1 | grep -v All; } >> log",
        "! test -e flag && job 2>&1 | grep -v All >> log",
        r"(job) | grep -v All >> log$(true +\%F)",
    ],
)
def test_a_job_whose_output_is_filtered_has_its_own_outcome(line, tmp_path):
    program("bash")
    [job], _ = imported(f"* * * * * {line}\n")
    assert not importers.new_tasks([job], [job | {"command": line.replace("\\%", "%")}])
    *shell, script = command_arguments(
        parsed(command=job["command"], shell=job.get("shell")).tasks["t"]
    )
    for output, status in [("All done", 0), ("All done", 3), ("Oops", 3)]:
        whole = f"job() {{ echo {output}; return {status}; }}; {script}"
        assert subprocess.run([*shell, whole], cwd=tmp_path).returncode == status
    assert (tmp_path / "log").read_text() == "Oops\n"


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
