"""Setting up alerts, and what an alert says about its site."""

import html
import json
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clients import DashboardClient, text_of
from tests.support.harness import TOKEN, free_port, task, wait_until
from tests.support.servers import MailServer
from tests.support.webhooks import hook
from webcron.alerts import delivery
from webcron.alerts.send_test import send_test_alert
from webcron.alerts.setup import readable, url_from_mail_fields
from webcron.alerts.urls import urls_from_variable
from webcron.secrets import public_url
from webcron.tasks_file.writer import EditRefused

pytestmark = pytest.mark.filterwarnings("ignore:.*(login_data|Requiring AUTH)")
LOGIN, SECRET = "me+x@example.org", "p@ss: /#?%41 ${A} '\"\\ é"
MAIL = {"server": "127.0.0.1", "login": LOGIN, "password": SECRET, "to": "you+a@example.org"}


def last_alert(web):
    return json.loads(wait_until(lambda: web.requests).pop().body)


@pytest.mark.slow
def test_an_alert_names_its_site_and_a_token_cannot_move_its_link(site, web):
    server = site.gunicorn()

    def alert(number, host, **top):
        failing = task(f"job {number}", command="false", description="Bills customers")
        site.tasks(failing, notify=hook(web), **top)
        server.get("/tick", params={"token": TOKEN, "wait": 25}, headers={"Host": host})
        return last_alert(web)

    first = alert(1, "localhost:8000")
    assert first["title"] == f"{socket.gethostname()} {site.folder}: job 1 failed"
    assert "http" not in first["message"]
    server.get("/tick?token=wrong", headers={"Host": "evil.example"})
    server.get(f"/tick?token={TOKEN}", headers={"Host": "shop.example"})  # An idle hit.
    second = alert(2, "evil.example")
    assert second["title"] == "shop.example: job 2 failed"
    cause, description, coming, _, link = second["message"].splitlines()
    assert (cause, description) == ("job 2 failed: exit status 1", "Description: Bills customers")
    assert coming.startswith("Next run: ") and link == "http://shop.example/task?name=job%202"
    DashboardClient(site, base_url="https://admin.example/cron").log_in()
    third = alert(3, "evil.example", site="Shop")
    assert (
        third["title"].startswith("Shop: ")
        and "https://admin.example/cron/task?" in third["message"]
    )


@given(*[st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)] * 2)
def test_a_login_and_password_take_any_characters(login, password):
    url = url_from_mail_fields(MAIL | {"login": f"a{login}a", "password": password, "from": LOGIN})
    [target] = delivery.destinations([url], {})
    assert (target.service.user, target.service.password) == (f"a{login}a", password)


@pytest.mark.parametrize(
    ("tls", "fields", "cause"),
    [
        ("starttls", {}, ""),
        ("ssl", {"encryption": "ssl"}, ""),
        ("starttls", {"password": "wrong"}, "wrong login or password"),
        ("starttls", {"port": "closed"}, "connection refused"),
        ("none", {}, "offers no STARTTLS"),
        ("ssl", {}, "choose SSL"),
        ("starttls", {"encryption": "ssl"}, "doesn't begin with TLS"),
        ("starttls", {"encryption": "insecure"}, "takes no login"),
        ("starttls", {"server": "localhost"}, "certificate"),
    ],
)
def test_a_test_mail_gives_its_cause(site, monkeypatch, tls, fields, cause):
    site.tasks()
    monkeypatch.setattr("webcron.alerts.send_test.TIMEOUT", 2)
    with MailServer(site.folder, LOGIN, SECRET, tls) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        port = str(free_port() if "port" in fields else server.port)
        [(_, error)] = send_test_alert(
            site.settings, url_from_mail_fields(MAIL | fields | {"port": port}) + "&cto=1"
        )
    assert cause in error and bool(error) == bool(cause) == (not server.mails)
    assert all("example failed" in mail["Subject"] for mail in server.mails)


def test_a_broken_file_gets_no_test(site, web):
    site.tasks(notify=hook(web))
    site.tick()
    site.path.write_text("{")
    assert "No test was sent" in site.cli("notify-test", code=1).stderr and not web.requests


@pytest.mark.parametrize(
    ("url", "spelling"),
    [
        ("https://hooks.example/x", "jsons://hooks.example/x"),
        ("smtp://a:b@mail.example", "mailtos://mail.example"),
    ],
)
def test_the_right_spelling_comes_before_saving(site, admin, url, spelling):
    site.tasks()
    assert spelling in admin.post("/settings/alerts", url=url, save="").text
    text, version = json.dumps({"notify": url, "tasks": []}), admin.hidden("version", "/file")
    assert spelling in admin.post("/file", text=text, version=version, save="").text
    assert "notify" not in site.path.read_text()


def remove(admin, number):
    handles = re.findall(r'name="entry" value="(\w+)"', admin.get("/settings").text)
    assert admin.post("/settings/alerts/remove", entry=handles[number - 1]).status_code == 302


def test_a_saved_secret_is_in_env_alone(site, admin, monkeypatch):
    site.path.write_text(text := '{"notify": "json://127.0.0.1/in-the-file", "tasks": []} // Mine')
    monkeypatch.setenv("WEBCRON_NOTIFY", "json://127.0.0.1/of-the-host")
    before, second = site.lines(".env"), MAIL | {"to": "b@example.org"}
    for fields in (MAIL, MAIL, second):  # With a double click.
        assert admin.post("/settings/alerts", **fields, save="").status_code == 302
    assert urls_from_variable(site.settings)[1:] == [*map(url_from_mail_fields, (MAIL, second))]
    page = admin.get("/settings")
    assert site.path.read_text() == text
    assert not re.search("p%40ss|p@ss|in-the-file|of-the-host", page.text)
    assert (
        "1. JSON (in the tasks file) Remove 2. JSON (in the host's environment) "
        "3. Mail to you+a@example.org (in .env) Remove 4. Mail to b@example.org (in .env) Remove"
    ) in text_of(page)
    remove(admin, 2)
    assert urls_from_variable(site.settings)[1:] == [url_from_mail_fields(second)]
    remove(admin, 2)
    assert site.lines(".env") == before and site.path.read_text() == text
    remove(admin, 1)
    assert site.status().state.options.notify == [] and "// Mine" in site.path.read_text()


def test_removing_what_0_3_0_saved_removes_its_secret(site, admin):
    names = {"ALERT_URL": "a", "ALERT_URL_2": "b", "ALERT_URL_3": "in-a-task", "APPS": "c"}
    urls = {n: url_from_mail_fields(MAIL | {"to": f"{to}@example.org"}) for n, to in names.items()}
    site.set(**urls)
    site.tasks(task("t", env={"A": "${ALERT_URL_3}"}), notify=[f"${{{name}}}" for name in names])
    assert re.search("1. Mail to a@example.org.*2. Mail to b@", text_of(admin.get("/settings")))
    for _ in range(3):
        remove(admin, 2)
    assert site.status().state.options.notify == ["${ALERT_URL}"]
    assert urls.keys() - site.settings.environment.keys() == {"ALERT_URL_2"}
    remove(admin, 1)
    assert "ALERT_URL" not in site.settings.environment and site.status().state.alerts == []


def test_saved_alerts_outlast_an_upload_of_the_tasks_file(site, admin, web):
    site.tasks()
    admin.post("/settings/alerts", url=hook(web), save="")
    site.tasks(task("job", command="false"))
    site.tick()
    assert last_alert(web)["title"].endswith("job failed")
    assert "No alerts are set up" not in admin.get("/").text


@pytest.mark.slow
def test_a_removed_destination_holds_back_no_alert(site, admin, web):
    site.tasks(task("first"))
    for path in ("/old", "/new"):
        admin.post("/settings/alerts", url=hook(web, path), save="")
    site.tick()
    remove(admin, 1)
    site.tasks(task("job", command="false"))
    site.tick()
    site.wait_for_runners()
    assert [one.path for one in web.requests] == ["/new"] and site.status().state.alerts == []


def test_a_test_alert_with_no_destination_links_to_settings(site, admin):
    site.tasks()
    admin.post("/test-alert")
    page = admin.get("/tools")
    assert 'href="/settings#alerts"' in page.text and "notify" not in text_of(page)


def test_the_notes_of_an_import_link_to_their_next_step(site, admin):
    site.tasks()
    crontab = "MAILTO=a@example.org\nMAILFROM=b@example.org\n* * * * * ./a\n0 3 * * * root ./b"
    page = admin.post("/import", text=crontab)
    for link in ("/settings#alerts", "/settings#timezone", "/settings#stay_awake", "#format"):
        assert f'href="{link}"' in page.text
    assert not re.search('--format|(set|of) "(notify|timezone|stay_awake)"', text_of(page))


def test_a_zone_is_picked_from_a_list(site, admin):
    site.tasks()
    for path in ("/settings", "/edit"):
        page = admin.get(path).text
        assert "list=zones" in page and '<option value="Europe/Berlin">' in page
    assert 'did you mean "Europe/Berlin"' in text_of(admin.post("/settings", timezone="Berlin"))


def test_settings_are_checked_merged_and_linked_to(site, admin):
    site.tasks(task("a"), stay_awake=6, budget="9s")
    assert re.search(r'"6m".*href="/settings"', html.unescape(admin.get("/").text))
    assert "not a time zone" in admin.post("/settings", timezone="Mars", site="Shop").text
    assert "someone else" in admin.post("/settings", budget="5s", seen_budget="1s").text.lower()
    admin.post("/settings", timezone="Asia/Tokyo", stay_awake="", budget="1s", seen_budget="1s")
    assert json.loads(site.path.read_text()) == {
        "timezone": "Asia/Tokyo",
        "budget": "9s",
        "tasks": [task("a")],
    }


def test_a_site_with_no_alerts_says_so_quietly(site, admin):
    site.tasks(task("a"))
    assert admin.get("/").text.count("No alerts are set up") == 1
    assert site.cli("check").stdout.count("no alerts are set up") == 1
    assert site.json("check") == {"problems": [], "warnings": []}


@pytest.mark.parametrize("to", ["a@example.org; jörg@example.org", "a@b"])
def test_an_address_that_apprise_misreads_is_refused(to):
    with pytest.raises(EditRefused, match=f"can't be sent to {to.split()[-1]}"):
        url_from_mail_fields(MAIL | {"to": to})


def test_a_mail_url_with_no_readable_address_is_an_error():
    [target] = delivery.destinations(["mailtos://a:b@example.org?to=a@bücher.example"], {})
    assert "can't read the address" in target.error


@pytest.mark.parametrize("character", "#?/@")
def test_a_password_that_needs_escaping_is_not_shown(character):
    login = f"me:Hunter2{character}x@example.org:587"
    [target] = delivery.destinations([f"smtp://{login}"], {})
    assert "mailtos://" in target.error and "Hunter2" not in target.error
    assert public_url(f"https://{login}/a") == "https://example.org:587/a"


def test_no_address_or_url_is_dropped_without_a_word():
    with pytest.raises(EditRefused, match="To: write"):
        url_from_mail_fields(MAIL | {"to": "a@example.org, bob.example.org"})
    with pytest.raises(EditRefused, match="one URL at a time"):
        readable("json://example.org/a json://example.org/b")
