"""The queue, also beside Huey's SQLite queue."""

import re
import time
from functools import partial
from pathlib import Path

import requests
from huey import SqliteHuey

import webcron
from tests.bench.costs import JOBS, one_run, serve
from tests.bench.tools import alternate, kilobytes, ratio, timed
from tests.support.harness import PASSWORD, children_of, task
from tests.support.servers import Postgres
from webcron.queue.models import QueuedRun

CALLS = 100


def site_with_waiting_runs(site, count, postgres=None):
    site.set(WEBCRON_STORE=postgres and postgres.new_database(), WEBCRON_BACKGROUND="off")
    site.write("jobs.py", JOBS)
    site.tasks(task("job", on_demand=True, call="jobs:empty", timeout=1), budget=600)
    site.tick()
    later = time.time() + 86400
    with site.store() as store:
        job = site.status().tasks["job"].id
        runs = (QueuedRun(0, str(n), job, "{}", later + n, later + n, 0) for n in range(count))
        store.open_queue().merge(runs)
    return site


def enqueue_for_later(site):
    keys = []
    seconds = timed(
        lambda: keys.extend(
            webcron.enqueue("job", {}, after="2h", tasks=site.path) for _ in range(CALLS)
        )
    )
    for key in keys:
        webcron.cancel(key, tasks=site.path)
    return seconds


def one_queued_run(site):
    for _ in range(50):
        webcron.enqueue("job", tasks=site.path)
    starts = [run.started for run in site.tick().runs]
    assert len(starts) == 50
    return (max(starts) - min(starts)) / 49


def queue(new_site):
    with Postgres(fsync=True) as postgres:
        for store, server in (("folder", None), ("PostgreSQL", postgres)):
            short, long = (
                site_with_waiting_runs(new_site(), n, server) for n in (100, 100_000 - CALLS)
            )
            scheduled = new_site()
            scheduled.set(WEBCRON_STORE=server and server.new_database())
            took = alternate(
                11,
                add_short=lambda site=short: enqueue_for_later(site),
                add_long=lambda site=long: enqueue_for_later(site),
                run_short=lambda site=short: one_queued_run(site),
                run_long=lambda site=long: one_queued_run(site),
                scheduled=lambda site=scheduled: one_run(site, 50),
            )
            yield (
                f"enqueue with 100,000 waiting / with 100, {store}",
                ratio(took["add_long"], took["add_short"]),
            )
            yield (
                f"a queued run with 100,000 waiting / with 100, {store}",
                ratio(took["run_long"], took["run_short"]),
            )
            yield (
                f"a queued run / a scheduled one, {store}",
                ratio(took["run_short"], took["scheduled"]),
            )


def queue_peers(new_site):
    site = site_with_waiting_runs(new_site(), 10_000)
    huey = SqliteHuey(filename=str(site.folder / "huey.db"), fsync=True)
    job = huey.task(name="job")(lambda: None)
    took = alternate(
        61,
        ours=lambda: enqueue_for_later(site),
        huey=lambda: timed(lambda: [job.schedule(delay=7200) for _ in range(CALLS)]),
    )
    yield "enqueue / Huey's, both with fsync", ratio(took["ours"], took["huey"])


def peak_memory(new_site, size):
    """With 200 waiting runs: of a runner that runs another task, and of the Queue page's worker."""
    site = new_site()
    site.write("jobs.py", JOBS)
    peak = task("peak", command="grep VmHWM /proc/$PPID/status")
    site.tasks(task("job", on_demand=True, call="jobs:empty"), peak)
    for _ in range(200):
        webcron.enqueue("job", {"text": "x" * size}, after="1d", tasks=site.path)
    server = serve(site, workers=1)
    server.tick()
    with requests.Session() as browser:
        token = re.search(
            'name="csrf_token" value="(.*?)"', browser.get(server.url + "/login").text
        )
        browser.post(server.url + "/login", {"password": PASSWORD, "csrf_token": token[1]})
        assert "200 runs" in browser.get(server.url + "/queue").text
    worker = Path(f"/proc/{children_of(server.process.pid)[0]}/status").read_text()
    server.stop()
    return kilobytes(site.history("peak")[0].output, "VmHWM"), kilobytes(worker, "VmHWM")


def large_runs(new_site):
    measure = partial(peak_memory, new_site)
    peaks = alternate(3, large=partial(measure, 2**20 - 20), small=partial(measure, 10))
    for place, name in enumerate(("runner's", "Queue page's")):
        yield (
            f"{name} peak memory with 200 waiting runs of 1 MB / with small ones",
            ratio(*([one[place] for one in peaks[size]] for size in ("large", "small"))),
        )
