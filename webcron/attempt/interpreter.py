"""Making `python` and `webcron`, in a task's command, mean the ones that webcron runs on."""

import os
import sys
from contextlib import suppress

import msgspec

from webcron.store.machine_folder import local_folder

# Holds the folders that the server searches before the standard library. A `call` gets them too.
AHEAD_OF_STDLIB = "WEBCRON_RUNNER_AHEAD"

# PYTHONPATH is set here and not for the whole task, where it would break any other Python.
_SCRIPT = """#!/bin/sh
export PYTHONPATH="$WEBCRON_RUNNER_IMPORTS${PYTHONPATH:+:$PYTHONPATH}"
exec "$WEBCRON_RUNNER_PYTHON" %s"$@"
"""
_COMMANDS = {"python": "", "python3": "", "webcron": "-P -m webcron "}


def path_variables(store: str) -> dict[str, str]:
    """PATH, and what the scripts on it need."""
    folder = os.path.dirname(sys.executable)
    path = f"{folder}:{os.environ.get('PATH') or os.defpath}"
    has_commands = all(os.path.exists(f"{folder}/{name}") for name in ("python", "webcron"))
    if not (has_commands and msgspec.__file__.startswith(sys.prefix + "/")):
        with suppress(OSError):  # Most tasks need neither command, so they run all the same.
            return {
                "PATH": f"{_write_scripts(local_folder(store))}:{path}",
                "WEBCRON_RUNNER_PYTHON": sys.executable,
                "WEBCRON_RUNNER_IMPORTS": ":".join(filter(has_packages, dict.fromkeys(sys.path))),
            }
    return {"PATH": path}


def has_packages(folder: str) -> bool:
    """Whether it exists and is no standard library. With WEBCRON_PYTHON, sys.path has two."""
    is_standard = folder.endswith("lib-dynload") or os.path.exists(f"{folder}/os.py")
    return os.path.exists(folder) and not is_standard


def _write_scripts(parent: str) -> str:
    from pathlib import Path

    folder = Path(parent, "bin")
    folder.mkdir(0o700, exist_ok=True)
    for name, arguments in _COMMANDS.items():
        script, text = folder / name, (_SCRIPT % arguments).encode()
        if not (os.access(script, os.X_OK) and script.read_bytes() == text):
            draft = folder / f"{name}.{os.getpid()}"  # Another lane may be running the script.
            draft.write_bytes(text)
            draft.chmod(0o700)
            draft.replace(script)
    return str(folder)
