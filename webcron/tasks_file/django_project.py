"""What the tasks file needs for Django's Tasks. Nothing here imports Django."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from webcron.core.state import State
from webcron.tasks_file import TasksFile
from webcron.tasks_file.writer import TasksFileEditor, to_json
from webcron.zones import find_zone

TASK_NAME = "django"
ENTRY = {
    "name": TASK_NAME,
    "description": "Runs the tasks that Django queues",
    "on_demand": True,
    "call": "webcron.django:run_task",
    "reuse_process": True,
    "timeout": "5m",
    "lane": TASK_NAME,
}


def task_for_queue(queue: str, state: State) -> str:
    """The task that runs a queue: its own, or else the default one."""
    own = state.tasks.get(f"{TASK_NAME}-{queue}")
    return own.task.name if own and not own.is_removed else TASK_NAME


def is_project(folder: Path) -> bool:
    """Whether its manage.py is Django's. Flask projects can have one too."""
    manage = folder / "manage.py"
    return manage.is_file() and b"django" in manage.read_bytes().lower()


def find_app(folder: Path) -> str | None:
    """The value for "app". The package of the settings that manage.py names comes first."""
    manage = (folder / "manage.py").read_text(errors="replace")
    named = re.findall(r"""DJANGO_SETTINGS_MODULE["'\]\s,=]+([\w.]+)""", manage)
    packages = [parent for name in named for parent in Path(*name.split(".")).parents]
    paths = [folder / package / f"{kind}.py" for kind in ("wsgi", "asgi") for package in packages]
    found = next(
        (path for path in (*paths, *sorted(folder.glob("*/wsgi.py"))) if path.exists()), None
    )
    parts = found.relative_to(folder).with_suffix("").parts if found else None
    return f"{'.'.join(parts)}:application" if parts else None


def find_time_zone(folder: Path, python: str, environment: dict[str, str]) -> str | None:
    """The project's TIME_ZONE, or None if its settings don't load.

    Django is asked, because the setting may come from another module or from the environment.
    """
    command = [python, "manage.py", "diffsettings", "--all"]
    with suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.run(
            command, cwd=folder, env=environment, input=b"", capture_output=True, timeout=60
        ).stdout
        if found := re.search(rb"^TIME_ZONE = '(\w[\w/+-]*)'", printed, re.MULTILINE):
            return name if find_zone(name := found[1].decode()) else None
    return None


def set_up(tasks: Path, zone: str | None) -> list[str]:
    """Add what is missing to the tasks file. Returns what to tell the person."""
    editor, added = TasksFileEditor(tasks), []
    lacks_zone = "timezone" not in editor.top and zone != "UTC"
    if lacks_zone and zone and not editor.entries:  # A new zone would move the present tasks.
        editor.set_option("timezone", zone)
        added.append(f"the time zone {zone}")
        lacks_zone = False
    if editor.index_of(TASK_NAME) is None:
        editor.add([ENTRY])
        added.append(f'the task "{TASK_NAME}"')
    if app := None if editor.options.app else find_app(tasks.parent):
        editor.set_option("app", app)
        added.append('the setting "app"')
    if added:
        editor.save()
    notes = [f"Found Django, and added to {tasks.name}: {', '.join(added)}."] if added else []
    if lacks_zone:
        setting = f'"timezone": "{zone}"' if zone else 'a "timezone"'
        notes.append(f"Times in {tasks.name} are in UTC. For your TIME_ZONE, give it {setting}.")
    notes += [f"{problem} {cure}" for problem, cure in problems(tasks, ["default"])]
    backend = '{"default": {"BACKEND": "webcron.django.WebcronBackend"}}'
    return [*notes, f"In your settings, write: TASKS = {backend}"]


def problems(tasks: Path, queues: list[str]) -> Iterator[tuple[str, str]]:
    """Each problem with its cure. It reads only the file, so it works without the store."""
    TasksFile(tasks).sync(state := State(), 0)
    if state.file_error:
        yield state.file_error, "`webcron init`, in the folder of manage.py, writes a missing file."
        return
    if not state.options.app:
        yield (
            f'{tasks} has no "app", so Django is not set up for a task.',
            'Add "app": "mysite.wsgi:application" at its top level, with your project\'s name.',
        )
    for name, queue in {task_for_queue(queue, state): queue for queue in queues}.items():
        record = state.tasks.get(name)
        if record is None:
            yield (
                f'{tasks} has no task "{name}", to run the queue "{queue}".',
                f'Run `webcron init`, or add this to "tasks": {to_json(ENTRY)}',
            )
        elif record.definition.broken:
            causes = (one.message for one in state.meta.file_problems if one.task == name)
            yield " ".join(causes), f"Fix that in {tasks}."
        elif record.task.call != ENTRY["call"]:
            yield (
                f'The task "{name}" in {tasks} does not run the queue "{queue}".',
                f'Give it "call": "{ENTRY["call"]}", or another name.',
            )
