import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from msgspec.structs import replace

from tests.support.simulator import Simulator, at, due_tasks, parse
from webcron.alerts import rules as alert_rules
from webcron.alerts.messages import compose
from webcron.alerts.models import Alert
from webcron.core import claims, health, outcomes
from webcron.core.attempts import AttemptResult, RunningAttempt
from webcron.core.claims import PassRules
from webcron.core.due import clock_was_corrected, next_due
from webcron.core.forecast import forecast
from webcron.core.outcomes import INTERRUPTED
from webcron.core.problems import Problem
from webcron.core.request_state import RequestState
from webcron.core.schedules import Once
from webcron.core.upkeep import run_upkeep
from webcron.tasks_file.parse import parse_file

SYNC = {"daily": "02:40", "retries": 2, "retry_delay": "1h"}
TOMORROW = "2027-03-02 02:40"


def test_the_nightly_sync():
    simulator = Simulator(**SYNC)
    for now in ("02:40", "03:40", "04:40"):
        assert (
            simulator.hit(at(now) - 1) is None
            and simulator.titles() == simulator.problems(now) == []
        )
        assert simulator.hit(now, "failed", message="exit status 1", output="boom") == at("02:40")
    assert simulator.titles() == ["job failed"]
    assert (
        "exit status 1" in simulator.state.alerts[0].body
        and "boom" in simulator.state.alerts[0].body
    )
    assert simulator.problems("05:00") == ['Task "job" failed: exit status 1']
    assert simulator.next_due == simulator.hit(TOMORROW) == at(TOMORROW)
    simulator.hit("2027-03-03 02:40")
    assert [one.attempt for one in simulator.attempts] == [1, 2, 3, 1, 1]
    assert (
        simulator.titles() == ["job failed", "job recovered"] and simulator.problems(TOMORROW) == []
    )


@pytest.mark.parametrize(
    ("keys", "attempt", "result", "due", "failures", "failing"),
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
        ({}, 1, AttemptResult("failed", "why", gave_up=True), TOMORROW, 0, "why"),
        ({}, 2, AttemptResult("rescheduled", reschedule_at=0), "03:00", 0, None),
        (
            {},
            1,
            AttemptResult("rescheduled", reschedule_at=at("2027-03-09 00:00")),
            "2027-03-09 00:00",
            0,
            None,
        ),
        ({"retries": 100, "retry_backoff": 100}, 100, AttemptResult("failed"), TOMORROW, 100, None),
    ],
)
def test_what_follows_an_outcome_at_three(keys, attempt, result, due, failures, failing):
    state = Simulator(**SYNC | keys).state
    state.tasks["job"] = state.tasks["job"].with_failure(attempts=attempt - 1)
    running = claims.claim(state, "job", at("02:40"), PassRules())
    outcomes.finish(state, "job", running, result, at("03:00"))
    record = state.tasks["job"]
    assert (next_due(state, record), record.failure.attempts, record.failure.message) == (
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
    assert simulator.attempts[-1].attempt == 3


def test_reschedule_replaces_the_schedule_once():
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "rescheduled", reschedule_at=at("02:30"))
    assert [simulator.hit(now) for now in ("02:00", "02:35", "03:00")] == [
        None,
        at("02:30"),
        at("03:00"),
    ]


@pytest.mark.parametrize("event", ["pause", "manual success"])
def test_what_resets_the_count(event):
    simulator = Simulator(**SYNC)
    simulator.hit("02:40", "failed")
    if event == "pause":
        simulator.pause("03:00")
        simulator.pause("03:01", False)
    else:
        simulator.hit("03:00", source="manual")
    assert simulator.hit("03:40") is None
    assert simulator.hit(TOMORROW) and simulator.attempts[-1].attempt == 1


def test_a_manual_run_never_retries_alerts_or_moves_the_schedule():
    simulator = Simulator(**SYNC | {"retries": 0})
    simulator.hit("01:00", "failed", source="manual")
    simulator.hit("01:01", "rescheduled", source="manual", reschedule_at=at("09:00"))
    assert (simulator.next_due, simulator.titles(), simulator.problems("01:02")) == (
        at("02:40"),
        [],
        [],
    )
    simulator.hit("02:40", "failed")
    simulator.hit("03:00", source="manual")
    assert (simulator.titles(), simulator.problems("03:00")) == (["job failed"], [])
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
        alert_rules.add_due(simulator.state, [Problem("file", p, key=p) for p in problems], at(now))
    assert simulator.titles() == ["1 problem", "2 problems", "1 problem", "recovered"]


def test_an_undelivered_alert_is_a_problem_after_an_hour_and_never_expires():
    simulator = Simulator(once="2020-01-01")
    simulator.hit("00:00", "failed")
    tries = []
    for now in range(int(at("00:00")), int(at("2027-03-03 00:00")), 10):
        if due := alert_rules.claim_due(simulator.state, now, 20):
            assert alert_rules.claim_due(simulator.state, now + 19, 20) == []
            alert_rules.record_delivery(simulator.state, [replace(due[0], error="down")], now)
            tries.append(now - at("00:00"))
    assert tries[:3] == [0, 60, 120] and tries[-1] - tries[-2] == 900 and tries[-1] > 47 * 3600
    assert len(simulator.problems("00:59")) == len(simulator.problems("00:59", "warning")) == 1
    assert simulator.problems("01:01")[1] == "1 alert not delivered yet. down."


def test_a_recovery_waits_while_its_failure_is_being_sent():
    simulator = Simulator(every="10s")
    simulator.hit("00:00", "failed")
    sending = alert_rules.claim_due(simulator.state, at("00:00"), 20)
    simulator.hit("00:00:10")
    assert alert_rules.claim_due(simulator.state, at("00:00:10"), 20) == []
    alert_rules.record_delivery(simulator.state, sending, at("00:00:15"))
    assert [a.good_news for a in alert_rules.claim_due(simulator.state, at("00:01:10"), 20)] == [
        True
    ]


@given(st.lists(st.booleans(), max_size=60))
@example([False, True] * 30)
def test_flapping_sends_four_messages_an_hour_at_most_and_the_last_is_true(successes):
    simulator, now = Simulator(every="5m"), at("00:00")
    for success in successes:
        simulator.hit(now, "ok" if success else "failed")
        alert_rules.add_due(simulator.state, [], now)
        assert success or simulator.titles()[-1] == "job failed"
        now += 300
    alert_rules.add_due(simulator.state, [], now + 3600)
    times = [alert.created for alert in simulator.state.alerts]
    assert all(later - time >= 3600 for time, later in zip(times, times[4:], strict=False))
    assert not times or simulator.state.alerts[-1].good_news == successes[-1]


def test_a_problem_that_changes_its_wording_alerts_once():
    simulator = Simulator(every="1h")
    text = json.dumps(
        {"notify": "json://x", "tasks": [{"name": "job", "every": 9, "command": "x"}]}
    )
    for length in range(len(text) + 1):
        simulator.load("00:00", parsed := parse_file(text[:length].encode(), "tasks.json"))
        alert_rules.add_due(simulator.state, parsed.problems, at("00:00") + length)
    assert simulator.titles() == ["1 problem", "recovered"]


def test_a_reschedule_after_a_failure_is_not_called_a_success():
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "failed")
    simulator.hit("01:00", "rescheduled")
    assert simulator.titles() == ["job failed", "job was rescheduled"]
    assert "succeeded" not in simulator.state.alerts[1].body


@pytest.mark.parametrize(
    ("notify_on", "titles"),
    [
        ("failure", "failed, recovered"),
        ("never", ""),
        ("output", "ran: ok, failed, ran: failed, recovered"),
        ("always", "ran: ok, ran: ok, failed, ran: failed, ran: failed, recovered, ran: ok"),
    ],
)
def test_notify_on(notify_on, titles):
    simulator = Simulator(every="1h", notify_on=notify_on)
    runs = [
        ("ok", "\n"),
        ("ok", "hi"),
        ("failed", "hi"),
        ("failed", "hi"),
        ("failed", ""),
        ("ok", ""),
    ]
    for hour, (outcome, output) in enumerate(runs):
        simulator.hit(f"0{hour}:00", outcome, output=output)
    assert ", ".join(simulator.titles()).replace("job ", "") == titles


def test_a_digest_names_every_task_and_keeps_the_end_of_an_output():
    output = "x" * 2000 + "the end"
    failures = [Alert(f"t{n}", f"t{n} failed", "it failed", 0, 0, output=output) for n in range(20)]
    [one], [all_of_them] = compose(failures[:1], 300), compose(failures, 1000)
    assert (
        len(one.body) == 300 and one.body.startswith("it failed") and one.body.endswith("the end")
    )
    assert all_of_them.title == "20 tasks failed" and len(all_of_them.body) <= 1000
    assert all(f"t{n} failed" in all_of_them.body for n in range(20))


SCHEDULES = [{"every": "10m"}, {"every": "1h"}, {"every": "20m", "start": "2020-01-01"}]
SCHEDULES += [{"cron": "*/10 * * * *"}, {"daily": "02:40", "timezone": "Europe/Madrid"}]
SCHEDULES += [{"once": "2027-03-01 00:20"}, {"once": "2020-01-01"}, {"every": "nonsense"}]
SCHEDULES += [{"daily": "02:40"}, {"once": "2027-03-01 00:20", "timezone": "America/Lima"}]
EXTRAS = {"retries": st.integers(0, 2), "max_late": st.just(300), "min_gap": st.just(700)}
EXTRAS["catch_up"] = st.just(3)


class TaskLifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.simulator, self.started = at("00:00"), Simulator(every="10m"), set()

    @rule(
        gap=st.sampled_from([1, 29, 300, 580, 600, 3600, 86400]),
        outcome=st.sampled_from(["ok", "failed", "failed", "interrupted", "rescheduled"]),
    )
    def hit(self, gap, outcome):
        self.now += gap
        before = self.simulator.record.position
        slot = self.simulator.hit(self.now, outcome, reschedule_at=self.now + 100.5)
        if isinstance(slot, float) and before.reschedule_at is None:
            attempt = self.simulator.attempts[-1].attempt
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
        self.simulator.load(self.now, parse())

    @rule(paused=st.sampled_from([True, False, False]))
    def pause(self, paused):
        self.simulator.pause(self.now, paused)

    @rule(outcome=st.sampled_from(["ok", "failed"]))
    def run_by_hand(self, outcome):
        self.simulator.hit(self.now, outcome, source="manual")

    @rule(back=st.sampled_from([60, 3000, 40000]))
    def set_the_clock_back(self, back):
        self.now -= back
        if clock_was_corrected(self.simulator.record, self.now):
            self.started = {slot for slot in self.started if slot <= self.now}
        run_upkeep(self.simulator.state, self.now)

    @rule()
    def lose_the_runner(self):
        attempt = claims.claim(self.simulator.state, "job", self.now, PassRules())
        if isinstance(attempt, RunningAttempt):
            self.started.add(attempt.slot)
            self.worker_and_runner_agree()
            outcomes.finish(self.simulator.state, "job", attempt, INTERRUPTED, self.now)

    @invariant()
    def worker_and_runner_agree(self):
        """The worker starts a runner exactly when that runner's pass would change the state."""
        before, requests = self.simulator.state, RequestState(last_hit=self.now)
        state = before.copy()
        run_upkeep(state, self.now)
        if attempt := state.tasks["job"].claim:
            outcomes.finish(state, "job", attempt, INTERRUPTED, self.now)
        for name in due_tasks(state, self.now, PassRules()):
            assert claims.claim(state, name, self.now, PassRules())
        alert_rules.add_due(state, health.assess(state, requests, [], self.now), self.now)
        alert_rules.claim_due(state, self.now, 20)
        has_work = forecast(before, requests, [], self.now).first_at <= self.now
        assert bool(has_work) == (state != before)
        alert_rules.add_due(before, health.assess(before, requests, [], self.now), self.now)
        before.alerts = []  # Delivered, or they would be due at every step.

    @invariant()
    def an_enabled_task_has_a_next_run(self):
        record = self.simulator.record
        if (
            record.is_active
            and not record.definition.broken
            and not isinstance(record.schedule, Once)
        ):
            assert self.simulator.next_due < self.now + 4 * 86400


TestTaskLifecycle = TaskLifecycle.TestCase


def test_a_clock_that_is_a_little_behind_loses_no_retry():
    simulator = Simulator("01:00", once="2020-01-01", retries=1)
    simulator.hit("00:59", "failed")
    assert simulator.next_due == at("01:04")


@pytest.mark.parametrize("event", ["zone", "pause", "undone edit"])
@pytest.mark.parametrize("outcome", ["failed", "rescheduled"])
def test_unfinished_work_that_no_slot_would_replace_is_kept(event, outcome):
    keys = {"once": "2027-03-01 3:00", "retries": 1}
    simulator = Simulator(**keys)
    simulator.hit("03:00", outcome, reschedule_at=at("03:05"))
    if event == "zone":
        simulator.define("03:01", **keys, timezone="Asia/Tokyo")
    elif event == "pause":
        simulator.pause("03:01")
        simulator.pause("03:06", False)
    else:
        simulator.define("03:01", daily="9:00")
        simulator.define("03:02", **keys)
    assert simulator.hit("03:10") and simulator.hit("03:20") is None


def test_a_failure_after_a_manual_success_is_alerted():
    simulator = Simulator(every="1h")
    simulator.hit("00:00", "failed")
    simulator.hit("00:30", source="manual")
    simulator.hit("01:00", "failed")
    assert simulator.titles() == ["job failed"] * 2


def test_a_full_queue_of_reports_that_nobody_could_send_is_a_problem():
    simulator = Simulator(every="10s", notify_on="output")
    for second in range(0, 3700, 10):
        simulator.hit(at("00:00") + second, output="x" * 8000)
    assert (
        len(simulator.state.alerts) < 250
        and "not delivered" in simulator.problems("01:02", delivered=False)[0]
    )


def test_a_sites_first_destination_hears_of_a_failure_that_a_client_knows():
    simulator = Simulator(**(keys := {"every": "1h", "notify": "json://client"}))
    simulator.load("00:00", parse({"name": "job", "command": "true", **keys}))
    simulator.hit("00:00", "failed")
    simulator.define("00:30", **keys)
    for now in ("01:00", "02:00"):
        simulator.hit(now, "failed")
    assert [one.created for one in simulator.state.alerts if one.is_for_site] == [at("01:00")]
