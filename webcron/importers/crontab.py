"""User crontabs, cron.d files, and WinBatch's crontab.txt."""

import math
import re
import shlex
import shutil
from collections.abc import Iterator
from typing import Any

from webcron.importers.pipelines import NO_PIPEFAIL, for_pipefail
from webcron.importers.result import ImportResult, name_for
from webcron.secrets import literal
from webcron.tasks_file.cron import WEEKDAY_NAMES
from webcron.tasks_file.keys import MAX_TIMEOUT
from webcron.tasks_file.shell import has_echo_escape, has_pipe, needs_bash, syntax
from webcron.text import format_duration, is_mail_address, quoted, shorten

MAX_COMMAND_LENGTH = 10_000
_FOLDER_NOTE = (
    "it starts in your home folder, as under cron. If it has to start in your app's, as under "
    'supercronic, remove "cwd"'
)
_PIPELINE_NOTE = (
    "only the last stage of its pipeline counts, as under cron. If every stage must succeed, "
    'remove "shell" or `set +o pipefail`'
)
_SETTING = re.compile(r"([A-Za-z_]\w*)\s*=\s*(.*)")
_JOB = re.compile(r"(@\S+|[\d*]\S*(?:\s+\S+){4})(?:\s+(.*))?")
_SIXTH_FIELD = re.compile(
    rf"(?i)(?:[\d*?]|{'|'.join(WEEKDAY_NAMES)})(?:[,/#-](?:\d+|[a-z]+)|[\dL])*+"
)
_USER = re.compile(r"[A-Za-z_][\w.-]*")
_USUAL_USERS = re.compile(r"root|www-data|nobody|apache|nginx|postgres|ubuntu|deploy|www")
_USUAL_PROGRAMS = re.compile(
    r"cd|echo|test|source|export|exec|command|eval|set|umask|ulimit|time|if|for|while|env|nice"
    r"|flock|(ba|z)?sh|(ea-)?php[\d.]*|python[\d.]*|node|ruby|perl|java|curl|wget|rsync|rclone|find"
    r"|run-parts|logrotate|chronic|cronic|npm|bundle|wp|setsid|nohup|timeout|.*\.(sh|py|php|pl|rb|js)"
)
_SHELLS = ("bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_BACKGROUND = re.compile(r"(?<![&<>|])&(?![&>])")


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
    schedule, command = " ".join(found[1].split()), found[2] or ""
    if command and _SIXTH_FIELD.fullmatch(command.split()[0]):
        result.leave_out(number, "it has more than five time fields: remove the seconds or year")
        return None
    return schedule, command


def read_crontab(text: str, result: ImportResult, *, has_user: bool) -> None:
    env: dict[str, str] = {}
    shell = zone = notify_on = None
    notify: list[str] = []
    for number, line, comment in _lines(text):
        if setting := _SETTING.fullmatch(line):
            name, value = setting[1], re.sub(r"""^(["'])(.*)\1$""", r"\2", setting[2])
            if name.upper() == "MAILTO":
                notify_on = "output" if value else None
                notify = _mail_addresses(number, value, result)
            elif name.upper() == "MAILFROM":
                result.note(number, "MAILFROM is dropped: the sender is part of the mail URL")
            elif name == "SHELL":
                shell = _shell(number, value, result)
            elif name == "CRON_TZ":
                zone = value
            else:
                env[name] = value
                if name == "TZ":
                    result.note(number, 'TZ only reaches the commands: for times, set "timezone"')
        elif job := _job(number, line, result):
            schedule, command = job
            user = ""
            if has_user:
                user, command = [*command.split(maxsplit=1), "", ""][:2]
            if user and (not _USER.fullmatch(user) or _USUAL_PROGRAMS.fullmatch(user)):
                result.leave_out(number, "it has no user column: use the format crontab")
                continue
            if flags := re.match(r"(-[nqs]+\s+)+", command):
                command = command[flags.end() :]
                result.note(number, f"cron's flags {flags[0].strip()} are dropped")
            if not (script := _script(number, command, shell, result)):
                continue
            added = result.add(
                number,
                doubt=(None if has_user else _user_doubt(command)) or _shell_doubt(script),
                name=name_for(command.partition("%")[0]),
                description=comment,
                cron=schedule,
                timezone=zone,
                **(action := _action(script, shell, has_input="%" in command.replace("\\%", ""))),
                env={name: literal(value) for name, value in env.items()},
                cwd=env.get("HOME", "~"),
                timeout="1h",
                notify_on=None if flags and "n" in flags[0] else notify_on,
                notify=notify[0] if len(notify) == 1 else notify,
            )
            if added and _needs_folder(script):
                result.note(number, _FOLDER_NOTE)
            is_lenient = action.get("shell") or NO_PIPEFAIL in action["command"]
            if added and is_lenient and has_pipe(re.split(r"(?<!\\)%", command)[0]):
                result.note(number, _PIPELINE_NOTE)
            if added and user:
                result.note(number, f"the user {quoted(user)} is dropped: tasks run as the server")
            if added and re.search(r"\bschedule[:/]run\b", command):
                result.note(
                    number,
                    "this starts only what is due in that minute, so it needs a start in every "
                    'minute: set "stay_awake" to more than the time between hits, or have a hit '
                    'each minute, and give it a "lane" of its own',
                )


def _mail_addresses(number: int, mailto: str, result: ImportResult) -> list[str]:
    """The addresses of a MAILTO line that can go into "notify"."""
    names = re.findall(r"[^,;\s]+", mailto)
    if names and not result.has_mail:
        result.note(
            number,
            'MAILTO became only "notify_on", because this site has no mail: set up mail, and '
            'then put the address into each task\'s "notify"',
        )
        return []
    for name in names:
        if not is_mail_address(name):
            result.note(number, f"MAILTO's {quoted(name)} is dropped: it is not a whole address")
    return [literal(name) for name in names if is_mail_address(name)]


def _action(script: str, shell: str | None, *, has_input: bool) -> dict[str, Any]:
    """The keys "command" and "shell". pipefail is off where it would change the line's meaning."""
    is_bash = shell and shell.endswith("bash")
    if shell and not is_bash:
        return {"command": [shell, "-c", script]}
    # A command may end without reading its input, and the stage that gives it then fails.
    adapted = None if has_input else for_pipefail(script)
    script, keeps_status = adapted or script, adapted is None
    if is_bash or needs_bash(script):
        return {"command": NO_PIPEFAIL * keeps_status + script}
    return {"command": script, "shell": "sh" if keeps_status or has_echo_escape(script) else None}


def _needs_folder(script: str) -> bool:
    """Whether it names a module or a project's tool, with no `cd` before it."""
    tools = r"python[\d.]* +-m |(?<![\w/])(?:manage\.py|artisan|bin/\w+|rake|npm|yarn|make|flask)\b"
    return bool(re.search(tools, script)) and not re.search(r"\bcd\s", script)


def _longest_sleep(script: str) -> float:
    """In seconds, also for a random one such as `sleep $((RANDOM % 600))` or `rand(600)`."""
    seconds = [0.0]
    for call in re.findall(r"\bsleep\b[^;&|\n]*", script):
        numbers = re.findall(r"(?<![\w.])(\d{1,9})([smhd]?)\b", call) or [("32767", "")] * (
            "RANDOM" in call
        )
        sizes = [int(n) * {"m": 60, "h": 3600, "d": 86400}.get(unit, 1) for n, unit in numbers]
        seconds.append(math.prod(sizes) if "*" in call else max(sizes, default=0))
    return max(seconds)


def _shell(number: int, path: str, result: ImportResult) -> str | None:
    """None stands for the default."""
    name = path.rpartition("/")[2]
    if name not in _SHELLS:
        if name != "sh":
            result.note(number, f"the shell {quoted(path)} is dropped: commands run in bash")
        return None
    if name == "bash" or shutil.which(path):
        return path
    result.note(number, f"{quoted(path)} is not on this machine: commands need {name} on the PATH")
    return name


def _is_program(word: str) -> bool:
    return bool(_USUAL_PROGRAMS.fullmatch(word) or shutil.which(word))


def _user_doubt(command: str) -> str | None:
    first, second = [*command.split(maxsplit=2), ""][:2]
    if not _USER.fullmatch(first) or not re.match(r"[\w/~$.(\[{]", second):
        return None
    starts_command = re.match(r"[/~$(\[{]|\.|\w+[=/]", second) or _is_program(second)
    if _USUAL_USERS.fullmatch(first) or (starts_command and not _is_program(first)):
        return (
            f"{quoted(first)} looks like a user. If it is, use --format cron.d; "
            "if it is a program, write its full path"
        )
    return None


def _is_unfinished(script: str) -> bool:
    plain = syntax(script)
    is_open = plain.count("`") % 2 or plain.count("(") > plain.count(")")
    return bool(is_open or re.search(r"""['"\\]""", plain))


def _shell_doubt(script: str) -> str | None:
    plain = syntax(script)
    if _is_unfinished(script):
        return "a quote or bracket is not closed, or the line ends in a backslash"
    if re.search("[\u201c\u201d]", plain):
        return "it has curly quotes, which a shell doesn't take as quotes: type plain ones"
    if (sleep := _longest_sleep(script)) > MAX_TIMEOUT / 2:
        return (
            f"it first sleeps for up to {format_duration(min(sleep, 86400 * 365), 2)}, "
            "and a task gets an hour at most: "
            "remove the sleep"
        )
    if _BACKGROUND.search(plain) and not re.search(r"\b(wait|setsid)\b", plain):
        return (
            "an & puts a job in the background, where it is stopped when the task ends: "
            'put a URL in quotes, or end the line with "wait"'
        )
    return None


def _script(number: int, command: str, shell: str | None, result: ImportResult) -> str | None:
    """The command as a shell script. In a crontab, what follows a bare % is the command's input."""
    unescaped = re.sub(r"\\.|%", lambda m: {"\\%": "%", "%": "\n"}.get(m[0], m[0]), command)
    script, has_input, given = unescaped.partition("\n")
    if not script.strip():
        result.leave_out(number, "it has no command")
        return None
    if len(script) > MAX_COMMAND_LENGTH:
        result.leave_out(number, "the command is too long: put it in a script")
        return None
    if has_input and _is_unfinished(script):
        result.leave_out(number, "cron cuts the command at a bare %, so it never ran: write \\%")
        return None
    # A % after a space or a whole word is how input is given on purpose.
    if has_input and re.search(r"[+=/?]", script.split(" ")[-1]):
        result.note(number, "as in cron, a bare % ends the command; for a percent sign, write \\%")
    last = re.search(r"(?<![&<>|])&(\s*disown)?(?=\s*$)", syntax(script))
    if last and "setsid" not in script:
        script = (script[: last.start()] + script[last.end() :]).strip()
        result.note(number, "the last & is dropped, so that the task waits for its job")
    if not shell:
        # With "shell": "sh", &> could put the job in the background.
        for found in reversed([*re.finditer(r"&(>>?\s*[^\s;&|()]+)", syntax(script))]):
            target = script[found.start(1) : found.end()]
            script = f"{script[: found.start()].rstrip()} {target} 2>&1{script[found.end() :]}"
    if not given:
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
