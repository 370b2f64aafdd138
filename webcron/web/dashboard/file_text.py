"""Editing the tasks file as text. It works however broken the file is."""

import difflib
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import Any

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from msgspec.structs import replace

from webcron.alerts.url_check import notify_problems
from webcron.manage import file_sync
from webcron.store import StoreError
from webcron.tasks_file import LAST_GOOD_FILE, TasksFile, writer
from webcron.tasks_file.parse import parse_file
from webcron.web.dashboard.task_form import require_editing

MAX_PROBLEMS_SHOWN, MAX_DIFF_LINES = 10, 200

blueprint = Blueprint("file_text", __name__)
blueprint.before_request(require_editing)


def _earlier_versions() -> dict[str, bytes]:
    found: dict[str, bytes | None] = {}
    with suppress(OSError):
        found["previous"] = writer.previous_path(g.settings.tasks).read_bytes()
    with suppress(StoreError), g.settings.open_store() as store:
        found["last good"] = store.read(LAST_GOOD_FILE)
    return {label: raw for label, raw in found.items() if raw}


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@blueprint.route("/file", methods=["GET", "POST"])
def edit() -> ResponseReturnValue:
    file, earlier = TasksFile(g.settings.tasks), _earlier_versions()
    on_disk, encoding = writer.decode(file.raw)
    loaded = (
        writer.decode(earlier.get(request.args.get("load", ""), file.raw))[0] or writer.NO_TASKS
    )
    text = _with_plain_line_ends(request.form.get("text", loaded))
    raw = text.replace("\n", "\r\n" if "\r\n" in on_disk else "\n").encode(encoding, "replace")
    parsed = parse_file(raw, file.name)
    if parsed.options and (parsed.options.notify or any(t.notify for t in parsed.tasks.values())):
        with suppress(StoreError):
            tasks, variables = parsed.tasks.values(), g.settings.read_variables()
            found = notify_problems(parsed.options, tasks, variables)
            # What is wrong in WEBCRON_NOTIFY can't be corrected in this file.
            found = [p for p in found if '"notify"' in str(p.key)]
            parsed.problems += [replace(problem, key="notify") for problem in found]
    has_problems = any(problem.level == "problem" for problem in parsed.problems)
    page: dict[str, Any] = {"error": "" if file.missing else file.error}
    is_saving = "save" in request.form or "force" in request.form
    if is_saving and request.form.get("version") != file.digest and raw != file.raw:
        diff = difflib.unified_diff(
            _with_plain_line_ends(on_disk).split("\n"), text.split("\n"), n=1, lineterm=""
        )
        page["conflict"] = "\n".join(islice(diff, 2, MAX_DIFF_LINES))
    elif is_saving and parsed.options and (not has_problems or "force" in request.form):
        try:
            _save(file, raw)
            flash("The tasks file is saved.")
            return redirect(url_for("views.overview"))
        except writer.EditRefused as refusal:
            page["error"] = str(refusal)
    by_line = defaultdict(list)
    for problem in sorted(parsed.problems, key=lambda one: one.level)[:MAX_PROBLEMS_SHOWN]:
        by_line[writer.line_of(problem, text)].append(problem)
    html = render_template(
        "file.html",
        **page,
        text=text,
        lines=text.split("\n"),
        version=file.digest if is_saving else request.form.get("version", file.digest),
        problems=by_line,
        has_problems=has_problems,
        may_force=has_problems and parsed.options is not None,
        earlier=[label for label, old in earlier.items() if old != file.raw],
    )
    return html, 409 if "conflict" in page else 422 if is_saving else 200


def _save(file: TasksFile, raw: bytes) -> None:
    # A damaged store must not stand in the way of fixing the file.
    with suppress(StoreError):
        file_sync.sync_tasks_file(g.settings)
    if TasksFile(file.path).raw != raw:
        writer.save_file(file, raw)
    with suppress(StoreError):
        file_sync.sync_tasks_file(g.settings)
