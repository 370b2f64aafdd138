"""A year of outages, clock changes and an owner's work, on the real rules. The slots add up."""

import random
from collections import Counter
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import settings

from tests.support.simulator import at, due_tasks, parse
from webcron.core import claims, fates, outcomes, pauses, reconcile
from webcron.core.attempts import MANUAL, AttemptResult, RunningAttempt
from webcron.core.claims import PassRules
from webcron.core.slots import day_of
from webcron.core.state import State
from webcron.core.upkeep import note_hit, run_upkeep

HOUR, DAY = 3600, 86400
START, END = at("2026-12-31 00:07"), at("2027-12-30 00:00")
# Their clocks change on different days, or never.
ZONES = ["UTC", "Europe/Berlin", "America/Los_Angeles", "Asia/Tokyo", "Australia/Sydney"]


class Year:
    """The owner moves "monthly" about, and does everything to the other tasks."""

    def __init__(self, seed):
        self.rng, self.state, self.now = random.Random(seed), State(), START
        self.entries = {kind: self.schedule(kind) for kind in ("monthly", "daily", "often")}
        self.entries |= {"fixed": {"cron": "0 6,18 * * *"}, "step": {"after": "fixed"}}
        self.names, self.former = {kind: kind for kind in self.entries}, {}
        self.deleted, self.due, self.days_run = {}, Counter(), Counter()
        self.run, self.missed, self.skipped = ({kind: [] for kind in self.entries} for _ in "rms")
        self.sync()
        self.first_day = self.next_day()

    def next_day(self):
        """Of the daily task's next slot."""
        return day_of(record := self.record("daily"), record.next_slot)

    def schedule(self, kind):
        hour, day = self.rng.randrange(24), self.rng.randint(2, 28)
        cron = {"monthly": f"30 {hour} {day} * *", "daily": f"30 {hour} * * *"}
        keys = {
            "cron": cron.get(kind, f"15 {hour % 8}-23/8 * * *"),
            "retries": self.rng.randrange(2),
        }
        keys |= {"timezone": self.rng.choice(ZONES), "catch_up": self.rng.choice([1, 3])}
        return keys | ({"max_late": "1d"} if kind == "often" else {})

    def record(self, kind):
        return self.state.tasks[self.names[kind]]

    def sync(self):
        entries = [
            {"name": self.names[kind], "renamed_from": self.former.get(kind), "command": "x"} | keys
            for kind, keys in self.entries.items()
            if kind not in self.deleted
        ]
        parsed = parse(*entries)
        assert [one for one in parsed.problems if one.level == "problem"] == []
        reconcile.apply_file(self.state, parsed, self.now)

    def advance(self, seconds):
        """Count the slots of the frequent tasks as they come, apart from the code under test."""
        for kind in ("often", "fixed"):
            slot = self.now
            while (slot := self.record(kind).schedule.after(slot)) <= self.now + seconds:
                self.due[kind] += 1
        self.now += seconds
        for kind in [kind for kind, until in self.deleted.items() if until <= self.now]:
            del self.deleted[kind]
            self.sync()

    def start(self, kind, source):
        record = self.record(kind)
        self.skipped[kind] += record.position.skips
        fates.forget_recorded(self.state, record)
        attempt = claims.claim(self.state, record.task.name, self.now, PassRules(source))
        if isinstance(attempt, RunningAttempt):
            is_retry = record.position.retry_at and attempt.slot == record.position.slot
            self.run[kind] += [] if attempt.is_extra or is_retry else [attempt.slot]
            if kind == "daily" and not (attempt.is_extra or is_retry):
                self.days_run[day_of(record, attempt.slot).isoformat()] += 1
            self.missed[kind].append(attempt)
            outcome = self.rng.choices(["ok", "failed", "interrupted"], [8, 1, 1])[0]
            self.due["step"] += kind == "fixed" and outcome == "ok"
            outcomes.finish(self.state, record.task.name, attempt, AttemptResult(outcome), self.now)

    def hit(self):
        run_upkeep(self.state, self.now)
        note_hit(self.state)
        kinds = {name: kind for kind, name in self.names.items()}
        while names := due_tasks(self.state, self.now, PassRules(wanted_at=self.now)):
            self.start(kinds[names[0]], "tick")

    def act(self):
        rng, kind = self.rng, self.rng.choice(list(self.entries))
        action = rng.choice(["edit", "edit", "run", "rename", "pause", "disable", "delete"])
        run_upkeep(self.state, self.now)
        record = self.record(kind)
        if action == "edit" and kind in ("monthly", "daily", "often"):
            was_due = (record.next_slot or 0) <= self.now
            self.entries[kind] |= self.schedule(kind)
            self.sync()
            assert was_due or not record.is_active or self.record(kind).next_slot > self.now
        elif kind in self.deleted:
            return
        elif action == "run":
            self.start(kind, MANUAL)
        elif action == "rename" and kind != "fixed":
            self.former[kind], self.names[kind] = self.names[kind], f"{kind} {self.now}"
        elif action == "pause" and kind != "monthly":
            until = rng.choice([None, self.now + 5 * DAY])
            paused = not record.position.paused
            record = pauses.set_paused(record, paused, self.now, until if paused else None)
            self.state.tasks[record.task.name] = record
        elif action == "disable" and kind != "monthly":
            self.entries[kind]["enabled"] = not record.task.enabled
        elif action == "delete" and kind in ("daily", "often", "step"):
            self.deleted[kind] = self.now + rng.choice([600, 3 * DAY])
        self.sync()

    def end(self):
        self.deleted = {}
        for kind, keys in self.entries.items():
            keys["enabled"] = True
            self.state.tasks[self.names[kind]] = pauses.set_paused(
                self.record(kind), False, self.now
            )
        self.sync()

    def total(self, kind):
        position = self.record(kind).position
        skips, attempts = self.skipped[kind] + position.skips, self.missed[kind]
        assert all(sum(one.days.values()) == one.count for one in skips)
        assert all(sum(one.days.values()) == one.missed for one in attempts)
        missed = sum(one.missed for one in attempts) + position.dropped_slots
        waiting = len(position.triggers + position.held_triggers)
        return len(self.run[kind]) + missed + sum(one.count for one in skips) + waiting


def live_through_a_year(seed):
    year = Year(seed)
    while year.now < END:
        is_outage = year.rng.random() < 0.01 and START + 2 * DAY < year.now < END - 20 * DAY
        year.advance(year.rng.choice([1, 3, 5]) * HOUR)
        for _ in range(year.rng.randint(1, 9) * 4 if is_outage else 0):
            year.advance(6 * HOUR)
            year.act()
        is_settled = not START + 2 * DAY < year.now < END - 2 * DAY
        year.hit() if is_settled or year.rng.random() > 0.15 else year.act()
    year.end()
    for _ in range(24):
        year.advance(HOUR)
        year.hit()
    return year


@pytest.mark.parametrize("seed", range(max(1, settings().max_examples // 25)))
def test_slots_due_are_run_or_missed_or_skipped(seed):
    year = live_through_a_year(seed)
    for slots in year.run.values():
        assert len(slots) == len(set(slots)) > 10
    for kind in ("often", "fixed", "step"):
        assert year.total(kind) == year.due[kind], kind
    assert len(year.run["monthly"]) == year.total("monthly") == 12
    months = {datetime.fromtimestamp(one, ZoneInfo("UTC")).month for one in year.run["monthly"]}
    assert len(months) == 12
    # Wherever a daily task is moved, each day has one run or missed slot, or a skipped one.
    position = year.record("daily").position
    served = sum((Counter(one.days) for one in year.missed["daily"]), year.days_run)
    skipped = {day for one in year.skipped["daily"] + position.skips for day in one.days}
    days = [year.first_day + timedelta(n) for n in range((year.next_day() - year.first_day).days)]
    assert set(served.values()) == {1} and {*served, *skipped} == {str(day) for day in days}
