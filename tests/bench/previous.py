"""This release beside the one before it."""

import os
import subprocess
import sys
import tarfile
import time
from functools import partial
from statistics import median

from tests.bench.costs import TICK, get
from tests.bench.tools import alternate, cpu_for_requests, ratio, waiting_tasks
from tests.support.harness import DATA, children_of, task, wait_until

COUNT = 30


def _sites(new_site):
    """Each with the environment that runs it."""
    old = new_site()
    with tarfile.open(DATA / "release-0.3.0.tar.gz") as archive:
        archive.extractall(folder := old.folder.with_name("release"), filter="data")
    return {"new": (new_site(), os.environ), "old": (old, os.environ | {"PYTHONPATH": str(folder)})}


def against_previous_release(new_site):
    start = {}
    for name, (site, env) in _sites(new_site).items():
        site.tasks(task("clock", every="1s", command=["date", "+%s.%N"]), *waiting_tasks(999))
        start[name] = partial(_first_line, site, site.gunicorn(env=env))
    took = alternate(41, **start)
    yield "from a hit to its task's first line / 0.3.0", ratio(took["new"], took["old"])
    # Two processes with the same code can differ by a tenth, so each round has new ones.
    sites = _sites(new_site)
    new, old = zip(*(_idle_hits(sites) for _ in range(15)), strict=True)
    yield "CPU time of an idle hit / 0.3.0", ratio(new, old)
    queued = {name: partial(_enqueue_to_run, *pair) for name, pair in _sites(new_site).items()}
    took = alternate(41, **queued)
    yield "from enqueue to its run's first line / 0.3.0", ratio(took["new"], took["old"])
    runs = {name: partial(_command_run, *pair) for name, pair in _sites(new_site).items()}
    took = alternate(41, **runs)
    yield "one run of a command / 0.3.0", ratio(took["new"], took["old"])


def _enqueue_to_run(site, env):
    """The call is the process's second, as in a worker that has been up for a while."""
    site.tasks(task("clock", on_demand=True, command="date +%s.%N >> ran"), *waiting_tasks(9))
    code = "import time, webcron; webcron.enqueue('clock', after='9d'); time.sleep(0.05)\n"
    code += "began = time.time(); webcron.enqueue('clock'); print(began); time.sleep(0.3)"
    before = len(site.lines())
    began = subprocess.check_output([sys.executable, "-c", code], cwd=site.folder, env=env)
    [line] = wait_until(lambda: site.lines()[before:])
    site.wait_for_runners()
    return float(line) - float(began)


def _idle_hits(sites):
    idle = {}
    for name, (site, env) in sites.items():
        site.tasks(*waiting_tasks(1000))
        (server := site.gunicorn(env=env)).tick()
        [worker] = wait_until(partial(children_of, server.process.pid))
        idle[name] = partial(cpu_for_requests, server.port, worker, 1, 10, 0, tick=TICK)
    took = alternate(21, **idle)
    for site, _ in sites.values():
        site.servers.pop().stop()
    return [median(one["tick"][0] for one in rounds) for rounds in took.values()]


def _first_line(site, server):
    time.sleep(1.3)  # Until its next slot.
    sent = time.time()
    get(server, TICK)
    return float(site.history("clock")[0].output) - sent


def _command_run(site, env):
    stamp = time.time()
    site.tasks(*(task(f"{stamp}-{n}", command="true") for n in range(COUNT)), budget=600)
    subprocess.run(
        [sys.executable, "-m", "webcron", "tick"], cwd=site.folder, env=env, capture_output=True
    )
    starts = [record.last_run.started for record in site.status().tasks.values()]
    return (max(starts) - min(starts)) / (COUNT - 1)
