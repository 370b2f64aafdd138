"""What a person may have meant by an unknown key."""

import re
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from webcron.tasks_file import values
from webcron.tasks_file.keys import NOTE_KEYS, TASK_KEYS, TOP_KEYS, Key, weekly_advice
from webcron.text import quoted

_SYNONYMS_BY_KEY = {
    "every": "interval period",
    "cron": "schedule",
    "start": "from begin",
    "until": "end",
    "command": "cmd",
    "enabled": "disabled active paused suspend",
}
_SYNONYMS = {word: key for key, words in _SYNONYMS_BY_KEY.items() for word in words.split()}
_KNOWN = [*TOP_KEYS, *TASK_KEYS]


def _snake_case(key: str) -> str:
    return re.sub(r"[- ]|(?<=[a-z])(?=[A-Z])", "_", key[:100].strip()).lower()


@lru_cache(maxsize=1000)
def similar_key(key: str) -> str | None:
    word = _snake_case(key)
    # A looser match than 0.8 would take "tags" for "args".
    close = get_close_matches(word, _KNOWN, n=1, cutoff=0.8)
    return _SYNONYMS.get(word) or next(iter(close), None)


def _schedule_hint(key: str, value: object) -> str | None:
    """For keys that sound like a sibling of "daily"."""
    return {
        "hourly": 'write "every": "1h", or "cron": "15 * * * *" for a quarter past each hour',
        "weekly": weekly_advice(value),
        "monthly": 'write "cron": "0 9 1 * *" for 09:00 on the first of each month',
    }.get(_snake_case(key))


def is_unknown(key: str, keys: dict[str, Key]) -> bool:
    return key not in keys and not re.fullmatch(NOTE_KEYS, key)


def unknown_key_advice(key: str, value: object, keys: dict[str, Key]) -> str:
    in_task, meant = keys is TASK_KEYS, similar_key(key)
    if in_task and (hint := _schedule_hint(key, value)):
        return f"it is unknown: {hint}"
    if meant in keys:
        how = ' To switch a task off, write "enabled": false.' if meant == "enabled" else ""
        return f"it is unknown; did you mean `{meant}`?{how}"
    if meant and meant not in ("name", "description"):
        place = "at the top level" if in_task else "inside a task"
        return f"it has no effect here: `{meant}` belongs {place}"
    return f"it is unknown. Remove it or, if it is a note for people, write {quoted(f'x-{key}')}"


def daily_hours_advice(entry: dict[str, Any], key: str) -> str | None:
    """For a "start" or "until" that is a time of day."""
    times = {}
    for name in ("start", "until"):
        with suppress(ValueError):
            times[name] = values.time_of_day(str(entry.get(name)))
    if key not in times:
        return None
    minutes = 10
    with suppress(ValueError):
        minutes = max(1, int(TASK_KEYS["every"].parse(entry.get("every")) // 60))
    first = times["start"].hour if "start" in times else 0
    last = (times["until"].hour - (not times["until"].minute)) % 24 if "until" in times else 23
    fields = f"*/{minutes} {first}-{last}" if minutes < 60 else f"0 {first}-{last}/{minutes // 60}"
    keys = f'"daily": "{times[key]:%H:%M}"' if minutes >= 1440 else f'"cron": "{fields} * * *"'
    return f"it takes a date, not a time of each day. For that, write {keys} as the whole schedule"
