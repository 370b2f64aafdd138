"""Adding, editing and deleting tasks. It amounts to running commands, so it is off by default."""

import time
from collections.abc import Mapping
from typing import Any

from flask import Blueprint, abort, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core import reconcile
from webcron.core.text import quoted
from webcron.scheduler import control
from webcron.scheduler.status import Status
from webcron.tasksfile.edit import EditRefused, TasksFileEditor
from webcron.tasksfile.keys import CHOICES, PARENT_KEYS, SCHEDULES, TASK_KEYS
from webcron.tasksfile.parse import parse_task
from webcron.web.dashboard import form
from webcron.web.dashboard.views import SLOTS, back_to_task

blueprint = Blueprint("editor", __name__)


@blueprint.before_request
def require_editing() -> None:
    if not g.settings.edit:
        abort(403, "Editing is off. Set WEBCRON_EDIT=on, and restart the server.")


@blueprint.route("/edit", methods=["GET", "POST"])
def edit() -> ResponseReturnValue:
    editor, name = TasksFileEditor(g.settings.tasks), request.args.get("name")
    if name is not None and name not in editor.parsed.raw_entries:
        raise EditRefused(f"The tasks file has no task {quoted(name)} any more.")
    old = editor.parsed.raw_entries.get(name or "", {})
    is_sent = request.method == "POST"
    fields = (
        request.form.to_dict() if is_sent else form.fields_of(old) | {"version": editor.version}
    )
    entry, errors = form.entry_of(fields, old, request.form.getlist("drop"))
    task, diagnostics = parse_task(entry, editor.zone)
    if is_sent:
        errors = _errors_by_field(diagnostics.problems, fields) | errors
    elif old:
        errors = _errors_by_field(parse_task(old, editor.zone)[1].problems, fields)
    if task and task.name != name and task.name in editor.parsed.raw_entries:
        errors["name"] = "another task has this name"
    status = 422 if errors and is_sent else 200
    if task and not errors and "save" in request.form:
        try:
            editor.change(name, entry) if name else editor.add([entry])
            return _save(editor, task.name, "Saved.")
        except EditRefused as refusal:
            errors[""], status = str(refusal), 409
    page = render_template(
        "edit.html",
        name=name,
        fields=fields,
        errors=errors,
        warnings=diagnostics.warnings,
        keys=TASK_KEYS,
        parent_keys=PARENT_KEYS,
        choices=CHOICES,
        unknown=[key for key in old if key not in TASK_KEYS],
        **_preview(entry, editor.zone),
    )
    return page, status


def _errors_by_field(problems: dict[str, str], fields: Mapping[str, str]) -> dict[str, str]:
    errors = dict(problems)
    for group in CHOICES:
        if (chosen := fields.get(group, "")) in TASK_KEYS and errors.pop(f"<{group}>", ""):
            errors[chosen] = "it is needed"
    return errors


def _preview(entry: dict[str, Any], zone: str) -> dict[str, Any]:
    """From the schedule alone, so that it shows while the rest of the form is still empty."""
    timing = {
        k: v for k, v in entry.items() if PARENT_KEYS.get(k, (k,))[0] in (*SCHEDULES, "timezone")
    }
    task, now = parse_task(timing | {"name": "-", "command": "-"}, zone)[0], time.time()
    if task is None:
        return {"timing": None}
    known = Status(g.settings).state.tasks.get(request.args.get("name", ""))
    record = reconcile.redefine(known or reconcile.new_task(task.name, now), task, entry, now)
    at_once = (slot := record.next_slot) is not None and slot <= now
    return {"timing": task, "at_once": at_once, "slots": record.upcoming_slots(now, SLOTS)}


def _save(editor: TasksFileEditor, name: str, message: str) -> ResponseReturnValue:
    control.sync_tasks_file(g.settings)
    editor.save(request.form.get("version", ""))
    return back_to_task(name, message)


@blueprint.post("/delete")
def delete() -> ResponseReturnValue:
    editor, name = TasksFileEditor(g.settings.tasks), request.form["name"]
    editor.remove(name)
    return _save(editor, name, "Deleted. Its definition and history are kept for 30 days.")


@blueprint.post("/undelete")
def undelete() -> ResponseReturnValue:
    editor, name = TasksFileEditor(g.settings.tasks), request.form["name"]
    record = control.find_task(Status(g.settings).state, name, removed_too=True)
    if not record.is_removed:
        raise EditRefused(f"{quoted(name)} is in the tasks file already.")
    editor.add([record.definition.raw_entry])
    return _save(editor, name, "It is back in the tasks file.")


@blueprint.post("/purge")
def purge() -> ResponseReturnValue:
    control.purge(g.settings, request.form["name"])
    flash(f"{quoted(request.form['name'])} and its history are gone for good.")
    return redirect(url_for("views.overview"))
