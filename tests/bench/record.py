"""What a year's record costs."""

import os
import time
from datetime import date, timedelta
from functools import partial
from statistics import median
from unittest.mock import patch

from tests.bench.costs import TICK, one_run, serve
from tests.bench.tools import alternate, ratio, timed, waiting_tasks, wrk
from tests.support.clients import DashboardClient
from webcron.core.attempts import HistoryEntry
from webcron.core.totals import DayTotals, Totals
from webcron.store.base import HISTORY_LENGTH
from webcron.store.history import BATCH, PREFIX, History

ADDS = 4 * BATCH
YEAR = [
    DayTotals(date.today() - timedelta(n), 1400, 20, 10, 10, 1420, 12345.678, 59.123)
    for n in range(400)
]


def years_record(new_site):
    yield from _cost_to_a_run(new_site())
    sites = {"none": new_site(), "year": new_site()}
    for site in sites.values():
        site.set(WEBCRON_EDIT="on")
        site.tasks(*waiting_tasks(1000))
        site.tick()
    _give_each_task_a_year(sites["year"])
    pages = {name: partial(DashboardClient(one).log_in().get, "/") for name, one in sites.items()}
    took = alternate(21, **{name: partial(timed, page) for name, page in pages.items()})
    yield (
        "the overview of 1,000 tasks with a year each / with none",
        ratio(took["year"], took["none"]),
    )
    urls = {name: serve(site).url + TICK for name, site in sites.items()}
    rate = alternate(11, **{name: lambda url=url: wrk(url)[0] for name, url in urls.items()})
    yield (
        "requests a second: idle hit with those years / with none",
        ratio(rate["year"], rate["none"]),
    )


def _give_each_task_a_year(site):
    state = site.status().state
    with site.store() as store:
        for record in state.tasks.values():
            History(store, state.meta.store_id).write(Totals(record.id, YEAR))

    def note_old_failures(state):
        for name, record in state.tasks.items():
            state.tasks[name] = record.with_last_run(failed=time.time() - 30 * 86400)

    site.update_state(note_old_failures)


def _cost_to_a_run(site):
    """Beside a history with no totals, which deletes an entry for each that it adds."""
    with site.store() as store:
        (history := History(store, "bench")).write(Totals("year", YEAR))

        def entry(name):
            return HistoryEntry(name, now := time.time(), 1, now, 0.1, "ok", "", "x" * 200, "tick")

        def with_totals():
            for _ in range(ADDS):
                history.add(entry("year"), "Europe/Berlin")

        oldest = iter(range(1 - HISTORY_LENGTH, 10**9))

        def without():
            for _ in range(ADDS):
                store.add_history(entry("none"))
                store.delete_entries("none", [next(oldest)])

        with_totals(), without()
        took = alternate(
            11,
            year=partial(timed, with_totals),
            none=partial(timed, without),
            run=partial(one_run, site, 30),
        )
        shares = [(a - b) / ADDS / run for a, b, run in zip(*took.values(), strict=True)]
        yield "the record's share of an empty function's run, in percent", 100 * median(shares)
        with patch("os.fsync", wraps=os.fsync) as fsync:
            with_totals()
            ours = fsync.call_count
            without()
        yield "further fsyncs for each run, on average", (2 * ours - fsync.call_count) / ADDS
        [name] = store.list_documents(f"{PREFIX}bench")
        yield "400 days of a 1-minute task, in KB", len(store.read(name)) / 1024
