"""Adding, editing and deleting tasks. It amounts to running commands, so it is off by default."""

import time
from collections.abc import Mapping
from typing import Any

from flask import Blueprint, abort, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core import reconcile
from webcron.core.models import Task, TaskState
from webcron.core.schedules import next_slots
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
def only_if_on() -> None:
    if not g.settings.edit:
        abort(403, "Editing is off. Set WEBCRON_EDIT=on, and restart the server.")


@blueprint.route("/edit", methods=["GET", "POST"])
def edit() -> ResponseReturnValue:
    draft, name = TasksFileEditor(g.settings.tasks), request.args.get("name")
    if name is not None and name not in draft.reading.typed:
        raise EditRefused(f"The tasks file has no task {quoted(name)} any more.")
    old = draft.reading.typed.get(name or "", {})
    is_sent = request.method == "POST"
    fields = request.form.to_dict() if is_sent else form.fields_of(old) | {"version": draft.version}
    entry, errors = form.entry_of(fields, old, request.form.getlist("drop"))
    task, diagnostics = parse_task(entry, draft.zone)
    if is_sent:
        errors = _beside_fields(diagnostics.problems, fields) | errors
    elif old:
        errors = _beside_fields(parse_task(old, draft.zone)[1].problems, fields)
    if task and task.name != name and task.name in draft.reading.typed:
        errors["name"] = "another task has this name"
    status = 422 if errors and is_sent else 200
    if task and not errors and "save" in request.form:
        try:
            draft.change(name, entry) if name else draft.add([entry])
            return _save(draft, task.name, "Saved.")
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
        **_preview(entry, draft.zone),
    )
    return page, status


def _beside_fields(problems: dict[str, str], fields: Mapping[str, str]) -> dict[str, str]:
    errors = dict(problems)
    for group in CHOICES:
        if (chosen := fields.get(group, "")) in TASK_KEYS and errors.pop(f"<{group}>", ""):
            errors[chosen] = "it is needed"
    return errors


def _preview(entry: dict[str, Any], zone: str) -> dict[str, Any]:
    """From the schedule alone, so that it shows while the rest of the form is still empty."""
    timing = {k: v for k, v in entry.items() if PARENT_KEYS.get(k, k) in (*SCHEDULES, "timezone")}
    task, now = parse_task(timing | {"name": "-", "command": "-"}, zone)[0], time.time()
    if task is None:
        return {"timing": None}
    known = Status(g.settings).state.records.get(request.args.get("name", ""))
    record = reconcile.redefine(known or TaskState(Task(task.name), {}, now), task, now)
    at_once = record.next_slot is not None and record.next_slot <= now
    return {"timing": task, "at_once": at_once, "slots": next_slots(record.schedule, now, SLOTS)}


def _save(draft: TasksFileEditor, name: str, message: str) -> ResponseReturnValue:
    control.sync_tasks_file(g.settings)
    draft.save(request.form.get("version", ""))
    return back_to_task(name, message)


@blueprint.post("/delete")
def delete() -> ResponseReturnValue:
    draft, name = TasksFileEditor(g.settings.tasks), request.form["name"]
    draft.remove(name)
    return _save(draft, name, "Deleted. Its definition and history are kept for 30 days.")


@blueprint.post("/undelete")
def undelete() -> ResponseReturnValue:
    draft, name = TasksFileEditor(g.settings.tasks), request.form["name"]
    record = control.find(Status(g.settings).state, name, removed_too=True)
    if record.removed is None:
        raise EditRefused(f"{quoted(name)} is in the tasks file already.")
    draft.add([record.typed])
    return _save(draft, name, "It is back in the tasks file.")


@blueprint.post("/purge")
def purge() -> ResponseReturnValue:
    control.purge(g.settings, request.form["name"])
    flash(f"{quoted(request.form['name'])} and its history are gone for good.")
    return redirect(url_for("pages.overview"))
