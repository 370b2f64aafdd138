"""Tasks that run "after" another, on real processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import webcron
from tests.support.harness import blocking_task, task, wait_until
from tests.support.webhooks import bodies, hook
from webcron.manage import manual

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("background", ["on", "off"])
def test_a_chain_needs_one_hit_also_across_lanes(site, background):
    site.set(WEBCRON_BACKGROUND=background)
    note = "echo $WEBCRON_TASK $WEBCRON_SLOT >> ran"
    links = {
        "dump": {"once": "2020-01-01"},
        "zip": {"after": "dump"},
        "send": {"after": "zip", "lane": "b"},
    }
    site.tasks(
        *(task(name, command=note, timeout=5, **keys) for name, keys in reversed(links.items()))
    )
    assert [run.task for run in site.tick(25).runs] == list(links)
    assert site.lines() == [f"{name} 2020-01-01T00:00:00+00:00" for name in links]
    site.tasks(*(task(name, **keys) for name, keys in links.items()), task("unrelated"))
    site.cli("run", "dump")
    assert site.lines()[3:] == list(links)


def test_a_follower_that_finds_its_lane_busy_runs_when_it_is_free_and_is_no_hit(any_site):
    site, outlast_leader = any_site, "until [ -e go ]; do sleep 0.05; done; sleep 2"
    site.tasks(
        task("leader", every="1s", command="echo leader >> ran; sleep 1.2; touch go"),
        task("long", lane="b", every="1s", command=f"echo long >> ran; {outlast_leader}"),
        task("follower", lane="b", after="leader"),
        budget=2.5,
    )
    site.tick(wait=0)
    wait_until(lambda: "follower" in site.lines())
    site.wait_for_runners()
    assert sorted(site.lines()) == ["follower", "leader", "long"]


def test_a_task_that_is_renamed_while_it_runs_ends_well_and_starts_its_follower(site):
    site.tasks(blocking_task("old"), task("next", after="old"), budget=60)
    site.tick(wait=0)
    site.task_pid()
    site.tasks(blocking_task("new", renamed_from="old"), task("next", after="new"), budget=60)
    site.tick()
    site.write("go", "")
    site.wait_for_runners()
    assert [e.outcome for e in site.history("new")] == ["ok"] and site.lines() == ["next"]


WRITES = "echo half > file; sleep 0.05; echo $WEBCRON_SLOT > file"
READS = "sleep 0.05; echo $WEBCRON_SLOT $(cat file) >> ran"


@pytest.mark.parametrize("follower", [{}, {"catch_up": 7}, {"lane": "b"}])
def test_each_missed_slot_goes_through_the_whole_chain(any_site, follower):
    site = any_site
    site.tasks(
        task("export", cron="@yearly", catch_up=5, command=WRITES),
        task("pack", after="export", command=READS, **follower),
    )
    site.tick()
    site.set_position("export", next_slot=946684800.0, schedule_since=0)
    assert [run["task"] for run in site.json("tick")["runs"]] == ["export", "pack"] * 5
    pairs = [line.split() for line in site.lines()]
    assert len({slot for slot, _ in pairs}) == 5 and all(slot == seen for slot, seen in pairs)


@pytest.mark.parametrize("how", ["schedule", "hand", "queue"])
def test_a_retry_never_sees_what_a_later_run_of_its_leader_left(site, web, how):
    site.tasks(
        task("export", command="echo half > file; test ! -e broken && echo whole > file"),
        task("upload", after="export", command="test -e broken && cat file >> ran", retries=1),
        notify=hook(web),
    )
    assert site.outcomes() == [("export", "ok"), ("upload", "failed")]
    site.write("broken", "")
    if how == "schedule":
        site.make_due("export")
        site.tick()
    else:
        site.cli("run" if how == "hand" else "enqueue", "export", code=int(how == "hand"))
    wait_until(lambda: any("upload failed" in body for body in bodies(web)))
    status = site.status()
    assert status.next_run(status.tasks["upload"]) is None and not site.lines()
    assert any('"export" started again' in problem for problem in status.problems())


def test_a_chain_goes_on_past_the_budget(site):
    site.tasks(
        task("a"), task("other"), task("b", after="a"), task("c", after="b", lane="c"), budget=0.001
    )
    assert site.json("tick")["pending"] == 1 and site.lines() == ["a", "b", "c"]


@pytest.mark.parametrize("how", ["schedule", "hand", "queue"])
def test_a_leader_waits_for_its_running_follower_and_then_needs_no_hit(site, how):
    site.tasks(task("export"), blocking_task("upload", after="export", lane="b"))
    site.tick(wait=0)
    site.task_pid()
    if how == "schedule":
        site.make_due("export")
        assert site.tick().status == "busy"
    elif how == "hand":
        assert not manual.request_run(site.settings, "export", manual.Request(), 25).runs
    else:
        webcron.enqueue("export", tasks=site.path)
    site.write("go", "")
    wait_until(lambda: len(site.history("export")) == 2)
    upload = site.history("upload")[-1]
    assert site.history("export")[0].started >= upload.started + upload.seconds - 0.002


def test_tick_waits_for_a_follower_that_another_pass_takes(site):
    others = [blocking_task("long", lane="b"), task("upload", after="export", lane="b")]
    site.tasks(*others, task("export", once="2100-01-01", command="touch exported"))
    site.tick(wait=0)
    site.task_pid()
    site.make_due("export")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.json, "tick")
        wait_until(lambda: site.history("export"))
        site.write("go", "")
        assert [run["task"] for run in reply.result()["runs"]] == ["export", "upload"]


def test_a_followers_long_queue_gives_way_to_its_leader_in_another_lane(site):
    site.tasks(task("a", once="2100-01-01"), task("b", after="a", lane="b", command="sleep 0.2"))
    site.set(WEBCRON_BACKGROUND="off")
    for _ in range(100):
        webcron.enqueue("b", tasks=site.path)
    site.set(WEBCRON_BACKGROUND="on")
    site.tick(wait=0)
    wait_until(lambda: site.history("b"))
    site.make_due("a")
    site.tick(wait=0)
    wait_until(site.lines)
    assert len(site.json("queue")) > 50


def test_a_follower_whose_gap_is_over_goes_before_a_manual_run_of_its_leader(site):
    site.tasks(task("a"), task("b", after="a", min_gap="1h"))
    site.tick()
    site.cli("run", "a")
    site.tasks(task("a"), task("b", after="a"))
    site.cli("run", "a")
    assert site.lines() == [*"ababab"]


def test_a_command_does_not_wait_for_a_retry(site):
    tasks = [
        task("a"),
        task("b", after="a", catch_up=3),
        task("c", after="b", command="false", retries=1),
    ]
    site.tasks(*tasks)
    site.cli("tick", code=1)
    site.cli("run", "a", timeout=20)
    assert '"c" has to end first' in site.cli("run", "b", code=1).stderr


def test_a_slot_that_a_follower_loses_to_its_leaders_queued_run_is_recorded(site):
    site.tasks(task("a"), task("b", after="a", min_gap="1h"))
    site.tick()
    site.cli("run", "a")
    site.cli("enqueue", "a")
    wait_until(lambda: len(site.json("history", "b")) == 2)
    entry = site.json("history", "b")[0]
    assert entry["outcome"] == "skipped" and 'a queued run of "a"' in entry["message"]
