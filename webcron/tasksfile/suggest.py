"""What a person may have meant by an unknown key."""

import re
from difflib import get_close_matches
from functools import lru_cache

from webcron.tasksfile.keys import TASK_KEYS, TOP_KEYS, weekly_advice

_SYNONYMS_BY_KEY = {
    "tasks": "jobs crons",
    "name": "title",
    "daily": "at time",
    "every": "interval period frequency repeat hourly weekly minutes hours seconds",
    "cron": "schedule crontab expression when monthly",
    "once": "date run_at",
    "start": "starts_at start_at start_date start_time",
    "command": "cmd run exec shell script",
    "url": "uri endpoint webhook",
    "body": "data payload json",
    "call": "function func callable handler",
    "args": "arguments kwargs params parameters",
    "timeout": "time_limit max_runtime max_time",
    "retries": "retry max_retries attempts max_attempts tries",
    "retry_delay": "delay retry_after retry_interval",
    "retry_backoff": "backoff",
    "enabled": "disabled disable active inactive paused skip",
    "lane": "lanes",
    "on_demand": "manual",
    "until": "end_date end_at ends_at",
    "catch_up": "backfill",
    "stay_awake": "keep_awake keep_alive keepalive",
    "timezone": "tz zone",
    "env": "environment environ",
    "cwd": "dir directory workdir working_dir working_directory",
    "notify": "alert alerts notification notifications mailto",
}
_SYNONYMS = {word: key for key, words in _SYNONYMS_BY_KEY.items() for word in words.split()}

# A key with one of these words sounds like a limit on when to run. Ignoring it would run the task
# at times that its owner has ruled out.
_LIMIT_HINTS = {
    "depends dependencies dependency requires needs upstream prerequisite prerequisites follows": (
        'to follow another task, use "after" in place of the schedule'
    ),
    "between window during hours business office quiet blackout": (
        'to limit the hours, use "cron", as in "*/10 8-17 * * *"'
    ),
    "days weekday weekdays weekend weekends dow months holidays": (
        'to limit the days, use "daily" with "days", or "cron"'
    ),
    "until after before expires expiry end ends stop deadline since": (
        'to limit the dates, use "start" and "until"'
    ),
    "if unless only except exclude skip condition runs": (
        'use "cron" for times, or test the condition in the task itself'
    ),
}
_KNOWN = [*TOP_KEYS, *TASK_KEYS]
_BY_LETTERS = {"".join(sorted(key)): key for key in _KNOWN}


def _snake_case(key: str) -> str:
    return re.sub(r"[- ]|(?<=[a-z])(?=[A-Z])", "_", key[:100].strip()).lower()


@lru_cache(maxsize=1000)
def similar_key(key: str) -> str | None:
    word = _snake_case(key)
    # A looser match than 0.8 would take "tags" for "args". Swapped letters score below it.
    close = get_close_matches(word, _KNOWN, n=1, cutoff=0.8)
    return _SYNONYMS.get(word) or _BY_LETTERS.get("".join(sorted(word))) or next(iter(close), None)


def schedule_hint(key: str, value: object) -> str | None:
    """For keys that sound like a sibling of "daily"."""
    return {
        "hourly": 'write "every": "1h", or "cron": "15 * * * *" for a quarter past each hour',
        "weekly": weekly_advice(value),
        "monthly": 'write "cron": "0 9 1 * *" for 09:00 on the first of each month',
    }.get(_snake_case(key))


def limit_hint(key: str) -> str | None:
    words = _snake_case(key).split("_")
    if not words[0] or words[0] in ("x", "note", "comment"):  # Marked as meant for people.
        return None
    return next(
        (hint for some, hint in _LIMIT_HINTS.items() if set(some.split()) & set(words)), None
    )
