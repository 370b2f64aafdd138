"""The `command` action."""

import os
import signal

from webcron.attempt.messages import TaskError
from webcron.core.models import Task


def command_arguments(task: Task) -> list[str]:
    command = task.command or []
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command


def execute_command(task: Task) -> None:
    arguments = command_arguments(task)
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(arguments[0], arguments)
    except OSError as error:
        raise TaskError(f"{arguments[0]} can't be run: {error.strerror}") from None
