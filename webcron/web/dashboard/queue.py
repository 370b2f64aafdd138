"""The page of queued runs."""

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.manage.queue import cancel_runs, retry_runs
from webcron.manage.status import Status
from webcron.store.queue import RunFilter
from webcron.web.dashboard.views import ROWS, page_of

blueprint = Blueprint("queue", __name__)


@blueprint.get("/queue")
def index() -> str:
    with g.settings.open_store() as store:
        size = store.open_queue().size() if store.has_queue() else 0
        page, pages = page_of(size)
        runs = store.open_queue().page(RunFilter(), (page - 1) * ROWS, ROWS) if size else []
    return render_template(
        "queue.html", status=Status(g.settings), runs=runs, size=size, page=page, pages=pages
    )


@blueprint.post("/queue/cancel")
def cancel() -> ResponseReturnValue:
    removed = cancel_runs(
        g.settings, RunFilter([request.form["state"]], key=request.form["key"])
    ).counts
    flash("Cancelled." if removed else "That run is no longer waiting or failed.")
    return redirect(url_for("queue.index"))


@blueprint.post("/queue/retry")
def retry() -> ResponseReturnValue:
    count = retry_runs(g.settings, RunFilter(key=request.form["key"]))
    flash(
        "Queued again."
        if count
        else "That run is no longer failed, or one with its key is waiting."
    )
    return redirect(url_for("queue.index"))
