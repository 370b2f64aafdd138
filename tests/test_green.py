"""A run is `ok` only if its work was done, and a failure gives its cause."""

import json
import os
import pwd
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import TOKEN, Site, free_port, program, send, task, wait_until
from tests.support.hosting import SYSTEM_PYTHON, upload
from tests.support.parsing import parsed
from webcron.attempt import command, diagnosis
from webcron.attempt.matching import OutputCheck
from webcron.core.attempts import HistoryEntry
from webcron.core.state import Definition
from webcron.core.task import Task

ERROR_PAGE = """<html><head><title>Oops</title><style>body {color: red}</style>
<script>var a = 1</script></head><body><h1>Error establishing a database connection</h1>"""


def page(web, html, **query):
    return f"{web.url}/cron.php?{urlencode({'html': html, **query})}"


def alerts_of(web):
    return [json.loads(one.body) for one in web.requests if one.path == "/hook"]


@pytest.mark.parametrize(
    ("keys", "outcome", "message"),
    [
        ({"command": "false | cat"}, "failed", "exit status 1"),
        ({"command": "false | cat", "shell": "sh"}, "ok", ""),
        ({"command": "false; true"}, "ok", ""),
        ({"command": "source /dev/null && [[ a == a ]]"}, "ok", ""),
        ({"command": "yes | head -1"}, "failed", '"shell": "sh"'),
        ({"command": "{ yes || true; } | head -1"}, "ok", ""),
        ({"command": "echo Done", "expect": "Done"}, "ok", ""),
        ({"command": "echo Done", "expect": ["Done", "3 sent"]}, "failed", 'lacks "3 sent"'),
        ({"command": "echo Error >&2", "fail_if": ["x", "Error"]}, "failed", 'has "Error"'),
        ({"command": "echo Error; seq 200000", "fail_if": "Error"}, "failed", 'has "Error"'),
        ({"command": "echo Done; seq 200000", "expect": "Done"}, "ok", ""),
        ({"command": "exit 3", "expect": "Done"}, "failed", "exit status 3"),
        ({"call": "job:run", "expect": "naïve"}, "ok", ""),
        ({"call": "job:run", "fail_if": "naïve"}, "failed", 'has "naïve"'),
        ({"call": "job:run", "fail_if": "naïve", "reuse_process": True}, "failed", "has"),
    ],
)
def test_what_counts_as_success(site, keys, outcome, message):
    program("bash")
    site.write("job.py", "def run():\n    print('naïve')")
    entry = site.run_one(**keys)
    assert entry.outcome == outcome and message in entry.message


@given(st.text("abc", max_size=30), st.text("abc", min_size=1, max_size=4), st.integers(1, 7))
def test_a_text_is_found_however_the_output_is_cut(output, text, size):
    check = OutputCheck(Task("a", fail_if=[text]))
    for start in range(0, len(output), size):
        check.feed(output[start : start + size].encode())
    assert bool(check.fault("ok")) == (text in output)


def test_a_host_with_no_bash_uses_sh_and_says_what_that_means(monkeypatch):
    for module in (command, diagnosis):
        monkeypatch.setattr(module, "find_bash", lambda: None)
    piped = Task("a", command="false | cat")
    status = subprocess.run(command.command_arguments(piped)).returncode
    warnings = list(diagnosis.command_warnings(Definition(piped, {}), "/", is_upgrade=False))
    assert (status == 0) == any("no pipefail" in one for one in warnings)
    plain = Definition(Task("a", command="echo 'a | b' || true"), {})
    assert not list(diagnosis.command_warnings(plain, "/", is_upgrade=False))


def test_check_finds_the_tasks_that_an_upgrade_changes(site, release):
    site.tasks(task("piped", command="ps ax | grep -q x"), task("odd", suspend=True), task("plain"))
    site.cli("tick", env=release("0.2.0"))
    found = site.json("check", code=1)
    assert ['"odd"' in one and '"enabled": false' in one for one in found["problems"]] == [True]
    assert ['"piped"' in one and '"shell": "sh"' in one for one in found["warnings"]] == [True]


def test_a_page_is_checked_and_its_alert_has_its_text(site, web):
    broken = task("wp", url=page(web, ERROR_PAGE), fail_if="database connection")
    site.tasks(broken, notify=f"json://127.0.0.1:{web.server_port}/hook")
    assert site.outcomes() == [("wp", "failed")]
    [message] = [alert["message"] for alert in alerts_of(web)]
    assert "Error establishing" in message and f"{web.url}/cron.php" in message
    assert "color" not in message and "var a" not in message
    entry = site.run_one(url=page(web, ERROR_PAGE, code=500))
    assert entry.output.splitlines() == ["Oops", "Error establishing a database connection"]


@pytest.mark.parametrize(
    ("target", "outcome"),
    [
        ("/login.php", "failed"),
        ("/login_form.php", "failed"),
        ("/wp-login.php?redirect_to=x", "failed"),
        ("/users/sign_in", "failed"),
        ("/?html=<input+type=password>", "failed"),
        ("/done.php", "ok"),
        ("/blogin-tips", "ok"),
    ],
)
def test_a_redirect_is_named_and_one_to_a_login_fails(site, web, target, outcome):
    entry = site.run_one(url=f"{web.url}/cron.php?{urlencode({'to': target})}")
    assert entry.outcome == outcome and web.url + target.partition("?")[0] in entry.message


def test_the_last_line_is_shown_to_people_and_not_to_pingers(site, web):
    failing = task("a", command="echo first; echo 'no such database'; exit 1")
    site.tasks(failing, notify=f"json://127.0.0.1:{web.server_port}/hook")
    server = site.gunicorn()
    assert "no such database" not in server.tick(strict=1).text
    assert "no such database" not in server.get("/health", params={"token": TOKEN}).text
    assert "no such database" in site.cli("status", code=1).stdout
    assert "no such database" in wait_until(lambda: alerts_of(web))[0]["message"].splitlines()[0]


@pytest.mark.parametrize("command", [["./job.php"], "./job.php"])
@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        ("#!/opt/php56/bin/php\n", 0o755, "names /opt/php56/bin/php, which this host lacks"),
        ("#!/usr/bin/env php56\n", 0o755, "names php56, which this host lacks"),
        ("#!/bin/sh\r\n", 0o755, "Windows line ends"),
        ("#!/bin/sh\n", 0o644, "not executable"),
    ],
)
def test_a_script_that_cannot_start_gives_the_cause(site, command, text, mode, cause):
    (site.folder / "job.php").write_bytes(text.encode())
    (site.folder / "job.php").chmod(mode)
    assert cause in site.run_one(command=command).message
    assert cause in site.status().warnings()[0]


@pytest.mark.slow
def test_a_timeout_says_that_it_is_the_default_and_that_a_page_may_go_on(site, web):
    site.tasks(
        task("default", command="sleep 60"),
        task("page", url=f"{web.url}/hang", timeout=1, lane="b"),
    )
    site.tick(0)
    entries = wait_until(lambda: len(site.history()) == 2 and site.history(), 60)
    messages = {entry.task: entry.message for entry in entries}
    assert '15 seconds, the default. For more, add "timeout"' in messages["default"]
    assert "may have gone on" in messages["page"] and "default" not in messages["page"]


def test_home_is_set_where_the_server_has_none(site):
    site.tasks(task("a", command="echo ~ $HOME > ran"))
    site.cli("tick", env={k: v for k, v in os.environ.items() if k != "HOME"})
    assert site.lines() == [" ".join([pwd.getpwuid(os.getuid()).pw_dir] * 2)]


def test_a_variable_of_a_shell_line_is_masked_if_it_is_a_secret(site):
    site.set(API_KEY="abcdefgh12345678", PLACE="/srv/some/folder")
    assert site.run_one(command="echo $API_KEY $PLACE").output == "*** /srv/some/folder\n"


def test_eight_lanes_all_run_under_a_limit_on_processes():
    if os.geteuid():
        pytest.skip("needs root, to become a user who has no other process")
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        upload(site, site.folder)
        line = "sleep 0.2 | cat | cat && echo $WEBCRON_TASK >> ran"
        site.tasks(*(task(f"t{n}", lane=f"l{n}", command=line) for n in range(8)))
        user = 61000 + os.getpid() % 1000
        os.chown(folder, user, user)
        options = {"user": user, "group": user, "extra_groups": []}
        options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NPROC, (20, 20))
        # On a busy machine the limit can refuse a later runner. Its slots wait for the next hit.
        for at_least in (3, 4, 8):
            subprocess.run([SYSTEM_PYTHON, "-m", "webcron", "tick"], cwd=site.folder, **options)
            site.wait_for_runners()
            assert len(site.lines()) >= at_least
        assert [entry.outcome for entry in site.history()] == ["ok"] * 8


@pytest.mark.slow
def test_a_freeze_past_the_limit_is_named(site):
    site.tasks(task("a", command="echo $$ > pid; sleep 0.5; sleep 0.5", timeout=2))
    site.tick(0)
    site.task_pid()
    send(signal.SIGSTOP, *(frozen := site.processes()))
    time.sleep(5.5)  # The freeze itself.
    send(signal.SIGCONT, *frozen)
    [entry] = wait_until(site.history)
    assert entry.outcome == "interrupted" and "froze it" in entry.message


def test_listing_all_history_holds_little_of_it(any_site):
    any_site.tasks()
    entries = (
        (n, HistoryEntry(f"t{k}", 0, 1, 1000 - n, 0, "ok", "", "x" * 8000, "tick"))
        for k in range(20)
        for n in range(50)
    )
    with any_site.store() as store:
        store.replace_history(entries)
    status = any_site.status()
    tracemalloc.start()
    starts = [entry.started for entry in status.all_history()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert starts == sorted(starts, reverse=True) and len(starts) == 1000
    assert peak < 1000 * 8000 / 4


def test_clients_that_stall_do_not_block_a_hit(site):
    site.tasks(task("a"))
    server = site.gunicorn()
    stalled = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(16)]
    for client in stalled:
        client.sendall(b"GET /tick HTTP/1.1\r\nHost: x\r\n")
    assert server.tick().json()["status"] == "ran"
    for client in stalled:
        client.close()


def test_the_token_stays_out_of_a_host_apps_access_log(site):
    site.tasks(task("a"))
    site.write("app.py", "import webcron\napp = webcron.WebcronMiddleware(None, prefix='/w')")
    port = free_port()
    gunicorn = [sys.executable, "-m", "gunicorn", "--access-logfile=-", f"-b127.0.0.1:{port}"]
    server = site.start([*gunicorn, "app:app"], port)
    assert server.get("/w/tick", params={"token": TOKEN}).status_code == 200
    wait_until(lambda: "/w/tick" in server.log.read_text())
    assert TOKEN not in server.log.read_text()


@pytest.mark.parametrize(
    "output", [b"<b>Can't</b>: go", b"Can&#039;t:&nbsp;go", b"\x1b[1;31mCan't\x1b[0m: go"]
)
def test_a_text_is_found_as_a_person_sees_it(output):
    check = OutputCheck(parsed(fail_if="Can't: go").tasks["t"])
    for byte in output:
        assert check.fault("ok") is None
        check.feed(bytes([byte]))
    assert "fail_if" in check.fault("ok")
