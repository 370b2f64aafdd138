"""Arguments and values: exact in the store, masked where shown, and loaded only when needed."""

import json

import pytest
from msgspec.structs import replace

import webcron
from tests.support.queues import job, queued
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.outcomes import history_entry
from webcron.queue import rules as queue_rules
from webcron.queue.models import LEFT_OUT, QueuedRun
from webcron.queue.table import RunFilter

ECHO = """import subprocess
def job(text):
    subprocess.run(["true"], check=True)
    return text"""


def row(key, size=2, **fields):
    return QueuedRun(0, key, "job", json.dumps("x" * (size - 2)), 1, 1, 1, **fields)


def test_a_megabyte_goes_there_and_back_and_stays_in_its_row(waiting_site):
    site, text = waiting_site, "é" * (2**19 - 6)
    site.write("jobs.py", ECHO)
    site.tasks(job(call="jobs:job"))
    key = webcron.enqueue("job", {"text": text}, tasks=site.path)
    assert [run.args for [run] in site.status().state.queue.waiting.values()] == [LEFT_OUT]
    assert site.json("queue")[0]["args"] == {"text": text}
    assert site.outcomes() == [("job", "ok")] and len(str(site.history())) < 1000
    result = webcron.get_result(key, tasks=site.path)
    assert (result.args, result.value) == ({"text": text}, text)
    with site.store() as store:
        queue = store.open_queue()
        [listed], [whole] = queue.page(RunFilter(()), 0, 10), queue
        assert (listed.args, listed.value) == (LEFT_OUT, LEFT_OUT)
        queue.merge([whole])
        assert json.loads(queue.newest(RunFilter(())).value) == text
        assert queue.bytes() == 2**20 - 1 + 2**20 - 10


@pytest.mark.parametrize(("is_recorded", "state"), [(True, "done"), (False, "failed")])
def test_a_saved_value_counts_only_if_the_dead_runner_had_recorded_it(site, is_recorded, state):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(job())
    site.tick()
    key, task = webcron.enqueue("job", tasks=site.path), site.status().tasks["job"].task
    with site.store() as store:
        [seen] = queue = store.open_queue()
        run = queue.claim(seen, queue_rules.claimed(seen, task, "t", seen.due, PassRules()))
        queue.save_value(run, '"exact"')
        if is_recorded:
            result = AttemptResult("ok", value=LEFT_OUT)
            store.add_history(history_entry(run.task, run.running_attempt, result, run))
    site.tick()
    result = webcron.get_result(key, tasks=site.path)
    assert (result.state, result.value) == (state, "exact" if is_recorded else None)


def test_finished_runs_make_room_and_then_enqueue_refuses(waiting_site, monkeypatch):
    site = waiting_site
    site.tasks(job())
    monkeypatch.setattr("webcron.queue.health.MAX_BYTES", 1000)

    def add(key, size):
        webcron.enqueue("job", "x" * (size - 2), key=key, tasks=site.path)

    def kept():
        return "".join(key for key in "abcde" if webcron.get_result(key, tasks=site.path))

    for key in "abc":
        add(key, 300)
    assert webcron.cancel("b", tasks=site.path) and webcron.cancel("a", tasks=site.path)
    add("d", 300)
    assert kept() == "acd"
    with pytest.raises(ValueError, match=r"full.*MB in all"):
        add("e", 401)
    assert kept() == "acd"
    add("d", 700)
    add("d", 700)
    assert kept() == "cd" and queued(site) == [("c", "waiting"), ("d", "waiting")]


def test_each_way_into_the_queue_gives_a_greater_serial(any_site):
    any_site.tasks(job())
    any_site.tick()
    with any_site.store() as store:
        queue, waiting = store.open_queue(), RunFilter(["waiting"])
        for before, change in (
            (lambda: None, lambda: queue.add(row("a"))),
            (lambda: None, lambda: queue.add(row("a"))),
            (lambda: queue.cancel(waiting, 2, "mark"), lambda: queue.uncancel("mark")),
            (lambda: queue.delete_task("job"), lambda: queue.add(row("a"))),
            (lambda: queue.delete_task("job"), lambda: queue.merge([row("a")])),
            (
                lambda: queue.merge([replace(row("a"), state="failed", failed_at=1)]),
                lambda: queue.retry(RunFilter(), 3),
            ),
        ):
            before()
            last = queue.last_serial()
            change()
            assert last < queue.newest(waiting).serial <= queue.last_serial()


def test_a_secret_is_masked_wherever_a_run_is_shown(site, admin):
    site.set(WEBCRON_BACKGROUND="off", KEY="1234567890")
    site.write("jobs.py", ECHO)
    site.tasks(job(call="jobs:job", env={"K": "${KEY}"}))
    key = webcron.enqueue("job", {"text": "key 1234567890"}, tasks=site.path)
    shown = [str(site.json("queue")), site.cli("queue").stdout]
    site.tick()
    shown += [admin.get("/queue", state="done").text, admin.get("/task", name="job").text]
    assert all("key ***" in text and "1234567890" not in text for text in shown)
    assert webcron.get_result(key, tasks=site.path).value == "key 1234567890"


def test_the_page_says_when_a_backup_is_too_large_for_the_browser(site, admin, monkeypatch):
    site.tasks(job())
    site.tick()
    monkeypatch.setattr("webcron.web.dashboard.tools.MAX_BACKUP_SIZE", 2**20)
    assert "too large to restore" not in admin.get("/tools").text
    for key, verb in (("a", "may be"), ("b", "is")):
        with site.store() as store:
            store.open_queue().add(row(key, 600_000))
        assert f"it {verb} too large to restore" in admin.get("/tools").text
