import html
import json
import re
from base64 import b64encode
from datetime import time
from urllib.parse import quote

import jsonschema
import pytest
import pytimeparse2
from hypothesis import given
from hypothesis import strategies as st

from tests.support.simulator import at, messages, parse
from tests.support.strategies import ANYTHING, WORDS
from webcron.secrets import Masker, UnsetVariable, expand, literal, secret_parts
from webcron.tasks_file import values
from webcron.tasks_file.cron import parse_cron
from webcron.tasks_file.keys import SCHEDULES, TASK_KEYS, TOP_KEYS, json_schema
from webcron.tasks_file.parse import parse_file
from webcron.text import parse_duration

GOOD = {"name": "good", "every": "1h", "command": "echo é"}
CLEAN = json.dumps({"tasks": [GOOD | {"retries": 2}]}, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [(90, 90), ("90", 90), ("90s", 90), (" 10\xa0min", 600), ("1h30m", 5400), ("2 Days", 172800)]
    + [("1.5h", 5400), ("10 MIN", 600), ("1 hour, 5 minutes", 3900), ("500ms", 0.5)]
    + [("1w2d3h4m5s6ms", 788645.006), ("2 wks", 1209600), ("1 dy", 86400), ("3 HRS", 10800)]
    + [(".5h", 1800), ("+5 secs", 5), ("1h/30m", 5400), ("250 millis", 0.25), ("1e3", 1000)]
    + [("1 week, 1 day", 691200), ("2mins 1sec", 121), ("10.", 10), ("0", 0)],
)
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(
    "typed",
    [
        "1M",
        "01:30",
        "1 month",
        "2y",
        "soon",
        "",
        "-5",
        "nan",
        "inf",
        "1.2.3s",
        "1,5h",
        1e99,
        "5s 1h",
        "h",
    ],
)
def test_refused_durations_say_what_to_write(typed):
    with pytest.raises(ValueError, match="write"):
        parse_duration(typed)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("02:40", "02:40"), ("2:40", "02:40"), ("2:40 pm", "14:40"), ("2:40\u202fP.M.", "14:40")]
    + [("12am", "00:00"), ("12:30 pm", "12:30"), ("Midnight", "00:00"), ("14h30", "14:30")],
)
def test_times_of_day(typed, meant):
    assert values.time_of_day(typed) == time.fromisoformat(meant)


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2027-03-01 2:56", "01:56"),
        ("2027-03-01T02:56:00+02:00", "00:56"),
        ("2027-03-01T02:56:00.000Z", "02:56"),
        ("2027/3/1 2:56 pm", "13:56"),
        ("1 Mar 2027 02:56", "01:56"),
        ("01-MAR-2027 2:56", "01:56"),
        ("2027 Mar 1, 2:56", "01:56"),
        ("March 1, 2027", "2027-02-28 23:00"),
        ("Monday, March 1st, 2027 at 2:56 PM", "13:56"),
        ("Mon, 01 Mar 2027 02:56:00 GMT", "02:56"),
        ("2nd of Sept. 2027", "2027-09-01 22:00"),
        ("2027-03-01", "2027-02-28 23:00"),
        ("2027-03-28 02:30", "2027-03-28 01:00"),  # Skipped: at the jump.
        ("2027-10-31 02:30", "2027-10-31 00:30"),  # Repeated: the first time.
    ],
)
def test_dates_in_madrid(typed, utc):
    assert values.moment(typed, "Europe/Madrid") == at(utc)


@pytest.mark.parametrize("typed", ["2027-03-01", "March 1, 2027", "1 Mar 2027"])
def test_an_end_with_no_time_includes_its_day(typed):
    assert values.end_moment(typed, "UTC") == at("2027-03-02 00:00") - 0.001


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", " // note\r\n").encode(),
        CLEAN.replace("\n", " // note\r").encode(),
        CLEAN.replace("2\n", '"2", /* twice */ "timeout": null,\n').replace("]", ",]").encode(),
        CLEAN.replace('"good"', '" good "').replace("2\n", '2.0, "enabled": "Yes"').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(raw):
    parsed = parse_file(raw, "tasks.json")
    assert parsed.problems == []
    assert parsed.tasks == parse_file(CLEAN.encode(), "tasks.json").tasks != {}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "the file is empty"),
        (b'{"tasks": [\n  {"name": "a" "every": 1}]}', "line 2, column 15: a comma is missing"),
        (CLEAN.encode("cp1252"), "line 6, column 24: this is not UTF-8"),
        (rb'{"tasks": [{"cwd": "C:\shop"}]}', "backslash"),
        ("{“tasks”: []}".encode(), "plain double quotes"),
        (b'# mine\n{"tasks": []}', "line 1, column 1: comments begin with //"),
        ('{"a": "b”, "tasks": []}'.encode(), "column 9: this is a curly quote"),
        ('{"a": "b”\n}'.encode(), "column 9: this is a curly quote"),
        ('{"tasks”: []}'.encode(), "column 8: this is a curly quote"),
        ('{"tasks":\xa0[]}'.encode(), "unusual space"),
        (b'/* a\r\nb */ {"tasks": [,]}', "line 2, column 17: a value"),
        (b'{"tasks": [True]}', "lower case"),
        (b'{"tasks": [NaN]}', "column 12: NaN is not a number"),
        (rb'{"tasks": ["\ud800"]}', "half a character"),
        (b'{"tasks": [', "ends too early"),
        pytest.param(b"/* " * 300_000, "never closed", id="open comments"),
        pytest.param(b'"' + b'\\"' * 400_000, "closing quote", id="open text"),
        (b"[]", '{"tasks"'),
        (b"{}", '"tasks": it is missing'),
        (b'{"tasks": [], "tasks": []}', "repeated"),
        (b'{"tasks": [], "timezone": "Madrid"}', '"timezone": "Madrid" is not a time zone'),
        (b'{"tasks": [], "budget": 1e999}', "too large"),
        pytest.param(b"[" * 500_000, "nested", id="very deep"),
        (b"[" * 40 + b"]" * 40, "nested"),
        pytest.param(json.dumps({"tasks": [GOOD] * 1001}).encode(), "1,000", id="many"),
    ],
)
def test_a_bad_file_is_one_problem(raw, message):
    parsed = parse_file(raw, "tasks.json")
    assert parsed.options is None
    assert len(parsed.problems) == 1 and message in messages(parsed)[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"enabeld": False}, "did you mean `enabled`?"),
        ({"disabled": True}, "did you mean `enabled`?"),
        ({"interval": 5}, "did you mean `every`?"),
        ({"weekly": "Fri 5:30 pm"}, 'write "daily": "17:30", "days": "fri"'),
        ({"every": "Tuesday"}, 'write "daily": "09:00", "days": "tuesday"'),
        ({"monthly": 1}, '"cron": "0 9 1 * *"'),
        ({"retryDelay": 5}, "did you mean `retry_delay`?"),
        ({"notify": "x"}, "write a mail address"),
        ({"budget": "20s"}, "belongs at the top level"),
        (
            {"every": None},
            'one of "daily", "every", "cron", "once", "after", "on_demand" is needed',
        ),
        ({"cron": "@daily"}, "keep one of them"),
        ({"every": 0.5}, '"every": it must be at least 1 second'),
        ({"every": True}, 'write it like "10m"'),
        ({"start": "01/03/2027"}, '"start": "01/03/2027" is ambiguous'),
        ({"start": "2027-02-30"}, "is not a date and time"),
        ({"start": "30 Feb 2027"}, "is not a date and time"),
        ({"start": "1 Mar 27"}, "it needs a year"),
        ({"start": "March 2027"}, "a month and a day"),
        ({"start": "Tue 1 Mar 2027"}, "that day is a Monday"),
        ({"every": None, "daily": "25:00"}, "not a time of day"),
        ({"timeout": "2h"}, "at most 1 hour"),
        ({"every": None, "on_demand": False}, "is needed"),
        ({"every": None, "after": "god"}, 'did you mean "good"?'),
        ({"every": None, "after": "bad"}, "in a circle"),
        ({"days": "mon"}, 'only works with "daily"'),
        ({"every": None, "daily": "9:00", "days": [1, 15]}, 'For days of the month, use "cron"'),
        ({"every": None, "daily": []}, "1 to 100 times"),
        ({"start": "2027-03-02", "until": "2027-03-01"}, "would never run"),
        ({"wall_clock": True}, "whole days"),
        ({"catch_up": 1001}, "1 to 1000"),
        ({"retries": -1}, "whole number"),
        ({"retries": 1.5}, "whole number"),
        ({"enabled": "maybe"}, "neither true nor false"),
        ({"command": []}, "empty"),
        ({"command": None, "url": "ftp://x"}, "http://"),
        ({"command": None, "call": "reports.send"}, "module:function"),
        ({"env": {"A=B": "c"}}, "not a valid name"),
        ({"timezone": "../../etc/passwd"}, "not a time zone"),
    ],
)
def test_a_bad_task_stops_alone(keys, message):
    parsed = parse(GOOD | {"name": "bad"} | keys, GOOD)
    assert list(parsed.tasks) == ["good"]
    [problem] = messages(parsed)
    assert problem.startswith('Task "bad"') and message in problem


def test_repeated_names_and_keys():
    parsed = parse(GOOD, GOOD | {"name": "other"}, GOOD)
    assert list(parsed.tasks) == ["other"] and "repeated" in messages(parsed)[0]
    raw = b'{"tasks": [{"name": "a", "every": 5, "command": "x", "env": {"A": "1", "A": "2"}}]}'
    assert messages(parse_file(raw, "f")) == ['Task "a", key "A": it is repeated: keep one']


@pytest.mark.parametrize("key", ["body", "method"])
def test_a_key_that_changes_nothing_is_a_warning(key):
    parsed = parse(GOOD | {key: "POST"})
    assert list(parsed.tasks) == ["good"] and not messages(parsed)
    assert f'"{key}"' in messages(parsed, "warning")[0]


def test_the_schema_takes_what_the_reader_takes():
    validator = jsonschema.Draft202012Validator(json_schema())
    validator.check_schema(json_schema())
    examples = {key: json.loads(TASK_KEYS[key].example) for key in TASK_KEYS}
    for key, example in examples.items():
        others = {"every": None} if key in SCHEDULES and key != "every" else {}
        others |= {"every": None, "daily": "9:00"} if key == "days" else {}
        others |= {"every": "2w"} if key == "wall_clock" else {}
        others |= {"command": None} if key in ("url", "call") else {}
        entry = GOOD | others | {key: example}
        assert not messages(parse(entry, GOOD | {"name": "dump"})) and validator.is_valid(
            {"tasks": [entry]}
        )
    wrong = [{"every": None}, {"cron": "@daily"}, {"name": None}, {"env": []}, {"timeout": {}}]
    wrong += [{"timout": 5}, {"method": "FETCH"}, {"enabled": "maybe"}, {"retries": 101}]
    for bad in wrong:
        assert parse(GOOD | bad).problems and not validator.is_valid({"tasks": [GOOD | bad]})


@pytest.mark.parametrize(
    ("typed", "seconds"), [("day", 86400), ("Hour", 3600), ("every 5 min", 300), ("weekly", 604800)]
)
def test_periods(typed, seconds):
    assert TASK_KEYS["every"].parse(typed) == seconds


def test_variables():
    value = {"a": ["${KEY}/$${KEY}/$KEY", 5]}
    assert expand(value, {"KEY": "${OTHER}"}) == {"a": ["${OTHER}/${KEY}/$KEY", 5]}
    with pytest.raises(UnsetVariable, match="KEY"):
        expand(value, {})
    assert expand(literal("${A} $${B}"), {}) == "${A} $${B}"


def test_the_parts_of_a_secret_that_a_server_may_echo():
    parts = secret_parts("https://example.org/hook/s3cret-token?key=0123456789&format=markdown")
    assert Masker(parts)("/hook/s3cret-token 0123456789 markdown") == "/hook/*** *** markdown"
    assert secret_parts("Bearer abcdefghij") == ["abcdefghij"]


def test_masking():
    mask = Masker(["p@ss wörd/1", "short"])
    assert mask("p@ss wörd/1 p%40ss+w%C3%B6rd%2F1 p@ss%20w%c3%b6rd/1 short") == "*** *** *** short"
    assert mask(json.dumps(["p@ss wörd/1", "p@ss wÃ¶rd/1"])) == '["***", "***"]'
    assert mask("a p@ss wörd/1 b", keep_from=6) == "*** b"


@given(st.lists(WORDS | st.just("*"), min_size=5, max_size=5).map(" ".join), st.booleans())
def test_fuzz_cron(text, both):
    try:
        schedule, words, _ = parse_cron(text, "America/Santiago", both_days=both)
    except ValueError as error:
        assert any(cause in str(error) for cause in ("fields", "valid", "never", "is not one"))
    else:
        assert words and schedule.after(at("00:00")) > at("00:00")


@pytest.mark.slow
@given(
    st.dictionaries(st.sampled_from(list(TASK_KEYS)), ANYTHING, max_size=3),
    st.dictionaries(st.sampled_from(list(TOP_KEYS)), ANYTHING, max_size=1),
)
def test_fuzz_values(keys, top):
    raw = json.dumps({"tasks": [GOOD | keys]} | top).encode()
    parsed = parse_file(raw, "tasks.json")
    assert parsed.problems or parsed.tasks or top.get("tasks") == []


@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.binary(max_size=4))
def test_fuzz_bytes(position, length, inserted):
    raw = CLEAN.encode()
    parsed = parse_file(raw[:position] + inserted + raw[position + length :], "tasks.json")
    assert parsed.problems or parsed.tasks


@given(st.lists(st.sampled_from([*"0159. ,/+wdhms", "ms", "min", "days", " hour"]), max_size=7))
def test_every_duration_of_the_first_release_keeps_its_meaning(parts):
    text = " ".join("".join(parts).split())
    if not re.search(r"\.\d*\.|\.\D", text) and 0 <= (pytimeparse2.parse(text) or -1) < 10**8:
        assert parse_duration(text) == round(pytimeparse2.parse(text), 3)


@pytest.mark.parametrize(
    "key", ["between", "depends_on", "dependsOn", "only_if", "not_before", "end_date", "max_runs"]
)
def test_a_key_that_sounds_like_a_limit_stops_the_task(key):
    parsed = parse(GOOD | {key: "x"})
    assert not parsed.tasks and f'key "{key}"' in messages(parsed)[0]


@pytest.mark.parametrize(
    ("keys", "warns"),
    [({"command": line}, True) for line in ("job &", "nohup job >log 2>&1 & # x", "job & disown")]
    + [({"command": line}, False) for line in ("a && b", "a & b & wait", "a 2>&1", r"echo \&")]
    + [
        ({"every": "2w", "timezone": "Europe/Madrid", "wall_clock": v}, v is None)
        for v in (None, 0, 1)
    ]
    + [({"timezone": zone}, zone != "UTC") for zone in ("EST", "Etc/GMT+5", "UTC")]
    + [({"command": line}, True) for line in ("php tools\new\report.php", ["php", "a\test.php"])]
    + [({"command": "cd shop\nmake\n./a.sh"}, False), ({"cwd": "C:\temp"}, True)]
    + [({"notify_on": "never"}, False)]
    + [({"every": "2w", "timezone": "Asia/Tokyo"}, False)]
    + [({"command": ["sh", "-c", "job &"]}, True), ({"notify_on": "Output"}, False)],
)
def test_warnings(keys, warns):
    parsed = parse(GOOD | keys)
    assert parsed.tasks and len(messages(parsed, "warning")) == warns


SECRET = "k3y/with+odd&<é>'\"\\ =chars"


@pytest.mark.parametrize(
    "echo",
    [
        lambda text: json.dumps(text).replace("/", r"\/"),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: json.dumps(text).replace("&", r"\u0026").replace("<", r"\u003C"),
        html.escape,
        lambda text: html.escape(text).replace("/", "&#x2F;").replace("é", "&eacute;"),
        lambda text: quote(quote(text, safe=""), safe=""),
        lambda text: repr(text.encode()),
        lambda text: b64encode(f"user:{text}".encode()).decode(),
        lambda text: b64encode(text.encode()).decode(),
    ],
)
def test_a_secret_is_masked_in_each_form_in_which_it_comes_back(echo):
    masked = Masker([SECRET])(echo(SECRET))
    assert "***" in masked and len(masked) < 16


def test_a_file_may_have_eight_lanes():
    lanes = [*"abcdefgh", " A", "i"]
    parsed = parse(*(GOOD | {"name": str(n), "lane": lane} for n, lane in enumerate(lanes)))
    assert len(parsed.tasks) == 9 and messages(parsed)[0].startswith('Task "9", key "lane"')
