"""The backend for Django's Tasks. `make newest` runs this on Django 6, beside the backport."""

import json
import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import django
import pytest

from tests.support.harness import snippet, wait_until
from tests.support.webhooks import bodies, hook

TASKS = """
    import asyncio, time
    from django.db import connection
    from django.dispatch import receiver
    from django.tasks import signals, task

    def note(signal, task_result, **_):
        name = next(name for name, one in vars(signals).items() if one is signal)[5:]
        with open(f"signals-{task_result.id}", "a") as file:
            print(name, task_result.status, file=file)

    receiver([signals.task_enqueued, signals.task_started, signals.task_finished])(note)

    @task
    def add(a, b=0):
        return a + b

    @task(takes_context=True, queue_name="mail")
    def flaky(context):
        assert context.attempt == 2, "not yet"
        return [context.task_result.id, len(context.task_result.errors)]

    @task
    async def later():
        await asyncio.sleep(0)
        return "async"

    @task(queue_name="short")
    def evaluate(text):
        return eval(text)

    @task
    def connect():
        was_open = connection.connection is not None
        connection.ensure_connection()
        return was_open

    def plain():
        open("ran", "w").close()
"""
PRELUDE = """
import asyncio, time, webcron
from datetime import timedelta
from django.db import transaction
from django.tasks import exceptions
from django.utils import timezone
from mysite.tasks import *

def finished(result):
    deadline = time.monotonic() + 60
    while not result.is_finished and time.monotonic() < deadline:
        time.sleep(0.05)
        result.refresh()
    return result

def raises(kind, function, *args):
    try:
        function(*args)
    except kind:
        return True
"""


class Project:
    def __init__(self, site, package):
        self.site, self.package = site, package
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        commands = snippet("django.md", "start").replace("webcron init", "python -m webcron init")
        subprocess.run(
            ["sh", "-ec", commands], cwd=site.folder, env=os.environ | {"PATH": path}, check=True
        )
        self.append("mysite/settings.py", snippet("django.md", "settings.py"))
        if django.VERSION < (6, 1):
            self.append("mysite/settings.py", snippet("django.md", "console"))
        if package == "django_tasks":
            self.append("mysite/settings.py", "INSTALLED_APPS += ['django_tasks']")
        else:
            self.append("mysite/settings.py", snippet("django.md", "checks"))

    def write(self, name, text):
        self.site.write(name, text.replace("django.tasks", self.package))

    def append(self, name, text):
        self.write(name, f"{(self.site.folder / name).read_text()}\n{text}\n")

    def add_tasks(self, *tasks, **top):
        file = json.loads(self.site.path.read_text())
        self.site.tasks(*file.pop("tasks"), *tasks, **file, **top)

    def manage(self, *arguments, code=0):
        environment = os.environ | {"WEBCRON_TESTING": "auto"}
        command = [sys.executable, "manage.py", *arguments]
        done = subprocess.run(
            command, cwd=self.site.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def run(self, code):
        self.write("script.py", PRELUDE + textwrap.dedent(code))
        self.manage("shell", "-c", "import script")


@pytest.fixture(params=list(filter(find_spec, ["django_tasks", "django.tasks"])))
def project(request, site):
    return Project(site, request.param)


@pytest.mark.slow
def test_the_manuals_page(project, site):
    for name in ("tasks.py", "urls.py", "tests.py"):
        project.write(f"mysite/{name}", snippet("django.md", name))
    project.append("mysite/wsgi.py", snippet("django.md", "wsgi.py"))
    assert "no issues" in project.manage("check") and "Ran 1 test" in project.manage("test")
    assert not site.state_file.parent.exists()
    project.add_tasks(json.loads(snippet("django.md", "periodic")))
    server = site.gunicorn(app="mysite.wsgi:application")
    assert server.get("/sign-up").ok and server.get("/webcron/login").ok
    wait_until(lambda: site.history("django"))
    history = site.cli("history", "django").stdout
    assert "Subject: Welcome" in history and "mysite.tasks.welcome" in history
    assert "Subject: Welcome" in site.cli("run", "greet").stdout


@pytest.mark.slow
def test_the_whole_api(project, site, web):
    project.write("mysite/tasks.py", TASKS)
    project.append("mysite/settings.py", "TASKS['default']['QUEUES'] = []")
    queue = json.loads(snippet("django.md", "queue")) | {"retry_delay": 0}
    project.add_tasks(
        queue,
        queue | {"name": "django-short", "timeout": 5, "retries": 0, "lane": "b"},
        notify=hook(web),
    )
    project.run(
        """
        one, retried, awaited = add.enqueue(1, b=2), flaky.enqueue(), asyncio.run(later.aenqueue())
        connections = [connect.enqueue() for _ in range(3)]
        assert one.status == "READY" and finished(one).return_value == 3 and one.attempts == 1
        assert one.enqueued_at <= one.started_at <= one.finished_at and one.kwargs == {"b": 2}
        sent = sorted(open(f"signals-{one.id}").read().splitlines())
        assert sent == ["enqueued READY", "finished SUCCESSFUL", "started RUNNING"]
        assert finished(retried).return_value == [retried.id, 1] and retried.attempts == 2
        assert retried.errors[0].exception_class is AssertionError
        assert "not yet" in retried.errors[0].traceback
        assert asyncio.run(later.aget_result(finished(awaited).id)).return_value == "async"
        assert [finished(result).return_value for result in connections] == [False] * 3
        assert raises(exceptions.TaskResultDoesNotExist, add.get_result, "absent")
        assert raises(exceptions.TaskResultMismatch, later.get_result, one.id)

        when = timezone.now().replace(microsecond=0) + timedelta(days=1)
        deferred = add.get_result(add.using(run_after=when, priority=5).enqueue(1).id)
        assert (deferred.task.run_after, deferred.task.priority) == (when, 5)
        assert webcron.cancel(deferred.id) and finished(deferred).status == "FAILED"

        kinds = {"1/0": "ZeroDivisionError", "object()": "GiveUp", "'x' * 20000": "GiveUp"}
        kinds |= {"__import__('sys').exit()": "RuntimeError", "time.sleep(99)": "TimeoutError"}
        for text, kind in kinds.items():
            result = finished(evaluate.enqueue(text))
            assert result.status == "FAILED" and result.errors[0].exception_class.__name__ == kind

        transaction.set_autocommit(False)
        assert raises(transaction.TransactionManagementError, add.enqueue, 4)
        transaction.set_autocommit(True)
        with transaction.atomic():
            transaction.on_commit(lambda: committed.refresh())
            committed = add.enqueue(5)
            committed.refresh()
            assert webcron.get_result(committed.id) is None
            assert raises(ValueError, add.enqueue, "x" * 20000)
            with transaction.atomic():
                dropped = add.enqueue(6)
                transaction.set_rollback(True)
        assert finished(committed).return_value == 5 and webcron.get_result(dropped.id) is None
        assert raises(Exception, dropped.refresh)

        forged = webcron.get_result(one.id).args | {"function": "mysite.tasks.plain"}
        key = webcron.enqueue("django", forged)
        while not (result := webcron.get_result(key)).finished:
            time.sleep(0.05)
        assert "not a function with @task" in result.error
        """
    )
    assert not (site.folder / "ran").exists()
    wait_until(lambda: "mysite.tasks.evaluate" in str(bodies(web)))


@pytest.mark.slow
def test_check_says_what_is_missing_and_init_adds_it(project, site):
    project.write("mysite/tasks.py", snippet("django.md", "tasks.py"))
    project.write("mysite/urls.py", snippet("django.md", "urls.py"))
    site.path.write_text('{"tasks": [\n  // mine\n]}')
    said = project.manage("check", code=1)
    assert 'has no "app"' in said and 'has no task "django"' in said
    site.cli("init")
    assert "// mine" in site.path.read_text() and "no issues" in project.manage("check")
    site.path.unlink()
    assert "is missing" in project.manage("check", code=1)
