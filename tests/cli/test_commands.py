import os
import re
import signal
import subprocess
import sys

import pytest
import requests

from tests.support.harness import (
    TOKEN,
    alive,
    blocking_task,
    free_port,
    listens,
    task,
    wait_until,
)


def test_init_and_serve_in_an_empty_folder(site):
    (site.folder / ".env").write_text(f"SITE={site.folder}")
    site.cli("init")
    written = {path: path.read_bytes() for path in site.folder.iterdir()}
    site.cli("init")
    assert {path: path.read_bytes() for path in site.folder.iterdir()} == written
    assert (site.folder / ".env").stat().st_mode & 0o777 == 0o600
    assert {".env", ".webcron/"} <= set(site.lines(".gitignore")) and site.settings.password
    port = free_port()
    server = site.start(
        [sys.executable, "-m", "webcron", "serve", f"--port={port}", "--ping=1s"], port
    )
    wait_until(lambda: "heartbeat: ok" in server.log.read_text())
    url = re.search(r"http://\S+/tick\S+", server.log.read_text())[0]
    assert requests.get(url, timeout=30).status_code == 200
    assert "another --port" in site.cli("serve", "--port", port, code=1).stderr
    server.stop()
    wait_until(lambda: not listens(port))


def test_check_and_next_change_nothing(site):
    site.tasks(
        task("report", cron="0 10 * * weekday", body="a"), {"name": "bad"}, timezone="Asia/Tokyo"
    )
    assert "At 10:00 on Monday through Friday (Asia/Tokyo)" in site.cli("check", code=1).stdout
    found = site.json("check", code=1)
    assert (len(found["problems"]), len(found["warnings"])) == (2, 1)
    slots = site.json("next", "report", "--after", "2027-03-05 10:00", "--count", 2)
    assert slots == ["2027-03-08T10:00:00+09:00", "2027-03-09T10:00:00+09:00"]
    assert not site.state_file.parent.exists()


def test_tick_status_and_history(any_site):
    site = any_site
    site.tasks(task("good", command="echo hello"), task("bad", command="exit 3"))
    assert [run["outcome"] for run in site.json("tick", code=1)["runs"]] == ["ok", "failed"]
    assert "Nothing was due" in site.cli("tick").stdout
    status = site.json("status", code=1)
    assert list(status) == ["healthy", "problems", "warnings", "last_hit", "tasks", "store_since"]
    assert (
        " ".join(status["tasks"][0])
        == "name schedule next_due last_run last_outcome paused paused_until lane running"
    )
    bad, good = site.json("history")
    assert (
        " ".join(bad)
        == "task slot attempt started seconds outcome message output source missed key skipped"
    )
    assert (bad["message"], good["output"]) == ("exit status 3", "hello\n")
    assert good["started"] == status["tasks"][0]["last_run"]
    assert "Unhealthy" in site.cli("status", code=1).stdout


def test_pause_works_beside_a_running_pass_and_run_works_while_paused(any_site):
    site = any_site
    site.tasks(blocking_task("long"), task("job", command="echo by hand"), budget=60)
    site.tick(wait=0)
    site.task_pid()
    site.cli("pause", "job")
    site.write("go", "")
    site.wait_for_runners()
    assert [entry.task for entry in site.history()] == ["long"]
    assert "by hand" in site.cli("run", "job").stdout
    assert site.json("status")["tasks"][1]["paused"] and site.history("job")[0].source == "manual"
    site.cli("resume", "job")
    assert site.json("status")["tasks"][1]["next_due"]


def test_ctrl_c_stops_a_manual_run(site):
    site.tasks(blocking_task("long"))
    command = [sys.executable, "-m", "webcron", "--tasks", site.path, "run", "long"]
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, preexec_fn=default) as process:
        pid = site.task_pid()
        process.send_signal(signal.SIGINT)
    assert wait_until(site.history)[0].outcome == "interrupted" and not alive(pid)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run jobb", 'Did you mean "job"?'),
        ("pause other", "There is no task"),
        ("history other", "There is no task"),
        ("next job --after 01/03/2027", "ambiguous"),
        ("serve --ping 1M", "ambiguous"),
        ("urls --base example.org", "https://"),
    ],
)
def test_a_wrong_call_exits_with_2(site, arguments, message):
    site.tasks(task("job"))
    assert message in site.cli(*arguments.split(), code=2).stderr


def test_urls(site):
    urls = site.json("urls", "--base", "https://example.org/cron/")
    assert urls["tick"] == f"https://example.org/cron/tick?token={TOKEN}"
    assert urls["image"] == f"https://example.org/cron/tick/image?key={site.settings.page_key}"
    text = site.cli("urls").stdout
    assert '<img src="http://127.0.0.1:8000/tick/image?key=' in text
    assert '<!--#include virtual="/tick/include?key=' in text


def test_any_alphabet_works_in_a_narrow_locale(site):
    site.set(WEBCRON_TOKEN="é" * 16, WORD="日本")
    site.tasks(task("日本語", command="echo $WORD $WEBCRON_TASK"))
    narrow = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "latin-1"}
    assert "ok" in site.cli("tick", env=os.environ | narrow).stdout
    assert site.history()[0].output == "日本 日本語\n"


def test_history_shows_the_last_failures_output_after_a_success(site):
    site.tasks(task("job", command="cat fine"))
    site.tick()
    site.write("fine", "all is well")
    site.cli("run", "job")
    failure, last = site.cli("history", "job").stdout.split("Output of the last")[1:]
    assert "No such file" in failure and "all is well" in last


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
