"""The command that shows what has run."""

import json
from collections.abc import Iterable
from itertools import islice

import click

from webcron.cli import common
from webcron.core.attempts import FAILURES, HistoryEntry
from webcron.core.slots import format_missed
from webcron.manage.control import find_task
from webcron.manage.status import Status
from webcron.queue.health import run_name
from webcron.store.base import HISTORY_LENGTH
from webcron.text import format_time, iso, with_excerpt


def _entry_as_json(entry: HistoryEntry, zone: str) -> dict[str, object]:
    names = "task slot attempt started seconds outcome message output source missed key"
    fields = {name: getattr(entry, name) for name in names.split()}
    fields |= {"function": entry.label} if entry.label else {}
    return fields | {"slot": iso(entry.slot, zone), "started": iso(entry.started, zone)}


def _message(entry: HistoryEntry) -> str:
    parts = [
        entry.missed and format_missed(entry.missed),
        entry.key and f"run {run_name(entry)}",
        with_excerpt(entry.message, entry.output * (entry.outcome in FAILURES), entry.excerpt),
    ]
    return "; ".join(part for part in parts if part)


@click.command()
@click.argument("name", required=False)
@common.json_option
def history(name: str | None, as_json: bool) -> None:
    """List attempts, newest first."""
    settings = common.load_settings()
    status = Status(settings)
    # If the state is damaged, the task can't be looked up, but its history can still be listed.
    found: Iterable[HistoryEntry]
    if name and not status.store_error:
        found = status.history([find_task(status.state, name, removed_too=True)])
    else:
        found = (entry for entry in status.all_history() if name in (None, entry.task))
    zones = {name: record.task.timezone for name, record in status.state.tasks.items()}
    if as_json:
        common.print_json_list(
            json.dumps(_entry_as_json(e, zones.get(e.task, "UTC"))) for e in found
        )
        return
    entries = list(islice(found, HISTORY_LENGTH + 1))
    table = (
        [
            format_time(e.started, zones.get(e.task, "UTC")),
            e.task,
            str(e.attempt),
            e.outcome,
            f"{e.seconds:.2f}",
            _message(e),
        ]
        for e in entries[:HISTORY_LENGTH]
    )
    common.print_table(["STARTED", "TASK", "ATTEMPT", "OUTCOME", "SECONDS", "MESSAGE"], table)
    if len(entries) > HISTORY_LENGTH:
        click.echo("There are more: name a task, or use --json.")
    elif not entries:
        click.echo("No attempts yet.")
    elif name:
        failure = next((entry for entry in entries if entry.outcome in FAILURES), None)
        if failure and failure is not entries[0] and failure.output:
            click.echo("\nOutput of the last failure:")
            common.print_output(failure.output)
        if entries[0].output:
            click.echo("\nOutput of the last attempt:")
            common.print_output(entries[0].output)
