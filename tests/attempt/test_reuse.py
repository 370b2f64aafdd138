"""reuse_process."""

import signal

import pytest

import webcron
from tests.support.harness import alive, parent_of, send, wait_until
from tests.support.queues import enqueue, job

JOBS = """
    import atexit, os, threading, time, flask

    app, log = flask.Flask("shop"), open("log", "a")
    atexit.register(lambda: log.write("exit\\n"))

    def job(run, number, trouble, seen):
        seen.append(number)
        print(os.getpid(), seen, flask.g.setdefault("n", number), os.environ["WEBCRON_ARGS"])
        log.write(f"{number}\\n")
        os.chdir("/")
        if number == 1:
            exec(trouble)
        return number
"""


def backlog(site, trouble, **keys):
    site.write("jobs.py", JOBS)
    keys = {"call": "jobs:job", "args": {"trouble": trouble, "seen": []}, "timeout": 8} | keys
    site.tasks(job(**keys, reuse_process=True), app="jobs:app", budget=25)
    enqueue(site, "job", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "outcome", "processes"),
    [
        ("", "ok", 1),
        ("1 / 0", "failed", 1),
        ("os._exit(0)", "failed", 2),
        ("time.sleep(99)", "timeout", 2),
        ("threading.Thread(target=time.sleep, args=[99]).start()", "ok", 2),
    ],
)
def test_runs_share_a_process_and_trouble_costs_one_run(site, trouble, outcome, processes):
    site.set(WEBCRON_BACKGROUND="off")
    backlog(site, trouble)
    assert [found for _, found in site.outcomes()] == ["ok", outcome, "ok", "ok"]
    lines = [entry.output.splitlines()[0].split(" ", 1) for entry in reversed(site.history())]
    assert [rest for _, rest in lines] == [f'[{n}] {n} {{"number":{n}}}' for n in range(4)]
    assert len({pid for pid, _ in lines}) == processes and site.lines("log")[-3:] == [
        "2",
        "3",
        "exit",
    ]
    assert site.lines("log")[0] == "0" and webcron.get_result("3", tasks=site.path).value == 3
    site.wait_for_runners()


@pytest.mark.slow
def test_each_run_gets_its_own_time(waiting_site):
    site = waiting_site
    site.write("jobs.py", "import time\ndef job(number): time.sleep(1)")
    site.tasks(job(call="jobs:job", reuse_process=True, timeout=3.5))
    enqueue(site, "job", 4)
    assert site.outcomes() == [("job", "ok")] * 4


def test_the_process_outlasts_other_tasks_runs_but_not_its_pass_or_definition(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.write("jobs.py", "import os\ndef job(): print(os.getpid())")
    edit = "sed -i s/before/after/ tasks.json; webcron pause edit"
    reused = job(call="jobs:job", reuse_process=True, description="before", timeout=2)
    site.tasks(reused, job("other", timeout=2), job("edit", command=edit, timeout=9), budget=25)
    for names in ("job other job edit job", "job"):
        for name in names.split():
            webcron.enqueue(name, tasks=site.path)
        site.tick()
    pids = [entry.output for entry in reversed(site.history("job"))]
    assert pids[0] == pids[1] and len(set(pids)) == 3 and len(pids) == 4


@pytest.mark.slow
@pytest.mark.parametrize("end", ["stop", "kill the runner", "kill both"])
def test_a_later_run_is_guarded_like_the_first(site, end):
    site.set(WEBCRON_BACKGROUND="off")
    backlog(
        site, f"open('{site.folder}/pid', 'w').write(str(os.getpid())); time.sleep(99)", timeout=8
    )
    site.set(WEBCRON_BACKGROUND="on")
    site.tick(wait=0)
    runner = parent_of(pid := site.task_pid())
    if end == "stop":
        site.cli("stop", "job")
    else:
        send(signal.SIGKILL, *([parent_of(runner)] if end == "kill both" else []), runner)
    wait_until(lambda: not alive(pid), 11)
    wait_until(lambda: site.tick() and len(site.history()) == 4)
    assert site.history()[2].outcome == ("stopped" if end == "stop" else "interrupted")


def test_a_run_that_is_queued_after_the_process_began_gets_the_new_code(site):
    site.set(WEBCRON_BACKGROUND="off")
    code = """
        import webcron
        def job(number):
            print("old")
            if number == 0:
                open("jobs.py", "w").write("def job(number): print('new')")
                webcron.enqueue("job", {"number": 9})
                webcron.enqueue("job", {"number": 2}, key="2")
    """
    site.write("jobs.py", code)
    site.tasks(job(call="jobs:job", reuse_process=True, timeout=9), budget=25)
    enqueue(site, "job", 3)
    wait_until(lambda: site.tick() and len(site.history()) == 4)
    assert [entry.output.strip() for entry in site.history()] == ["new", "new", "old", "old"]
