"""The overview, a task's page, and the buttons that need no editing."""

import re
import shlex
import time
from collections import defaultdict
from typing import Any

from flask import Blueprint, Response, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core import health, scheduling
from webcron.core.models import HistoryEntry, Task, TaskState
from webcron.core.schedules import next_slots
from webcron.core.secrets import MASK
from webcron.core.text import quoted
from webcron.scheduler import control
from webcron.scheduler.dispatch import DEFAULT_WAIT
from webcron.scheduler.status import Status, open_configured_store
from webcron.store.backup import make_backup
from webcron.web import snippets

ROWS, BARS, SLOTS = 50, 16, 5
LOCK_WAIT = 3
_TROUBLE_FIRST = {"broken": 0, "failed": 0, "late": 1, "interrupted": 1, "retrying": 2}
_TROUBLE_FIRST |= {"paused": 4, "disabled": 4, "deleted": 5}

blueprint = Blueprint("pages", __name__)


def _row(view: Status, record: TaskState) -> dict[str, Any]:
    condition = health.condition(record, view.state.options.late_after, view.now)
    due = scheduling.next_due(record)
    return {"record": record, "task": record.task, "condition": condition, "due": due}


def _to_paste() -> dict[str, str]:
    return snippets.labelled(snippets.public_urls(g.settings, request.url_root))


@blueprint.get("/")
def overview() -> str:
    view, search = Status(g.settings), request.args.get("q", "").strip()
    rows = [
        _row(view, record)
        for name, record in view.state.records.items()
        if search.casefold() in f"{name} {record.task.description}".casefold()
    ]
    rows.sort(key=lambda row: _TROUBLE_FIRST.get(row["condition"], 3))
    pages = max(1, -(-len(rows) // ROWS))
    page = min(max(request.args.get("page", 1, type=int), 1), pages)
    rows = rows[(page - 1) * ROWS : page * ROWS]
    recent: dict[str, list[HistoryEntry]] = defaultdict(list)
    if not view.store_error:
        with open_configured_store(g.settings) as store:
            for entry in store.history([row["task"].name for row in rows], BARS):
                recent[entry.task].append(entry)
    return render_template(
        "overview.html",
        view=view,
        problems=[line for line in view.problems() if line != health.NO_HIT],
        rows=rows,
        recent=recent,
        bars=BARS,
        search=search,
        page=page,
        pages=pages,
        snippets=_to_paste(),
    )


@blueprint.get("/connect")
def connect() -> str:
    return render_template("connect.html", snippets=_to_paste())


@blueprint.get("/task")
def task() -> str:
    view = Status(g.settings)
    record = control.find(view.state, request.args.get("name", ""), removed_too=True)
    with open_configured_store(g.settings) as store:
        entries = store.history([record.task.name])
    place = f"Task {quoted(record.task.name)}"
    return render_template(
        "task.html",
        view=view,
        **_row(view, record),
        action=_action(record.task),
        problems=[line for line in view.setup_problems if line.startswith(place)],
        slots=next_slots(record.schedule, view.now, SLOTS) if record.task.when else [],
        entries=entries,
    )


def _action(task: Task) -> str:
    if task.url:
        return re.sub(r"(?<=://)[^/]*@", f"{MASK}@", task.url)
    return (
        shlex.join(task.command)
        if isinstance(task.command, list)
        else task.command or task.call or ""
    )


def back_to_task(name: str, message: str) -> ResponseReturnValue:
    g.has_changed = True
    flash(message)
    return redirect(url_for("pages.task", name=name))


@blueprint.post("/run")
def run() -> ResponseReturnValue:
    name = request.form["name"]
    reply = control.run_now(g.settings, name, lock_wait=LOCK_WAIT, wait=DEFAULT_WAIT)
    ended = reply.status == "ran" and f"The run has ended: {reply.runs[-1].outcome}."
    return back_to_task(name, reply.error or ended or "Started. It goes on in the background.")


@blueprint.post("/pause")
def pause() -> ResponseReturnValue:
    control.set_paused(g.settings, request.form["name"], True)
    return back_to_task(request.form["name"], "Paused.")


@blueprint.post("/resume")
def resume() -> ResponseReturnValue:
    control.set_paused(g.settings, request.form["name"], False)
    return back_to_task(request.form["name"], "Resumed, from its next slot.")


@blueprint.get("/backup")
def backup() -> Response:
    with open_configured_store(g.settings) as store:
        store.wait_for_lock(LOCK_WAIT)
        data = make_backup(store)
    name = time.strftime("webcron-backup-%Y%m%d-%H%M.json", time.gmtime())
    headers = {"Content-Disposition": f"attachment; filename={name}"}
    return Response(data, mimetype="application/json", headers=headers)
