"""The commands that show tasks, and change nothing."""

import sys
from collections.abc import Iterable

import click

from webcron.cli import common
from webcron.core import edits
from webcron.core.schedules import After, OnDemand
from webcron.core.state import TaskState
from webcron.manage.control import find_task
from webcron.manage.status import Status
from webcron.tasks_file import values
from webcron.tasks_file.keys import json_schema
from webcron.text import format_relative, format_time, iso, plural, quoted


def _task_as_json(status: Status, record: TaskState) -> dict[str, object]:
    zone, due, last = record.task.timezone, status.next_run(record), status.state.last_run(record)
    output, attempt = status.live_output(record), status.state.running(record)
    running = attempt and {"started": iso(attempt.started, zone), "output": output}
    return {
        "name": record.task.name,
        "schedule": record.task.schedule_text,
        "next_due": due and iso(due, zone),
        "last_run": last.started and iso(last.started, zone),
        "last_outcome": last.outcome,
        "paused": record.position.paused,
        "paused_until": (until := record.position.paused_until) and iso(until, zone),
        "lane": record.task.lane,
        "running": None if output is None else running,
    }


def _next_in_words(status: Status, record: TaskState) -> str:
    due = status.next_run(record)
    if due is None:
        return "ended" if status.condition(record) == "ended" else "-"
    return "at the next hit" if due <= status.now else format_time(due, record.task.timezone)


def _print_edit_notes(status: Status, records: Iterable[TaskState]) -> None:
    for record in records:
        if note := edits.note(record, status.now):
            click.echo(f"Note: task {quoted(record.task.name)}: {note}")


@click.command()
@common.json_option
def check(as_json: bool) -> None:
    """Read the tasks file, and say each schedule in words."""
    status = Status(common.load_settings())
    problems = status.problems(setup_only=True)
    if as_json:
        common.print_json({"problems": problems, "warnings": status.warnings()})
    else:
        good = {
            name: record for name, record in status.tasks.items() if not record.definition.broken
        }
        rows = (
            [name, one.task.schedule_text, _next_in_words(status, one)]
            for name, one in good.items()
        )
        common.print_table(["TASK", "SCHEDULE", "NEXT"], rows)
        _print_edit_notes(status, good.values())
        common.print_problems(problems, status.warnings())
        if not status.state.has_destinations and not status.state.file_error:
            click.echo(
                "Note: no alerts are set up, "
                "so a failure reaches nobody unless a monitor is watching. "
                "Add them in the dashboard, or with WEBCRON_NOTIFY in .env."
            )
        click.echo(f"{plural(len(good), 'task')}, {plural(len(problems), 'problem')}.")
    sys.exit(bool(problems))


@click.command("next")
@click.argument("name")
@click.option("--after", metavar="TIME", help="A date and time.  [default: now]")
@click.option("--count", type=click.IntRange(1, 10_000), default=5, show_default=True)
@common.json_option
def next_command(name: str, after: str | None, count: int, as_json: bool) -> None:
    """List a task's coming slots."""
    status = Status(common.load_settings())
    record = find_task(status.state, name)
    if record.definition.broken:
        raise click.ClickException(f"{name} has a problem: `webcron check` names it.")
    zone = record.task.timezone
    try:
        moment = values.moment(after, zone) if after else status.now
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--after") from None
    slots = record.upcoming_slots(moment, count)
    if as_json:
        common.print_json([iso(slot, zone) for slot in slots])
    else:
        has_no_slots = isinstance(record.schedule, After | OnDemand)
        none = f"{record.task.schedule_text}." if has_no_slots else "No slot is left: it has ended."
        click.echo("\n".join(format_time(slot, zone) for slot in slots) or none)
        _print_edit_notes(status, [record])


@click.command("status")
@common.json_option
def status_command(as_json: bool) -> None:
    """Show the health, the last hit and each task."""
    status = Status(common.load_settings())
    problems, last_hit, now = status.problems(), status.requests.last_hit, status.now
    created = status.state.meta.created
    if as_json:
        report = {
            "healthy": not problems,
            "problems": problems,
            "warnings": status.warnings(),
            "last_hit": last_hit and iso(last_hit),
            "tasks": [_task_as_json(status, record) for record in status.tasks.values()],
            "store_since": iso(created) if created else None,
        }
        common.print_json(report)
    else:
        since = status.last_hit_in_words()
        click.echo(f"{'Unhealthy' if problems else 'Healthy'}. Last hit: {since}.")
        if created:
            click.echo(
                f"The store exists since {format_time(created, status.state.options.timezone)}."
            )
        common.print_problems(problems, status.warnings())
        rows = (
            [
                name,
                status.condition(record),
                format_relative(started, now)
                if (started := status.state.last_run(record).started)
                else "never",
                _next_in_words(status, record),
                record.task.schedule_text,
            ]
            for name, record in status.tasks.items()
        )
        common.print_table(["TASK", "STATE", "LAST RUN", "NEXT", "SCHEDULE"], rows)
        _print_edit_notes(status, status.tasks.values())
    sys.exit(bool(problems))


@click.command()
def schema() -> None:
    """Print the JSON Schema of the tasks file."""
    common.print_json(json_schema())
