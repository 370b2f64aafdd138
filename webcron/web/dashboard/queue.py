"""The page of queued runs."""

import time
from typing import Any, get_args

from flask import Blueprint, abort, flash, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from msgspec.structs import replace

from webcron.core.schedules import OnDemand
from webcron.manage.status import Status
from webcron.queue import manage as manage_queue
from webcron.queue.health import run_name
from webcron.queue.models import QueuedRun, RunState
from webcron.queue.table import MAX_CLOSED, OPEN_STATES, RunFilter
from webcron.text import one_line, plural, quoted, shorten
from webcron.web.dashboard.auth import is_refresh
from webcron.web.dashboard.views import ROWS, page_of

STATES = get_args(RunState)
MAX_SEARCH_LENGTH = 500

blueprint = Blueprint("queue", __name__)


@blueprint.app_template_global()
def has_queue(status: Status | None) -> bool:
    """Return whether the site has queued runs, or a task that is meant for them.

    The session keeps the answer, so that a page with no `status` need not read the state.
    """
    if status is None and "has_queue" in session:
        return bool(session["has_queue"])
    status = status or Status(g.settings)
    queue, schedules = status.state.queue, (one.task.schedule for one in status.tasks.values())
    found = bool(queue.size or queue.totals or queue.error) or OnDemand() in schedules
    # A refresh sets no cookie, because that could overwrite a newer one.
    if found != session.get("has_queue") and not is_refresh():
        session["has_queue"] = found
    return found


def _search() -> dict[str, Any]:
    found = {name: one_line(request.values.get(name, "")) for name in ("task", "state", "q")}
    if len(found["q"]) > MAX_SEARCH_LENGTH:
        abort(400, f"Search for at most {MAX_SEARCH_LENGTH} characters.")
    return {name: value for name, value in found.items() if value}


def _filter(status: Status) -> RunFilter:
    search = _search()
    state = search.get("state", "")
    states = STATES if state == "all" else [state] if state in STATES else OPEN_STATES
    return replace(
        manage_queue.runs_of(status.state, search.get("task"), states),
        text=search.get("q", "").strip(),
    )


@blueprint.get("/queue")
def index() -> str:
    which, runs, counts = _filter(status := Status(g.settings)), [], {}
    page, pages = 1, 1
    with g.settings.open_store() as store:
        if store.has_queue():
            table = store.open_queue()
            counts = {one: table.count(replace(which, states=[one])) for one in which.states}
            page, pages = page_of(sum(counts.values()))
            runs = table.page(which, (page - 1) * ROWS, ROWS)
    return render_template(
        "queue.html",
        status=status,
        runs=runs,
        counts=counts,
        search=_search(),
        states=STATES,
        page=page,
        pages=pages,
    )


def _chosen() -> tuple[RunFilter, str]:
    """One row, or all that the filter showed. Also a name for the one row."""
    status, form = Status(g.settings), request.form
    if "id" not in form:
        which = _filter(status)
        states = [state for state in which.states if state != "running"] or ["done"]
        return replace(which, states=states, queued_by=_number("shown_at")), ""
    which = RunFilter((), id=int(_number("id")))
    with g.settings.open_store() as store:
        runs = store.open_queue().page(which, 0, 1) if store.has_queue() else []
    # Only in the state that the person saw.
    return replace(which, states=[one_line(form.get("seen", ""))]), _name(status, runs)


def _number(name: str) -> float:
    number = request.form.get(name, -1.0, type=float)
    return number if 0 <= number < 2**53 else abort(400)


def _name(status: Status, runs: list[QueuedRun]) -> str:
    if not runs:
        return "that run"
    [run] = runs
    name = f"the run {shorten(run_name(run), 200)} of {quoted(status.state.name_for_id(run.task))}"
    return (
        name if run.args == "{}" else f"{name} with {shorten(status.mask.in_json(run.args), 200)}"
    )


def _back(message: str, undo: str = "") -> ResponseReturnValue:
    flash(message, f"undo:{undo}" if undo else "message")
    return redirect(url_for("queue.index", **_search(), page=request.form.get("page", type=int)))


@blueprint.get("/queue/cancel")
def confirm_cancel() -> ResponseReturnValue:
    """Ask before cancelling all that the search finds, and say what Undo can't bring back."""
    now = time.time()
    which = replace(_filter(Status(g.settings)), queued_by=now)
    counts = {
        state: manage_queue.count_runs(g.settings, replace(which, states=[state]))
        for state in ("waiting", "failed")
        if state in which.states
    }
    if not (total := sum(counts.values())):
        return _back("No run is left to cancel.")
    closed = manage_queue.count_runs(g.settings, RunFilter(("done", "cancelled")))
    return render_template(
        "cancel.html",
        counts=counts,
        total=total,
        kept=MAX_CLOSED,
        displaced=min(closed, closed + total - MAX_CLOSED),
        search=_search(),
        now=now,
    )


@blueprint.post("/queue/cancel")
def cancel() -> ResponseReturnValue:
    which, name = _chosen()
    counts, mark = manage_queue.cancel_runs(g.settings, which)
    if not counts:
        return _back(f"Nothing was cancelled: {name or 'each of those runs'} has started or gone.")
    limit = f" Undo can put back {MAX_CLOSED:,} of them." * (counts.total() > MAX_CLOSED)
    return _back(f"Cancelled {name or plural(counts.total(), 'run')}.{limit}", mark)


@blueprint.post("/queue/undo")
def undo() -> ResponseReturnValue:
    count = manage_queue.undo_cancel(g.settings, one_line(request.form["mark"]))
    none = "Nothing was put back: it is undone already, no longer kept, or a newer run has its key."
    return _back(f"Put back {plural(count, 'run')}." if count else none)


@blueprint.post("/queue/retry")
def retry() -> ResponseReturnValue:
    which, name = _chosen()
    failed = manage_queue.count_runs(g.settings, replace(which, states=["failed"]))
    if "failed" in which.states and (count := manage_queue.retry_runs(g.settings, which)):
        left = max(failed - count, 0)
        rest = f" {plural(left, 'run')} stayed failed: only one run of a key can wait." * bool(left)
        return _back(f"Queued {name or plural(count, 'run')} again.{rest}")
    cause = "is no longer failed, or a run with its key is waiting"
    return _back(f"Nothing was queued again: {name or 'each of those runs'} {cause}.")
