"""Settings, from the environment or else from .env, and what they reveal about the host."""

import hmac
import io
import json
import os
import sys
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import Binding, parse_stream

from webcron.core.secrets import UnsetVariable, expand
from webcron.store import is_database

SHORTEST_TOKEN, SHORTEST_PASSWORD = 16, 12
TasksPath = str | os.PathLike[str] | None

# By the variable that gives the host away.
_FREEZES = ("K_SERVICE", "AWS_LAMBDA_FUNCTION_NAME", "VERCEL", "PYTHONANYWHERE_SITE")
_WIPES_DISK = {
    "DYNO": "Heroku",
    "RENDER": "Render",
    "RAILWAY_SERVICE_ID": "Railway",
    "FLY_APP_NAME": "Fly.io",
    "K_SERVICE": "Cloud Run",
    "AWS_LAMBDA_FUNCTION_NAME": "Lambda",
    "VERCEL": "Vercel",
}
_CGI_REQUEST = ("HTTP_", "REDIRECT_", "REQUEST_", "REMOTE_", "QUERY_STRING", "GATEWAY_INTERFACE")
_SWITCH = {"on": True, "true": True, "yes": True, "1": True}
_SWITCH |= {"off": False, "false": False, "no": False, "0": False}


def read_environment(env_file: Path) -> tuple[dict[str, str], list[str]]:
    """The environment with .env under it, and warnings about that file."""
    environment = dict(os.environ)
    if "GATEWAY_INTERFACE" in environment:
        # CGI puts the request there: the token, cookies, and a visitor's "Proxy" header.
        environment = {k: v for k, v in environment.items() if not k.startswith(_CGI_REQUEST)}
    try:
        raw = env_file.read_bytes()
        text = raw.decode(json.detect_encoding(raw), errors="surrogateescape")
    except FileNotFoundError:
        return environment, []
    except (OSError, UnicodeError) as error:
        return environment, [f"{env_file} can't be read: {getattr(error, 'strerror', 'not text')}."]
    lines = list(parse_stream(io.StringIO(text, newline=None)))
    bad = [line for line in lines if line.error or (line.key and line.value is None)]
    bad += [line for line in lines if "\0" in line.original.string]
    typed = {line.key: line.value for line in lines if line.key and line not in bad}
    values = dict(resolve_variables(typed.items(), override=False))
    # dotenv turns an unset ${DATABASE_URL} into nothing, which would mean the default store.
    values["WEBCRON_STORE"] = typed.get("WEBCRON_STORE")
    found = {name: value for name, value in values.items() if value is not None and "=" not in name}
    warnings = [f".env, line {_line_number(line)}: write it as NAME=value" for line in bad]
    return found | environment, warnings


def _line_number(line: Binding) -> int:
    text = line.original.string  # It begins with the blank lines above it.
    return line.original.line + text[: -len(text.lstrip())].count("\n")


class Settings:
    """Never raises: what is wrong goes to `errors`, so that a host app starts all the same."""

    def __init__(self, tasks: TasksPath = None) -> None:
        path = tasks or os.environ.get("WEBCRON_TASKS") or "tasks.json"
        self.tasks = Path(os.path.abspath(os.path.expanduser(path)))
        self.env_file = self.tasks.parent / ".env"
        self.environment = read_environment(self.env_file)[0]
        self.errors: list[str] = []
        self.token = self._secret("TOKEN", SHORTEST_TOKEN)
        self.password = self._secret("PASSWORD", SHORTEST_PASSWORD)
        self.page_key = self._page_key()
        self.store = self._store()
        self.background = self._switch("BACKGROUND", not any(map(self.environment.get, _FREEZES)))
        self.edit = self._switch("EDIT", False)
        self.proxies = self._proxies()
        self.python = os.path.expanduser(self.get("PYTHON")) or _own_interpreter()

    def get(self, name: str) -> str:
        return self.environment.get(f"WEBCRON_{name}", "").strip()

    def lacking(self, name: str, shortest: int) -> str:
        state = "too short" if self.get(name) else "not set"
        return (
            f"WEBCRON_{name} is {state}: put {shortest} or more characters in the environment or "
            "in .env (`webcron init` adds a missing one), then restart the server."
        )

    def host_problems(self, document_root: str) -> list[str]:
        problems = []
        host = next((name for key, name in _WIPES_DISK.items() if self.environment.get(key)), None)
        if host and not self.get("STORE"):
            problems.append(
                f"{host} wipes its disk, and the store with it: set WEBCRON_STORE to a PostgreSQL "
                "URL (such as ${DATABASE_URL}) or to a folder on a lasting volume."
            )
        root = document_root or self.environment.get("DOCUMENT_ROOT")
        private = {
            "move it and the tasks file out": self.env_file if self.env_file.exists() else None,
            "set WEBCRON_STORE to a folder outside": None if self.in_database else Path(self.store),
        }
        for fix, path in private.items():
            if (
                root
                and path
                and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
            ):
                problems.append(
                    f"{path} is under DOCUMENT_ROOT, where the web may reach it: {fix}."
                )
        return problems

    @property
    def in_database(self) -> bool:
        return is_database(self.store)

    def _secret(self, name: str, shortest: int) -> str | None:
        return self.get(name) if len(self.get(name)) >= shortest else None

    def _page_key(self) -> str | None:
        if key := self.get("PAGE_KEY"):
            if key in (self.token, self.password):
                self.errors.append("WEBCRON_PAGE_KEY is public: it can't be the token or password.")
            return key
        return self.token and hmac.digest(os.fsencode(self.token), b"page key", "sha256").hex()[:20]

    def _store(self) -> str:
        try:
            location: str = expand(self.get("STORE") or ".webcron", self.environment).strip()
        except UnsetVariable as error:
            self.errors.append(f"WEBCRON_STORE: {error}.")
            return ""
        if is_database(location):
            return location
        if "://" in location or not location or location.startswith("$"):
            self.errors.append(
                "WEBCRON_STORE must be a folder, a postgresql:// URL, or ${NAME} that holds one."
            )
            return ""
        return str(self.tasks.parent / os.path.expanduser(location))

    def _switch(self, name: str, automatic: bool) -> bool:
        word = self.get(name).lower()
        if word not in (*_SWITCH, "", "auto"):
            self.errors.append(f"WEBCRON_{name} must be on or off, or be left out.")
        return _SWITCH.get(word, automatic)

    def _proxies(self) -> int:
        count = self.get("PROXIES") or "0"
        if count.isdecimal() and len(count) < 3:
            return int(count)
        self.errors.append("WEBCRON_PROXIES must be the number of proxies in front, such as 1.")
        return 0


def _own_interpreter() -> str:
    # Under uWSGI and mod_wsgi, sys.executable is the server or another Python.
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    candidates = (Path(sys.exec_prefix, "bin", name) for name in (version, "python3", "python"))
    return str(next(filter(Path.exists, candidates), sys.executable))
