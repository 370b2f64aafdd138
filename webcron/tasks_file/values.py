"""Times and zones as people type them. A ValueError says what to write instead."""

import re
from datetime import datetime, time, timedelta, timezone
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from webcron.core.schedules import YEARS
from webcron.text import collapse_spaces, quoted
from webcron.zones import first_instant

_TIME = r"(\d\d?)(?:[:.h](\d\d)(?::(\d\d)(?:[.,](\d+))?)?)? ?(?:([ap])\.?m\.?)?"
_DATE = (
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:(?:t|,? (?:at )?)(.+?) ?(z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?"
)
_MONTHS = "january february march april may june july august september october november december"
_DAY, _MONTH, _YEAR = (
    r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
    r"(?P<month>[a-z]{3,9})",
    r"(?P<year>\d{4})",
)
_WEEKDAY, _GAP = r"(?:(?P<weekday>mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* )?", r"[-/., ]{0,3}"
_DATES_WITH_MONTH_NAME = (
    rf"{_WEEKDAY}{_DAY}(?: of)?{_GAP}{_MONTH}{_GAP}{_YEAR}",
    rf"{_WEEKDAY}{_MONTH}{_GAP}{_DAY}\b{_GAP}{_YEAR}",
    rf"{_WEEKDAY}{_YEAR}{_GAP}{_MONTH}{_GAP}{_DAY}",
)
_NAMED_TIMES = {"midnight": time(0), "24:00": time(0), "noon": time(12)}


def time_of_day(value: str) -> time:
    if (found := _read_time(value)) is None:
        raise ValueError(f'{quoted(value)} is not a time of day: write "02:40" or "2:40 pm"')
    return found


def _read_time(value: str) -> time | None:
    text = collapse_spaces(value).lower()
    if text in _NAMED_TIMES:
        return _NAMED_TIMES[text]
    found = re.fullmatch(_TIME, text)
    if found and (found[2] or found[5]):
        hour, minute, second = (int(part or 0) for part in found.group(1, 2, 3))
        if hour < (13 if found[5] else 24) and minute < 60 and second < 60:
            hour = hour % 12 + 12 * (found[5] == "p") if found[5] else hour
            return time(hour, minute, second, int((found[4] or "")[:3].ljust(6, "0")))
    return None


def _with_numeric_date(value: str) -> str:
    """Turn "1 Mar 2027 2:56" into "2027-3-1 2:56". Other text is only put into lower case."""
    text = collapse_spaces(value).lower()
    for found in filter(
        None, (re.match(rf"{form}(?!\d)", text) for form in _DATES_WITH_MONTH_NAME)
    ):
        for month, name in enumerate(_MONTHS.split(), 1):
            if name.startswith(found["month"]):
                day = datetime(int(found["year"]), month, int(found["day"]))
                if found["weekday"] not in (None, day.ctime()[:3].lower()):
                    raise ValueError(f"that day is a {day:%A}")
                return f"{day:%Y-%m-%d}{text[found.end() :]}"
    return text


def moment(value: str, zone: str) -> float:
    example = 'write "2027-03-01 02:56" or "1 Mar 2027 02:56"'
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", collapse_spaces(value)):
        raise ValueError(f"{quoted(value)} is ambiguous: {example}")
    try:
        found = re.fullmatch(_DATE, _with_numeric_date(value))
        if not found or int(found[1]) not in YEARS:
            raise ValueError(f"it needs a year from {YEARS[0]} to {YEARS[-1]}, a month and a day")
        day = datetime(int(found[1]), int(found[2]), int(found[3]))
        if (clock := _read_time(found[4] or "0:00")) is None:
            raise ValueError(f"{quoted(found[4])} is not a time of day")
        wall = datetime.combine(day, clock) + timedelta(days=found[4] == "24:00")
        if not found[5]:
            return first_instant(wall, ZoneInfo(zone))
        return wall.replace(tzinfo=_offset(found[5])).timestamp()
    except ValueError as error:
        raise ValueError(f"{quoted(value)} is not a date and time ({error}): {example}") from None


def end_moment(value: str, zone: str) -> float:
    """A date with no time stands for the end of that day."""
    start, found = moment(value, zone), re.fullmatch(_DATE, _with_numeric_date(value))
    return start if found and found[4] else moment(f"{collapse_spaces(value)} 24:00", zone) - 0.001


def _offset(text: str) -> timezone:
    digits = text[1:].replace(":", "") if text[0] in "+-" else "0"
    size = timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return timezone(-size if text[0] == "-" else size)


@cache
def _zones_by_lower_name() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


def zone_warning(name: str) -> str | None:
    if name in ("EST", "MST"):
        place = "America/New_York" if name == "EST" else "America/Denver"
        return f'{name} has no daylight saving: if your clocks change, write a place, as "{place}"'
    if found := re.fullmatch(r"Etc/GMT([+-])([1-9]\d?)", name):
        side = "behind" if found[1] == "+" else "ahead of"
        return (
            f"{name} is {found[2]}h {side} UTC, and has no daylight saving: "
            'if you meant a place, write it as "Europe/Madrid"'
        )
    return None


def zone(value: str) -> str:
    name = collapse_spaces(value).replace(" ", "_")
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        if name.lower() in _zones_by_lower_name():
            return _zones_by_lower_name()[name.lower()]
    for lower, place in sorted(_zones_by_lower_name().items()):
        if lower.endswith(f"/{name.lower()}"):
            raise ValueError(f'{quoted(value)} is not a time zone; did you mean "{place}"?')
    raise ValueError(f'{quoted(value)} is not a time zone: write an IANA name, as "Europe/Madrid"')
