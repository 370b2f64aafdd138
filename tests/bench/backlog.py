"""A Django project's backlog, beside django-tasks-db's worker and Huey's consumer."""

import os
import subprocess
import sys
import time
from functools import partial

from tests.bench.tools import alternate, ratio
from tests.support.harness import wait_until
from tests.support.servers import Postgres

RUNS = 300
SETTINGS = """
import os
INSTALLED_APPS += ["django_tasks", "django_tasks_db", "huey.contrib.djhuey", "mysite"]
TASKS = {"default": {"BACKEND": os.environ.get("BACKEND", "webcron.django.WebcronBackend")}}
HUEY = {"huey_class": "huey.SqliteHuey", "filename": "huey.db", "fsync": True, "immediate": False}
DEBUG = False
ALLOWED_HOSTS = ["*"]
"""
TASKS = """
    from django.contrib.auth.models import User
    from django_tasks import task
    from huey.contrib.djhuey import db_task

    def work():
        User.objects.count()
        with open("ran", "a") as file:
            file.write("\\n")

    @task
    def job(): work()

    @db_task()
    def huey_job(): work()
"""


def project(site, store=None):
    site.set(WEBCRON_STORE=store, WEBCRON_BACKGROUND="off")
    subprocess.run(
        [sys.executable, "-m", "django", "startproject", "mysite", site.folder], check=True
    )
    with (site.folder / "mysite/settings.py").open("a") as settings:
        settings.write(SETTINGS)
    site.write("mysite/tasks.py", TASKS)
    site.cli("init")
    manage(site, "migrate").wait()
    return site


def manage(site, *arguments, backend="webcron.django.WebcronBackend"):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": site.folder}
    command = [sys.executable, "manage.py", *arguments]
    return subprocess.Popen(command, env=os.environ | {"BACKEND": backend}, **options)


def drain(site, enqueue, start, **options):
    """From the start of the command that works on the backlog to the last run."""
    site.write("ran", "")
    code = f"from mysite.tasks import *\nfor _ in range({RUNS}): {enqueue}()"
    assert manage(site, "shell", "-c", code, **options).wait() == 0
    began, process = time.perf_counter(), start()
    wait_until(lambda: (site.folder / "ran").stat().st_size == RUNS, 300)
    seconds = time.perf_counter() - began
    if "run_huey" in process.args:
        process.terminate()
    process.wait()
    return seconds


def django_backlog(new_site):
    def tick(site):
        command = [sys.executable, "-m", "webcron", "tick"]
        start = partial(subprocess.Popen, command, cwd=site.folder, stdout=subprocess.DEVNULL)
        return drain(site, "job.enqueue", start)

    with Postgres(fsync=True) as postgres:
        site, in_database = project(new_site()), project(new_site(), postgres.new_database())
        database = {"backend": "django_tasks_db.DatabaseBackend"}
        worker = partial(
            manage, site, "db_worker", "--batch", "--no-startup-delay", "--no-reload", **database
        )
        took = alternate(
            31,
            folder=partial(tick, site),
            PostgreSQL=partial(tick, in_database),
            worker=partial(drain, site, "job.enqueue", worker, **database),
            Huey=partial(drain, site, "huey_job", partial(manage, site, "run_huey")),
        )
    for name in ("folder", "PostgreSQL", "Huey"):
        yield f"{RUNS} Django tasks, {name} / django-tasks-db", ratio(took[name], took["worker"])
