"""Cron for hosts that have none."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from webcron.api import GiveUp, Reschedule, Run
    from webcron.scheduler.dispatch import tick
    from webcron.scheduler.queue import cancel, enqueue
    from webcron.store import StoreError
    from webcron.web.app import create_app
    from webcron.web.wsgi import WebcronMiddleware

__version__ = "0.1.0"
__all__ = [
    "GiveUp",
    "Reschedule",
    "Run",
    "StoreError",
    "WebcronMiddleware",
    "cancel",
    "create_app",
    "enqueue",
    "tick",
]

# Loaded at first use, so that the runner and the tasks never pay for Flask.
_MODULES = {
    "GiveUp": "api",
    "Reschedule": "api",
    "Run": "api",
    "WebcronMiddleware": "web.wsgi",
    "StoreError": "store",
    "cancel": "scheduler.queue",
    "enqueue": "scheduler.queue",
    "create_app": "web.app",
    "tick": "scheduler.dispatch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'webcron' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"webcron.{_MODULES[name]}"), name)
    return value
