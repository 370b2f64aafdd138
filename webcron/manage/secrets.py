"""The variables that the tasks file uses, and where each is set."""

import re
from typing import Any, NamedTuple

from webcron.manage.control import announce_change
from webcron.secrets import variables
from webcron.settings import Settings, env_file
from webcron.settings.environment import inherited_variables
from webcron.tasks_file.writer import EditRefused, TasksFileEditor

_EXPANDED_KEYS = ("url", "headers", "body", "env", "args", "notify")
# Commands get these without .env.
_PROVIDED = re.compile(r"WEBCRON_\w*|BASH\w*|HOME|PATH|PWD|RANDOM|SECONDS|HOSTNAME|UID|PIPESTATUS")


class Secret(NamedTuple):
    name: str
    tasks: list[str]
    is_for_alerts: bool
    in_env_file: bool
    in_environment: bool

    @property
    def is_set(self) -> bool:
        return self.in_env_file or self.in_environment

    @property
    def refusal(self) -> str:
        """Why it can't be changed in .env, or nothing if it can."""
        if self.name.upper().startswith("WEBCRON_"):
            return "It is one of webcron's own settings, which can't be changed here."
        if self.in_environment and not self.in_env_file:
            return "The host's environment sets it: change it there."
        return ""


def names_used_by(entry: dict[str, Any]) -> list[str]:
    """Each ${NAME} of a task. For its command, each name in capitals that the task doesn't set."""
    command, env = str(entry.get("command")), entry.get("env")
    own = {*re.findall(r"\b(\w+)=", command), *(env if isinstance(env, dict) else ())}
    in_command = re.findall(r"\$\{?([A-Z][A-Z0-9_]*)\b", command)
    needed = [name for name in in_command if name not in own and not _PROVIDED.fullmatch(name)]
    return list(dict.fromkeys(variables([entry.get(key) for key in _EXPANDED_KEYS]) + needed))


def used_secrets(settings: Settings, editor: TasksFileEditor) -> dict[str, Secret]:
    for_alerts = variables(editor.options.notify)
    tasks: dict[str, list[str]] = {name: [] for name in for_alerts}
    for task, entry in editor.parsed.raw_entries.items():
        for name in names_used_by(entry):
            tasks.setdefault(name, []).append(task)
    written, inherited = env_file.written_values(settings.env_file), inherited_variables()
    return {
        name: Secret(name, tasks[name], name in for_alerts, name in written, name in inherited)
        for name in sorted(tasks)
    }


def set_secret(settings: Settings, name: str, value: str | None) -> None:
    """Save it in .env. None removes it."""
    secret = used_secrets(settings, TasksFileEditor(settings.tasks)).get(name)
    if refusal := secret.refusal if secret else "The tasks file doesn't use that name.":
        raise EditRefused(f"Nothing was changed. {refusal}")
    if value == "":
        raise EditRefused("Type the value first.")
    env_file.set_variable(settings.env_file, name, value)
    announce_change(settings)
