"""Adding, editing and deleting tasks. It amounts to running commands, so it is off by default."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flask import Blueprint, abort, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core import edits, reconcile
from webcron.core.schedules import After, Once
from webcron.manage import control, file_sync
from webcron.manage.status import Status
from webcron.store import StoreError
from webcron.tasks_file import jsonc
from webcron.tasks_file.keys import CHOICES, PARENT_KEYS, SCHEDULES, TASK_KEYS
from webcron.tasks_file.parse import MAX_LANES, chain_problem, name_of, parse_task
from webcron.tasks_file.writer import EditRefused, FileChanged, TasksFileEditor, to_json
from webcron.text import quoted
from webcron.web.dashboard import form_fields
from webcron.web.dashboard.buttons import back_to_task, current_name, lasting_id, posted_task
from webcron.web.dashboard.views import SLOTS

blueprint = Blueprint("task_form", __name__)


@blueprint.before_request
def require_editing() -> None:
    if not g.settings.edit:
        abort(
            403,
            "Editing is off. To turn it on, add WEBCRON_EDIT=on to .env or the environment, and "
            "restart the server (CGI needs no restart). Or change the file by FTP or in git.",
        )


@dataclass
class Page:
    """What the form shows."""

    fields: dict[str, str]
    base: dict[str, Any]  # The task as the person last saw it in the file. Empty for a new one.
    id: str = ""  # Empty for a new task, or an entry with no name.
    zone: str = "UTC"
    errors: dict[str, str] = field(default_factory=dict)
    question: str = ""  # Save again to go ahead.
    confirmed: str = ""  # What saving again confirms.
    file_error: str = ""
    dropped: list[str] = field(default_factory=list)


@blueprint.route("/edit", methods=["GET", "POST"])
def edit() -> ResponseReturnValue:
    if request.method == "GET":
        return _open_form()
    fields = request.form.to_dict() | {"days": ",".join(request.form.getlist("days"))}
    page = Page(fields, _parse_base(request.form["base"]), fields.get("id", ""))
    page.dropped, page.confirmed = request.form.getlist("drop"), fields.get("confirmed", "")
    for _ in range(3):  # A double click saves twice at once. The second then finds its own change.
        try:
            if saved := _check_and_save(page):
                return saved
            return _render(page), 409 if page.question else 422 if page.errors else 200
        except (EditRefused, StoreError) as refusal:
            page.file_error = str(refusal)
            if not isinstance(refusal, FileChanged):
                break
    return _render(page), 409


def _open_form() -> ResponseReturnValue:
    editor = TasksFileEditor(g.settings.tasks)
    entries, number = editor.entries, request.args.get("number", 0, type=int)
    name = current_name(request.args.get("name", ""))
    index = number - 1 if 0 < number <= len(entries) else editor.index_of(name)
    if index is None and (number or "name" in request.args):
        raise EditRefused("The tasks file doesn't have that task any more.")
    base = {} if index is None else entries[index]
    # The form can't show an entry that is not an object, or both values of a repeated key.
    if not isinstance(base, dict) or jsonc.repeated_keys(base, deep=True):
        return redirect(url_for("file_text.edit"))
    fixed = form_fields.with_spelling_fixed(base)
    page = Page(form_fields.fields_of(fixed), base, _id_of(base), editor.zone)
    page.dropped = [key for key in base if key not in fixed]
    if index is not None:
        page.errors = _problems(editor, index, fixed, page.fields)
    return _render(page)


def _id_of(entry: object) -> str:
    state = Status(g.settings).state
    record = state.tasks.get(name_of(entry) or "")
    return lasting_id(state, record) if record else ""


def _present_name(base: dict[str, Any]) -> str:
    """Return the present name of the form's task. It is empty if that task was purged."""
    with suppress(control.NoSuchTask):
        return current_name(name_of(base) or "")
    return ""


def _parse_base(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(base := jsonc.parse(text), dict):
            return base
    return {}


def _find(editor: TasksFileEditor, base: dict[str, Any]) -> int | None:
    """The present index of the entry that the form was opened for."""
    entries, name = editor.entries, name_of(base)
    if name and (new_name := _present_name(base)) != name:
        return editor.index_of(new_name) if new_name else None
    # A broken entry may lack a name or share one, so its form has its number.
    number = request.args.get("number", 0, type=int)
    same = [index for index, entry in enumerate(entries) if entry == base and (base or number)]
    if same:
        return number - 1 if number - 1 in same else same[0]
    if 0 < number <= len(entries) and name_of(entries[number - 1]) in (name, name_of(request.form)):
        return number - 1
    return editor.index_of(name)


def _check_and_save(page: Page) -> ResponseReturnValue | None:
    editor = TasksFileEditor(g.settings.tasks)
    page.zone, page.file_error, index = editor.zone, "", _find(editor, page.base)
    found = {} if index is None else editor.entries[index]
    present = found if isinstance(found, dict) else {}
    entry, errors = form_fields.entry_of(page.fields, page.base, page.dropped)
    conflicts: list[str] = []
    if index is not None:
        edited = page.fields.get("edited", "").split()
        entry, conflicts = form_fields.merge(page.base, entry, present, edited)
    name = name_of(entry) or ""
    as_renamed = entry | {"renamed_from": name_of(page.base)}
    is_saved_already = index is None and editor.parsed.raw_entries.get(name) in (entry, as_renamed)
    if "save" in request.form and is_saved_already:
        return back_to_task(name, "Saved.")
    page.errors = _problems(editor, index, entry, page.fields) | errors
    if page.errors or "save" not in request.form:
        return None
    if conflicts:
        page.errors = {
            key: f"the file now has: {form_fields.other_version(present, key)}" for key in conflicts
        }
        page.base, page.fields = present, form_fields.fields_of(entry)
        page.question = "The marked values have changed in the file too. Save again to keep yours."
        return None
    return _save(page, editor, index, entry)


def _save(
    page: Page, editor: TasksFileEditor, index: int | None, entry: dict[str, Any]
) -> ResponseReturnValue | None:
    name, old_name = str(name_of(entry)), None if index is None else name_of(editor.entries[index])
    known = Status(g.settings).state.tasks.get(name)
    was_deleted = index is None and bool(page.base)
    replaces = known and known.is_removed and name != old_name and name != name_of(page.base)
    if (was_deleted or replaces) and page.confirmed != name:
        page.confirmed = name
        page.question = (
            f"A deleted task has the name {quoted(name)}. Save again to start afresh, and erase "
            "its history, saved state and queued runs. To keep those, undelete it instead."
            if replaces
            else "This task was deleted from the file meanwhile. Save again to put it back."
        )
        return None
    file_sync.sync_tasks_file(g.settings)
    if replaces and known and Status(g.settings).state.running(known):
        raise EditRefused(f"The deleted task {quoted(name)} is still running: stop it first.")
    if index is None:
        editor.add([entry])
    else:
        is_only_one = [name_of(one) for one in editor.entries].count(old_name) == 1
        if old_name and old_name != name and is_only_one:
            entry = entry | {"renamed_from": old_name}
            for other_index, other in enumerate(editor.entries):
                if name_of(other, "after") == old_name:
                    editor.change(other_index, other | {"after": name})
        editor.change(index, entry)
    editor.save()
    if replaces and known:
        file_sync.erase(g.settings, known)
    file_sync.sync_tasks_file(g.settings)
    record = Status(g.settings).state.tasks[name]
    is_due = record.is_active and record.next_slot is not None and record.next_slot <= time.time()
    if is_due and isinstance(record.schedule, Once):
        return back_to_task(
            name, "Saved. Its date has passed, so it runs at once, at the next hit."
        )
    return back_to_task(name, f"Saved. {edits.note(record, time.time())}".strip())


def _problems(
    editor: TasksFileEditor, index: int | None, entry: dict[str, Any], fields: dict[str, str]
) -> dict[str, str]:
    """What is wrong with `entry`, by field."""
    task, diagnostics = parse_task(entry, editor.zone)
    errors, name = diagnostics.problems, name_of(entry)
    for group in CHOICES:
        if (chosen := fields.get(group, "")) in TASK_KEYS and errors.pop(f"<{group}>", ""):
            errors[chosen] = "it is needed"
    others = [one for place, one in enumerate(editor.entries) if place != index]
    leaders = {str(name_of(one)): name_of(one, "after") for one in others if name_of(one)}
    old_name = None if index is None else name_of(editor.entries[index])
    if old_name and old_name not in leaders:  # Its followers go along with a new name.
        leaders = {one: name if leader == old_name else leader for one, leader in leaders.items()}
    lanes = {one.lane for key, one in editor.parsed.tasks.items() if key != old_name}
    if task and len(lanes | {task.lane}) > MAX_LANES:
        errors["lane"] = f"a file may have {MAX_LANES} lanes: use one of {', '.join(sorted(lanes))}"
    if name in leaders:
        errors["name"] = "another task has this name"
    elif name and (problem := chain_problem(name, leaders | {name: name_of(entry, "after")})):
        errors["after"] = problem
    return errors


def _render(page: Page) -> str:
    entry = form_fields.entry_of(page.fields, page.base, page.dropped)[0]
    return render_template(
        "edit.html",
        page=page,
        name=name_of(page.base),
        base=to_json(page.base),
        other_keys=form_fields.other_keys(page.base),
        warnings=parse_task(entry, page.zone)[1].warnings,
        keys=TASK_KEYS,
        visible=[
            key
            for key in form_fields.FIELDS
            if form_fields.applies(key, page.fields) or key in ("start", "until")
        ],
        days=form_fields.DAYS,
        parent_keys=PARENT_KEYS,
        choices=CHOICES,
        **_preview(entry, _present_name(page.base), page.zone),
    )


def _preview(entry: dict[str, Any], name: str, zone: str) -> dict[str, Any]:
    """The coming slots. It reads only the schedule, so it works in a half-filled form."""
    timing = {
        k: v for k, v in entry.items() if PARENT_KEYS.get(k, (k,))[0] in (*SCHEDULES, "timezone")
    }
    task, now = parse_task(timing | {"name": "-", "command": "-"}, zone)[0], time.time()
    if task is None:
        return {"timing": None}
    known = Status(g.settings).state.tasks.get(name)
    record = edits.redefine(known or reconcile.new_task(task.name, now), task, entry, now)
    at_once = record.next_slot is not None and record.next_slot <= now
    slots, note = record.upcoming_slots(now, SLOTS), edits.note(record, now)
    return {"timing": task, "at_once": at_once, "slots": slots, "edit_note": note}


@blueprint.route("/delete", methods=["GET", "POST"])
def delete() -> ResponseReturnValue:
    name = current_name(request.values.get("name", ""))
    base = _parse_base(request.form.get("base", ""))
    editor = TasksFileEditor(g.settings.tasks)
    entries, number = editor.entries, request.args.get("number", 0, type=int)
    index = number - 1 if 0 < number <= len(entries) else editor.index_of(name)
    if request.method == "POST" and number and (index is None or entries[index] != base):
        index = entries.index(base) if base in entries else None
    if index is None:
        return _after_delete(name)
    if request.method == "GET" or entries[index] != base:
        followers = [name_of(one) for one in entries if name and name_of(one, "after") == name]
        entry = entries[index]
        page = render_template(
            "delete.html", name=name, id=_id_of(entry), base=to_json(entry), followers=followers
        )
        return page, 200 if request.method == "GET" else 409
    file_sync.sync_tasks_file(g.settings)
    text = editor.remove(index)
    try:
        editor.save()
    except FileChanged:  # Perhaps by the other half of a double click.
        return delete()
    file_sync.sync_tasks_file(g.settings, {name: (index, text)} if name else None)
    return _after_delete(name)


def _after_delete(name: str) -> ResponseReturnValue:
    record = Status(g.settings).state.tasks.get(name)
    if record and record.is_removed:
        return back_to_task(name, "Deleted. Its definition and history are kept for 30 days.")
    flash("That entry is deleted." + " Another has the same name, and stays." * bool(record))
    return redirect(url_for("views.overview"))


@blueprint.post("/undelete")
def undelete() -> ResponseReturnValue:
    editor, name = TasksFileEditor(g.settings.tasks), posted_task()
    definition = control.find_task(Status(g.settings).state, name, removed_too=True).definition
    if editor.index_of(name) is not None:
        return back_to_task(
            name, "The tasks file has a task of this name already. It stays as it is."
        )
    editor.put_back(
        *definition.deleted_text or (len(editor.entries), to_json(definition.raw_entry))
    )
    leader, index = definition.task.schedule, editor.index_of(name)
    if isinstance(leader, After) and index is not None:  # Its leader may have been renamed since.
        entry = editor.entries[index]
        if name_of(entry, "after") not in (None, leader.task):
            editor.change(index, entry | {"after": leader.task})
    file_sync.sync_tasks_file(g.settings)
    try:
        editor.save()
    except FileChanged:
        return undelete()
    return back_to_task(name, "It is back in the tasks file.")


@blueprint.post("/purge")
def purge() -> ResponseReturnValue:
    if (name := posted_task()) in Status(g.settings).state.tasks:
        file_sync.purge(g.settings, name)
    flash(f"{quoted(name)} and its history are gone for good.")
    return redirect(url_for("views.overview"))
