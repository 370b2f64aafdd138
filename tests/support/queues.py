"""Filling and reading a site's queue."""

import webcron
from tests.support.harness import task

NOTE_ARGS = 'echo "$WEBCRON_TASK $WEBCRON_ARGS" >> ran'


def job(name="job", **keys):
    return task(name, on_demand=True, **({} if "call" in keys else {"command": NOTE_ARGS}) | keys)


def queued(site):
    with site.store() as store:
        return [
            (run.key, run.state)
            for run in store.open_queue()
            if run.state not in ("done", "cancelled")
        ]


def enqueue(site, name, count):
    """With the keys and arguments 0, 1 and so on."""
    for number in range(count):
        webcron.enqueue(name, {"number": number}, key=str(number), tasks=site.path)
