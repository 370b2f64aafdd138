"""The page that imports jobs from another scheduler."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron import importers
from webcron.alerts.urls import has_mail
from webcron.importers.result import UnreadableFile
from webcron.manage import file_sync
from webcron.manage.secrets import used_secrets
from webcron.manage.status import Status
from webcron.store import StoreError
from webcron.tasks_file import MAX_FILE_SIZE
from webcron.tasks_file.writer import EditRefused, TasksFileEditor
from webcron.text import plural
from webcron.web.dashboard.task_form import require_editing

MAX_NAMED_SECRETS = 10  # The notices travel in the cookie.
# The notes are worded for the command line. Here, each of these becomes a step in Settings.
_STEPS_IN_SETTINGS = (
    (r'set "timezone"', "pick the time zone", "timezone"),
    (r'set "stay_awake"', "set Stay awake", "stay_awake"),
    (r"set up mail", "add mail", "alerts"),
    (r"part of the mail URL", "part of the mail settings", "alerts"),
    (r"set it in the environment or in \.env", "once they are added, set it", "secrets"),
)

blueprint = Blueprint("importing", __name__)


@blueprint.route("/import", methods=["GET", "POST"])
def import_jobs() -> ResponseReturnValue:
    require_editing()
    upload, text = request.files.get("file"), request.form.get("text", "")
    format, base = request.form.get("format", "crontab"), request.form.get("base", "").strip()
    page: dict[str, Any] = {}
    try:
        if upload and upload.filename and text.strip():
            raise UnreadableFile(
                "There is both text and a file. Empty the text, and choose the file again."
            )
        if upload and upload.filename:
            text = importers.decode(upload.read(MAX_FILE_SIZE + 1))
            format = importers.format_of(upload.filename) if format == "crontab" else format
        if format == "vercel" and not base.lower().startswith(("http://", "https://")):
            raise UnreadableFile("vercel.json has only paths: give your site's URL, with https://.")
        if request.method == "POST":
            editor = TasksFileEditor(g.settings.tasks)
            found = importers.read_jobs(text.encode(), format, base, has_mail=has_mail(g.settings))
            tasks, notes = importers.plan_import(found, editor, Status(g.settings).state.tasks)
            preview = json.dumps(tasks, indent=2, ensure_ascii=False)
            page = {"count": len(tasks), "notes": [*map(_with_link, notes)], "preview": preview}
            if tasks and request.form.get("add") == _digest(preview):  # Only what was previewed.
                editor.add(tasks)
                editor.save()
                with suppress(StoreError):
                    file_sync.sync_tasks_file(g.settings)
                flash(f"Added {plural(len(tasks), 'task')}.")
                for name in _unset_secrets(tasks)[:MAX_NAMED_SECRETS]:
                    flash(f"${{{name[:100]}}} is not set.")
                return redirect(url_for("views.overview"))
            page["digest"] = _digest(preview)
    except (UnreadableFile, EditRefused) as error:
        page = {"error": str(error), "of_file": isinstance(error, EditRefused)}
    html = render_template(
        "import.html", text=text, format=format, base=base, formats=importers.FORMATS, **page
    )
    return html, 422 if "error" in page else 200


def _with_link(note: str) -> tuple[str, str | None, str]:
    """The note in the dashboard's words, with the link to its next step and that link's label."""
    for pattern, words, anchor in _STEPS_IN_SETTINGS:
        if re.search(pattern, note):
            link = url_for("settings.index", _anchor=anchor)
            return re.sub(pattern, words, note), link, "Settings"
    if "use --format" in note:
        return note.replace("use --format", "choose the format"), "#format", "Format"
    return note, None, ""


def _unset_secrets(tasks: list[dict[str, Any]]) -> list[str]:
    names = {task["name"] for task in tasks}
    secrets = used_secrets(g.settings, TasksFileEditor(g.settings.tasks)).values()
    return [one.name for one in secrets if not one.is_set and names.intersection(one.tasks)]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
