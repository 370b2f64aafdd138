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


def test_an_unknown_id_leaves_it_to_the_name(site, admin):
    admin.post("/pause", name="t", id="never stored")
    assert site.status().tasks["t"].position.paused
