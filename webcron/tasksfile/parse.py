"""Parsing and validating a tasks file. A mistake in one task affects that task alone."""

import re
from collections import Counter
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from webcron.core import secrets
from webcron.core.models import Level, Options, Problem, Task
from webcron.core.reconcile import ParsedFile
from webcron.core.schedules import Every, Once, Schedule
from webcron.core.text import format_duration, format_time, quoted
from webcron.tasksfile import jsonc, values
from webcron.tasksfile.cron import parse_cron
from webcron.tasksfile.keys import (
    CHOICES,
    PARENT_KEYS,
    SCHEDULES,
    SYNONYMS,
    TASK_KEYS,
    TOP_KEYS,
    Key,
)

MAX_TASKS = 1000
MAX_UNKNOWN_KEYS = 20


class Diagnostics:
    """What is wrong with one JSON object, by key. A name in <> is about the object as a whole."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self.warnings: dict[str, str] = {}

    def add_to(self, parsed: ParsedFile, place: str, task: str | None = None) -> None:
        levels: dict[Level, dict[str, str]] = {"problem": self.problems, "warning": self.warnings}
        for level, found in levels.items():
            for key, text in found.items():
                where = place if re.fullmatch(r"<\w+>", key) else f"{place}, key {quoted(key)}"
                parsed.problems.append(Problem("file", f"{where}: {text}", task, key, level))


def unusable_file(message: str, *, missing: bool = False) -> ParsedFile:
    return ParsedFile(problems=[Problem("file", message)], missing=missing)


def parse_file(raw: bytes, filename: str) -> ParsedFile:
    try:
        top = jsonc.parse(raw)
    except ValueError as error:
        return unusable_file(f"{filename}: {error}")
    if not isinstance(top, dict):
        return unusable_file(f'{filename}: write it as {{"tasks": [ ... ]}}')
    parsed, diagnostics = ParsedFile(), Diagnostics()
    found = _parse_keys(top, TOP_KEYS, diagnostics)
    entries = found.pop("tasks", [])
    found.pop("$schema", None)
    if top.get("tasks") is None:
        diagnostics.problems["tasks"] = 'it is missing; write "tasks": [] for none'
    if len(entries) > MAX_TASKS:
        diagnostics.problems["tasks"] = f"there are {len(entries):,}; the limit is {MAX_TASKS:,}"
    diagnostics.add_to(parsed, filename)
    if not diagnostics.problems:
        _parse_tasks(entries, found.get("timezone", "UTC"), parsed)
        used = [[t.url, t.headers, t.body, t.env, t.args] for t in parsed.tasks.values()]
        parsed.options = Options(**found, variables=secrets.variables([used, found.get("notify")]))
    return parsed


def name_of(entry: object) -> str | None:
    try:
        return TASK_KEYS["name"].parse(entry.get("name")) if isinstance(entry, dict) else None
    except ValueError:
        return None


def _parse_tasks(entries: list[Any], zone: str, parsed: ParsedFile) -> None:
    uses = Counter(map(name_of, entries))
    for number, entry in enumerate(entries, 1):
        name = name_of(entry)
        task, diagnostics = parse_task(entry, zone)
        if name is None:
            parsed.has_nameless = True
        elif name in parsed.raw_entries:
            diagnostics.problems["name"] = "it is repeated: give each task a name of its own"
        else:
            parsed.raw_entries[name] = dict(entry)
            if task and uses[name] == 1:
                parsed.tasks[name] = task
        diagnostics.add_to(
            parsed, f"Task {quoted(name)}" if name else f"Task number {number}", name
        )


def parse_task(entry: object, file_zone: str) -> tuple[Task | None, Diagnostics]:
    diagnostics = Diagnostics()
    if not isinstance(entry, dict):
        diagnostics.problems["<all>"] = 'write it as {"name": ..., "every": ..., "command": ...}'
        return None, diagnostics
    found = _parse_keys(entry, TASK_KEYS, diagnostics)
    present = [key for key in TASK_KEYS if entry.get(key) is not None]
    if "name" not in present:
        diagnostics.problems["name"] = "it is missing: every task needs a name"
    for group, kinds in CHOICES.items():
        chosen = [key for key in present if key in kinds]
        if not chosen:
            diagnostics.problems[f"<{group}>"] = f"one of {', '.join(map(quoted, kinds))} is needed"
        elif len(chosen) > 1:
            diagnostics.problems[chosen[1]] = (
                f"it can't go with {quoted(chosen[0])}: keep one of them"
            )
    for key in present:
        if key in PARENT_KEYS and PARENT_KEYS[key] not in present:
            diagnostics.warnings[key] = f"it changes nothing without {quoted(PARENT_KEYS[key])}"
    found.setdefault("timezone", file_zone)
    for key in ("start", "once"):
        if key in found:
            try:
                found[key] = values.moment(found[key], found["timezone"])
            except ValueError as error:
                diagnostics.problems[key] = str(error)
                del found[key]
    if kind := next((key for key in SCHEDULES if key in found), None):
        try:
            found["schedule"], found["schedule_text"] = _parse_schedule(kind, found, diagnostics)
        except ValueError as error:
            diagnostics.problems[kind] = str(error)
    if diagnostics.problems:
        return None, diagnostics
    return Task(**{key: found[key] for key in Task.__struct_fields__ if key in found}), diagnostics


def _parse_schedule(
    kind: str, found: dict[str, Any], diagnostics: Diagnostics
) -> tuple[Schedule, str]:
    value, zone = found[kind], found["timezone"]
    if kind == "once":
        return Once(value), f"Once, at {format_time(value, zone)}"
    if kind == "every":
        start = found.get("start")
        period = re.sub(r"^1 (\w+)$", r"\1", format_duration(value))
        return Every(value, start), f"Every {period}" + (
            f" from {format_time(start, zone)}" if start else ""
        )
    if kind == "daily":
        if value.second:
            raise ValueError('it takes no seconds: write "02:40", or use "every" with "start"')
        value = f"{value.minute} {value.hour} * * *"
    schedule, words, warnings = parse_cron(
        value, zone, both_days=found.get("day_and_weekday", False)
    )
    if warnings:
        diagnostics.warnings[kind] = warnings[0]
    return schedule, f"{words} ({zone})"


def _parse_keys(
    entry: dict[str, Any], keys: dict[str, Key], diagnostics: Diagnostics
) -> dict[str, Any]:
    found = {}
    for key in jsonc.repeated_keys(entry, deep=keys is TASK_KEYS):
        diagnostics.problems[key] = "it is repeated: keep one"
    unknown = [key for key, value in entry.items() if key not in keys and value is not None]
    if len(unknown) > MAX_UNKNOWN_KEYS:
        diagnostics.problems["<all>"] = (
            f"it has {len(unknown)} unknown keys; {MAX_UNKNOWN_KEYS} at most"
        )
    for key in unknown[:MAX_UNKNOWN_KEYS]:
        if (meant := _suggest_key(key[:100])) in keys:
            how = ' To switch a task off, write "enabled": false.' if meant == "enabled" else ""
            diagnostics.problems[key] = f"it is unknown; did you mean `{meant}`?{how}"
        elif meant and meant not in ("name", "description"):
            home = "at the top level" if keys is TASK_KEYS else "inside a task"
            diagnostics.problems[key] = f"it has no effect here: `{meant}` belongs {home}"
        else:
            diagnostics.warnings[key] = "it is unknown, and changes nothing"
    for key, value in entry.items():
        if key in keys and value is not None:
            try:
                found[key] = keys[key].parse(value)
            except ValueError as error:
                diagnostics.problems[key] = str(error)
    return found


_KNOWN = [*TOP_KEYS, *TASK_KEYS]
_BY_LETTERS = {"".join(sorted(key)): key for key in _KNOWN}


@lru_cache(maxsize=1000)
def _suggest_key(key: str) -> str | None:
    word = re.sub(r"[- ]|(?<=[a-z])(?=[A-Z])", "_", key.strip()).lower()
    # A looser match than 0.8 would take "tags" for "args". Swapped letters score below it.
    close = get_close_matches(word, _KNOWN, n=1, cutoff=0.8)
    return SYNONYMS.get(word) or _BY_LETTERS.get("".join(sorted(word))) or next(iter(close), None)
