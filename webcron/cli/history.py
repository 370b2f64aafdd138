"""The command that shows what has run."""

import json
from collections.abc import Iterable
from itertools import islice

import click

from webcron.cli import common
from webcron.core.attempts import FAILURES, HistoryEntry
from webcron.core.slots import format_missed
from webcron.core.totals import DayTotals, slots_skipped
from webcron.manage.control import find_task
from webcron.manage.history import days
from webcron.manage.status import Status
from webcron.queue.health import run_name
from webcron.store.base import HISTORY_LENGTH, StoreError
from webcron.text import format_time, iso, with_excerpt


def _entry_as_json(entry: HistoryEntry, zone: str) -> dict[str, object]:
    names = "task slot attempt started seconds outcome message output source missed key"
    fields = {name: getattr(entry, name) for name in names.split()}
    fields["skipped"] = slots_skipped(entry)
    fields |= {"function": entry.label} if entry.label else {}
    return fields | {"slot": iso(entry.slot, zone), "started": iso(entry.started, zone)}


def _message(entry: HistoryEntry) -> str:
    parts = [
        entry.missed and format_missed(entry.missed),
        entry.key and f"run {run_name(entry)}",
        with_excerpt(entry.message, entry.output * (entry.outcome in FAILURES), entry.excerpt),
    ]
    return "; ".join(part for part in parts if part)


def _print_days(found: list[DayTotals], as_json: bool) -> None:
    names = ("ok", "failed", "missed", "skipped", "mean_seconds", "max_seconds")
    rows = [{"day": str(one.day)} | {name: getattr(one, name) for name in names} for one in found]
    if as_json:
        common.print_json_list(map(json.dumps, rows))
    elif rows:
        heads = [name.upper().replace("_", " ") for name in rows[0]]
        common.print_table(heads, ([_cell(value) for value in row.values()] for row in rows))
    else:
        click.echo("No attempts yet.")


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


@click.command()
@click.argument("name", required=False)
@click.option("--by-day", is_flag=True, help="Show the task's totals for each of 400 days.")
@common.json_option
def history(name: str | None, by_day: bool, as_json: bool) -> None:
    """List attempts, newest first."""
    if by_day and not name:
        raise click.UsageError("--by-day needs a task, as in `webcron history NAME --by-day`.")
    settings = common.load_settings()
    status = Status(settings)
    if name and by_day:
        if status.store_error:
            raise StoreError(status.store_error)
        _print_days(days(status, find_task(status.state, name, removed_too=True)), as_json)
        return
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
    entries = list(found if name else islice(found, HISTORY_LENGTH + 1))
    shown = entries if name else entries[:HISTORY_LENGTH]
    table = (
        [
            format_time(e.started, zones.get(e.task, "UTC")),
            e.task,
            str(e.attempt),
            e.outcome,
            f"{e.seconds:.2f}",
            _message(e),
        ]
        for e in shown
    )
    common.print_table(["STARTED", "TASK", "ATTEMPT", "OUTCOME", "SECONDS", "MESSAGE"], table)
    if len(entries) > len(shown):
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
