"""The "crons" of vercel.json."""

from webcron.core.secrets import literal
from webcron.tasksfile import jsonc
from webcron.tasksfile.importers.result import ImportResult, UnreadableFile, name_for
from webcron.tasksfile.jsonedit import Container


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
            timeout="5m",
        )
    if result.jobs:
        result.notes.append("The tasks send ${CRON_SECRET}: set it in the environment or in .env.")
