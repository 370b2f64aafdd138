"""The queue, trial alerts, importing, backup and restore."""

import hashlib
import json
import os
import time
from contextlib import suppress
from typing import Any

from flask import Blueprint, Response, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.core.text import plural
from webcron.scheduler import control
from webcron.scheduler.queue import cancel_runs, retry_run
from webcron.scheduler.status import Status
from webcron.store import StoreError
from webcron.store.backup import (
    CHUNK_SIZE,
    CONTENTS,
    COPY_PREFIX,
    copy_to_file,
    make_backup,
    read_backup,
)
from webcron.tasksfile import MAX_FILE_SIZE, importers
from webcron.tasksfile.edit import EditRefused, TasksFileEditor
from webcron.tasksfile.importers.result import UnreadableFile
from webcron.web.dashboard.editor import require_editing
from webcron.web.dashboard.views import ROWS, page_of

MAX_BACKUP_SIZE = 64 * 1024 * 1024
LOCK_TIMEOUT = 5
UPLOAD_PREFIX = "uploaded-"

blueprint = Blueprint("tools", __name__)


def _render_index(**results: Any) -> str:
    with g.settings.open_store() as store:
        copies = [name for name in store.list_documents(COPY_PREFIX) if name.endswith(".json")]
    limit = MAX_BACKUP_SIZE // 2**20
    return render_template(
        "tools.html", contents=CONTENTS, copies=copies[::-1], limit=limit, **results
    )


@blueprint.get("/tools")
def index() -> str:
    return _render_index()


@blueprint.post("/trial-alert")
def trial_alert() -> str:
    try:
        return _render_index(answers=control.send_trial_alert(g.settings))
    except StoreError as error:
        return _render_index(alert_error=str(error))


@blueprint.get("/queue")
def queue() -> str:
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
    return redirect(url_for("tools.queue"))


@blueprint.post("/queue/retry")
def retry() -> ResponseReturnValue:
    try:
        retry_run(g.settings, request.form["key"])
        flash("Queued again.")
    except control.NoSuchTask:
        flash("That run has been retried or cancelled already.")
    except StoreError as error:
        flash(str(error))
    return redirect(url_for("tools.queue"))


@blueprint.route("/import", methods=["GET", "POST"])
def import_jobs() -> ResponseReturnValue:
    require_editing()
    upload, text = request.files.get("file"), request.form.get("text", "")
    format, base = request.form.get("format", "crontab"), request.form.get("base", "").strip()
    page: dict[str, Any] = {}
    try:
        if upload and upload.filename:
            text = importers.decode(upload.read(MAX_FILE_SIZE + 1))
            format = importers.format_of(upload.filename) if format == "crontab" else format
        if format == "vercel" and not base.lower().startswith(("http://", "https://")):
            raise UnreadableFile("vercel.json has only paths: give your site's URL, with https://.")
        if request.method == "POST":
            editor = TasksFileEditor(g.settings.tasks)
            tasks, notes = importers.plan_import(
                importers.read_jobs(text.encode(), format, base), editor
            )
            preview = json.dumps(tasks, indent=2, ensure_ascii=False)
            page = {"count": len(tasks), "notes": notes, "preview": preview}
            # Only what was previewed is added. After a double click, nothing is left to add.
            if "add" in request.form and (not tasks or request.form["add"] == _digest(preview)):
                if tasks:
                    editor.add(tasks)
                    editor.save()
                    with suppress(StoreError):
                        control.sync_tasks_file(g.settings)
                flash(
                    f"Added {plural(len(tasks), 'task')}."
                    if tasks
                    else "They are in the tasks file."
                )
                return redirect(url_for("views.overview"))
            page["digest"] = _digest(preview)
    except (UnreadableFile, EditRefused) as error:
        page = {"error": str(error), "of_file": isinstance(error, EditRefused)}
    html = render_template(
        "import.html", text=text, format=format, base=base, formats=importers.FORMATS, **page
    )
    return html, 422 if "error" in page else 200


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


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


@blueprint.post("/restore")
def restore() -> ResponseReturnValue:
    """An upload is kept in the store until the question is answered, perhaps to another worker."""
    require_editing()
    upload, name = request.files.get("file"), request.form.get("name", "")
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
            with copy_to_file(store.read_chunks(name)) as file:
                if "confirm" not in request.form:
                    return render_template("restore.html", name=name, backup=read_backup(file))
                notes = control.restore(g.settings, store, file, LOCK_TIMEOUT)[0]
            if name.startswith(UPLOAD_PREFIX):
                store.delete(name)
        except StoreError as error:
            retry_name = name if name in store.list_documents(UPLOAD_PREFIX) else None
            return _render_index(restore_error=str(error), retry_name=retry_name), 422
    for note in notes:
        flash(note)
    return redirect(url_for("views.overview"))
