"""Settings that have no effect, because they are misspelt, misplaced or too short."""

from collections.abc import Iterator
from difflib import get_close_matches

from webcron.settings import MIN_PASSWORD_LENGTH, MIN_TOKEN_LENGTH
from webcron.settings.environment import Environment
from webcron.text import one_line

_SETTINGS = "TOKEN PAGE_KEY TASKS STORE BACKGROUND PASSWORD EDIT PROXIES PYTHON TESTING NOTIFY"
_GIVEN_TO_TASKS = (
    "TASK SLOT ATTEMPT DEADLINE ARGS RUNNER_TASKS RUNNER_STORE RUNNER_NOTIFY SAVED_NOTIFY"
)
_MIN_LENGTHS = {"WEBCRON_TOKEN": MIN_TOKEN_LENGTH, "WEBCRON_PASSWORD": MIN_PASSWORD_LENGTH}


def setting_mistakes(environment: Environment) -> Iterator[str]:
    for name, value in environment.variables.items():
        line = environment.lines.get(name)
        if mistake := _mistake(name, value.strip(), in_env_file=line is not None):
            place = f".env, line {line}" if line else "The environment"
            yield f"{place}: {one_line(name)} {mistake}"


def _mistake(name: str, value: str, *, in_env_file: bool) -> str | None:
    if 0 < len(value) < _MIN_LENGTHS.get(name, 0):
        return f"is too short, so it counts as not set: it needs {_MIN_LENGTHS[name]} characters."
    if name == "WEBCRON_TASKS" and in_env_file:
        return "has no effect there, because the tasks file's folder says where .env is."
    prefix, _, rest = name.upper().replace("WEB_CRON", "WEBCRON").partition("_")
    is_known = name == f"WEBCRON_{rest}" and rest in f"{_SETTINGS} {_GIVEN_TO_TASKS}".split()
    if is_known or not get_close_matches(prefix, ["WEBCRON"], cutoff=0.8):
        return None
    if close := get_close_matches(rest, _SETTINGS.split(), n=1, cutoff=0.7):
        return f"is not a setting; did you mean WEBCRON_{close[0]}?"
    # Platforms put variables such as WEBCRON_SERVICE_HOST into the environment.
    return "is not one of webcron's settings." if in_env_file else None
