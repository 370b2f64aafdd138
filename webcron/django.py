"""A backend for Django's Tasks, and for their backport, django-tasks."""

import inspect
import json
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
from webcron.tasks_file import django_project

_STATUSES = {"waiting": "READY", "running": "RUNNING", "done": "SUCCESSFUL"}
# By result id. A rollback drops the on_commit callback, and so the entry here.
_uncommitted: WeakValueDictionary[str, "_AfterCommit"] = WeakValueDictionary()


_DEFAULT_PACKAGE = next(filter(find_spec, django_task.PACKAGES), django_task.PACKAGES[1])


class WebcronBackend(django_task.api_of_package(_DEFAULT_PACKAGE).BaseTaskBackend):  # type: ignore[misc]
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        # A site can use both packages, as Wagtail's do on Django 6. Each makes its own backend.
        callers = (
            frame.f_globals.get("__name__") for frame, _ in walk_stack(inspect.currentframe())
        )
        package = next((one for one in callers if one in django_task.PACKAGES), _DEFAULT_PACKAGE)
        self._api = django_task.api_of_package(package)
        self.task_class = self._api.Task

    def validate_task(self, task: Any) -> None:
        self._api.BaseTaskBackend.validate_task(self, task)

    def _queue(self) -> AppQueue:
        beside_manage = os.path.join(getattr(settings, "BASE_DIR", ""), "tasks.json")
        is_default = os.path.exists(beside_manage) and not os.environ.get("WEBCRON_TASKS")
        return AppQueue.of(self.options.get("tasks") or (beside_manage if is_default else None))

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        _load_task(task.module_path)
        queue, key = self._queue(), os.urandom(16).hex()
        result = django_task.new_result(task, key, args, kwargs)
        call = {"function": task.module_path, "args": result.args, "kwargs": result.kwargs}
        using = {
            "backend": self.alias,
            "queue_name": task.queue_name,
            "priority": int(task.priority),
        }
        times = {"enqueued_at": result.enqueued_at.timestamp()}
        times |= {"run_after": task.run_after.timestamp()} if task.run_after else {}
        stored = json.loads(json.dumps({**call, "id": key, "using": using, "times": times}))
        name = django_project.task_for_queue(task.queue_name, queue.known_state())
        at = task.run_after and task.run_after.astimezone(UTC)
        run = queue.new_run(name, stored, None, at, key, int(task.priority))

        def save() -> None:
            queue.add(replace(run, label=task.module_path))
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
        found, result = result_of(run, queue.known_state()), _stored_result(**json.loads(run.args))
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
        path = path or "builtins.RuntimeError"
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
        aliases = [one.alias for one in opened if _is_in_transaction(one)]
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


def _is_in_transaction(connection: Any) -> bool:
    if connection.atomic_blocks:  # The one that TestCase puts around a test is never committed.
        return not all(getattr(one, "_from_testcase", False) for one in connection.atomic_blocks)
    # With autocommit off we would never hear of the commit. `on_commit` then raises an error.
    return connection.connection is not None and not connection.autocommit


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
) -> Any:
    task = _load_task(function).using(**using, run_after=_moment(times.get("run_after")))
    django_task.set_fields(
        result := django_task.new_result(task, id, args, kwargs),
        enqueued_at=_moment(times["enqueued_at"]),
    )
    return result


def run_task(**stored: Any) -> object:
    """The `call` of the task that runs a queue of Django's."""
    result = _stored_result(**stored)
    if int(os.environ.get("WEBCRON_ATTEMPT", 1)) > 1:
        result.refresh()  # For the errors of its earlier attempts.
    return django_task.execute(result)
