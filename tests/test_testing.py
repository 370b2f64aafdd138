"""An app's own tests start nothing."""

import json
import os
import subprocess
import sys
import textwrap
from functools import partial

import pytest

import webcron
from tests.support.harness import snippet, task, wait_until
from tests.support.queues import job

APP = """
    import flask, webcron

    app = flask.Flask("shop")
    app.wsgi_app = webcron.WebcronMiddleware(app.wsgi_app)
    app.add_url_rule("/", "order", lambda: webcron.enqueue("job", {"order": 17}))
"""
TEST = """
    import unittest, webcron
    from concurrent.futures import ThreadPoolExecutor
    from shop import app

    webcron.enqueue("job")

    class Test(unittest.TestCase):
        def test_it(self):
            ThreadPoolExecutor().submit(app.test_client().get, "/").result()
            assert [run.args for run in webcron.testing.queued()] == [{}, {"order": 17}]
"""


@pytest.fixture
def in_test_run(monkeypatch):
    monkeypatch.delenv("WEBCRON_TESTING")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # They take long to import.
    yield
    webcron.testing.clear()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["-m pytest", "-m pytest -p xdist -n 1", "-m unittest"])
def test_under_a_test_runner_no_store_is_touched(site, in_test_run, command):
    site.tasks(job(), task("scheduled"))
    site.write("shop.py", APP)
    site.write("test_shop.py", TEST)
    subprocess.run([sys.executable, *command.split()], cwd=site.folder, check=True)
    assert not site.state_file.parent.exists() and not site.processes()


def test_a_live_app_that_imports_test_modules_is_live_also_if_a_test_starts_it(site, in_test_run):
    site.tasks(job())
    site.write("shop.py", "import unittest, pytest, django.test\n" + textwrap.dedent(APP))
    assert site.gunicorn(app="shop:app").get("/").ok
    assert wait_until(site.lines) == ['job {"order":17}']


def test_a_server_with_testing_on_has_a_problem_and_its_explicit_ticks_are_real(site, in_test_run):
    site.set(WEBCRON_TESTING="on")
    site.write("jobs.py", "import webcron\ndef job(): webcron.enqueue('job')")
    site.tasks(job(), task("scheduled", call="jobs:job"))
    reply = site.gunicorn().tick(strict=1)
    assert (
        reply.status_code == 503 and "WEBCRON_TESTING" in reply.text and site.lines() == ["job {}"]
    )


def test_calls_are_checked_and_runs_happen_in_this_process(site, in_test_run):
    site.write(
        "memory_jobs.py",
        """
        import os, webcron

        def job(run, order):
            if order == 1:
                webcron.enqueue("command", [order], tasks=os.environ["FILE"])
            return [os.getpid(), run.name, 10 // order]
        """,
    )
    site.tasks(job(call="memory_jobs:job", env={"FILE": str(site.path)}), job("command"))
    add, result = (partial(one, tasks=site.path) for one in (webcron.enqueue, webcron.get_result))
    with pytest.raises(ValueError, match="Did you mean"):
        add("jbo")
    for order, key, after in ((0, "a", 0), (1, "a", "1d"), (2, "b", 0), (3, "c", 0)):
        add("job", {"order": order}, key=key, after=after)
    assert webcron.cancel("c", tasks=site.path) and result("c").state == "cancelled"
    assert [(run.task, run.key) for run in webcron.testing.queued()] == [("job", "b"), ("job", "a")]
    assert [run.task for run in webcron.testing.run_queued()] == ["job", "job", "command"]
    assert result("a").value == [os.getpid(), "job", 10] and site.lines() == ["command [1]"]
    add("job", {"order": 0}, key="bad")
    with pytest.raises(ZeroDivisionError):
        webcron.testing.run_queued()
    assert result("bad").state == "failed" and not site.state_file.parent.exists()
    webcron.testing.clear()
    assert result("bad") is None


@pytest.mark.slow
def test_the_manuals_test_passes(site, in_test_run):
    for name, label in (("mails.py",) * 2, ("shop.py", "flask"), ("test_shop.py",) * 2):
        site.write(name, snippet("queue.md", label))
    site.tasks(json.loads(snippet("queue.md", "task")))
    subprocess.run([sys.executable, "-m", "pytest"], cwd=site.folder, check=True)
