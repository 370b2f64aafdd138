"""The variables, import path and masked secrets that the attempts of a pass share."""

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress

from webcron import secrets
from webcron.attempt import interpreter
from webcron.attempt.messages import Job
from webcron.core.request_state import Caller
from webcron.core.task import Options, Task
from webcron.queue.models import is_large
from webcron.secrets import SAVED_NOTIFY, Masker
from webcron.store import is_database
from webcron.text import iso

# With these, the server's environment could change what a shell line means.
_BASH_SETTINGS = ("BASH_ENV", "SHELLOPTS", "BASHOPTS")
_LEADING_CD = r"""[\s(]*(?:set \+o pipefail; )?cd\s+((?:"[^"]*"|'[^']*'|[^\s"';&|])+)"""


class RunEnvironment:
    def __init__(self, tasks: str, options: Options, *, background: bool) -> None:
        self.options, self.background = options, background
        self.folder = os.path.dirname(tasks)
        self.variables = dict(os.environ)
        ahead = self.variables.get(interpreter.AHEAD_OF_STDLIB, "").split(":")
        self.import_path = [self.folder, *filter(os.path.isabs, ahead)]
        store = self.variables["WEBCRON_STORE"]
        self.mask = masker_for(options, self.variables, store)
        # The changes to each task's environment are computed once, since work is slower in a fork.
        left_out = (*secrets.OWN_SECRETS, secrets.FROM_ENV_FILE, interpreter.AHEAD_OF_STDLIB)
        self.removed = [name for name in (*left_out, *_BASH_SETTINGS) if name in self.variables]
        self.removed.append("WEBCRON_ARGS")
        self.added = interpreter.path_variables(store) | {
            # Not WEBCRON_STORE, which would also apply if the task works on another tasks file.
            "WEBCRON_RUNNER_STORE": store,
            "WEBCRON_RUNNER_TASKS": tasks,
        }
        # A pass that a task starts reads .env afresh, but needs the server's own list from here.
        if self.variables.get("WEBCRON_NOTIFY") not in (None, self.variables.get(SAVED_NOTIFY)):
            self.added["WEBCRON_RUNNER_NOTIFY"] = self.variables["WEBCRON_NOTIFY"]
        else:
            self.removed.append("WEBCRON_RUNNER_NOTIFY")
        if "WEBCRON_TASKS" in self.variables:  # It may be relative to the server's working folder.
            self.added["WEBCRON_TASKS"] = tasks
        if not self.variables.get("HOME"):  # CGI sets none.
            with suppress(KeyError):
                self.added["HOME"] = pwd.getpwuid(os.getuid()).pw_dir
        if "PYTHONUNBUFFERED" not in self.variables:  # Or a timeout would lose what was printed.
            self.added["PYTHONUNBUFFERED"] = "1"

    def remove_other_projects_names(self, task: Task, job: Job) -> None:
        """Unset the names in the .env of the working folder, and of a leading `cd`'s folder.

        Programs prefer the environment to their .env, so that project would get our database.
        Call it once in a process: later, the task may have loaded that file.
        """
        ours, theirs = os.path.join(self.folder, ".env"), ".env"
        if cd := isinstance(task.command, str) and re.match(_LEADING_CD, task.command):
            folder = os.path.expanduser(os.path.expandvars(re.sub("[\"']", "", cd[1])))
            theirs = os.path.join(folder, theirs)
        for path in {".env", theirs}:
            with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                if not (os.path.exists(ours) and os.path.samefile(path, ours)):
                    # Only the names are read, since each language has its own rules for the values.
                    names = re.findall(r"(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=", file.read())
                    for name in set(names).difference(task.env, job.variables, self.added):
                        os.environ.pop(name, None)


def env_file_has_changed(caller: Caller) -> bool:
    """Whether a runner's variables are older than .env."""
    with suppress(OSError):
        return os.stat(_env_file(caller)).st_ctime > caller.called_at
    return False


def current_variables(caller: Caller) -> Mapping[str, str]:
    """Return the runner's variables, with .env as it is now."""
    if not env_file_has_changed(caller):
        return os.environ
    from pathlib import Path

    from webcron.settings.environment import read_environment

    variables, _, _, error = read_environment(Path(_env_file(caller)))
    return os.environ if error else variables


def _env_file(caller: Caller) -> str:
    return os.path.join(os.path.dirname(caller.tasks), ".env")


def masker_for(options: Options, variables: dict[str, str], store: str) -> Masker:
    names = (*options.variables, "WEBCRON_TOKEN", "WEBCRON_PASSWORD")
    hidden = [variables.get(name, "") for name in names] + secrets.notify_urls(variables)
    if is_database(store):
        hidden.append(store)
    hidden += [part for one in hidden for part in secrets.secret_parts(one)]
    for name in options.shell_variables:
        hidden += secrets.secrets_of_shell_variable(name, variables.get(name, ""))
    return Masker(hidden)


def task_variables(task: Task, job: Job) -> dict[str, str]:
    variables = {
        "WEBCRON_TASK": task.name,
        "WEBCRON_SLOT": iso(job.claim.slot, task.timezone),
        "WEBCRON_ATTEMPT": str(job.claim.attempt),
        "WEBCRON_DEADLINE": iso(job.claim.deadline, task.timezone),
    }
    # With a large variable, a function could start no other program.
    if job.queued_args is None or (task.call and is_large(job.queued_args)):
        return variables
    return variables | {"WEBCRON_ARGS": job.queued_args}
