"""The commands for the queue."""

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import get_args

import click
from msgspec.structs import replace

from webcron.cli.common import json_option, load_settings, print_json_list, print_table
from webcron.core.state import State
from webcron.manage.control import find_task
from webcron.manage.status import Status
from webcron.queue import manage as manage_queue
from webcron.queue.api import AppQueue
from webcron.queue.models import QueuedRun, RunState
from webcron.queue.table import OPEN_STATES, RunFilter
from webcron.tasks_file import jsonc, values
from webcron.text import (
    format_time,
    iso,
    one_line,
    parse_duration,
    plural,
    quoted,
    shorten,
)

MAX_ROWS = 50
_ARGS_EXAMPLE = """--args '{"order": 17}'"""
STATES = get_args(RunState)


def _once(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(given) > 1:
        example = f", with all arguments in one object: {_ARGS_EXAMPLE}" * (option.name == "args")
        raise click.BadParameter(f"give it once{example}")
    return given[0] if given else None


_option = partial(click.option, multiple=True, callback=_once)
_task_option = _option("--task", metavar="NAME", help="Only the runs of this task.")


@click.command()
@click.argument("name")
@click.argument("extra", nargs=-1, metavar="")
@_option("--args", metavar="JSON", help=f"Its arguments, as in {_ARGS_EXAMPLE}.")
@_option("--after", metavar="DURATION", help="Run it this long from now.")
@_option("--at", metavar="TIME", help="Run it at this date and time.")
@_option("--key", help="Replaces the task's waiting run that has the same key.")
@_option("--priority", type=int, help="From -100 to 100. The highest runs first.")
def enqueue(
    name: str,
    extra: tuple[str, ...],
    args: str | None,
    after: str | None,
    at: str | None,
    key: str | None,
    priority: int | None,
) -> None:
    """Queue one run of a task, and print its key."""
    app_queue = AppQueue(load_settings())
    if extra:
        raise click.UsageError(f"Arguments go in --args, as JSON: {_args_spelling(extra)}")
    if after and at:
        raise click.UsageError("Give either --after or --at.")
    if at and _reads(parse_duration, at):
        raise click.UsageError(
            f"--at takes a date and time. For a delay, write --after {shlex.quote(at)}"
        )
    if after and _reads(lambda text: values.moment(text, "UTC"), after):
        raise click.UsageError(
            f"--after takes a delay. For a date, write --at {shlex.quote(after)}"
        )
    try:
        arguments = None if args is None else jsonc.parse(args)
    except ValueError as error:
        spelling = _args_spelling(re.split(r"[,&\s]+", args or ""))
        raise click.UsageError(f"--args is not JSON ({error}). Write {spelling}") from None
    try:
        zone = app_queue.task(name).task.timezone
        due = datetime.fromtimestamp(values.moment(at, zone), UTC) if at else None
        app_queue.add(run := app_queue.new_run(name, arguments, after, due, key, priority or 0))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo(run.key)


def _reads(read: Callable[[str], object], text: str) -> bool:
    with suppress(ValueError):
        read(text)
        return True
    return False


def _args_spelling(words: Sequence[str]) -> str:
    """The option that says what words such as order=17 mean."""
    pairs = [word.split("=", 1) for word in words if re.match(r"\w+=", word)]
    meant = {name: jsonc.parse(text) if _reads(jsonc.parse, text) else text for name, text in pairs}
    return f"--args {shlex.quote(json.dumps(meant))}" if pairs else _ARGS_EXAMPLE


def _runs_of(state: State, name: str | None, states: Sequence[str]) -> RunFilter:
    if name is not None and name not in map(state.name_for_id, state.queue.names):
        name = find_task(state, name, removed_too=True).task.name
    return manage_queue.runs_of(state, name, states)


def _as_json(run: QueuedRun, status: Status) -> str:
    state = status.state
    record = state.by_id(run.task)
    due = iso(run.due, record.task.timezone if record else state.options.timezone)
    fields = {"key": run.key, "task": state.name_for_id(run.task), "due": due}
    optional = {"priority": run.priority, "function": run.label}
    return json.dumps(
        fields
        | {"args": json.loads(status.mask.in_json(run.args)), "state": run.state}
        | {k: v for k, v in optional.items() if v}
    )


@click.command("queue")
@_task_option
@_option("--key", help="Only the runs with this key.")
@click.option(
    "--state",
    "states",
    type=click.Choice(STATES, case_sensitive=False),
    multiple=True,
    help="Only the runs in this state.  [default: waiting, running and failed]",
)
@json_option
def list_queue(task: str | None, key: str | None, states: tuple[str, ...], as_json: bool) -> None:
    """List the queued runs."""
    settings = load_settings()
    state = (status := Status(settings)).state
    which = replace(_runs_of(state, task, states or OPEN_STATES), key=key and one_line(key))
    with settings.open_store() as store:
        table = store.open_queue() if store.has_queue() else None
        if as_json:
            print_json_list(
                _as_json(run, status) for run in (table.by_due_time(which) if table else ())
            )
            return
        runs, size = (table.page(which, 0, MAX_ROWS), table.count(which)) if table else ([], 0)
    rows = (
        [
            run.key,
            state.name_for_id(run.task) + (run.label and f" ({run.label})"),
            run.state,
            format_time(run.due, state.options.timezone),
            shorten(status.mask.in_json(run.args), 60),
            "" if run.state == "done" else run.with_excerpt(run.message),
        ]
        for run in runs
    )
    print_table(["KEY", "TASK", "STATE", "DUE", "ARGUMENTS", "MESSAGE"], rows)
    if not runs:
        click.echo("The queue is empty." if which == RunFilter() else "No run matches.")
    elif size > len(runs):
        click.echo(f"{size - len(runs):,} more: use --json.")


def _filters(
    keys: tuple[str, ...], task: str | None, everything: bool, states: Sequence[str]
) -> list[RunFilter]:
    if everything == bool(keys or task):
        raise click.UsageError("Give keys, --task NAME, or --all.")
    which = _runs_of(Status(load_settings()).state, task, states) if task else RunFilter(states)
    each_key: Iterable[str | None] = dict.fromkeys(map(one_line, keys)) or [None]
    return [replace(which, key=key) for key in each_key]


@click.command()
@click.argument("keys", nargs=-1)
@_task_option
@click.option("--all", "everything", is_flag=True, help="The runs of all tasks.")
@_option("--state", type=click.Choice(OPEN_STATES), help="Only the runs in this state.")
@click.option("--yes", "-y", is_flag=True, help="Don't ask before cancelling waiting runs.")
def cancel(
    keys: tuple[str, ...], task: str | None, everything: bool, state: str | None, yes: bool
) -> None:
    """Cancel queued runs. One that is running goes on, and gets no retry."""
    settings = load_settings()
    filters = _filters(keys, task, everything, [state] if state else OPEN_STATES)
    if not (keys or yes) and "waiting" in filters[0].states:
        waiting = manage_queue.count_runs(settings, replace(filters[0], states=["waiting"]))
        question = f"Cancel {plural(waiting, 'waiting run')}? (--yes skips this question)"
        if waiting:
            click.confirm(question, abort=True)
        else:  # Or a run that is queued just now would go without the question.
            filters = [replace(filters[0], states=["running", "failed"])]
    found = {which.key: manage_queue.cancel_runs(settings, which).counts for which in filters}
    counts = sum(found.values(), Counter[str]())
    running = counts.pop("running", 0)
    if counts or not (keys or running):
        click.echo(f"Cancelled {plural(counts.total(), 'run')}.")
    if running:
        click.echo(
            f"{plural(running, 'run')} still running, with no retry: `webcron stop` ends it now."
        )
    missing = [key for key, some in found.items() if key and not some]
    for key in missing:
        click.echo(f"No waiting, running or failed run has the key {quoted(key)}.")
    sys.exit(bool(missing))


@click.command()
@click.argument("keys", nargs=-1)
@_task_option
@click.option("--all", "everything", is_flag=True, help="The failed runs of all tasks.")
def retry(keys: tuple[str, ...], task: str | None, everything: bool) -> None:
    """Queue failed runs again."""
    settings, filters = load_settings(), _filters(keys, task, everything, ["failed"])
    failed = {which.key: manage_queue.count_runs(settings, which) for which in filters}
    missing = ", ".join(quoted(key) for key, count in failed.items() if key and not count)
    if missing:
        raise click.UsageError(
            f"No failed run has the key {missing}: `webcron queue` lists them. Nothing was retried."
        )
    count = sum(manage_queue.retry_runs(settings, which) for which in filters)
    click.echo(f"Queued {plural(count, 'run')} again.")
    if (left := sum(failed.values()) - count) > 0:
        click.echo(
            f"Left {plural(left, 'failed run')}, as another run with the same key is waiting."
        )
    sys.exit(left > 0 and not (keys and count))
