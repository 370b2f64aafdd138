"""Reading a state of format 1, which release 0.1.0 wrote."""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct, convert

from webcron.alerts.models import Alert
from webcron.core.state import Meta, State, TaskState
from webcron.store.base import STATE, in_order
from webcron.store.snapshot import DAMAGE_ERRORS, Snapshot, damage_error

# For each group of a task's fields: the name in format 1, and the name now.
_GROUPS = {
    "definition": {"typed": "raw_entry", "broken": "broken", "removed": "removed_at"},
    "position": {
        **{name: name for name in ("paused", "anchor", "next_slot", "retry_at")},
        **{name: name for name in ("slot", "used", "used_before")},
        "seen": "schedule_since",
        "planned": "planned_at",
        "rescheduled_at": "reschedule_at",
    },
    "last_run": {
        "last_start": "started",
        "last_scheduled_start": "scheduled_start",
        "last_success": "success",
        "last_outcome": "outcome",
    },
    "failure": {"failures": "attempts", "failing": "message"},
}


class _Tables(Struct):
    meta: dict[int, dict[str, Any]]
    tasks: dict[int, dict[str, Any]]
    alerts: dict[int, Alert]


def decode(raw: bytes) -> Snapshot:
    try:
        return _convert(raw)
    except DAMAGE_ERRORS:
        raise damage_error(STATE, raw) from None


def _convert(raw: bytes) -> Snapshot:
    tables = msgspec.json.decode(raw, type=_Tables)
    [meta], tasks = tables.meta.values(), in_order(tables.tasks)
    user_state: dict[str | None, str] = {None: meta.get("shared", "{}")}
    user_state |= {old["task"]["name"]: old.get("kept", "{}") for old in tasks}
    problems = [{"cause": "file", "message": message} for message in meta.get("problems", [])]
    # The id comes from the content, so a migration that is repeated writes the same documents.
    # Without a digest, the next pass reads the tasks file again, by this version's rules.
    changes: dict[str, Any] = {"store_id": hashlib.sha256(raw).hexdigest()[:16], "file_digest": ""}
    alerted_at = meta.get("problems_alerted_at") if meta.get("problems_alerted") else None
    changes |= {"file_problems": problems, "problems_alert": {"alerted_at": alerted_at}}
    changes["created"] = min((old["seen"] for old in tasks), default=meta.get("last_pass", 0))
    state = State(
        convert(meta | changes, Meta),
        {record.task.name: record for record in map(_convert_task, tasks)},
        in_order(tables.alerts),
    )
    texts = {task: convert(text, str) for task, text in user_state.items() if text != "{}"}
    return Snapshot(state, format=1, user_state=texts)


def _convert_task(old: dict[str, Any]) -> TaskState:
    new = {
        group: {name: old[old_name] for old_name, name in names.items() if old_name in old}
        for group, names in _GROUPS.items()
    }
    new["definition"]["task"] = old["task"] | {"schedule_text": old["task"].get("when", "")}
    new["failure"]["alert"] = {"alerted_at": old.get("alerted")}
    if running := old.get("running"):
        new["last_run"]["running"] = running | {"schedule_since": running["seen"]}
    return convert(new, TaskState)
