"""The commands that move data: import, backup and restore."""

import json
import sys
from pathlib import Path
from typing import IO, BinaryIO

import click

from webcron import importers
from webcron.alerts.urls import has_mail
from webcron.backup.file import CONTENTS, copy_to_file
from webcron.backup.restore import COPY_PREFIX
from webcron.backup.site import Restore, back_up_site
from webcron.cli.common import load_settings, validate_base_url
from webcron.importers.result import UnreadableFile
from webcron.manage.status import Status
from webcron.store import Store, files
from webcron.store.base import LaneBusy
from webcron.tasks_file import MAX_FILE_SIZE
from webcron.tasks_file.writer import TasksFileEditor
from webcron.text import one_line, plural

REPORT_WAIT_EVERY = 1
_ADVICE = {"secrets": "Add each to .env", "alerts": "Set WEBCRON_NOTIFY in .env"}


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
        raw = file.read(MAX_FILE_SIZE + 1)
        found = importers.read_jobs(raw, format, base or "", has_mail=has_mail(load_settings()))
    except UnreadableFile as error:
        raise click.ClickException(f"{file.name}: {error}") from None
    editor = TasksFileEditor(load_settings().tasks) if write and found.jobs else None
    tasks, notes = importers.plan_import(
        found, editor, Status(load_settings()).state.tasks if editor else ()
    )
    if not write:
        click.echo(json.dumps({"tasks": tasks}, indent=2, ensure_ascii=False).encode())
    elif editor:
        if tasks:
            editor.add(tasks)
            editor.save()
        notes.append(f"Added {plural(len(tasks), 'task')}.")
    click.echo("\n".join(map(one_line, notes)), err=True)
    sys.exit(bool(found.left_out or found.doubted or not found.jobs))


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write the tasks file and all stored data to one file."""
    settings = load_settings()
    file, own = file.resolve(), (settings.tasks.resolve(), settings.env_file.resolve())
    if not settings.in_database and file.is_relative_to(Path(settings.store).resolve()):
        raise click.UsageError(f"Can't write {file}: give a path outside the store's folder.")
    if file in own or (file.exists() and not file.is_file()) or not file.parent.is_dir():
        raise click.UsageError(
            f"Can't write {file}: give a name of its own, in an existing folder."
        )
    with settings.open_store() as store:
        files.write_atomically(file, back_up_site(settings, store))
    click.echo(f"Wrote {file}. {CONTENTS}", err=True)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--with-tasks", is_flag=True, help="Restore the tasks file too.")
def restore(file: Path, with_tasks: bool) -> None:
    """Put a backup's data in place of the stored data."""
    settings = load_settings()
    with settings.open_store() as store, _open_backup(store, file) as source:
        planned, said = Restore(settings, store, source, with_tasks=with_tasks), ""
        while True:
            try:
                changes, copies = planned.changes(), planned.apply(REPORT_WAIT_EVERY)
                break
            except LaneBusy as busy:
                if str(busy) != said:
                    click.echo(said := str(busy), err=True)
    click.echo("\n".join(["Restored.", *changes]))
    for section, note in planned.missing().items():
        click.echo(f"{note} {_ADVICE[section]}, or open /settings#{section} in the dashboard.")
    click.echo(f"The store keeps what was replaced, as {' and '.join(copies)}.")
    if len(copies) == 1:
        click.echo(f"To go back: webcron restore {'--with-tasks ' * with_tasks}{copies[0]}")


def _open_backup(store: Store, file: Path) -> IO[bytes]:
    if str(file) in store.list_documents(COPY_PREFIX):
        return copy_to_file(store.read_chunks(file.name))
    if file.is_file():
        return file.open("rb")
    with file.open("rb") as pipe:
        return copy_to_file(pipe)
