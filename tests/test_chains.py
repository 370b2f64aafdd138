"""Tasks that run "after" another, on real processes."""

import pytest

from tests.harness import blocking_task, task, wait_until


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
