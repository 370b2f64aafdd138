"""Loading the app under the settings module that queued a Django task."""

import os
import sys
from importlib.util import find_spec

from webcron.attempt import functions
from webcron.attempt.messages import TaskError

VARIABLE = "DJANGO_SETTINGS_MODULE"


def load_app(reference: str | None, module: str) -> object:
    queued_under = f"it was queued under the settings {module}"
    if not _exists(module):
        own = f'the "app", {reference}, has {_settings_of(reference) or "none"}'
        raise TaskError(f"{queued_under}, which can't be found; {own}")
    os.environ[VARIABLE] = module
    app = functions.load_app(reference)
    if (used := _settings_in_use()) != module:
        raise TaskError(
            f'{queued_under}, but the "app", {reference}, forces {used}: use os.environ.setdefault'
        )
    return app


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _settings_of(reference: str | None) -> str | None:
    functions.load_app(reference)
    return _settings_in_use()


def _settings_in_use() -> str | None:
    conf = sys.modules.get("django.conf")
    is_loaded = conf and conf.settings.configured
    return conf.settings.SETTINGS_MODULE if conf and is_loaded else os.environ.get(VARIABLE)
