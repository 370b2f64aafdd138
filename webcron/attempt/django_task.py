"""Running a function that has Django's @task, with the signals that Django expects."""

import json
import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import iscoroutinefunction
from traceback import format_exception
from types import SimpleNamespace
from typing import Any

from asgiref.sync import AsyncToSync
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from webcron.api import GiveUp, Reschedule
from webcron.attempt.messages import MAX_VALUE_SIZE, Stopped, class_path
from webcron.store.user_state import check_json

PACKAGES = ("django.tasks", "django_tasks")


class TaskExited(Exception):
    """Raised in place of SystemExit, which to Django is a failure, whatever its code."""


class WrongReturnType(GiveUp):
    """Raised in place of TypeError, because a retry would repeat work that is done."""


class WrongReturnValue(GiveUp):
    """The same, in place of ValueError."""


REPORTED_AS = {
    class_path(TaskExited()): "builtins.SystemExit",
    class_path(WrongReturnType()): "builtins.TypeError",
    class_path(WrongReturnValue()): "builtins.ValueError",
}


@cache
def api_of_package(package: str) -> SimpleNamespace:
    """The classes and signals of django.tasks, or of its backport, which has the same names."""
    if package == "django_tasks":
        _check_backport()
    modules = ("base", "exceptions", "signals", "backends.base")
    names = [vars(import_module(f"{package}.{module}")) for module in modules]
    return SimpleNamespace(**{name: value for some in names for name, value in some.items()})


def _check_backport() -> None:
    version = import_module("django_tasks").__version__ if find_spec("django_tasks") else ""
    if [int(part) for part in re.findall(r"\d+", version)] < [0, 12]:
        raise ImproperlyConfigured(
            f"webcron needs django-tasks 0.12 or later, but {version or 'none'} is installed. Run "
            "`pip install 'django-tasks>=0.12'`. Wagtail 7.4 allows that."
        )


def api_of_task(task: object) -> SimpleNamespace | None:
    """Those of the package that made `task`. None unless it is a function with @task."""
    modules = {kind.__module__ for kind in type(task).__mro__ if kind.__name__ == "Task"}
    packages = {module.rpartition(".")[0] for module in modules}
    return next((api_of_package(one) for one in PACKAGES if one in packages), None)


def set_fields(result: Any, **fields: Any) -> None:
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # It is frozen. Django's own backends do the same.


def new_result(task: Any, key: str, args: Any, kwargs: Any) -> Any:
    api = api_of_task(task)
    assert api
    return api.TaskResult(
        task=task,
        id=key,
        status=api.TaskResultStatus.READY,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def as_function(task: Any) -> Callable[..., object]:
    """Wrap a function with @task, so that a `call` can name it."""
    return lambda **kwargs: execute(new_result(task, os.urandom(16).hex(), [], kwargs))


def execute(result: Any) -> object:
    """Run the task of a TaskResult, and return its value."""
    attempt = int(os.environ.get("WEBCRON_ATTEMPT", 1))
    task, api, now = result.task, api_of_task(result.task), timezone.now()
    assert api
    sender = type(task.get_backend())
    set_fields(result, status=api.TaskResultStatus.RUNNING, started_at=result.started_at or now)
    set_fields(result, last_attempted_at=now, worker_ids=[str(os.getpid())] * attempt)
    api.task_started.send(sender, task_result=result)
    has_returned = False
    try:
        context = [api.TaskContext(task_result=result)] if task.takes_context else []
        call = _call_async if iscoroutinefunction(task.func) else type(task).call
        returned = call(task, *context, *result.args, **result.kwargs)
        if Stopped.raised:
            raise Stopped.raised
        has_returned = True
        value = _storable(api, returned)
    except Reschedule:
        raise
    except Stopped as stop:
        reported = (TimeoutError if stop.is_timeout else RuntimeError)(str(stop))
        reported.__notes__ = getattr(stop, "__notes__", [])  # Where an async task was waiting.
        try:
            raise reported.with_traceback(stop.__traceback__) from None
        except Exception:  # Django's log takes the exception that is being handled.
            _send_failure(api, result, reported)
        raise
    except BaseException as error:
        _send_failure(api, result, error)
        if isinstance(error, SystemExit):
            raise TaskExited(f"the task called sys.exit({error.code!r})") from error
        if has_returned and isinstance(error, Exception):
            kind = WrongReturnType if isinstance(error, TypeError) else WrongReturnValue
            raise kind(f"it ran, but its return value can't be stored: {error}") from error
        raise
    set_fields(result, status=api.TaskResultStatus.SUCCESSFUL, finished_at=timezone.now())
    set_fields(result, _return_value=value)
    api.task_finished.send(sender, task_result=result)
    return value


def _call_async(task: Any, /, *args: Any, **kwargs: Any) -> object:
    """As `task.call`, but a stopped task can still use the ORM while it cleans up.

    Its loop is in another thread, and hands each ORM call to this one, which `Stopped` interrupts.
    """
    executors, ended = [], Future[None]()

    async def run() -> object:
        executors.append(AsyncToSync.executors.current)
        try:
            return await task.acall(*args, **kwargs)
        finally:
            ended.set_result(None)

    try:
        return AsyncToSync(run)()
    except Stopped:
        if executors and not ended.done():
            executors[0].run_until_future(ended)
        raise


def _send_failure(api: SimpleNamespace, result: Any, error: BaseException) -> None:
    path, text = class_path(error), "".join(format_exception(error))
    result.errors.append(api.TaskError(exception_class_path=path, traceback=text))
    set_fields(result, status=api.TaskResultStatus.FAILED, finished_at=timezone.now())
    api.task_finished.send(type(result.task.get_backend()), task_result=result)


def _storable(api: SimpleNamespace, returned: object) -> object:
    """The value as plain JSON. Raises TypeError or ValueError, as Django's own backends do."""
    value = json.loads(json.dumps(api.normalize_json(returned), allow_nan=False))
    if (size := len(check_json(value).encode())) > MAX_VALUE_SIZE:
        raise ValueError(f"it is {size:,} bytes, and the limit is 1 MB: return an id")
    return value
