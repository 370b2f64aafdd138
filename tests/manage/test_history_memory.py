"""A long history is listed a piece at a time."""

import tracemalloc

import pytest

from tests.support.harness import task
from webcron.core.attempts import HistoryEntry


@pytest.mark.slow
def test_listing_all_history_holds_little_of_it(any_site):
    any_site.tasks(*(task(f"t{k}", on_demand=True) for k in range(20)))
    any_site.tick()
    entries = (
        (n, HistoryEntry(record.id, 0, 1, 1000 - n, 0, "ok", "", "x" * 8000, "tick"))
        for record in any_site.status().tasks.values()
        for n in range(50)
    )
    with any_site.store() as store:
        store.replace_history(entries)
    status = any_site.status()
    tracemalloc.start()
    starts = [entry.started for entry in status.all_history()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert starts == sorted(starts, reverse=True) and len(starts) == 1000
    assert peak < 1000 * 8000 / 4
