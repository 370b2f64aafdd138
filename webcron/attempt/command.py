"""The `command` action."""

import os
import signal
from functools import cache

from webcron.core.task import Task

_USUAL_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")
_PIPEFAIL_IF_KNOWN = "(set -o pipefail) 2>/dev/null && set -o pipefail; "


@cache
def find_bash() -> str | None:
    """Look in PATH and in the usual folders, since a server's PATH may have only its virtualenv.

    Call it before a task's own PATH is set.
    """
    paths = (os.path.join(folder, "bash") for folder in (*os.get_exec_path(), *_USUAL_FOLDERS))
    return next((path for path in paths if os.path.isabs(path) and os.access(path, os.X_OK)), None)


def command_arguments(task: Task) -> list[str]:
    command = task.command or []
    if not isinstance(command, str):
        return command
    if task.shell == "sh":
        return ["/bin/sh", "-c", command]
    if bash := find_bash():
        if "BASH_ENV" in task.env:  # bash reads that file after its options.
            command = f"set -o pipefail; {command}"
        # Debian's bash would read ~/.bashrc whenever the environment looks like that of ssh.
        return [bash, "--norc", "-o", "pipefail", "-c", command]
    return ["/bin/sh", "-c", _PIPEFAIL_IF_KNOWN + command]


def execute_command(arguments: list[str]) -> None:
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(arguments[0], arguments)
