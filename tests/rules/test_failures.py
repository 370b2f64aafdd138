import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from msgspec.structs import replace

from tests.rules.simulator import Simulator, at, read
from webcron.core import alerts, reconcile, scheduling
from webcron.core.models import AttemptResult
from webcron.core.schedules import Once

SYNC = {"daily": "02:40", "retries": 2, "retry_delay": "1h"}
TOMORROW = "2027-03-02 02:40"


def test_the_nightly_sync():
    simulator = Simulator(**SYNC)
    for now in ("02:40", "03:40", "04:40"):
        assert (
            simulator.hit(at(now) - 1) is None
            and simulator.titles() == simulator.verdict(now) == []
        )
        assert simulator.hit(now, "failed", message="exit status 1", output="boom") == at("02:40")
    assert simulator.titles() == ["job failed"]
    assert (
        "exit status 1" in simulator.state.alerts[0].body
        and "boom" in simulator.state.alerts[0].body
    )
    assert simulator.verdict("05:00") == ['Task "job" failed: exit status 1']
    assert simulator.next_due == simulator.hit(TOMORROW) == at(TOMORROW)
    simulator.hit("2027-03-03 02:40")
    assert [claim.attempt for claim in simulator.claims] == [1, 2, 3, 1, 1]
    assert (
        simulator.titles() == ["job failed", "job recovered"] and simulator.verdict(TOMORROW) == []
    )


@pytest.mark.parametrize(
    ("keys", "attempt", "ending", "due", "failures", "failing"),
    [
        ({}, 1, AttemptResult("ok"), TOMORROW, 0, None),
        ({}, 1, AttemptResult("failed"), "04:00", 1, None),
        ({}, 2, AttemptResult("timeout"), "04:00", 2, None),
        ({"retry_backoff": 3}, 2, AttemptResult("failed"), "06:00", 2, None),
        ({"retry_delay": "2d"}, 1, AttemptResult("failed"), TOMORROW, 1, None),
        ({"min_gap": "2h"}, 1, AttemptResult("failed"), "04:40", 1, None),
        ({}, 1, AttemptResult("interrupted"), "03:40:15", 1, None),
        ({"retries": 0}, 1, AttemptResult("interrupted"), TOMORROW, 0, "interrupted"),
        ({}, 3, AttemptResult("failed", "why"), TOMORROW, 0, "why"),
        ({}, 1, AttemptResult("failed", "why", final=True), TOMORROW, 0, "why"),
        ({}, 2, AttemptResult("rescheduled", again=0), "03:00", 0, None),
        (
            {},
            1,
            AttemptResult("rescheduled", again=at("2027-03-09 00:00")),
            "2027-03-09 00:00",
            0,
            None,
        ),
        ({"retries": 100, "retry_backoff": 100}, 100, AttemptResult("failed"), TOMORROW, 100, None),
    ],
)
def test_what_follows_an_outcome_at_three(keys, attempt, ending, due, failures, failing):
    record = replace(Simulator(**SYNC | keys).record, failures=attempt - 1)
    record = scheduling.start(record, at("02:40"), 15, "tick")
    record = scheduling.finish(record, record.running, ending, at("03:00"))
    assert (scheduling.next_due(record), record.failures, record.failing) == (
        at(due),
        failures,
        failing,
    )


def test_a_retry_takes_a_newer_slot_and_ignores_max_late():
    simulator = Simulator(every="10m", retries=5, retry_delay="4m", max_late="1m")
    hits = ["00:00", "00:03:59", "00:08", "00:15"]
    assert [simulator.hit(now, "failed") for now in hits] == [
        at("00:00"),
        None,
        at("00:00"),
        at("00:10"),
    ]
    assert simulator.claims[-1].attempt == 3


def test_reschedule_replaces_the_schedule_once():
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "rescheduled", again=at("02:30"))
    assert [simulator.hit(now) for now in ("02:00", "02:35", "03:00")] == [
        None,
        at("02:30"),
        at("03:00"),
    ]


@pytest.mark.parametrize("event", ["pause", "edit", "manual success"])
def test_what_resets_the_count(event):
    simulator = Simulator(**SYNC)
    simulator.hit("02:40", "failed")
    if event == "pause":
        simulator.pause("03:00")
        simulator.pause("03:01", False)
    elif event == "edit":
        simulator.define("03:00", **SYNC | {"daily": "02:39"})
    else:
        simulator.hit("03:00", source="manual")
    assert simulator.hit("03:40") is None
    assert simulator.hit(TOMORROW) and simulator.claims[-1].attempt == 1


def test_a_manual_run_never_retries_alerts_or_moves_the_schedule():
    simulator = Simulator(**SYNC | {"retries": 0})
    simulator.hit("01:00", "failed", source="manual")
    simulator.hit("01:01", "rescheduled", source="manual", again=at("09:00"))
    assert (simulator.next_due, simulator.titles(), simulator.verdict("01:02")) == (
        at("02:40"),
        [],
        [],
    )
    simulator.hit("02:40", "failed")
    simulator.hit("03:00", source="manual")
    assert (simulator.titles(), simulator.verdict("03:00")) == (["job failed"], [])
    simulator.hit(TOMORROW)
    assert simulator.titles() == ["job failed", "job recovered"]


def test_a_lasting_failure_alerts_every_twelve_hours():
    simulator = Simulator(every="1h")
    for hour in range(25):
        simulator.hit(at("00:00") + 3600 * hour, "failed")
    assert [(alert.created - at("00:00")) / 3600 for alert in simulator.state.alerts] == [0, 12, 24]


def test_alerts_about_problems():
    simulator = Simulator(every="1h")
    for now, problems in {
        "00:00": "a",
        "01:00": "ab",
        "02:00": "b",
        "13:00": "b",
        "14:00": "",
        "15:00": "",
    }.items():
        alerts.about_problems(simulator.state, list(problems), at(now))
    assert simulator.titles() == ["1 problem", "2 problems", "1 problem", "recovered"]


def test_an_undelivered_alert_is_tried_a_minute_or_more_apart_for_a_day():
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "failed")
    tries = []
    for now in range(int(at("00:00")), int(at("2027-03-02 01:00")), 10):
        if due := alerts.take_due(simulator.state, now, 20):
            assert alerts.take_due(simulator.state, now + 19, 20) == []
            alerts.settle(simulator.state, due, {"mail"}, now)
            tries.append(now - at("00:00"))
    assert tries[:3] == [0, 60, 120] and 23.7 < tries[-1] / 3600 < 24 and not simulator.state.alerts


def test_a_recovery_waits_for_its_failure():
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "failed")
    simulator.hit("01:00")
    failed, recovered = simulator.state.alerts
    assert alerts.owed([recovered], [replace(failed, sent_to=["mail"])], "mail") == [recovered]
    assert alerts.owed([recovered], [replace(failed, sent_to=["mail"])], "chat") == []


SCHEDULES = [{"every": "10m"}, {"every": "1h"}, {"every": "20m", "start": "2020-01-01"}]
SCHEDULES += [{"cron": "*/10 * * * *"}, {"daily": "02:40", "timezone": "Europe/Madrid"}]
SCHEDULES += [{"once": "2027-03-01 00:20"}, {"once": "2020-01-01"}, {"every": "nonsense"}]
EXTRAS = {"retries": st.integers(0, 2), "max_late": st.just(300), "min_gap": st.just(700)}


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.simulator, self.started = at("00:00"), Simulator(every="10m"), set()

    @rule(
        gap=st.sampled_from([1, 29, 300, 580, 600, 3600, 86400]),
        outcome=st.sampled_from(["ok", "failed", "failed", "interrupted", "rescheduled"]),
    )
    def hit(self, gap, outcome):
        self.now += gap
        before = self.simulator.record
        slot = self.simulator.hit(self.now, outcome, again=self.now + 100.5)
        if isinstance(slot, float) and before.rescheduled_at is None:
            attempt = self.simulator.claims[-1].attempt
            assert slot not in self.started or (attempt > 1 and slot == before.slot)
            assert slot <= self.now + 30
            self.started.add(slot)

    @rule(
        schedule=st.sampled_from(SCHEDULES),
        extras=st.fixed_dictionaries({}, optional=EXTRAS),
        on=st.booleans(),
    )
    def edit(self, schedule, extras, on):
        self.simulator.define(self.now, **schedule, **extras, enabled=on or bool(extras))

    @rule()
    def remove(self):
        self.simulator.load(self.now, read())

    @rule(paused=st.sampled_from([True, False, False]))
    def pause(self, paused):
        self.simulator.pause(self.now, paused)

    @rule(outcome=st.sampled_from(["ok", "failed"]))
    def run_by_hand(self, outcome):
        self.simulator.hit(self.now, outcome, source="manual")

    @rule(back=st.sampled_from([60, 3000, 40000]))
    def set_the_clock_back(self, back):
        self.now -= back
        if self.now < reconcile.clock_trusted_from(self.simulator.record):
            self.started = {slot for slot in self.started if slot <= self.now}
        reconcile.tidy(self.simulator.state, self.now)

    @invariant()
    def an_enabled_task_has_a_next_run(self):
        record = self.simulator.record
        if record.is_active and not record.broken and not isinstance(record.schedule, Once):
            assert self.simulator.next_due < self.now + 86400 + 4 * 3600


TestLife = Life.TestCase


def test_a_clock_that_is_a_little_behind_loses_no_retry():
    simulator = Simulator("01:00", once="2020-01-01", retries=1)
    simulator.hit("00:59", "failed")
    assert simulator.next_due == at("01:04")
