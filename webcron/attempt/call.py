"""The `call` action. All of this runs in the task's own process."""

import atexit
import gc
import importlib.util
import inspect
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import reduce
from types import ModuleType
from typing import Any

from webcron.api import GiveUp, Reschedule, due_time
from webcron.attempt.messages import ChildMessage, TaskError, failed
from webcron.attempt.runparameter import RunParameter
from webcron.core.models import AttemptResult, TaskState


def call_function(record: TaskState, args: dict[str, Any], app: str | None) -> None:
    task, pid, report = record.task, os.getpid(), _report
    _prepare_interpreter(task.name)
    try:
        with _app_context(app):
            function = _load(str(task.call))
            if _takes_run(function):
                parameter = RunParameter(record)
                args, report = {"run": parameter.run, **args}, parameter.report
            _complete(function(**args), str(task.call))
        result = AttemptResult("ok", _unfinished_threads())
    except BaseException as error:
        result = _result_of(error, task.timezone)
    if os.getpid() != pid:  # The function has forked, and this is its child.
        return
    _flush_files()
    report(result)
    atexit._run_exitfuncs()
    _flush_files()


def _report(result: AttemptResult) -> None:
    ChildMessage(result).send()


def _prepare_interpreter(name: str) -> None:
    # Unbuffered, so that output is kept in order, and is not lost when the task is killed.
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
    )
    sys.argv = [name]
    gc.freeze()  # Or looking at the runner's objects would copy every page that we share with it.
    # A cached module would hide an edit that keeps the file's size, made in the same second.
    sys.dont_write_bytecode = True
    atexit._clear()


def _flush_files() -> None:
    """The process ends with os._exit, which doesn't flush the files that a task left open."""
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                candidate.flush()


def _result_of(error: BaseException, zone: str) -> AttemptResult:
    # asyncio.TaskGroup wraps whatever its tasks raise.
    wrapped = error.exceptions if isinstance(error, BaseExceptionGroup) else [error]
    if all(isinstance(one, Reschedule | GiveUp) for one in wrapped):
        error = wrapped[0]
    match error:
        case Reschedule(at=at, after=after):
            due = due_time(None if at else after, at, zone, time.time())
            return AttemptResult("rescheduled", reschedule_at=due)
        case GiveUp():
            return failed(str(error) or "it gave up", gave_up=True)
        case TaskError():
            return failed(str(error))
        case SystemExit(code=code) if code in (None, 0):
            return AttemptResult("ok", _unfinished_threads())
        case SystemExit(code=code):
            return failed(f"exit status {code}" if isinstance(code, int) else str(code))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    with suppress(Exception):  # Error trackers such as Sentry put their own hook here.
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    return failed(f"{type(error).__name__}: {error}".removesuffix(": "))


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


def _complete(returned: Any, reference: str) -> None:
    if inspect.iscoroutine(returned):
        import asyncio

        asyncio.run(returned)
    elif inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise TaskError(f"{reference} is a generator, so none of it ran: remove its `yield`")


def _takes_run(function: Callable[..., object]) -> bool:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "run" in inspect.signature(function).parameters
    return False


def _app_context(reference: str | None) -> AbstractContextManager[object]:
    app = reference and _load(reference.removesuffix("()"))
    app = app() if app and str(reference).endswith("()") else app
    return app.app_context() if app and hasattr(app, "app_context") else nullcontext()


def _load(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    module = _load_script(where) if where.endswith(".py") else importlib.import_module(where)
    return reduce(getattr, name.split("."), module)


def _load_script(where: str) -> ModuleType:
    parts = os.path.join(os.getcwd(), os.path.expanduser(where)).split("/")
    # Not abspath: that also removes "..", which changes the meaning after a link.
    path = os.path.join("/", *(part for part in parts if part != "."))
    folder, name = os.path.split(path.removesuffix(".py"))
    sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module
