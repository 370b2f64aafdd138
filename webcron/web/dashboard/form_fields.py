"""Converting between a task as it is written in the file and the fields of the form."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from webcron.tasks_file import jsonc
from webcron.tasks_file.cron import weekdays_in
from webcron.tasks_file.keys import ACTIONS, CHOICES, PARENT_KEYS, SCHEDULES, TASK_KEYS
from webcron.tasks_file.suggest import is_unknown, similar_key
from webcron.tasks_file.writer import to_json
from webcron.text import quoted

# With their defaults.
CHECKBOXES = {"enabled": True} | dict.fromkeys(
    ("day_and_weekday", "wall_clock", "reuse_process"), False
)
DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
FIELDS = [key for key in TASK_KEYS if key not in ("renamed_from", "on_demand")]
# `[ -e file ] && ...` and `{ a; b; }` are shell lines.
_BEGINS_LIKE_JSON = {
    "command": r"""[\[{]["'“]|\[\s+["'“][^"'”]*["'”]\s*(,|\]$)""",
    "body": r"""[\[{][\s\[{]*["'“]""",
    "daily": r"\[",
    **dict.fromkeys(("expect", "fail_if", "notify"), r'\[\s*"'),
    **dict.fromkeys(("headers", "args", "env"), "."),
}


def fields_of(entry: Mapping[str, Any]) -> dict[str, str]:
    fields = {key: shown(entry.get(key)) for key in FIELDS}
    for key, default in CHECKBOXES.items():
        is_on = default
        with suppress(ValueError):
            is_on = TASK_KEYS[key].parse(entry.get(key))
        fields[key] = "on" if is_on else ""
    with suppress(ValueError):
        numbers = weekdays_in(TASK_KEYS["days"].parse(entry.get("days")))
        fields["days"] = ",".join(day for n, day in enumerate(DAYS, 1) if n % 7 in numbers)
    if isinstance(times := entry.get("daily"), list):
        fields["daily"] = ", ".join(map(shown, times))
    for key in ("expect", "fail_if", "after", "notify"):
        if isinstance(texts := entry.get(key), list) and not any(
            "\n" in shown(one) for one in texts
        ):
            fields[key] = "\n".join(map(shown, texts))
    for group, kinds in CHOICES.items():
        fields[group] = next((kind for kind in kinds if entry.get(kind)), kinds[0])
    return fields


def shown(value: Any) -> str:
    return (value or "") if value is None or isinstance(value, str) else to_json(value)


def applies(key: str, fields: Mapping[str, str]) -> bool:
    """Whether the form shows this key, given the kinds of schedule and action that are chosen."""
    kinds = PARENT_KEYS.get(key, (key,))
    return kinds[0] not in SCHEDULES + ACTIONS or any(fields.get(g) in kinds for g in CHOICES)


def other_keys(entry: Mapping[str, Any]) -> dict[str, str]:
    """The keys that no field shows, with their values. They stay unless the person drops them."""
    fields = fields_of(entry)
    hidden = (key for key in entry if key not in TASK_KEYS or not applies(key, fields))
    return {key: shown(entry[key]) for key in hidden if entry[key] is not None}


def with_spelling_fixed(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A misspelt key's value goes into the field that was meant, if that is empty."""
    fixed = dict(entry)
    for key in entry:
        meant = similar_key(key) if is_unknown(key, TASK_KEYS) else None
        if meant in TASK_KEYS and meant not in fixed and meant not in CHECKBOXES:
            fixed[str(meant)] = fixed.pop(key)
    return fixed


def entry_of(
    fields: Mapping[str, str], old: Mapping[str, Any], dropped: list[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The task, and errors by field. What the person has not touched stays as it was typed."""
    entry = {key: value for key, value in old.items() if key not in dropped}
    before, errors = fields_of(old), {}
    for key in TASK_KEYS:
        text = _normalized(fields.get(key, ""))
        if not applies(key, fields):
            is_new = applies(key, before) or text != _normalized(before.get(key, ""))
            if key in ("start", "until") and text and is_new:  # These two fields always show.
                errors[key] = (
                    "it only works with Daily, Every or Cron: empty it, or choose one of those"
                )
            if applies(key, before):  # The person has chosen another kind.
                entry.pop(key, None)
        elif key == "on_demand":
            entry[key] = entry.get(key) or True
        elif key in FIELDS and (text != _normalized(before[key]) or key in dropped):
            try:
                entry[key] = value = _value(key, text)
                if repeated := jsonc.repeated_keys(value, deep=True):
                    entry[key] = json.loads(to_json(value))
                    errors[key] = f"it has {quoted(repeated[0])} twice: keep one"
            except ValueError as error:
                errors[key] = f"{error}; write it as JSON, like {_example(key)}"
            if entry.get(key) is None:
                entry.pop(key, None)
    return entry, errors


def _example(key: str) -> str:
    return {"body": '{"full": true}', "command": '["php", "job.php"]'}.get(
        key, TASK_KEYS[key].example
    )


def _normalized(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def _value(key: str, text: str) -> Any:
    if key in CHECKBOXES:
        return None if bool(text) == CHECKBOXES[key] else bool(text)
    if key in _BEGINS_LIKE_JSON and re.match(_BEGINS_LIKE_JSON[key], text):
        return jsonc.parse(text)
    if key == "body" and text.startswith(("[", "{")):
        with suppress(ValueError):  # `[1, 2]` is JSON, and `[shop] done` is text.
            return jsonc.parse(text)
    if key in ("expect", "fail_if", "notify") and "\n" in text:
        return [line.strip() for line in text.split("\n") if line.strip()]
    if text and (key == "days" or (key == "daily" and "," in text)):
        return [part.strip() for part in text.split(",") if part.strip()]
    if key in ("retries", "catch_up") and re.fullmatch("[0-9]{1,9}", text):
        return int(text)
    return text or None


def _of_group(entry: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {k: v for k, v in entry.items() if PARENT_KEYS.get(k, (k,))[0] in CHOICES[group]}


def other_version(entry: Mapping[str, Any], key: str) -> str:
    """What `entry` has for this key, or in its place."""
    group = next((group for group, kinds in CHOICES.items() if key in kinds), None)
    if group and key not in entry:
        return to_json(_of_group(entry, group))[1:-1]
    return shown(entry.get(key)) or "nothing"


def merge(
    base: Mapping[str, Any],
    mine: Mapping[str, Any],
    theirs: Mapping[str, Any],
    edited: Collection[str],
) -> tuple[dict[str, Any], list[str]]:
    """Apply both edits of `base`. Also returns the keys in conflict, where `mine` wins.

    The `edited` fields count as changed in `mine`, even if they have the value of `base` again.
    """
    merged, conflicts, settled = dict(theirs), [], set[str]()
    for group in CHOICES:
        # Keys of different kinds of schedule, or of action, can't be mixed.
        old_keys, own_keys, other_keys = (_of_group(one, group) for one in (base, mine, theirs))
        kind = fields_of(mine)[group]
        is_changed = own_keys != old_keys or any(key in edited for key in (group, *own_keys))
        if is_changed and other_keys != old_keys and kind != fields_of(theirs)[group]:
            merged = {
                key: value for key, value in merged.items() if key not in other_keys
            } | own_keys
            conflicts.append(kind)
            settled |= {*old_keys, *own_keys}
    for key in [key for key in {**base, **mine, **theirs} if key not in settled]:
        old, own, other = (to_json(one.get(key)) for one in (base, mine, theirs))
        if own != old or (key in edited and other != old):
            conflicts += [key] if other not in (old, own) else []
            merged[key] = mine.get(key)
            if key not in mine:
                del merged[key]
    return merged, conflicts
