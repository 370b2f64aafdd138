"""Measuring things side by side."""

import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from tests.support.harness import free_port, task


def alternate(rounds, **measures):
    """Take the measures in turns, so that all meet the same noise."""
    results = defaultdict(list)
    for _ in range(rounds):
        for name, measure in measures.items():
            results[name].append(measure())
    return results


def ratio(ours, theirs):
    """The median over the rounds, with the interval that holds the true median 19 times in 20."""
    ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
    outside = max(0, round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)
    return f"{median(ratios):.2f} ({ratios[outside]:.2f} to {ratios[-1 - outside]:.2f})"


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


def cpu_time(pid):
    """Of all its threads."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads)


def cpu_for_requests(port, pid, rounds, turns, linger, **paths):
    """The CPU time that process `pid` spends on a round of requests for each app, 8 at a time.

    The header X-App chooses the app. One process serves them all, because two processes with the
    same app can differ by a tenth. Short turns give each app the same noise from the machine.
    """
    with ExitStack() as stack:
        clients = [
            stack.enter_context(closing(HTTPConnection("127.0.0.1", port))) for _ in range(8)
        ]

        def measure(app):
            before = cpu_time(pid)
            for _ in range(turns):
                for client in clients:
                    client.request("GET", paths[app], headers={"X-App": app})
                for client in clients:
                    reply = client.getresponse()
                    assert reply.status == 200, reply.read()
                    reply.read()
            time.sleep(linger)  # For work that the app does after its replies.
            return cpu_time(pid) - before

        return alternate(rounds, **{app: partial(measure, app) for app in paths})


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
