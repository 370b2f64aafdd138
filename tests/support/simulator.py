"""The pure core, driven as a pass drives it, with a clock that the test sets."""

import json
from datetime import datetime

from webcron.core import claims, health, outcomes, pauses, reconcile
from webcron.core.attempts import AttemptResult, HistoryEntry
from webcron.core.claims import PassRules
from webcron.core.due import next_due
from webcron.core.request_state import RequestState
from webcron.core.state import State
from webcron.core.turns import next_round
from webcron.core.upkeep import note_hit, run_upkeep
from webcron.tasks_file.parse import parse_file


def at(text):
    """A time in UTC; on 2027-03-01 unless it names a day."""
    day = "" if "-" in text else "2027-03-01 "
    return datetime.fromisoformat(f"{day}{text}+00:00").timestamp()


def parse(*tasks, **top):
    return parse_file(json.dumps({**top, "tasks": tasks}).encode(), "tasks.json")


def messages(parsed, level="problem"):
    return [problem.message for problem in parsed.problems if problem.level == level]


def due_tasks(state, now, rules):
    return [turn.name for turn in next_round(state, now, rules)]


class Simulator:
    """A site with one task, named "job"."""

    def __init__(self, now="00:00", **keys):
        self.state, self.attempts = State(), []
        self.define(now, **keys)

    @property
    def record(self):
        return self.state.tasks["job"]

    @property
    def next_due(self):
        return next_due(self.state, self.record)

    def load(self, now, parsed):
        reconcile.apply_file(self.state, parsed, _moment(now))

    def define(self, now, **keys):
        self.load(now, parse({"name": "job", "command": "true", **keys}, notify="json://x"))

    def pause(self, now, paused=True, until=None):
        self.state.tasks["job"] = pauses.set_paused(
            self.record, paused, _moment(now), until and at(until)
        )

    def switch(self, how, now, keys, *, on):
        if how == "paused":
            self.pause(now, not on)
        elif how == "disabled" or on:
            self.define(now, **keys, enabled=on)
        else:
            self.load(now, parse())

    def hit(self, now, outcome="ok", source="tick", meanwhile=None, **result):
        """Returns the slot that ran, "skipped", or None."""
        now = _moment(now)
        run_upkeep(self.state, now)
        if source != "manual":
            note_hit(self.state)
        attempt = claims.claim(self.state, "job", now, PassRules(source))
        if attempt is None or isinstance(attempt, HistoryEntry):
            return attempt and attempt.outcome
        if meanwhile:
            meanwhile()
        outcomes.finish(self.state, "job", attempt, AttemptResult(outcome, **result), now)
        self.attempts.append(attempt)
        return attempt.slot

    def titles(self):
        return [alert.title for alert in self.state.alerts]

    def problems(self, now, level="problem", *, delivered=True):
        state = self.state.copy()
        state.alerts = [alert for alert in state.alerts if alert.error or not delivered]
        found = health.assess(state, RequestState(last_hit=_moment(now)), [], _moment(now))
        return [p.message for p in found if p.level == level and p.since < _moment(now)]


def _moment(now):
    return at(now) if isinstance(now, str) else now
