"""Finding a task's function and calling it, in a task's process or in a test."""

import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import reduce
from itertools import accumulate
from types import ModuleType
from typing import Any, cast

from webcron.api import GiveUp
from webcron.attempt.messages import MAX_VALUE_SIZE, TaskError, class_path, failed
from webcron.core.attempts import AttemptResult
from webcron.store.user_state import check_json


def call(function: Callable[..., object], args: dict[str, Any], reference: str) -> object:
    returned = function(**args)
    if inspect.iscoroutine(returned):
        import asyncio

        return asyncio.run(returned)
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise TaskError(f"{reference} is a generator, so none of it ran: remove its `yield`")
    return returned


def value_as_json(value: object) -> str | None:
    """None unless it is JSON of up to MAX_VALUE_SIZE. A large value is not encoded whole."""
    with suppress(Exception):
        pieces = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(value)
        if all(size <= MAX_VALUE_SIZE for size in accumulate(len(one.encode()) for one in pieces)):
            return check_json(value)
    return None


def load_function(reference: str, folder: str = "") -> Callable[..., object]:
    found = _load(reference, folder)
    if not callable(found) and hasattr(found, "get_backend"):  # One of Django's tasks.
        from webcron.attempt.django_task import as_function

        return as_function(found)
    return cast(Callable[..., object], found)


def takes_run(function: Callable[..., object]) -> bool:
    with suppress(ValueError):  # Some built-in functions have no signature.
        return "run" in inspect.signature(function).parameters
    return False


def load_app(reference: str | None) -> object:
    app = reference and _load(reference.removesuffix("()"))
    return app() if app and str(reference).endswith("()") else app


def app_context(app: Any) -> AbstractContextManager[object]:
    return app.app_context() if hasattr(app, "app_context") else nullcontext()


def _load(reference: str, folder: str = "") -> Any:
    where, _, name = reference.rpartition(":")
    module = (
        _load_script(where, folder) if where.endswith(".py") else importlib.import_module(where)
    )
    return reduce(getattr, name.split("."), module)


def _load_script(where: str, base: str) -> ModuleType:
    parts = os.path.join(base or os.getcwd(), os.path.expanduser(where)).split("/")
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


def failure_of(error: BaseException) -> AttemptResult:
    if isinstance(error, GiveUp | TaskError):
        message = str(error) or "it gave up"
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    return failed(message, gave_up=isinstance(error, GiveUp), error_type=class_path(error))
