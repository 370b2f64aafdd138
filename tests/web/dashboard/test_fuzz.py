"""Damaged uploads and odd form fields get a message, and never an error page."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import webcron
from tests.support.clients import DashboardClient
from tests.support.harness import DATA, Site, task
from tests.support.simulator import at, parse
from tests.support.strategies import ANYTHING, WORDS
from webcron.attempt.diagnosis import command_warnings
from webcron.backup.file import read_backup
from webcron.core import health, reconcile
from webcron.core.request_state import RequestState
from webcron.core.state import State
from webcron.importers import read_jobs
from webcron.store import StoreError
from webcron.web.dashboard.form_fields import FIELDS

pytestmark = pytest.mark.slow

EDITS = st.lists(st.tuples(st.integers(0, 9999), st.binary(max_size=3)), min_size=1, max_size=3)
NEW_KEYS = {
    "daily": st.lists(st.sampled_from(["9:00", "2:30", "23:59", "noon"]) | WORDS, max_size=3),
    "days": st.sampled_from(["mon", "Fri-Mon", "weekday", "mon-weekday", "sun,sun", "-"])
    | ANYTHING,
    **dict.fromkeys(
        ("start", "until"), st.sampled_from(["2027-03-28", "1971-01-01", "2999-12-31 24:00"])
    ),
    **dict.fromkeys(("after", "renamed_from", "lane"), st.sampled_from(["a", "b"]) | ANYTHING),
    **dict.fromkeys(
        ("wall_clock", "on_demand", "catch_up", "notify_on", "expect", "fail_if", "shell"),
        st.just(1) | ANYTHING,
    ),
    "every": st.sampled_from(["1d", "1s", "3660d"]),
}


def damaged(raw, edits):
    for position, inserted in edits:
        raw = raw[: position % len(raw)] + inserted + raw[position % len(raw) + 2 :]
    return raw


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site") / "site") as site:
        site.set(WEBCRON_EDIT="on")
        site.tasks(task("a", env={"A": "1"}), task("b", after="a"))
        site.tick()
        webcron.enqueue("a", after="1d", tasks=site.path)
        client = DashboardClient(site).log_in()
        client.site, client.backup = site, client.get("/backup").data
        yield client


@given(st.lists(st.sampled_from(list(NEW_KEYS)), max_size=4, unique=True), st.data())
def test_any_task_that_parses_can_be_scheduled(keys, data):
    entry = {"name": "a", "command": "x", **{key: data.draw(NEW_KEYS[key]) for key in keys}}
    parsed, state = parse(entry, task("b"), timezone="Europe/Madrid"), State()
    reconcile.apply_file(state, parsed, at("00:00"))
    health.assess(state, RequestState(), [], at("09:00"))
    for record in state.tasks.values():
        slots = record.upcoming_slots(at("00:00"), 3)
        assert slots == sorted(set(slots))
    assert parsed.problems or len(parsed.tasks) == 2


@given(st.booleans(), EDITS)
def test_a_damaged_backup_is_read_or_refused(owner, is_old, edits):
    raw = (DATA / "format-1/backup.json").read_bytes() if is_old else owner.backup
    try:
        assert read_backup(io.BytesIO(damaged(raw, edits))).state.tasks
    except StoreError as error:
        assert "Nothing was changed" in str(error)


@settings(max_examples=40)
@given(
    EDITS,
    st.dictionaries(
        st.sampled_from([*FIELDS, "schedule", "action", "base"]),
        WORDS | ANYTHING.map(json.dumps),
        max_size=3,
    ),
)
def test_the_forms_answer_whatever_is_sent(owner, edits, fields):
    crontab = io.BytesIO(damaged((DATA / "import/user.crontab").read_bytes(), edits))
    text = damaged(owner.site.path.read_bytes(), edits).decode(errors="replace")
    form = {key: value for key, value in owner.open_form(name="a").items() if key != "save"}
    replies = [
        owner.post("/import", file=(crontab, "crontab")),
        owner.post("/file", text=text, check=""),
        owner.post("/edit", {"name": "a"}, **form | fields),
    ]
    assert {reply.status_code for reply in replies} <= {200, 422}


SHELL_WORDS = [
    "a",
    "|",
    "||",
    "&",
    "'",
    '"',
    "$(",
    ")",
    "\\",
    "%",
    "#",
    "sleep 9",
    "-n",
    "grep",
    "\t",
]
CRON_WORDS = [
    "*",
    "?",
    "1-7",
    "2#1",
    "rate(",
    "cron(",
    ")",
    "@every",
    "1h",
    "TZ=UTC",
    "fri-1/2",
    "9",
]


@given(
    st.lists(st.sampled_from(SHELL_WORDS), max_size=8),
    st.lists(st.sampled_from(CRON_WORDS), max_size=7),
)
def test_any_line_or_schedule_is_read_or_explained(line, schedule):
    found = read_jobs(f"0 3 * * * x {' '.join(line)}".encode(), "crontab")
    assert found.jobs or found.notes
    parsed = parse(task("a", cron=" ".join(schedule), command=" ".join(["x", *line])))
    assert parsed.tasks or parsed.problems
    for one in parsed.tasks.values():
        assert all(command_warnings(one, "/"))


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.sampled_from(
            [
                "site",
                "timezone",
                "budget",
                "stay_awake",
                "task",
                "state",
                "key",
                "id",
                "seen",
                "shown_at",
                "mark",
                "page",
            ]
        ),
        WORDS | ANYTHING.map(json.dumps),
        max_size=4,
    )
)
def test_the_settings_and_the_queue_answer_whatever_is_sent(owner, fields):
    paths = ("/settings", "/queue/retry", "/queue/undo")
    replies = [owner.get("/queue", **fields), *(owner.post(path, **fields) for path in paths)]
    assert {reply.status_code for reply in replies} <= {200, 302, 400, 422}
