"""What an importer has found in a file."""

import re
from typing import Any

from webcron.tasks_file.parse import MAX_TASKS, parse_task
from webcron.text import quoted


class UnreadableFile(Exception):
    """Nothing can be imported from the file."""


class ImportResult:
    def __init__(self, *, has_mail: bool = False) -> None:
        self.has_mail = has_mail  # Whether the site can send to a plain address.
        self.jobs: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.left_out = 0
        self.doubted: list[dict[str, Any]] = []  # Those of the jobs that are shown, but not saved.

    def note(self, line: int, text: str) -> None:
        self.notes.append(f"Line {line}: {text}")

    def leave_out(self, line: int, why: str) -> None:
        self.left_out += 1
        self.note(line, f"left out: {why}")

    def add(self, line: int, *, doubt: str | None = None, **keys: Any) -> bool:
        """Add the job, unless it fails the checks of a tasks file. Returns whether it was added."""
        job = {key: value for key, value in keys.items() if value}
        _, diagnostics = parse_task(job, "UTC")
        for key, text in diagnostics.warnings.items():
            if key != "command":  # Those are about typing JSON, or an & that the reader has seen.
                self.note(line, f"{key}: {text}")
        if diagnostics.problems:
            self.leave_out(line, "; ".join(dict.fromkeys(diagnostics.problems.values())))
        elif len(self.jobs) == MAX_TASKS:
            raise UnreadableFile(f"It has more jobs than the limit of {MAX_TASKS:,}.")
        else:
            self.jobs.append(job)
            if doubt:
                self.doubted.append(job)
                self.note(line, f"in doubt, so not saved: {doubt}")
        return not diagnostics.problems

    def with_slashes(self, line: int, path: str) -> str:
        if "\\" in path:
            path = path.replace("\\", "/")
            self.note(line, f"\\ became /: check that {quoted(path)} is right on this host")
        return path


_COMMAND_PREFIX = re.compile(
    r"(cd|test|\[|export|source|\.|sleep)\s.*?(&&|;)|\w+=\S*|-\S*"
    r"|(\S*/)?(env|(io)?nice|exec|nohup|sh|bash|python[\d.]*|(ea-)?php[\d.]*|node|perl|ruby)(?=\s)"
    r"|(\S*/)?(timeout|chronic|cronic|bundle|(uv|poetry|pipenv)\s+run)(?=\s)"
    r"|(\S*/)?flock(\s+-\S+(\s+\d+)?)*+\s+\S+|\d+[smh]?(?=\s)"
    r"|(\S*/)?(curl|wget)\s.*?https?://(\S*@)?(?=[\w.-]+)"
)
# Programs whose first argument says what they do.
_SUBCOMMAND = re.compile(
    r"(?:\S*/)?(?:manage\.py|django-admin|artisan|console|flask|rake|rails|drush|occ|magento|wp"
    r"|make|npm|yarn|pnpm)(?:\s+(?:run(?=\s)|(?:--app|-A|-C)\s+\S+|-\S+))*+"
    r"\s+([A-Za-z][\w:-]*)(?!\S)"
)


def name_for(command: str) -> str:
    """The program, subcommand or page of a command. Never other arguments, which may be secret."""
    rest = command[:1000].strip()
    while skipped := _COMMAND_PREFIX.match(rest):
        rest = rest[skipped.end() :].lstrip()
    if subcommand := _SUBCOMMAND.match(rest):
        rest = subcommand[1]
    parts = re.split(r"[\s?]", rest, maxsplit=1)[0].strip("'\"/").split("/")
    # In a heartbeat's URL the last part is the key.
    word = next((part for part in reversed(parts) if len(re.findall(r"\d", part)) < 5), "")
    return "-".join(re.findall(r"\w+", re.sub(r"\.\w{1,4}$", "", word)))[:60].lower() or "job"
