"""A failure gives its cause, and `check` names it beforehand where it can."""

import signal
import subprocess
import time

import pytest

from tests.support.harness import send, task, wait_until
from webcron.attempt import command, diagnosis
from webcron.core.task import Task


def test_a_host_with_no_bash_uses_sh_and_says_what_that_means(monkeypatch):
    for module in (command, diagnosis):
        monkeypatch.setattr(module, "find_bash", lambda: None)
    piped = Task("a", command="false | cat")
    status = subprocess.run(command.command_arguments(piped)).returncode
    warnings = list(diagnosis.command_warnings(piped, "/"))
    assert (status == 0) == any("no pipefail" in one for one in warnings)
    plain = Task("a", command="echo 'a | b' || true")
    assert not list(diagnosis.command_warnings(plain, "/"))


def test_check_finds_the_tasks_that_an_upgrade_changes(site, release):
    site.tasks(task("piped", command="ps ax | grep -q x"), task("odd", suspend=True), task("plain"))
    site.cli("tick", env=release("0.2.0"))
    found = site.json("check", code=1)
    assert ['"odd"' in one and '"enabled": false' in one for one in found["problems"]] == [True]


BAD_SCRIPTS = [
    ("#!/opt/php56/bin/php\n", 0o755, "names /opt/php56/bin/php, which this host lacks"),
    ("#!/usr/bin/env php56\n", 0o755, "names php56, which this host lacks"),
    ("#!/bin/sh\r\n", 0o755, "Windows line ends"),
    ("#!/bin/sh\n", 0o644, "not executable"),
]


@pytest.mark.parametrize("as_command", [str, str.split], ids=["line", "list"])
def test_a_script_that_cannot_start_gives_the_cause(site, as_command):
    for number, (text, mode, _) in enumerate(BAD_SCRIPTS):
        site.write(f"job{number}.php", text).chmod(mode)
    commands = [as_command(f"./job{number}.php") for number in range(len(BAD_SCRIPTS))]
    entries = site.run_each({"command": command} for command in commands)
    warnings = site.status().warnings()
    for entry, warning, (_, _, cause) in zip(entries, warnings, BAD_SCRIPTS, strict=True):
        assert cause in entry.message and cause in warning


@pytest.mark.slow
def test_a_timeout_says_that_it_is_the_default_and_that_a_page_may_go_on(site, web):
    site.tasks(
        task("default", command="sleep 60"),
        task("page", url=f"{web.url}/hang", timeout=1, lane="b"),
    )
    site.tick(0)
    entries = wait_until(lambda: len(site.history()) == 2 and site.history(), 60)
    messages = {entry.task: entry.message for entry in entries}
    assert '15 seconds, the default. For more, add "timeout"' in messages["default"]
    assert "may have gone on" in messages["page"] and "default" not in messages["page"]


@pytest.mark.slow
def test_a_freeze_past_the_limit_is_named(site):
    site.tasks(task("a", command="echo $$ > pid; sleep 0.5; sleep 0.5", timeout=2))
    site.tick(0)
    site.task_pid()
    send(signal.SIGSTOP, *(frozen := site.processes()))
    time.sleep(5.5)  # The freeze itself.
    send(signal.SIGCONT, *frozen)
    [entry] = wait_until(site.history)
    assert entry.outcome == "interrupted" and "froze it" in entry.message
