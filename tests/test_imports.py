"""A hit and a runner load only what the site uses, because each import delays a task."""

import re
import subprocess
import sys


def test_the_package_and_the_runner_import_little():
    heavy = {
        "flask",
        "click",
        "requests",
        "apprise",
        "psycopg",
        "tinydb",
        "cronsim",
        "sqlite3",
        "dotenv",
        "webcron.attempt.call",
    }
    code = "from webcron import Run; import webcron.runner.main, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "msgspec" in loaded and not heavy & set(loaded)


def test_a_file_with_no_optional_key_loads_no_optional_module(site):
    site.write("jobs.py", "import sys\ndef job(): print(*sys.modules)")
    site.run_one(call="jobs:job")
    site.make_due("one")
    code = "import sys, webcron; webcron.tick(25); print(*sys.modules)"
    in_worker = subprocess.check_output([sys.executable, "-c", code], cwd=site.folder, text=True)
    loaded = [
        name for name in f"{in_worker} {site.history()[0].output}".split() if "webcron" in name
    ]
    optional = r"queue\.(?!models)|dispatch\.(waker|relay)|postgres|alerts\.(delivery$|messages)"
    optional += r"|upgrade|backup|\.web|parse"
    assert "webcron.runner.lane_pass" in loaded
    assert [name for name in loaded if re.search(optional, name)] == []
