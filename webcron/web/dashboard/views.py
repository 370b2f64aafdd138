"""The overview, and a task's page."""

import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from flask import Blueprint, g, render_template, request, url_for

from webcron.core import chains, claims, edits, health
from webcron.core.attempts import FAILURES, HistoryEntry
from webcron.core.due import next_due
from webcron.core.problems import Problem
from webcron.core.state import TaskState
from webcron.core.task import Task
from webcron.core.unreached import why_unreached
from webcron.manage import control, history
from webcron.manage.status import Status
from webcron.secrets import MASK
from webcron.text import local_time, plain_output, plural, shorten, with_excerpt
from webcron.web import snippets
from webcron.web.dashboard import charts, year_calendar
from webcron.web.dashboard.buttons import lasting_id, present_name
from webcron.web.dashboard.links import secrets_link

ROWS, SLOTS = 50, 5
_SORT_ORDER = {"broken": 0, "failed": 0, "late": 1, "interrupted": 1, "retrying": 2}
_SORT_ORDER |= {"unreached": 2, "paused": 4, "disabled": 4, "ended": 4, "deleted": 5}

_NEXT_STEPS = {
    "file": ("file_text.edit", "Fix it"),
    "notify": ("tools.index", "Test the alerts"),
    "alerts": ("tools.index", "Test the alerts"),
    "store": ("tools.index", "Restore a backup"),
    "no hit": ("views.connect", "Connect a monitor"),
}

blueprint = Blueprint("views", __name__)


def _row(status: Status, record: TaskState) -> dict[str, Any]:
    condition, due = status.condition(record), status.next_run(record)
    last = status.state.last_run(record)
    unreached = why_unreached(status.state, record, status.now) if record.is_active else None
    row = {"record": record, "task": record.task, "condition": condition, "due": due}
    # While it runs again, it keeps its place and its error.
    has_failed = record.failure.message or record.failure.attempts or last.outcome in FAILURES
    is_failing = condition in ("failed", "retrying") or (
        condition in ("running", "late") and has_failed
    )
    word = "retrying" if record.failure.attempts else "failed"
    rank = _SORT_ORDER.get(word if is_failing else condition, 3)
    row |= {"started": last.started, "unreached": unreached}
    return row | {"is_failing": is_failing, "rank": rank}


@blueprint.app_template_global()
def condition_of(status: Status, record: TaskState) -> str:
    return str(_row(status, record)["condition"])


def _recent_failures(status: Status) -> dict[str, float]:
    """Return when each task last failed, by id, if that was in the last 7 days."""
    times = history.last_failures(status)
    ids = {record.id for record in status.tasks.values()}
    return {one: at for one, at in times.items() if one in ids and at > status.now - 7 * 86400}


def _matches(row: dict[str, Any], wanted: str, failed_at: dict[str, float]) -> bool:
    """Whether a search finds the row: by its name, its description or its state."""
    states = [row["condition"], *["failed"] * (row["record"].id in failed_at)]
    text = _searchable(f"{row['task'].name} {row['task'].description}")
    return wanted in states or wanted in text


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
    # Before the first hit, the headline and the URL say what the problem "no hit" would.
    found = [
        p for p in health.summarized(status.current) if p.cause != "no hit" or p.monitor_stopped
    ]
    problems = _with_links(one for one in found if one.level == "problem")
    headline = _headline(status, len(problems), Counter(row["condition"] for row in rows))
    wanted, failed_at = _searchable(search), _recent_failures(status)
    rows = [row for row in rows if _matches(row, wanted, failed_at)]
    rows.sort(key=lambda row: (row["rank"], row["record"].id not in failed_at))
    page, pages = page_of(len(rows))
    rows = rows[(page - 1) * ROWS : page * ROWS]
    recent: dict[str, list[HistoryEntry]] = defaultdict(list)
    records = [] if status.store_error else [row["record"] for row in rows]
    for entry in history.entries(status, records, charts.BARS) if records else ():
        recent[entry.task].append(entry)
    return render_template(
        "overview.html",
        status=status,
        headline=headline,
        problems=problems,
        warnings=_with_links(status.find_warnings()),
        rows=rows,
        recent=recent,
        failed_at=failed_at,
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
        "unreached": "not reached in a chain",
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
    if link := secrets_link(problem.text):
        return link, "Set it"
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
def summary(entry: HistoryEntry) -> str:
    """Its message and, for a failure, the last line that it printed."""
    return with_excerpt(
        shorten(plain_output(entry.message), 240),
        entry.output * (entry.outcome in FAILURES),
        entry.excerpt,
    )


@blueprint.app_template_global()
def last_error(record: TaskState, entries: list[HistoryEntry]) -> str:
    """Say why a task is failing. `entries` are its history, newest first."""
    attempt = next((entry for entry in entries if entry.outcome != "skipped"), None)
    if attempt and attempt.outcome in FAILURES:
        return summary(attempt)
    failure = record.failure
    message = shorten(plain_output(failure.message or failure.retry_cause), 240)
    return with_excerpt(message, failure.last_line, failure.excerpt)


@blueprint.get("/connect")
def connect() -> str:
    proxies = len(re.findall(r"[^,\s]+", request.headers.get("X-Forwarded-For", "")))
    return render_template("connect.html", snippets=_snippets(), proxies=proxies)


@blueprint.get("/task")
def task() -> str:
    status = Status(g.settings)
    name = present_name(status.state, request.args.get("id", ""), request.args.get("name", ""))
    record = control.find_task(status.state, name, removed_too=True)
    own = [problem for problem in status.current if problem.task == record.task.name]
    days, today = history.days(status, record), local_time(status.now, record.task.timezone).date()
    return render_template(
        "task.html",
        status=status,
        **_row(status, record),
        id=lasting_id(status.state, record),
        action=_action(record.task),
        problems=_with_links((one for one in own if one.level == "problem"), on_task_page=True),
        warnings=_with_links(one for one in own if one.level == "warning"),
        folder=os.path.normpath(g.settings.tasks.parent / os.path.expanduser(record.task.cwd)),
        slots=record.upcoming_slots(status.now, SLOTS),
        due_slot=claims.due_slot(record, status.now),
        scheduled=next_due(status.state, record),
        edit_note=edits.note(record, status.now),
        earlier_steps=chains.ancestors(status.state, record)[::-1],
        later_steps=chains.descendants(status.state, record),
        months=year_calendar.months(days, today),
        durations=charts.durations(days, today),
        entries=history.entries(status, [record]),
        token=os.urandom(8).hex(),
    )


def _action(task: Task) -> str:
    if task.url:
        return re.sub(r"(?<=://)(?:[^/]*:.*|[^/]*)@", f"{MASK}@", task.url)
    if isinstance(task.command, list):
        return shlex.join(task.command)
    return task.command or task.call or ""
