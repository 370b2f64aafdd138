"""The pure core driven as a pass drives it, with a clock that the test sets."""

import json
from datetime import datetime

from webcron.core import alerts, changes, health, rules
from webcron.core.reading.tasks import read_file
from webcron.core.records import Ending, State


def at(text):
    """A time in UTC; on 2027-03-01 unless it names a day."""
    day = "" if "-" in text else "2027-03-01 "
    return datetime.fromisoformat(f"{day}{text}+00:00").timestamp()


def read(*tasks, **top):
    return read_file(json.dumps({**top, "tasks": tasks}).encode(), "tasks.json")


class World:
    def __init__(self, now="00:00", **keys):
        self.state, self.claims = State(), []
        self.define(now, **keys)

    @property
    def record(self):
        return self.state.records["job"]

    @property
    def next_due(self):
        return rules.next_due(self.record)

    def load(self, now, reading):
        changes.apply(self.state, reading, _moment(now))

    def define(self, now, **keys):
        self.load(now, read({"name": "job", "command": "true", **keys}, notify="json://x"))

    def pause(self, now, paused=True):
        self.state.records["job"] = changes.set_paused(self.record, paused, _moment(now))

    def hit(self, now, outcome="ok", source="tick", **ending):
        """Returns the slot that ran, "skipped", or None."""
        now = _moment(now)
        changes.tidy(self.state, now)
        record = self.record
        if source != "manual":
            if not rules.is_due(record, now):
                return None
            if rules.too_late(record, slot := rules.slot_to_run(record, now), now):
                self.state.records["job"] = rules.skip(record, slot, now)
                return "skipped"
        record = rules.start(record, now, 15, source)
        claim, ending = record.running, Ending(outcome, **ending)
        record = rules.finish(record, claim, ending, now)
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
