"""The pure core driven as a pass drives it, with a clock that the test sets."""

import json
from datetime import datetime

from webcron.core import alerts, health, reconcile, scheduling
from webcron.core.models import AttemptResult, State
from webcron.tasksfile.parse import parse_file


def at(text):
    """A time in UTC; on 2027-03-01 unless it names a day."""
    day = "" if "-" in text else "2027-03-01 "
    return datetime.fromisoformat(f"{day}{text}+00:00").timestamp()


def read(*tasks, **top):
    return parse_file(json.dumps({**top, "tasks": tasks}).encode(), "tasks.json")


class Simulator:
    def __init__(self, now="00:00", **keys):
        self.state, self.claims = State(), []
        self.define(now, **keys)

    @property
    def record(self):
        return self.state.records["job"]

    @property
    def next_due(self):
        return scheduling.next_due(self.record)

    def load(self, now, reading):
        reconcile.apply(self.state, reading, _moment(now))

    def define(self, now, **keys):
        self.load(now, read({"name": "job", "command": "true", **keys}, notify="json://x"))

    def pause(self, now, paused=True):
        self.state.records["job"] = reconcile.set_paused(self.record, paused, _moment(now))

    def hit(self, now, outcome="ok", source="tick", **ending):
        """Returns the slot that ran, "skipped", or None."""
        now = _moment(now)
        reconcile.tidy(self.state, now)
        record = self.record
        if source != "manual":
            if not scheduling.is_due(record, now):
                return None
            if scheduling.too_late(record, slot := scheduling.slot_to_run(record, now), now):
                self.state.records["job"] = scheduling.skip(record, slot, now)
                return "skipped"
        record = scheduling.start(record, now, 15, source)
        claim, ending = record.running, AttemptResult(outcome, **ending)
        record = scheduling.finish(record, claim, ending, now)
        self.state.records["job"] = alerts.about_attempt(self.state, record, claim, ending, now)
        self.claims.append(claim)
        return claim.slot

    def titles(self):
        return [alert.title.removeprefix("webcron: ") for alert in self.state.alerts]

    def verdict(self, now):
        lines = health.verdict(self.state, self.state.meta.problems, 1, _moment(now))
        assert bool(lines) == (
            _moment(now) > health.unhealthy_from(self.state, self.state.meta.problems)
        )
        return lines


def _moment(now):
    return at(now) if isinstance(now, str) else now
