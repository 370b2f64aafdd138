"""Secrets in Settings, and the links that lead there."""

import json
import re

import pytest

import webcron
from tests.support.clients import DashboardClient, text_of
from tests.support.harness import task
from webcron.manage.secrets import names_used_by

LINK = 'href="/settings#secrets"'
VALUE = " ${HOME} 'one' \"two\" \\n\n#é\\"
NEEDY = task("needy", env={"K": "${API_KEY}"}, command='printf %s "$K" > got; echo "$K"')


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"url": "${A}/$${NO}", "headers": {"x": "${B}"}, "body": ["${A}"]}, ["A", "B"]),
        ({"args": {"a": "${low}"}, "notify": "${N}", "description": "${NO}"}, ["low", "N"]),
        ({"command": "x ${A} $B $HOME $WEBCRON_TASK; C=1; x $C $f"}, ["A", "B"]),
        ({"command": "x $OWN", "env": {"OWN": "${A}"}}, ["A"]),
    ],
)
def test_the_names_that_a_task_needs(entry, names):
    assert names_used_by(entry) == names


def test_a_secret_is_set_used_and_removed(site, admin):
    site.tasks(NEEDY, task("other", enabled=False, url="${API_KEY}"))
    before = site.lines(".env")
    assert "API_KEY Not set · needed by needy, other" in text_of(admin.get("/settings"))
    for value in ("the first", VALUE.replace("\n", "\r\n")):
        assert admin.post("/settings/secrets", name="API_KEY", value=value).status_code == 302
    site.tick()
    assert (site.folder / "got").read_bytes() == VALUE.encode()
    assert "API_KEY Set ·" in text_of(admin.get("/settings"))
    for page in (admin.get("/"), admin.get("/settings"), admin.get("/task", name="needy")):
        assert "'one'" not in text_of(page) and LINK not in page.text
    admin.post("/settings/secrets", name="API_KEY", remove="")
    assert site.lines(".env") == before


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("WEBCRON_TOKEN", "hidden", "own settings"),
        ("WEBCRON_EDIT", "hidden", "doesn't use"),
        ("A=1\nAPI_KEY", "hidden", "doesn't use"),
        ("HOSTS", "hidden", "host's environment sets it"),
        ("API_KEY", "", "Type the value"),
        ("API_KEY", "hidden\0", "NUL"),
    ],
)
def test_what_cannot_be_saved_says_why(site, admin, monkeypatch, name, value, why):
    monkeypatch.setenv("HOSTS", "hidden")
    site.tasks(NEEDY, task("b", url="${HOSTS}${WEBCRON_TOKEN}"))
    before, reply = site.lines(".env"), admin.post("/settings/secrets", name=name, value=value)
    assert reply.status_code == 422 and why in text_of(reply) and site.lines(".env") == before
    page = admin.get("/settings")
    assert (
        "HOSTS Set by the host's environment" in text_of(page) and page.text.count("<textarea") == 1
    )
    assert "hidden" not in text_of(reply)


def test_with_editing_off_nothing_is_saved_or_linked(site):
    site.tasks(NEEDY)
    viewer = DashboardClient(site).log_in()
    assert viewer.post("/settings/secrets", name="API_KEY", value="x").status_code == 403
    assert "is not set" in viewer.get("/").text and LINK not in viewer.get("/").text


@pytest.mark.slow
def test_each_message_that_one_is_not_set_links_there(site, admin):
    site.tasks(NEEDY, task("q", on_demand=True, url="${API_KEY}"), notify="${ALERTS}")
    webcron.enqueue("q", tasks=site.path)
    site.tick()
    site.wait_for_runners()
    admin.post("/test-alert")
    for page in (
        *map(admin.get, ("/tools", "/", "/queue", "/settings")),
        admin.get("/task", name="needy"),
    ):
        after_each = page.text.split("is not set")[1:]
        assert after_each and all(LINK in text for text in after_each), page.request.path


def test_an_import_links_to_the_secrets_that_it_needs(site, admin):
    site.tasks()
    text = json.dumps({"crons": [{"path": "/a", "schedule": "0 3 * * *"}]})
    form = {"text": text, "format": "vercel", "base": "http://127.0.0.1"}
    preview = admin.post("/import", **form).text
    assert LINK in preview
    admin.post("/import", **form, add=re.search(r'name="add" value="(\w+)"', preview)[1])
    assert "${CRON_SECRET} is not set. Set it" in text_of(admin.get("/"))
