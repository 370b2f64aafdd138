"""Measuring things side by side."""

import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.harness import free_port, task


def alternate(rounds, **measures):
    """Take the measures in turns, so that all meet the same noise."""
    results = defaultdict(list)
    for _ in range(rounds):
        for name, measure in measures.items():
            results[name].append(measure())
    return results


def ratio(ours, theirs):
    """The median over the rounds."""
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def bare_start():
    return min(timed(lambda: subprocess.run([sys.executable, "-c", "pass"])) for _ in range(3))


def wrk(url, seconds=1):
    """Requests a second, and requests in all."""
    report = subprocess.check_output(["wrk", "-t1", "-c8", f"-d{seconds}s", url], text=True)
    assert "Non-2xx" not in report, report
    rate, count = re.search(r"Requests/sec:\s+(\S+)", report), re.search(r"(\d+) requests", report)
    return float(rate[1]), int(count[1])


def kilobytes(status, field):
    return int(re.search(rf"{field}:\s+(\d+)", status)[1])


def waiting_tasks(count):
    return [task(f"idle-{number}", cron=f"{number % 60} 3 29 2 *") for number in range(count)]


@contextmanager
def wordpress(folder, events):
    script = Path(__file__).with_name("wp-cron.sh")
    up = [script, "up", folder, str(free_port()), str(events)]
    try:
        yield subprocess.check_output(up, text=True).strip()
    finally:
        subprocess.run([script, "down", folder])
