"""How many runs are too many, under 20 bursts of 50 hits with one run due for each burst."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.bench.tools import wordpress
from tests.support.harness import TOKEN, task, wait_until

BURSTS = 20
APSCHEDULER = """
    import time, flask, flask_apscheduler

    def job():
        with open("ran", "a") as log:
            print(int(time.time()), file=log)

    app = flask.Flask("peer")
    scheduler = flask_apscheduler.APScheduler(app=app)
    scheduler.add_job("job", job, trigger="cron", second="*")
    scheduler.start()
"""


def burst(url):
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(lambda _: requests.get(url, timeout=60), range(50)))


def extra_runs(lines):
    assert len(set(lines)) >= BURSTS
    slots = sorted(set(lines))[-BURSTS:]
    return sum(lines.count(slot) - 1 for slot in slots)


def hit_until_run(site, url, number):
    burst(url)

    def has_run():
        requests.get(url, timeout=60)
        return len(set(site.lines())) > number

    wait_until(has_run, 90)


def double_runs(new_site):
    site = new_site()
    server = site.gunicorn("--threads=1", workers=4)
    for number in range(BURSTS):
        site.tasks(task("job", once=f"2020-01-{number + 1}", command="echo $WEBCRON_SLOT >> ran"))
        hit_until_run(site, f"{server.url}/tick?token={TOKEN}&wait=0", number)
    site.wait_for_runners()
    yield "extra runs of 20 slots: webcron, 4 workers", extra_runs(site.lines())

    site = new_site()
    site.write("peer.py", APSCHEDULER)
    server = site.gunicorn("--threads=1", app="peer:app", workers=4)
    for number in range(BURSTS + 3):  # The first slots come before all workers are up.
        hit_until_run(site, server.url, number)
    lines = [line for line in site.lines() if int(line) < time.time() - 1]
    server.stop()
    yield "extra runs of 20 slots: Flask-APScheduler, 4 workers", extra_runs(lines)

    site = new_site()
    with wordpress(folder := site.folder.parent / "wp", 0) as url:
        log = f"file_put_contents('{site.folder}/ran', \"$n\\n\", FILE_APPEND)"
        (folder / "content/mu-plugins/job.php").write_text(
            f"<?php add_action('job', fn($n) => {log});"
        )
        for number in range(BURSTS):
            schedule = f"wp_schedule_single_event(time() - 1, 'job', [{number}]);"
            subprocess.run(
                ["php", "-r", f"require 'site/wp-load.php'; {schedule}"], cwd=folder, check=True
            )
            hit_until_run(site, url, number)
    yield "extra runs of 20 slots: WP-Cron, 2 workers", extra_runs(site.lines())
