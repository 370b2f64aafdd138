"""From a task's validated keys to its schedule, and that schedule in words."""

import re
import time
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from webcron.core.schedules import After, Every, Once, OnDemand, Schedule
from webcron.tasks_file.cron import parse_cron
from webcron.text import format_duration, format_time, quoted

DAY = 86400


class ParsedSchedule(NamedTuple):
    schedule: Schedule
    text: str
    warning: str | None = None


def parse_schedule(kind: str, keys: dict[str, Any]) -> ParsedSchedule:
    """Raises ValueError."""
    value, zone = keys[kind], keys["timezone"]
    if kind == "once":
        return ParsedSchedule(Once(value), f"Once, at {format_time(value, zone)}")
    if kind == "after":
        return ParsedSchedule(After(value), f"After {quoted(value)} has succeeded")
    if kind == "on_demand":
        return ParsedSchedule(OnDemand(), "On demand: by hand, or from the queue")
    start, until = keys.get("start"), keys.get("until")
    schedule, text, warning = _every(keys) if kind == "every" else _cron(kind, keys)
    text += f" from {format_time(start, zone)}" if start else ""
    text += f" until {format_time(until, zone)}" if until else ""
    return ParsedSchedule(schedule, text, warning)


def _every(keys: dict[str, Any]) -> ParsedSchedule:
    period, zone, wall_clock = keys["every"], keys["timezone"], keys.get("wall_clock")
    text = "Every " + re.sub(r"^1 (\w+)$", r"\1", format_duration(period))
    if wall_clock and period % DAY:
        raise ValueError('with "wall_clock" it must be whole days. For hours, use "cron"')
    if wall_clock:
        schedule = Every(period, keys.get("start"), None if zone == "UTC" else zone)
        return ParsedSchedule(schedule, f"{text} at the same local time")
    warning = None
    if wall_clock is None and not period % DAY and _changes_clocks(zone):
        warning = (
            f"its local time shifts when the clocks change in {zone}. Write "
            '"wall_clock": true to keep that time, or false if the shift is fine'
        )
    return ParsedSchedule(Every(period, keys.get("start")), text, warning)


def _changes_clocks(zone: str) -> bool:
    months = (time.time() + 25 * DAY * number for number in range(15))
    return len({datetime.fromtimestamp(one, ZoneInfo(zone)).utcoffset() for one in months}) > 1


def _cron(kind: str, keys: dict[str, Any]) -> ParsedSchedule:
    zone, times = keys["timezone"], keys.get("daily", [])
    minutes, hours = {str(one.minute) for one in times}, {str(one.hour) for one in times}
    days = f"* * {keys.get('days', '*')}"
    expression = keys["cron"] if kind == "cron" else f"{','.join(minutes)} {','.join(hours)} {days}"
    schedule, text, warnings = parse_cron(
        expression, zone, both_days=keys.get("day_and_weekday", False)
    )
    if len(times) > 1:
        *others, last = (f"{one:%H:%M}" for one in times)
        text = parse_cron(f"0 0 {days}", zone)[1].replace(
            "00:00", f"{', '.join(others)} and {last}"
        )
    if len(times) < len(minutes) * len(hours):
        schedule = replace(schedule, only_times=tuple(t.hour * 60 + t.minute for t in times))
    schedule = replace(schedule, start=keys.get("start"))
    return ParsedSchedule(schedule, f"{text} ({zone})", "; ".join(warnings) or None)
