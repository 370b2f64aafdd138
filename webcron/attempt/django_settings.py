"""Loading the app under the settings module that queued a Django task."""

import os
import sys
from contextlib import suppress

from webcron.attempt import functions
from webcron.attempt.messages import TaskError

VARIABLE = "DJANGO_SETTINGS_MODULE"


def load_app(reference: str | None, module: str) -> object:
    queued_under = f"it was queued under the settings {module}"
    os.environ[VARIABLE] = module
    try:
        # The module is not looked for first: the app may add its folder to sys.path.
        app = functions.load_app(reference)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        own = f'the "app", {reference}, has {_default_settings(reference) or "none"}'
        raise TaskError(f"{queued_under}, which can't be found; {own}") from None
    if (used := _settings_in_use()) != module:
        raise TaskError(
            f'{queued_under}, but the "app", {reference}, forces {used}: use os.environ.setdefault'
        )
    return app


def _default_settings(reference: str | None) -> str | None:
    os.environ.pop(VARIABLE, None)
    with suppress(Exception):  # It may be the module that is gone.
        functions.load_app(reference)
    return _settings_in_use()


def _settings_in_use() -> str | None:
    conf = sys.modules.get("django.conf")
    is_loaded = conf and conf.settings.configured
    return conf.settings.SETTINGS_MODULE if conf and is_loaded else os.environ.get(VARIABLE)
