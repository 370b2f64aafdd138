"""The Tools page: test alerts, backup and restore."""

import os
import time
from typing import Any

from flask import (
    Blueprint,
    Response,
    flash,
    g,
    redirect,
    render_template,
    request,
    session,
    url_for,
)
from flask.typing import ResponseReturnValue
from markupsafe import Markup

from webcron.alerts.send_test import send_test_alert
from webcron.backup.file import CHUNK_SIZE, CONTENTS, copy_to_file, estimated_size, read_backup
from webcron.backup.restore import COPY_PREFIX, hold_lanes
from webcron.backup.site import Restore, back_up_site
from webcron.manage.status import Status
from webcron.store import StoreError
from webcron.store.base import LaneBusy
from webcron.tasks_file.writer import EditRefused
from webcron.web.dashboard.task_form import require_editing

MAX_BACKUP_SIZE = 64 * 1024 * 1024
LOCK_TIMEOUT = 2
CONFIRMED_FOR = 30  # Seconds in which the waiting page must ask again.
MAX_ANSWERS = 20  # They travel in the cookie.
UPLOAD_PREFIX = "uploaded-"

blueprint = Blueprint("tools", __name__)


def _render_index(**results: Any) -> str:
    with g.settings.open_store() as store:
        copies = [name for name in store.list_documents(COPY_PREFIX) if name.endswith(".json")]
        size = estimated_size(store) / 2**20
    limit = MAX_BACKUP_SIZE // 2**20
    return render_template(
        "tools.html", contents=CONTENTS, copies=copies[::-1], size=size, limit=limit, **results
    )


@blueprint.get("/tools")
def index() -> str:
    return _render_index()


@blueprint.post("/test-alert")
def test_alert() -> ResponseReturnValue:
    try:
        for label, error in send_test_alert(g.settings)[:MAX_ANSWERS]:
            flash(f"{label}: {error or 'delivered'}", "error" if error else "message")
    except StoreError as refusal:
        if Status(g.settings).state.has_destinations:
            flash(str(refusal), "error")
        else:
            flash("No alerts are set up yet.", "no alerts")
    return redirect(url_for("settings.index" if "back" in request.form else "tools.index"))


@blueprint.get("/backup")
def backup() -> Response:
    store = g.settings.open_store()
    try:
        chunks = back_up_site(g.settings, store)
    except StoreError:
        store.close()
        raise
    name = time.strftime("webcron-backup-%Y%m%d-%H%M.json", time.gmtime())
    headers = {"Content-Disposition": f"attachment; filename={name}"}
    response = Response(chunks, mimetype="application/json", headers=headers)
    response.call_on_close(store.close)
    return response


@blueprint.route("/restore", methods=["GET", "POST"])
def restore() -> ResponseReturnValue:
    """An upload is kept in the store until the question is answered, perhaps to another worker.

    On a busy site, the waiting page repeats a confirmed restore by reloading itself.
    """
    require_editing()
    upload, name = request.files.get("file"), request.values.get("name", "")
    waiting_name, until = session.pop("restore", ("", 0))
    is_waiting = request.method == "GET" and name == waiting_name and time.time() < until
    if request.method != "POST" and not is_waiting:
        return redirect(url_for("tools.index"))
    is_confirmed = is_waiting or "confirm" in request.form
    with g.settings.open_store() as store:
        try:
            if upload and upload.filename:
                read_backup(upload.stream)
                for old in store.list_documents(UPLOAD_PREFIX):
                    store.delete(old)
                name = f"{UPLOAD_PREFIX}{os.urandom(8).hex()}.json"
                upload.stream.seek(0)
                store.write(name, iter(lambda: upload.stream.read(CHUNK_SIZE), b""))
            if name not in store.list_documents(UPLOAD_PREFIX) + store.list_documents(COPY_PREFIX):
                used = "That upload has been restored or replaced already."
                raise StoreError(used if name else "Choose a backup file first.")
            if is_confirmed:  # First, because reading a large backup outlasts a reservation.
                hold_lanes(store, LOCK_TIMEOUT)
            with copy_to_file(store.read_chunks(name)) as file:
                planned = Restore(g.settings, store, file, with_tasks=True)
                missing = [_with_link(*item) for item in planned.missing().items()]
                if not is_confirmed:
                    changes = planned.changes()
                    return render_template(
                        "restore.html", name=name, changes=changes, missing=missing
                    )
                planned.apply(LOCK_TIMEOUT)
            if name.startswith(UPLOAD_PREFIX):
                store.delete(name)
        except LaneBusy as busy:
            session["restore"] = name, time.time() + CONFIRMED_FOR
            headers = {"Refresh": f"1; url={url_for('tools.restore', name=name)}"}
            return render_template("restore.html", waiting=str(busy)), 202, headers
        except (StoreError, EditRefused) as error:
            retry_name = name if name in store.list_documents(UPLOAD_PREFIX) else None
            return _render_index(restore_error=str(error), retry_name=retry_name), 422
    flash("Restored. Tools has what it replaced, in case you want to go back.")
    for note in missing:
        flash(note, "error")
    return redirect(url_for("views.overview"))


def _with_link(section: str, note: str) -> Markup:
    url = url_for("settings.index", _anchor=section)
    return Markup('{} <a href="{}">Set up {}</a>').format(note, url, section)
