"""Page loads as the trigger, and webcron inside another app."""

import subprocess
import sys
import time

import pytest
from freezegun import freeze_time
from werkzeug.test import Client

import webcron
from tests.support.clients import host_app
from tests.support.harness import TOKEN, blocking_task, free_port, snippet, task, wait_until
from webcron.core.request_state import RequestState
from webcron.dispatch import rate_limit


@pytest.mark.parametrize(("path", "body"), [("image", b"GIF89a\x01\x00\x01\x00"), ("include", b"")])
def test_embeds_look_the_same_whatever_goes_wrong(site, path, body):
    def load(key):
        reply = Client(webcron.create_app(site.path)).get(f"/tick/{path}?key={key}")
        return reply.headers.pop("X-Webcron", None), (reply.status, list(reply.headers), reply.data)

    key = site.settings.page_key
    _, with_no_tasks_file = load(key)
    site.tasks(blocking_task("job"))
    assert load(TOKEN) == load("") == ("wrong key", with_no_tasks_file)
    assert not site.state_file.parent.exists()
    assert load(key) == (None, with_no_tasks_file) and site.task_pid()
    assert with_no_tasks_file[0] == "200 OK" and with_no_tasks_file[2][:10] == body


def test_with_background_off_a_visitor_carries_one_task_an_hour(any_site):
    site = any_site
    site.set(WEBCRON_BACKGROUND="off", WEBCRON_PROXIES=1)
    site.tasks(task("a"), task("b"), task("c"))

    def visit(address):
        assert host_app(site).get("/", headers={"X-Forwarded-For": address}).text == "the page"
        return "".join(site.lines())

    visitors = ["203.0.113.1", "203.0.113.1", "forged, 203.0.113.1", "203.0.113.2"]
    assert [visit(address) for address in visitors] == ["a", "a", "a", "ab"]
    with site.store() as store:
        assert b"203.0" not in store.read("notes.json")


def test_the_list_of_exempt_visitors_is_capped_and_expires():
    requests = RequestState(secret="s")
    for number in range(1200):
        rate_limit.record_wait(requests, str(number), 10_000)
    assert len(requests.visitors) == 1000 and not rate_limit.waited_recently(requests, "0", 10_000)
    assert rate_limit.waited_recently(requests, "1199", 13_599) and not rate_limit.waited_recently(
        requests, "1199", 13_600
    )
    rate_limit.record_wait(requests, "late", 20_000)
    assert len(requests.visitors) == 1


@pytest.mark.parametrize("trouble", ["no file", "bad file", "damage", "store", "setting", "python"])
def test_trouble_leaves_the_pages_alone_and_is_logged_once(site, caplog, trouble):
    site.tasks(task("job"))
    {
        "no file": site.path.unlink,
        "bad file": lambda: site.path.write_text("{"),
        "damage": lambda: site.write(".webcron/state.json", "{"),
        "store": lambda: site.set(WEBCRON_STORE="tasks.json/x"),
        "setting": lambda: site.set(WEBCRON_BACKGROUND="perhaps"),
        "python": lambda: site.set(WEBCRON_PYTHON="/no/such/python"),
    }[trouble]()
    client = host_app(site)
    wait_until(lambda: client.get("/").text == "the page" and caplog.records)
    assert {client.get("/").text for _ in range(50)} == {"the page"}
    assert len(caplog.records) == 1 and not site.lines()


def test_a_mended_file_is_taken_up_at_the_next_page_view(site):
    client = host_app(site)
    client.get("/")
    site.tasks(task("job"))
    client.get("/")
    assert wait_until(site.history)[0].source == "middleware"


def test_routes_are_mounted_under_a_prefix_or_not_at_all(site):
    site.tasks()
    assert host_app(site).get(f"/tick?token={TOKEN}").status_code == 404
    client = host_app(site, prefix="webcron/")
    assert client.get(f"/webcron/tick?token={TOKEN}").status_code == 200
    assert client.get("/webcrony").text == "/webcrony"
    assert client.get("/webcron").location == "/webcron/login"
    assert host_app(site, prefix="/tâches").get(f"/tâches/tick?token={TOKEN}").json["status"]


STREAM = """
import os, time

def parts():
    yield "first\\n"
    while not os.path.exists("go"):
        time.sleep(0.02)
    yield "second\\n"
"""


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["flask", "django"])
def test_a_host_app_streams_while_a_task_runs(site, framework):
    wrapping = snippet("your-app.md", framework)
    if framework == "flask":
        app = "import flask\napp = application = flask.Flask('x')\napp.route('/')(parts)\n"
        site.write("mysite/wsgi.py", STREAM + app + wrapping)
    else:
        subprocess.run(
            [sys.executable, "-m", "django", "startproject", "mysite", site.folder], check=True
        )
        imports = "from django.http import StreamingHttpResponse\nfrom django.urls import path\n"
        urls = "urlpatterns = [path('', lambda request: StreamingHttpResponse(parts()))]"
        site.write("mysite/urls.py", STREAM + imports + urls)
        site.write("mysite/wsgi.py", "\n".join([*site.lines("mysite/wsgi.py"), wrapping]))
    site.tasks(blocking_task("job"))
    server = site.gunicorn(app="mysite.wsgi:application")
    lines = server.get("/", stream=True).iter_lines(1)
    assert next(lines) == b"first" and site.task_pid()
    assert server.get(f"/webcron/tick?token={TOKEN}").json()["status"] == "busy"
    site.write("go", "")
    assert list(lines) == [b"second"] and wait_until(site.history)[0].outcome == "ok"


def test_tick_from_python(site, monkeypatch):
    site.set(WEBCRON_TOKEN="")
    site.tasks(task("job"))
    monkeypatch.chdir(site.folder)
    assert webcron.tick(wait=25)["runs"][0]["task"] == "job"
    assert webcron.tick(tasks=site.path) == {"status": "idle", "runs": [], "pending": 0}


def test_a_worker_notes_the_last_hit_once_a_minute(site):
    site.tasks(task("job"))
    site.tick()
    wait_until(lambda: time.time() > site.state_file.stat().st_ctime + 0.05)  # So the cache lasts.
    (client := host_app(site)).get("/")
    first = site.status().requests.last_hit
    with freeze_time(tz_offset=0) as clock:
        client.get("/")
        assert site.status().requests.last_hit == first
        clock.tick(61)
        client.get("/")
    assert site.status().requests.last_hit >= first + 61


@pytest.mark.parametrize(
    ("variables", "background", "problem"),
    [
        ({}, True, None),
        ({"DYNO": "web.1"}, True, "Heroku wipes its disk"),
        ({"FLY_APP_NAME": "x", "WEBCRON_STORE": "volume"}, True, None),
        ({"DYNO": "web.1", "WEBCRON_STORE": "data"}, True, "Heroku wipes its disk"),
        ({"AWS_LAMBDA_FUNCTION_NAME": "x", "WEBCRON_STORE": "tmp"}, False, "Lambda wipes its disk"),
        ({"K_SERVICE": "x"}, False, "Cloud Run wipes its disk"),
        ({"PYTHONANYWHERE_SITE": "x"}, False, None),
        ({"PYTHONANYWHERE_SITE": "x", "WEBCRON_BACKGROUND": "ON"}, True, None),
    ],
)
def test_knowing_the_host(site, variables, background, problem):
    site.set(**variables)
    site.run_one()
    assert site.settings.background == background and site.lines() == ["one"]
    assert [line.partition(",")[0] for line in site.status().problems()] == [problem] * bool(
        problem
    )


def test_what_requests_reveal_about_the_host(site):
    site.run_one()
    host_app(site).get("/", environ_base={"DOCUMENT_ROOT": f"{site.folder}/public"})
    assert site.status().problems() == site.status().warnings() == []
    host_app(site).get("/", environ_base={"DOCUMENT_ROOT": str(site.folder)})
    host_app(site).get("/", headers={"X-Forwarded-For": "203.0.113.1"})
    assert [".env" in line for line in site.status().problems()] == [True]
    assert "WEBCRON_PROXIES" in site.status().warnings()[0]


def test_the_image_loads_from_another_origin_every_time(site, browser):
    site.tasks(task("job"))
    server = site.gunicorn("--access-logfile=-")
    tag = next(
        line for line in site.cli("urls", "--base", server.url).stdout.split("\n") if "<img" in line
    )
    site.write("index.html", tag)
    port = free_port()
    site.start([sys.executable, "-m", "http.server", "-b", "127.0.0.1", str(port)], port)
    page = browser.new_page()
    for _ in range(2):
        page.goto(f"http://localhost:{port}/")
        assert page.evaluate("document.images[0].naturalWidth") == 1
    wait_until(lambda: server.log.read_text().count("GET /tick/image") == 2)
    assert wait_until(site.history)[0].source == "image"


def test_tick_replies_after_its_working_folder_was_deleted(site, tmp_path, monkeypatch):
    site.tasks(task("job"))
    (release := tmp_path / "old release").mkdir()
    monkeypatch.chdir(release)
    monkeypatch.syspath_prepend("")
    release.rmdir()
    assert "working folder is gone" in webcron.tick()["error"]
    assert webcron.tick(25, tasks=site.path)["runs"][0]["outcome"] == "ok"
