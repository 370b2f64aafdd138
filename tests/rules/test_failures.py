import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from msgspec.structs import replace

from tests.rules.world import World, at, read
from webcron.core import alerts, changes, rules
from webcron.core.records import Ending
from webcron.core.schedule import Once

SYNC = {"daily": "02:40", "retries": 2, "retry_delay": "1h"}
TOMORROW = "2027-03-02 02:40"


def test_the_nightly_sync():
    world = World(**SYNC)
    for now in ("02:40", "03:40", "04:40"):
        assert world.hit(at(now) - 1) is None and world.titles() == world.verdict(now) == []
        assert world.hit(now, "failed", message="exit status 1", output="boom") == at("02:40")
    assert world.titles() == ["job failed"]
    assert "exit status 1" in world.state.alerts[0].body and "boom" in world.state.alerts[0].body
    assert world.verdict("05:00") == ['Task "job" failed: exit status 1']
    assert world.next_due == world.hit(TOMORROW) == at(TOMORROW)
    world.hit("2027-03-03 02:40")
    assert [claim.attempt for claim in world.claims] == [1, 2, 3, 1, 1]
    assert world.titles() == ["job failed", "job recovered"] and world.verdict(TOMORROW) == []


@pytest.mark.parametrize(
    ("keys", "attempt", "ending", "due", "failures", "failing"),
    [
        ({}, 1, Ending("ok"), TOMORROW, 0, None),
        ({}, 1, Ending("failed"), "04:00", 1, None),
        ({}, 2, Ending("timeout"), "04:00", 2, None),
        ({"retry_backoff": 3}, 2, Ending("failed"), "06:00", 2, None),
        ({"retry_delay": "2d"}, 1, Ending("failed"), TOMORROW, 1, None),
        ({"min_gap": "2h"}, 1, Ending("failed"), "04:40", 1, None),
        ({}, 1, Ending("interrupted"), "03:40:15", 1, None),
        ({"retries": 0}, 1, Ending("interrupted"), TOMORROW, 0, "interrupted"),
        ({}, 3, Ending("failed", "why"), TOMORROW, 0, "why"),
        ({}, 1, Ending("failed", "why", final=True), TOMORROW, 0, "why"),
        ({}, 2, Ending("rescheduled", again=0), "03:00", 0, None),
        ({}, 1, Ending("rescheduled", again=at("2027-03-09 00:00")), "2027-03-09 00:00", 0, None),
        ({"retries": 100, "retry_backoff": 100}, 100, Ending("failed"), TOMORROW, 100, None),
    ],
)
def test_what_follows_an_outcome_at_three(keys, attempt, ending, due, failures, failing):
    record = replace(World(**SYNC | keys).record, failures=attempt - 1)
    record = rules.start(record, at("02:40"), 15, "tick")
    record = rules.finish(record, record.running, ending, at("03:00"))
    assert (rules.next_due(record), record.failures, record.failing) == (at(due), failures, failing)


def test_a_retry_takes_a_newer_slot_and_ignores_max_late():
    world = World(every="10m", retries=5, retry_delay="4m", max_late="1m")
    hits = ["00:00", "00:03:59", "00:08", "00:15"]
    assert [world.hit(now, "failed") for now in hits] == [
        at("00:00"),
        None,
        at("00:00"),
        at("00:10"),
    ]
    assert world.claims[-1].attempt == 3


def test_reschedule_replaces_the_schedule_once():
    world = World(every="1h")
    world.hit("00:00", "rescheduled", again=at("02:30"))
    assert [world.hit(now) for now in ("02:00", "02:35", "03:00")] == [
        None,
        at("02:30"),
        at("03:00"),
    ]


@pytest.mark.parametrize("event", ["pause", "edit", "manual success"])
def test_what_resets_the_count(event):
    world = World(**SYNC)
    world.hit("02:40", "failed")
    if event == "pause":
        world.pause("03:00")
        world.pause("03:01", False)
    elif event == "edit":
        world.define("03:00", **SYNC | {"daily": "02:39"})
    else:
        world.hit("03:00", source="manual")
    assert world.hit("03:40") is None
    assert world.hit(TOMORROW) and world.claims[-1].attempt == 1


def test_a_manual_run_never_retries_alerts_or_moves_the_schedule():
    world = World(**SYNC | {"retries": 0})
    world.hit("01:00", "failed", source="manual")
    world.hit("01:01", "rescheduled", source="manual", again=at("09:00"))
    assert (world.next_due, world.titles(), world.verdict("01:02")) == (at("02:40"), [], [])
    world.hit("02:40", "failed")
    world.hit("03:00", source="manual")
    assert (world.titles(), world.verdict("03:00")) == (["job failed"], [])
    world.hit(TOMORROW)
    assert world.titles() == ["job failed", "job recovered"]


def test_a_lasting_failure_alerts_every_twelve_hours():
    world = World(every="1h")
    for hour in range(25):
        world.hit(at("00:00") + 3600 * hour, "failed")
    assert [(alert.created - at("00:00")) / 3600 for alert in world.state.alerts] == [0, 12, 24]


def test_alerts_about_problems():
    world = World(every="1h")
    for now, problems in {
        "00:00": "a",
        "01:00": "ab",
        "02:00": "b",
        "13:00": "b",
        "14:00": "",
        "15:00": "",
    }.items():
        alerts.about_problems(world.state, list(problems), at(now))
    assert world.titles() == ["1 problem", "2 problems", "1 problem", "recovered"]


def test_an_undelivered_alert_is_tried_a_minute_or_more_apart_for_a_day():
    world = World(every="1h")
    world.hit("00:00", "failed")
    tries = []
    for now in range(int(at("00:00")), int(at("2027-03-02 01:00")), 10):
        if due := alerts.take_due(world.state, now, 20):
            assert alerts.take_due(world.state, now + 19, 20) == []
            alerts.settle(world.state, due, {"mail"}, now)
            tries.append(now - at("00:00"))
    assert tries[:3] == [0, 60, 120] and 23.7 < tries[-1] / 3600 < 24 and not world.state.alerts


def test_a_recovery_waits_for_its_failure():
    world = World(every="1h")
    world.hit("00:00", "failed")
    world.hit("01:00")
    failed, recovered = world.state.alerts
    assert alerts.owed([recovered], [replace(failed, sent_to=["mail"])], "mail") == [recovered]
    assert alerts.owed([recovered], [replace(failed, sent_to=["mail"])], "chat") == []


SCHEDULES = [{"every": "10m"}, {"every": "1h"}, {"every": "20m", "start": "2020-01-01"}]
SCHEDULES += [{"cron": "*/10 * * * *"}, {"daily": "02:40", "timezone": "Europe/Madrid"}]
SCHEDULES += [{"once": "2027-03-01 00:20"}, {"once": "2020-01-01"}, {"every": "nonsense"}]
EXTRAS = {"retries": st.integers(0, 2), "max_late": st.just(300), "min_gap": st.just(700)}


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.world, self.started = at("00:00"), World(every="10m"), set()

    @rule(
        gap=st.sampled_from([1, 29, 300, 580, 600, 3600, 86400]),
        outcome=st.sampled_from(["ok", "failed", "failed", "interrupted", "rescheduled"]),
    )
    def hit(self, gap, outcome):
        self.now += gap
        before = self.world.record
        slot = self.world.hit(self.now, outcome, again=self.now + 100.5)
        if isinstance(slot, float) and before.rescheduled_at is None:
            attempt = self.world.claims[-1].attempt
            assert slot not in self.started or (attempt > 1 and slot == before.slot)
            assert slot <= self.now + 30
            self.started.add(slot)

    @rule(
        schedule=st.sampled_from(SCHEDULES),
        extras=st.fixed_dictionaries({}, optional=EXTRAS),
        on=st.booleans(),
    )
    def edit(self, schedule, extras, on):
        self.world.define(self.now, **schedule, **extras, enabled=on or bool(extras))

    @rule()
    def remove(self):
        self.world.load(self.now, read())

    @rule(paused=st.sampled_from([True, False, False]))
    def pause(self, paused):
        self.world.pause(self.now, paused)

    @rule(outcome=st.sampled_from(["ok", "failed"]))
    def run_by_hand(self, outcome):
        self.world.hit(self.now, outcome, source="manual")

    @rule(back=st.sampled_from([60, 3000, 40000]))
    def set_the_clock_back(self, back):
        self.now -= back
        if self.now < changes.clock_trusted_from(self.world.record):
            self.started = {slot for slot in self.started if slot <= self.now}
        changes.tidy(self.world.state, self.now)

    @invariant()
    def an_enabled_task_has_a_next_run(self):
        record = self.world.record
        if record.switched_on and not record.broken and not isinstance(record.schedule, Once):
            assert self.world.next_due < self.now + 86400 + 4 * 3600


TestLife = Life.TestCase


def test_a_clock_that_is_a_little_behind_loses_no_retry():
    world = World("01:00", once="2020-01-01", retries=1)
    world.hit("00:59", "failed")
    assert world.next_due == at("01:04")
