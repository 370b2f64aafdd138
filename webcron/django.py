"""A backend for Django's Tasks, and for their backport, django-tasks."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.util import find_spec
from traceback import walk_stack
from typing import Any
from weakref import WeakValueDictionary

from django.conf import settings
from django.core import checks
from django.db import connections, transaction
from django.utils.module_loading import import_string
from msgspec.structs import replace

from webcron.attempt import django_task
from webcron.queue.api import AppQueue, result_of
from webcron.settings.django_site import backend_tasks_file
from webcron.tasks_file import django_project

_AUTOCOMMIT_IS_OFF = (
    "The database {!r} is in a transaction with autocommit off, so Django would not tell webcron "
    "of the commit. Queue the task after the commit: outside atomic(), and after any "
    "set_autocommit(False) is undone."
)
_STATUSES = {"waiting": "READY", "running": "RUNNING", "done": "SUCCESSFUL"}
# By result id. A rollback drops the on_commit callback, and so the entry here.
_uncommitted: WeakValueDictionary[str, "_AfterCommit"] = WeakValueDictionary()


_DEFAULT_PACKAGE = next(filter(find_spec, django_task.PACKAGES), django_task.PACKAGES[1])
_DEFAULT_API = django_task.api_of_package(_DEFAULT_PACKAGE)


class WebcronBackend(_DEFAULT_API.BaseTaskBackend):  # type: ignore[misc, name-defined]
    supports_defer = supports_async_task = supports_get_result = supports_priority = True
    task_class: Any

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        # A site can use both packages, as Wagtail's do on Django 6. Each makes its own backend.
        callers = (
            frame.f_globals.get("__name__") for frame, _ in walk_stack(inspect.currentframe())
        )
        package = next((one for one in callers if one in django_task.PACKAGES), _DEFAULT_PACKAGE)
        self._package, self._api = package, django_task.api_of_package(package)
        if self.task_class is _DEFAULT_API.Task:  # Or else a subclass has chosen its own.
            self.task_class = self._api.Task

    def validate_task(self, task: Any) -> None:
        self._api.BaseTaskBackend.validate_task(self, task)

    def _queue(self) -> AppQueue:
        return AppQueue.of(backend_tasks_file(self.options))

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        _load_task(task.module_path)
        queue, key = self._queue(), os.urandom(16).hex()
        result = django_task.new_result(task, key, args, kwargs)
        call = {"function": task.module_path, "args": result.args, "kwargs": result.kwargs}
        call |= {"id": key, "package": self._package}
        using = {
            "backend": self.alias,
            "queue_name": task.queue_name,
            "priority": int(task.priority),
        }
        times = {"enqueued_at": result.enqueued_at.timestamp()}
        times |= {"run_after": task.run_after.timestamp()} if task.run_after else {}
        stored = json.loads(json.dumps({**call, "using": using, "times": times}))
        name = django_project.task_for_queue(task.queue_name, queue.known_state())
        at = task.run_after and task.run_after.astimezone(UTC)
        run = queue.new_run(name, stored, None, at, key, int(task.priority))
        run = replace(run, label=task.module_path, django_settings=settings.SETTINGS_MODULE or "")

        def save() -> None:
            queue.add(run)
            self._api.task_enqueued.send(type(self), task_result=result)

        _AfterCommit(save, result)
        return result

    def get_result(self, result_id: str) -> Any:
        if pending := _uncommitted.get(result_id):
            return pending.result
        queue = self._queue()
        run = queue.find(result_id, None)
        if run is None or not run.label:
            raise self._api.TaskResultDoesNotExist(result_id)
        found = result_of(run, queue.known_state())
        try:
            result = _stored_result(**found.args)
        except (ImportError, ValueError) as error:
            raise self._api.TaskResultDoesNotExist(
                f"The result {result_id} is of {run.label}, which is no longer a task: {error}"
            ) from error
        status = _STATUSES.get(found.state, "FAILED")
        errors = [
            self._task_error(error.type, error.message, error.output) for error in run.error_list
        ]
        if status == "FAILED" and (found.state == "cancelled" or len(errors) < found.attempts):
            cause = "it was cancelled" if found.state == "cancelled" else found.error or ""
            errors.append(self._task_error("", cause, ""))
        starts = [error.started for error in run.error_list] + [run.started]
        django_task.set_fields(
            result,
            status=self._api.TaskResultStatus(status),
            started_at=_moment(starts[0]),
            last_attempted_at=_moment(starts[-1]),
            finished_at=_moment(found.finished.timestamp()) if found.finished else None,
            errors=errors,
            worker_ids=[run.lane] * found.attempts,
            _return_value=found.value,
        )
        return result

    def _task_error(self, path: str, message: str, output: str) -> Any:
        """`path` is empty if the attempt ended with no exception."""
        path = django_task.REPORTED_AS.get(path, path or "builtins.RuntimeError")
        traceback = output if message in output else output + message
        return self._api.TaskError(exception_class_path=path, traceback=traceback)

    def check(self, **kwargs: Any) -> Iterator[Any]:
        queues = self.queues or ["default"]
        for problem, cure in django_project.problems(self._queue().settings.tasks, sorted(queues)):
            yield checks.Error(problem, hint=cure, obj=f"TASKS[{self.alias!r}]", id="webcron.E001")


class _AfterCommit:
    """Calls `save` once each open transaction is committed, since our store is outside them."""

    def __init__(self, save: Callable[[], None], result: Any) -> None:
        self._save, self.result = save, result
        opened = connections.all(initialized_only=True)
        aliases = [one.alias for one in opened if _awaits_commit(one)]
        self._commits_left = len(aliases)
        for alias in aliases:
            transaction.on_commit(self, alias)
        if aliases:
            _uncommitted[result.id] = self
        else:
            save()

    def __call__(self) -> None:
        self._commits_left -= 1
        if not self._commits_left:
            _uncommitted.pop(self.result.id, None)
            self._save()


def _awaits_commit(connection: Any) -> bool:
    """Whether it is in a transaction. Raises if that is one whose commit runs no callback."""
    # The block that TestCase puts around a test is never committed.
    is_atomic = not all(getattr(one, "_from_testcase", False) for one in connection.atomic_blocks)
    if connection.atomic_blocks:
        is_manual = is_atomic and not connection.commit_on_exit
    else:  # With "AUTOCOMMIT": False it is always off, which says nothing about a transaction.
        is_off = connection.connection is not None and not connection.autocommit
        is_manual = is_off and connection.settings_dict["AUTOCOMMIT"]
    if is_manual:
        raise transaction.TransactionManagementError(_AUTOCOMMIT_IS_OFF.format(connection.alias))
    return is_atomic


def _moment(timestamp: float | None) -> datetime | None:
    return (
        datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None) if timestamp else None
    )


def _load_task(path: str) -> Any:
    if not django_task.api_of_task(task := import_string(path)):
        raise ValueError(f"{path} is not a function with @task, so the backend doesn't run it.")
    return task


def _stored_result(
    function: str,
    args: list[Any],
    kwargs: dict[str, Any],
    id: str,
    using: dict[str, Any],
    times: dict[str, float],
    package: str = "",  # Only `run_task` uses it. Runs that 0.3.0 queued have none.
) -> Any:
    task = _load_task(function).using(**using, run_after=_moment(times.get("run_after")))
    django_task.set_fields(
        result := django_task.new_result(task, id, args, kwargs),
        enqueued_at=_moment(times["enqueued_at"]),
    )
    return result


def run_task(**stored: Any) -> object:
    """The `call` of the task that runs a queue of Django's."""
    try:
        result = _stored_result(**stored)
    except Exception:  # With no task there is no `task_finished`, whose receiver logs a failure.
        log = logging.getLogger(stored.get("package", _DEFAULT_PACKAGE))
        log.exception("Task id=%s path=%s state=FAILED", stored.get("id"), stored.get("function"))
        raise
    if int(os.environ.get("WEBCRON_ATTEMPT", 1)) > 1:
        result.refresh()  # For the errors of its earlier attempts.
    return django_task.execute(result)
