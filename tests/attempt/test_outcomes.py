"""Whatever a task does, it gets the right outcome and the next one runs."""

import os
import pwd
import signal
import subprocess
import sys
from datetime import datetime

import pytest

from tests.support.harness import (
    PASSWORD,
    TOKEN,
    alive,
    free_port,
    process_table,
    send,
    task,
    wait_until,
)
from webcron.attempt.process_group import ProcessGroup

JOBS = """
    import ctypes, multiprocessing, os, re, resource, signal, sys, threading, time

    def hard_exit(code): os._exit(code)
    def soft_exit(code): sys.exit(code)
    def raises(): raise KeyError("no such order")
    def spin(): re.match("(a+)+$", "a" * 99 + "b")
    def read(): assert sys.stdin.read() == ""
    def generator(): yield
    def grouped(): raise BaseExceptionGroup("", [__import__("webcron").Reschedule(after=60)])
    def thread(): threading.Thread(target=time.sleep, args=(99,)).start()
    def pool(): __import__('concurrent.futures').futures.ThreadPoolExecutor().submit(time.sleep, 9)
    def process(): multiprocessing.Process(target=time.sleep, args=(99,)).start()
    def segfault():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    def stubborn():
        signal.signal(signal.SIGTERM, lambda *_: print("not yet"))
        time.sleep(99)
    def unclosed():
        global file
        file = open("ran", "a")
        file.write("unclosed\\n")
"""


TROUBLE = [
    ({"call": "jobs:hard_exit", "args": {"code": 3}}, "failed", "exit status 3"),
    ({"call": "jobs:hard_exit", "args": {"code": 0}}, "failed", "before returning"),
    ({"call": "jobs:soft_exit", "args": {"code": 0}}, "ok", ""),
    ({"call": "jobs:soft_exit", "args": {"code": "no stock"}}, "failed", "no stock"),
    ({"call": "jobs.py:raises"}, "failed", "KeyError: 'no such order'"),
    ({"call": "jobs:segfault"}, "failed", "signal 11"),
    ({"call": "jobs:spin", "timeout": 1}, "timeout", "of 1 second"),
    ({"call": "jobs:stubborn", "timeout": 4}, "timeout", "not yet"),
    ({"call": "jobs:read"}, "ok", ""),
    ({"call": "jobs:thread"}, "ok", "left threads running"),
    ({"call": "jobs:pool"}, "ok", "left threads running"),
    ({"call": "jobs:process"}, "ok", ""),
    ({"call": "jobs:grouped"}, "rescheduled", ""),
    ({"call": "jobs:generator"}, "failed", "generator"),
    ({"call": "jobs:absent"}, "failed", "absent"),
    ({"call": "absent:job"}, "failed", "No module named 'absent'"),
    ({"command": "trap '' TERM; sleep 99", "timeout": 1}, "timeout", ""),
    ({"command": "trap 'exit 0' TERM; sleep 99", "timeout": 1}, "timeout", ""),
    ({"command": "kill -STOP $$", "timeout": 1}, "timeout", ""),
    ({"command": "(trap '' TERM; sleep 99) & sleep 99 &"}, "ok", "which were ended: "),
    (
        {"command": "python -c 'print(1234); import time; time.sleep(99)'", "timeout": 4},
        "timeout",
        "1234",
    ),
    (
        {"command": "seq 100000"},
        "ok",
        "[The output was cut: this is the end of 588,895 bytes.]",
    ),
    ({"command": "exec >&- 2>&-; exit 4"}, "failed", "exit status 4"),
    ({"command": "cat; kill 0"}, "failed", "signal 15"),
    ({"command": "head -c 300000000 /dev/zero; echo end", "timeout": 60}, "ok", "\0end\n"),
    ({"command": r"printf 'caf\351 \377'"}, "ok", "caf\ufffd \ufffd"),
    ({"command": ["echo", "$HOME;", 5]}, "ok", "$HOME; 5"),
    ({"command": ["no-such-program"]}, "failed", "no-such-program can't be run"),
    ({"command": "true", "cwd": "nowhere"}, "failed", "nowhere, can't be entered"),
    ({"command": "true", "env": {"A": "${UNSET}"}}, "failed", "${UNSET} is not set"),
]


@pytest.mark.slow
@pytest.mark.parametrize("action", ["call", "command"])
def test_contained(site, action):
    site.write("jobs.py", JOBS)
    rows = [row for row in TROUBLE if action in row[0]] + [({}, "ok", "")]
    entries = site.run_each(keys for keys, _, _ in rows)
    for entry, (keys, outcome, text) in zip(entries, rows, strict=True):
        assert entry.outcome == outcome and text in entry.message + entry.output, keys
        assert len(entry.output.encode()) <= 8192
    site.wait_for_runners()


@pytest.mark.slow
def test_a_child_gets_its_two_seconds_although_the_shell_dies_at_once(site):
    child = "trap 'sleep 0.5; echo tidied; exit' TERM; while :; do sleep 0.1; done"
    assert "tidied" in site.run_one(command=f'sh -c "{child}" & wait', timeout=3).output


def test_a_file_left_open_is_written(site):
    site.write("jobs.py", JOBS)
    site.run_one(call="jobs:unclosed")
    assert site.lines() == ["unclosed"]


def test_a_daemon_lives_on_and_blocks_nothing(site):
    start = "import subprocess as s; print(s.Popen(['sleep', '99'], start_new_session=True).pid)"
    daemon = int(site.run_one(command=["python", "-c", start]).output)
    site.make_due("one")
    assert site.outcomes() == [("one", "ok")] and alive(daemon)
    send(signal.SIGKILL, daemon)


def test_what_a_task_is_given(site):
    site.set(FROM_FILE="file", WEBCRON_STORE=".webcron")
    keys = {"once": "2020-01-01", "timezone": "Europe/Madrid", "env": {"OWN": "${FROM_FILE}!"}}
    site.run_one(command=f"env > {site.folder}/env", cwd="~", **keys)
    given = dict(line.partition("=")[::2] for line in site.lines("env"))
    assert (given["WEBCRON_TASK"], given["WEBCRON_ATTEMPT"]) == ("one", "1")
    assert given["WEBCRON_SLOT"] == "2020-01-01T00:00:00+01:00"
    deadline = datetime.fromisoformat(given["WEBCRON_DEADLINE"]).timestamp()
    assert deadline == pytest.approx(site.history()[0].started + 15, abs=0.01)
    assert (given["FROM_FILE"], given["OWN"], given["PWD"]) == ("file", "file!", os.environ["HOME"])
    assert given["PATH"].startswith(os.path.dirname(sys.executable))
    assert not given.keys() & {"WEBCRON_TOKEN", "WEBCRON_PASSWORD", "WEBCRON_STORE"}
    assert "FROM_FILE" not in os.environ


def test_secrets_are_stored_nowhere(site, web):
    site.set(KEY="s3cret value/+1", PIN="4x7")
    cut_in_two = 'printf %s "$K"; head -c 8185 /dev/zero'
    site.tasks(
        task("echoed", url=web.url + "/?code=500&key=${KEY}"),
        task("refused", url=f"http://127.0.0.1:{free_port()}/?key=${{KEY}}&pin=${{PIN}}"),
        task("leaks", command="cat .env | grep -v PIN"),
        task("cut", command=cut_in_two, env={"K": "${KEY}"}),
        task("raises", call="builtins:exit", args={"code": "${KEY}"}),
    )
    assert len(site.outcomes()) == 5 and "s3cret" in web.requests[0].path
    stored = "".join(p.read_text() for p in (site.folder / ".webcron").rglob("*") if p.is_file())
    assert "key=***" in stored and "Connection refused" in stored
    assert not any(text in stored for text in ("s3cret", "lue/+1", "4x7", TOKEN, PASSWORD))


def test_a_name_or_message_cannot_forge_a_log_line(site):
    site.run_one(call="builtins:exit", args={"code": "a\n[2027] forged: \x1b[31mok \x1b]0;"})
    [line] = site.lines(".webcron/webcron.log")
    assert line.endswith(r"a\n[2027] forged: ok \x1b]0;")
    assert "\x1b" not in site.cli("history", "one").stdout


def test_a_zombie_that_nobody_reaps_does_not_count_as_running():
    process_table()
    with subprocess.Popen(["sleep", "99"], start_new_session=True) as child:
        group = ProcessGroup(child.pid, 0, output=-1)
        group.exit_code = 0  # As if a leader had ended and left this process behind.
        assert not group.ended()
        os.kill(child.pid, signal.SIGKILL)
        wait_until(lambda: not alive(child.pid))
        assert group.send_signal(0) and group.ended()


def test_a_tilde_in_cwd_is_the_tasks_own_home(site):
    home = site.write("home/file", "").parent
    assert site.run_one(command="ls", cwd="~", env={"HOME": str(home)}).output == "file\n"


def test_home_is_set_where_the_server_has_none(site):
    site.tasks(task("a", command="echo ~ $HOME > ran"))
    site.cli("tick", env={k: v for k, v in os.environ.items() if k != "HOME"})
    assert site.lines() == [" ".join([pwd.getpwuid(os.getuid()).pw_dir] * 2)]


def test_a_secret_of_several_lines_is_masked_when_a_shell_joins_or_splits_them(site):
    site.set(API_KEY="begin\nMIIEvQIBADANBgkqhkiG9w0B\nBKcwggSj\nend")
    entry = site.run_one(command='echo $API_KEY; echo "$API_KEY" | sed -n 2p')
    assert entry.output == "***\n***\n"


def test_a_variable_of_a_shell_line_is_masked_if_it_is_a_secret(site):
    site.set(API_KEY="abcdefgh12345678", PLACE="/srv/some/folder")
    assert site.run_one(command="echo $API_KEY $PLACE").output == "*** /srv/some/folder\n"
