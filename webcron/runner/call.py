"""The `call` action. All of this runs in the task's own process."""

import atexit
import gc
import importlib.util
import inspect
import io
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any
from zoneinfo import ZoneInfo

from webcron.api import GiveUp, Reschedule, Run
from webcron.core.models import AttemptResult, RunningAttempt, TaskState
from webcron.core.schedules import first_instant, truncated
from webcron.core.text import local
from webcron.runner.verdict import ChildMessage, Failure

MAX_STATE_SIZE = 64 * 1024


def call(
    record: TaskState, claim: RunningAttempt, shared: str, args: dict[str, Any], app: str | None
) -> None:
    task, pid = record.task, os.getpid()
    run = Run(
        name=task.name,
        slot=local(claim.slot, task.timezone),
        attempt=claim.attempt,
        last_success=local(record.last_success, task.timezone) if record.last_success else None,
        state=json.loads(record.kept),
        shared=json.loads(shared),
        _deadline=time.monotonic() + claim.deadline - time.time(),
        _save=lambda run: ChildMessage(None, _as_json(run)).send(),
    )
    _prepare_interpreter(task.name)
    verdict = _verdict_of(lambda: _invoke(str(task.call), args, app, run), task.timezone)
    if os.getpid() != pid:  # The function has forked, and this is its child.
        return
    try:
        verdict.kept = _as_json(run)
    except Failure as error:
        assert verdict.ending
        causes = dict.fromkeys([verdict.ending.message, str(error)])
        verdict = ChildMessage.of_failure(
            "; ".join(filter(None, causes)), final=verdict.ending.final
        )
    _flush_files()
    verdict.send()
    atexit._run_exitfuncs()
    _flush_files()


def _prepare_interpreter(name: str) -> None:
    # Unbuffered, so that what was printed is there after a kill, and in its order.
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.FileIO(1, "w", closefd=False), "utf-8", "backslashreplace", write_through=True
    )
    sys.argv = [name]
    # Python would take a cached module for current after a same-size edit in the same second.
    sys.dont_write_bytecode = True
    atexit._clear()


def _flush_files() -> None:
    """A forked process ends without the interpreter's shutdown, which would do this."""
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                thing.flush()


def _verdict_of(work: Callable[[], None], zone: str) -> ChildMessage:
    try:
        try:
            work()
        except BaseExceptionGroup as group:
            # asyncio.TaskGroup wraps whatever its tasks raise.
            if all(isinstance(one, Reschedule | GiveUp) for one in group.exceptions):
                raise group.exceptions[0] from None
            raise
    except Reschedule as wish:
        again = time.time() + wish.after
        if wish.at:
            again = (
                wish.at.timestamp() if wish.at.tzinfo else first_instant(wish.at, ZoneInfo(zone))
            )
        return ChildMessage(AttemptResult("rescheduled", again=truncated(again)))
    except GiveUp as reason:
        return ChildMessage.of_failure(str(reason) or "it gave up", final=True)
    except Failure as failure:
        return ChildMessage.of_failure(str(failure))
    except SystemExit as request:
        if request.code not in (None, 0):
            code = request.code
            return ChildMessage.of_failure(
                f"exit status {code}" if isinstance(code, int) else str(code)
            )
    except BaseException as error:
        import traceback

        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return ChildMessage.of_failure(f"{type(error).__name__}: {error}".removesuffix(": "))
    return ChildMessage(AttemptResult("ok"))


def _invoke(reference: str, args: dict[str, Any], app: str | None, run: Run) -> None:
    with _app_context(app):
        function = _load(reference)
        with suppress(ValueError):  # Some built-in functions have no signature.
            if "run" in inspect.signature(function).parameters:
                args = {"run": run, **args}
        result = function(**args)
        if inspect.iscoroutine(result):
            import asyncio

            asyncio.run(result)
        elif inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise Failure(f"{reference} is a generator, so none of it ran: remove its `yield`")


def _app_context(reference: str | None) -> AbstractContextManager[object]:
    app = reference and _load(reference.removesuffix("()"))
    app = app() if app and str(reference).endswith("()") else app
    return app.app_context() if app and hasattr(app, "app_context") else nullcontext()


def _load(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    module = _load_script(where) if where.endswith(".py") else importlib.import_module(where)
    return reduce(getattr, name.split("."), module)


def _load_script(where: str) -> ModuleType:
    path = Path(where).expanduser().absolute()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _as_json(run: Run) -> tuple[str, str]:
    return _checked("run.state", run.state), _checked("run.shared", run.shared)


def _checked(label: str, value: object) -> str:
    try:
        if not isinstance(value, dict):
            raise TypeError("it must be a dict")
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        size = len(text.encode())
        _refuse_other_keys(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise Failure(f"{label} is not JSON, so the last saved state stays: {error}") from None
    if size > MAX_STATE_SIZE:
        raise Failure(
            f"{label} is too large, so the last saved state stays: {size:,} bytes, "
            "and the limit is 64 KB. Keep large data in a file or a database"
        )
    return text


def _refuse_other_keys(value: object) -> None:
    """JSON would turn the key 7 into "7", and the next run would not find it."""
    if isinstance(value, dict):
        if others := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {others[0]!r} must be text")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _refuse_other_keys(item)
