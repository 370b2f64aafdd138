"""A function that is stopped can clean up, and a timeout says where it hung."""

import pytest

from tests.support.harness import task, wait_until

JOBS = """
    import asyncio, concurrent.futures, hashlib, multiprocessing, sys, threading, time

    sys.excepthook = lambda *error, hook=sys.excepthook: (print("tracked"), hook(*error))

    def plain(run):
        try:
            open("pid", "w").write("1")
            time.sleep(99)  # here
        except Exception:
            print("caught")
        finally:
            run.state["cleaned"] = True
            print("cleaned")

    async def coroutine():
        try:
            await asyncio.sleep(99)  # here
        finally:
            await asyncio.sleep(0.05)
            print("cleaned")

    def loop_in_thread():
        (thread := threading.Thread(target=asyncio.run, args=[coroutine()])).start()
        thread.join()

    def cleans_up_after_its_loop():
        def work():
            try:
                asyncio.run(asyncio.sleep(99))
            finally:
                time.sleep(0.1)
                print("cleaned")

        (thread := threading.Thread(target=work)).start()
        thread.join()  # here

    def leaves_a_thread():
        threading.Thread(target=time.sleep, args=[99]).start()
        swallows()

    def waits_for_a_pool():
        try:
            with concurrent.futures.ThreadPoolExecutor() as workers:
                workers.submit(time.sleep, 99).result()  # here
        finally:
            print("cleaned")

    def clock_is_set_back():
        time.time = lambda: 0
        swallows()

    def swallows():
        try:
            time.sleep(99)  # here
        except BaseException:
            print("cleaned")

    def hangs_in_c():
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**30)

    def pool():
        with multiprocessing.get_context("fork").Pool(1) as workers:
            workers.apply_async(time.sleep, [99])
            workers.terminate()
"""


@pytest.mark.slow
def test_at_a_timeout_cleanup_runs_and_the_traceback_follows(site):
    site.write("jobs.py", JOBS)
    names = ["plain", "coroutine", "loop_in_thread", "cleans_up_after_its_loop"]
    names += ["leaves_a_thread", "waits_for_a_pool", "clock_is_set_back", "swallows"]
    site.tasks(*(task(name, call=f"jobs:{name}", timeout=6, lane=name) for name in names))
    site.tick()
    for name in names:
        [entry] = site.history(name)
        before, _, after = entry.output.rpartition("tracked\n")
        assert entry.outcome == "timeout" and "cleaned" in before and "caught" not in before, name
        assert after.startswith("Traceback") and "# here" in after, entry.output
        assert "CancelledError" not in after, entry.output
    assert site.user_state("plain") == {"cleaned": True}


@pytest.mark.slow
def test_a_hang_in_c_code_is_shown_too(site):
    site.write("jobs.py", JOBS)
    entry = site.run_one(call="jobs:hangs_in_c", timeout=4)
    assert entry.outcome == "timeout" and "in hangs_in_c" in entry.output


def test_stop_lets_it_clean_up_and_is_no_error(site):
    site.write("jobs.py", JOBS)
    site.tasks(task("one", call="jobs:plain", timeout=60))
    site.tick(wait=0)
    site.task_pid()
    site.cli("stop", "one")
    [entry] = wait_until(site.history)
    assert (entry.outcome, entry.output) == ("stopped", "cleaned\n")


def test_a_functions_own_children_still_end_quietly_on_sigterm(site):
    site.write("jobs.py", JOBS)
    entry = site.run_one(call="jobs:pool")
    assert (entry.outcome, entry.output) == ("ok", "")
