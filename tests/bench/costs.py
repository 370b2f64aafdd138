"""What hits and runs cost. Each part yields rows of the table."""

import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from operator import sub
from pathlib import Path
from statistics import mean

from msgspec.structs import replace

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
from webcron.core.attempts import HistoryEntry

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
    import os, time

    def empty(): pass
    def count(run): run.state["n"] = run.state.get("n", 0) + 1
    def count_with_60_kb(run): count(run); run.state.setdefault("data", os.urandom(30_000).hex())
    def first_line(): print(time.time())
"""
FORK_AND_WRITES = """
import os, sys, time, webcron.runner.main, webcron.attempt.call

store = webcron.store.open_store(sys.argv[1])
store.write("claim", [b"0"])
sys.dont_write_bytecode, began = True, time.perf_counter()
for number in range(30):
    assert os.waitpid(os.fork() or __import__("jobs").empty() or os._exit(0), 0)[1] == 0
    for name in ("claim", "entry", "finish"):
        store.write(name, [b"%d" % number])
print((time.perf_counter() - began) / 30)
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


def fill_history(site):
    entry = HistoryEntry("", 0, 1, 0, 0, "ok", "", "x" * 8192, "tick")
    with site.store() as store:
        names = site.status().tasks
        store.replace_history(
            (n, replace(entry, task=name, slot=n)) for name in names for n in range(50)
        )


def idle_cpu(new_site, count=1000):
    site = new_site()
    site.tasks(*waiting_tasks(count))
    site.tick()
    site.write("apps.py", APPS)
    server = site.gunicorn(app="apps:all_in_one()")
    [worker] = wait_until(lambda: children_of(server.process.pid))
    paths = {"floor": TICK, "tick": TICK, "control": TICK, "bare": "/", "wrapped": "/"}
    took = cpu_for_requests(server.port, worker, rounds=1001, turns=5, linger=0, **paths)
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
    rate = alternate(21, **{name: lambda url=url: wrk(url)[0] for name, url in urls.items()})
    for label, ours, theirs in (
        ("idle hit / WSGI function that does nothing", "tick", "floor"),
        ("idle hit / empty Flask route", "tick", "bare"),
        ("under the middleware / empty Flask route", "wrapped", "bare"),
    ):
        yield f"requests a second: {label}", ratio(rate[ours], rate[theirs])
    with wordpress(site.folder.parent / "wp", count) as url:
        rate = alternate(7, wp=lambda: wrk(url, 2)[0], tick=lambda: wrk(urls["tick"], 2)[0])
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
        61,
        function=lambda: when_due("function", monitor, TICK, lambda: to_first_line("function")),
        command=lambda: when_due("command", monitor, TICK, lambda: to_first_line("command")),
        starter=lambda: when_due("function", page, "/", lambda: timed(lambda: get(page, "/"))),
        other=other_visitor,
        bare=bare_start,
        python=partial(start_with, "os"),
        msgspec=partial(start_with, "msgspec"),
        modules=partial(start_with, "webcron.runner.main, webcron.attempt.call"),
    )
    for label, name in (
        ("from a hit to its function's first line", "function"),
        ("from a hit to its command's first line", "command"),
        ("starting Python", "python"),
        ("starting Python with msgspec", "msgspec"),
        ("starting Python with the runner's modules", "modules"),
    ):
        yield f"{label} / bare start", ratio(took[name], took["bare"])
    extra = ratio(map(sub, took["starter"], took["other"]), took["bare"])
    yield "extra wait of the visitor who starts a pass / bare start", extra


def one_run(site, count, function="empty"):
    """The time from one task's start to the next one's, in a pass of all tasks."""
    site.write("jobs.py", JOBS)
    site.tasks(
        *(task(f"t{number}", call=f"jobs:{function}") for number in range(count)), budget=600
    )
    site.make_due(*site.status().tasks if site.status().requests.last_hit else ())
    assert len(site.outcomes()) == count
    starts = [record.last_run.started for record in site.status().tasks.values()]
    return (max(starts) - min(starts)) / (count - 1)


def fork_and_writes(site):
    """A run with no supervision, in a process with the runner's modules."""
    command = [sys.executable, "-c", FORK_AND_WRITES, site.settings.store]
    return float(subprocess.check_output(command, cwd=site.folder))


def site_on(store, new_site, postgres):
    site = new_site()
    if store == "PostgreSQL":
        site.set(WEBCRON_STORE=postgres.new_database())
    return site


def one_run_cost(new_site):
    with Postgres(fsync=True) as postgres:
        for store in ("folder", "PostgreSQL"):
            site = site_on(store, new_site, postgres)
            took = alternate(
                61,
                run=partial(one_run, site, 30),
                bare=bare_start,
                floor=partial(fork_and_writes, site),
            )
            yield f"one run / bare start, {store}", ratio(took["run"], took["bare"])
            yield (
                f"a forked call and three durable writes / bare start, {store}",
                ratio(took["floor"], took["bare"]),
            )


def long_pass(new_site):
    with Postgres(fsync=True) as postgres:
        for store in ("folder", "PostgreSQL"):
            small, large = (site_on(store, new_site, postgres) for _ in range(2))

            def short_passes(site=small):
                return mean(one_run(site, 30) for _ in range(4))

            took = alternate(
                13, before=short_passes, large=partial(one_run, large, 1000), after=short_passes
            )
            short = map(mean, zip(took["before"], took["after"], strict=True))
            yield f"one run in a pass of 1,000 / of 30, {store}", ratio(took["large"], short)


def full_history(new_site):
    little, full = new_site(), new_site()
    one_run(full, 200)
    fill_history(full)
    took = alternate(7, little=lambda: one_run(little, 200), full=lambda: one_run(full, 200))
    yield "one run with full history / with little", ratio(took["full"], took["little"])
    urls = serve(little).url + TICK, serve(full).url + TICK
    rate = alternate(11, little=lambda: wrk(urls[0])[0], full=lambda: wrk(urls[1])[0])
    yield (
        "requests a second: idle hit with full history / with little",
        ratio(rate["full"], rate["little"]),
    )


def saved_state(new_site):
    with Postgres(fsync=True) as postgres:
        for store in ("folder", "PostgreSQL"):
            none, large = (site_on(store, new_site, postgres) for _ in range(2))
            took = alternate(
                15,
                none=partial(one_run, none, 200),
                large=partial(one_run, large, 200, "count_with_60_kb"),
            )
            label = f"one run that changes 60 KB of run.state / one with none, {store}"
            yield label, ratio(took["large"], took["none"])


def backup_memory(new_site):
    site = new_site()
    site.tasks(*waiting_tasks(1000))
    site.tick()
    fill_history(site)
    report_peak = "atexit.register(lambda: print(open('/proc/self/status').read()))"
    code = f"import atexit, webcron.cli; {report_peak}; webcron.cli.main()"
    for command in ("backup", "restore"):
        arguments = [sys.executable, "-c", code, command, "backup.json"]
        status = subprocess.check_output(arguments, cwd=site.folder, text=True)
        yield f"peak MB of {command}, 1,000 full histories", kilobytes(status, "VmHWM") // 1024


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
