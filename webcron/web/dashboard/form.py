"""Between a task as the file spells it and the fields of the form."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from webcron.tasksfile import jsonc
from webcron.tasksfile.keys import ACTIONS, CHOICES, PARENT_KEYS, SCHEDULES, TASK_KEYS

CHECKBOXES = {
    "enabled": True,
    "day_and_weekday": False,
    "wall_clock": False,
}  # With their defaults.
_JSON_FIELDS = ("headers", "args", "env")


def fields_of(entry: Mapping[str, Any]) -> dict[str, str]:
    fields = {key: _shown(entry.get(key)) for key in TASK_KEYS}
    for key, default in CHECKBOXES.items():
        is_on = default
        with suppress(ValueError):
            is_on = TASK_KEYS[key].parse(entry.get(key))
        fields[key] = "on" if is_on else ""
    for choice, kinds in CHOICES.items():
        fields[choice] = next((kind for kind in kinds if fields[kind]), kinds[0])
    return fields


def _shown(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def entry_of(
    fields: Mapping[str, str], old: Mapping[str, Any], dropped: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The task, and errors by field. What the person has not touched stays as it was typed."""
    entry = {key: value for key, value in old.items() if key not in dropped}
    before, errors = fields_of(old), {}
    for key in TASK_KEYS:
        kinds, text = (
            PARENT_KEYS.get(key, (key,)),
            fields.get(key, "").replace("\r\n", "\n").strip(),
        )
        if kinds[0] in SCHEDULES + ACTIONS and not set(kinds) & set(map(fields.get, CHOICES)):
            entry.pop(key, None)
        elif key == "on_demand":
            entry[key] = True
        elif text != before[key].replace("\r\n", "\n").strip():
            try:
                entry[key] = _value(key, text, old.get(key))
            except ValueError as error:
                errors[key] = f"{error}; write it like {TASK_KEYS[key].example}"
            if entry.get(key) is None:
                entry.pop(key, None)
    return entry, errors


def _value(key: str, text: str, old: Any) -> Any:
    if key in CHECKBOXES:
        return None if bool(text) == CHECKBOXES[key] else bool(text)
    if text and key in _JSON_FIELDS:
        return jsonc.parse(text)
    # `[ -e file ] && ...` is a shell line, not a list.
    if key in ("daily", "days") and text.startswith("["):
        return jsonc.parse(text)
    if key == "command" or (key == "body" and isinstance(old, dict | list)):
        with suppress(ValueError):
            if isinstance(value := jsonc.parse(text), list if key == "command" else dict | list):
                return value
    return int(text) if key == "retries" and text.isdecimal() else text or None
