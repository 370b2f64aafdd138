"""What people type, or paste from other schedulers, gets a message that says what to write."""

import pytest

from tests.support.parsing import parsed


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"from": "2027-12-01"}, "`start`"),
        ({"begin": "2027-12-01"}, "`start`"),
        ({"suspend": True}, '"enabled": false'),
        ({"colour": "red"}, '"x-colour"'),
        ({"cron": "0 0 8 ? * 2#1"}, "Sunday as 1"),
        ({"cron": "cron(45 13 ? * 1,2 *)"}, "Sunday as 1"),
        ({"cron": "rate(1 hour)"}, '"every": "1 hour"'),
        ({"cron": "every 24 hours"}, '"every": "24 hours"'),
        ({"cron": "@every 1h"}, '"every": "1h"'),
        ({"cron": "CRON_TZ=UTC 0 3 * * *"}, '"timezone": "UTC", "cron": "0 3 * * *"'),
        ({"every": "0 3 * * *"}, '"cron"'),
        ({"after": ["a", "b"]}, "exactly one"),
        ({"every": "10m", "start": "09:00", "until": "17:00"}, '"cron": "*/10 9-16 * * *"'),
        ({"expect": ""}, "1 to 1,000 characters"),
        ({"shell": "zsh"}, "bash"),
    ],
)
def test_the_task_stops_and_the_message_says_what_to_write(keys, advice):
    file = parsed(**keys)
    assert list(file.tasks) == ["a"] and advice in file.problems[0].message


@pytest.mark.parametrize(
    ("top", "keys", "warning"),
    [
        ({}, {"cron": "0 8 ? * 2"}, "Sunday as 1"),
        ({}, {"cron": "15 0 1-7 * 1"}, "Mon#1"),
        ({"stay_awake": 6}, {}, '"6m"'),
        ({"stay_awake": False}, {}, None),
        ({"stay_awake": "off", "x-team": 1}, {}, None),
        ({}, {"after": ["a"]}, None),
        (
            {},
            dict.fromkeys(["owner", "tags", "comment", "note", "notes", "_a", "x-a", "x_a"], 1),
            None,
        ),
    ],
)
def test_the_task_runs_with_or_without_a_warning(top, keys, warning):
    file = parsed(top, **keys)
    assert list(file.tasks) == ["t", "a"]
    found = [(one.level, warning in one.message) for one in file.problems]
    assert found == [("warning", True)] * bool(warning)


def test_an_unknown_key_at_the_top_is_a_problem_that_stops_nothing():
    file = parsed({"retries": 3})
    assert list(file.tasks) == ["t", "a"] and [one.level for one in file.problems] == ["problem"]
    assert "belongs inside a task" in file.problems[0].message


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"command": ["dump", "|", "gzip"]}, "as one text"),
        ({"fail_if": "${KEY}"}, "not replaced here"),
        ({"url": "https://example.org/?k=$API_KEY"}, "only in the form"),
        ({"url": "https://example.org/?k=${KEY:-x}"}, "only in the form"),
        ({"cron": "0 0 1,2,3,4,5,6,7 * 1"}, "Mon#1"),
    ],
)
def test_what_would_be_taken_another_way_gets_a_warning(keys, warning):
    assert [warning in one.message for one in parsed(**keys).problems] == [True]
