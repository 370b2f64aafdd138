"""The commands for the queue."""

import json
import sys
from datetime import UTC, datetime

import click

from webcron.cli.common import json_option, load_settings, print_table
from webcron.core.text import format_time, quoted, shorten
from webcron.manage import queue
from webcron.manage.status import Status
from webcron.tasksfile import jsonc, values

MAX_ROWS = 50


@click.command()
@click.argument("name")
@click.option("--args", metavar="JSON", help="Its arguments.")
@click.option("--after", metavar="DURATION", help="Run it this long from now.")
@click.option("--at", metavar="TIME", help="Run it at this date and time, year first.")
@click.option("--key", help="Replaces a waiting run that has the same key.")
def enqueue(
    name: str, args: str | None, after: str | None, at: str | None, key: str | None
) -> None:
    """Queue one run of a task, and print its key."""
    settings = load_settings()
    if after and at:
        raise click.UsageError("Give either --after or --at.")
    try:
        arguments = None if args is None else jsonc.parse(args)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint="--args") from None
    try:
        zone = queue.queued_task(settings, name)[0].task.timezone
        due = datetime.fromtimestamp(values.moment(at, zone), UTC) if at else None
        click.echo(queue.add_run(settings, name, arguments, after, due, key))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@click.command("queue")
@json_option
def list_queue(as_json: bool) -> None:
    """List the queued runs."""
    settings = load_settings()
    state = Status(settings).state
    with settings.open_store() as store:
        table = store.open_queue() if store.has_queue() else None
        if as_json:  # A row at a time, as 100,000 can be large.
            click.echo("[", nl=False)
            for index, run in enumerate(table.by_due_time() if table else ()):
                click.echo(
                    f"{',' * bool(index)}\n  {json.dumps(queue.describe(run, state))}", nl=False
                )
            click.echo("\n]")
            return
        runs, size = (table.page(0, MAX_ROWS), table.size()) if table else ([], 0)
    zone = state.options.timezone
    rows = (
        [
            r.key,
            state.name_for_id(r.task),
            r.state,
            format_time(r.due, zone),
            shorten(r.args, 60),
            r.message,
        ]
        for r in runs
    )
    print_table(["KEY", "TASK", "STATE", "DUE", "ARGUMENTS", "MESSAGE"], rows)
    if size > len(runs) or not runs:
        click.echo(f"{size - len(runs):,} more: use --json." if runs else "The queue is empty.")


@click.command()
@click.argument("key")
def cancel(key: str) -> None:
    """Take a waiting or failed run off the queue."""
    removed = queue.cancel_runs(load_settings(), key)
    click.echo("Cancelled." if removed else f"No waiting or failed run has the key {quoted(key)}.")
    sys.exit(not removed)


@click.command()
@click.argument("key")
def retry(key: str) -> None:
    """Queue a failed run again."""
    queue.retry_run(load_settings(), key)
    click.echo("Queued again.")
