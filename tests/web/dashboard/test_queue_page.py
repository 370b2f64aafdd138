"""Searching the queue, and cancelling all that a search finds."""

import re

import pytest
from msgspec.structs import replace

import webcron
from tests.support.clients import DashboardClient, hidden_fields, text_of
from tests.support.harness import TOKEN, task, wait_until
from tests.support.queues import job, queued
from webcron.queue.api import AppQueue


def test_a_search_finds_part_of_a_key_an_argument_or_a_function(any_site):
    any_site.tasks(job(call="json:dumps"))
    runs = {
        "mail-251": {"to": "Zoë@example.org"},
        "100%_!": {"path": 'C:\\a "b"'},
        "large": {"body": "x" * 20_000 + "needle"},
    }
    for key, args in runs.items():
        webcron.enqueue("job", args, key=key, after=3600, tasks=any_site.path)
    queue = AppQueue.of(any_site.path)
    queue.add(replace(queue.new_run("job", {}, 3600, None, "call", 0), label="shop.send_invoice"))
    admin = DashboardClient(any_site).log_in()
    for wanted, texts in {
        "1": ["251", "MAIL-", "zoë@", " 251 ", '"to":"Zo'],
        "2": ["%", "%_!", "C:\\a", '"b"'],
        "3": ["needle"],
        "4": ["send_invoice"],
        "": ["m_il", "' OR 1=1 --", ":key", "a\0b"],
    }.items():
        for text in texts:
            page = admin.get("/queue", q=text)
            assert page.status_code == 200 and "x" * 100 not in page.text
            assert re.findall(r'id="run-(\d+)', page.text) == list(wanted), text
    assert admin.get("/queue", q="x" * 501).status_code == 400


def test_a_search_ignores_the_case_of_any_letter(site, admin):
    site.tasks(job())
    webcron.enqueue("job", {"to": "Émile"}, key="the-key", after=3600, tasks=site.path)
    assert "the-key" in admin.get("/queue", q="émile").text


def test_neither_a_search_nor_a_notice_shows_a_secret(site, admin):
    site.tasks(job())
    webcron.enqueue("job", {"link": "x" * 180 + TOKEN}, key="a", after=3600, tasks=site.path)
    page = admin.get("/queue", q="link")
    admin.post("/queue/cancel", **hidden_fields(page, "/queue/cancel"))
    notice = text_of(admin.get("/queue"))
    assert '{"link":"xxx' in notice and TOKEN[:6] not in page.text + notice


@pytest.mark.parametrize(
    ("kept", "warnings"),
    [
        (6, []),
        (5, ["drops 1 older run"]),
        (3, ["only 3. 2 runs will be gone for good", "drops 1 older run"]),
    ],
)
def test_cancel_all_first_says_what_undo_cannot_put_back(site, admin, monkeypatch, kept, warnings):
    for module in ("queue.table", "web.dashboard.queue"):
        monkeypatch.setattr(f"webcron.{module}.MAX_CLOSED", kept)
    site.tasks(job())
    for key in "abcdef":
        webcron.enqueue("job", key=key, after=3600, tasks=site.path)
    webcron.cancel("a", tasks=site.path)
    question = admin.get("/queue/cancel")
    text = text_of(question)
    assert "Cancel 5 runs?" in text and len(queued(site)) == 5
    assert text.count("for good") == len(warnings) and all(one in text for one in warnings)
    webcron.enqueue("job", key="later", after=3600, tasks=site.path)
    admin.post("/queue/cancel", **hidden_fields(question))
    assert queued(site) == [("later", "waiting")]
    admin.post("/queue/undo", **hidden_fields(admin.get("/queue"), "/queue/undo"))
    assert len(queued(site)) == 1 + min(kept, 5)


def pages_with_the_tab(admin):
    return [path for path in ("/", "/tools") if ">Queue</a>" in admin.get(path).text]


def test_the_tab_appears_with_a_task_on_demand(site, admin):
    site.tasks(task("a"))
    assert pages_with_the_tab(admin) == []
    site.tasks(task("a", on_demand=True))
    assert pages_with_the_tab(admin) == ["/", "/tools"]
    assert ">Queue</a>" in DashboardClient(site).log_in().get("/tools").text


def test_the_tab_appears_with_a_queued_run_and_stays_when_that_is_done(site, admin):
    site.tasks(task("a", cron="0 0 29 2 *"))
    site.tick()
    assert pages_with_the_tab(admin) == []
    webcron.enqueue("a", tasks=site.path)
    assert pages_with_the_tab(admin) == ["/", "/tools"]
    site.tick()
    wait_until(lambda: site.status().state.queue.size == 0)
    assert pages_with_the_tab(admin) == ["/", "/tools"]
