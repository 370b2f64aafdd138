"""Parsing and validating a tasks file. A mistake in one task affects that task alone."""

import math
import re
from collections import Counter
from difflib import get_close_matches
from typing import Any

from webcron import secrets
from webcron.core.problems import Level, Problem
from webcron.core.reconcile import ParsedFile
from webcron.core.task import Options, Task
from webcron.tasks_file import jsonc, values
from webcron.tasks_file.calendars import parse_schedule
from webcron.tasks_file.keys import CHOICES, PARENT_KEYS, SCHEDULES, TASK_KEYS, TOP_KEYS, Key
from webcron.tasks_file.suggest import daily_hours_advice, is_unknown, unknown_key_advice
from webcron.text import quoted, shorten

MAX_TASKS = 1000
MAX_LANES = 8
MAX_UNKNOWN_KEYS = 20
_ESCAPES = {
    "\n": r"a line feed (\n)",
    "\r": r"a carriage return (\r)",
    "\t": r"a tab (\t)",
    "\b": r"a backspace (\b)",
    "\f": r"a form feed (\f)",
}


class Diagnostics:
    """What is wrong with one JSON object, by key. A name in <> is about the object as a whole."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self.warnings: dict[str, str] = {}

    def add_to(
        self, parsed: ParsedFile, place: str, task: str | None = None, entry: int | None = None
    ) -> None:
        levels: dict[Level, dict[str, str]] = {"problem": self.problems, "warning": self.warnings}
        for level, found in levels.items():
            for key, text in found.items():
                where = place if re.fullmatch(r"<\w+>", key) else f"{place}, key {quoted(key)}"
                message = f"{where}: {text}"
                parsed.problems.append(
                    Problem("file", message, task, key, level, entry=entry, in_settings=not entry)
                )


def unusable_file(message: str, *, missing: bool = False, line: int | None = None) -> ParsedFile:
    return ParsedFile(problems=[Problem("file", message, line=line)], missing=missing)


def parse_file(raw: bytes, filename: str) -> ParsedFile:
    try:
        top = jsonc.parse(raw)
    except ValueError as error:
        return unusable_file(f"{filename}: {error}", line=getattr(error, "line", None))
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
    if 0 < found.get("stay_awake", 0) < 60 and re.fullmatch(r"[\d. ]+", str(top["stay_awake"])):
        number = f"{found['stay_awake']:g}"
        diagnostics.warnings["stay_awake"] = (
            f'that is {number} seconds: for minutes, write "{number}m"'
        )
    diagnostics.add_to(parsed, filename)
    if diagnostics.problems.keys() <= {key for key in top if key not in TOP_KEYS}:
        _parse_tasks(entries, Options(**found), parsed)
        used = [[t.url, t.headers, t.body, t.env, t.args, t.notify] for t in parsed.tasks.values()]
        found["variables"] = secrets.variables([used, found.get("notify")])
        commands = " ".join(str(task.command) for task in parsed.tasks.values())
        found["shell_variables"] = sorted(set(re.findall(r"\$\{?([A-Za-z_]\w*)", commands)))
        parsed.options = Options(**found)
    return parsed


def name_of(entry: object, key: str = "name") -> str | None:
    try:
        return TASK_KEYS[key].parse(entry.get(key)) if isinstance(entry, dict) else None
    except ValueError:
        return None


def _parse_tasks(entries: list[Any], options: Options, parsed: ParsedFile) -> None:
    uses = Counter(map(name_of, entries))
    lanes: set[str] = set()
    leaders = {name: name_of(entry, "after") for entry in entries if (name := name_of(entry))}
    for number, entry in enumerate(entries, 1):
        name = name_of(entry)
        task, diagnostics = parse_task(entry, options.timezone)
        if task and (problem := chain_problem(task.name, leaders)):
            diagnostics.problems["after"], task = problem, None
        if task and len(lanes | {task.lane}) > MAX_LANES:
            diagnostics.problems["lane"] = (
                f"a file may have {MAX_LANES} lanes: use one of the others"
            )
            task = None
        lanes |= {task.lane} if task else set()
        if name is None:
            parsed.has_nameless = True
        elif name in parsed.raw_entries:
            diagnostics.problems["name"] = "it is repeated: give each task a name of its own"
        else:
            parsed.raw_entries[name] = dict(entry)
            parsed.renamed_from[name] = name_of(entry, "renamed_from") or ""
            if task and uses[name] == 1:
                parsed.tasks[name] = task
        diagnostics.add_to(
            parsed, f"Task {quoted(name)}" if name else f"Task number {number}", name, number
        )


def _plain_text_warnings(found: dict[str, Any]) -> dict[str, str]:
    """For shell syntax in a place that no shell reads."""
    warnings = {}
    if isinstance(command := found.get("command"), list) and {"|", ">", ">>", "&&"} & {*command}:
        warnings["command"] = "in a list, | > and && are plain text: write the command as one text"
    for key in ("expect", "fail_if"):
        if any(re.search(r"\$\{\w+\}", text) for text in found.get(key, ())):
            warnings[key] = "${NAME} is not replaced here: write the text itself"
    if re.search(r"(?<!\$)\$\{\w+:?[-=?]|=\$[A-Z][A-Z\d_]+\b", found.get("url", "")):
        warnings["url"] = "a variable is replaced only in the form ${NAME}: write it so"
    return warnings


def parse_task(entry: object, file_zone: str) -> tuple[Task | None, Diagnostics]:
    diagnostics = Diagnostics()
    if not isinstance(entry, dict):
        diagnostics.problems["<all>"] = 'write it as {"name": ..., "every": ..., "command": ...}'
        return None, diagnostics
    found: dict[str, Any] = {"timezone": file_zone} | _parse_keys(entry, TASK_KEYS, diagnostics)
    present = [key for key in TASK_KEYS if entry.get(key) is not None]
    if found.get("on_demand") is False:
        present.remove("on_demand")
    _check_combination(present, diagnostics)
    if _ends_in_background(found.get("command")):
        diagnostics.warnings["command"] = (
            'it ends in "&", so the task ends at once and its job is stopped: remove the "&"'
        )
    diagnostics.warnings |= _plain_text_warnings(found)
    for key in ("command", "cwd", "call"):
        if lost := _lost_backslash(key, found.get(key, "")):
            diagnostics.warnings[key] = (
                f"it holds {lost}, which is what JSON makes of a single backslash before that "
                "letter: in a path, write /"
            )
    for key in ("start", "until", "once"):
        try:
            if key in found:
                read = values.end_moment if key == "until" else values.moment
                found[key] = read(found.pop(key), found["timezone"])
        except ValueError as error:
            is_bound = key != "once"
            diagnostics.problems[key] = (is_bound and daily_hours_advice(entry, key)) or str(error)
    if found.get("until", math.inf) < found.get("start", -math.inf):
        diagnostics.problems["until"] = 'it is before "start", so the task would never run'
    if kind := next((key for key in SCHEDULES if key in found and key in present), None):
        try:
            found["schedule"], found["schedule_text"], warning = parse_schedule(kind, found)
            diagnostics.warnings |= {kind: warning} if warning else {}
        except ValueError as error:
            diagnostics.problems[kind] = str(error)
    if diagnostics.problems:
        return None, diagnostics
    return Task(**{key: found[key] for key in Task.__struct_fields__ if key in found}), diagnostics


def _check_combination(present: list[str], diagnostics: Diagnostics) -> None:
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
        if key in PARENT_KEYS and not set(PARENT_KEYS[key]) & set(present):
            parents = " or ".join(map(quoted, PARENT_KEYS[key]))
            if key in ("days", "until"):  # Ignoring them would run the task when it should not.
                diagnostics.problems[key] = f"it only works with {parents}"
            else:
                diagnostics.warnings[key] = f"it changes nothing without {parents}"


def chain_problem(name: str, leaders: dict[str, str | None]) -> str | None:
    """`leaders` has the "after" of every task in the file."""
    chain = {name: None}
    leader = leaders[name]
    if leader is not None and leader not in leaders:
        close = get_close_matches(leader, leaders.keys() - {name}, n=1)
        hint = f"did you mean {quoted(close[0])}?" if close else "give the name of another task"
        return f"there is no task {quoted(leader)}; {hint}"
    while leader is not None and leader not in chain:
        chain[leader], leader = None, leaders.get(leader)
    if leader != name:
        return None
    circle = shorten(" after ".join(map(quoted, [*chain, name])), 300)
    return f"these tasks wait for each other in a circle, so none can start: {circle}"


def _lost_backslash(key: str, value: str | list[str]) -> str:
    # A command may have several lines, so there a line feed or tab must look like part of a path.
    in_path = (
        r"[\b\f]|\r(?!\n)|(?<=\b[A-Za-z]:)[\n\t](?=[a-z])"
        r"|(?<=\w)[\n\t](?=[\w\r-]+\.(?:php|py|sh|js|rb|pl|bat|exe)\b)"
    )
    pattern = in_path if key == "command" else r"[\b\f\r\n\t]"
    found = re.findall(pattern, value if isinstance(value, str) else " ".join(value))
    return " and ".join(name for character, name in _ESCAPES.items() if character in found)


def _ends_in_background(command: str | list[str] | None) -> bool:
    script = command[-1] if isinstance(command, list) and "-c" in command else command
    if not isinstance(script, str) or "setsid" in script:
        return False
    return bool(re.search(r"(?<![&\\])&\s*(disown|exit( 0)?)?\s*(\)|#.*)?$", script.strip()[-500:]))


def _parse_keys(
    entry: dict[str, Any], keys: dict[str, Key], diagnostics: Diagnostics
) -> dict[str, Any]:
    found = {}
    for key in jsonc.repeated_keys(entry, deep=keys is TASK_KEYS):
        diagnostics.problems[key] = "it is repeated: keep one"
    unknown = [key for key, value in entry.items() if is_unknown(key, keys) and value is not None]
    for key in unknown[:MAX_UNKNOWN_KEYS]:
        diagnostics.problems[key] = unknown_key_advice(key, entry[key], keys)
    for key, value in entry.items():
        if key in keys and value is not None:
            try:
                found[key] = keys[key].parse(value)
            except ValueError as error:
                diagnostics.problems[key] = str(error)
    if warning := values.zone_warning(found.get("timezone", "")):
        diagnostics.warnings["timezone"] = warning
    return found
