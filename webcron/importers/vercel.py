"""The "crons" of vercel.json."""

import re
from fnmatch import fnmatchcase

from webcron.importers.result import ImportResult, UnreadableFile, name_for
from webcron.secrets import literal
from webcron.tasks_file import jsonc
from webcron.tasks_file.json_edit import Container
from webcron.tasks_file.keys import MAX_TIMEOUT

# With background off, jobs in one lane may not all fit into one hit. Each lane costs a process.
_LANES = 4


def read_vercel(text: str, result: ImportResult, *, base: str) -> None:
    try:
        top = jsonc.parse(text)
    except ValueError as error:
        raise UnreadableFile(f"It is not JSON: {error}.") from None
    if not isinstance(top, dict) or not isinstance(top.get("crons") or [], list):
        raise UnreadableFile('It is not of the form {"crons": [ ... ]}.')
    if not top.get("crons") or not (crons := Container(text).member("crons")):
        return
    line, position = 1, 0
    for item, cron in zip(Container(text, crons.value).items, top["crons"], strict=True):
        line, position = line + text.count("\n", position, item.start), item.start
        keys = cron if isinstance(cron, dict) else {}
        path, schedule = keys.get("path"), keys.get("schedule")
        if not (isinstance(path, str) and path.strip().startswith("/") and schedule):
            result.leave_out(line, 'it needs a "schedule", and a "path" that begins with /')
            continue
        result.add(
            line,
            name=name_for(path),
            cron=schedule,
            timezone="UTC",
            url=literal(base.rstrip("/") + path.strip()),
            headers={"Authorization": "Bearer ${CRON_SECRET}"},
            timeout=_timeout(path.strip(), top.get("functions")),
            lane=f"vercel-{len(result.jobs) % _LANES + 1}",
        )
    if result.jobs:
        result.notes.append("The tasks send ${CRON_SECRET}: set it in the environment or in .env.")


def _timeout(path: str, functions: object) -> str:
    """The maxDuration of the first pattern that fits a file which could serve the path."""
    route = path.partition("?")[0].strip("/")
    stems = [
        route,
        f"{route}/index",
        f"pages/{route}",
        f"pages/{route}/index",
        f"app/{route}/route",
    ]
    for pattern, settings in functions.items() if isinstance(functions, dict) else ():
        seconds = settings.get("maxDuration") if isinstance(settings, dict) else None
        # A folder in brackets only groups routes, and is not part of the URL.
        wanted = re.sub(r"\\?\([^/]*\)/", "", pattern).removeprefix("src/").partition(".")[0]
        if type(seconds) is int and seconds > 0 and any(_fits(stem, wanted) for stem in stems):
            return f"{min(seconds, MAX_TIMEOUT)}s"
    return "5m"


def _fits(stem: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(stem, pattern.replace("**/", "*"))
    return stem.count("/") == pattern.count("/") and fnmatchcase(stem, pattern)
