"""The `call` action. All of this runs in the task's own process."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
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
from webcron.attempt.messages import ChildMessage, Job, TaskError, failed
from webcron.attempt.reuse import ATEXIT_TIMEOUT
from webcron.attempt.run_parameter import RunParameter
from webcron.attempt.stopping import StopHandler, end_by_sigterm
from webcron.attempt.supervisor import guard_own_group
from webcron.core.attempts import AttemptResult
from webcron.core.task import Task

# Without a result it sends only the saved state, and the runner says how the attempt ended.
Report = Callable[[AttemptResult | None], object]


def serve_jobs(
    task: Task, job: Job, args: dict[str, Any], app: str | None, prepare: Callable[[Job], None]
) -> None:
    """Run the job and, with "reuse_process", each further one that the runner sends."""
    pid, files = os.getpid(), WeakSet[Any]()
    get_app = cache(partial(_load_app, app, job.django_settings))
    get_function = cache(partial(functions.load_function, str(task.call)))
    _prepare_interpreter(task.name)
    stop = StopHandler()
    for number in count():
        result, report = _run_job(task, job, args, get_app, get_function, stop)
        if os.getpid() != pid:  # The function has forked, and this is its child.
            return
        _flush_files(files)
        with suppress(OSError):  # The runner is gone.
            report(None if stop.raised else result)
        # The process is not reused if threads are left: only its end can stop them.
        may_go_on = task.reuse_process and not stop.raised and not _unfinished_threads()
        if not may_go_on or not (following := _next_job()):
            break
        prepare(job := following)
        if number == 0:
            gc.freeze()  # Or `_flush_files` would search all of the loaded app after each run.
    atexit._run_exitfuncs()
    _flush_files(files)
    if stop.raised:
        end_by_sigterm()


def _load_app(reference: str | None, settings: str) -> object:
    if not settings:
        return functions.load_app(reference)
    from webcron.attempt import django_settings

    return django_settings.load_app(reference, settings)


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


def _next_job() -> Job | None:
    _reset_django()
    signal.alarm(0)
    job = None
    with suppress(OSError):  # The runner is gone.
        job = ChildMessage(wants_job=True).send().job
    guard_own_group(job.claim.deadline - job.claim.started if job else ATEXIT_TIMEOUT)
    return job


def _run_job(
    task: Task,
    job: Job,
    args: dict[str, Any],
    get_app: Callable[[], object],
    get_function: Callable[[], Callable[..., object]],
    stop: StopHandler,
) -> tuple[AttemptResult, Report]:
    """Call the task's function. Returns the result, and the function that reports it."""
    report: Report = _report
    # A copy, because a function may change its arguments. The queued ones stay unexpanded.
    args = deepcopy(args) | msgspec.json.decode(job.queued_args or "{}")
    with ExitStack() as scope:
        try:
            with stop.installed(job.claim.deadline), functions.app_context(get_app()):
                if functions.takes_run(function := get_function()):
                    parameter = RunParameter(task, job)
                    args, report = {"run": parameter.run, **args}, parameter.report
                scope.enter_context(_error_tracker_scope())
                value = functions.call(function, args, str(task.call))
            is_kept = job.queued_args is not None and value is not None
            stored = functions.value_as_json(value) if is_kept else None
            result = AttemptResult("ok", _unfinished_threads(), value=stored)
        except BaseException as error:
            result = failed("") if stop.raised else _result_of(error, task.timezone)
        if stop.raised:
            stop.wait_for_coroutines()
            if stop.raised.is_timeout:
                _print_traceback(stop.raised)
    return result, report


def _report(result: AttemptResult | None) -> None:
    ChildMessage(result).send()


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
            return AttemptResult("ok", _unfinished_threads())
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


def _unfinished_threads() -> str:
    own = threading.current_thread()
    # A ThreadPoolExecutor's idle threads stay alive, waiting in its function `_worker`.
    busy = {
        ident for ident, top in sys._current_frames().items() if top.f_code.co_name != "_worker"
    }
    names = [
        t.name for t in threading.enumerate() if t.ident in busy and not (t is own or t.daemon)
    ]
    return f"it left threads running, which were ended: {', '.join(names)}" if names else ""
