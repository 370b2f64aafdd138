"""What the commands share: options, settings and output."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click

from webcron.settings import Settings
from webcron.tasks_file import TasksFile
from webcron.text import one_line

LOCK_TIMEOUT = 30
_LIST_PROBLEMS_THEMSELVES = ("check", "status", "serve", "bundle")


def _remember_tasks(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path:
        context.meta["tasks"] = path


# It is accepted both before and after the command's name.
tasks_option = click.option(
    "--tasks",
    metavar="FILE",
    expose_value=False,
    callback=_remember_tasks,
    help="The tasks file.  [default: $WEBCRON_TASKS, or tasks.json]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def load_settings() -> Settings:
    context = click.get_current_context()
    settings = Settings(context.meta.get("tasks"))
    # Say that the file is broken, or the command would silently use the last good tasks.
    if context.command.name not in _LIST_PROBLEMS_THEMSELVES and "printed" not in context.meta:
        parsed = TasksFile(settings.tasks).parse()
        is_broken = parsed.options is None and not parsed.missing
        print_other_problems([parsed.problems[0].message] if is_broken else [])
    return settings


def print_other_problems(problems: list[str]) -> None:
    """Print each problem once, to stderr, so that it stays out of the command's own output."""
    printed = click.get_current_context().meta.setdefault("printed", [])
    for problem in problems:
        if problem not in printed:
            printed.append(problem)
            click.echo(f"Problem: {one_line(problem)}", err=True)


def validate_base_url(_: click.Context, __: click.Parameter, base: str | None) -> str | None:
    if base and not base.lower().startswith(("http://", "https://")):
        raise click.BadParameter("write the whole URL, as in https://example.org")
    return base


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_json_list(items: Iterable[str]) -> None:
    """Print an item at a time, because the whole list may not fit into memory."""
    click.echo("[", nl=False)
    for index, item in enumerate(items):
        click.echo(f"{',' * bool(index)}\n  {item}", nl=False)
    click.echo("\n]")


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [heads, *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines if len(lines) > 1 else ():
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def print_problems(problems: Iterable[str], warnings: Iterable[str]) -> None:
    for label, colour, lines in (("Problem", "red", problems), ("Warning", "yellow", warnings)):
        for line in lines:
            click.echo(f"{click.style(label, fg=colour)}: {one_line(line)}")


def print_output(output: str) -> None:
    for line in output.splitlines():
        click.echo(one_line(line))
