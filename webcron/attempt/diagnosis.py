"""Why a command fails or is likely to, where its exit status doesn't say."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from webcron.attempt.command import find_bash
from webcron.core.task import Task
from webcron.tasks_file import shell


def explain_exit(task: Task, code: int, output: str, site: str) -> str | None:
    if code in (126, 127):
        return _fault_of_first_program(task, site)
    # Python and others ignore the signal, and fail with a message.
    is_cut_off = code == 128 + signal.SIGPIPE or "Broken pipe" in output[-300:]
    if is_cut_off and _has_pipefail(task):
        return (
            "a stage of its pipeline got SIGPIPE, because a later one, such as head or grep -q, "
            'stopped reading. If that is normal, write "shell": "sh", '
            "or put that stage in `{ ... || true; }`"
        )
    return None


def command_warnings(task: Task, site: str) -> Iterator[str]:
    if fault := _fault_of_first_program(task, site):
        yield fault
    if _has_pipefail(task) and not (find_bash() or _sh_has_pipefail()):
        yield (
            "this host has no bash, and its sh has no pipefail, so a pipeline succeeds whenever "
            "its last stage does. Use a file between the stages, joined by &&"
        )


def _has_pipefail(task: Task) -> bool:
    script = task.command if isinstance(task.command, str) and task.shell == "bash" else ""
    return shell.has_pipe(script) and "+o pipefail" not in script


@cache
def _sh_has_pipefail() -> bool:
    return not subprocess.run(["/bin/sh", "-c", "set -o pipefail"], capture_output=True).returncode


def _fault_of_first_program(task: Task, site: str) -> str | None:
    words = task.command or []
    if isinstance(words, str):
        try:
            words = [os.path.expanduser(shlex.split(words[:1000])[0].rstrip(";"))]
        except (ValueError, IndexError):
            return None
    folder = os.path.join(site, os.path.expanduser(task.cwd))
    path = (
        task.env.get("PATH")
        or f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"
    )
    return script_fault(words[0], folder, path, in_shell=isinstance(task.command, str))


def script_fault(program: str, folder: str, path: str, *, in_shell: bool = False) -> str | None:
    """Why a file that is there can't be started."""
    file = os.path.join(folder, program)
    if "/" not in program or not os.path.isfile(file):
        return None
    if not os.access(file, os.X_OK):
        return f"{program} is not executable: give it mode 755, or put its interpreter in front"
    with suppress(OSError), open(file, "rb") as script:
        line = script.readline(256).decode(errors="replace").removesuffix("\n")
        if line.startswith("\ufeff#!"):
            return f"{program} begins with a byte-order mark: save it as UTF-8 without one"
        if not (found := re.match(r"#!\s*(\S+)[ \t]*([\w.]*)", line)):
            is_binary = in_shell or line.startswith("\x7fELF")  # A shell runs such a file itself.
            return None if is_binary else f"{program} has no first line such as #!/bin/sh: add one"
        if line.endswith("\r"):
            return f"{program} has Windows line ends: save it with Unix ones (LF)"
        interpreter = found[2] if found[1].endswith("/env") and found[2] else found[1]
        if not shutil.which(interpreter, path=path):
            return f"the first line of {program} names {interpreter}, which this host lacks"
    return None
