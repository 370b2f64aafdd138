"""The command line. Exit status: 0 fine, 1 something failed or is unhealthy, 2 a wrong call."""

import io
import sys
from typing import Any

import click

import webcron
from webcron.cli import bundle, data, history, queue, runs, setup, tasks
from webcron.cli.common import tasks_option
from webcron.manage.control import NoSuchTask
from webcron.store import StoreError
from webcron.tasks_file.writer import EditRefused


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NoSuchTask as error:
            raise click.UsageError(str(error)) from None
        except BrokenPipeError:
            raise
        except MemoryError:
            raise click.ClickException("The host's limit on memory was reached.") from None
        except OSError as error:
            raise click.ClickException(f"{error.filename or 'System'}: {error.strerror}") from None
        except (StoreError, EditRefused) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(webcron.__version__, prog_name="webcron")
@tasks_option
def main() -> None:
    """Cron for hosts that have none."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be in any alphabet.


for _module in (setup, tasks, history, runs, queue, data, bundle):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            main.add_command(tasks_option(_command))
