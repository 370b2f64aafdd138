import json
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import DATA
from webcron.core.schedules import latest_slot, next_slots
from webcron.tasks_file.cron import parse_cron


def test_known_answers():
    cases = json.loads((DATA / "cron-cases.json").read_text())
    assert len(cases) > 70
    for case in cases:
        both = case.get("day_and_weekday", False)
        schedule = parse_cron(case["cron"], case["timezone"], both_days=both)[0]
        slots = next_slots(schedule, datetime.fromisoformat(case["after"]).timestamp(), 5)
        assert [datetime.fromtimestamp(s, UTC).isoformat() for s in slots] == case["expect"], case


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("0 9 * * MON", "00 09 ? * 1"),
        ("0 9 * sept tues,weds,thurs", "0 9 * 9 2-4"),
        ("5/15 * * * *", "5,20,35,50 * * * *"),
        ("0 9 * * sunday", "0 9 * * 7"),
        ("0 9 * * Fri-Mon", "0 9 * * 0,1,5,6"),
        ("0 9 * * Mon-Sun", "0 9 * * *"),
        ("0 9 * * weekend,wed", "0 9 * * 0,3,6"),
        ("0 22-04/2 * * *", "0 0,2,4,22 * * *"),
        ("0 0 1-31 * mon", "@Daily"),
        ("0 0 * * Sun#2", "0\t0  * * 7#2"),
    ],
)
def test_spellings_of_one_schedule_are_equal(one, other):
    assert parse_cron(one, "Europe/Madrid")[0] == parse_cron(other, "Europe/Madrid")[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0 0 * * *", "6 fields"),
        ("0 0 * *", "4 fields"),
        ("@reboot", "@reboot has no meaning"),
        ("@often", "@hourly"),
        ("0 0 30 2 *", "never comes"),
        ("0 0 */31 * Mon#2", "never comes"),
        ("* 2 8-14 3 */7", "never comes"),  # Always in New York's skipped hour.
        ("61 * * * *", '"61" is not a valid minute'),
        ("*/0 * * * *", '"*/0" is not a valid minute'),
        ("0 0 15W * *", '"15w" is not a valid day'),
        ("0 0 L-2 * *", "write L for the last day"),
        ("0 0 * * 9-1", "not a valid weekday"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError) as refusal:
        parse_cron(text, "America/New_York")
    assert message in str(refusal.value)


def test_words_and_warnings():
    assert parse_cron("0 9 13 * fri", "UTC")[1].endswith("13th day of month or on Friday")
    assert parse_cron("0 9 13 * fri", "UTC", both_days=True)[1].endswith("if it's on Friday")
    assert '"every"' in parse_cron("*/90 * * * *", "UTC")[2][0]
    assert parse_cron("*/15 */24 * * *", "UTC")[2] == []


@pytest.mark.parametrize(
    ("text", "words", "warning"),
    [
        ("0 12 31 * *", "31st day", "no day 31"),
        ("0 12 15,30 * *", "30th day", "no day 30"),
        ("0 12 31 1,3 *", "31st day", None),
        ("0 12 11,12,22,23 * *", "12th, the 22nd, and the 23rd", None),
        ("0 0 1-31 * 1", "At 00:00 every day", "runs every day"),
        ("0 0 31 * 1-7", "At 00:00 every day", "runs every day"),
        ("0 0 1-31 * 1-7", "At 00:00 every day", None),
    ],
)
def test_days_in_words(text, words, warning):
    _, said, warnings = parse_cron(text, "UTC")
    assert words in said and [warning in one for one in warnings] == ([True] if warning else [])


# The reference: fields are drawn with the values they stand for, and a clock is walked a minute
# at a time. It parses nothing, and shares no code with webcron or cronsim.

ZONES = ["UTC", "America/New_York", "Europe/Dublin", "America/Santiago", "Australia/Lord_Howe"]
ZONES += ["Asia/Kathmandu", "Africa/Casablanca", "Antarctica/Troll", "America/Havana"]
MINUTE, WALK = timedelta(minutes=1), 3 * 1440


@st.composite
def cron_field(draw, low, high, names="", favourites=()):
    values = list(range(low, high + 1))
    value = st.sampled_from([*favourites * 8, *values])
    step = draw(st.integers(1, 7))
    if draw(st.booleans()):
        return draw(st.sampled_from([("*", set(values)), (f"*/{step}", set(values[::step]))]))

    def spell(number):
        return names.split()[number - low] if names and draw(st.booleans()) else str(number)

    terms, chosen = [], set()
    for first, last in draw(st.lists(st.tuples(value, st.none() | value), min_size=1, max_size=3)):
        run = [first]
        while last is not None and run[-1] != last:
            run.append(run[-1] + 1 if run[-1] < high else low)
        terms.append(spell(first) if last is None else f"{spell(first)}-{spell(last)}/{step}")
        chosen |= set(run[::step])
    return ",".join(terms), chosen


@cache
def interesting_moments(zone):
    days = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days) for days in range(1200)]
    offsets = [day.astimezone(ZoneInfo(zone)).utcoffset() for day in days]
    return [day for day, a, b in zip(days, offsets, offsets[1:], strict=False) if a != b] or days


def reference(fields, both, zone, start):
    (_, minutes), (_, hours), (_, days), (_, months), (_, weekdays) = fields
    stars = [text.startswith("*") for text, _ in fields]

    def matches(wall):
        day = [wall.day in days, wall.isoweekday() % 7 in weekdays]
        day_fits = all(day) if both or stars[2] or stars[4] else any(day)
        return wall.minute in minutes and wall.hour in hours and wall.month in months and day_fits

    def wall_at(moment):
        return moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None)

    furthest = wall_at(start - 200 * MINUTE)
    for count in range(-199, WALK + 1):
        moment = start + count * MINUTE
        newly_reached = []
        while furthest < wall_at(moment):
            newly_reached.append(furthest := furthest + MINUTE)
        walls = [wall_at(moment)] if stars[0] or stars[1] else newly_reached
        if count > 0 and any(map(matches, walls)):
            yield moment.timestamp()


@pytest.mark.slow
@given(
    st.tuples(
        cron_field(0, 59),
        cron_field(0, 23, favourites=(0, 1, 2, 3, 23)),
        st.just(("*", set(range(32)))) | cron_field(1, 31),
        st.just(("*", set(range(13))))
        | cron_field(1, 12, "jan Feb MAR apr may jun jul aug sep oct nov dec"),
        cron_field(0, 6, "sun Mon TUE wed thu fri sat"),
    ),
    st.booleans(),
    st.sampled_from(ZONES),
    st.data(),
)
def test_agrees_with_a_minute_by_minute_walk(fields, both, zone, data):
    start = data.draw(st.sampled_from(interesting_moments(zone)))
    start += data.draw(st.integers(-600, 1500)) * MINUTE
    expected, end = list(reference(fields, both, zone, start)), (start + WALK * MINUTE).timestamp()
    try:
        schedule = parse_cron(" ".join(text for text, _ in fields), zone, both_days=both)[0]
    except ValueError as error:
        assert "never comes" in str(error) and not expected
        return
    before = [start.timestamp() + data.draw(st.floats(0, 59.9)), *expected]
    assert [schedule.after(moment) for moment in before[:-1]] == expected
    assert schedule.after(before[-1]) > end
    if expected:
        assert latest_slot(schedule, expected[0], end) == expected[-1]
