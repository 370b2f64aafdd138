"""The page of queued runs."""

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.manage import control
from webcron.manage.queue import cancel_runs, retry_run
from webcron.manage.status import Status
from webcron.store import StoreError
from webcron.web.dashboard.views import ROWS, page_of

blueprint = Blueprint("queue", __name__)


@blueprint.get("/queue")
def index() -> str:
    with g.settings.open_store() as store:
        size = store.open_queue().size() if store.has_queue() else 0
        page, pages = page_of(size)
        runs = store.open_queue().page((page - 1) * ROWS, ROWS) if size else []
    return render_template(
        "queue.html", status=Status(g.settings), runs=runs, size=size, page=page, pages=pages
    )


@blueprint.post("/queue/cancel")
def cancel() -> ResponseReturnValue:
    removed = cancel_runs(g.settings, request.form["key"], request.form.get("state"))
    flash("Cancelled." if removed else "That run is no longer waiting or failed.")
    return redirect(url_for("queue.index"))


@blueprint.post("/queue/retry")
def retry() -> ResponseReturnValue:
    try:
        retry_run(g.settings, request.form["key"])
        flash("Queued again.")
    except control.NoSuchTask:
        flash("That run has been retried or cancelled already.")
    except StoreError as error:
        flash(str(error))
    return redirect(url_for("queue.index"))
