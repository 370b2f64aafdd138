"""A run is `ok` only if its exit status and its output say that the work was done."""

from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import program
from tests.support.parsing import parsed
from webcron.attempt.matching import OutputCheck
from webcron.core.task import Task
from webcron.secrets import Masker

SHELL_LINES = [
    ({"command": "false | cat"}, "failed", "exit status 1"),
    ({"command": "false | cat", "shell": "sh"}, "ok", ""),
    ({"command": "false; true"}, "ok", ""),
    ({"command": "source /dev/null && [[ a == a ]]"}, "ok", ""),
    ({"command": "yes | head -1"}, "failed", '"shell": "sh"'),
    ({"command": "{ yes || true; } | head -1"}, "ok", ""),
]
TEXT_CHECKS = [
    ({"command": "echo Done", "expect": "Done"}, "ok", ""),
    ({"command": "echo Done", "expect": ["Done", "3 sent"]}, "failed", 'lacks "3 sent"'),
    ({"command": "echo Error >&2", "fail_if": ["x", "Error"]}, "failed", 'has "Error"'),
    ({"command": "echo Error; seq 200000", "fail_if": "Error"}, "failed", 'has "Error"'),
    ({"command": "echo Done; seq 200000", "expect": "Done"}, "ok", ""),
    ({"command": "exit 3", "expect": "Done"}, "failed", "exit status 3"),
    ({"call": "job:run", "expect": "naïve"}, "ok", ""),
    ({"call": "job:run", "fail_if": "naïve"}, "failed", 'has "naïve"'),
    ({"call": "job:run", "fail_if": "naïve", "reuse_process": True}, "failed", "has"),
]


def check_outcomes(site, rows):
    entries = site.run_each(keys for keys, _, _ in rows)
    for entry, (keys, outcome, message) in zip(entries, rows, strict=True):
        assert entry.outcome == outcome and message in entry.message, keys


def test_which_shell_lines_succeed(site):
    program("bash")
    check_outcomes(site, SHELL_LINES)


def test_which_outputs_succeed(site):
    site.write("job.py", "def run():\n    print('naïve')")
    check_outcomes(site, TEXT_CHECKS)


@given(st.text("abc", max_size=30), st.text("abc", min_size=1, max_size=4), st.integers(1, 7))
def test_a_text_is_found_however_the_output_is_cut(output, text, size):
    check = OutputCheck(Task("a", fail_if=[text]))
    for start in range(0, len(output), size):
        check.feed(output[start : start + size].encode())
    assert bool(check.fault("ok")) == (text in output)


@pytest.mark.parametrize(
    "output",
    [
        b"<b>Can't</b>: go",
        b"Can&#039;t:&nbsp;go",
        b"\x1b[1;31mCan't\x1b[0m: go",
        b"<b>Can't</b>:  go",
        b"Can't:\r\n\t  go",
        b"Can't:<BR/>go",
        b"<td>Can't<!-- -->:</td><td>go",
        b"Can't:\xc2\xa0go",
        b"Can't: <b data-action=\"click->a#b\" x-show='n < 0'>go",
        b"Can't:<!-- <b>old</b> --> go",
        b"Can't: g&shy;o",
        pytest.param(b"Can't: <path d=\"" + b"1 " * 900 + b'"/>go', id="a long tag"),
    ],
)
def test_a_text_is_found_as_a_person_sees_it(output):
    check = OutputCheck(parsed(fail_if="Can't: go").tasks["t"])
    for byte in output:
        assert check.fault("ok") is None
        check.feed(bytes([byte]))
    assert "fail_if" in check.fault("ok")
    assert check.matching_line(Masker([]), "") == "Can't: go"


@pytest.mark.parametrize(
    ("text", "output"), [(" 0 sent", "10 sent"), ("a b", "a<b>b"), ("\nError", "No Error")]
)
def test_white_space_in_a_text_is_needed(text, output):
    check = OutputCheck(Task("a", fail_if=[text]))
    check.feed(output.encode())
    assert check.fault("ok") is None


@pytest.mark.parametrize("secret", ["open  sesame", "open<b>sesame"])
def test_a_matching_line_is_masked(secret):
    check = OutputCheck(Task("a", fail_if=["Fatal error: Uncaught"]))
    check.feed(f"Hello<br><b>Fatal error</b>:  Uncaught {secret} here\nBye".encode())
    assert check.matching_line(Masker([secret]), "") == "Fatal error: Uncaught *** here"


@pytest.mark.slow
def test_a_failure_is_shown_with_the_line_that_says_most(site, web):
    site.set(API_KEY="a-long-secret")
    page = "<title>Not here</title><p>Sorry<p><a href=/>Home</a>"
    rows = [
        ({"command": "echo a; echo Node.js v20; exit 1"}, "(last line: Node.js v20)"),
        ({"command": "echo All good; sleep 9", "timeout": "1s"}, "(last line: All good)"),
        (
            {
                "command": "echo An Error: $K; seq 99999",
                "fail_if": "Error",
                "env": {"K": "${API_KEY}"},
            },
            "(matching line: An Error: ***)",
        ),
        (
            {"url": f"{web.url}/?{urlencode({'html': page})}", "expect": "Done"},
            "(page title: Not here)",
        ),
    ]
    site.run_each(keys for keys, _ in rows)
    for number, (_, ending) in enumerate(rows):
        assert ending in site.cli("history", f"row {number}").stdout
        assert any(text.endswith(ending) for text in site.status().problems())
