import os
import shlex
import socket
import subprocess
import sys
import time

import pytest
from freezegun import freeze_time
from werkzeug.test import Client

from tests.support.clients import HEALTH, TICK, client_of
from tests.support.harness import (
    REPO,
    TOKEN,
    blocking_task,
    free_port,
    task,
    wait_until,
)
from tests.support.webhooks import bodies
from webcron.dispatch.dispatcher import Dispatcher
from webcron.web.routes import Routes


@pytest.mark.parametrize(
    ("method", "url", "headers"),
    [
        ("GET", f"/tick?token={TOKEN}&wait=25", {"Authorization": "Bearer stray"}),
        ("HEAD", f"/tick/?token={TOKEN}&wait=25", {}),
        ("POST", "/tick?token=wrong&wait=25", {"Authorization": f"bearer {TOKEN}"}),
        ("GET", "/tick?wait=25", {"X-Webcron-Token": TOKEN}),
    ],
)
def test_any_one_right_token_is_enough(site, method, url, headers):
    site.tasks(task("job"))
    reply = client_of(site).open(url, method=method, headers=headers)
    assert (reply.status_code, reply.headers["Cache-Control"]) == (200, "no-store")
    assert site.lines() == ["job"]


def test_a_token_with_odd_characters_works_escaped_or_not(site):
    site.set(WEBCRON_TOKEN="a+b/c=é-0123456789")
    site.tasks()
    for token in ("a+b/c=é-0123456789", "a%2Bb%2Fc%3D%C3%A9-0123456789"):
        assert client_of(site).get(f"/tick?token={token}").status_code == 200


def test_a_refused_request_runs_nothing_and_writes_nothing(site):
    site.tasks(task("job"))
    client, before = client_of(site), sorted(site.folder.rglob("*"))
    for token in ("", "wrong", TOKEN[:-1], TOKEN + "x", "%ff%00é", site.settings.page_key):
        for path in ("/tick", "/health"):
            assert client.get(f"{path}?token={token}").status_code == 401
    for wait in ("26", "-1", "soon", "nan"):
        assert "0 to 25" in client.get(f"/tick?token={TOKEN}&wait={wait}").json["error"]
    assert client.delete(TICK).status_code == 405
    assert sorted(site.folder.rglob("*")) == before


@pytest.mark.parametrize(
    "setting",
    [
        {"WEBCRON_TOKEN": ""},
        {"WEBCRON_TOKEN": "short"},
        {"WEBCRON_BACKGROUND": "maybe"},
        {"WEBCRON_PROXIES": "yes"},
        {"WEBCRON_PAGE_KEY": TOKEN},
        {"WEBCRON_STORE": "${UNSET_URL}"},
        {"WEBCRON_STORE": "mysql://me:hidden@db/x"},
        {"WEBCRON_STORE": "postgres://me:hidden%zz@127.0.0.1/x"},
        {"WEBCRON_STORE": "postgres://me:a@hidden@127.0.0.1/x"},
    ],
)
def test_a_bad_setting_is_a_503_that_names_it(site, setting):
    site.set(**setting)
    site.tasks(task("job"))
    for reply in map(client_of(site).get, (TICK, HEALTH)):
        assert reply.status_code == 503 and next(iter(setting)) in reply.text
        assert "hidden" not in reply.text and TOKEN not in reply.text
    assert not site.lines()


def test_started_busy_idle_and_ran(site):
    site.tasks(task("quick"), blocking_task("long"), task("last"), budget=60)
    client = client_of(site)
    started = client.get(f"/tick?token={TOKEN}&wait=3").json
    assert (started["status"], started["pending"]) == ("started", 1)
    assert [run["task"] for run in started["runs"]] == ["quick"]
    assert client.get(TICK).json["status"] == "busy"
    site.write("go", "")
    site.wait_for_runners()
    assert client.get(TICK).json == {"status": "idle", "runs": [], "pending": 0}
    site.tasks(task("added", command="echo private; false"))
    reply = client.get(TICK)
    assert (reply.status_code, reply.json["status"]) == (200, "ran") and "private" not in reply.text
    assert reply.json["runs"][0]["outcome"] == "failed"


def test_a_long_reply_is_cut_to_fit(site):
    site.tasks(*(task("報" * 90 + str(n), command="true") for n in range(30)))
    reply = client_of(site).get(TICK)
    assert len(reply.data) <= 2048 and len(reply.json["runs"]) + reply.json["more"] == 30


def test_idle_hits_open_no_file_even_while_a_retry_and_an_alert_wait(site):
    tasks = task("retried", command="false", retries=1), task("final", command="false")
    site.tasks(*tasks, notify=f"json://127.0.0.1:{free_port()}")
    site.tick()
    assert site.status().state.alerts
    client, opened = client_of(site), []
    sys.addaudithook(lambda event, args: opened.append(args[0]) if event == "open" else None)

    def hits_open_nothing():
        opened.clear()
        assert {client.get(TICK).json["status"] for _ in range(20)} == {"idle"}
        return not [path for path in opened if str(site.folder) in str(path)]

    assert not hits_open_nothing()
    wait_until(hits_open_nothing, 5)


def test_health_and_strict_agree(site):
    site.tasks(task("job", command="test -e fine"), late_after=5)
    client = client_of(site)

    def codes():
        strict = client.get(TICK + "&strict=1").status_code
        return strict, client.get(HEALTH).status_code, client.get(TICK).status_code

    assert "No hit" in client.get(HEALTH).json["problems"][0] and not site.history()
    assert codes() == codes() == (503, 503, 200)
    assert client.get(TICK + "&strict=1").json["problems"] == client.get(HEALTH).json["problems"]
    assert client.get(HEALTH).json["problems"] == site.json("status", code=1)["problems"]
    site.write("fine", "")
    site.cli("run", "job")
    assert codes() == codes() == (200, 200, 200)
    assert client.get(HEALTH).json == {"healthy": True, "problems": []}
    with freeze_time(tz_offset=0) as clock:
        clock.tick(3610)
        assert "has the monitor stopped" in client.get(HEALTH).json["problems"][0]
    site.tasks(task("job"), {"name": "bad"})
    assert codes() == codes() == (503, 503, 200)


def test_under_the_procfile_the_token_is_in_no_log(site):
    site.tasks(task("job"))
    site.write("wsgi.py", (REPO / "wsgi.py").read_text())
    command = shlex.split((REPO / "Procfile").read_text().removeprefix("web:"))
    port = free_port()
    as_hosts_set_it = f"--access-logfile - --preload --bind 127.0.0.1:{port}"
    environment = os.environ | {"GUNICORN_CMD_ARGS": as_hosts_set_it}
    server = site.start([sys.executable, "-m", *command], port, env=environment)
    server.get(TICK, headers={"Referer": TICK})
    server.get(f"/tick&token={TOKEN}")
    for mistyped in ("?token={}", "?token= {} HTTP/1.1", " HTTP/1.1\r\nAuthorization Bearer {}"):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(f"GET /tick{mistyped.format(TOKEN)}\r\n\r\n".encode())
            assert b"400" in connection.recv(99)
    server.stop()
    log = server.log.read_text()
    assert '"GET /tick" 200' in log and "job: ok" in log and "Invalid" in log
    assert TOKEN not in log + "".join(site.lines(".webcron/webcron.log"))


@pytest.mark.parametrize("server", ["gunicorn", "unknown"])
def test_a_failure_and_its_traceback_reach_the_hosts_log(site, server):
    site.write("jobs.py", "def job(): print('[2027] forged: ok'); raise KeyError('no order')")
    site.tasks(task("job", call="jobs:job"))
    if server == "gunicorn":
        (gunicorn := site.gunicorn()).tick()
        log = gunicorn.log.read_text()
    else:
        code = f"import webcron; webcron.create_app().test_client().get('{TICK}')"
        log = subprocess.run(
            [sys.executable, "-c", code], cwd=site.folder, capture_output=True, text=True
        ).stderr
    assert (
        log.count("job: failed") == 1 and 'jobs.py", line 1' in log and "  | [2027] forged" in log
    )


@pytest.mark.parametrize("path, shared_for", [(TICK, 0.002), ("/tick/image?key={key}", 0.02)])
def test_overlapping_hits_share_a_look_at_the_files_but_not_for_long(site, path, shared_for):
    site.tasks(task("job", once="2100-01-01"))
    site.tick()
    dispatcher = Dispatcher(site.settings)
    client, signatures, looks = Client(Routes(dispatcher, None)), dispatcher.signatures, []

    def status():
        return client.get(f"/tick?token={TOKEN}").json["status"]

    def overlapped_look():
        looks.append(None)
        if len(looks) == 1:
            assert status() == "idle"
        return signatures()

    wait_until(lambda: status() == "idle" and dispatcher.cache.idle_until > time.time() + 30)
    dispatcher.signatures = overlapped_look
    with freeze_time() as clock:
        assert [status(), status(), status()] == ["idle"] * 3 and len(looks) == 2
        for seconds, total in ((0.9 * shared_for, 2), (0.2 * shared_for, 3), (0.2, 4), (0, 5)):
            clock.tick(seconds)
            assert client.get(path.format(key=site.settings.page_key)).status_code == 200
            assert len(looks) == total


@pytest.mark.slow
def test_the_last_line_is_shown_to_people_and_not_to_monitors(site, web):
    failing = task("a", command="echo first; echo 'no such database'; exit 1")
    site.tasks(failing, notify=f"json://127.0.0.1:{web.server_port}/hook")
    server = site.gunicorn()
    assert "no such database" not in server.tick(strict=1).text
    assert "no such database" not in server.get("/health", params={"token": TOKEN}).text
    assert "no such database" in site.cli("status", code=1).stdout
    assert "no such database" in wait_until(lambda: bodies(web))[0].splitlines()[0]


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


def test_a_strict_reply_stays_within_its_size(site):
    site.tasks(*(task("報" * 90 + str(n), command="false") for n in range(20)))
    client = client_of(site)
    for _ in range(3):
        reply = client.get(TICK + "&strict=1")
        assert reply.json["problems"] and len(reply.data) <= 2048
