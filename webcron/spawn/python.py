"""Starting a detached Python process, and reading what it writes."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import msgspec

import webcron
from webcron.attempt.interpreter import AHEAD_OF_STDLIB, has_packages
from webcron.runner.protocol import RunnerArgs
from webcron.secrets import FROM_ENV_FILE
from webcron.settings import Settings, working_folder
from webcron.settings.environment import inherited_variables
from webcron.text import utf8

# Imports make no garbage, so collecting during them would only delay the first task.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[{place}] = sys.argv[2:]; "
    "from {module} import main; main(sys.argv[1])"
)


class Pipe:
    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "rb", buffering=0)  # noqa: SIM115
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def read(self, deadline: float | None) -> bytes | None:
        """More bytes, b"" at the end, or None if the deadline comes first."""
        timeout = None if deadline is None else max(0, deadline - time.monotonic()) * 1000
        return self._file.read(65536) if self._poll.poll(timeout) else None

    def close(self) -> None:
        self._file.close()


def spawn(
    settings: Settings,
    module: str,
    argument: str,
    pass_fds: Sequence[int] = (),
    *,
    shares_stdout: bool = False,
) -> Pipe:
    """Call `module.main(argument)` in a new interpreter that can import whatever this one can."""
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
        environment.setdefault(AHEAD_OF_STDLIB, ahead)  # A runner passes on the server's.
    command = [settings.python, "-Xutf8", "-P", "-c", code, argument, *paths]
    reader, writer = os.pipe()
    try:
        # The shell exits at once, so init adopts the process and the worker never has a zombie.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *map(utf8, command)],
            stdin=subprocess.DEVNULL,
            stdout=1 if shares_stdout else writer,
            stderr=subprocess.STDOUT,
            env={utf8(name): utf8(value) for name, value in environment.items()},
            cwd=None if has_cwd else "/",
            pass_fds=pass_fds,
            start_new_session=True,
        )
    except BaseException:
        os.close(reader)
        raise
    finally:
        os.close(writer)
    return Pipe(reader)


def spawn_runner(settings: Settings, args: RunnerArgs, *, shares_stdout: bool = False) -> Pipe:
    descriptors = [int(args.lock.handle)] if args.lock and not settings.in_database else []
    descriptors += [args.server_log] if args.server_log else []
    return spawn(
        settings,
        "webcron.runner.main",
        msgspec.json.encode(args).decode(),
        descriptors,
        shares_stdout=shares_stdout,
    )
