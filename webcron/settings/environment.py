"""The environment, with .env as the fallback for each variable."""

import io
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from dotenv.main import resolve_variables
from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from webcron.secrets import FROM_ENV_FILE, SAVED_NOTIFY

_CGI_REQUEST = ("HTTP_", "REDIRECT_", "REQUEST_", "REMOTE_", "QUERY_STRING", "GATEWAY_INTERFACE")
# Values of WEBCRON_NOTIFY that the app has copied from .env into its environment. They are not
# inherited, so that a change of .env counts.
_copied_notify_values = set[str]()


class Environment(NamedTuple):
    variables: dict[str, str]
    warnings: list[str]
    lines: dict[str, int]  # Where .env sets each name that the environment doesn't.
    error: str | None = None  # Going on without the file could mean using the wrong store.


def inherited_variables() -> dict[str, str]:
    environment = dict(os.environ)
    for name in environment.pop(FROM_ENV_FILE, "").split("="):
        environment.pop(name, None)
    if environment.get("WEBCRON_NOTIFY") in _copied_notify_values:
        del environment["WEBCRON_NOTIFY"]
    if "GATEWAY_INTERFACE" in environment:
        # CGI puts the request there: the token, cookies, and a visitor's "Proxy" header.
        return {k: v for k, v in environment.items() if not k.startswith(_CGI_REQUEST)}
    return environment


def read_environment(env_file: Path, ignoring: Collection[str] = ()) -> Environment:
    """The names in `ignoring` are taken from the file alone."""
    environment = {k: v for k, v in inherited_variables().items() if k not in ignoring}
    # A task doesn't get WEBCRON_NOTIFY, but a pass that it starts for its own site needs it.
    if urls := environment.get("WEBCRON_RUNNER_NOTIFY"):
        own_folder = os.path.dirname(environment.get("WEBCRON_RUNNER_TASKS", ""))
        if os.path.realpath(own_folder) == os.path.realpath(env_file.parent):
            environment.setdefault("WEBCRON_NOTIFY", urls)
    try:
        raw = env_file.read_bytes()
        text = raw.decode(json.detect_encoding(raw), errors="surrogateescape")
    except (OSError, UnicodeError) as error:
        # Some people call their virtualenv .env.
        if isinstance(error, IsADirectoryError) or not os.path.lexists(env_file):
            return Environment(environment, [], {})
        cause = getattr(error, "strerror", "it is not text")
        message = f".env can't be read ({cause}), so nothing runs. Fix it, and restart the server."
        return Environment(environment, [], {}, message)
    lines = list(parse_stream(io.StringIO(text, newline=None)))
    bad = [line for line in lines if _is_malformed(line)]
    good = [line for line in lines if line.key and not _is_malformed(line)]
    as_written = {str(line.key): line.value for line in good}
    values = dict(resolve_variables(as_written.items(), override=False))
    # dotenv turns an unset ${DATABASE_URL} into nothing, which would mean the default store. The
    # `flask` command loads .env in that way, and leaves the empty value in the environment.
    values["WEBCRON_STORE"] = as_written.get("WEBCRON_STORE")
    if values["WEBCRON_STORE"] and not environment.get("WEBCRON_STORE"):
        environment.pop("WEBCRON_STORE", None)
    values[SAVED_NOTIFY] = values.get("WEBCRON_NOTIFY")
    if (saved := values[SAVED_NOTIFY]) and saved == os.environ.get("WEBCRON_NOTIFY"):
        _copied_notify_values.add(saved)
    found = {name: value for name, value in values.items() if value is not None} | environment
    warnings = [f".env, line {_line_number(line)}: write it as NAME=value" for line in bad]
    store_errors = (
        w for w, line in zip(warnings, bad, strict=True) if "WEBCRON_STORE" in line.original.string
    )
    error_message = None if "WEBCRON_STORE" in found else next(store_errors, None)
    numbers = {str(line.key): _line_number(line) for line in good if line.key not in environment}
    return Environment(
        found, warnings + _unset_references(good, environment), numbers, error_message
    )


def _is_malformed(line: Binding) -> bool:
    has_no_value = line.key is not None and (line.value is None or "=" in line.key)
    return line.error or has_no_value or "\0" in line.original.string


def _unset_references(lines: list[Binding], environment: dict[str, str]) -> list[str]:
    """Warn of each unset ${NAME}, without naming it: it may be a piece of a password."""
    known, warnings = set(environment), []
    for line in lines:
        parts = parse_variables(line.value or "") if line.key != "WEBCRON_STORE" else ()
        if any(
            isinstance(p, Variable) and p.default is None and p.name not in known for p in parts
        ):
            warnings.append(
                f".env, line {_line_number(line)}: the value of {line.key} has a ${{NAME}} that is "
                "not set, so that part is left out, even in single quotes. Set it on an earlier "
                "line, or put the whole value into the environment."
            )
        known.add(str(line.key))
    return warnings


def _line_number(line: Binding) -> int:
    text = line.original.string  # It begins with the blank lines above it.
    return line.original.line + text[: -len(text.lstrip())].count("\n")
