"""A slot is kept when the host, and not the task, is at fault."""

import os
import shutil

import pytest

from tests.support.harness import REPO, task


def test_a_task_whose_process_the_host_refuses_keeps_its_slot(site, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It would win over the one in .env.
    site.write(
        "limits/sitecustomize.py",
        """
        import os

        def fork(real=os.fork, allowed=[1]):
            if not allowed:
                raise BlockingIOError(11, "Resource temporarily unavailable")
            return allowed.pop() and real()

        os.fork = fork
        """,
    )
    site.set(PYTHONPATH=site.folder / "limits")
    site.tasks(task("job", once="2020-01-01"))
    assert "refused a new process" in site.tick().error and not site.history()
    assert ["keeps its slot" in line for line in site.status().problems()] == [True]
    site.set(PYTHONPATH="")
    assert site.outcomes() == [("job", "ok")] and site.status().problems() == []


def test_a_run_is_recorded_though_the_disk_was_full_at_its_end(site, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    site.write(
        "limits/sitecustomize.py",
        """
        import os

        def replace(source, target, real=os.replace, refusals=[1]):
            if "/history/" in str(target) and refusals and refusals.pop():
                raise OSError(28, "No space left on device")
            return real(source, target)

        os.replace = replace
        """,
    )
    site.set(PYTHONPATH=site.folder / "limits")
    site.tasks(task("job", once="2020-01-01"))
    assert "No space left" in site.tick().error
    assert [entry.outcome for entry in site.history()] == ["ok"]
    assert site.outcomes() == [] and site.lines() == ["job"]


def test_a_task_never_begins_if_its_runner_and_watchdog_die_at_its_fork(site, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    site.write(
        "limits/sitecustomize.py",
        """
        import contextlib, os

        def stat(pid):
            with open(f"/proc/{pid}/stat") as file:
                return file.read().rpartition(")")[2].split()

        def closerange(*limits, real=os.closerange):
            for pid in (int(stat(os.getppid())[1]), os.getppid()):
                os.kill(pid, 9)
                with contextlib.suppress(OSError):
                    while stat(pid)[0] != "Z":
                        os.sched_yield()
            real(*limits)

        os.closerange = closerange
        """,
    )
    site.set(PYTHONPATH=site.folder / "limits")
    site.tasks(task("job", once="2020-01-01"))
    site.tick()
    site.wait_for_runners()
    assert site.lines() == [] and site.status().tasks["job"].claim


@pytest.mark.parametrize("action", ["url", "call"])
def test_an_upgrade_during_a_pass_loses_no_slot(site, web, tmp_path, action):
    shutil.copytree(REPO / "webcron", tmp_path / "lib/webcron")
    upgrade = task("upgrade", command=f"rm {tmp_path}/lib/webcron/attempt/{action}.py")
    target = {"url": web.url, "call": "os:getpid"}[action]
    site.tasks(upgrade, task("job", **{action: target}), task("next"))
    reply = site.cli(
        "tick", "--json", code=1, env=os.environ | {"PYTHONPATH": str(tmp_path / "lib")}
    )
    assert "keeps its slot" in reply.stdout and site.lines() == ["next"]
    assert site.outcomes() == [("job", "ok")]
