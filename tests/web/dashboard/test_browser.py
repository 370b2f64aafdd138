"""The dashboard in Chromium, as an owner with no shell uses it."""

import re

import pytest

import webcron
from tests.support.clients import Owner, expect, tasks_in
from tests.support.harness import PASSWORD, Site, blocking_task, task, wait_until
from tests.support.webhooks import hook, titles


@pytest.mark.parametrize("owner", ["plain", "hosted"], indirect=True)
def test_a_task_from_adding_to_deleting(site, owner):
    page = owner.open()
    owner.press("Add a task")
    page.get_by_label("Name", exact=True).fill("café")
    page.get_by_role("textbox", name="Daily").fill("10:00")
    for day in ("Mon", "Fri"):
        page.get_by_role("checkbox", name=day).check()
    expect(page.locator("#preview")).to_contain_text("At 10:00 on Monday and Friday")
    page.get_by_role("textbox", name="Command").fill("echo '<b>hello</b>'; sleep 99")
    page.get_by_label("Timeout").fill("90s")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Run now").dblclick()
    expect(page.locator("#now pre")).to_have_text("<b>hello</b>")
    expect(page.locator("main")).not_to_contain_text("has not run yet")
    owner.press("Stop")
    expect(page.locator("h1 .badge")).to_have_text("Stopped")
    owner.press("Pause")
    owner.press("Edit")
    page.get_by_label("Name", exact=True).fill("tea")
    owner.press("Save")
    expect(page.locator("h1")).to_have_text("tea Paused")
    expect(page.locator(".attempts details")).to_have_count(1)
    owner.press("Delete")
    assert tasks_in(site)[0]["renamed_from"] == "café"
    owner.press("Delete")
    owner.open("/edit")
    page.get_by_label("Name", exact=True).fill("tea")
    page.get_by_role("radio", name="Once").check()
    page.get_by_role("textbox", name="Once").fill("2020-01-01")
    owner.sees("It runs at once")
    page.get_by_role("textbox", name="Command").fill("true")
    owner.press("Save")
    owner.sees("erase its history")
    owner.press("Save")
    owner.sees("Its date has passed")
    assert not site.status().tasks["tea"].position.paused and len(site.history()) <= 1


@pytest.mark.parametrize("owner", ["no script"], indirect=True)
def test_two_tabs_and_a_login_that_ends(site, owner):
    site.tasks(task("a"), task("b", after="a"))
    first, second = owner.open("/edit?name=a"), owner.new_tab()
    for name, label, text in (
        ("b", "Timeout", "5s"),
        ("a", "Timeout", "9s"),
        ("a", "Description", "theirs"),
    ):
        owner.open(f"/edit?name={name}", second).get_by_label(label).fill(text)
        owner.press("Save", second)
    first.get_by_label("Description").fill("mine")
    first.get_by_label("Name", exact=True).fill("c")
    owner.press("Save")
    owner.sees("The file now has: theirs")
    owner.press("Log out", second)
    owner.press("Save")
    expect(first.get_by_label("Description")).to_have_value("mine")
    first.get_by_label("Password").fill(PASSWORD)
    owner.press("Log in and continue")
    renamed = task("c", timeout="9s", description="mine", renamed_from="a")
    assert tasks_in(site) == [renamed, task("b", after="c", timeout="5s")]


def test_fixing_the_file_as_text_and_going_back(site, owner):
    good = '{\n"tasks": [\n  {"name": "a", "every": "1h", "command": "true"} // mine\n]}'
    site.path.write_text(good)
    site.tick()
    site.path.write_text(good.replace('"a",', '"a"'))
    page = owner.open()
    owner.press("Fix it")
    expect(page.locator("mark")).to_contain_text('3    {"name": "a" "every"')
    page.locator("#text").fill(good.replace("{\n", '{\n"timezone": "Berlin",\n'))
    owner.press("Save")
    expect(page.locator("mark")).to_contain_text('2  "timezone": "Berlin"')
    owner.page.once("dialog", lambda dialog: dialog.accept())
    owner.press("Load the last good file")
    owner.press("Save")
    assert site.path.read_text() == good and "previous" in owner.open("/file").content()


@pytest.mark.parametrize("owner", ["hosted"], indirect=True)
def test_import_test_alert_queue_backup_and_restore(site, owner, web, tmp_path):
    site.tasks(
        task("mail", on_demand=True, command="false"), notify=[hook(web), hook(web, "/?-code=403")]
    )
    webcron.enqueue("mail", {"to": "<i>x</i>"}, key="first", tasks=site.path)
    page = owner.open("/queue")
    owner.sees('{"to":"<i>x</i>"}')
    owner.press("Retry")
    wait_until(lambda: len(site.history()) == 2)
    site.wait_for_runners()
    with page.expect_download() as download:
        page.get_by_role("link", name="Backup").click()
    download.value.save_as(tmp_path / "backup.json")
    owner.open("/queue")
    owner.press("Cancel")
    owner.sees("Nothing is queued")
    owner.press("Tools")
    owner.press("Send a test")
    owner.sees(re.compile(r"entry 1: delivered.*entry 2: the service answered HTTP 403", re.S))
    owner.press("Import a crontab")
    page.get_by_label("Paste it").fill("0 3 * * * ./clean.sh\n@reboot x")
    owner.press("Preview")
    owner.sees("Line 2: left out")
    owner.press("Add 1 task")
    assert [one["name"] for one in tasks_in(site)] == ["mail", "clean"]
    site.tasks()
    owner.open("/tools").get_by_label("A backup").set_input_files(tmp_path / "backup.json")
    owner.press("Restore…")
    owner.sees("1 task added, 0 changed, 0 removed")
    assert tasks_in(site) == []
    owner.press("Restore")
    assert [one["name"] for one in tasks_in(site)] == ["mail"] and site.json("queue") == []


@pytest.mark.parametrize("owner", ["hosted", "no script"], indirect=True)
def test_a_secret_and_a_move_to_a_new_host(site, owner, web, postgres, tmp_path):
    def add_alerts(owner):
        owner.page.get_by_text("Add another service").click()
        owner.page.get_by_label("URL", exact=True).fill(hook(web))
        owner.press("Save this URL")

    def key_that_is_sent(site, owner):
        owner.open("/task?name=sync")
        owner.press("Run now")
        wait_until(lambda: site.lines("key"))
        site.wait_for_runners()
        key = (site.folder / "key").read_bytes().decode()
        (site.folder / "key").unlink()
        return key

    page = owner.open("/settings")
    page.get_by_label("Time zone").fill("Europe/Berlin")
    owner.press("Save")
    add_alerts(owner)
    owner.open("/edit")
    page.get_by_label("Name", exact=True).fill("sync")
    page.get_by_role("textbox", name="Daily").fill("10:00")
    page.get_by_role("textbox", name="Command").fill('printf %s "$KEY" > key')
    page.locator("details:has(#env) summary").click()
    page.get_by_label("Environment").fill('{"KEY": "${API_KEY}"}')
    owner.press("Save")
    for key in ("the first key", " ${HOME} 'one' \"two\" \\n\n#é\\"):
        owner.open("/settings")
        owner.set_secret("API_KEY", key)
        assert key_that_is_sent(site, owner) == key
    with page.expect_download() as download:
        page.get_by_role("link", name="Backup").click()

    with Site(tmp_path / "new") as new:
        new.set(WEBCRON_EDIT="on", WEBCRON_STORE=postgres.new_database())
        new.tasks()
        moved = Owner(owner.context, (server := new.gunicorn()).url)
        moved.open("/tools").get_by_label("A backup").set_input_files(download.value.path())
        moved.press("Restore…")
        moved.press("Restore")
        moved.press("Set up secrets")
        moved.set_secret("API_KEY", "the third key")
        moved.open("/")
        moved.press("Set up alerts")
        add_alerts(moved)
        assert key_that_is_sent(new, moved) == "the third key"
        page = moved.open("/edit")
        page.get_by_label("Name", exact=True).fill("fails")
        page.get_by_role("radio", name="Every").check()
        page.get_by_role("textbox", name="Every").fill("1h")
        page.get_by_role("textbox", name="Command").fill("false")
        moved.press("Save")
        server.tick()
        assert wait_until(lambda: titles(web)) == ["fails failed"] and moved.errors == []


def test_the_overview_refreshes_and_agrees_with_its_rows(site, owner):
    noisy = "seq 3000; printf '\\033[1;31mno space left\\033[0m\\n'; false"
    site.tasks(task("café", daily="4:00", command=noisy), blocking_task("long"))
    site.tick(wait=0)
    site.task_pid()
    page = owner.open("/task?name=café")
    owner.press("Run now")
    owner.sees("it starts when long has ended")
    overview = owner.open("/?q=CAFE", owner.new_tab())
    expect(overview.locator("h1")).to_have_text("It is working")
    site.write("go", "")
    expect(overview.locator("h1")).to_contain_text("1 task failed")
    expect(overview.locator("tbody tr")).to_contain_text("exit status 1 (last line: no space left)")
    page.bring_to_front()
    expect(page.locator("pre")).to_contain_text("3000\nno space left")
    box, text = page.locator(".output").bounding_box(), page.locator("pre").bounding_box()
    assert text["y"] + text["height"] == pytest.approx(box["y"] + box["height"], abs=2)
    page.set_viewport_size({"width": 375, "height": 700})
    for path in ("/", "/task?name=café", "/edit?name=café", "/file", "/tools", "/import", "/queue"):
        owner.open(path)
        heights = [
            one.bounding_box()["height"] for one in page.locator("a:visible, button:visible").all()
        ]
        assert (
            min(heights) >= 44 and page.evaluate("document.documentElement.scrollWidth") <= 375
        ), path
    owner.open("/task?name=café")
    totals = page.locator(".month .failed span")
    expect(totals).to_have_css("opacity", "0")
    page.locator(".month .failed").click()
    page.mouse.move(0, 0)
    expect(totals).to_have_css("opacity", "1")
    expect(totals).to_contain_text("1 failed")


def test_a_fields_error_goes_when_it_is_retyped(site, owner):
    site.tasks(task("a", daily="10:00"))
    page = owner.open()
    page.goto(f"{owner.url}/edit?name=a")
    (field := page.get_by_role("textbox", name="Daily")).fill("25:00")
    page.keyboard.press("Enter")
    expect(page.locator("#daily-help")).to_contain_text("is not a time of day")
    field.fill("23:00")
    expect(page.locator("#daily-help")).to_have_class("quiet")
    assert field.get_attribute("aria-invalid") is None
