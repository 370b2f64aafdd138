"""Weeks of hits, failures, edits and clock changes, on the real rules."""

import random
from collections import Counter

import pytest
from hypothesis import settings

from tests.support.simulator import at, due_tasks, parse
from webcron.alerts import rules as alert_rules
from webcron.core import claims, health, hit_gaps, outcomes, reconcile
from webcron.core.attempts import AttemptResult, RunningAttempt
from webcron.core.claims import PassRules
from webcron.core.due import clock_was_corrected, next_due
from webcron.core.forecast import forecast
from webcron.core.request_state import RequestState
from webcron.core.schedules import is_at_most_daily
from webcron.core.slots import has_first_run_ahead, unrun_slots
from webcron.core.state import State
from webcron.core.upkeep import run_upkeep

HOUR, DAY = 3600, 86400
SEEDS = max(1, settings().max_examples // 100)  # EXAMPLES=1000 gives a longer search.
START, WEEKS = at("2027-03-15 00:07"), 3  # Madrid's clocks change in these weeks.
SCHEDULES = [{"every": "30m"}, {"every": "7h"}, {"every": "1d", "start": "2020-01-01 4:00"}]
SCHEDULES += [{"cron": "*/20 * * * *"}, {"cron": "0 9 * * weekday"}, {"cron": "0 0 1 * *"}]
SCHEDULES += [{"daily": "02:30", "timezone": "Europe/Madrid"}, {"once": "2027-03-20 12:00"}]
MONITORS = {
    "steady": lambda rng, now: 1200,
    "jittery": lambda rng, now: rng.uniform(1190, 1210),
    "daily": lambda rng, now: DAY + rng.uniform(-900, 900),
    "bursty": lambda rng, now: (
        rng.choice([1, 2, 5, 600, 3000]) if now % DAY > 8 * HOUR else 8 * HOUR
    ),
    "dying": lambda rng, now: 1200 if now < START + 5 * DAY else 14 * DAY,
}


class Simulation:
    def __init__(self, seed, monitor, *, eventful):
        self.rng, self.gap, self.eventful = random.Random(seed), MONITORS[monitor], eventful
        self.state, self.requests, self.now = State(), RequestState(), START
        self.entries = {name: self.random_entry() for name in "abc"}
        self.starts, self.accounted, self.came = Counter(), Counter(), Counter()
        self.sent = []
        self.sync()

    def random_entry(self):
        extras = {"retries": self.rng.randint(0, 2), "max_late": self.rng.choice([None, HOUR])}
        extras["catch_up"] = self.rng.choice([1, 1, 4])
        return self.rng.choice(SCHEDULES) | (extras if self.eventful else {})

    def sync(self):
        entries = [{"name": name, "command": "x", **keys} for name, keys in self.entries.items()]
        before = self.state.copy()
        reconcile.apply_file(self.state, parse(*entries, notify="json://x"), self.now)
        for name, record in self.state.tasks.items():
            # An edit can move an overdue slot, and a new `every` or `once` can be due at once.
            old = before.tasks.get(name)
            if old is None or old.position.schedule_since != record.position.schedule_since:
                change = self.accounted[name] + self.not_yet_accounted(name) - self.came[name]
                assert abs(change) <= 1
                self.came[name] += change

    def problems(self, now):
        found = health.assess(self.state, self.requests, [], now)
        return [p for p in found if p.level == "problem" and p.since <= now]

    def advance(self, seconds):
        """Counts the slots that come one by one, apart from the code under test."""
        end = round(self.now + seconds, 3)
        for name, record in self.state.tasks.items():
            slot = self.now
            has_slots = record.is_active or not has_first_run_ahead(record)
            while has_slots and (slot := record.slots.after(slot)) and slot <= end:
                self.came[name] += 1
        self.now = end

    def hit(self):
        state, now = self.state, self.now
        hit_gaps.add_hit(self.requests, now)
        if forecast(state, self.requests, [], now).first_at > now:
            assert due_tasks(state, now, PassRules()) == []
            return
        run_upkeep(state, now)
        for name in due_tasks(state, now, PassRules()):
            before = state.tasks[name]
            claimed = claims.claim(state, name, now, PassRules())
            is_retry = before.position.retry_at and claimed.slot == before.position.slot
            if isinstance(claimed, RunningAttempt):
                self.accounted[name] += claimed.missed + (not is_retry)
                self.starts[name, claimed.slot] += not is_retry
                fails = self.eventful and self.rng.random() < 0.2
                outcome = self.rng.choice(["failed", "interrupted"]) if fails else "ok"
                outcomes.finish(state, name, claimed, AttemptResult(outcome), now)
        alert_rules.add_due(state, self.problems(now), now)
        self.sent, state.alerts = self.sent + state.alerts, []

    def not_yet_accounted(self, name):
        record = self.state.tasks[name]
        is_unfixed = has_first_run_ahead(record) and not record.is_active
        overdue = 0 if is_unfixed else len(unrun_slots(record, self.now + 0.001))
        skipped = sum(skip.count for skip in record.position.skips)
        ran_early = (record.position.slot or 0) > self.now
        return overdue + skipped + record.position.dropped_slots - ran_early


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("monitor", MONITORS)
def test_every_slot_is_accounted_for_and_undone_work_is_reported(seed, monitor):
    site, last_edit = Simulation(seed, monitor, eventful=True), START
    while site.now < START + WEEKS * 7 * DAY:
        site.hit()
        gap = site.gap(site.rng, site.now)
        late_after = HOUR + hit_gaps.usual_gap(site.requests)
        assert late_after < 2 * DAY
        site.advance(gap)
        reported = {problem.task for problem in site.problems(site.now)}
        assert (None in reported) == (gap >= hit_gaps.stopped_after(site.requests))
        for name, record in site.state.tasks.items():
            due = max(next_due(site.state, record) or site.now, record.position.schedule_since)
            is_undone = site.now - due > late_after or record.last_run.skips >= 3
            assert name in reported or not (
                record.is_active and (is_undone or record.failure.message)
            )
            assert site.accounted[name] + site.not_yet_accounted(name) == site.came[name]
        if (
            site.now - last_edit > 2 * HOUR
            and gap > 60
            and site.rng.random() < max(gap / DAY / 2, 0.01)
        ):
            last_edit, name = site.now, site.rng.choice("abc")
            site.entries[name] = site.random_entry() | {"enabled": site.rng.random() < 0.8}
            site.sync()
    assert max(site.starts.values(), default=1) == 1 and sum(site.came.values()) > 10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_no_slot_starts_twice_when_the_clock_changes(seed):
    site, corrections = Simulation(seed, "steady", eventful=False), 0
    for _ in range(1000):
        site.hit()
        site.now += 1200
        if site.rng.random() < 0.01:
            change = site.rng.choice([-600, -2 * HOUR, -7 * HOUR, -23 * HOUR, 5 * HOUR, 3 * DAY])
            site.now += change
            corrections += any(clock_was_corrected(r, site.now) for r in site.state.tasks.values())
    repeated = {name for (name, _), count in site.starts.items() if count > 1}
    assert not any(is_at_most_daily(site.state.tasks[name].schedule) for name in repeated)
    assert corrections or not repeated


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("monitor", ["steady", "jittery", "daily", "bursty"])
def test_a_sound_site_stays_healthy_and_quiet(seed, monitor):
    site = Simulation(seed, monitor, eventful=False)
    while site.now < START + WEEKS * 7 * DAY:
        site.hit()
        site.advance(site.gap(site.rng, site.now))
        is_still_learning_the_gaps = monitor in ("daily", "bursty") and site.now < START + 3 * DAY
        assert is_still_learning_the_gaps or site.problems(site.now) == []
    assert site.sent == [] and site.starts
