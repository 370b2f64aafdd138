import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from freezegun import freeze_time
from playwright.sync_api import expect
from werkzeug.test import Client

from tests.harness import PASSWORD, TOKEN, blocking_task, task, wait_until
from tests.test_pages import host_app
from webcron import create_app
from webcron.tasksfile import jsonc
from webcron.web.dashboard.form import fields_of


class DashboardClient:
    def __init__(self, site, client=None, base="", **request):
        self.client, self.base, self.request = (
            client or Client(create_app(site.path)),
            base,
            request,
        )

    def get(self, path, **query):
        return self.client.get(self.base + path, query_string=query, **self.request)

    def hidden(self, name, path, /, **query):
        return re.search(f'name="{name}" value="(.*?)"', self.get(path, **query).text)[1]

    def post(self, path, query=None, **form):
        form.setdefault("csrf_token", self.hidden("csrf_token", "/login"))
        return self.client.post(self.base + path, data=form, query_string=query, **self.request)

    def log_in(self):
        assert self.post("/login", password=PASSWORD).status_code == 302
        return self

    def edit(self, entry, **changes):
        query = {"name": entry["name"]} if entry else {}
        fields = fields_of(entry) | {
            "version": self.hidden("version", "/edit", **query),
            "save": "",
        }
        return self.post("/edit", query, **fields | changes)


@pytest.fixture
def admin(site):
    site.set(WEBCRON_EDIT="on")
    return DashboardClient(site).log_in()


def test_only_the_password_opens_it(site):
    site.tasks(task("job"))
    visitor = DashboardClient(site)
    for wrong in (TOKEN, site.settings.page_key, "é"):
        assert visitor.post("/login", password=wrong).status_code == 401
    app = create_app(site.path)
    for rule in app.url_map.iter_rules():
        if rule.endpoint not in ("static", "login"):
            open_it = visitor.post if "POST" in rule.methods else visitor.get
            assert open_it(rule.rule, name="job", token=TOKEN).location == "/login"
    assert not site.lines()


@pytest.mark.parametrize("password", ["", "too short"])
def test_without_a_password_it_is_off(site, password):
    site.set(WEBCRON_PASSWORD=password)
    client = Client(create_app(site.path))
    for reply in (client.get("/"), client.post("/login", data={"password": password})):
        assert "dashboard is off" in reply.text and "WEBCRON_PASSWORD" in reply.text


def test_guesses_are_throttled_across_workers(any_site):
    # Built in turn: compiling routes calls ast.parse, which Python 3.11.7 can't do in threads.
    workers = [DashboardClient(any_site) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda visitor: visitor.post("/login", password="no"), workers)
        assert sorted(reply.status_code for reply in replies) == [401] * 5 + [429] * 3
    assert DashboardClient(any_site).post("/login", password=PASSWORD).status_code == 429
    DashboardClient(any_site, environ_base={"REMOTE_ADDR": "203.0.113.1"}).log_in()
    with freeze_time(tz_offset=0) as clock:
        clock.tick(301)
        DashboardClient(any_site).log_in()


def test_the_cookie_under_a_prefix_and_behind_a_proxy(site):
    site.set(WEBCRON_PROXIES=1)
    site.tasks()
    forwarded = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "shop.example"}
    visitor = DashboardClient(
        site, host_app(site, prefix="/cron"), "/cron", headers=forwarded
    ).log_in()
    cookie = visitor.client.get_cookie("webcron_session", path="/cron")
    assert (cookie.http_only, cookie.secure, cookie.same_site) == (True, True, "Lax")
    assert f"https://shop.example/cron/tick?token={TOKEN}" in visitor.get("/connect").text
    for password, code in ((PASSWORD, 200), ("another password", 302)):
        site.set(WEBCRON_PASSWORD=password)
        restarted = host_app(site, prefix="/cron")
        restarted.set_cookie("webcron_session", cookie.value)
        assert restarted.get("/cron/").status_code == code


def test_changes_need_a_csrf_token_and_edits_need_the_switch(site):
    site.tasks(task("job"))
    visitor, before = DashboardClient(site).log_in(), site.path.read_text()
    for path in ("/run", "/pause", "/resume", "/logout", "/edit", "/delete", "/undelete", "/purge"):
        assert visitor.post(path, name="job", csrf_token="forged").status_code == 400
    for path in ("/edit", "/delete", "/undelete", "/purge"):
        assert visitor.post(path, name="job").status_code == 403
    assert site.path.read_text() == before and not site.lines()


def test_names_and_output_stay_text(site, admin):
    name = "<script>/?&#'\""
    site.tasks(task(name, description=name, command='echo "$WEBCRON_TASK"; false', **{name: 1}))
    site.tick()
    for path in ("/", "/task", "/edit"):
        reply = admin.get(path, name=name, q="<script>")
        assert "&lt;script&gt;" in reply.text and "<script>" not in reply.text
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert reply.headers["Cache-Control"] == "no-store"


def test_the_overview_leads_with_set_up_and_then_with_trouble(site, admin):
    site.tasks(
        *(task(f"t{n}", daily="4:00") for n in range(998)),
        task("bad", command="false"),
        {"name": "x"},
    )
    assert f"tick?token={TOKEN}" in admin.get("/").text
    site.tick()
    page = admin.get("/").text
    assert TOKEN not in page and "Page 1 of 20" in page
    assert re.findall(r"/task\?name=(\w+)", page)[:3] == ["bad", "x", "t0"]
    assert re.findall(r"/task\?name=(\w+)", admin.get("/", q="T997").text) == ["t997"]
    assert "is needed" in admin.get("/task", name="x").text
    site.state_file.write_text("")
    assert "webcron restore" in admin.get("/").text


def test_run_now_does_not_hold_the_page(site, admin):
    site.tasks(blocking_task("long"))
    assert admin.post("/run", name="long").status_code == 302 and site.task_pid()
    assert "still running" in admin.get("/task", name="long").text
    site.write("go", "")
    wait_until(site.history)
    assert json.loads(admin.get("/backup").data)["history"][0]["source"] == "manual"


TYPED = """// Ours\r
{"tasks": [\r
\t{"name": "a", "every": 60, "command": "true"}, // first\r
\t{\r
\t\t"name": "b", /* why */ "owner": {"n": 1.10},\r
\t\t"every": 60, // a minute\r
\t\t"url": "${URL}", "enabled": "yes"\r
\t}\r
]}"""


def test_an_edit_changes_only_what_was_touched(site, admin):
    site.path.write_bytes(TYPED.encode("utf-8-sig"))
    site.path.chmod(0o640)
    assert admin.edit(jsonc.parse(TYPED)["tasks"][1], every="5m", retries="2").status_code == 302
    expected = TYPED.replace("60, // a", '"5m", // a').replace(
        '"yes"', '"yes",\r\n\t\t"retries": 2'
    )
    assert site.path.read_bytes() == expected.encode("utf-8-sig")
    assert site.path.with_suffix(".json.bak").read_bytes() == TYPED.encode("utf-8-sig")
    assert site.path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("changes", "field", "message"),
    [
        ({"every": "1M"}, "every", "ambiguous"),
        ({"schedule": "cron"}, "cron", "It is needed"),
        ({"name": "b"}, "name", "Another task has this name"),
        ({"env": "A=1"}, "env", "Line 1, column 1"),
    ],
)
def test_an_error_stands_beside_its_field(site, admin, changes, field, message):
    site.tasks(task("a"), task("b"))
    before, reply = site.path.read_text(), admin.edit(task("a"), **changes)
    assert reply.status_code == 422 and site.path.read_text() == before
    assert re.search(f'id="{field}-help" class="error">[^<]*{message}', reply.text)


def test_a_save_over_someone_elses_change_is_refused(site, admin):
    site.tasks(task("a"))
    version = admin.hidden("version", "/edit", name="a")
    site.tasks(task("a", retries=1))
    reply = admin.edit(task("a"), description="what I typed", version=version)
    assert reply.status_code == 409 and "what I typed" in reply.text
    assert admin.post("/delete", name="a", version=version).status_code == 409
    assert json.loads(site.path.read_text())["tasks"] == [task("a", retries=1)]


def test_only_a_deleted_task_can_be_purged(site, admin):
    site.run_one()
    assert admin.post("/purge", name="one").status_code == 404 and site.history()
    site.tasks()
    admin.post("/purge", name="one")
    assert site.history() == [] and site.status().state.tasks == {}


def test_in_a_browser(site, browser):
    site.set(WEBCRON_EDIT="on")
    site.tasks()
    page, errors = browser.new_page(), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    expect.set_options(timeout=30_000)
    page.goto(site.gunicorn().url)
    page.keyboard.type(PASSWORD + "\n")
    page.get_by_role("link", name="Add a task").click()
    page.get_by_label("Name", exact=True).fill("greet")
    page.get_by_role("radio", name="Cron").check()
    page.get_by_role("textbox", name="Cron").fill("0 10 * * weekday")
    expect(page.locator("#preview")).to_contain_text("At 10:00 on Monday through Friday")
    page.get_by_role("textbox", name="Command").fill("sleep 2.5; echo '<b>hello</b>'")
    for button in ("Save", "Run now"):
        page.get_by_role("button", name=button).click()
    expect(page.locator("pre")).to_have_text("<b>hello</b>")
    for button, state in (
        ("Pause", "Paused"),
        ("Resume", "OK"),
        ("Delete", "Deleted"),
        ("Undelete", "OK"),
    ):
        page.get_by_role("button", name=button).click()
        expect(page.locator("h1 .badge")).to_have_text(state)
        assert ("greet" in site.path.read_text()) == (state != "Deleted")
    expect(page.locator("pre")).to_have_text("<b>hello</b>")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("link", name="webcron").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert [error for error in errors if "422" not in str(error)] == []


def test_logging_out_ends_every_copy_of_the_cookie(site, admin):
    site.run_one()
    other_login, cookie = DashboardClient(site).log_in(), admin.client.get_cookie("webcron_session")
    admin.post("/logout")
    admin.client.set_cookie("webcron_session", cookie.value)
    assert admin.get("/backup").status_code == 302 and other_login.get("/backup").status_code == 200
