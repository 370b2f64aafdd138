"""The commands that run, stop, pause and resume tasks."""

import sys

import click

from webcron.alerts.send_test import send_test_alert
from webcron.cli import common
from webcron.core.attempts import FAILURES, MANUAL
from webcron.dispatch.dispatcher import Dispatcher
from webcron.manage import control, manual
from webcron.manage.status import Status
from webcron.tasks_file.parse import name_of
from webcron.text import one_line, plural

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
def run(name: str) -> None:
    """Run a task now, and show its output."""
    settings = common.load_settings()
    settings.background = True
    reply = manual.run_now(settings, name, common.LOCK_TIMEOUT)
    name = name_of({"name": name}) or name
    own = next((run for run in reply.runs if run.source == MANUAL and run.task == name), None)
    if reply.error or not own:
        raise click.ClickException(
            one_line(reply.error or "The task or its tasks file has changed meanwhile. Try again.")
        )
    status = Status(settings)
    entry = next(e for e in status.history([status.state.tasks[own.task]]) if e.source == MANUAL)
    common.print_output(entry.output)
    click.echo(one_line(f"{entry.task}: {entry.outcome} in {entry.seconds:.2f}s {entry.message}"))
    for other in reply.runs[reply.runs.index(own) + 1 :]:
        click.echo(one_line(f"{other.task}: {other.outcome} in {other.seconds:.2f}s"))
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


@click.command()
@click.argument("name")
def pause(name: str) -> None:
    """Keep a task from running on its schedule."""
    control.set_paused(common.load_settings(), name, True)
    click.echo(f"Paused {name}.")


@click.command()
@click.argument("name")
def resume(name: str) -> None:
    """Let a paused task run again, from its next slot."""
    record = control.set_paused(common.load_settings(), name, False)
    click.echo(f"Resumed {name}." + ("" if record.task.enabled else ' But "enabled" is false.'))


@click.command("notify-test")
def notify_test() -> None:
    """Send a test alert to each URL of "notify"."""
    answers = send_test_alert(common.load_settings())
    for label, error in answers:
        click.echo(f"{label}: {error or 'delivered'}")
    sys.exit(any(error for _, error in answers))
