"""A folder with a tasks file, and the real processes that work on it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests
from msgspec.structs import replace

from tests.support.command_line import run_webcron
from webcron.dispatch.dispatcher import Dispatcher
from webcron.manage.status import Status
from webcron.settings import Settings
from webcron.store import is_database, open_store
from webcron.store.machine_folder import local_path
from webcron.store.state import StateStore, update_state
from webcron.store.user_state import UserState

REPO = Path(__file__).parents[2]
DATA = REPO / "tests" / "data"
TOKEN = "token-for-the-tests-only"
PASSWORD = "password for the tests"
LONG_AGO = "2020-01-01"
EXCLUSIVE_COMMAND = """mkdir busy || echo overlap >> ran
echo $WEBCRON_TASK $WEBCRON_SLOT >> ran; sleep 0.02; rmdir busy"""

may_need_programs = True  # conftest.py sets it for each test.


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s in vain"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(name, *folders):
    """The path of a program that a fresh machine may lack."""
    assert may_need_programs, f"A test that needs {name} must have @pytest.mark.slow."
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def process_table(*pids):
    """The state and the parent of these processes, or of all, by id."""
    if not Path("/proc/self/stat").exists():
        pytest.skip("needs Linux's /proc")
    table = {}
    for pid in pids or filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
            table[int(pid)] = state, int(parent)
    return table


def alive(pid):
    return process_table(pid).get(pid, "Z")[0] != "Z"


def parent_of(pid):
    return process_table(pid).get(pid, (None, None))[1]


def children_of(pid):
    return [child for child, (_, parent) in process_table().items() if parent == pid]


def send(number, *pids):
    # An orphan's parent is init, and a test that counts parents wrongly would signal that.
    others = {0, 1, os.getpid(), os.getppid()}
    assert not others.intersection(pids), f"{pids} are not all processes that a test started"
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def task(name, **keys):
    """A task that is due at the first hit and not again, unless `keys` say otherwise."""
    if not keys.keys() & {"every", "daily", "cron", "once", "after", "on_demand"}:
        keys["every"] = "1h"
    if not keys.keys() & {"command", "url", "call"}:
        keys["command"] = "echo $WEBCRON_TASK >> ran"
    return {"name": name, **keys}


def blocking_task(name, **keys):
    """A task that writes its process id, and then runs until the file `go` exists."""
    command = "echo $$ >> pid; until [ -e go ]; do echo waiting; sleep 0.05; done"
    return task(name, command=command, **{"timeout": "60s", **keys})


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    def tick(self, **query):
        return self.get("/tick", params={"token": TOKEN, "wait": 25, **query})

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()


class Site:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "tasks.json"
        self.state_file = folder / ".webcron" / "state.json"
        self.servers, self.variables = [], {}
        folder.mkdir(parents=True, exist_ok=True)
        # Runners and tasks inherit SITE, which tells them from all other processes.
        self.set(WEBCRON_TOKEN=TOKEN, WEBCRON_PASSWORD=PASSWORD, SITE=folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.stop()
        send(signal.SIGKILL, *self.processes())
        if is_database(location := self.settings.store):
            shutil.rmtree(local_path(location), ignore_errors=True)

    def set(self, **variables):
        self.variables |= variables
        lines = [f"{name}='{value}'\n" for name, value in self.variables.items() if value]
        (self.folder / ".env").write_text("".join(lines))

    def tasks(self, *tasks, **top):
        self.path.write_text(json.dumps({**top, "tasks": tasks}))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def lines(self, name="ran"):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def task_pid(self):
        return int(wait_until(lambda: self.lines("pid"))[-1])

    def processes(self):
        """The runners, watchdogs and tasks of this site."""
        found, variable = [], f"SITE={self.folder}".encode()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as environ:
                if variable in environ.read().split(b"\0"):
                    found.append(int(pid))
        return found

    def wakers(self):
        def is_waker(pid):
            with suppress(OSError):
                return b"dispatch.waker" in Path(f"/proc/{pid}/cmdline").read_bytes()

        return [pid for pid in self.processes() if is_waker(pid) and not is_waker(parent_of(pid))]

    def wait_for_runners(self):
        wait_until(lambda: not self.processes())

    @property
    def settings(self):
        return Settings(self.path)

    def store(self):
        return open_store(self.settings.store)

    def status(self):
        return Status(self.settings)

    def tick(self, wait=None):
        """A hit from a new worker. With no `wait`, it returns when the runner has ended."""
        return Dispatcher(self.settings).hit("cli", wait)

    def outcomes(self):
        reply = self.tick()
        assert reply.error is None
        return [(run.task, run.outcome) for run in reply.runs]

    def history(self, name=None):
        with self.store() as store:
            state = StateStore(store).state
            entries = [replace(e, task=state.name_for_id(e.task)) for e in store.history()]
        return [entry for entry in entries if name in (None, entry.task)]

    def run_one(self, **keys):
        self.tasks(task("one", **keys))
        assert len(self.outcomes()) == 1
        return self.history("one")[0]

    def run_each(self, rows):
        """Runs a task for each dict of keys, all in one pass. Returns their history, in order."""
        tasks = [task(f"row {number}", **keys) for number, keys in enumerate(rows)]
        self.tasks(*tasks, budget=120)
        outcomes = self.outcomes()
        entries = sorted(self.history(), key=lambda entry: int(entry.task.split()[1]))
        assert [entry.task for entry in entries] == [one["name"] for one in tasks]
        assert outcomes == [(entry.task, entry.outcome) for entry in entries]
        return entries

    def update_state(self, edit):
        with self.store() as store:
            update_state(store, edit)

    def set_position(self, name, **fields):
        """Stands in for the passing of time."""
        self.update_state(lambda s: s.tasks.update({name: s.tasks[name].with_position(**fields)}))

    def user_state(self, name):
        """A task's `run.state`, or `run.shared` for None."""
        with self.store() as store:
            state = StateStore(store).state
            return json.loads(
                UserState(store, state.meta.store_id).read(name and state.tasks[name].id)
            )

    def make_due(self, *names):
        def edit(state):
            for name in names:
                state.tasks[name] = state.tasks[name].with_position(reschedule_at=now)

        now = round(time.time() - 0.001, 3)
        self.update_state(edit)

    def make_alerts_due(self):
        self.update_state(lambda s: setattr(s, "alerts", [replace(a, try_at=0) for a in s.alerts]))

    def cli(self, *arguments, code=0, **options):
        done = run_webcron(self.folder, [*map(str, arguments)], **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *arguments, code=0):
        return json.loads(self.cli(*arguments, "--json", code=code).stdout)

    def start(self, command, port, **options):
        log = self.folder.with_name(f"server-{port}.log")
        with log.open("ab") as output:
            options = {"cwd": self.folder, "stdout": output, "stderr": output, **options}
            process = subprocess.Popen(command, start_new_session=True, **options)
        self.servers.append(server := Server(process, port, log))
        wait_until(lambda: listens(port) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return server

    def gunicorn(self, *arguments, app="webcron:create_app()", workers=1, **options):
        port = free_port()
        command = [sys.executable, "-m", "gunicorn", "-c", "python:webcron.web.gunicorn_config"]
        command += ["-b", f"127.0.0.1:{port}", "-w", str(workers), "--graceful-timeout=1"]
        return self.start([*command, *arguments, app], port, **options)


def snippet(page, label):
    """The code block of a docs page that has this label after its language."""
    text = (REPO / "docs" / page).read_text()
    return re.search(rf"^```\w+ {re.escape(label)}\n(.*?)^```", text, re.M | re.S)[1]
