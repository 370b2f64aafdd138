"""Converting a store of format 1, which release 0.1.0 wrote, to the present format."""

import hashlib
from typing import Any, NamedTuple

from msgspec import Struct, convert, json

from webcron.core.models import MAIN_LANE, Alert, Meta, State, TaskState
from webcron.store import snapshot
from webcron.store.base import STATE, Store, StoreError
from webcron.store.userstate import UserState

COPY = "state.format-1.json"
LOCK_TIMEOUT = 3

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


class Converted(NamedTuple):
    state: State
    user_state: dict[str | None, str]


def convert_format_1(raw: bytes) -> Converted:
    tables = json.decode(raw, type=_Tables)
    [meta], tasks = tables.meta.values(), snapshot.in_order(tables.tasks)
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
        snapshot.in_order(tables.alerts),
    )
    texts = {task: convert(text, str) for task, text in user_state.items() if text != "{}"}
    return Converted(state, texts)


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


def migrate(store: Store) -> None:
    """Safe to interrupt and to repeat: only its last write, of state.json, has any effect."""
    lock = None
    if not any(held.lane == MAIN_LANE for held in store.locks):
        try:
            lock = store.wait_for_lock(MAIN_LANE, LOCK_TIMEOUT)  # An old runner may be at work.
        except StoreError:
            if _read_old_state(store):
                raise
    try:
        store.restrict_access()
        # The old release writes pauses and delivered alerts without the lock, hence the loop.
        while raw := _read_old_state(store):
            state, texts = convert_format_1(raw)
            store.write(COPY, [raw])
            user_state = UserState(store, state.meta.store_id)
            user_state.delete_stale()
            for task, text in texts.items():
                user_state.write(task, text)
            store.compare_and_swap(STATE, raw, snapshot.encode(state, 0))
    finally:
        if lock:
            store.unlock(lock)


def _read_old_state(store: Store) -> bytes | None:
    raw = store.read(STATE)
    return raw if raw and snapshot.decode(raw).format < snapshot.FORMAT else None
