"""The commands that move data: import, backup and restore."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, BinaryIO

import click

from webcron.cli.common import LOCK_TIMEOUT, load_settings, validate_base_url
from webcron.core.text import one_line, plural
from webcron.scheduler.control import announce_change
from webcron.store import Store, files
from webcron.store.backup import CONTENTS, COPY_PREFIX, make_backup, restore_backup
from webcron.store.base import STATE
from webcron.store.requeststate import REQUEST_STATE
from webcron.store.state import JOURNAL
from webcron.tasksfile import MAX_FILE_SIZE, importers
from webcron.tasksfile.edit import TasksFileEditor
from webcron.tasksfile.importers.result import UnreadableFile


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--format", type=click.Choice(importers.FORMATS, case_sensitive=False))
@click.option(
    "--base", metavar="URL", callback=validate_base_url, help="The site, for vercel.json."
)
@click.option("--write", is_flag=True, help="Add the jobs to the present tasks file.")
def import_jobs(file: BinaryIO, format: str | None, base: str | None, write: bool) -> None:
    """Turn another scheduler's file into tasks."""
    format = format or importers.format_of(file.name)
    if format == "vercel" and not base:
        raise click.UsageError("vercel.json has only paths: add --base https://your-site.example")
    try:
        found = importers.read_jobs(file.read(MAX_FILE_SIZE + 1), format, base or "")
    except UnreadableFile as error:
        raise click.ClickException(f"{file.name}: {error}") from None
    notes, zone = found.notes, "UTC, or the zone of the file that you add them to"
    if not write:
        tasks = importers.new_tasks(found.jobs, [])
        click.echo(json.dumps({"tasks": tasks}, indent=2, ensure_ascii=False).encode())
    elif found.jobs:
        editor = TasksFileEditor(load_settings().tasks)
        zone = editor.zone
        if tasks := importers.new_tasks(found.jobs, editor.parsed.raw_entries.values()):
            editor.add(tasks)
            editor.save(editor.version)
        known = len(found.jobs) - len(tasks)
        notes.append(f"Added {plural(len(tasks), 'task')}; {known} were there already.")
    if any("timezone" not in job for job in found.jobs):
        notes.append(f'Times are taken as {zone}. If they were not, set "timezone".')
    if found.jobs:
        notes.append('Tasks run one at a time, so a long one delays the others: check "timeout".')
    else:
        notes.append(f"No jobs were found in {file.name}, read as {format}.")
    click.echo("\n".join(map(one_line, notes)), err=True)
    sys.exit(bool(found.left_out or not found.jobs))


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write all stored data to a file."""
    settings = load_settings()
    file, own = file.resolve(), (settings.tasks.resolve(), settings.env_file.resolve())
    in_store = not settings.in_database and file.parent == Path(settings.store).resolve()
    is_taken = file in own or (in_store and file.name in (STATE, JOURNAL, REQUEST_STATE))
    if is_taken or (file.exists() and not file.is_file()) or not file.parent.is_dir():
        raise click.UsageError(
            f"Can't write {file}: give a name of its own, in an existing folder."
        )
    with settings.open_store() as store:
        files.write_atomically(file, make_backup(store))
    click.echo(f"Wrote {file}. {CONTENTS}", err=True)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def restore(file: Path) -> None:
    """Replace all stored data with a backup."""
    settings = load_settings()
    with settings.open_store() as store, _open_backup(store, file) as source:
        copies = restore_backup(store, source, LOCK_TIMEOUT)
    announce_change(settings)
    click.echo("Restored. A slot that has run since that backup can run again at the next hit.")
    click.echo(f"The store keeps what was replaced, as {' and '.join(copies)}.")
    if len(copies) == 1:
        click.echo(f"To go back: webcron restore {copies[0]}")


def _open_backup(store: Store, file: Path) -> IO[bytes]:
    """A restore reads the backup more than once, so a pipe or a stored copy goes into a file."""
    is_copy = str(file) in store.list_documents(COPY_PREFIX)
    if file.is_file() and not is_copy:
        return file.open("rb")
    temporary = tempfile.TemporaryFile()  # noqa: SIM115
    if is_copy:
        temporary.writelines(store.read_chunks(file.name))
    else:
        with file.open("rb") as pipe:
            shutil.copyfileobj(pipe, temporary)
    return temporary
