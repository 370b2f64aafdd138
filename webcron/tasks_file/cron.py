"""Cron expressions: Debian's, plus the spellings that cronsim lacks."""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from cronsim import CronSim, CronSimError

from webcron.core.schedules import Cron
from webcron.text import parse_duration, quoted

MAX_LENGTH = 500
_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = "january february march april may june july august september october november december"
_DAYS = "sunday monday tuesday wednesday thursday friday saturday"
_QUARTZ_DAYS = (
    "Quartz and AWS count Sunday as 1, and cron counts Monday as 1, so write the weekdays by name, "
    "as in Mon#1 or Mon-Fri"
)
_SOME_DAY = 1_800_000_000  # Any start will do to check that a date ever comes.


def _numbered(names: str, first: int) -> dict[str, str]:
    numbered = enumerate(names.split(), first)
    return {name[:length]: str(n) for n, name in numbered for length in range(3, len(name) + 1)}


class _Field(NamedTuple):
    label: str
    values: range
    words: dict[str, str]


_WEEKDAY_WORDS = {"weekday": "1-5", "weekdays": "1-5", "weekend": "0,6", "weekends": "0,6"}
WEEKDAY_NAMES = {**_WEEKDAY_WORDS, **_numbered(_DAYS, 0), "weds": "3"}
_FIELDS = (
    _Field("minute", range(60), {}),
    _Field("hour", range(24), {}),
    _Field("day of the month", range(1, 32), {"?": "*"}),
    _Field("month", range(1, 13), _numbered(_MONTHS, 1)),
    _Field("weekday", range(7), {"?": "*", **WEEKDAY_NAMES}),
)


def parse_cron(text: str, zone: str, *, both_days: bool = False) -> tuple[Cron, str, list[str]]:
    """The schedule, its meaning in words, and warnings."""
    written = _split(text)
    parts = [_for_cronsim(part, field) for part, field in zip(written, _FIELDS, strict=True)]
    try:
        parsed = CronSim(" ".join(parts), datetime.min)
    except CronSimError:
        raise ValueError(_error_message(text, written, parts)) from None
    either = not (parsed.day_and or both_days)
    schedule = _canonical(parsed, zone, either)
    try:
        comes = schedule.after(_SOME_DAY) is not None
    except CronSimError:
        comes = False
    if not comes:
        raise ValueError(_never_message(text))
    warnings = [
        f"a step of {step} is more than the {field.label} field spans, so only its first value "
        'counts; for a fixed period use "every"'
        for part, field in zip(parts, _FIELDS, strict=True)
        for step in re.findall(r"/(\d+)", part)
        if int(step) > len(field.values)
    ]
    if warnings:
        parts = schedule.fields.split()
    if either and not schedule.either_day:
        parts[2] = parts[4] = "*"
        if len(parsed.days) < 31 or not parsed.weekdays | {0} >= set(range(7)):
            warnings.append(
                "it runs every day, as either day field may match and one of them names all days: "
                "write * in that one"
            )
    if "?" in written and re.search(r"(?<![#/])\d", written[4]):
        warnings.append(_QUARTZ_DAYS)
    days = sorted(day for day in parsed.days if day > 0)
    if schedule.either_day and len(days) == 7:
        warnings += _either_day_warnings(days[0], days[-1], parsed.weekdays)
    warnings += _short_month_warnings(parts[2], parsed.months)
    words = CronSim(" ".join(parts), datetime.min).explain()
    for wrong, right in (("1th", "1st"), ("2th", "2nd"), ("3th", "3rd")):
        words = re.sub(rf"\b([2-9]){wrong}", rf"\g<1>{right}", words)
    return schedule, words.replace(" and on ", " or on " if either else " if it's on "), warnings


def _either_day_warnings(first: int, last: int, weekdays: set[Any]) -> list[str]:
    """Warn of seven days and a weekday: in Celery and systemd, that means the nth weekday."""
    if last - first != 6:
        return []
    day = next(
        (_DAYS.split()[one % 7][:3].title() for one in weekdays if isinstance(one, int)), "Mon"
    )
    nth = f"{day}#{first // 7 + 1} as the weekday and * as the day, or " * (first % 7 == 1)
    return [
        f"it runs on each of the days {first} to {last}, and on each of those weekdays too. For "
        f'both at once, write {nth}"day_and_weekday": true'
    ]


def _short_month_warnings(days: str, months: set[int]) -> list[str]:
    last = max((int(day) for day in days.split(",") if day.isdecimal()), default=0)
    if all(last <= monthrange(2001, month)[1] for month in months):
        return []
    return [f"a month with no day {last} has no run for it: for the last day of a month, write L"]


def weekdays_in(field: str) -> set[int]:
    """The days that a valid weekday field names. Sunday is 0."""
    days = CronSim(f"0 0 * * {_for_cronsim(field, _FIELDS[4])}", datetime.min).weekdays
    return {day % 7 for day in days if isinstance(day, int)}


def _split(text: str) -> list[str]:
    lower = text.strip().lower()
    if lower == "@reboot":
        raise ValueError("@reboot has no meaning here, as no process stays up: use a schedule")
    if advice := _advice_for_other_key(text.strip()[:MAX_LENGTH]):
        raise ValueError(f"{quoted(text)} is not five fields of cron: {advice}")
    if lower.startswith("@") and lower not in _MACROS:
        raise ValueError(f"{quoted(text)} is not one of {', '.join(_MACROS)}")
    parts = re.sub(r"^cron\((.*)\)$", r"\1", _MACROS.get(lower, lower)).split()
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    if len(parts) != len(_FIELDS):
        has_numbered_day = any(re.search(r"(?<![#/\d])\d(?!\d)", part) for part in parts[4:6])
        raise ValueError(
            f"{quoted(text)} has {len(parts)} fields, not five: write minute, hour, day, month "
            "and weekday, with no seconds or year, and no space after a comma"
            + f". {_QUARTZ_DAYS}"
            * has_numbered_day
        )
    return parts


def _advice_for_other_key(text: str) -> str | None:
    """What to write in place of another scheduler's spelling that belongs in another key."""
    if zone := re.fullmatch(r"(?i)(?:CRON_)?TZ=(\S+)\s+(.*)", text):
        return f'write "timezone": {quoted(zone[1])}, "cron": {quoted(zone[2])}'
    if period := re.fullmatch(r"(?i)(?:rate\(|@?every )(.*?)\)?", text):
        with suppress(ValueError):
            parse_duration(period[1])
            return f'write "every": {quoted(period[1])} in its place'
    return None


def _for_cronsim(part: str, field: _Field) -> str:
    def expand_wrapping_range(term: str) -> str:
        found = re.fullmatch(r"([0-9]+)-([0-9]+)(?:/(0*[1-9][0-9]*))?", term)
        highest = 7 if field.label == "weekday" else field.values[-1]
        if not found or not field.values.start <= int(found[2]) < int(found[1]) <= highest:
            return term
        wrapped = [*range(int(found[1]), field.values.stop)]
        wrapped += range(field.values.start, int(found[2]) + 1)
        return ",".join(map(str, wrapped[:: int(found[3] or 1)]))

    numbers = re.sub(r"[a-z]+|\?", lambda word: field.words.get(word[0], word[0]), part)
    return ",".join(map(expand_wrapping_range, numbers.split(",")))


def _canonical(parsed: CronSim, zone: str, either: bool) -> Cron:
    def spell(value: int | tuple[int, int]) -> str:
        if isinstance(value, tuple):
            return f"{value[0] % 7}L" if value[1] == CronSim.LAST else f"{value[0] % 7}#{value[1]}"
        return {CronSim.LAST: "L", CronSim.LAST_WEEKDAY: "LW"}.get(value, str(value))

    weekdays = {0 if day == 7 else day for day in parsed.weekdays}
    sets: list[set[Any]] = [parsed.minutes, parsed.hours, parsed.days, parsed.months, weekdays]
    parts = [
        "*" if values >= set(field.values) else ",".join(sorted(set(map(spell, values))))
        for values, field in zip(sets, _FIELDS, strict=True)
    ]
    if either and "*" in (parts[2], parts[4]):
        parts[2], parts[4], either = "*", "*", False
    fixed = not any(part.startswith("*") for part in parsed.parts[1:3])
    # `fixed_time` only matters for daylight saving. In UTC it is off, so equal schedules match.
    return Cron(" ".join(parts), zone, either_day=either, fixed_time=fixed and zone != "UTC")


def _error_message(text: str, written: list[str], parts: list[str]) -> str:
    """Name the bad field, by trying each alone. cronsim's own message leaves out the value."""
    for position, field in enumerate(_FIELDS):
        alone = [part if index == position else "*" for index, part in enumerate(parts)]
        try:
            CronSim(" ".join(alone), datetime.min)
        except CronSimError:
            values = f"{field.values[0]} to {field.values[-1]}"
            last = ". Or write L for the last day, or LW for the last business day"
            return (
                f"{quoted(written[position])} is not a valid {field.label}: "
                f"write * or {values}, as a list (1,3), a range (1-3) or a step (*/2)"
                + (last if field.label == "day of the month" else "")
            )
    return _never_message(text)


def _never_message(text: str) -> str:
    return f"{quoted(text)} names a date that never comes: check the day, month and weekday"
