import html
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from freezegun import freeze_time
from werkzeug.test import Client

from tests.support.clients import DashboardClient, host_app, tasks_in
from tests.support.harness import PASSWORD, TOKEN, blocking_task, task, wait_until
from webcron import create_app
from webcron.tasks_file import jsonc
from webcron.web.dashboard.form_fields import fields_of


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
    for path in ("/edit", "/delete", "/undelete", "/purge", "/file", "/import", "/restore"):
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


@pytest.mark.slow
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
    assert re.findall(r"/task\?name=(\w+)", page.partition("<tbody>")[2])[:3] == ["bad", "x", "t0"]
    assert re.findall(
        r"/task\?name=(\w+)", admin.get("/", q="T997").text.partition("<tbody>")[2]
    ) == ["t997"]
    assert "is needed" in admin.get("/task", name="x").text
    site.state_file.write_text("")
    assert "webcron restore" in admin.get("/").text


@pytest.mark.slow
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
        ({"action": "url", "url": "http://x", "body": '{"full": tru}'}, "body", "Line 1, column"),
        ({"command": '["php", "job.php"'}, "command", "write it as JSON"),
        ({"schedule": "after", "after": "c"}, "after", "There is no task"),
        ({"env": "A=1"}, "env", "Line 1, column 1"),
    ],
)
def test_an_error_stands_beside_its_field(site, admin, changes, field, message):
    site.tasks(task("a"), task("b"))
    before, reply = site.path.read_text(), admin.edit(task("a"), **changes)
    assert reply.status_code == 422 and site.path.read_text() == before
    assert re.search(f'id="{field}-help" class="error">[^<]*{message}', reply.text)


def test_a_client_that_sends_no_base_cannot_overwrite_a_change(site, admin):
    site.tasks(task("a", retries=1))
    assert admin.post("/edit", {"name": "a"}, **fields_of(task("a")), save="").status_code == 400
    assert admin.post("/delete", name="a").status_code == 409
    assert tasks_in(site) == [task("a", retries=1)]


def test_only_a_deleted_task_can_be_purged(site, admin):
    site.run_one()
    assert admin.post("/purge", name="one").status_code == 404 and site.history()
    site.tasks()
    admin.post("/purge", name="one")
    assert site.history() == [] and site.status().state.tasks == {}


def test_logging_out_ends_every_copy_of_the_cookie(site, admin):
    site.run_one()
    other_login, cookie = DashboardClient(site).log_in(), admin.client.get_cookie("webcron_session")
    admin.post("/logout")
    admin.client.set_cookie("webcron_session", cookie.value)
    assert admin.get("/backup").status_code == 302 and other_login.get("/backup").status_code == 200


@pytest.mark.parametrize(
    ("changes", "saved"),
    [
        ({"action": "url", "url": "http://x", "body": '{"full": true}'}, {"body": {"full": True}}),
        *(
            ({"action": "url", "url": "http://x", "body": typed}, {"body": saved or typed})
            for typed, saved in [("[shop] backup done", ""), ("{shop} 1", ""), ("[1, 2]", [1, 2])]
        ),
        ({"command": '[ "$A" = b ] && x'}, {"command": '[ "$A" = b ] && x'}),
        ({"command": '["php", "a b"]'}, {"command": ["php", "a b"]}),
        ({"schedule": "on_demand"}, {"on_demand": True, "every": None}),
        (
            {"schedule": "daily", "daily": "9:00, 17:30", "days": ["mon", "fri"]},
            {"daily": ["9:00", "17:30"], "days": ["mon", "fri"]},
        ),
    ],
)
def test_what_typed_text_becomes(site, admin, changes, saved):
    site.tasks(task("a"))
    assert admin.edit(task("a"), **changes).status_code == 302
    assert {key: tasks_in(site)[0].get(key) for key in saved} == saved


@pytest.mark.parametrize(
    ("broken", "shown", "changes"),
    [
        ({"nme": "b", "every": "1h", "command": "x"}, "nme: b", {}),
        ({"name": "a", "every": "1h", "command": "x"}, "Another task has this name", {"name": "b"}),
        ({"name": "b", "every": "1h", "comand": "x"}, "comand: x", {}),
        (
            {"name": "b", "every": "1h", "daily": "9:00", "command": "x"},
            "every: 1h",
            {"schedule": "every"},
        ),
    ],
)
def test_each_broken_entry_can_be_seen_and_fixed(site, admin, broken, shown, changes):
    site.tasks(task("a"), broken)
    assert "/edit?number=2" in admin.get("/").text and shown in admin.get("/edit", number=2).text
    fields = admin.open_form(number=2)
    assert not changes or admin.post("/edit", {"number": 2}, **fields).status_code == 422
    assert admin.post("/edit", {"number": 2}, **fields | changes).status_code == 302
    assert tasks_in(site) == [task("a"), {"name": "b", "every": "1h", "command": "x"}]


def test_comments_and_places_outlast_an_edit_inside_env_and_a_delete(site, admin):
    typed = '{"tasks": [\n  // first\n  {"name": "a", "every": 9, /* why */ "command": "x",\n'
    typed += '   "env": {"A": "1", // keep\n "B": "2"}},\n'
    typed += '  {"name": "b", "every": 9, "command": "y"}\n]}'
    site.path.write_text(typed)
    admin.edit({"name": "a"}, env='{"A": "1", "B": "3"}')
    typed = typed.replace('"2"', '"3"')
    assert site.path.read_text() == typed
    for other_change in (False, True):
        base = html.unescape(admin.hidden("base", "/delete", name="a"))
        assert [admin.post("/delete", name="a", base=base).status_code for _ in "12"] == [302] * 2
        if other_change:
            admin.edit({"name": "b"}, command="z")
        assert [admin.post("/undelete", name="a").status_code for _ in "12"] == [302] * 2
        assert site.path.read_text() == typed.replace('"y"', '"z"' if other_change else '"y"')


def test_a_form_that_is_sent_twice_acts_once(site, admin):
    site.tasks(task("a", daily="4:00"))
    renaming = admin.open_form(name="a") | {"name": "b"}
    adding = admin.open_form() | {"name": "new", "daily": "5:00", "command": "true"}
    for _ in range(2):
        assert admin.post("/edit", {"name": "a"}, **renaming).location == "/task?name=b"
        assert admin.post("/edit", **adding).location == "/task?name=new"
        assert admin.post("/run", name="b", token="same").status_code == 302
    site.wait_for_runners()
    assert [one["name"] for one in tasks_in(site)] == ["b", "new"] and site.lines() == ["b"]


@pytest.mark.parametrize("event", ["deleted", "broken"])
def test_what_was_typed_outlasts_a_change_under_the_form(site, admin, event):
    site.tasks(task("a"))
    fields = admin.open_form(name="a") | {"description": "what I typed"}
    site.tasks() if event == "deleted" else site.path.write_text("{")
    reply = admin.post("/edit", {"name": "a"}, **fields)
    assert reply.status_code == 409 and "what I typed" in reply.text
    if event == "broken":
        site.tasks(task("a"))
    assert admin.post("/edit", {"name": "a"}, **fields, confirmed="a").status_code == 302
    assert tasks_in(site) == [task("a", description="what I typed")]


def test_another_site_cannot_prefill_a_form(site, admin):
    site.tasks()
    stranger = DashboardClient(site, headers={"Sec-Fetch-Site": "cross-site"})
    assert stranger.post("/edit", base="{}", command="evil").location == "/login"


def test_an_older_tab_can_log_in_and_is_told_to_reload_otherwise(site, admin):
    assert admin.post("/login", password=PASSWORD, csrf_token="old").status_code == 302
    reply = admin.post("/logout", csrf_token="old")
    assert reply.status_code == 400 and "Reload it" in reply.text and 'href="/"' in reply.text


@pytest.mark.parametrize("header", ["/shop", "/shop/webcron"])
def test_a_proxys_prefix_goes_before_the_middlewares(site, header):
    site.set(WEBCRON_PROXIES=1)
    reply = host_app(site, prefix="/webcron").get(
        "/webcron/", headers={"X-Forwarded-Prefix": header}
    )
    assert reply.location == "/shop/webcron/login"


def test_uploads_have_limits_and_stay_text(site, admin, monkeypatch):
    site.tasks()
    upload = (io.BytesIO("@daily echo '</textarea><script>é'".encode("cp1252")), "crontab")
    page = admin.post("/import", file=upload).text
    assert "&lt;script&gt;é" in page and "<script>" not in page
    assert "not a whole backup" in admin.post("/restore", file=(io.BytesIO(b"{}"), "x")).text
    monkeypatch.setattr("webcron.web.dashboard.tools.MAX_BACKUP_SIZE", 1000)
    assert admin.post("/restore", file=(io.BytesIO(bytes(2000)), "x")).status_code == 413


def test_the_connect_page_counts_the_proxies(site):
    visitor = DashboardClient(site, headers={"X-Forwarded-For": "203.0.113.1, 10.0.0.2"}).log_in()
    assert "set it to 2" in visitor.get("/connect").text


def test_an_import_adds_only_what_was_previewed(site, admin):
    site.tasks()
    preview = admin.post("/import", text="@daily echo seen").text
    [digest] = re.findall(r'name="add" value="(\w+)"', preview)
    assert admin.post("/import", text="@daily echo unseen", add=digest).status_code == 200
    assert "echo" not in site.path.read_text()
    admin.post("/import", text="@daily echo seen", add=digest)
    assert "echo seen" in site.path.read_text()


def test_the_first_screens_lead_with_one_url_and_with_mail(site, admin):
    site.tasks(task("a"))
    overview, connect, settings = (admin.get(path).text for path in ("/", "/connect", "/settings"))
    assert overview.count('class="snippet"') == 1 and f"/tick?token={TOKEN}" in overview
    places = [connect.index(one) for one in ("/tick?", "/health?", "/tick/image", "/tick/include")]
    assert places == sorted(places)
    for key in ("budget", "late_after", "stay_awake"):
        assert settings.index("Add mail") < settings.index(f'id="{key}"')
