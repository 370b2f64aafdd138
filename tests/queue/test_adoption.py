"""A queued run finds its task, whatever has become of the task's id."""

import pytest

import webcron
from tests.support.harness import Site
from tests.support.queues import job, queued


def rename_before_any_hit(site):
    site.tasks(job("a"))
    webcron.enqueue("a", [1], key="k", tasks=site.path)
    site.tasks(job("b", renamed_from="a"))


def say_renamed_afterwards(site):
    site.tasks(job("a"))
    site.tick()
    site.tasks(job("b"))
    webcron.enqueue("b", [1], key="k", tasks=site.path)
    site.tasks(job("b", renamed_from="a"))


def say_renamed_after_the_new_name_has_run(site):
    site.tasks(job("a"))
    site.tick()
    webcron.enqueue("a", [1], key="k", tasks=site.path)
    site.tasks(job("b", command="true"))
    site.cli("run", "b")
    site.tasks(job("b", renamed_from="a"))


def restore_under_a_worker(site):
    with Site(site.folder.with_name("other")) as other:
        for entry in (job("a"), job("b", renamed_from="a")):
            other.tasks(entry)
            other.tick()
        other.cli("backup", site.folder / "copy.json")
    site.tasks(job("b"))
    site.tick()
    assert webcron.get_result("k", name="b", tasks=site.path) is None  # Caches the old ids.
    site.cli("restore", "copy.json")
    webcron.enqueue("b", [1], key="k", tasks=site.path)


@pytest.mark.parametrize(
    "story",
    [
        rename_before_any_hit,
        say_renamed_afterwards,
        say_renamed_after_the_new_name_has_run,
        restore_under_a_worker,
    ],
)
def test_a_run_with_an_unknown_id_goes_to_the_task_of_its_name(waiting_site, story):
    story(site := waiting_site)
    assert webcron.get_result("k", name="b", tasks=site.path).task == "b"
    assert [run["task"] for run in site.json("queue", "--task", "b")] == ["b"]
    status = site.status()
    assert status.next_run(status.tasks["b"]) and not status.warnings()
    assert site.outcomes() == [("b", "ok")] and site.lines() == ["b [1]"]
    assert webcron.get_result("k", name="b", tasks=site.path).state == "done"


def test_the_newer_run_with_a_key_wins(waiting_site):
    rename_before_any_hit(site := waiting_site)
    for key in ("k", "other"):
        webcron.enqueue("b", [2], key=key, tasks=site.path)
    assert webcron.cancel("other", name="b", tasks=site.path)
    assert site.outcomes() == [("b", "ok")] and site.lines() == ["b [2]"] and queued(site) == []
