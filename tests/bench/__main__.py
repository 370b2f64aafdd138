"""`make bench`: one table of ratios. Name parts, such as `passes`, to run only those."""

import os
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.bench import asgi, cold, costs, doubles, punctuality, queue
from tests.harness import Site

TASKS = 1000


def measure(part, size=None):
    with ExitStack() as stack:

        def new_site():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            return stack.enter_context(Site(Path(folder, "site")))

        return list(part(new_site(), size) if size else part(new_site))


def main():
    if not shutil.which("wrk"):
        sys.exit("The benchmark needs wrk.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    by_size = [costs.idle_hits, asgi.idle_asgi_hits, costs.starting_a_pass]
    table = defaultdict(list)
    others = [
        costs.passes,
        costs.full_history,
        costs.saved_state,
        costs.memory,
        costs.backup_memory,
    ]
    others += [
        punctuality.punctuality,
        punctuality.sleeping_timer,
        queue.queue,
        queue.queue_peers,
        cold.cgi_hit,
    ]
    for part in (*by_size, *others, doubles.double_runs):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            for size in [TASKS if part in by_size else None]:
                for label, value in measure(part, size):
                    print(f"{part.__name__} {size or ''}: {value:.2f} {label}", file=sys.stderr)
                    table[label].append(f"{value:.2f}" if isinstance(value, float) else str(value))
    print("| Measure | Result |\n| --- | --- |")
    for label, values in table.items():
        print(f"| {label} | {' / '.join(values)} |")


main()
