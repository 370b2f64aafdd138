"""Running the `webcron` command, in this process where that gives the same result."""

import inspect
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, chdir
from functools import cache, lru_cache
from unittest.mock import patch

from click.testing import CliRunner

from webcron.cli import main

PYTHONPATH = os.environ.get("PYTHONPATH")
CachedFunction = type(cache(len))
# Before Click 8.2, the two streams are mixed unless this says otherwise.
STREAMS = {"mix_stderr": False} if "mix_stderr" in inspect.signature(CliRunner).parameters else {}


def run_webcron(folder, arguments, **options):
    """Any option but `input`, such as `env=os.environ`, gets a real process."""
    if (
        options.keys() - {"input"}
        or "serve" in arguments  # It replaces its process.
        or threading.current_thread() is not threading.main_thread()  # Threads share one cwd.
        or not inspect.isbuiltin(time.time)  # The test has frozen its own clock.
        or os.environ.get("PYTHONPATH") != PYTHONPATH  # Only a new interpreter reads it.
        or sys.modules.keys() & {"uvicorn", "gunicorn.arbiter"}  # It would count as a server.
    ):
        command = [sys.executable, "-m", "webcron", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    with chdir(folder), patch.dict(os.environ), _empty_caches():
        result = CliRunner(**STREAMS).invoke(
            main, arguments, prog_name="webcron", catch_exceptions=False, **options
        )
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def _empty_caches():
    """Gives the command caches of its own, as a new process has, and keeps those of the test."""
    stack = ExitStack()
    for module in [one for name, one in sys.modules.copy().items() if name.startswith("webcron.")]:
        for name, value in vars(module).copy().items():
            if type(value) is CachedFunction:
                empty = lru_cache(**value.cache_parameters())(value.__wrapped__)
                stack.enter_context(patch.object(module, name, empty))
    return stack
