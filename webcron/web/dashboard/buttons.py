"""The buttons that need no editing: Run now, Stop, Pause and Resume."""

import math
import time

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core.attempts import MANUAL
from webcron.core.state import State, TaskState
from webcron.core.unreached import why_unreached
from webcron.dispatch.dispatcher import DEFAULT_WAIT
from webcron.manage import control, manual
from webcron.manage.status import Status
from webcron.text import quoted

STOP_TIMEOUT = 4

blueprint = Blueprint("buttons", __name__)


@blueprint.app_template_global()
def lasting_id(state: State, record: TaskState) -> str:
    """Return the id for a page to send back. Ids change when the store is created."""
    return record.id if state.meta.store_id else ""


def present_name(state: State, task_id: str, shown_name: str) -> str:
    """Return the present name of the task that has this id, or raise NoSuchTask.

    A page can outlive a rename or a purge, and another task may have `shown_name` by now.
    """
    if not task_id or not state.meta.store_id:
        return shown_name
    # An id from format 2 or 3 can hold a line break, which a browser sends as CRLF.
    if record := state.by_id(task_id.replace("\r\n", "\n")):
        return record.task.name
    namesake = " Another task has its name now." * (shown_name in state.tasks)
    raise control.NoSuchTask(
        f"The task {quoted(shown_name)} is gone for good, so nothing was done.{namesake}"
    )


def current_name(shown_name: str) -> str:
    """Return the present name of the task that the request's `id` names."""
    task_id = request.values.get("id")
    return present_name(Status(g.settings).state, task_id, shown_name) if task_id else shown_name


def posted_task() -> str:
    return current_name(request.form["name"])


def back_to_task(name: str, message: str | None) -> ResponseReturnValue:
    if message:
        flash(message)
    return redirect(url_for("views.task", name=name))


@blueprint.post("/run")
def run() -> ResponseReturnValue:
    name, token = posted_task(), request.form.get("token", "")[:32]
    last_start, status = request.form.get("last_start", type=float), Status(g.settings)
    record = control.find_task(status.state, name)
    unreached = why_unreached(status.state, record, status.now)
    # A button that named a slot runs that slot or nothing, so it needs no question.
    if unreached and last_start is None and "confirmed" not in request.form:
        task_id = lasting_id(status.state, record)
        return render_template(
            "run.html", record=record, id=task_id, unreached=unreached, token=token
        )
    asked = manual.Request(last_start=last_start, token=token)
    try:
        reply = manual.request_run(g.settings, name, asked, DEFAULT_WAIT)
    except manual.SlotStarted as refusal:
        return back_to_task(name, str(refusal))
    own = [one for one in reply.runs if one.source == MANUAL and one.task == name]
    if reply.error or not own:  # While the run waits or goes on, the task's page says so itself.
        return back_to_task(name, reply.error)
    status = Status(g.settings)
    what = manual.what_it_was(status, status.state.by_id(record.id) or record, own[-1])
    return back_to_task(name, f"The run has ended: {own[-1].outcome}. {what}")


@blueprint.post("/stop")
def stop() -> ResponseReturnValue:
    name, asked_at = posted_task(), time.time()
    has_ended = control.stop(g.settings, name, STOP_TIMEOUT)
    messages = {None: "It is no longer running.", True: "Stopped.", False: "It was asked to stop."}
    status = Status(g.settings)
    record = control.find_task(status.state, name, removed_too=True)
    has_restarted = (status.state.last_run(record).started or 0) > asked_at
    if has_ended and (has_restarted or (status.next_run(record) or math.inf) <= status.now):
        flash(
            "That run was stopped, but the next one was due, so the task starts again. "
            "Pause holds it back.",
            f"pause:{record.id}",
        )
        return back_to_task(name, None)
    return back_to_task(name, messages[has_ended])


@blueprint.post("/withdraw")
def withdraw() -> ResponseReturnValue:
    was_waiting = manual.withdraw_request(g.settings, name := posted_task())
    too_late = "Nothing was cancelled: the manual run is no longer waiting."
    return back_to_task(name, "The manual run is cancelled." if was_waiting else too_late)


@blueprint.post("/pause")
def pause() -> ResponseReturnValue:
    name = posted_task()
    return back_to_task(name, " ".join(_pause([name])))


@blueprint.post("/resume")
def resume() -> ResponseReturnValue:
    name = posted_task()
    return back_to_task(name, " ".join(control.resume(g.settings, [name])))


def _pause(names: list[str] | None, until: str = "") -> list[str]:
    """Pause these tasks, or all, and withdraw their manual runs. Return what to tell the person."""
    notes = control.pause(g.settings, names, until)
    status = Status(g.settings)
    for name, record in status.tasks.items():
        if names is None or name in names:
            if record.last_run.requested_at and manual.withdraw_request(g.settings, name):
                notes.append(f"The manual run that was waiting is cancelled for {name}.")
            if status.live_output(record) is not None:
                notes.append(f"The run of {name} that has begun goes on, unless you stop it.")
    return notes


@blueprint.get("/pauses")
def pauses() -> str:
    chosen = [current_name(request.args.get("name", ""))]
    return render_template("pauses.html", status=Status(g.settings), chosen=chosen)


@blueprint.post("/pauses")
def change_pauses() -> ResponseReturnValue:
    """Pause or resume several tasks. The page has the answer, because a cookie is too small."""
    form, state = request.form, Status(g.settings).state
    listed = enumerate(zip(form.getlist("id"), form.getlist("name"), strict=False))
    chosen = [present_name(state, *task) for row, task in listed if f"row-{row}" in form]
    names = None if "all" in (form.get("pause"), form.get("resume")) else chosen
    notes, error = [], ""
    if names == []:
        error = "Choose at least one task."
    elif "resume" in form:
        notes = control.resume(g.settings, names) or ["No task was paused."]
    else:
        try:
            notes = _pause(names, form.get("until", ""))
        except ValueError as mistake:
            error = f"Nothing was paused: {mistake}."
    page = render_template(
        "pauses.html", status=Status(g.settings), chosen=chosen, notes=notes, error=error
    )
    return page, 422 if error else 200
