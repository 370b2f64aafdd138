"""Hosts that allow few processes."""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import Site, task
from tests.support.hosting import SYSTEM_PYTHON, upload


def test_eight_lanes_all_run_under_a_limit_on_processes():
    if os.geteuid():
        pytest.skip("needs root, to become a user who has no other process")
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        upload(site, site.folder)
        line = "sleep 0.2 | cat | cat && echo $WEBCRON_TASK >> ran"
        site.tasks(*(task(f"t{n}", lane=f"l{n}", command=line) for n in range(8)))
        user = 61000 + os.getpid() % 1000
        os.chown(folder, user, user)
        options = {"user": user, "group": user, "extra_groups": []}
        options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_NPROC, (20, 20))
        subprocess.run([SYSTEM_PYTHON, "-m", "webcron", "tick"], cwd=site.folder, **options)
        site.wait_for_runners()
        assert [entry.outcome for entry in site.history()] == ["ok"] * 8
