"""The overview, a task's page, and the buttons that need no editing."""

import math
import os
import re
import shlex
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core import health
from webcron.core.attempts import FAILURES, MANUAL, HistoryEntry
from webcron.core.problems import Problem
from webcron.core.state import TaskState
from webcron.core.task import Task
from webcron.dispatch.dispatcher import DEFAULT_WAIT
from webcron.manage import control, manual
from webcron.manage.status import Status
from webcron.secrets import MASK
from webcron.text import plain_output, plural, shorten, with_excerpt
from webcron.web import snippets

ROWS, BARS, SLOTS = 50, 16, 5
STOP_TIMEOUT = 4
_SORT_ORDER = {"broken": 0, "failed": 0, "late": 1, "interrupted": 1, "retrying": 2}
_SORT_ORDER |= {"paused": 4, "disabled": 4, "ended": 4, "deleted": 5}

_NEXT_STEPS = {
    "file": ("file_text.edit", "Fix it"),
    "notify": ("tools.index", "Test the alerts"),
    "alerts": ("tools.index", "Test the alerts"),
    "store": ("tools.index", "Restore a backup"),
    "no hit": ("views.connect", "Connect a pinger"),
}

blueprint = Blueprint("views", __name__)


def _row(status: Status, record: TaskState) -> dict[str, Any]:
    condition, due = status.condition(record), status.next_run(record)
    row = {"record": record, "task": record.task, "condition": condition, "due": due}
    last = status.state.last_run(record)
    # While it runs again, it keeps its place and its error.
    has_failed = record.failure.message or record.failure.attempts or last.outcome in FAILURES
    is_failing = condition in ("failed", "retrying") or (
        condition in ("running", "late") and has_failed
    )
    word = "retrying" if record.failure.attempts else "failed"
    rank = _SORT_ORDER.get(word if is_failing else condition, 3)
    return row | {"started": last.started, "is_failing": is_failing, "rank": rank}


def _snippets() -> dict[str, str]:
    return snippets.labelled(snippets.public_urls(g.settings, request.url_root))


def _searchable(text: str) -> str:
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in decomposed if not unicodedata.combining(letter))


def page_of(count: int) -> tuple[int, int]:
    """The page that was asked for, and the number of pages."""
    pages = max(1, -(-count // ROWS))
    return min(max(request.args.get("page", 1, type=int), 1), pages), pages


@blueprint.get("/")
def overview() -> str:
    status, search = Status(g.settings), request.args.get("q", "").strip()
    rows = [_row(status, record) for record in status.state.tasks.values()]
    # Before the first hit, the headline and the snippets say what the problem "no hit" would.
    found = [
        p for p in health.summarized(status.current) if p.cause != "no hit" or p.pinger_stopped
    ]
    problems = _with_links(one for one in found if one.level == "problem")
    headline = _headline(status, len(problems), Counter(row["condition"] for row in rows))
    wanted = _searchable(search)
    rows = [r for r in rows if wanted in _searchable(f"{r['task'].name} {r['task'].description}")]
    rows.sort(key=lambda row: row["rank"])
    page, pages = page_of(len(rows))
    rows = rows[(page - 1) * ROWS : page * ROWS]
    recent: dict[str, list[HistoryEntry]] = defaultdict(list)
    records = [] if status.store_error else [row["record"] for row in rows]
    for entry in status.history(records, BARS) if records else ():
        recent[entry.task].append(entry)
    return render_template(
        "overview.html",
        status=status,
        headline=headline,
        problems=problems,
        warnings=_with_links(status.find_warnings()),
        rows=rows,
        recent=recent,
        shows_lanes=len({record.task.lane for record in status.tasks.values()}) > 1,
        search=search,
        page=page,
        pages=pages,
        snippets=_snippets(),
    )


def _headline(status: Status, problems: int, conditions: Counter[str]) -> tuple[str, str]:
    """Its tone and its text. It is green only if no row shows trouble."""
    if problems:
        return "failed", plural(problems, "problem")
    if not status.requests.last_hit:
        return "late", "Waiting for the first hit"
    for condition, text in {
        "failed": "failed in the last run, without harm to the schedule",
        "interrupted": "interrupted",
        "retrying": "waiting for a retry",
    }.items():
        if conditions[condition]:
            return "late", f"{plural(conditions[condition], 'task')} {text}"
    return "ok", "It is working"


def _with_links(
    problems: Iterable[Problem], *, on_task_page: bool = False
) -> list[tuple[str, str | None, str]]:
    """Each message once, with the link to its next step and that link's label."""
    by_text = {problem.text: problem for problem in problems}
    return [(text, *_next_step(problem, on_task_page)) for text, problem in by_text.items()]


def _next_step(problem: Problem, on_task_page: bool) -> tuple[str | None, str]:
    # A mistake in the file may keep the Settings page from opening.
    is_file_mistake = problem.cause == "file" and problem.level == "problem"
    if problem.in_settings and g.settings.edit and not is_file_mistake:
        return url_for("settings.index"), "Settings"
    if problem.level == "warning":
        return None, ""
    if is_file_mistake and problem.entry and g.settings.edit:
        return url_for("task_form.edit", number=problem.entry), "Fix it"
    if problem.in_queue:
        return url_for("queue.index"), "See the queue"
    if problem.task and not (is_file_mistake or on_task_page):
        return url_for("views.task", name=problem.task), "See the task"
    endpoint, label = _NEXT_STEPS.get(problem.cause, (None, ""))
    return endpoint and url_for(endpoint), label


@blueprint.app_template_filter()
def chart_bars(entries: list[HistoryEntry]) -> list[HistoryEntry | int | None]:
    """Newest first: an attempt, a number of missed slots (three gaps at most), or None."""
    bars: list[HistoryEntry | int | None] = []
    for entry in entries:
        bars += [entry, *[entry.missed] * min(entry.missed, 3)]
    return [*bars, *[None] * BARS][:BARS]


@blueprint.app_template_filter()
def summary(entry: HistoryEntry) -> str:
    """Its message and, for a failure, the last line that it printed."""
    return with_excerpt(
        shorten(plain_output(entry.message), 240),
        entry.output * (entry.outcome in FAILURES),
        entry.excerpt,
    )


@blueprint.get("/connect")
def connect() -> str:
    proxies = len(re.findall(r"[^,\s]+", request.headers.get("X-Forwarded-For", "")))
    return render_template("connect.html", snippets=_snippets(), proxies=proxies)


@blueprint.get("/task")
def task() -> str:
    status = Status(g.settings)
    record = control.find_task(status.state, request.args.get("name", ""), removed_too=True)
    own = [problem for problem in status.current if problem.task == record.task.name]
    return render_template(
        "task.html",
        status=status,
        **_row(status, record),
        action=_action(record.task),
        problems=_with_links((one for one in own if one.level == "problem"), on_task_page=True),
        warnings=_with_links(one for one in own if one.level == "warning"),
        folder=os.path.normpath(g.settings.tasks.parent / os.path.expanduser(record.task.cwd)),
        slots=record.upcoming_slots(status.now, SLOTS),
        entries=status.history([record]),
        token=os.urandom(8).hex(),
    )


def _action(task: Task) -> str:
    if task.url:
        return re.sub(r"(?<=://)[^/]*@", f"{MASK}@", task.url)
    if isinstance(task.command, list):
        return shlex.join(task.command)
    return task.command or task.call or ""


def current_name(shown_name: str) -> str:
    """The present name of the task that the request's `id` names.

    A page can outlive a rename, and another task may have `shown_name` by now. That name counts
    only if the id is unknown, as it can be for a task that was not stored yet.
    """
    # An id from format 2 or 3 can hold a line break, which a browser sends as CRLF.
    task_id = request.values.get("id", "").replace("\r\n", "\n")
    record = Status(g.settings).state.by_id(task_id) if task_id else None
    return record.task.name if record else shown_name


def posted_task() -> str:
    return current_name(request.form["name"])


def back_to_task(name: str, message: str | None) -> ResponseReturnValue:
    if message:
        flash(message)
    return redirect(url_for("views.task", name=name))


@blueprint.post("/run")
def run() -> ResponseReturnValue:
    name, token = posted_task(), request.form.get("token", "")[:32]
    reply = manual.request_run(g.settings, name, manual.Request(token=token), DEFAULT_WAIT)
    # While the run waits or goes on, the task's page says so itself.
    own = next((one for one in reply.runs if one.source == MANUAL and one.task == name), None)
    ended = own and f"The run has ended: {own.outcome}."
    return back_to_task(name, reply.error or ended or None)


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
    notes = control.pause(g.settings, [name := posted_task()])
    record = control.find_task(Status(g.settings).state, name)
    if manual.withdraw_request(g.settings, name):
        notes.append("The manual run that was waiting is cancelled.")
    if Status(g.settings).live_output(record) is not None:
        notes.append("The run that has begun goes on, unless you stop it.")
    return back_to_task(name, " ".join(notes))


@blueprint.post("/resume")
def resume() -> ResponseReturnValue:
    notes = control.resume(g.settings, [name := posted_task()])
    return back_to_task(name, " ".join(notes))
