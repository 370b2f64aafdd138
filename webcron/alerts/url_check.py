"""Checking the "notify" URLs before an alert needs them.

The result is kept in the state, because importing Apprise is too slow to do at each hit.
"""

import zlib
from collections.abc import Mapping

from webcron.core.problems import Problem
from webcron.core.state import State
from webcron.secrets import variables
from webcron.text import utf8


def _digest(state: State, environment: Mapping[str, str]) -> str:
    """A checksum of the URLs, too short to help anyone guess a password in them."""
    entries = state.options.notify
    values = [environment.get(name) for name in variables(entries)]
    return f"{zlib.crc32(utf8(repr([entries, values]))) % 2**24:x}" if entries else ""


def is_checked(state: State, environment: Mapping[str, str]) -> bool:
    return state.meta.notify_digest == _digest(state, environment)


def check_notify(state: State, environment: Mapping[str, str]) -> None:
    if not is_checked(state, environment):
        state.meta.notify_digest = _digest(state, environment)
        state.meta.notify_problems = notify_problems(state.options.notify, environment)


def notify_problems(entries: list[str], environment: Mapping[str, str]) -> list[Problem]:
    from webcron.alerts.delivery import destinations

    unusable = (one for one in destinations(entries, environment) if one.error)
    texts = {one.label: f"{one.label}: {one.error}. No alert reaches it." for one in unusable}
    return [Problem("notify", text, key=key, in_settings=True) for key, text in texts.items()]
