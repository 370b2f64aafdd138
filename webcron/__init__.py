"""Cron for hosts that have none."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from webcron.api import GiveUp, Reschedule, Run
    from webcron.trigger.hit import tick
    from webcron.web.app import create_app
    from webcron.web.middleware import WebcronMiddleware

__version__ = "0.1.0"
__all__ = ["GiveUp", "Reschedule", "Run", "WebcronMiddleware", "create_app", "tick"]

# Loaded at first use, so that the runner and the tasks never pay for Flask.
_HOMES = {
    "GiveUp": "api",
    "Reschedule": "api",
    "Run": "api",
    "WebcronMiddleware": "web.middleware",
    "create_app": "web.app",
    "tick": "trigger.hit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'webcron' has no attribute {name!r}")
    return getattr(import_module(f"webcron.{_HOMES[name]}"), name)
