import subprocess
import sys
import time

import pytest

from tests.support.harness import task
from webcron.core.due import next_due


def test_run_state_and_shared(site):
    site.write(
        "jobs.py",
        """
        import asyncio

        async def count(run, step):
            await asyncio.sleep(0)
            assert 0 < run.seconds_left() <= 15 and run.slot.tzinfo
            run.state["n"] = run.shared["n"] = run.state.get("n", 0) + step
            print(run.name, run.attempt, run.last_success and run.last_success.timestamp())

        def read(run):
            run.state["saw"] = run.shared["n"]
            raise ValueError
        """,
    )
    site.tasks(task("a", call="jobs:count", args={"step": 2}), task("b", call="jobs:read"))
    site.tick()
    site.make_due("a")
    site.tick()
    second, first = site.history("a")
    assert (first.output, second.output) == ("a 1 None\n", f"a 1 {first.started}\n")
    assert (site.user_state("a"), site.user_state("b")) == ({"n": 4}, {"saw": 2})


def test_a_checkpoint_outlasts_a_kill(any_site):
    steps = "run.state['at'] = 1; run.save(); run.state['at'] = 2; os.kill(0, 9)"
    any_site.write("jobs.py", f"import os\ndef job(run): {steps}")
    assert any_site.run_one(call="jobs:job").outcome == "failed" and any_site.user_state("one") == {
        "at": 1
    }


BAD_STATES = [
    ("run.state['x'] = {1}", "run.state is not JSON"),
    ("run.state['x'] = float('nan')", "run.state is not JSON"),
    ("run.state['x'] = [{7: 1}]", "the key 7 must be text"),
    ("run.state['x'] = run.state", "run.state is not JSON"),
    ("run.shared['x'] = 'é' * 33000; run.save()", "run.shared is too large"),
]


def test_bad_state_fails_the_attempt_and_the_last_good_state_stays(site):
    site.write("jobs.py", "def job(run, line): run.state['good'] = 1; run.save(); exec(line)")
    entries = site.run_each({"call": "jobs:job", "args": {"line": line}} for line, _ in BAD_STATES)
    for entry, (line, message) in zip(entries, BAD_STATES, strict=True):
        assert entry.outcome == "failed" and entry.message.count(message) == 1, line
        assert site.user_state(entry.task) == {"good": 1}


RAISED = [
    ("Reschedule()", "rescheduled", 0),
    ("Reschedule(after=timedelta(seconds=-0.2))", "rescheduled", 0),
    ("Reschedule(after=-1)", "rescheduled", 0),
    ("Reschedule(after='2h')", "rescheduled", 7200),
    ("Reschedule(at=datetime.now(UTC) + timedelta(hours=3))", "rescheduled", 10800),
    ("Reschedule(after='1M')", "failed", 300),
    ("GiveUp('the account is closed')", "failed", 3600),
]


def test_reschedule_and_give_up(site):
    site.write(
        "jobs.py",
        """
        from datetime import *
        from webcron import GiveUp, Reschedule

        def job(raised):
            try:
                raise eval(raised)
            except Exception as error:
                raise RuntimeError("caught") from error
        """,
    )
    entries = site.run_each(
        {"call": "jobs:job", "args": {"raised": raised}, "retries": 3} for raised, _, _ in RAISED
    )
    state = site.status().state
    for entry, (raised, outcome, due_in) in zip(entries, RAISED, strict=True):
        assert entry.outcome == outcome and ("caught" in entry.message) == ("1M" in raised), raised
        due = next_due(state, state.tasks[entry.task])
        assert due == pytest.approx(time.time() + due_in, abs=30), raised


def test_edited_code_is_used_at_the_next_run(site):
    for word in ("old", "new"):
        site.write("lib/jobs.py", f"import helper\ndef job(): print('{word}', helper.WORD)")
        site.write("lib/helper.py", f"WORD = '{word}'")
        site.tasks(task(word, call="lib/jobs.py:job"))
        site.tick()
        assert site.history(word)[0].output == f"{word} {word}\n"


def test_a_call_imports_whatever_the_server_can(site, tmp_path, monkeypatch):
    (tmp_path / "vendored.py").write_text("def job(): print('found')")
    monkeypatch.syspath_prepend(tmp_path)
    assert site.run_one(call="vendored:job").output == "found\n"


def test_a_flask_app_wraps_the_call(site):
    site.write(
        "shop.py",
        """
        import flask

        def create():
            app = flask.Flask("shop")
            app.teardown_appcontext(lambda error: print("closed"))
            return app

        async def job():
            print(flask.current_app.name)
        """,
    )
    site.tasks(task("job", call="shop:job"), app="shop:create()")
    assert site.outcomes() == [("job", "ok")] and site.history()[0].output == "shop\nclosed\n"


@pytest.mark.slow
def test_a_django_project(site):
    for arguments in ("-m django startproject mysite .", "manage.py migrate"):
        subprocess.run([sys.executable, *arguments.split()], cwd=site.folder, check=True)
    site.write(
        "jobs.py",
        """
        from django.contrib.sessions.models import Session

        def add():
            Session.objects.create(session_key="old", expire_date="2020-01-01T00:00Z")
            count()

        def count():
            print(Session.objects.count())
        """,
    )
    site.tasks(
        task("add", call="jobs:add"),
        task("clear", command="python manage.py clearsessions"),
        task("count", call="jobs:count"),
        app="mysite.wsgi:application",
        budget=60,
    )
    assert [outcome for _, outcome in site.outcomes()] == ["ok"] * 3
    assert [site.history(name)[0].output for name in ("add", "count")] == ["1\n", "0\n"]


def test_many_threads_can_save(any_site):
    any_site.write(
        "jobs.py",
        """
        from concurrent.futures import ThreadPoolExecutor

        def job(run):
            def step(number):
                run.state[str(number)] = run.shared[str(number)] = "x" * 300
                run.save()

            with ThreadPoolExecutor(8) as pool:
                list(pool.map(step, range(100)))
        """,
    )
    assert any_site.run_one(call="jobs:job", timeout=60).outcome == "ok"
    assert len(any_site.user_state("one")) == len(any_site.user_state(None)) == 100


def test_saved_state_is_apart_from_the_schedules_and_written_only_on_a_change(site):
    site.write("jobs.py", "def job(run): run.state['a'] = run.shared['a'] = 'x' * 60_000")
    site.run_one(call="jobs:job")
    before = {path: path.stat().st_ino for path in site.folder.glob(".webcron/user-state/*")}
    site.make_due("one")
    site.tick()
    assert len(before) == 2 and before == {path: path.stat().st_ino for path in before}
    assert site.state_file.stat().st_size < 2000


def test_shared_keys_can_be_removed_and_can_change_their_type(site):
    site.write(
        "jobs.py",
        """
        def first(run): run.shared.update(a=1, b=2, c=3)
        def second(run): del run.shared["a"]; run.shared["b"] = 2.0; run.shared["d"] = None
        """,
    )
    site.tasks(task("first", call="jobs:first"), task("second", call="jobs:second"))
    site.tick()
    assert repr(site.user_state(None)) == "{'b': 2.0, 'c': 3, 'd': None}"


@pytest.mark.slow
def test_an_error_trackers_hook_and_exit_handler_run(site):
    site.write(
        "shop.py",
        """
        import atexit, sys, time

        events, app = [], object()
        sys.excepthook = lambda kind, error, frames: events.append(frames.tb_frame.f_code.co_name)
        atexit.register(lambda: (time.sleep(1.2), open("ran", "w").write(events[0])))

        def job(): raise KeyError
        """,
    )
    site.tasks(task("job", call="shop:job"), app="shop:app")
    assert site.outcomes() == [("job", "failed")] and site.lines() == ["job"]


def test_the_largest_saved_state_comes_back_whole(any_site):
    any_site.write(
        "jobs.py",
        """
        def job(run):
            print(len(run.state.get("a", "")), len(run.shared.get("a", "")), run.slot.tzinfo.key)
            run.state["a"] = run.shared["a"] = '"' * 32_000  # Each escape doubles it.
        """,
    )
    any_site.run_one(call="jobs:job")
    any_site.make_due("one")
    any_site.tick()
    assert [run.output for run in any_site.history()] == ["32000 32000 UTC\n", "0 0 UTC\n"]


def test_a_task_that_reads_no_answer_is_stopped_at_its_timeout(site):
    site.write(
        "jobs.py",
        """
        import os, time

        def job(run):
            run.state["a"] = "x" * 60_000
            run.save()
            os.write(3, b'{"wants_saved": true}\\n' * 50)
            time.sleep(60)
        """,
    )
    assert site.run_one(call="jobs:job", timeout=1).outcome == "timeout"


def test_saved_state_is_read_only_for_a_function_that_takes_run(site):
    site.write("jobs.py", "def plain(): pass\ndef keeps(run): run.shared['a'] = 1")
    site.tasks(task("plain", call="jobs:plain"), task("keeps", call="jobs:keeps"))
    site.tick()
    [shared] = site.folder.glob(".webcron/user-state/*")
    shared.unlink()
    shared.mkdir()
    site.make_due("plain", "keeps")
    assert site.outcomes() == [("plain", "ok"), ("keeps", "failed")]
    assert site.history("keeps")[0].message.startswith(f"Can't read {shared}")


def test_a_sites_module_with_a_standard_name_does_not_replace_the_runners(site, monkeypatch):
    monkeypatch.syspath_prepend(site.write("lib/select.py", "raise SystemExit").parent)
    assert site.run_one(call="os:getpid").outcome == "ok"


def test_a_function_finds_the_servers_modules_before_the_standard_ones(site, monkeypatch):
    module = site.write("lib/sched.py", "import os\ndef job(): print(os.getenv('WEBCRON_TASK'))")
    monkeypatch.syspath_prepend(module.parent)
    follower = {"name": "second", "after": "first", "lane": "other", "call": "sched:job"}
    site.tasks(task("first", call="sched:job"), follower)  # Another runner starts the second.
    site.tick()
    assert sorted(run.output for run in site.history()) == ["first\n", "second\n"]


def test_a_module_beside_a_function_does_not_replace_one_that_run_needs(site):
    site.write("sysconfig.py", "raise SystemExit(1)")
    site.write("jobs.py", "def job(run): print(run.slot.tzinfo)")
    site.run_one(call="jobs:job")
    site.make_due("one")
    assert site.outcomes() == [("one", "ok")]  # With no sync, which loads more modules.


SCRIPT_PATHS = ["lib/job.py", "./lib/job.py", "lib/.//job.py"]


def test_a_script_knows_its_plain_path(site):
    script = site.write("lib/job.py", "def job(): print(__file__)")
    entries = site.run_each({"call": f"{path}:job"} for path in SCRIPT_PATHS)
    assert {entry.output for entry in entries} == {f"{script}\n"}
