"""The backend for Django's Tasks. `make newest` runs this on Django 6, beside the backport."""

import json
import os
import subprocess
import sys
import textwrap
import time
from importlib.util import find_spec
from pathlib import Path

import django
import pytest

from tests.support.harness import snippet, wait_until
from tests.support.webhooks import bodies, hook
from webcron import get_result

TASKS = """
    import asyncio, os, time
    from django.conf import settings
    from django.db import connection
    from django.dispatch import receiver
    from django.tasks import signals, task
    from django.utils import timezone, translation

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

    @task
    def settings_module():
        return settings.SETTINGS_MODULE

    @task
    def activate():
        found = [os.getpid(), translation.get_language(), timezone.get_current_timezone_name()]
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        return found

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

    def write_sample_tasks(self):
        self.write("mysite/tasks.py", TASKS)
        self.append("mysite/settings.py", "TASKS['default']['QUEUES'] = []")

    def log_to_file(self):
        logging = {"version": 1, "loggers": {self.package: {"handlers": ["file"]}}}
        logging["handlers"] = {"file": {"class": "logging.FileHandler", "filename": "log"}}
        self.append("mysite/settings.py", f"LOGGING = {logging}")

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
    project.write_sample_tasks()
    queue = json.loads(snippet("django.md", "queue")) | {"retry_delay": 0}
    project.add_tasks(
        queue,
        queue | {"name": "django-short", "timeout": 10, "retries": 0, "lane": "b"},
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

        kinds = {"1/0": "ZeroDivisionError", "lambda: 1": "TypeError", "'x' * 2**20": "ValueError"}
        kinds |= {"__import__('sys').exit()": "SystemExit", "time.sleep(99)": "TimeoutError"}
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
            assert raises(ValueError, add.enqueue, "x" * 2**20)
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


def use_two_settings_modules(project):
    """manage.py defaults to the local ones, and wsgi.py to production's."""
    for name, file in {"local": "manage.py", "production": "mysite/wsgi.py"}.items():
        project.write(f"mysite/{name}.py", "from mysite.settings import *")
        text = (project.site.folder / file).read_text()
        project.write(file, text.replace("mysite.settings", f"mysite.{name}"))
    # Celery's setup is such a file, and runs before any other of the package.
    project.write("mysite/__init__.py", "import os\nFIRST = os.getenv('DJANGO_SETTINGS_MODULE')")


QUEUING_VIEW = """
    from datetime import timedelta
    from django.http import HttpResponse
    from django.urls import path
    from django.utils import timezone
    from mysite import tasks

    def queue(request, name, seconds):
        later = timezone.now() + timedelta(seconds=seconds)
        return HttpResponse(getattr(tasks, name).using(run_after=later).enqueue().id)

    urlpatterns = [path("<name>/<int:seconds>", queue)]
"""


def ended(site, key):
    wait_until(lambda: get_result(key, tasks=site.path).finished)
    return get_result(key, tasks=site.path)


@pytest.mark.slow
def test_a_task_runs_under_the_settings_that_queued_it(project, site):
    use_two_settings_modules(project)
    project.write("mysite/urls.py", QUEUING_VIEW)
    project.write_sample_tasks()
    server = site.gunicorn(app="mysite.wsgi:application")  # With no middleware, it makes no hit.

    def falls_due():
        key = server.get("/settings_module/1").text
        wait_until(lambda: get_result(key, tasks=site.path).due.timestamp() < time.time())
        return key

    key = falls_due()
    project.run(
        """
        assert finished(settings_module.enqueue()).return_value == "mysite.local"
        first = evaluate.enqueue("__import__('mysite').FIRST")
        assert finished(first).return_value == "mysite.local"
        """
    )
    assert ended(site, key).value == "mysite.production"

    site.wait_for_runners()
    key = falls_due()
    site.cli("tick", env=os.environ | {"DJANGO_SETTINGS_MODULE": "mysite.local"})
    assert ended(site, key).value == "mysite.production"

    wsgi = (site.folder / "mysite/wsgi.py").read_text()
    project.write("mysite/wsgi.py", wsgi.replace("os.environ.setdefault", "os.environ.__setitem__"))
    project.run(
        """
        error = finished(settings_module.enqueue()).errors[0].traceback
        assert "mysite.local" in error and "mysite.production" in error, error
        """
    )

    project.write("mysite/wsgi.py", wsgi.replace("mysite.production", "mysite.local"))
    key = falls_due()
    (site.folder / "mysite/production.py").unlink()
    site.tick()
    assert "mysite.production" in (error := ended(site, key).error) and "mysite.local" in error


@pytest.mark.slow
def test_a_deploy_during_a_task(project, site):
    old = """
        import os, time
        from django.tasks import task

        @task
        def hold():
            open("ran", "w").write("holding")
            while not os.path.exists("go"):
                time.sleep(0.02)

        @task
        def changed():
            return "old"

        @task
        def before():
            pass
    """
    project.write("mysite/urls.py", QUEUING_VIEW)
    project.write("mysite/tasks.py", old)
    project.log_to_file()
    server = site.gunicorn(app="mysite.wsgi:application")
    server.get("/hold/0")
    wait_until(site.lines)
    project.write("mysite/tasks.py", old.replace('"old"', '"newer"').replace("before", "after"))
    restarted = site.gunicorn(app="mysite.wsgi:application")
    keys = [restarted.get(f"/{name}/0").text for name in ("after", "changed")]
    renamed = server.get("/before/0").text
    site.write("go", "")
    results = [ended(site, key) for key in [*keys, renamed]]
    assert [one.state for one in results] == ["done", "done", "failed"]
    assert results[1].value == "newer"
    assert f"Task id={renamed} path=mysite.tasks.before state=FAILED" in site.lines("log")
    project.run(f"assert raises(exceptions.TaskResultDoesNotExist, after.get_result, {renamed!r})")


@pytest.mark.slow
def test_values_are_exact_and_each_run_starts_clean(project, site):
    project.write_sample_tasks()
    site.set(SITE_URL="https://shop.example.org")
    project.add_tasks({"name": "sitemap", "on_demand": True, "url": "${SITE_URL}/s"})
    project.run(
        """
        for text in ("https://shop.example.org/media/report.pdf", "<p>é</p>" * 2500, "x" * 10**6):
            result = finished(add.enqueue(text, ""))
            assert result.return_value == text == add.get_result(result.id).args[0]

        with transaction.atomic():
            results = [activate.enqueue() for _ in range(4)]
        pids, *found = zip(*(finished(result).return_value for result in results))
        assert len(set(pids)) < 4 and found == [("en-us",) * 4, ("UTC",) * 4], (pids, found)
        """
    )


@pytest.mark.slow
def test_autocommit_off(project):
    project.write_sample_tasks()
    project.append(
        "mysite/settings.py", "DATABASES['manual'] = DATABASES['default'] | {'AUTOCOMMIT': False}"
    )
    project.run(
        """
        with transaction.atomic("manual"):
            assert raises(transaction.TransactionManagementError, add.enqueue, 1)
        transaction.commit("manual")
        assert finished(add.enqueue(2)).return_value == 2
        with transaction.atomic():
            result = add.enqueue(3)
            assert webcron.get_result(result.id) is None
        assert finished(result).return_value == 3
        """
    )


@pytest.mark.slow
def test_a_subclass_chooses_its_task_class(project):
    backend = """
        from django.tasks.base import Task
        from webcron.django import WebcronBackend

        class Doubling(Task):
            def call(self, *args):
                return 2 * self.func(*args)

        class Backend(WebcronBackend):
            task_class = Doubling
    """
    project.write("mysite/backend.py", backend)
    project.write_sample_tasks()
    project.append("mysite/settings.py", "TASKS['default']['BACKEND'] = 'mysite.backend.Backend'")
    project.run("assert finished(add.enqueue(1, 2)).return_value == 6")


@pytest.mark.slow
def test_a_project_that_is_served_from_the_folder_above(project, site):
    project.write("mysite/urls.py", QUEUING_VIEW)
    project.write_sample_tasks()
    project.append("mysite/wsgi.py", snippet("django.md", "wsgi.py"))
    server = site.gunicorn(
        f"--pythonpath={site.folder}", app="mysite.wsgi:application", cwd=site.folder.parent
    )
    key = server.get("/settings_module/1").text
    wait_until(lambda: [server.get("/"), get_result(key, tasks=site.path).value][1])


@pytest.mark.slow
@pytest.mark.parametrize("project", ["django_tasks"], indirect=True)
@pytest.mark.parametrize("version", ["0.7.0", "0.11.0"])
def test_an_old_backport_is_refused(project, version):
    project.write("mysite/urls.py", "from mysite.tasks import *")
    project.write_sample_tasks()
    site_package = f"django_tasks-{version}.dist-info/METADATA"
    project.site.write(site_package, f"Name: django-tasks\nVersion: {version}\n")
    assert f"needs django-tasks 0.12 or later, but {version} is" in project.manage("check", code=1)


@pytest.mark.slow
def test_init_gives_a_new_file_the_projects_time_zone(project, site):
    project.append("mysite/settings.py", "TIME_ZONE = 'Asia/' + 'Jakarta'")
    assert '"timezone": "Asia/Jakarta"' in site.cli("init").stdout  # Present tasks are not moved.
    assert "timezone" not in site.path.read_text()
    site.path.unlink()
    site.cli("init")
    assert json.loads(site.path.read_text())["timezone"] == "Asia/Jakarta"


@pytest.mark.slow
def test_a_task_that_times_out_cleans_up_and_is_logged(project, site):
    tasks = """
        import asyncio, time
        from asgiref.sync import sync_to_async
        from django.dispatch import receiver
        from django.tasks import signals, task

        def note(text):
            with open("ran", "a") as file:
                print(text, file=file)

        @receiver(signals.task_finished)
        def finished_with(task_result, **_):
            note(f"{task_result.task.name} {task_result.errors[-1].exception_class_path}")

        @task
        def hangs():
            try:
                time.sleep(99)
            except BaseException:  # That doesn't make it a success.
                note("hangs cleaned up")

        @task(queue_name="other")
        async def waits():
            try:
                await asyncio.sleep(99)
            finally:
                await sync_to_async(note)("waits cleaned up")  # As the ORM's async methods do.

        @task(queue_name="third")
        async def blocks():
            time.sleep(99)
    """
    project.write("mysite/tasks.py", tasks)
    project.log_to_file()
    project.append("mysite/settings.py", "TASKS['default']['QUEUES'] = []")
    queue = json.loads(snippet("django.md", "queue")) | {"timeout": 10, "retries": 0}
    project.add_tasks(
        *(queue | {"name": f"django-{n}", "lane": n} for n in ("default", "other", "third"))
    )
    project.run(
        """
        for result in map(finished, [hangs.enqueue(), waits.enqueue(), blocks.enqueue()]):
            assert result.errors[0].exception_class is TimeoutError
            assert "sleep(99)" in result.errors[0].traceback, result.errors[0].traceback
        """
    )
    events = ("builtins.TimeoutError", "cleaned up")
    cleaned_up = [f"{name} {event}" for name in ("hangs", "waits") for event in events]
    assert sorted(site.lines()) == ["blocks builtins.TimeoutError", *cleaned_up]
    log = "\n".join(site.lines("log"))
    assert log.count("TimeoutError: it reached") == 3
    assert "time.sleep(99)" in log and "asyncio.sleep(99)" in log
