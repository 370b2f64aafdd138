"""The command line. Exit status: 0 fine, 1 something failed or is unhealthy, 2 a wrong call."""

import io
import sys
from importlib import import_module
from typing import Any

import click

import webcron
from webcron.cli.common import tasks_option
from webcron.manage.control import NoSuchTask
from webcron.store import StoreError
from webcron.tasks_file.writer import EditRefused

# The commands that scripts call often come first, so that they load nothing that they don't need.
_MODULES = ("runs", "queue", "tasks", "history", "data", "setup", "bundle")


class _Commands(click.Group):
    def _load(self, wanted: str | None) -> None:
        for module in _MODULES:
            if wanted in self.commands:
                return
            for one in vars(import_module(f"webcron.cli.{module}")).values():
                if isinstance(one, click.Command) and one.name not in self.commands:
                    self.add_command(tasks_option(one))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        self._load(cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._load(None)
        return super().list_commands(ctx)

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
