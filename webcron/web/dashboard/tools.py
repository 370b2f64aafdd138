"""The Tools page: trial alerts, backup and restore."""

import os
import time
from typing import Any

from flask import Blueprint, Response, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.manage.restore import restore_site
from webcron.manage.testalert import send_trial_alert
from webcron.store import StoreError
from webcron.store.backup import (
    CHUNK_SIZE,
    CONTENTS,
    COPY_PREFIX,
    copy_to_file,
    make_backup,
    read_backup,
)
from webcron.web.dashboard.editor import require_editing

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
        return _render_index(answers=send_trial_alert(g.settings))
    except StoreError as error:
        return _render_index(alert_error=str(error))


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
                notes = restore_site(g.settings, store, file, LOCK_TIMEOUT)[0]
            if name.startswith(UPLOAD_PREFIX):
                store.delete(name)
        except StoreError as error:
            retry_name = name if name in store.list_documents(UPLOAD_PREFIX) else None
            return _render_index(restore_error=str(error), retry_name=retry_name), 422
    for note in notes:
        flash(note)
    return redirect(url_for("views.overview"))
