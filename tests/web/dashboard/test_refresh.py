"""In Chromium, on pages that change while a person uses them."""

import json
import re

import webcron
from tests.support.clients import expect, tasks_in
from tests.support.harness import blocking_task, task, wait_until
from tests.support.webhooks import hook


def refresh(page):
    page.evaluate("refresh()")


def keys(site):
    return [run["key"] for run in site.json("queue")]


def test_cancel_hits_only_the_run_that_was_pointed_at(site, owner):
    site.tasks(task("q", on_demand=True))
    for key in "abcde":
        webcron.enqueue("q", key=key, after=3600, tasks=site.path)
    page = owner.open("/queue")
    page.locator("#run-2 button").hover()
    place = page.locator("#run-2 button").bounding_box()
    webcron.cancel("a", tasks=site.path)
    refresh(page)
    assert page.locator("#run-1").count() == 0
    assert abs(page.locator("#run-2 button").bounding_box()["y"] - place["y"]) < 1
    with page.expect_navigation():
        page.mouse.down()
        page.mouse.up()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    owner.sees('Cancelled the run "b" of "q"')
    assert keys(site) == ["c", "d", "e"]
    owner.press("Undo")
    page.locator("#run-3 button").focus()
    webcron.cancel("c", tasks=site.path)
    refresh(page)
    page.keyboard.press("Enter")
    owner.sees('Nothing was cancelled: the run "c"')
    assert keys(site) == ["b", "d", "e"]


def test_cancel_works_on_a_run_that_has_moved_to_an_earlier_page(site, owner):
    site.tasks(task("q", on_demand=True))
    for number in range(53):
        webcron.enqueue("q", {"order": number}, key=f"k{number}", after=3600, tasks=site.path)
    page = owner.open("/queue?page=2")
    page.locator("#run-51 button").hover()
    webcron.cancel("k0", tasks=site.path)
    refresh(page)
    page.mouse.down()
    page.mouse.up()
    owner.sees('Cancelled the run "k50" of "q" with {"order":50}')
    assert "k50" not in keys(site)
    page.get_by_role("searchbox").fill("K5")
    owner.press("Find")
    owner.press("Cancel all 3…")
    assert len(keys(site)) == 51
    owner.press("Cancel 3 runs")
    assert len(keys(site)) == 48


def test_an_edit_can_be_taken_back_after_save_and_back(site, owner):
    site.tasks(first := task("a", daily="02:40"))
    field = owner.open("/edit?name=a").get_by_role("textbox", name="Daily")
    field.fill("03:00")
    owner.press("Save")
    owner.go_back()
    expect(field).to_have_value("03:00")
    field.fill("02:40")
    owner.press("Save")
    owner.sees("The file now has: 03:00")
    owner.press("Save")
    assert tasks_in(site) == [first]


def test_a_page_never_turns_into_that_of_a_namesake(site, owner):
    site.tasks(task("t"))
    site.tick()
    page = owner.open("/task?name=t")
    site.tasks(renamed := task("t1", renamed_from="t"))
    site.tick()
    site.tasks(renamed, task("t"))
    refresh(page)
    expect(page.locator("h1")).to_contain_text("t1")
    owner.press("Delete")
    owner.press("Delete")
    site.tasks(task("t"))
    other = owner.open("/task?name=t1", owner.new_tab())
    other.get_by_text("Purge…").click()
    owner.press("Purge it and its history for good", other)
    site.tasks(task("t1"))
    owner.press("Undelete")
    owner.sees("is gone for good, so nothing was done. Another task has its name now.")


def test_back_and_save_erase_nothing_and_typed_text_is_not_dropped(site, owner):
    page = owner.open("/file")
    page.locator("#text").fill('{"tasks": [] }')
    owner.press("Save")
    page.set_viewport_size({"width": 375, "height": 600})
    owner.open("/import").get_by_label("Paste it").fill("@daily ./a.sh")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_label("Or upload it").set_input_files(site.path)
    owner.press("Preview")
    expect(page.get_by_text("1 task to add")).to_be_in_viewport()
    owner.press("Add 1 task")
    owner.go_back()
    owner.sees("Import a crontab")
    while "/file" not in page.url:
        owner.go_back()
    owner.press("Save")
    owner.sees("someone else has changed the file")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_text("Load the previous file").click()
    expect(page.locator("#text")).to_have_value('{"tasks": [] }')
    assert len(tasks_in(site)) == 1


def test_a_reload_sends_no_second_test_and_a_refusal_is_in_view(site, owner, web):
    site.tasks(notify=hook(web))
    page = owner.open("/tools")
    page.set_viewport_size({"width": 375, "height": 600})
    owner.press("Send a test")
    page.reload()
    assert len(web.requests) == 1
    page.get_by_label("A backup").set_input_files(site.path)
    owner.press("Restore…")
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_a_selection_stops_no_refresh(site, owner):
    site.tasks(task("a"))
    page = owner.open()
    page.locator(".snippet code").first.select_text()
    site.tick()
    refresh(page)
    owner.sees("It is working")


def test_what_is_being_read_stays_where_it_is(site, owner):
    line = "echo $$ > pid; seq 1000 2500; until [ -e more ]; do sleep 0.05; done; seq 2501 3200; "
    site.tasks(task("a", command=line + blocking_task("")["command"] + "; false", timeout=60))
    site.tick(0)
    page = owner.open("/task?name=a")
    box = page.locator("#now .output")
    expect(box).to_contain_text("2500")
    place_of_line = """(box) => {
        const [range, text] = [new Range(), box.querySelector("pre").firstChild];
        range.setStart(text, text.data.indexOf("1100"));
        range.setEnd(text, range.startOffset + 4);
        getSelection().removeAllRanges();
        getSelection().addRange(range);
        return Math.round(range.getBoundingClientRect().top);
    }"""
    box.evaluate("(box) => box.scrollBy(0, -500)")
    before = box.evaluate(place_of_line)
    site.write("more", "")
    expect(box).to_contain_text("3200")
    assert abs(box.evaluate(place_of_line) - before) <= 1
    assert re.findall(r"\d+", box.inner_text()) == [str(n) for n in range(1000, 3201)]
    site.write("go", "")
    expect(page.locator("h1")).to_contain_text("Failed")
    expect(page.locator("main")).not_to_contain_text("still running")
    attempt = owner.open("/task?name=a").locator(".attempts summary")
    attempt.hover()
    top = attempt.bounding_box()["y"]
    site.make_due("a")
    site.tick()
    wait_until(lambda: refresh(page) or attempt.count() == 2)
    assert abs(attempt.last.bounding_box()["y"] - top) < 1


def test_saving_an_alert_drops_no_typed_setting(site, owner, web):
    page = owner.open("/settings")
    page.get_by_label("Site name").fill("Shop")
    page.get_by_text("Add another service").click()
    page.locator("[name=url]").fill(hook(web, "/slow"))
    page.locator("form:has([name=url]) [name=test]").click()
    expect(page.get_by_role("button", name="Save this URL")).to_be_disabled()
    page.get_by_role("button", name="Save this URL").click()
    owner.sees("Your other changes on this page are not saved yet")
    page.get_by_role("button", name="Save", exact=True).click()
    wait_until(lambda: json.loads(site.path.read_text()).get("site") == "Shop")
    assert hook(web, "/slow") in (site.folder / ".env").read_text()
