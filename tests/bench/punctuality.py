"""A frequent task beside a long one, under a monitor with five times its period."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import requests

from tests.bench.costs import TICK, serve
from tests.bench.tools import kilobytes, waiting_tasks, wordpress
from tests.support.harness import task, wait_until

PERIOD, PINGS, LONG = 2, 5, 6  # One minute, five minutes and three minutes, thirty times as fast.
SLOTS = 5 * PINGS


def ping(url):
    began = time.time()
    for number in range(PINGS):
        with suppress(requests.Timeout):
            requests.get(url, timeout=1)
        time.sleep(max(0, began + 5 * PERIOD * (number + 1) - time.time()))


def percent_on_time(site, first_slot):
    """Of the slots, those in whose first second a run started."""
    delays = [divmod(float(line) - first_slot, PERIOD) for line in site.lines()]
    return 100 * len({slot for slot, delay in delays if delay < 1 and 0 <= slot < SLOTS}) // SLOTS


def punctuality(new_site):
    for label, lane, top in (
        ("lanes and stay_awake", "slow", {"stay_awake": 6 * PERIOD}),
        ("neither", "main", {}),
    ):
        site = new_site()
        often = task("often", every=PERIOD, command="date +%s.%N >> ran")
        site.tasks(often, task("long", every=5 * PERIOD, command=f"sleep {LONG}", lane=lane), **top)
        ping(serve(site).url + TICK)
        first_slot = site.status().tasks["often"].position.anchor
        yield (
            f"percent of slots started within a second: {label}",
            percent_on_time(site, first_slot),
        )
        site.__exit__()

    site = new_site()
    with wordpress(folder := site.folder.parent / "wp", 0) as url:
        periods = f"['often' => ['interval' => {PERIOD}], 'long' => ['interval' => {5 * PERIOD}]]"
        note = f"file_put_contents('{site.folder}/ran', microtime(true) . \"\\n\", FILE_APPEND)"
        (folder / "content/mu-plugins/job.php").write_text(
            f"<?php add_filter('cron_schedules', fn($all) => $all + {periods});"
            f"add_action('often', fn() => {note}); add_action('long', fn() => sleep({LONG}));"
        )
        first_slot = int(time.time()) + 3
        events = "".join(
            f"wp_schedule_event({first_slot}, '{n}', '{n}');" for n in ("often", "long")
        )
        subprocess.run(
            ["php", "-r", f"require 'site/wp-load.php'; {events}"], cwd=folder, check=True
        )
        time.sleep(max(0, first_slot - time.time()))
        ping(url)
    yield "percent of slots started within a second: WP-Cron", percent_on_time(site, first_slot)


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def sleeping_waker(new_site):
    site = new_site()
    site.tasks(*waiting_tasks(99), task("next", every="50m"), stay_awake="1h")
    serve(site).tick()
    [waker] = wait_until(site.wakers)
    before = cpu_ticks(waker)
    time.sleep(20)
    yield "the sleeping waker's CPU, in percent", (cpu_ticks(waker) - before) / 20
    status = Path(f"/proc/{waker}/status").read_text()
    yield "the sleeping waker's MB", kilobytes(status, "VmRSS") / 1024
