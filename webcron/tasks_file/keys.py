"""The keys of a tasks file. One table serves the parser, the JSON Schema and the form."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import time
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from webcron.core.hit_gaps import MAX_STAY_AWAKE
from webcron.tasks_file import values
from webcron.tasks_file.cron import WEEKDAY_NAMES
from webcron.text import (
    FLAG_WORDS,
    MAX_DURATION,
    format_duration,
    is_mail_address,
    one_line,
    parse_duration,
    quoted,
)

MAX_NAME_LENGTH = 100
MAX_LANE_LENGTH = 30
MAX_DAILY_TIMES = 100
MAX_TIMEOUT = 3600
MAX_PHRASES, MAX_PHRASE_LENGTH = 20, 1000
SHELLS = ("bash", "sh")
# Keys for notes, which webcron ignores. Any other unknown key is a mistake.
NOTE_KEYS = "description|owner|tags|comment|notes?|_.*|x[-_].*"
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
NOTIFY_ON = ("failure", "output", "always", "never")
NAMED_PERIODS = {"hourly": "1h", "daily": "1d", "weekly": "1w"}

Duration = float | str
Texts = dict[str, str | int | float | bool | None]


class Key(NamedTuple):
    type: Any  # The JSON types that it accepts.
    read: Callable[[Any], Any]  # Converts the JSON value, or raises ValueError.
    help: str
    example: str

    def parse(self, value: object) -> Any:
        try:
            return self.read(msgspec.convert(value, self.type))
        except msgspec.ValidationError:
            raise ValueError(
                f"it is the wrong kind of value: write it like {self.example}"
            ) from None


def _unchanged(value: Any) -> Any:
    return value


def _text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _name(value: str | int) -> str:
    name = unicodedata.normalize("NFC", str(value).strip())
    if not 0 < len(name) <= MAX_NAME_LENGTH or one_line(name) != name:
        raise ValueError(f"it needs 1 to {MAX_NAME_LENGTH} characters, on one line")
    return name


def _lane(value: str | int) -> str:
    if len(lane := _name(value).casefold()) > MAX_LANE_LENGTH:
        raise ValueError(f"it needs 1 to {MAX_LANE_LENGTH} characters")
    return lane


def _leader(value: str | int | list[str | int]) -> str:
    if isinstance(value, list) and len(value) != 1:
        raise ValueError(
            "a task follows exactly one other. To wait for two, put them in a row: the second "
            '"after" the first, and this task "after" the second'
        )
    return _name(value[0] if isinstance(value, list) else value)


def _phrases(value: str | int | list[str | int]) -> list[str]:
    texts = [str(one) for one in (value if isinstance(value, list) else [value])]
    if len(texts) > MAX_PHRASES or not all(0 < len(one) <= MAX_PHRASE_LENGTH for one in texts):
        raise ValueError(
            f"it takes up to {MAX_PHRASES} texts, of 1 to {MAX_PHRASE_LENGTH:,} characters each"
        )
    return texts


def _or_off(read: Callable[[Duration], float]) -> Callable[[Duration | bool], float]:
    def read_or_off(value: Duration | bool) -> float:
        flag = None if str(value).strip() == "1" else FLAG_WORDS.get(str(value).strip().lower())
        if flag:
            raise ValueError('it takes a duration, such as "6m", or false')
        return 0 if flag is False else read(value)

    return read_or_off


def _flag(value: bool | int | str) -> bool:
    if (flag := FLAG_WORDS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{quoted(value)} is neither true nor false")
    return flag


def _number(kind: type[float], minimum: int, maximum: int) -> Callable[[float | str], float]:
    def read(value: float | str) -> float:
        text = str(value).strip()
        number = float(text) if re.fullmatch(r"\d{1,9}(\.\d*)?", text) else -1
        if not minimum <= number <= maximum or kind(number) != number:
            what = "a whole number" if kind is int else "a number"
            raise ValueError(f"{quoted(value)} is not {what} from {minimum} to {maximum}")
        return kind(number)

    return read


def _duration(minimum: float, maximum: float = MAX_DURATION) -> Callable[[Duration], float]:
    def read(value: Duration) -> float:
        seconds = parse_duration(value)
        if not minimum <= seconds <= maximum:
            bound = (
                f"at least {format_duration(minimum)}"
                if seconds < minimum
                else f"at most {format_duration(maximum)}"
            )
            raise ValueError(f"it must be {bound}, not {format_duration(seconds)}")
        return seconds

    return read


def _times(value: str | list[str]) -> list[time]:
    texts = re.split(r",(?!\d{3})| and ", value) if isinstance(value, str) else value
    if not 0 < len(texts) <= MAX_DAILY_TIMES:
        raise ValueError(f'it needs 1 to {MAX_DAILY_TIMES} times, as in ["09:00", "17:30"]')
    times = sorted(set(map(values.time_of_day, texts)))
    if any(one.second for one in times):
        raise ValueError('it takes no seconds: write "02:40", or use "every" with "start"')
    return times


def _days(value: str | list[str | int]) -> str:
    """As the weekday field of a cron expression."""
    text = (value if isinstance(value, str) else ",".join(map(str, value)))[:200].lower()
    text = re.sub(r"\s*(-|\N{EN DASH}|\bto\b|\bthrough\b)\s*", "-", text)
    terms = re.findall(r"[^\s,;]+", text.replace(" and ", ","))
    if not terms or any(day not in WEEKDAY_NAMES for term in terms for day in term.split("-", 1)):
        raise ValueError(
            f'{quoted(value)} does not name days of the week: write ["mon", "fri"], "Mon-Thu" or '
            '"weekday". For days of the month, use "cron"'
        )
    return ",".join(terms)


def _period(value: Duration) -> float:
    text = re.sub(r"(?i)^(every|each)\s+", "", str(value).strip())
    if re.fullmatch(r"([\d*/,-]+ +){2}\S+ +\S+ +\S+", text):
        raise ValueError('it takes a duration. For a cron expression, use the key "cron"')
    if re.fullmatch(r"(?i)second|minute|hour|day|week", text):
        text = f"1 {text}"
    elif WEEKDAY_NAMES.keys() & re.findall(r"[a-z]+", text[:100].lower()):
        raise ValueError(f"it takes a duration. For days of the week, {weekly_advice(text)}")
    return _duration(1)(NAMED_PERIODS.get(text.lower(), text))


def weekly_advice(value: object) -> str:
    """The keys to write for a value such as "Mon 09:00"."""
    found = re.fullmatch(r"(.*?)(?:,? (?:at )?(\d.*|noon|midnight))?", one_line(str(value))[:100])
    days, at = "mon", "09:00"
    if found:
        with suppress(ValueError):
            days = _days(found[1])
        with suppress(ValueError):
            at = f"{values.time_of_day(found[2] or found[1]):%H:%M}"
    return f'write "daily": "{at}", "days": "{days}"'


def _command(value: str | list[str | int | float]) -> str | list[str]:
    command = value if isinstance(value, str) else [_text(part) for part in value]
    if not "".join(command).strip() or "\0" in "".join(command):
        raise ValueError("it is empty, or holds a NUL character")
    return command


def _url(value: str) -> str:
    # The value stays out of the message: people put keys in their URLs.
    if not re.match(r"(?i)https?://([^/?#\s\[]|\[.+\])|\$\{", value.strip()):
        raise ValueError("it must begin with http:// or https://, and a host")
    return value.strip()


def _one_of(choices: tuple[str, ...]) -> Callable[[str], str]:
    def read(value: str) -> str:
        for choice in choices:
            if choice.lower() == value.strip().lower():
                return choice
        raise ValueError(f"{quoted(value)} is not one of {', '.join(choices)}")

    return read


def _texts(name_pattern: str) -> Callable[[Texts], dict[str, str]]:
    def read(pairs: Texts) -> dict[str, str]:
        for name in pairs:
            if not re.fullmatch(name_pattern, name):
                raise ValueError(f"{quoted(name)} is not a valid name")
        return {name: _text(value) for name, value in pairs.items() if value is not None}

    return read


def _reference(pattern: str, forms: str) -> Callable[[str], str]:
    def read(value: str) -> str:
        if not re.fullmatch(pattern, value.strip()):
            raise ValueError(f"{quoted(value)} is not of the form {forms}")
        return value.strip()

    return read


def _notify(value: str | list[str]) -> list[str]:
    urls = [value] if isinstance(value, str) else value
    return list(dict.fromkeys(url.strip() for url in urls if url.strip()))


def _recipients(value: str | list[str]) -> list[str]:
    found: list[str] = []
    for entry in _notify(value):
        is_url = "://" in entry or "${" in entry
        parts = [entry] if is_url else re.findall(r"[^,;\s]+", entry)
        if not (is_url or all(map(is_mail_address, parts))):
            raise ValueError("write a mail address, such as ann@example.org, or an Apprise URL")
        found += parts
    return list(dict.fromkeys(found))


_call = _reference(r"([\w.-]+|[^:]+\.py):[\w.]+", "module:function or path/to/script.py:function")
_app = _reference(r"[\w.]+:[\w.]+(\(\))?", "module:object or module:factory()")
_Flag = bool | int | str

TOP_KEYS = {
    "tasks": Key(list[Any], _unchanged, "The tasks.", '[{"name": "backup", ...}]'),
    "site": Key(str | int, _name, "The name that each alert begins with.", '"Shop"'),
    "timezone": Key(str, values.zone, "The zone of all tasks. Default: UTC.", '"Europe/Madrid"'),
    "budget": Key(
        Duration, _duration(0.001), "A hit starts no further task after this long.", '"20s"'
    ),
    "notify": Key(str | list[str], _notify, "Apprise URLs for alerts.", '["${ALERT_URL}"]'),
    "late_after": Key(Duration, _duration(0), "A task this overdue is unhealthy.", '"1h"'),
    "stay_awake": Key(
        Duration | bool,
        _or_off(_duration(0, MAX_STAY_AWAKE)),
        "How long after a hit tasks start on their own.",
        '"6m"',
    ),
    "app": Key(str, _app, "An app to load before each call.", '"mysite.wsgi:application"'),
    "$schema": Key(str, _unchanged, "The file that `webcron schema` printed.", '"schema.json"'),
}
TASK_KEYS = {
    "name": Key(str | int, _name, "Unique, and in any alphabet.", '"backup"'),
    "renamed_from": Key(str | int, _name, "Its former name: it keeps its past.", '"old name"'),
    "description": Key(str | int | float, _text, "What the task is for.", '"Copy the orders"'),
    "daily": Key(str | list[str], _times, "A time of day, or several.", '"02:40"'),
    "days": Key(str | list[str | int], _days, "Default: every day.", '["mon", "fri"]'),
    "every": Key(Duration, _period, "A duration, or hourly, daily or weekly.", '"10m"'),
    "start": Key(str, _unchanged, 'No slot before this. It anchors "every".', '"2027-03-01 02:56"'),
    "until": Key(str, _unchanged, "No slot after this date, or date and time.", '"2027-12-31"'),
    "wall_clock": Key(_Flag, _flag, "Keep whole days at the same local time.", "true"),
    "cron": Key(str, _unchanged, "Minute, hour, day, month and weekday.", '"0 10 * * weekday"'),
    "day_and_weekday": Key(_Flag, _flag, "Whether both day fields must match.", "true"),
    "once": Key(str, _unchanged, "A date and time.", '"2027-03-01 02:56"'),
    "after": Key(
        str | int | list[str | int], _leader, "Run when this task has succeeded.", '"dump"'
    ),
    "on_demand": Key(_Flag, _flag, "Run only by hand, or from the queue.", "true"),
    "command": Key(
        str | list[str | int | float], _command, "A shell line, or a JSON list.", '"./backup.sh"'
    ),
    "shell": Key(str, _one_of(SHELLS), "In bash, a pipeline fails if any stage does.", '"sh"'),
    "url": Key(str, _url, "An http or https URL to request.", '"https://example.org/sync"'),
    "method": Key(str, _one_of(METHODS), "Default: GET, or POST with a body.", '"POST"'),
    "headers": Key(Texts, _texts(r"[!-9;-~]+"), "Request headers.", '{"X-Key": "${KEY}"}'),
    "body": Key(str | dict[str, Any] | list[Any], _unchanged, "Text, or JSON to send.", '"full=1"'),
    "call": Key(str, _call, "As module:function or script.py:function.", '"reports:send"'),
    "args": Key(dict[str, Any], _unchanged, "Keyword arguments.", '{"to": "sales"}'),
    "reuse_process": Key(_Flag, _flag, "Its runs in one pass share a process.", "true"),
    "expect": Key(
        str | int | list[str | int], _phrases, "It fails unless its output has this.", '"Done"'
    ),
    "fail_if": Key(
        str | int | list[str | int], _phrases, "It fails if its output has this.", '"Error"'
    ),
    "timeout": Key(Duration, _duration(0.001, MAX_TIMEOUT), "Default: 15s. At most 1h.", '"15s"'),
    "retries": Key(int | float | str, _number(int, 0, 100), "Further tries after a failure.", "2"),
    "retry_delay": Key(Duration, _duration(0), "The wait before a retry. Default: 5m.", '"5m"'),
    "retry_backoff": Key(
        int | float | str, _number(float, 1, 100), "Factor on each further wait.", "2"
    ),
    "max_late": Key(Duration, _duration(1), "Skip a slot that is older than this.", '"2h"'),
    "min_gap": Key(
        Duration | bool, _or_off(_duration(0)), "The least time between two starts.", '"10m"'
    ),
    "enabled": Key(_Flag, _flag, "Whether the task runs on its schedule.", "false"),
    "timezone": Key(str, values.zone, "Default: the file's zone.", '"Europe/Madrid"'),
    "env": Key(Texts, _texts(r"[^=\0]+"), "Environment variables.", '{"MODE": "full"}'),
    "lane": Key(str | int, _lane, "Lanes run side by side. Default: main.", '"slow"'),
    "catch_up": Key(
        int | float | str, _number(int, 1, 1000), "How many missed slots to run. Default: 1.", "7"
    ),
    "notify": Key(
        str | list[str],
        _recipients,
        "Mail addresses or Apprise URLs that get this task's messages.",
        '"ann@example.org"',
    ),
    "notify_on": Key(
        str, _one_of(NOTIFY_ON), "When to alert: failure, output, always or never.", '"output"'
    ),
    "cwd": Key(str, _unchanged, "Default: the tasks file's folder.", '"~/shop"'),
}
SCHEDULES = ("daily", "every", "cron", "once", "after", "on_demand")
ACTIONS = ("command", "url", "call")
CHOICES = {"schedule": SCHEDULES, "action": ACTIONS}  # A task has one key of each.
# The keys that have a meaning only beside one of some others.
PARENT_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("start", "until"), ("daily", "every", "cron")),
    **dict.fromkeys(("method", "headers", "body"), ("url",)),
    "shell": ("command",),
    "days": ("daily",),
    "wall_clock": ("every",),
    "day_and_weekday": ("cron",),
    **dict.fromkeys(("args", "reuse_process"), ("call",)),
}


def _schema_limits() -> dict[str, dict[str, Any]]:
    """What an editor can check beyond a value's type."""

    def words(choices: Iterable[str], *others: object) -> dict[str, Any]:
        cases = (str, str.lower, str.upper, str.title)
        spellings = dict.fromkeys(case(word) for case in cases for word in choices)
        return {"enum": [*others, *spellings, None]}

    flags = [name for name, key in TASK_KEYS.items() if key.read is _flag]
    return {
        **dict.fromkeys(flags, words(FLAG_WORDS, True, False, 1, 0)),
        "method": words(METHODS),
        "shell": words(SHELLS),
        "notify_on": words(NOTIFY_ON),
        "url": {"pattern": r"^\s*([Hh][Tt][Tt][Pp][Ss]?://|\$\{)"},
        "call": {"pattern": ":"},
        "retries": {"minimum": 0, "maximum": 100},
        "retry_backoff": {"minimum": 1, "maximum": 100},
        "catch_up": {"minimum": 1, "maximum": 1000},
        "timeout": {"exclusiveMinimum": 0, "maximum": MAX_TIMEOUT},
    }


def json_schema() -> dict[str, Any]:
    limits = _schema_limits()
    # An editor marks any other key, as `webcron check` does.
    closed: dict[str, Any] = {"type": "object", "additionalProperties": False}
    closed |= {"patternProperties": {f"^({NOTE_KEYS})$": {}}}

    def properties(keys: dict[str, Key]) -> dict[str, Any]:
        return {
            name: msgspec.json.schema(Annotated[key.type | None, Meta(description=key.help)])
            | limits.get(name, {})
            for name, key in keys.items()
        }

    def one_of(names: tuple[str, ...]) -> dict[str, Any]:
        is_set = {"not": {"enum": [None, False]}}
        return {"oneOf": [{"required": [name], "properties": {name: is_set}} for name in names]}

    needed = [one_of(("name",)), one_of(SCHEDULES), one_of(ACTIONS)]
    task = {**closed, "properties": properties(TASK_KEYS), "allOf": needed}
    tasks = {"type": "array", "items": task}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "webcron tasks file",
        **closed,
        "properties": properties(TOP_KEYS) | {"tasks": tasks},
        "required": ["tasks"],
    }
