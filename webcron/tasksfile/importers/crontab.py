"""User crontabs, cron.d files, and WinBatch's crontab.txt."""

import re
import shlex
from collections.abc import Iterator

from webcron.core.secrets import literal
from webcron.core.text import quoted, shorten
from webcron.tasksfile.importers.result import ImportResult, name_for

_SETTING = re.compile(r"([A-Za-z_]\w*)\s*=\s*(.*)")
_JOB = re.compile(r"(@\S+|[\d*]\S*(?:\s+\S+){4})(?:\s+(.*))?")
_USUAL_USERS = re.compile(r"(root|www-data|nobody|apache|nginx|postgres|ubuntu|deploy|www)\s+\S")


def _lines(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line that says something: its number, its text, and the comment just above it."""
    comment: list[str] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            yield number, line, shorten(" ".join(comment), 300)
        words = line.lstrip("# \t")
        is_prose = line.startswith("#") and not re.match(r"[@*]|\d[\d,/*-]*\s+[\d*]|m\s+h\s", words)
        comment = [*comment[-20:], words] if is_prose else []


def _job(number: int, line: str, result: ImportResult) -> tuple[str, str] | None:
    if not (found := _JOB.fullmatch(line)):
        result.leave_out(number, "it is not a schedule of five fields followed by a command")
        return None
    return " ".join(found[1].split()), found[2] or ""


def read_crontab(text: str, result: ImportResult, *, has_user: bool) -> None:
    env: dict[str, str] = {}
    shell, zone = "/bin/sh", None
    for number, line, comment in _lines(text):
        if setting := _SETTING.fullmatch(line):
            name, value = setting[1], re.sub(r"""^(["'])(.*)\1$""", r"\2", setting[2])
            if name.upper() in ("MAILTO", "MAILFROM"):
                if value:
                    result.note(number, f'{name} is dropped: for alerts on failure, set "notify"')
            elif name == "SHELL":
                shell = value
            elif name == "CRON_TZ":
                zone = value
            else:
                env[name] = value
        elif job := _job(number, line, result):
            schedule, command = job
            user = ""
            if has_user:
                user, command = [*command.split(maxsplit=1), "", ""][:2]
            elif _USUAL_USERS.match(command):
                result.note(number, "this looks like a user column; if so, use --format cron.d")
            if not command:
                result.leave_out(number, "it has no command")
                continue
            script = _with_input(command)
            added = result.add(
                number,
                name=name_for(command.partition("%")[0]),
                description=comment,
                cron=schedule,
                timezone=zone,
                command=script if shell == "/bin/sh" else [shell, "-c", script],
                env={name: literal(value) for name, value in env.items()},
                cwd=env.get("HOME", "~"),
                timeout="1h",
            )
            if added and user:
                result.note(number, f"the user {quoted(user)} is dropped: tasks run as the server")


def _with_input(command: str) -> str:
    """In a crontab, % is a line break, and what follows the first is the command's input."""
    unescaped = re.sub(r"\\.|%", lambda m: {"\\%": "%", "%": "\n"}.get(m[0], m[0]), command)
    script, has_input, given = unescaped.partition("\n")
    if not (has_input and given):
        return script
    # On lines of its own, so that a trailing comment can't swallow the bracket.
    return f"printf %s {shlex.quote(given.removesuffix(chr(10)) + chr(10))} | (\n{script}\n)"


def read_winbatch(text: str, result: ImportResult) -> None:
    for number, line, comment in _lines(text):
        if not (job := _job(number, line, result)):
            continue
        schedule, command = job
        if not command:
            result.leave_out(number, "a field is missing: it needs five, and then a command")
        elif command.lower() == "deletelog":
            result.note(number, "deletelog is dropped: webcron's log rotates itself")
        else:
            command, fields = result.with_slashes(number, command), schedule.split()
            result.add(
                number,
                name=name_for(command),
                description=comment,
                cron=schedule,
                day_and_weekday="*" not in fields[2::2],
                command=command,
                cwd="~",
                timeout="1h",
            )
