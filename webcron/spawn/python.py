"""Starting a detached Python process."""

import os
import subprocess
import sys
from collections.abc import Sequence
from io import FileIO
from itertools import takewhile
from pathlib import Path

import webcron
from webcron.attempt.interpreter import AHEAD_OF_STDLIB, has_packages
from webcron.secrets import FROM_ENV_FILE
from webcron.settings import Settings, working_folder
from webcron.settings.environment import inherited_variables
from webcron.text import utf8

# Imports make no garbage, so collecting during them would only delay the first task.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[{place}] = sys.argv[2:]; "
    "from {module} import main; main(sys.argv[1])"
)


def spawn(settings: Settings, module: str, argument: str, pass_fds: Sequence[int] = ()) -> FileIO:
    """Call `module.main(argument)` in a new interpreter that can import whatever this one can.

    Returns the pipe that has its output.
    """
    # The relative entries of sys.path have no meaning once the working folder is deleted.
    has_cwd = working_folder() is not None
    paths = [os.path.abspath(path) for path in sys.path if has_cwd or os.path.isabs(path)]
    paths.append(str(Path(webcron.__file__).parents[1]))
    ahead = ":".join(takewhile(has_packages, filter(os.path.exists, paths)))
    # The standard library goes first, so a site's own copy.py or select.py can't break the runner.
    paths.sort(key=has_packages)
    # A different interpreter has to find its own standard library first.
    place = "len(sys.path):" if settings.get("PYTHON") else ":0"
    code = _BOOT.format(place=place, module=module)
    environment = settings.read_variables() | {"WEBCRON_STORE": settings.store}
    inherited = inherited_variables().keys() | {"WEBCRON_STORE"}
    environment[FROM_ENV_FILE] = "=".join(environment.keys() - inherited)
    if not settings.get("PYTHON"):
        environment.setdefault(AHEAD_OF_STDLIB, ahead)  # The waker passes on the server's.
    command = [settings.python, "-Xutf8", "-P", "-c", code, argument, *dict.fromkeys(paths)]
    reader, writer = map(FileIO, os.pipe(), "rw")
    with writer:
        # The shell exits at once, so init adopts the process and the worker never has a zombie.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *map(utf8, command)],
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=subprocess.STDOUT,
            env={utf8(name): utf8(value) for name, value in environment.items()},
            cwd=None if has_cwd else "/",
            pass_fds=pass_fds,
            start_new_session=True,
        )
    return reader
