"""The Settings page: the top level of the tasks file, where alerts go, and secrets."""

import hmac
import re
from functools import cache
from typing import Any
from zoneinfo import available_timezones

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from webcron.alerts import setup as alert_setup
from webcron.alerts.send_test import send_test_alert
from webcron.alerts.urls import ENCRYPTIONS
from webcron.manage import file_sync
from webcron.manage.secrets import set_secret, used_secrets
from webcron.store import StoreError
from webcron.tasks_file.keys import TOP_KEYS
from webcron.tasks_file.writer import EditRefused, TasksFileEditor
from webcron.text import utf8
from webcron.web.dashboard.auth import is_refresh
from webcron.web.dashboard.form_fields import shown
from webcron.web.dashboard.links import secrets_link
from webcron.web.dashboard.task_form import require_editing

LABELS = {
    "site": "Site name",
    "timezone": "Time zone",
    "stay_awake": "Stay awake",
    "budget": "Budget",
    "late_after": "Late after",
}

blueprint = Blueprint("settings", __name__)
blueprint.before_request(require_editing)
blueprint.add_app_template_global(secrets_link)


@blueprint.app_template_global()
@cache
def zone_names() -> list[str]:
    """The zones that are named after a place, which follow its daylight saving."""
    places = (name for name in available_timezones() if re.match(r"(?!Etc)[A-Z]\w+/", name))
    return ["UTC", *sorted(places)]


def _render(editor: TasksFileEditor, **page: Any) -> str:
    variables, top = g.settings.read_variables(), editor.top
    saved = {key: shown(top.get(key)) for key in LABELS}
    return render_template(
        "settings.html",
        **{"errors": {}, "answers": {}, "values": saved, "seen": saved} | page,
        labels=LABELS,
        keys=TOP_KEYS,
        encryptions=ENCRYPTIONS,
        secrets=used_secrets(g.settings, editor).values(),
        destinations=[
            (_handle(entry), entry.place, alert_setup.describe(entry, variables))
            for entry in alert_setup.site_entries(g.settings, editor)
        ],
    )


def _handle(entry: alert_setup.Entry) -> str:
    """Names an entry in a form. The entry itself may be a secret."""
    return hmac.digest(utf8(g.settings.password), utf8(repr(entry)), "sha256").hex()[:16]


def _done(message: str) -> ResponseReturnValue:
    flash(message)
    return redirect(url_for("settings.index"))


@blueprint.route("/settings", methods=["GET", "POST"])
def index() -> ResponseReturnValue:
    editor = TasksFileEditor(g.settings.tasks)
    if request.method == "GET":
        return _render(editor)
    present = {key: shown(editor.top.get(key)) for key in LABELS}
    values, errors = dict(present), {}
    for key, in_file in present.items():
        seen = request.form.get(f"seen_{key}", in_file)
        if (typed := request.form.get(key, seen).strip()) in (seen, in_file):
            continue
        values[key] = typed
        try:
            editor.set_option(key, typed or None)
            if typed:
                TOP_KEYS[key].parse(typed)
            if seen != in_file:
                raise ValueError(
                    f"someone else has set it to {in_file or 'nothing'}: save again to keep yours"
                )
        except ValueError as error:
            errors[key] = str(error)
    if errors:
        return _render(
            TasksFileEditor(g.settings.tasks), values=values, seen=present, errors=errors
        ), 422
    editor.save()
    file_sync.sync_tasks_file(g.settings)
    return _done("The settings are saved.")


@blueprint.route("/settings/alerts", methods=["GET", "POST"])
def add_alerts() -> ResponseReturnValue:
    if request.method == "GET":
        return redirect(url_for("settings.index"))
    kind, code = "url" if "url" in request.form else "mail", 422
    try:
        if kind == "url":
            url = alert_setup.readable(request.form["url"])
        else:
            url = alert_setup.url_from_mail_fields(request.form)
        if "test" not in request.form:
            alert_setup.add_destination(g.settings, url)
            return _done("Alerts now go there. It is saved in .env.")
        error = next((error for _, error in send_test_alert(g.settings, url) if error), "")
        answer = (
            f"Not delivered: {error}." if error else "The test was delivered. Nothing is saved yet."
        )
        if not is_refresh():  # With no script, this is a new tab. A reload must send nothing.
            return _done(answer)
        code = 422 if error else 200
    except (EditRefused, StoreError) as refusal:
        answer = str(refusal)
    editor = TasksFileEditor(g.settings.tasks)
    return _render(editor, answers={kind: answer}, is_error=code != 200), code


@blueprint.post("/settings/alerts/remove")
def remove_alerts() -> ResponseReturnValue:
    editor = TasksFileEditor(g.settings.tasks)
    for entry in alert_setup.site_entries(g.settings, editor):
        if _handle(entry) == request.form["entry"]:
            alert_setup.remove_destination(g.settings, editor, entry)
            return _done(f"That destination is removed from {entry.place}.")
    return _done("That destination is removed already.")


@blueprint.route("/settings/secrets", methods=["GET", "POST"])
def change_secret() -> ResponseReturnValue:
    if request.method == "GET":
        return redirect(url_for("settings.index", _anchor="secrets"))
    name = request.form["name"]
    # A browser sends each line break as CRLF, whatever was typed.
    value = None if "remove" in request.form else request.form["value"].replace("\r\n", "\n")
    try:
        set_secret(g.settings, name, value)
    except (EditRefused, StoreError) as refusal:
        return render_template("notice.html", title="That did not work", text=refusal), 422
    return _done(f"{name} is {'saved in' if value else 'removed from'} .env.")
