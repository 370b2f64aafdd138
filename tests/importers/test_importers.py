import json
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import DATA
from tests.support.simulator import messages
from webcron.importers import FORMATS, format_of, new_tasks, plan_import, read_jobs
from webcron.importers.result import UnreadableFile, name_for
from webcron.tasks_file import jsonc
from webcron.tasks_file.parse import parse_file
from webcron.tasks_file.writer import TasksFileEditor

SAMPLES = {
    "crontab": "user.crontab",
    "cron.d": "system.cron.d",
    "winbatch": "crontab.txt",
    "ini": "cron.ini",
    "vercel": "vercel.json",
}


def raw_sample(format):
    return (DATA / "import" / SAMPLES[format]).read_bytes()


def sample(format, *keys):
    """The chosen keys of each job, the lines left out, and the other lines with a note."""
    found = read_jobs(raw_sample(format), format, "https://example.org/")
    noted = [
        (int(m[1]), bool(m[2]))
        for n in found.notes
        if (m := re.match(r"Line (\d+): (left out)?", n))
    ]
    rows = [tuple(job.get(key) for key in keys) for job in found.jobs]
    return rows, [n for n, out in noted if out], sorted({n for n, out in noted if not out})


def test_user_crontab():
    rows, out, noted = sample("crontab", "cron", "timezone", "command", "env", "cwd", "timeout")
    env = {"PATH": "$HOME/bin:/usr/bin:/bin", "GREETING": "  good day ", "TAG": "blue # dark"}
    assert [row[3:] for row in rows] == [(None, "~", "1h")] + [(env, "~", "1h")] * 5
    assert [row[:3] for row in rows[:3] + rows[5:]] == [
        ("@hourly", None, "~/bin/poll-feeds"),
        ("05 4 * * 7", None, 'echo "$GREETING" # weekly'),
        ("30 2 * * *", None, "date +%F"),
        ("*/15 8-18 * * 1-5", "Europe/Madrid", "echo {1..3}"),
    ]
    outputs = [
        subprocess.check_output(row[2].replace("date +", "cat # "), shell=True) for row in rows[3:5]
    ]
    assert outputs == [b"Hello,\n\n50% done\n", b"F\n"] and (out, noted) == ([12, 17], [3, 11])


def test_cron_d():
    rows = [
        ("17 */6 * * *", "$APP/reindex >/dev/null 2>&1", {"APP": "/srv/shop"}),
        ("@daily", r"test \! -e hold && LANG=C prune-carts", {"APP": "/srv/shop"}),
    ]
    assert sample("cron.d", "cron", "command", "env") == (rows, [6, 7, 8], [3, 5])
    assert "--format cron.d" in read_jobs(raw_sample("cron.d"), "crontab").notes[0]


def test_winbatch():
    rows = [
        ("30 07 * * Weekday", None, "c:/cron/stock.exe"),
        ("00,30 09-11 13 Aug-Nov Fri", True, "audit.bat full"),
        ("15 22 * * weekend", None, "tidy.exe"),
    ]
    assert sample("winbatch", "cron", "day_and_weekday", "command") == (rows, [6], [2, 3])


def test_ini():
    rows, out, noted = sample("ini", "name", "start", "every", "min_gap", "url", "command")
    assert rows == [
        ("feeds", "2024-3-5 2:07:09", "900", "900", "http://example.org/feeds.php?tag=a%20b", None),
        ("menu", "2024-03-05 6:00:00", "daily", "1d", None, ["php", "../../jobs/café.php"]),
        (
            "invoices",
            "2024-01-31 23:30:00",
            "28 days",
            "28 days",
            None,
            ["php", "home/jobs/bill.php"],
        ),
        ("archive", "2024-03-10 4:00:00", "weekly", "1w", None, ["C:/Shop/archive.bat"]),
    ]
    assert (out, noted) == ([26, 32], [8, 14, 20, 34])


def test_vercel():
    rows, out, _ = sample("vercel", "cron", "url", "timezone", "timeout", "headers")
    same = ("UTC", "5m", {"Authorization": "Bearer ${CRON_SECRET}"})
    assert not out and rows == [
        ("0 7 * * 1-5", "https://example.org/api/digest", *same),
        ("0 10 * * 0,6", "https://example.org/api/digest", *same),
        ("*/10 * * * *", "https://example.org/api/sync?full=1", *same),
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_line_ends_encodings_and_spacing_change_nothing(format):
    clean = read_jobs(raw_sample(format), format, "http://x")
    lines = raw_sample(format).decode("cp1252" if format == "ini" else "utf-8").splitlines()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        for line_end in ("\n", "\r\n", "\r", " \n\t", "\xa0\n"):
            found = read_jobs(line_end.join(lines).encode(encoding), format, "http://x")
            assert (found.jobs, found.notes) == (clean.jobs, clean.notes), (encoding, line_end)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["é", "größe", "año", "€5", "œuvre à côté", "Åse’s", "não", "ÉTÉ"])
def test_a_short_file_is_decoded_rightly(encoding, word):
    [job] = read_jobs(f"@daily echo {word}\n".encode(encoding), "crontab").jobs
    assert job["command"] == f"echo {word}"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("cd /srv && /usr/bin/php8.2 -q cron/Send_Mail.php --key=1", "send_mail"),
        ("curl -u me:secret 'https://me:secret@example.org/jobs/sync?key=secret'", "sync"),
        ("wget -qO- https://ping.example/5f0c1a2b-77aa-4e21", "ping-example"),
        ("%", "job"),
        ("cd shop && venv/bin/python manage.py clearsessions", "clearsessions"),
        ("flock -n /tmp/x.lock timeout 60 php artisan queue:work --once", "queue-work"),
        ("uv run flask --app shop send_digest secret", "send_digest"),
        ("bundle exec rake db:backup", "db-backup"),
        ("npm run --silent sync", "sync"),
    ],
)
def test_names(command, name):
    assert name_for(command) == name


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("0 */5 * * * * ./poll.sh", "left out: it has more than five"),
        ("0 0 9 ? * MON-FRI ./poll.sh", "left out: it has more than five"),
        ("0 0 12 * * ? ./poll.sh", "left out: it has more than five"),
        ("0 9 * * * 2027 ./poll.sh", "left out: it has more than five"),
        ("@daily tar cf $(date +%F).tar .", "left out: cron cuts the command at a bare %"),
        ('@daily echo "100%"', "left out: cron cuts the command at a bare %"),
        ("0 3 * * * shopuser /srv/clean.sh", 'not saved: "shopuser" looks like a user'),
        ("0 3 * * * shopuser cd /srv && ./clean", 'not saved: "shopuser" looks like a user'),
        ("0 3 * * * root clean", 'not saved: "root" looks like a user'),
        ("@daily curl http://x/?a=1&b=2", "not saved: an &"),
        ("@daily (./job &)", "not saved: an &"),
        ("@daily ./job \\", "not saved: a quote or bracket"),
        ("@daily echo “a b”", "not saved: it has curly quotes"),
    ],
)
def test_lines_that_are_not_saved(text, note):
    found = read_jobs(text.encode(), "crontab")
    assert found.jobs == found.doubted and len(found.notes) == 1 and note in found.notes[0]


@pytest.mark.parametrize(
    ("text", "command", "note"),
    [
        (f"@daily {line}", line, None)
        for line in ("7z a b", "php /a.php", "nginx -s reload", "a & b & wait", "curl 'x?a&b'")
        + ("monitor all", "./a >&2 # it's R&D", "setsid ./a &", "php\tjob.php")
    ]
    + [
        ("@daily ./a >log 2>&1 &", "./a >log 2>&1", "last & is dropped"),
        ("@daily ./a & disown", "./a", "last & is dropped"),
        ("@daily ./a &> 'my log'; ./b &>>log", "./a > 'my log' 2>&1; ./b >>log 2>&1", None),
        ('SHELL="/usr/local/cpanel/bin/jailshell"\n@daily ./a', "./a", "commands run in bash"),
        ("SHELL=/usr/bin/sh\n@daily ./a", "./a", None),
        ("SHELL=/nowhere/bash\n@daily ./a", "./a", None),
        ("TZ=Asia/Tokyo\n@daily ./a", "./a", '"timezone"'),
        ("* * * * * php ~/artisan schedule:run", "php ~/artisan schedule:run", '"stay_awake"'),
    ],
)
def test_lines_that_are_saved(text, command, note):
    found = read_jobs(text.encode(), "crontab")
    assert [job["command"] for job in found.jobs] == [command] and not found.doubted
    assert [note in one for one in found.notes] == ([True] if note else [])


def test_a_system_crontab_needs_its_user_column():
    assert read_jobs(b"@daily php a.php\n@daily /bin/a b", "cron.d").left_out == 2
    assert {format_of(name) for name in ("/etc/crontab", "/etc/cron.d/shop")} == {"cron.d"}


def test_mailto():
    rows = sample("crontab", "notify_on")[0]
    assert rows == [(None,), *[("output",)] * 4, (None,)]


@pytest.mark.parametrize("setting", ["SITE=b", "CRON_TZ=Asia/Tokyo", "HOME=/srv"])
def test_jobs_that_differ_in_a_setting_are_two_jobs(setting):
    first, second = read_jobs(f"@daily ./a\n{setting}\n@daily ./a".encode(), "crontab").jobs
    assert new_tasks([second], [first]) == [second | {"name": "a-2"}]
    assert new_tasks([first, second], [second]) == [first | {"name": "a-2"}]


@pytest.mark.parametrize(("minutes", "noted"), [("*", True), ("*/2", True), ("*/5", False)])
def test_notes_point_to_stay_awake_and_lanes(minutes, noted):
    notes = " ".join(plan_import(read_jobs(f"{minutes} * * * * a".encode(), "crontab"), None)[1])
    assert ("stay_awake" in notes) == noted and '"lane"' in notes


@pytest.mark.parametrize(
    ("pattern", "seconds", "timeout"),
    [(one, 10, "10s") for one in ("api/**", "api/**/*.js", "src/app/api/cron/sync/route.ts")]
    + [(one, 10, "5m") for one in ("api/*.js", "api/cron/other.py")]
    + [("api/cron/*", 9999, "3600s"), ("api/cron/*", "max", "5m")],
)
def test_max_duration_is_the_timeout(pattern, seconds, timeout):
    crons = [{"path": "/api/cron/sync?a=1", "schedule": "0 1 * * *"}]
    raw = json.dumps({"crons": crons, "functions": {pattern: {"maxDuration": seconds}}}).encode()
    assert read_jobs(raw, "vercel", "http://x").jobs[0]["timeout"] == timeout


@pytest.mark.parametrize(("used", "lanes"), [(0, 3), (7, 0)])
def test_vercel_jobs_run_side_by_side_if_lanes_are_free(site, used, lanes):
    site.tasks(*({"name": n, "every": 5, "command": "x", "lane": n} for n in range(used)))
    found = read_jobs(raw_sample("vercel"), "vercel", "http://x")
    tasks = plan_import(found, TasksFileEditor(site.path))[0]
    assert len(tasks) == 3 and len({task["lane"] for task in tasks if "lane" in task}) == lanes


def test_a_doubted_job_is_printed_but_not_saved(site):
    crontab = site.write("jobs", "@daily shopuser /srv/clean.sh\n@daily ./a\n")
    assert len(json.loads(site.cli("import", crontab, code=1).stdout)["tasks"]) == 2
    assert "Line 1" in site.cli("import", crontab, "--write", code=1).stderr
    assert [task["name"] for task in jsonc.parse(site.path.read_text())["tasks"]] == ["a"]


def test_the_command(site):
    crontab = site.write("jobs", "# Say hello\n@daily echo hi\n@daily echo hi\n@reboot x\n")
    printed = site.cli("import", crontab, code=1)
    assert [t["name"] for t in json.loads(printed.stdout)["tasks"]] == ["echo", "echo-2"]
    assert all(text in printed.stderr for text in ("Line 4", "UTC", "delays the others"))
    before = '{"tasks": [\n  {"name": "echo", "every": 5, "command": "x"} // mine\n]}'
    site.path.write_text(before)
    for _ in range(2):
        site.cli("import", crontab, "--write", code=1)
    tasks = jsonc.parse(site.path.read_text())["tasks"]
    assert [task["name"] for task in tasks] == ["echo", "echo-2", "echo-3"]
    assert tasks[1]["description"] == "Say hello" and '"x"}, // mine\n  {' in site.path.read_text()
    assert "--base" in site.cli("import", DATA / "import/vercel.json", code=2).stderr
    assert "No jobs" in site.cli("import", site.write("empty.INI", ""), code=1).stderr
    site.path.write_text("{")
    assert "Fix the tasks file" in site.cli("import", crontab, "--write", code=1).stderr


@given(
    st.sampled_from(FORMATS),
    st.lists(st.tuples(st.integers(0, 700), st.binary(max_size=3)), max_size=6),
)
def test_fuzz_importers(format, edits):
    raw = raw_sample(format)
    for position, inserted in edits:
        raw = raw[: position % len(raw)] + inserted + raw[position % len(raw) + 2 :]
    try:
        tasks = new_tasks(read_jobs(raw, format, "http://x").jobs, [])
    except UnreadableFile as error:
        assert str(error).startswith("It ")
    else:
        parsed = parse_file(json.dumps({"tasks": tasks}).encode(), "f")
        assert not messages(parsed) and len(parsed.tasks) == len(tasks)
