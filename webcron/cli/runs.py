"""The commands that run, stop, pause and resume tasks."""

import os
import sys

import click

from webcron.alerts.send_test import send_test_alert
from webcron.cli import common
from webcron.core import claims
from webcron.core.attempts import FAILURES, MANUAL
from webcron.core.unreached import why_unreached
from webcron.dispatch.dispatcher import Dispatcher
from webcron.manage import control, manual
from webcron.manage.status import Status
from webcron.text import format_time, one_line, plural

STOP_TIMEOUT = 10
_STATUS_TEXT = {"idle": "Nothing was due.", "busy": "Another pass is under way."}


@click.command()
@common.json_option
def tick(as_json: bool) -> None:
    """Run what is due, and wait for the end."""
    settings = common.load_settings()
    settings.background = True
    reply = Dispatcher(settings).hit("cli", wait=None)
    if as_json:
        common.print_json(reply.as_dict())
    else:
        rows = ([run.task, run.outcome, f"{run.seconds:.2f}"] for run in reply.runs)
        common.print_table(["TASK", "OUTCOME", "SECONDS"], rows)
        if reply.error:
            raise click.ClickException(one_line(reply.error))
        if reply.pending or reply.status in _STATUS_TEXT:
            click.echo(_STATUS_TEXT.get(reply.status) or f"{plural(reply.pending, 'run')} pending.")
        common.print_other_problems(Status(settings).problems(setup_only=True))
    sys.exit(bool(reply.error) or any(run.outcome in FAILURES for run in reply.runs))


@click.command()
@click.argument("name")
@click.option("--extra", is_flag=True, help="Take no slot, even if one is due.")
def run(name: str, extra: bool) -> None:
    """Run a task now, and show its output. If a slot is due, this is that slot's run."""
    settings = common.load_settings()
    settings.background = True
    record = control.find_task((status := Status(settings)).state, name)
    name, zone = record.task.name, record.task.timezone
    slot = None if extra else claims.due_slot(record, status.now)
    if slot is None and (unreached := why_unreached(status.state, record, status.now)):
        cause = f"{name} was not reached, because {unreached.step.task.name} {unreached.reason}."
        click.echo(one_line(f"{cause} It may work on old or unfinished files."), err=True)
        if os.isatty(0):  # A script can't answer.
            click.confirm("Run it anyway?", abort=True, err=True)
    request = manual.Request(extra, None if slot is None else record.last_run.scheduled_start or 0)
    try:
        reply = manual.run_now(settings, name, request, common.LOCK_TIMEOUT)
    except manual.SlotStarted as started:
        return click.echo(f"The slot of {format_time(slot or 0, zone)} was due. {started}")
    own = next((run for run in reply.runs if run.source == MANUAL and run.task == name), None)
    if reply.error or not own:
        raise click.ClickException(
            one_line(reply.error or "The task or its tasks file has changed meanwhile. Try again.")
        )
    status = Status(settings)
    # A task that was new had no lasting id before this run.
    record = status.state.by_id(record.id) or control.find_task(
        status.state, name, removed_too=True
    )
    entry = next(one for one in status.history([record]) if one.started == own.started)
    common.print_output(entry.output)
    click.echo(one_line(f"{entry.task}: {entry.outcome} in {entry.seconds:.2f}s {entry.message}"))
    for other in reply.runs[reply.runs.index(own) + 1 :]:
        click.echo(one_line(f"{other.task}: {other.outcome} in {other.seconds:.2f}s"))
    click.echo(manual.what_it_was(status, record, entry))
    sys.exit(entry.outcome in FAILURES)


@click.command()
@click.argument("name")
def stop(name: str) -> None:
    """End a task's running attempt."""
    has_ended = control.stop(common.load_settings(), name, STOP_TIMEOUT)
    if has_ended is None:
        raise click.ClickException(f"{name} is not running.")
    if not has_ended:
        raise click.ClickException(
            f"{name} was asked to stop, but its runner has not answered yet."
        )
    click.echo(f"Stopped {name}.")


_all_option = click.option("--all", "everything", is_flag=True, help="All tasks.")


def _chosen(names: tuple[str, ...], everything: bool) -> tuple[str, ...] | None:
    if everything == bool(names):
        raise click.UsageError("Give names, or --all.")
    return names or None


@click.command()
@click.argument("names", nargs=-1)
@_all_option
@click.option("--until", metavar="TIME", help="End the pause at a date, or after a duration.")
def pause(names: tuple[str, ...], everything: bool, until: str | None) -> None:
    """Keep tasks from running on their schedules."""
    try:
        if until is not None and not until.strip():
            raise ValueError("it is empty: give a date or a duration")
        sentences = control.pause(common.load_settings(), _chosen(names, everything), until or "")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--until") from None
    click.echo("\n".join(sentences) or "There is no task.")


@click.command()
@click.argument("names", nargs=-1)
@_all_option
def resume(names: tuple[str, ...], everything: bool) -> None:
    """Let paused tasks run again, from their next slots."""
    sentences = control.resume(common.load_settings(), _chosen(names, everything))
    click.echo("\n".join(sentences) or "No task is paused.")


@click.command("notify-test")
def notify_test() -> None:
    """Send a test alert to each of the site's destinations."""
    answers = send_test_alert(common.load_settings())
    for label, error in answers:
        click.echo(f"{label}: {error or 'delivered'}")
    sys.exit(any(error for _, error in answers))
