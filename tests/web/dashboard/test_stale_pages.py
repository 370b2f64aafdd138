"""A form acts on the task that it was opened for, whatever has that name by now."""

import pytest

from tests.support.clients import hidden_fields, tasks_in
from tests.support.harness import task

RENAMED = task("t1", on_demand=True, renamed_from="t")
NEW = task("t", on_demand=True)


def rename_and_reuse_the_name(site, renamed=RENAMED):
    site.tasks(renamed)
    site.cli("resume", "t1")  # Stores the rename.
    site.tasks(renamed, NEW)


@pytest.fixture(autouse=True)
def stored_task(site, admin):
    site.tasks(NEW)
    admin.post("/resume", name="t")


@pytest.mark.parametrize("sends_id", [True, False])
def test_the_form_of_a_deleted_task_leaves_its_namesake_alone(site, admin, sends_id):
    admin.edit(NEW, name="t1")
    admin.edit({}, name="t", schedule="on_demand", command="true")
    form = admin.open_form(name="t") | {"description": "typed"}
    form |= {"id": hidden_fields(admin.get("/edit", name="t"))["id"]} if sends_id else {}
    admin.post("/delete", **hidden_fields(admin.get("/delete", name="t")))
    reply = admin.post("/edit", {"name": "t"}, **form)
    assert reply.status_code == 409 and "deleted from the file meanwhile" in reply.text
    assert tasks_in(site) == [RENAMED]


def test_an_edit_follows_a_rename(site, admin):
    form = admin.open_form(name="t") | hidden_fields(admin.get("/edit", name="t"))
    rename_and_reuse_the_name(site)
    admin.post("/edit", {"name": "t"}, **form | {"description": "typed"})
    assert tasks_in(site) == [RENAMED | {"description": "typed"}, NEW]


def test_a_delete_asks_again_about_the_renamed_task(site, admin):
    form = hidden_fields(admin.get("/delete", name="t"))
    rename_and_reuse_the_name(site)
    question = admin.post("/delete", **form)
    assert question.status_code == 409 and "Delete t1?" in question.text
    admin.post("/delete", **hidden_fields(question))
    assert tasks_in(site) == [NEW]


def test_buttons_follow_a_rename(site, admin):
    page = admin.get("/task", name="t")
    rename_and_reuse_the_name(site)
    admin.post("/run", **hidden_fields(page, "/run"))
    site.wait_for_runners()
    admin.post("/pause", **(form := hidden_fields(page, "/pause")))
    paused = {name: one.position.paused for name, one in site.status().tasks.items()}
    assert site.lines() == ["t1"] and paused == {"t1": True, "t": False}
    for path in ("/resume", "/withdraw", "/stop", "/undelete"):
        assert admin.post(path, **form).location == "/task?name=t1"


def test_purge_spares_a_deleted_task_that_has_the_old_name(site, admin):
    site.tasks()
    form = hidden_fields(admin.get("/task", name="t"), "/purge")
    rename_and_reuse_the_name(site)
    admin.post("/delete", **hidden_fields(admin.get("/delete", name="t")))
    assert admin.post("/purge", **form).status_code == 404
    assert site.status().state.tasks["t"].is_removed


@pytest.mark.parametrize("tasks", [[], [NEW]])
def test_the_pages_of_a_purged_task_do_nothing_and_say_so(site, admin, tasks):
    form = admin.open_form(name="t") | hidden_fields(admin.get("/edit", name="t"))
    admin.post("/delete", **(delete := hidden_fields(admin.get("/delete", name="t"))))
    admin.post("/purge", **(button := hidden_fields(admin.get("/task", name="t"), "/purge")))
    site.tasks(*tasks)
    paths = ("/undelete", "/purge", "/run", "/stop", "/withdraw", "/pause", "/resume")
    replies = [admin.post(path, **button) for path in paths]
    replies += [admin.get(path, **button) for path in ("/task", "/edit", "/delete")]
    replies.append(admin.post("/pauses", **button, pause="chosen", **{"row-0": "on"}))
    for reply in [*replies, admin.post("/delete", **delete)]:
        assert reply.status_code == 404 and "is gone for good" in reply.text
        assert ("Another task has its name" in reply.text) == bool(tasks)
    reply = admin.post("/edit", {"name": "t"}, **form | {"description": "typed"})
    assert ("Another task has this name" if tasks else "deleted from the file") in reply.text
    assert tasks_in(site) == tasks and not site.history()


def test_undelete_follows_a_leader_that_was_renamed_meanwhile(site, admin):
    site.tasks(NEW, task("step", after="t"))
    admin.post("/delete", **hidden_fields(admin.get("/delete", name="step")))
    site.tasks(RENAMED)
    admin.post("/undelete", **hidden_fields(admin.get("/task", name="step"), "/undelete"))
    assert tasks_in(site) == [RENAMED, task("step", after="t1")]


def test_undelete_claims_nothing_if_the_name_is_in_the_file_again(site, admin):
    site.tasks()
    button = hidden_fields(admin.get("/task", name="t"), "/undelete")
    site.tasks(task("t"))
    admin.post("/undelete", **button)
    assert "of this name already" in admin.get("/").text and tasks_in(site) == [task("t")]


@pytest.mark.parametrize(
    ("saved", "edited"),
    [
        ({"command": "other"}, "command"),
        ({"timeout": "5s"}, "timeout"),
        ({"schedule": "every", "every": "1h"}, "schedule"),
    ],
)
def test_a_field_that_is_set_back_in_an_old_form_gets_a_question(site, admin, saved, edited):
    form = admin.open_form(name="t")
    admin.post("/edit", {"name": "t"}, **form | saved)
    question = admin.post("/edit", {"name": "t"}, **form, edited=edited)
    assert question.status_code == 409 and tasks_in(site) != [NEW]
    admin.post("/edit", {"name": "t"}, **form | hidden_fields(question))
    assert tasks_in(site) == [NEW]
