"""The `call` action. All of this runs in the task's own process."""

import atexit
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import deepcopy
from functools import cache, partial
from itertools import count
from typing import Any
from weakref import WeakSet

import msgspec

from webcron.api import GiveUp, Reschedule
from webcron.attempt import functions
from webcron.attempt.messages import Answer, ChildMessage, Job, Stopped, TaskError, failed
from webcron.attempt.reuse import ATEXIT_TIMEOUT
from webcron.attempt.run_parameter import RunParameter
from webcron.attempt.stopping import StopHandler, end_by_sigterm, unfinished_threads
from webcron.attempt.supervisor import guard_own_group
from webcron.core.attempts import AttemptResult
from webcron.core.task import Task


def serve_jobs(
    task: Task, job: Job, args: dict[str, Any], app: str | None, prepare: Callable[[Job], None]
) -> None:
    """Run the job and, with "reuse_process", each further one that the runner sends."""
    pid, files = os.getpid(), WeakSet[Any]()
    get_app = cache(partial(_load_app, app, job.django_settings))
    get_function = cache(partial(_load_function, str(task.call)))
    _prepare_interpreter(task.name)
    stop = StopHandler()
    for number in count():
        result, parameter = _run_job(task, job, args, get_app, get_function, stop)
        if os.getpid() != pid:  # The function has forked, and this is its child.
            return
        _flush_files(files)
        # The process is not reused if threads are left: only its end can stop them.
        wants_job = task.reuse_process and not Stopped.raised and not unfinished_threads()
        # Without a result, the runner says how the attempt ended.
        message = ChildMessage(None if Stopped.raised else result, wants_job=wants_job)
        answer = Answer()
        with suppress(OSError):  # The runner is gone.
            answer = parameter.report(message, _send) if parameter else _send(message)
        if not answer.job:
            break
        prepare(job := answer.job)
        if number == 0:
            gc.freeze()  # Or `_flush_files` would search all of the loaded app after each run.
    atexit._run_exitfuncs()
    _flush_files(files)
    if Stopped.raised:
        end_by_sigterm()


def _load_app(reference: str | None, settings: str) -> object:
    if not settings:
        return functions.load_app(reference)
    from webcron.attempt import django_settings

    return django_settings.load_app(reference, settings)


def _load_function(reference: str) -> tuple[Callable[..., object], bool]:
    return (function := functions.load_function(reference)), functions.takes_run(function)


def _reset_django() -> None:
    """Leave nothing of a run for the next one, as between requests."""
    if database := sys.modules.get("django.db"):
        with suppress(Exception):
            database.reset_queries()
            database.close_old_connections()
    for name in ("django.utils.translation", "django.utils.timezone"):
        if module := sys.modules.get(name):
            with suppress(Exception):
                module.deactivate()


def _error_tracker_scope() -> AbstractContextManager[object]:
    sentry = sys.modules.get("sentry_sdk")
    return getattr(sentry, "isolation_scope", nullcontext)()


def _send(message: ChildMessage) -> Answer:
    if not message.wants_job:
        return message.send()
    answer = Answer()
    signal.alarm(0)
    try:
        return (answer := message.send(meanwhile=_reset_django))
    finally:
        claim = answer.job and answer.job.claim
        guard_own_group(claim.deadline - claim.started if claim else ATEXIT_TIMEOUT)


def _run_job(
    task: Task,
    job: Job,
    args: dict[str, Any],
    get_app: Callable[[], object],
    get_function: Callable[[], tuple[Callable[..., object], bool]],
    stop: StopHandler,
) -> tuple[AttemptResult, RunParameter | None]:
    """Call the task's function. Returns the result, and its `run` if it takes one."""
    parameter = None
    # A copy, because a function may change its arguments. The queued ones stay unexpanded.
    args = deepcopy(args) | msgspec.json.decode(job.queued_args or "{}")
    with ExitStack() as scope:
        try:
            with stop.installed(job.monotonic_deadline), functions.app_context(get_app()):
                function, takes_run = get_function()
                if takes_run:
                    parameter = RunParameter(task, job)
                    args = {"run": parameter.run, **args}
                scope.enter_context(_error_tracker_scope())
                value = functions.call(function, args, str(task.call))
            is_kept = job.queued_args is not None and value is not None
            stored = functions.value_as_json(value) if is_kept else None
            result = AttemptResult("ok", _note_on_threads(), value=stored)
        except BaseException as error:
            result = failed("") if Stopped.raised else _result_of(error, task.timezone)
        if Stopped.raised:
            stop.wait_for_cleanup()
            if Stopped.raised.is_timeout:
                _print_traceback(Stopped.raised)
    return result, parameter


def _prepare_interpreter(name: str) -> None:
    # Unbuffered, so that output is kept in order, and is not lost when the task is killed.
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
    )
    sys.argv = [name]
    gc.freeze()  # A collection would copy every memory page that we share with the runner.
    # A cached module would hide an edit that keeps the file's size, made in the same second.
    sys.dont_write_bytecode = True
    atexit._clear()


def _flush_files(known: WeakSet[Any]) -> None:
    """Flush the files that a task left open, because os._exit doesn't."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    known.update(candidate for candidate in gc.get_objects() if type(candidate) in kinds)
    for file in known:
        with suppress(OSError, ValueError):
            file.flush()


def _result_of(error: BaseException, zone: str) -> AttemptResult:
    # asyncio.TaskGroup wraps whatever its tasks raise.
    wrapped = error.exceptions if isinstance(error, BaseExceptionGroup) else [error]
    if all(isinstance(one, Reschedule | GiveUp) for one in wrapped):
        error = wrapped[0]
    match error:
        case Reschedule():
            return AttemptResult("rescheduled", reschedule_at=error.due_time(zone, time.time()))
        case GiveUp() | TaskError():
            return functions.failure_of(error)
        case SystemExit(code=code) if code in (None, 0):
            return AttemptResult("ok", _note_on_threads())
        case SystemExit(code=code):
            return failed(f"exit status {code}" if isinstance(code, int) else str(code))
    _print_traceback(error)
    return functions.failure_of(error)


def _print_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, functions.__file__):
        frames = frames.tb_next
    with suppress(Exception):  # Error trackers such as Sentry put their own hook here.
        sys.excepthook(type(error), error.with_traceback(frames), frames)


def _note_on_threads() -> str:
    names = ", ".join(unfinished_threads())
    return names and f"it left threads running, which were ended: {names}"
