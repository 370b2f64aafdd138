"""Checking the URLs of "notify" and WEBCRON_NOTIFY before an alert needs them.

The result is kept in the state, because importing Apprise is too slow to do at each hit.
"""

from collections.abc import Iterable, Mapping

from webcron.core.problems import Problem
from webcron.core.state import State
from webcron.core.task import Options, Task
from webcron.secrets import checksum, notify_urls, variables


def _tasks_with_notify(state: State) -> list[Task]:
    return [one.task for one in state.tasks.values() if one.task.notify and not one.is_removed]


def _digest(state: State, environment: Mapping[str, str]) -> str:
    own = {task.name: task.notify for task in _tasks_with_notify(state)}
    entries = [state.options.notify, own, notify_urls(environment)]
    values = [environment.get(name) for name in variables(entries)]
    return checksum(repr([entries, values])) if any(entries) else ""


def url_checksums(environment: Mapping[str, str]) -> list[str]:
    """All that the state keeps of WEBCRON_NOTIFY, whose URLs are secrets."""
    return sorted(set(map(checksum, notify_urls(environment))))


def is_checked(state: State, environment: Mapping[str, str]) -> bool:
    has_same_urls = state.meta.notify_checksums == url_checksums(environment)
    return has_same_urls and state.meta.notify_digest == _digest(state, environment)


def check_notify(state: State, environment: Mapping[str, str]) -> None:
    if not is_checked(state, environment):
        meta, tasks = state.meta, _tasks_with_notify(state)
        meta.notify_digest = _digest(state, environment)
        meta.notify_checksums = url_checksums(environment)
        meta.notify_problems = notify_problems(state.options, tasks, environment)


def notify_problems(
    options: Options, tasks: Iterable[Task], environment: Mapping[str, str]
) -> list[Problem]:
    from webcron.alerts.routes import site_destinations, task_destinations

    site = site_destinations(options, environment)
    found = [(one, "") for one in site]
    found += [(one, t.name) for t in tasks for one in task_destinations(t, site, environment)]
    problems = {
        one.label: Problem(
            "notify",
            f"{one.label}: {one.error}. No alert reaches it.",
            task or None,
            one.label,
            in_settings=not task,
        )
        for one, task in found
        if one.error
    }
    return list(problems.values())
