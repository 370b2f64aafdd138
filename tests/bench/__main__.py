"""`make bench`: one table of ratios. Name parts, such as `queue_peers`, to run only those."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.bench import asgi, backlog, cold, costs, doubles, punctuality, queue, record
from tests.support.harness import Site

PARTS = [
    costs.idle_cpu,
    costs.idle_hits,
    asgi.idle_asgi_hits,
    cold.cgi_hit,
    costs.starting_a_pass,
    costs.one_run_cost,
    queue.queue,
    queue.queue_peers,
    queue.large_runs,
    backlog.django_backlog,
    record.years_record,
    punctuality.sleeping_waker,
    punctuality.punctuality,
    costs.memory,
    doubles.double_runs,
]


def measure(part):
    with ExitStack() as stack:

        def new_site():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            return stack.enter_context(Site(Path(folder, "site")))

        for label, value in part(new_site):
            print(f"| {label} | {value:{'.2f' if isinstance(value, float) else ''}} |", flush=True)


def main():
    if not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk.")
    if unknown := set(sys.argv[1:]) - {part.__name__ for part in PARTS}:
        sys.exit(f"There is no part {', '.join(unknown)}: see tests/bench/__main__.py.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| Measure | Result |\n| --- | --- |")
    for part in PARTS:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            measure(part)


main()
