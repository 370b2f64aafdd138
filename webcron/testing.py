"""For an app's own tests, in which `enqueue` uses a queue in memory."""

import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from unittest.mock import patch
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from webcron.api import Reschedule, Result, Run
from webcron.attempt import functions
from webcron.attempt.command import command_arguments
from webcron.attempt.environment import task_variables
from webcron.attempt.functions import failure_of
from webcron.attempt.messages import Job
from webcron.attempt.url import request_url
from webcron.core.attempts import AttemptResult
from webcron.core.claims import PassRules
from webcron.core.state import State
from webcron.core.task import Task
from webcron.manage.control import find_task
from webcron.queue import rules as queue_rules
from webcron.queue.api import AppQueue, memory_queues, result_of
from webcron.queue.models import QueuedRun
from webcron.queue.table import RunFilter, new_token
from webcron.secrets import expand
from webcron.settings import Settings

__all__ = ["clear", "queued", "run_queued"]

MAX_FURTHER_RUNS = 1000
_WAITING = RunFilter(["waiting"])


def queued() -> list[Result]:
    """The waiting runs, in order of due time."""
    return sorted((result_of(run, state) for _, state, run in _waiting()), key=lambda one: one.due)


def run_queued() -> list[Result]:
    """Run each waiting run here, whatever its due time, and then those that they queue for now.

    An exception goes to the caller, and leaves the remaining runs waiting. There are no retries.
    """
    results: list[Result] = []
    first = {run.token for _, _, run in _waiting()}
    while runs := [
        (path, state, run)
        for path, state, run in _waiting()
        if run.token in first or (run.due <= time.time() and not run.waits_for_hit)
    ]:
        if len(results) > len(first) + MAX_FURTHER_RUNS:
            raise RuntimeError(
                f"The runs have queued {MAX_FURTHER_RUNS:,} more, and may never end."
            )
        runs.sort(key=lambda found: (found[2].due > time.time(), -found[2].priority, found[2].due))
        results += filter(None, (_run(*found) for found in runs))
    return results


def clear() -> None:
    """Forget all runs, and their results."""
    memory_queues.clear()


def _waiting() -> Iterator[tuple[str, State, QueuedRun]]:
    for path, queue in list(memory_queues.items()):
        state = AppQueue(Settings(path), in_memory=True).known_state()
        yield from ((path, state, run) for run in queue.by_due_time(_WAITING))


def _run(path: str, state: State, seen: QueuedRun) -> Result | None:
    record = state.owner(seen.task, [seen.task_name]) or find_task(state, seen.task_name)
    queue, task = memory_queues[path], replace(record.task, retries=0)
    run = queue_rules.claimed(seen, task, new_token(), time.time(), PassRules())
    if not queue.claim(seen, run):  # An earlier run has cancelled or replaced it.
        return None
    result = AttemptResult("interrupted")
    try:
        result = AttemptResult(
            "ok", value=functions.value_as_json(_execute(path, state, task, run))
        )
    except Reschedule as asked:
        result = AttemptResult(
            "rescheduled", reschedule_at=asked.due_time(task.timezone, time.time())
        )
    except BaseException as error:
        output = "".join(traceback.format_exception(error))
        result = replace(failure_of(error), output=output)
        raise
    finally:
        queue.finish(run := queue_rules.after_outcome(run, task, result, time.time(), PassRules()))
    return result_of(run, state)


def _execute(path: str, state: State, task: Task, run: QueuedRun) -> object:
    variables, site = Settings(path).read_variables(), os.path.dirname(path)
    own = task_variables(task, Job(run.running_attempt, None, run.args, {}))
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, own | expand(task.env, variables)))
        folder = os.path.join(site, os.path.expanduser(task.cwd))
        if task.command is not None:
            subprocess.run(
                command_arguments(task), cwd=folder, env=variables | os.environ, check=True
            )
            return None
        if task.url is not None:
            if (result := request_url(task, variables)).outcome != "ok":
                raise RuntimeError(result.message)
            return None
        stack.enter_context(patch.object(sys, "path", [*sys.path, folder, site]))
        # The test's own context wins, because an app factory would connect to the real database.
        if not ((flask := sys.modules.get("flask")) and flask.has_app_context()):
            stack.enter_context(functions.app_context(functions.load_app(state.options.app)))
        function = functions.load_function(str(task.call), folder)
        args = expand(task.args, variables) | json.loads(run.args)
        if functions.takes_run(function):
            slot = datetime.fromtimestamp(run.slot, ZoneInfo(task.timezone))
            args = {"run": Run(name=task.name, slot=slot), **args}
        return functions.call(function, args, str(task.call))
