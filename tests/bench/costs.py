"""What hits and runs cost. Each part yields rows of the table."""

import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from operator import sub
from pathlib import Path

from tests.bench.tools import (
    alternate,
    bare_start,
    cpu_for_requests,
    kilobytes,
    ratio,
    timed,
    waiting_tasks,
    wordpress,
    wrk,
)
from tests.support.harness import TOKEN, children_of, task, wait_until
from tests.support.servers import Postgres

APPS = """
    import flask, webcron

    def bare():
        app = flask.Flask("bare")
        app.add_url_rule("/", "empty", lambda: "")
        return app

    def floor(environ, start_response):
        start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", "2")])
        return [b"{}"]

    def wrapped():
        app = bare()
        app.wsgi_app = webcron.WebcronMiddleware(app.wsgi_app)
        return app

    def all_in_one():
        apps = {"bare": bare(), "wrapped": wrapped(), "tick": webcron.create_app()}
        apps |= {"floor": floor, "control": floor}
        return lambda environ, start_response: apps[environ["HTTP_X_APP"]](environ, start_response)
"""
JOBS = """
    import time

    def empty(): pass
    def first_line(): print(time.time())
"""
TICK = f"/tick?token={TOKEN}"


def serve(site, app="webcron:create_app()", workers=2):
    site.write("apps.py", APPS)
    site.write("jobs.py", JOBS)
    server = site.gunicorn("--threads=8", app=app, workers=workers)
    server.get("/")
    return server


def get(server, path):
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", path)
        assert connection.getresponse().status == 200


def idle_cpu(new_site, count=1000):
    site = new_site()
    site.tasks(*waiting_tasks(count))
    site.tick()
    site.write("apps.py", APPS)
    server = site.gunicorn(app="apps:all_in_one()")
    [worker] = wait_until(lambda: children_of(server.process.pid))
    paths = {"floor": TICK, "tick": TICK, "control": TICK, "bare": "/", "wrapped": "/"}
    took = cpu_for_requests(server.port, worker, rounds=501, turns=5, linger=0, **paths)
    for label, ours, theirs in (
        ("WSGI function that does nothing / itself", "control", "floor"),
        ("idle hit / WSGI function that does nothing", "tick", "floor"),
        ("under the middleware / empty Flask route", "wrapped", "bare"),
    ):
        yield f"requests a CPU second: {label}", ratio(took[theirs], took[ours])


def idle_hits(new_site, count=1000):
    site = new_site()
    site.tasks(*waiting_tasks(count))
    site.tick()
    apps = {"bare": "apps:bare()", "wrapped": "apps:wrapped()", "floor": "apps:floor"}
    urls = {name: serve(site, app).url for name, app in apps.items()}
    urls["floor"] += TICK  # gunicorn has the same request to parse.
    urls["tick"] = serve(site).url + TICK
    rate = alternate(11, **{name: lambda url=url: wrk(url)[0] for name, url in urls.items()})
    for label, ours, theirs in (
        ("idle hit / WSGI function that does nothing", "tick", "floor"),
        ("idle hit / empty Flask route", "tick", "bare"),
        ("under the middleware / empty Flask route", "wrapped", "bare"),
    ):
        yield f"requests a second: {label}", ratio(rate[ours], rate[theirs])
    with wordpress(site.folder.parent / "wp", count) as url:
        rate = alternate(7, wp=lambda: wrk(url, 2)[0], tick=lambda: wrk(urls["tick"])[0])
    yield "requests a second: idle hit / WP-Cron", ratio(rate["tick"], rate["wp"])


def start_with(module):
    code = f"import gc, os; gc.disable(); import {module}; os._exit(0)"
    return timed(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def starting_a_pass(new_site, count=1000):
    site = new_site()
    jobs = task("function", call="jobs:first_line"), task("command", command=["date", "+%s.%N"])
    site.tasks(*jobs, *waiting_tasks(count - 2))
    monitor, page = serve(site, workers=1), serve(site, "apps:wrapped()", workers=1)
    monitor.tick()

    def when_due(name, server, path, measure):
        """The worker has seen the state before the task falls due, as it has between passes."""
        site.wait_for_runners()
        site.set_position(name, reschedule_at=(due := round(time.time() + 0.2, 3)))
        wait_until(lambda: get(server, path) or time.time() > due - 0.1)
        time.sleep(max(0, due + 0.01 - time.time()))
        return measure()

    def to_first_line(name):
        sent = time.time()
        get(monitor, TICK)
        return float(site.history(name)[0].output) - sent

    def other_visitor():
        site.wait_for_runners()
        get(page, "/")
        time.sleep(0.1)
        return timed(lambda: get(page, "/"))

    took = alternate(
        21,
        function=lambda: when_due("function", monitor, TICK, lambda: to_first_line("function")),
        command=lambda: when_due("command", monitor, TICK, lambda: to_first_line("command")),
        starter=lambda: when_due("function", page, "/", lambda: timed(lambda: get(page, "/"))),
        other=other_visitor,
        bare=bare_start,
        modules=partial(start_with, "webcron.runner.main, webcron.attempt.call"),
    )
    for label, name in (
        ("from a hit to its function's first line", "function"),
        ("from a hit to its command's first line", "command"),
        ("starting Python with the runner's modules", "modules"),
    ):
        yield f"{label} / bare start", ratio(took[name], took["bare"])
    extra = ratio(map(sub, took["starter"], took["other"]), took["bare"])
    yield "extra wait of the visitor who starts a pass / bare start", extra


def one_run(site, count):
    """The time from one task's start to the next one's, in a pass of all tasks."""
    site.write("jobs.py", JOBS)
    site.tasks(*(task(f"t{number}", call="jobs:empty") for number in range(count)), budget=600)
    site.make_due(*site.status().tasks if site.status().requests.last_hit else ())
    assert len(site.outcomes()) == count
    starts = [record.last_run.started for record in site.status().tasks.values()]
    return (max(starts) - min(starts)) / (count - 1)


def site_on(store, new_site, postgres):
    site = new_site()
    if store == "PostgreSQL":
        site.set(WEBCRON_STORE=postgres.new_database())
    return site


def one_run_cost(new_site):
    with Postgres(fsync=True) as postgres:
        for store in ("folder", "PostgreSQL"):
            site = site_on(store, new_site, postgres)
            took = alternate(31, run=partial(one_run, site, 30), bare=bare_start)
            yield f"one run / bare start, {store}", ratio(took["run"], took["bare"])


def memory(new_site):
    site = new_site()
    peak = "; grep VmHWM /proc/$PPID/status"
    quiet, flood = "echo" + peak, "head -c 300000000 /dev/zero" + peak
    # Recording the first attempt loads hashlib, whose 4 MB must not count as the output's.
    first = task("first", command="true")
    measured = task("quiet", command=quiet), task("flood", command=flood)
    site.tasks(first, *measured, *waiting_tasks(997))
    server = serve(site, workers=1)
    server.tick()
    quiet, flood = (kilobytes(site.history(name)[0].output, "VmHWM") for name in ("quiet", "flood"))
    yield "runner's peak memory after 300 MB of output / before", flood / quiet
    status = Path(f"/proc/{children_of(server.process.pid)[0]}/status")
    wrk(server.url + TICK)
    before, hits = kilobytes(status.read_text(), "VmRSS"), 0
    while hits < 100_000:
        hits += wrk(server.url + TICK, 3)[1]
    yield (
        "worker's memory after 100,000 hits / before",
        kilobytes(status.read_text(), "VmRSS") / before,
    )
    yield "processes of ours between passes, besides the workers", len(site.processes())
