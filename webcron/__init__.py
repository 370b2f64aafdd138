"""Cron for hosts that have none."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Old versions of Python have to get this far, so this file uses no syntax newer than 3.6.
if sys.version_info < (3, 11):  # noqa: UP036
    _found = f"{sys.executable} is Python {sys.version.split()[0]}"
    _message = f"webcron needs Python 3.11 or later, but {_found}."
    if "GATEWAY_INTERFACE" in os.environ:
        print("Status: 503 Service Unavailable\nContent-Type: text/plain\n")
        if "tick/include" not in os.environ.get("PATH_INFO", ""):  # It would land in a page.
            print(_message, "Name a newer one in the first line of the CGI script.")
    raise ImportError(_message)

if TYPE_CHECKING:
    from webcron import testing
    from webcron.api import GiveUp, Reschedule, Result, Run
    from webcron.dispatch.dispatcher import tick
    from webcron.queue.api import cancel, enqueue, get_result
    from webcron.store import StoreError
    from webcron.web.app import create_app
    from webcron.web.asgi import WebcronASGIMiddleware
    from webcron.web.cgi import cgi
    from webcron.web.wsgi import WebcronMiddleware

__version__ = "0.4.0"
__all__ = [
    "GiveUp",
    "Reschedule",
    "Result",
    "Run",
    "StoreError",
    "WebcronASGIMiddleware",
    "WebcronMiddleware",
    "cancel",
    "cgi",
    "create_app",
    "enqueue",
    "get_result",
    "testing",
    "tick",
]

# Loaded at first use, so that the runner and the tasks never pay for Flask.
_MODULES = {
    **dict.fromkeys(("GiveUp", "Reschedule", "Result", "Run"), "api"),
    **dict.fromkeys(("cancel", "enqueue", "get_result"), "queue.api"),
    "StoreError": "store",
    "WebcronASGIMiddleware": "web.asgi",
    "WebcronMiddleware": "web.wsgi",
    "cgi": "web.cgi",
    "create_app": "web.app",
    "tick": "dispatch.dispatcher",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("webcron.testing")
    if name not in _MODULES:
        raise AttributeError(f"module 'webcron' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"webcron.{_MODULES[name]}"), name)
    return value
