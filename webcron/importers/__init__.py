"""Other schedulers' files as tasks."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import charset_normalizer

from webcron.core.task import MAIN_LANE
from webcron.importers.crontab import read_crontab, read_winbatch
from webcron.importers.ini import read_ini
from webcron.importers.pipelines import without_additions
from webcron.importers.result import ImportResult, UnreadableFile
from webcron.importers.vercel import read_vercel
from webcron.tasks_file import MAX_FILE_SIZE
from webcron.tasks_file.cron import parse_cron
from webcron.tasks_file.keys import TASK_KEYS
from webcron.tasks_file.parse import MAX_LANES
from webcron.tasks_file.writer import TasksFileEditor

FORMATS = ("crontab", "cron.d", "winbatch", "ini", "vercel")
_ENCODINGS = ["utf_8", "cp1252", "utf_16"]


def format_of(filename: str) -> str:
    name = filename.lower()
    if name == "/etc/crontab" or re.search(r"cron\.d(/[^/]+)?$", name):
        return "cron.d"
    return (
        "ini" if name.endswith(".ini") else "vercel" if name.endswith("vercel.json") else "crontab"
    )


def decode(raw: bytes) -> str:
    if len(raw) > MAX_FILE_SIZE:
        raise UnreadableFile("It is over the limit of 1 MB.")
    # These formats mark no encoding. The library ranks by how much a text looks like prose, which
    # shell lines don't: so its threshold is off, and UTF-8 goes first wherever it fits.
    fitting = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf)
    found = max(fitting, key=lambda match: match.encoding == "utf_8", default=None)
    if found is None or "\0" in str(found):
        raise UnreadableFile("It is not text: save it as UTF-8.")
    # No-break spaces come with lines that were pasted from a web page, and no shell splits at them.
    return re.sub(r"\r\n?", "\n", str(found)).replace("\xa0", " ")


def read_jobs(raw: bytes, format: str, base: str = "", *, has_mail: bool = False) -> ImportResult:
    text, result = decode(raw), ImportResult(has_mail=has_mail)
    if format == "vercel":
        read_vercel(text, result, base=base)
    elif format == "ini":
        read_ini(text, result)
    elif format == "winbatch":
        read_winbatch(text, result)
    else:
        read_crontab(text, result, has_user=format == "cron.d")
    return result


def plan_import(
    found: ImportResult, editor: TasksFileEditor | None, old_names: Iterable[str] = ()
) -> tuple[list[dict[str, Any]], list[str]]:
    """The tasks to add to the editor's file, or to print, and the notes for the person.

    `old_names` are those of deleted tasks, whose past a new task must not get.
    """
    doubted = set(map(id, found.doubted)) if editor else set()
    jobs = [job for job in found.jobs if id(job) not in doubted]
    tasks = new_tasks(jobs, editor.parsed.raw_entries.values() if editor else [], old_names)
    lanes = {task.lane for task in editor.parsed.tasks.values()} if editor else set()
    if len({MAIN_LANE, *lanes, *(task.get("lane", MAIN_LANE) for task in tasks)}) > MAX_LANES:
        tasks = [{key: task[key] for key in task if key != "lane"} for task in tasks]
    notes = list(found.notes)
    if known := len(jobs) - len(tasks):
        notes.append(f"{known} of the jobs are in the tasks file already.")
    if any("timezone" not in job for job in found.jobs):
        zone = editor.zone if editor else "UTC, or the zone of the file that you add them to"
        notes.append(f'Times are taken as {zone}. If they were not, set "timezone".')
    stays_awake = editor and editor.options.stay_awake
    if not stays_awake and any(map(_is_frequent, tasks)):
        notes.append(
            'Tasks start only at a hit. For those that run more often, set "stay_awake" to more '
            "than the time between hits."
        )
    if found.jobs:
        notes.append(
            "Tasks of one lane run one at a time, so a long one delays the others: give it a "
            '"lane" of its own, and check "timeout".'
        )
    else:
        notes.append("No jobs were found. Is it the right format?")
    return tasks, notes


def _is_frequent(job: dict[str, Any]) -> bool:
    """Whether two slots lie closer than the five minutes between a usual monitor's hits."""
    if "cron" not in job:
        return bool(TASK_KEYS["every"].parse(job["every"]) < 300)
    minutes = parse_cron(job["cron"], "UTC")[0].fields.split()[0]
    return minutes == "*" or any(
        later - earlier < 5 for earlier, later in pairwise(sorted(map(int, minutes.split(","))))
    )


def new_tasks(
    jobs: list[dict[str, Any]], present: Iterable[dict[str, Any]], old_names: Iterable[str] = ()
) -> list[dict[str, Any]]:
    """The jobs that are not among the present tasks yet, under names that are free."""
    present = list(present)
    unmatched = Counter(map(_job_identity, present))
    taken, tasks = {str(task["name"]).strip() for task in present} | {*old_names}, []
    for job in jobs:
        if unmatched[_job_identity(job)] > 0:
            unmatched[_job_identity(job)] -= 1
            continue
        numbered = (f"{job['name'][:95]}-{number}" for number in range(2, len(taken) + 3))
        name = next(free for free in (job["name"], *numbered) if free not in taken)
        taken.add(name)
        tasks.append(job | {"name": name})
    return tasks


def _job_identity(task: dict[str, Any]) -> str:
    """The keys that stay the same when someone renames an imported task, or changes its limits."""
    keys, command = ("cron", "every", "start", "url", "env", "timezone"), task.get("command")
    if isinstance(command, list) and command[1:2] == ["-c"]:  # Whatever its shell.
        command = command[-1]
    return json.dumps([without_additions(str(command)), *map(task.get, keys)], sort_keys=True)
