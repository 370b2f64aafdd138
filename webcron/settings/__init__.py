"""Settings, from the environment or else from .env."""

import hmac
import os
from pathlib import Path

from webcron.core.problems import Problem
from webcron.secrets import UnsetVariable, expand, literal
from webcron.settings import hosts
from webcron.settings.environment import read_environment
from webcron.settings.test_run import is_test_run
from webcron.store import Store, StoreError, is_database, open_store
from webcron.text import FLAG_WORDS, utf8

MIN_TOKEN_LENGTH, MIN_PASSWORD_LENGTH = 16, 12
_TESTING_IS_ON = (
    "WEBCRON_TESTING is on, so page views start nothing and queued runs are lost: remove it, and "
    "restart the server."
)
_BUNDLE_CONFLICT = (
    "The new bundle's tasks were not installed, because tasks.json was also edited on this host. "
    "They are in tasks.json.from-bundle: copy what you need into tasks.json, and delete that file."
)
TasksPath = str | os.PathLike[str] | None


def working_folder() -> str | None:
    """None if it was deleted, as an old deploy's folder is after a deploy."""
    try:
        return os.getcwd()
    except OSError:
        return None


def _runner_tasks() -> str:
    """In a task's process: the tasks file that it comes from."""
    return os.environ.get("WEBCRON_RUNNER_TASKS", "")


def _is_same_path(one: str | Path, other: str) -> bool:
    return bool(other) and os.path.realpath(one) == os.path.realpath(other)


def _unquoted(value: str) -> str:
    """Strip the quotes that come along when a shell's line is pasted into a host's form."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value


class Settings:
    """Never raises: what is wrong goes to `errors`, so that a host app starts all the same."""

    def __init__(self, tasks: TasksPath = None) -> None:
        self.errors: list[str] = []
        self.tasks = self._tasks_path(tasks)
        self.env_file = self.tasks.parent / ".env"
        self.environment, _, _, self.env_error = read_environment(self.env_file)
        self.errors += filter(None, [self.env_error])
        # In a task, the runner's store wins over .env, as the server's environment does.
        self.is_in_own_task = _is_same_path(self.tasks, _runner_tasks())
        if self.is_in_own_task and "WEBCRON_STORE" not in os.environ:
            self.environment["WEBCRON_STORE"] = literal(os.environ.get("WEBCRON_RUNNER_STORE", ""))
        self.set_secrets({})
        if self.get("PAGE_KEY") and not self.page_key:
            self.errors.append("WEBCRON_PAGE_KEY is public: it can't be the token or password.")
        self.store = self._store()
        self.background = self._switch("BACKGROUND", hosts.allows_background(self.environment))
        # Whether a process may outlive this one. `webcron tick` overrides only `background`.
        self.may_detach = self.background and not hosts.is_one_off(self.environment)
        self._switch("TESTING", False)
        self.testing = FLAG_WORDS.get(self.get("TESTING").lower())  # None for auto.
        self.edit = self._switch("EDIT", False)
        self.proxies = self._proxies()
        self.python = os.path.expanduser(self.get("PYTHON")) or hosts.default_interpreter()

    def set_secrets(self, variables: dict[str, str]) -> None:
        self.environment |= variables
        self.token = self._secret("TOKEN", MIN_TOKEN_LENGTH)
        self.password = self._secret("PASSWORD", MIN_PASSWORD_LENGTH)
        self.page_key = self._page_key()

    def get(self, name: str) -> str:
        value = self.environment.get(f"WEBCRON_{name}", "").strip()
        return value if name in ("TOKEN", "PASSWORD", "PAGE_KEY") else _unquoted(value)

    def missing_secret_message(self, name: str, min_length: int) -> str:
        if self.env_error:
            return self.env_error
        state = "too short" if self.get(name) else "not set"
        return (
            f"WEBCRON_{name} is {state}: put {min_length} or more characters in the environment or "
            "in .env (`webcron init` adds a missing one)."
        )

    def host_problems(self, document_root: str) -> list[Problem]:
        folder = Path(self.store) if self.store and not self.in_database else None
        root = document_root or self.environment.get("DOCUMENT_ROOT", "")
        problems = hosts.problems(self.environment, folder, self.env_file, root)
        if os.path.exists(f"{self.tasks}.from-bundle"):
            problems.append(Problem("host", _BUNDLE_CONFLICT, key="bundle"))
        return problems + [Problem("host", _TESTING_IS_ON, key="testing")] * bool(self.testing)

    def is_testing(self) -> bool:
        """Whether page hits are to do nothing, and the queue is to be in memory."""
        # A task that a runner started ignores WEBCRON_TESTING=on, unless it runs tests itself.
        if self.testing is None or (self.testing and self.is_in_own_task):
            return is_test_run()
        return self.testing

    def read_variables(self) -> dict[str, str]:
        """The variables that a task would get now, with .env read afresh."""
        variables, _, _, error = read_environment(self.env_file)
        if error:
            raise StoreError(error)
        return variables

    def open_store(self) -> Store:
        if self.errors:
            raise StoreError(" ".join(self.errors))
        return open_store(self.store)

    @property
    def in_database(self) -> bool:
        return is_database(self.store)

    def _tasks_path(self, given: TasksPath) -> Path:
        path = given or os.environ.get("WEBCRON_TASKS") or "tasks.json"
        own = None if given or os.environ.get("WEBCRON_TASKS") else _runner_tasks()
        # A task means its own tasks file, unless it works in another site's folder.
        if own and (not os.path.exists(path) or _is_same_path(".", os.path.dirname(own))):
            path = own
        path = os.path.expanduser(path)
        folder = "/" if os.path.isabs(path) else working_folder()
        if folder is None:
            self.errors.append("The working folder is gone: give the tasks file's whole path.")
        return Path(os.path.normpath(os.path.join(folder or "/", path)))

    def _secret(self, name: str, min_length: int) -> str | None:
        return self.get(name) if len(self.get(name)) >= min_length else None

    def _page_key(self) -> str | None:
        if key := self.get("PAGE_KEY"):
            return None if key in (self.token, self.password) else key
        return self.token and hmac.digest(utf8(self.token), b"page key", "sha256").hex()[:20]

    @property
    def has_empty_store_setting(self) -> bool:
        return "WEBCRON_STORE" in self.environment and not self.get("STORE")

    def _store(self) -> str:
        if self.has_empty_store_setting and not os.path.exists(self.tasks.parent / ".webcron"):
            self.errors.append(
                "WEBCRON_STORE is empty: give it a value, or remove it to use .webcron/."
            )
            return ""
        try:
            location = _unquoted(expand(self.get("STORE") or ".webcron", self.environment).strip())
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
        if word not in (*FLAG_WORDS, "", "auto"):
            self.errors.append(f"WEBCRON_{name} must be on, off or auto.")
        return FLAG_WORDS.get(word, automatic)

    def _proxies(self) -> int:
        count = self.get("PROXIES") or "0"
        if count.isdecimal() and len(count) < 3:
            return int(count)
        self.errors.append("WEBCRON_PROXIES must be the number of proxies in front, such as 1.")
        return 0
