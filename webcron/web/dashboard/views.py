"""The overview, a task's page, and the buttons that need no editing."""

import re
import shlex
import time
from collections import defaultdict
from typing import Any

from flask import Blueprint, Response, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core import health
from webcron.core.models import HistoryEntry, Task, TaskState
from webcron.core.secrets import MASK
from webcron.scheduler import control
from webcron.scheduler.dispatch import DEFAULT_WAIT
from webcron.scheduler.status import Status
from webcron.store import StoreError
from webcron.store.backup import CONTENTS, make_backup
from webcron.web import snippets

ROWS, BARS, SLOTS = 50, 16, 5
LOCK_TIMEOUT = 3
_SORT_ORDER = {"broken": 0, "failed": 0, "late": 1, "interrupted": 1, "retrying": 2}
_SORT_ORDER |= {"paused": 4, "disabled": 4, "deleted": 5}

blueprint = Blueprint("views", __name__)


def _row(status: Status, record: TaskState) -> dict[str, Any]:
    condition = status.condition(record)
    due = status.next_run(record)
    return {"record": record, "task": record.task, "condition": condition, "due": due}


def _snippets() -> dict[str, str]:
    return snippets.labelled(snippets.public_urls(g.settings, request.url_root))


@blueprint.get("/")
def overview() -> str:
    status, search = Status(g.settings), request.args.get("q", "").strip()
    rows = [
        _row(status, record)
        for name, record in status.state.tasks.items()
        if search.casefold() in f"{name} {record.task.description}".casefold()
    ]
    rows.sort(key=lambda row: _SORT_ORDER.get(row["condition"], 3))
    pages = max(1, -(-len(rows) // ROWS))
    page = min(max(request.args.get("page", 1, type=int), 1), pages)
    rows = rows[(page - 1) * ROWS : page * ROWS]
    recent: dict[str, list[HistoryEntry]] = defaultdict(list)
    if not status.store_error:
        with g.settings.open_store() as store:
            for entry in store.history([row["task"].name for row in rows], BARS):
                recent[entry.task].append(entry)
    return render_template(
        "overview.html",
        status=status,
        problems=[line for line in status.problems() if line != health.NO_HIT],
        rows=rows,
        recent=recent,
        bars=BARS,
        search=search,
        page=page,
        pages=pages,
        snippets=_snippets(),
    )


@blueprint.get("/connect")
def connect() -> str:
    return render_template("connect.html", snippets=_snippets())


@blueprint.get("/task")
def task() -> str:
    status = Status(g.settings)
    record = control.find_task(status.state, request.args.get("name", ""), removed_too=True)
    with g.settings.open_store() as store:
        entries = list(store.history([record.task.name]))
    return render_template(
        "task.html",
        status=status,
        **_row(status, record),
        action=_action(record.task),
        problems=[
            p.message
            for p in status.current
            if (p.task, p.cause, p.level) == (record.task.name, "file", "problem")
        ],
        slots=record.upcoming_slots(status.now, SLOTS),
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
    flash(message)
    return redirect(url_for("views.task", name=name))


@blueprint.post("/run")
def run() -> ResponseReturnValue:
    name = request.form["name"]
    reply = control.run_now(g.settings, name, lock_timeout=LOCK_TIMEOUT, wait=DEFAULT_WAIT)
    ended = reply.runs and f"The run has ended: {reply.runs[0].outcome}."
    return back_to_task(name, reply.error or ended or "Started. It goes on in the background.")


@blueprint.post("/pause")
def pause() -> ResponseReturnValue:
    control.set_paused(g.settings, request.form["name"], True)
    return back_to_task(request.form["name"], "Paused.")


@blueprint.post("/resume")
def resume() -> ResponseReturnValue:
    control.set_paused(g.settings, request.form["name"], False)
    return back_to_task(request.form["name"], "Resumed, from its next slot.")


@blueprint.get("/data")
def backup_page() -> str:
    return render_template("backup.html", contents=CONTENTS)


@blueprint.get("/backup")
def backup() -> Response:
    store = g.settings.open_store()
    try:
        chunks = make_backup(store)
    except StoreError:
        store.close()
        raise
    name = time.strftime("webcron-backup-%Y%m%d-%H%M.json", time.gmtime())
    headers = {"Content-Disposition": f"attachment; filename={name}"}
    response = Response(chunks, mimetype="application/json", headers=headers)
    response.call_on_close(store.close)
    return response
